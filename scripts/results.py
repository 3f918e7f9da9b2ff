"""Evaluate the bundled models, and regenerate the tables of the README and the docs, and the model cards."""

import argparse
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq
from doc_tables import CONSISTENCY_PATH, FRAMING_PATH, PAGES, REPOSITORY_ROOT, render_page

from cxr_hf.benchmark.audits.run import audit, refresh_report
from cxr_hf.benchmark.leaderboard.entries import write_relative_latencies
from cxr_hf.benchmark.records import compute_results
from cxr_hf.benchmark.scoring import rescore_model, score_model
from cxr_hf.data.examples import EXTERNAL, TEST
from cxr_hf.data.rebuild import NOT_FRONTAL_NAME, XRAYS_NAME, read_manifest
from cxr_hf.experiments.results import write_stored_results
from cxr_hf.hub.model_card import write_model_cards
from cxr_hf.utils.storage import AUDIT_NAME, PREDICTIONS_NAME, RESULTS_NAME, write_json
from cxr_hf.zoo.registry import (
    DEFAULT_MODEL,
    INPUT_FILTER_DIRECTORY,
    SEGMENTER_DIRECTORY,
    ZOO_DIRECTORY,
    list_bundled_models,
)

AUDIT_PREFIX = "audit-"
DEFAULT_MODEL_SAMPLE, LARGE_MODEL_SAMPLE = 300, 60  # an audit predicts each sampled image 16 times
DATA_HINT = "Build it with `cxr data build --sources DIR --output DIR`: see docs/data.md#rebuilding-the-dataset."
_OTHER_INPUTS = {"gate": ("dicom/index.csv", NOT_FRONTAL_NAME), "consistency": ("dicom/index.csv",)}


def list_steps() -> list[str]:
    models = list_bundled_models()
    return [*models, "gate", "framing", "lungs", "consistency", "speeds", *(AUDIT_PREFIX + name for name in models)]


def count_missing_rows(data: Path) -> tuple[Counter[str], Counter[str]]:
    """By source, the manifest's test and external images, and their lung masks, that `data` lacks."""
    has_mask: dict[str, bool] = {}
    for path in (path for split in (TEST, EXTERNAL) for path in (data / XRAYS_NAME).glob(f"{split}-*.parquet")):
        columns = [name for name in ("id", "lung_mask") if name in pq.read_schema(path).names]
        rows = pq.read_table(path, columns=columns).to_pylist()
        has_mask |= {row.get("id"): bool(row.get("lung_mask")) for row in rows}
    manifest = read_manifest().select(["id", "source", "split", "mask_file"]).to_pylist()
    expected = [row for row in manifest if row["split"] in (TEST, EXTERNAL)]
    return (
        Counter(row["source"] for row in expected if row["id"] not in has_mask),
        Counter(row["source"] for row in expected if row["mask_file"] and not has_mask.get(row["id"])),
    )


def select_steps(requested: Sequence[str] | None, data: Path) -> list[str]:
    """The `requested` steps, or by default all that `data` suffices for. What is skipped or partial is printed.

    Raises:
        ValueError: `data` has no images, or a requested step would replace complete results with partial ones.
    """
    steps = list_steps() if requested is None else list(requested)
    if set(steps) <= {"speeds"}:
        return steps
    if not any((data / XRAYS_NAME).glob("*.parquet")):
        raise ValueError(
            f"DATA must hold {XRAYS_NAME}/*.parquet, and {data} does not. {DATA_HINT}"
            " `make results ARGS=--only` regenerates the tables and cards without data."
        )
    missing_images, missing_masks = count_missing_rows(data)

    def describe_counts(counts: Counter[str], noun: str) -> list[str]:
        listed = ", ".join(f"{count:,} of {source}" for source, count in counts.items())
        return [f"held-out {noun} ({listed})"] if counts else []

    selected = []
    for step in steps:
        missing = [name for name in _OTHER_INPUTS.get(step, ()) if not (data / name).exists()]
        if step == "lungs":
            missing += describe_counts(missing_masks, "lung masks")
        elif (ZOO_DIRECTORY / step / PREDICTIONS_NAME).exists():
            for images in describe_counts(missing_images, "images"):
                print(f"{step}: {data} lacks {images}, which keep their stored predictions.", file=sys.stderr)
        elif step != "speeds":
            missing += describe_counts(missing_images, "images")
        if not missing:
            selected.append(step)
        elif requested is None:
            print(f"{step}: skipped, since {data} lacks {' and '.join(missing)}.", file=sys.stderr)
        else:
            raise ValueError(f"{step} needs {' and '.join(missing)}, which {data} lacks. Nothing was changed.")
    return selected


def run_step(name: str, data: Path) -> None:
    from auxiliary_models import evaluate_input_filter, evaluate_segmenter
    from framing import measure_framing

    xrays = data / XRAYS_NAME
    if name == "gate":
        write_json(INPUT_FILTER_DIRECTORY / RESULTS_NAME, evaluate_input_filter(data))
    elif name == "lungs":
        write_json(SEGMENTER_DIRECTORY / RESULTS_NAME, evaluate_segmenter(xrays, TEST))
    elif name == "consistency":
        from consistency import measure_consistency  # imports the app

        write_json(CONSISTENCY_PATH, measure_consistency(data))
    elif name == "framing":
        write_json(FRAMING_PATH, measure_framing(xrays))
    elif name == "speeds":
        write_relative_latencies([ZOO_DIRECTORY / model for model in list_bundled_models()])
    elif name.startswith(AUDIT_PREFIX):
        model = name.removeprefix(AUDIT_PREFIX)
        sample = DEFAULT_MODEL_SAMPLE if model == DEFAULT_MODEL else LARGE_MODEL_SAMPLE
        report = audit(xrays, model, only="model", pictures=False, sample=sample, saved_only=True)
        write_json(ZOO_DIRECTORY / model / AUDIT_NAME, report)
    elif (ZOO_DIRECTORY / name / PREDICTIONS_NAME).exists():
        rescore_model(ZOO_DIRECTORY / name, xrays)
    else:
        score_model(ZOO_DIRECTORY / name, xrays)


def regenerate_files() -> None:
    """Rewrite everything that follows from the stored predictions and measurements."""
    directories = [ZOO_DIRECTORY / model for model in list_bundled_models()]
    if unscored := [directory.name for directory in directories if not (directory / PREDICTIONS_NAME).exists()]:
        raise ValueError(f"{unscored[0]} has no {PREDICTIONS_NAME}: run the step {unscored[0]} on the whole dataset")
    for directory in directories:
        write_json(directory / RESULTS_NAME, compute_results([directory]))
        write_json(directory / AUDIT_NAME, refresh_report(directory))
    write_stored_results()
    for page in PAGES:
        page.write_text(render_page(page))
    write_model_cards(REPOSITORY_ROOT / "model_cards")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds xrays/, dicom/ and not-frontal.parquet")
    parser.add_argument("--only", nargs="*", choices=list_steps(), help="with no step, only regenerate, without data")
    arguments = parser.parse_args()
    try:
        for step in select_steps(arguments.only, arguments.data):
            print(f"{step}: running", file=sys.stderr)
            run_step(step, arguments.data)
        regenerate_files()
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
