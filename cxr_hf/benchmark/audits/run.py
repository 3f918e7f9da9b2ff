"""`audit`, which runs the audits and returns the content of `audit.json`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...data.config import SplitConfig
from ...data.labels import match_findings, match_spellings, normalize_finding, unify_spelling
from ...data.sources import choose_aliases_from_rows
from ...inference.backends import Backend, ModelLike, load_backend
from ...utils.storage import AUDIT_NAME, read_json
from ..scoring import wrap_callable
from . import AUDIT_TITLES, FORMAT_VERSION, AuditStatus
from .context import MIN_SAMPLE_SIZE, Audit, AuditDataset, CannotRunError, load_audit_dataset
from .data_audits import (
    audit_duplicate_leakage,
    audit_patient_leakage,
    audit_shortcut_baselines,
    audit_source_confounding,
)
from .findings import audit_finding_calibration, audit_finding_gain, audit_finding_shift, audit_finding_shortcuts
from .generalization import audit_calibration, audit_covid_false_positives, audit_domain_shift
from .model_context import (
    AuditOptions,
    PredictionContext,
    create_model_context,
    read_prediction_context,
    read_saved_predictions,
)
from .report import AuditResult
from .robustness import audit_borders, audit_cam_localization, audit_lung_occlusion, audit_perturbation_robustness

DATA_AUDITS = (
    audit_source_confounding,
    audit_duplicate_leakage,
    audit_patient_leakage,
    audit_shortcut_baselines,
    audit_finding_shortcuts,
)
PREDICTION_AUDITS = (  # these need no image
    audit_domain_shift,
    audit_covid_false_positives,
    audit_calibration,
    audit_finding_shift,
    audit_finding_calibration,
)
MODEL_AUDITS = (
    *PREDICTION_AUDITS,
    audit_finding_gain,
    audit_lung_occlusion,
    audit_cam_localization,
    audit_perturbation_robustness,
    audit_borders,
)


def audit(
    data: str | os.PathLike[str],
    model: ModelLike | Callable[[np.ndarray], Any] | None = None,
    labels: str | os.PathLike[str] | None = None,
    *,
    model_labels: Sequence[str] = (),
    model_findings: Sequence[str] = (),
    only: Literal["data", "model"] | None = None,
    sample: int = 200,
    sample_per_source: int | None = None,
    seed: int = 0,
    unseen: bool = False,
    saved_only: bool = False,
    before_2020: Iterable[str] = (),
    pictures: bool = True,
    rename: Mapping[str, str] | None = None,
    hold_out_source: str = "",
    trust_remote_code: bool = False,
    split_config: SplitConfig | None = None,
) -> dict[str, Any]:
    """Audit a dataset, and optionally a model on its held-out images. `report.write_report` saves the result.

    Args:
        data, labels: A dataset and an optional label table, as for training.
        model: A name, directory or Hub repository, a `Backend`, or a callable as `create_backend` takes it.
        model_labels, model_findings: The names of a callable's mutually exclusive and independent outputs.
        only: Omit the other kind of audit.
        sample: How many held-out images are occluded and perturbed.
        sample_per_source: Score at most this many images of a source without saved predictions, instead of all.
        unseen: The model was not trained on `data`, so all of it is held out.
        saved_only: The held-out images are those in the model's `predictions.csv`, which is trusted to be current.
        before_2020: Sources that hold only adults imaged before 2020, besides the public ones.
        pictures: False gives a publishable result: no X-ray, no file name, and numbers for the smallest sources.
        rename: New names for labels and findings, of the model or of the data.
        hold_out_source: Sets that field of `split_config`.
        trust_remote_code: Run the Python files of a third-party model.
    """
    for name, size in (("sample", sample), ("sample_per_source", sample_per_source)):
        if size is not None and size < MIN_SAMPLE_SIZE:
            raise ValueError(f"{name} must be at least {MIN_SAMPLE_SIZE}, got {size}")
    if seed < 0:
        raise ValueError(f"seed must be 0 or more, got {seed}")
    if only not in (None, "data", "model") or (only == "model" and model is None):
        raise ValueError(f"only must be 'data', or 'model' together with a model, got {only!r}")
    wrapped = None if model is None else wrap_callable(model, model_labels, model_findings)
    # An invalid model fails before the dataset is decoded.
    backend = None if wrapped is None or only == "data" else load_backend(wrapped, trust_remote_code)

    split_config = split_config or SplitConfig()
    split_config = replace(split_config, hold_out_source=hold_out_source or split_config.hold_out_source)
    saved = read_saved_predictions(backend, {}) if backend and saved_only and only == "model" else None
    dataset = load_audit_dataset(data, Path(labels) if labels else None, split_config, saved)
    sources = dataset.rows["source"].tolist()
    aliases = {} if pictures else choose_aliases_from_rows(sources, dataset.rows["group"].tolist())
    old_sources = [aliases.get(name, name) for name in _match_sources(before_2020, sorted(set(sources)))]
    dataset = replace(dataset, rows=dataset.rows.assign(source=[aliases.get(name, name) for name in sources]))
    context, reason = None, "It needs a model: add --model."
    if backend:
        dataset, backend = _apply_renames(dataset, backend, rename or {})
        options = AuditOptions(
            sample=sample,
            sample_per_source=sample_per_source,
            seed=seed,
            unseen=unseen,
            saved_only=saved_only,
            pictures=pictures,
            sources_before_2020=old_sources,
            source_aliases=aliases,
            renames=rename or {},
        )
        try:
            context = create_model_context(dataset, backend, options)
        except CannotRunError as error:
            reason = str(error)

    entries = []
    if only != "model":
        entries += [_run_audit(definition, "data", dataset) for definition in DATA_AUDITS]
    if only != "data":
        entries += [_run_audit(definition, "model", context, reason) for definition in MODEL_AUDITS]
    sampling = {"seed": seed, "most_altered": sample, "held_out": context.held_out_count} if context else {}
    return {
        "format_version": FORMAT_VERSION,
        "publishable": not pictures,
        "model": backend.name if backend else None,
        "data": {"pictures": len(dataset.rows), "left_out": len(dataset.skipped)},
        "sample": _summarize_predictions(context) | sampling if context else None,
        "audits": entries if pictures else [entry | {"pictures": [], "files": []} for entry in entries],
        "left_out": [[example.id, example.reason] for example in dataset.skipped] if pictures else [],
    }


def refresh_report(model_directory: Path) -> dict[str, Any]:
    """A bundled model's `audit.json`, with `PREDICTION_AUDITS` run again on its saved predictions.

    The other audits keep their stored results, or are `not run`. Neither weights nor images are read.
    """
    path, context = model_directory / AUDIT_NAME, read_prediction_context(model_directory)
    stored = read_json(path) if path.exists() else {}
    entries = {entry["name"]: entry for entry in stored.get("audits", [])}
    entries |= {definition.name: _run_audit(definition, "model", context) for definition in PREDICTION_AUDITS}
    reason = "It needs the images, and has not been run for this model."
    return {
        "format_version": FORMAT_VERSION,
        "publishable": True,
        "model": model_directory.name,
        "data": stored.get("data", {"pictures": 0, "left_out": 0}),
        "sample": (stored.get("sample") or {}) | _summarize_predictions(context),
        "audits": [entries.get(each.name) or _run_audit(each, "model", None, reason) for each in MODEL_AUDITS],
        "left_out": [],
    }


def _run_audit[Input](
    definition: Audit[Input], subject: str, audit_input: Input | None, reason: str = ""
) -> dict[str, Any]:
    """Without `audit_input`, the audit is `not run` for `reason`."""
    try:
        if audit_input is None:
            raise CannotRunError(reason)
        result = definition.run(audit_input)
    except CannotRunError as error:
        result = AuditResult(AuditStatus.NOT_RUN, str(error), None)
    header = {"name": definition.name, "title": AUDIT_TITLES[definition.name], "subject": subject}
    return header | result.to_dict() | {"method": definition.method, "rule": definition.rule}


def _apply_renames(dataset: AuditDataset, backend: Backend, renames: Mapping[str, str]) -> tuple[AuditDataset, Backend]:
    """Rename the model's outputs and the dataset's findings. The dataset's labels are renamed after scoring."""
    labels = sorted({*backend.labels, *dataset.rows["label"]} - {""})
    findings = sorted({*backend.decision_rule.findings, *dataset.findings.columns})
    spellings = match_spellings(renames, labels)
    if unused := [old for old in renames if spellings[old] not in labels and normalize_finding(old) not in findings]:
        raise ValueError(f"--rename must name one of {', '.join([*labels, *findings])}, got {unused[0]!r}")
    backend = backend.rename(renames) if renames else backend
    targets = dataset.findings.rename(columns={normalize_finding(k): normalize_finding(v) for k, v in renames.items()})
    targets = targets.rename(columns=match_findings(targets.columns, backend.decision_rule.findings))
    if targets.columns.has_duplicates:  # a merged finding is present if any part is
        targets = targets.T.groupby(level=0).max().T
    return replace(dataset, findings=targets), backend


def _match_sources(names: Iterable[str], sources: list[str]) -> list[str]:
    """Each of `names` as it is spelled in `sources`."""
    spellings = unify_spelling([*sources, *names])
    source_map, requested = dict(zip(spellings, sources, strict=False)), spellings[len(sources) :]
    if unknown := [name for name in requested if name not in source_map]:
        raise ValueError(f"before_2020 must name sources of the dataset ({', '.join(sources)}), got {unknown[0]!r}")
    return [source_map[name] for name in requested]


def _summarize_predictions(context: PredictionContext) -> dict[str, Any]:
    table = context.label_predictions
    return {
        "unseen": context.unseen,
        "held_out": len(table),
        "scored": len(table),
        "saved": context.saved_count,
        "refused": int((~table.has_prediction).sum()),
        "labels_unknown_to_model": sorted(set(table.true_labels) - set(table.labels)),
    }
