"""Reads and writes `predictions.csv`, and the `results.json` that is computed from it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..data.examples import FINDING_PREFIX
from ..utils.parallel import map_in_threads
from ..utils.storage import PREDICTIONS_NAME, RESULTS_NAME, read_json, replace_atomically, write_json
from ..utils.text import escape_formula, unescape_formula
from .bootstrap import Estimate, compute_metrics
from .predictions import FindingColumns, PredictionTable, concatenate_tables

FORMAT_VERSION = 1  # of results.json

# `label` is the true label and `called` the predicted one. A `p_<label>` column for each probability follows these.
_TEXT_COLUMNS = ["id", "split", "source", "group", "label", "status", "uncertain", "called"]
# Last come three columns for each finding, named by these prefixes, in the order of the fields of `FindingColumns`.
TARGET_PREFIX, THRESHOLD_PREFIX = "true_finding_", "threshold_"
FINDING_COLUMN_PREFIXES = (FINDING_PREFIX, TARGET_PREFIX, THRESHOLD_PREFIX)


def write_records(directory: Path, table: PredictionTable) -> None:
    """Write `predictions.csv`. `table.metadata` must have "id", "split", "source" and "status"."""
    columns = {"group": table.groups, "label": table.y_true, "uncertain": table.uncertain, "called": table.y_pred}
    text = pd.DataFrame({**table.metadata, **columns})[_TEXT_COLUMNS].astype(str).map(escape_formula)
    numbers = {f"p_{label}": table.get_probabilities(label) for label in table.labels}
    for name, (probabilities, targets, thresholds) in table.findings.items():
        values = probabilities, pd.array(targets, "Int8"), thresholds
        numbers.update(zip((prefix + name for prefix in FINDING_COLUMN_PREFIXES), values, strict=True))
    with replace_atomically(directory / PREDICTIONS_NAME) as path:
        text.join(pd.DataFrame(numbers)).to_csv(path, index=False, lineterminator="\n")


def read_records(directory: Path, *other_directories: Path) -> PredictionTable:
    """Read `predictions.csv` from `directory`, followed by the rows of those in `other_directories`.

    Raises:
        ValueError: A file is malformed, or lacks a label of the first.
    """
    tables: list[PredictionTable] = []
    for path in (each / PREDICTIONS_NAME for each in (directory, *other_directories)):
        try:
            tables.append(_read_table(path, tables[0].labels if tables else ()))
        except (KeyError, ValueError) as error:
            raise ValueError(f"{path} is not in the format that training and `cxr evaluate --output` write") from error
    return concatenate_tables(tables)


def _read_table(path: Path, labels: Sequence[str]) -> PredictionTable:
    """Empty `labels` means the file's own."""
    frame = pd.read_csv(path, dtype=str, na_filter=False, index_col=False)  # keeps ids such as 007 and NA

    def list_names(prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in frame.columns if name.startswith(prefix)]

    def parse_numbers(headers: list[str]) -> np.ndarray:
        return frame[headers].replace("", "nan").to_numpy(float)

    labels = labels or list_names("p_")
    probabilities = parse_numbers([f"p_{label}" for label in labels])
    findings = {
        name: FindingColumns(*parse_numbers([prefix + name for prefix in FINDING_COLUMN_PREFIXES]).T)
        for name in list_names(FINDING_PREFIX)
    }
    if frame.empty or not (labels or findings) or (frame["uncertain"] == "").any():
        raise ValueError("a row is truncated, or there is no row or no probability column")
    has_y_pred = "called" in frame  # optional: the default is the most probable label
    frame["called"] = frame.get("called", "")
    text = {name: np.array([unescape_formula(cell) for cell in frame[name].tolist()]) for name in _TEXT_COLUMNS}
    table = PredictionTable(
        labels,
        y_true=text.pop("label"),
        y_pred=text.pop("called"),
        probabilities=probabilities,
        groups=text.pop("group"),
        uncertain=text.pop("uncertain") == "True",
        metadata=text,
        findings=findings,
    )
    return table if has_y_pred else table.predict_argmax()


def summarize_predictions(table: PredictionTable) -> dict[str, Any]:
    """The content of `results.json`: the metrics `overall`, `by_split` and `by_source`."""
    sources, splits = (
        {name: table.metadata[column] == name for name in dict.fromkeys(table.metadata[column].tolist())}
        for column in ("source", "split")
    )
    all_rows = np.ones(len(table), bool)
    masks = {mask.tobytes(): mask for mask in (all_rows, *splits.values(), *sources.values())}  # each distinct one once
    estimates = dict(zip(masks, map_in_threads(lambda mask: compute_metrics(table[mask]), masks.values()), strict=True))
    by_source, by_split = {name: estimates[mask.tobytes()] for name, mask in sources.items()}, {}
    for split, mask in splits.items():
        parts = [by_source[name] for name, source_mask in sources.items() if mask[source_mask].all()]
        by_split[split] = _share_intervals(estimates[mask.tobytes()], parts)
    overall = _share_intervals(estimates[all_rows.tobytes()], [*by_source.values(), *by_split.values()])
    return {"format_version": FORMAT_VERSION, "overall": overall, "by_split": by_split, "by_source": by_source}


def _share_intervals(pooled: dict[str, Estimate], parts: Sequence[dict[str, Estimate]]) -> dict[str, Estimate]:
    """`parts` are of subsets of the rows of `pooled`. A metric that covers the same rows in one takes its interval."""

    def choose_estimate(name: str, estimate: Estimate) -> Estimate:
        key = estimate["value"], estimate["count"]
        candidates = (part[name] for part in parts if name in part)
        return next((each for each in candidates if (each["value"], each["count"]) == key), estimate)

    return {name: choose_estimate(name, estimate) for name, estimate in pooled.items()}


def compute_results(directories: Sequence[Path]) -> dict[str, Any]:
    """`summarize_predictions` for the pooled `predictions.csv` of `directories`."""
    return summarize_predictions(read_records(*directories))


def write_results(directory: Path, table: PredictionTable) -> None:
    """Write `predictions.csv`, then compute `results.json` from that file, so that it is exactly reproducible."""
    write_records(directory, table)
    write_json(directory / RESULTS_NAME, compute_results([directory]))


def write_fold_results(fold_directories: Sequence[Path], output_directory: Path) -> None:
    """Write the cross-validated `results.json`, from the pooled out-of-fold predictions."""
    by_fold = {fold.name: read_json(fold / RESULTS_NAME)["overall"] for fold in fold_directories}
    write_json(output_directory / RESULTS_NAME, compute_results(fold_directories) | {"by_fold": by_fold})
