"""Evaluates a prediction table against a label table."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from ..data import label_tables, tables
from ..data.config import NO_COLUMN
from ..data.directories import FileNameMatcher, find_patients_in_names
from ..data.examples import FINDING_PREFIX, NO_SOURCE, Example, SkipCode
from ..data.findings import assign_findings, encode_lists, has_target, select_findings
from ..data.labels import build_label_map, find_unknown_labels, match_spellings, unify_spelling
from ..models.labels import DecisionRule
from ..reading.formats import IMAGE_SUFFIXES
from ..utils.storage import CONFIG_NAME
from ..utils.text import unescape_formula
from ..zoo.registry import ModelNameOrPath, read_model_json, resolve_model_directory
from .evaluation import (
    Evaluation,
    EvaluationConfig,
    create_evaluation,
    describe_files,
    find_scorable_examples,
    format_group_names,
    get_patient_sort_key,
    list_absent_attributes,
    resolve_label_names,
    select_examples,
    validate_label_count,
)
from .prediction_columns import PredictionColumns, find_truth_header, has_label, read_prediction_columns
from .predictions import FindingColumns, PredictionTable, create_metadata, get_finding_targets, relabel
from .records import TARGET_PREFIX

_NO_ROW = -1  # the row number of a missing prediction


def evaluate_tables(
    predictions_path: Path,
    labels_path: Path,
    config: EvaluationConfig,
    prediction_column: str = "",
    skip_missing: bool = False,
    model: ModelNameOrPath | DecisionRule | None = None,
) -> Evaluation:
    """`cxr evaluate --predictions`.

    Args:
        skip_missing: Skip a labelled file without a prediction. By default it counts as an error.
        model: The model that made the predictions, or its decision rule, for the thresholds of its findings.
    """
    for option, path in (("--predictions", predictions_path), ("--labels", labels_path)):
        if not path.is_file():
            raise ValueError(f"{option} must be a CSV, TSV or Excel file, and there is no file {path}")
    notes: list[str] = []
    is_same_file = predictions_path.samefile(labels_path)
    label_table = _expose_stored_targets(
        label_tables.read_label_table(labels_path, config.columns, config.attribute_names)
    )
    truth_header = ""
    if not label_tables.find_finding_columns(label_table, config.columns):
        truth_header = find_truth_header(label_table, config.columns, prediction_column if is_same_file else "")
    rows, excluded_count = _parse_labels(label_table, truth_header, config, notes)
    labels = set(rows["label"].unique()) - {""}
    validate_label_count(labels, labels_path)
    predictions = read_prediction_columns(
        predictions_path,
        {*labels, *config.renames},
        select_findings(rows).columns.tolist(),
        config.columns,
        prediction_column,
        truth_header if is_same_file else None,
    )
    if select_findings(rows).empty and not predictions.findings.empty:  # each true label is the image's only finding
        rows = assign_findings(rows, encode_lists(rows["label"]))
    if model:
        predictions = replace(predictions, thresholds=predictions.thresholds.fillna(_read_thresholds(model)))
    row_numbers = _index_predictions(predictions, notes)

    examples = label_tables.create_examples(rows.assign(source=unify_spelling(rows["source"].tolist())))
    if absent_names := list_absent_attributes(examples, config):
        header = tables.format_header(label_table.header)
        raise ValueError(f"--by must name a column of {labels_path}, among {header}, got {absent_names[0]!r}")
    examples, is_selected = select_examples(examples, config, notes)
    examples, other_splits = list(compress(examples, is_selected)), set(rows.loc[~is_selected, "id"].tolist())
    predicted_files = [name for name in row_numbers if name not in other_splits]
    matches = _match_files([example.id for example in examples], predicted_files, notes)
    if not matches:
        hint = " Choose other splits with --split." if other_splits else ""
        raise ValueError(
            f"{predictions_path} and {labels_path} must name the same files, and share none: the first has"
            f" {predictions.rows['id'].iloc[0]!r} and the second {examples[0].id!r}.{hint}"
        )
    numbers = {name: row_numbers[match] for name, match in matches.items()}
    skipped = {example.id for example in examples if skip_missing and example.id not in numbers}
    unlabelled = set(predicted_files) - set(matches.values())
    notes += describe_files("Predictions without a label, skipped", unlabelled)
    notes += describe_files("Without a prediction, and skipped", skipped)
    if is_same_file and not predictions.prediction_header and not predictions.probabilities.empty:
        notes.append(f"{truth_header!r} was read as the true label, and the most probable label as the prediction.")

    examples = [example for example in examples if example.id not in skipped]
    examples = sorted(_complete_examples(examples, predictions, numbers), key=get_patient_sort_key)
    if not predictions.prediction_header and predictions.probabilities.empty:  # only findings were predicted
        examples = [replace(example, label="") for example in examples]
    is_scorable = find_scorable_examples(examples, predictions.findings.columns.tolist(), notes)
    examples = list(compress(examples, is_scorable))
    table = _create_table(examples, predictions, [numbers.get(example.id, _NO_ROW) for example in examples], notes)
    table = relabel(table, resolve_label_names(table.labels, examples, config.renames, notes))
    if table.labels and not predictions.prediction_header:  # after `relabel`, which sums merged labels' probabilities
        table = table.predict_argmax()
    statuses = np.where(table.has_prediction, "ok", table.metadata["status"])
    table = replace(table, metadata=create_metadata(examples, statuses))
    excluded_count += len(unlabelled) + len(skipped) + int((~is_scorable).sum())
    return create_evaluation(table, examples, config, notes, excluded_count)


def _read_thresholds(model: ModelNameOrPath | DecisionRule) -> dict[str, float]:
    if not isinstance(model, DecisionRule):
        config = read_model_json(resolve_model_directory(model), CONFIG_NAME)
        if not config.get("findings"):
            raise ValueError(f"with --predictions, --model gives thresholds, and the config of {model} has no findings")
        model = DecisionRule.from_config(config)
    return dict(zip(model.findings, model.finding_thresholds, strict=True))


def _expose_stored_targets(table: tables.TextTable) -> tables.TextTable:
    """Head the targets of a `predictions.csv` as a label table does, in place of its findings' probabilities."""
    if not any(name.startswith(TARGET_PREFIX) for name in table.header):
        return table
    header = ["" if name.startswith(FINDING_PREFIX) else name for name in table.header]
    return replace(table, header=[re.sub(f"^{TARGET_PREFIX}", FINDING_PREFIX, name) for name in header])


def _parse_labels(
    table: tables.TextTable, truth_header: str, config: EvaluationConfig, notes: list[str]
) -> tuple[pd.DataFrame, int]:
    """One row for each labelled file, and the count of rows that are lateral or lack a file or a target."""
    columns = replace(config.columns, label_column=truth_header or config.columns.label_column)
    rows = label_tables.parse_label_table(table, columns, config.renames)
    rows = rows.assign(**{name: rows[name].map(unescape_formula) for name in ("id", "label", "source")})
    unknown_labels = find_unknown_labels(set(rows["label"].unique()) - {""}, config.renames)
    is_incomplete = rows["id"].eq("") | ~has_target(rows)
    rows = rows.assign(label=rows["label"].mask(rows["label"].isin(unknown_labels), ""))
    is_unknown = ~has_target(rows) & ~is_incomplete
    is_excluded = is_incomplete | is_unknown | rows["is_lateral"]
    if is_excluded.all():
        raise ValueError(f"{table.path} must have a row with both a file and a label, and has none")
    unique_rows, repeated_ids = label_tables.drop_repeated_labels(rows[~is_excluded], table.path)
    incomplete, unknown = [f"row {number}" for number in rows.index[is_incomplete]], rows["id"][is_unknown].tolist()
    notes += describe_files("Repeated rows in the labels, counted once", repeated_ids)
    notes += describe_files("Rows of the labels that lack a file or a label, skipped", incomplete)
    notes += describe_files(f"The label {', '.join(unknown_labels)} means unknown, and was skipped", unknown)
    notes += describe_files(f"{SkipCode.LATERAL.description}, skipped", rows["id"][rows["is_lateral"]].tolist())
    return unique_rows, int(is_excluded.sum())


def _index_predictions(predictions: PredictionColumns, notes: list[str]) -> dict[str, int]:
    """The first row number of each file. Raises ValueError if a later row disagrees with it."""
    is_named = predictions.rows["id"].ne("")
    files = predictions.rows["id"][is_named]
    values = predictions.probabilities.add_suffix(" probability").join(predictions.findings.add_prefix(FINDING_PREFIX))
    values = values.fillna(-1).assign(prediction=predictions.rows["y_pred"].str.lower())
    repeats = files[files.duplicated(keep=False)]
    label_tables.validate_repeated_rows(repeats, values.loc[repeats.index], predictions.path)
    unnamed = [f"row {number}" for number in predictions.rows.index[~is_named]]
    notes += describe_files("Repeated rows in the predictions, counted once", files[files.duplicated()].tolist())
    notes += describe_files("Rows of the predictions that name no file, skipped", unnamed)
    files = files.drop_duplicates()
    return dict(zip(files.tolist(), files.index.tolist(), strict=True))


def _match_files(labelled: Sequence[str], predicted: Sequence[str], notes: list[str]) -> dict[str, str]:
    """{labelled name: predicted name}. Raises ValueError for a name that matches two."""
    if matches := _match_names(labelled, predicted):
        return matches
    # The tables may come from different machines, and so each have directories that the other lacks.
    label_root, prediction_root = _find_common_directory(labelled), _find_common_directory(predicted)
    matches = _match_names(
        [name.removeprefix(label_root) for name in labelled], [name.removeprefix(prediction_root) for name in predicted]
    )
    notes.append(f"The labels' directory {label_root!r} was matched with the predictions' {prediction_root!r}.")
    return {label_root + name: prediction_root + match for name, match in matches.items()}


def _match_names(labelled: Sequence[str], predicted: Sequence[str]) -> dict[str, str]:
    exact_matches, matcher = _index_unique_names(predicted), FileNameMatcher(predicted)
    labelled_names: dict[str, str] = {}
    for name in labelled:
        matches = [exact_matches[name]] if name in exact_matches else matcher.find(name)
        if len(matches) > 1:
            raise ValueError(
                f"the labelled file {name!r} could be {matches[0]!r} or {matches[1]!r} in the predictions."
                " Give its directory and extension."
            )
        if matches and labelled_names.setdefault(matches[0], name) != name:
            raise ValueError(
                f"the predicted file {matches[0]!r} could be {labelled_names[matches[0]]!r} or {name!r} in the labels."
                " Give each file one row, with its directory and extension."
            )
    return {name: match for match, name in labelled_names.items()}


def _index_unique_names(paths: Sequence[str]) -> dict[str, str]:
    """Each of `paths` by itself and, if no other path has its stem, by its file name and stem.

    These are the usual matches, which `FileNameMatcher` finds ten times more slowly.
    """
    file_names = [path.replace("\\", "/").rpartition("/")[2] for path in paths]
    keys = [name.partition(".")[0].casefold() for name in file_names]
    key_counts, matches = Counter(keys), {}
    for path, name, key in zip(paths, file_names, keys, strict=True):
        if key and key_counts[key] == 1:
            matches[name] = path
            if name.casefold().endswith(IMAGE_SUFFIXES):
                matches[name.rpartition(".")[0]] = path
    return matches | dict(zip(paths, paths, strict=True))


def _find_common_directory(names: Sequence[str]) -> str:
    return re.sub(r"[^/\\]*$", "", os.path.commonprefix(names))  # noqa: RUF071  (either slash, on any system)


def _complete_examples(
    examples: list[Example], predictions: PredictionColumns, numbers: dict[str, int]
) -> list[Example]:
    """Where the labels have no patients or no sources, the predictions may, and so may the file names."""
    sources, patients = [example.source for example in examples], [example.patient for example in examples]
    lacks_sources = set(sources) == {NO_SOURCE}
    if any(patients) and not lacks_sources:
        return examples
    names = [example.id for example in examples]
    matched = predictions.rows.reindex([numbers.get(name, _NO_ROW) for name in names])
    if lacks_sources:
        sources = unify_spelling(matched["source"].fillna(NO_SOURCE).tolist())
    if not any(patients):
        paths = [max(pair, key=len) for pair in zip(names, matched["id"].fillna("").tolist(), strict=True)]
        from_names, patients = find_patients_in_names(paths), matched["patient"].fillna("").tolist()
        patients = [patient or from_names[path] for patient, path in zip(patients, paths, strict=True)]
    return [
        example
        if (source, patient) == (example.source, example.patient)
        else replace(example, source=source, patient=patient)
        for example, source, patient in zip(examples, sources, patients, strict=True)
    ]


def _create_table(
    examples: Sequence[Example], predictions: PredictionColumns, numbers: list[int], notes: list[str]
) -> PredictionTable:
    """`numbers` has each example's row in `predictions`. The "status" metadata applies to rows without a prediction."""
    rows = predictions.rows.reindex(numbers)
    is_valid = rows["status"].eq("").to_numpy(bool)
    y_true, y_pred = np.array([example.label for example in examples]), rows["y_pred"].where(is_valid, "").to_numpy(str)
    predicted_labels = set(y_pred.tolist()) - {""}
    validate_label_count(predicted_labels, predictions.path)
    labels = sorted({*predicted_labels, *y_true.tolist()} - {""})
    # As `find_patients` groups them without DICOM tags. Importing it takes longer than this function.
    patients = np.array([example.patient or row for row, example in enumerate(examples)], object)
    table = PredictionTable(
        labels,
        y_true=y_true,
        y_pred=y_pred,
        probabilities=np.full((len(rows), len(labels)), np.nan),
        groups=format_group_names(pd.factorize(patients)[0], notes),
        uncertain=rows["uncertain"].eq(True).to_numpy(bool),
        metadata={"status": rows["status"].fillna("").replace("", "missing").to_numpy(str)},
        findings=_create_findings(examples, predictions, numbers, is_valid),
    )
    if predictions.probabilities.empty:
        if predictions.may_be_truth and table.is_correct.all():
            notes.append("Every prediction is correct. If that column holds the true labels, use --answer-column.")
        return table

    probabilities = predictions.probabilities.reindex(numbers)
    if len(probabilities.columns) == 1:  # a binary classifier's one probability
        (positive,) = probabilities.columns
        negatives = {label for label in build_label_map(labels).values() if not has_label([positive], label)}
        if len(negatives) != 1:
            raise ValueError(f"{predictions.path} must have a probability for each label, and has only {positive!r}")
        probabilities.insert(0, negatives.pop(), 1 - probabilities[positive])
    values = np.where(is_valid[:, None], probabilities.to_numpy(), np.nan)
    table = replace(table, labels=probabilities.columns.tolist(), probabilities=values)
    if not predicted_labels:
        return table.predict_argmax()
    spellings = match_spellings(labels, table.labels) | {"": ""}
    y_true, y_pred = (np.array([spellings[label] for label in column.tolist()]) for column in (y_true, y_pred))
    table = replace(table, y_true=y_true, y_pred=y_pred)
    _validate_predicted_labels(table, rows, predictions, notes)
    return replace(table, probabilities=np.where(table.has_prediction[:, None], values, np.nan))


def _create_findings(
    examples: Sequence[Example], predictions: PredictionColumns, numbers: list[int], is_valid: np.ndarray
) -> dict[str, FindingColumns]:
    names = predictions.findings.columns.tolist()
    probabilities = np.where(is_valid[:, None], predictions.findings.reindex(numbers).to_numpy(float), np.nan)
    targets, thresholds = get_finding_targets(examples, names), predictions.thresholds.reindex(numbers).to_numpy(float)
    return dict(zip(names, map(FindingColumns, probabilities.T, targets.T, thresholds.T, strict=True), strict=True))


def _validate_predicted_labels(
    table: PredictionTable, rows: pd.DataFrame, predictions: PredictionColumns, notes: list[str]
) -> None:
    """A predicted label need not be the argmax, as a model may have its own threshold, unless its role is ambiguous."""
    is_not_argmax = table.has_prediction & (table.confidence < table.probabilities.max(1))
    if predictions.may_be_truth and is_not_argmax.any():
        header = predictions.prediction_header
        raise ValueError(
            f"{predictions.path}, row {rows.index[is_not_argmax].min()}: {header!r} is not the most probable label, so"
            f" it could hold the predicted or the true labels. Pass --answer-column {header!r} to score it, or"
            f" --answer-column {NO_COLUMN} to score the most probable label."
        )
    has_probability = np.isin(table.y_pred, table.labels) & ~np.isnan(table.probabilities[:, 0])
    if (is_invalid := table.has_prediction & ~has_probability).any():
        number, label = rows.index[is_invalid][0], table.y_pred[is_invalid].item(0)
        raise ValueError(f"{predictions.path}, row {number}: {label!r} has no probability, and other labels have one")
    if not predictions.is_own_format:  # there it is a hierarchical head's usual decision
        files = rows.loc[is_not_argmax, "id"].tolist()
        notes += describe_files("Predicted labels that are not the most probable, scored as given", files)
