"""Score a model on labelled data, through the reader and the input filter of `cxr predict`."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..data.attributes import AGE, DICOM_KEYWORDS, SEX, VIEW, Attribute, get_kind, read_dicom_attributes
from ..data.config import ColumnMapping
from ..data.duplicates import find_patients
from ..data.examples import EXTERNAL, TEST, Example, SkippedExample
from ..data.labels import match_spellings, normalize_finding
from ..data.layouts import index_dataset
from ..inference.backends import Backend, ModelLike, create_backend, load_backend
from ..inference.prediction import predict_sources
from ..reading import ReadError, Source
from ..reading.reader import read_patient_digest, read_tags
from ..utils.directories import create_output_directory
from ..utils.parallel import track_progress
from ..utils.storage import PREDICTIONS_NAME, read_json, write_json
from .evaluation import (
    Evaluation,
    EvaluationConfig,
    apply_run_splits,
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
from .prediction_columns import has_label
from .predictions import (
    PredictionTable,
    concatenate_tables,
    create_findings,
    create_metadata,
    get_finding_targets,
    relabel,
)
from .records import read_records, write_results
from .subgroups import SUBGROUPS_NAME, evaluate_subgroups

_STORED_ATTRIBUTES = [Attribute.parse(name) for name in (SEX, AGE, VIEW)]


def evaluate(
    model: ModelLike | Callable[[np.ndarray], Any],
    data: str | os.PathLike[str],
    labels: str | os.PathLike[str] | None = None,
    *,
    model_labels: Sequence[str] = (),
    model_findings: Sequence[str] = (),
    split: str | Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
    by: str | Sequence[str] = (),
    sensitivity: float | None = None,
    hold_out_source: str = "",
    trust_remote_code: bool = False,
    output: str | os.PathLike[str] | None = None,
    **columns: Any,
) -> dict[str, Any]:
    """Evaluate a model on labelled X-rays, and return what `cxr evaluate --format json` prints.

    The arguments that are not described here are the options of that command.

    Args:
        model: A name, directory or Hub repository, a `Backend`, or a callable as `create_backend` takes it.
        labels: A label table, if `data` does not hold the labels.
        model_labels: The names of a callable's mutually exclusive outputs.
        model_findings: The names of a callable's independent outputs, which follow those.
        columns: The fields of `ColumnMapping`, such as `patient_column`.

    Raises:
        ValueError: For an unusable model, unusable data or an invalid option.
    """
    config = EvaluationConfig(
        columns=ColumnMapping(**columns),
        splits=[split] if isinstance(split, str) else split,
        renames=rename or {},
        hold_out_source=hold_out_source,
        attributes=list(map(Attribute.parse, [by] if isinstance(by, str) else by)),
        sensitivity=sensitivity,
    )
    backend = load_backend(wrap_callable(model, model_labels, model_findings), trust_remote_code)
    with create_output_directory(output) if output else nullcontext() as output_directory:
        evaluation = evaluate_model(backend, data, Path(labels) if labels else None, config)
        if output_directory:
            evaluation.save(output_directory)
    return evaluation.summary


def wrap_callable(
    model: ModelLike | Callable[[np.ndarray], Any], labels: Sequence[str], findings: Sequence[str]
) -> ModelLike:
    """A callable as a `Backend`, and any other `model` as is. Raises ValueError unless only a callable has names."""
    if callable(model) != bool(len(labels) + len(findings)):
        raise ValueError("model_labels or model_findings must name the outputs of a callable, and of no other model")
    return create_backend(model, labels, findings) if callable(model) else model


def score_examples(
    backend: Backend,
    examples: Sequence[Example],
    files: Iterable[Source],
    groups: np.ndarray | None = None,
    description: str = "scoring",
) -> PredictionTable:
    """Predict each image as `cxr predict` does, input filter included. The rows are in the order of `examples`.

    Args:
        files: The image of each example. It is consumed lazily.
        groups: The bootstrap group of each example. By default each is its own.
        description: The title of the progress bar.
    """
    results = (result.prediction for result in predict_sources(files, backend))
    predictions = list(track_progress(results, description, len(examples)))
    rule = backend.decision_rule
    finding_probabilities = _stack_probabilities([prediction["findings"] for prediction in predictions], rule.findings)
    return PredictionTable(
        backend.labels,
        y_true=np.array([example.label for example in examples], str),
        y_pred=np.array([prediction["label"] or "" for prediction in predictions], str),
        probabilities=_stack_probabilities([prediction["probabilities"] for prediction in predictions], rule.labels),
        groups=np.arange(len(examples)) if groups is None else groups,
        uncertain=np.array([prediction["uncertain"] for prediction in predictions], bool),
        metadata=create_metadata(examples, [prediction["status"] for prediction in predictions]),
        findings=create_findings(rule, finding_probabilities, get_finding_targets(examples, rule.findings)),
    )


def _stack_probabilities(rows: Sequence[Mapping[str, float] | None], names: Sequence[str]) -> np.ndarray:
    """(rows, names), with NaN in a row that is None."""
    values = [[row[name] if row else np.nan for name in names] for row in rows]
    return np.array(values, float).reshape(len(rows), len(names))


def evaluate_model(
    model: ModelLike, data: str | os.PathLike[str], labels_path: Path | None, config: EvaluationConfig
) -> Evaluation:
    """`cxr evaluate --data`. `data` and `labels_path` take the same forms as in training."""
    backend = load_backend(model)
    known_labels = [*backend.labels, *config.renames]
    index = index_dataset(data, labels_path, config.columns, known_labels, config.attribute_names)
    notes = _describe_skipped(index.skipped)
    notes += describe_files("Duplicate rows in the labels, counted once", index.repeated_ids)
    if not index.examples:
        raise ValueError(f"{data} must hold labelled images, and has none")
    true_labels = {example.label for example in index.examples}
    validate_label_count(true_labels, labels_path or data)
    # A name that is both a label and a finding, such as `pneumonia`, means the label.
    finding_renames = {
        old: new
        for old, new in config.renames.items()
        if normalize_finding(old) in backend.decision_rule.findings
        and not has_label({*true_labels, *backend.labels}, old)
    }
    backend = backend.rename(finding_renames)
    label_renames = {old: new for old, new in config.renames.items() if old not in finding_renames}

    examples, is_selected = select_examples(apply_run_splits(index.examples, backend.directory, notes), config, notes)
    is_scorable = find_scorable_examples(list(compress(examples, is_selected)), backend.decision_rule.findings, notes)
    is_selected[np.flatnonzero(is_selected)] = is_scorable
    examples = list(compress(examples, is_selected))
    label_map = resolve_label_names(backend.labels, examples, label_renames, notes)
    tag_names = list_absent_attributes(examples, config)
    files = compress(_validate_dicom_attributes(index.files, tag_names), is_selected)

    headers: list[tuple[bytes, dict[str, str]]] = []
    table = score_examples(backend, examples, _collect_dicom_headers(files, tag_names, headers))
    order = np.array(sorted(range(len(examples)), key=lambda row: get_patient_sort_key(examples[row])))
    examples = [replace(examples[row], attributes={**examples[row].attributes, **headers[row][1]}) for row in order]
    grouping = find_patients(examples, [headers[row][0] for row in order])
    notes += grouping.warnings
    table = relabel(replace(table[order], groups=format_group_names(grouping.groups, notes)), label_map)
    return create_evaluation(table, examples, config, notes, len(index.skipped) + int((~is_scorable).sum()))


def _validate_dicom_attributes(files: Iterable[Source], names: Sequence[str]) -> Iterable[Source]:
    """Return `files`. Raises ValueError, before any inference, unless DICOM tags can hold the attributes `names`.

    Of a dataset whose files are streamed, only the first is checked.
    """

    def is_dicom(file: Source) -> bool:
        with suppress(ReadError):
            return bool(read_tags(file, ["Modality"]))
        return False

    if not isinstance(candidates := files, Sequence):
        candidates = list(islice(stream := iter(files), 1))
        files = chain(candidates, stream)
    for name in names:
        if get_kind(name) not in DICOM_KEYWORDS or not any(map(is_dicom, candidates)):
            raise ValueError(
                f"--by must name a column of the label table or dataset or, for DICOM files, one of"
                f" {', '.join(DICOM_KEYWORDS)}, got {name!r}"
            )
    return files


def _collect_dicom_headers(
    files: Iterable[Source], attribute_names: Sequence[str], headers: list[tuple[bytes, dict[str, str]]]
) -> Iterator[Source]:
    """Yield `files`, appending each one's patient digest and attributes to `headers`. `files` may be an iterator."""
    for file in files:
        try:
            attributes = read_dicom_attributes(file, attribute_names) if attribute_names else {}
            headers.append((read_patient_digest(file), attributes))
        except ReadError:  # scoring reports it
            headers.append((b"", {}))
        yield file


def _describe_skipped(skipped: Sequence[SkippedExample]) -> list[str]:
    ids_by_code = defaultdict(list)
    for example in skipped:
        ids_by_code[example.code].append(example.id)
    return [note for code, ids in ids_by_code.items() for note in describe_files(f"{code.description}, skipped", ids)]


def score_model(model_directory: Path, data_directory: Path) -> None:
    """Score the test and external splits, and write `predictions.csv` and `results.json` into `model_directory`."""
    backend = load_backend(model_directory)
    index = index_dataset(data_directory, None, ColumnMapping(), backend.labels)
    is_selected = np.array([example.split in (TEST, EXTERNAL) for example in index.examples], bool)
    if is_selected.any():
        is_selected &= find_scorable_examples(index.examples, backend.decision_rule.findings, [])
    examples = list(compress(index.examples, is_selected))
    if not examples:
        raise ValueError(f"{data_directory} must hold labelled images in a test or external split, and has none")
    if index.is_grouped:  # the dataset's own groups, which are not patient ids
        groups = np.array([example.patient or example.id for example in examples])
    else:
        groups = format_group_names(find_patients(examples).groups, [])
    table = score_examples(backend, examples, compress(index.files, is_selected), groups, model_directory.name)
    table = relabel(table, match_spellings({example.label for example in examples}, backend.labels))
    write_results(model_directory, table[np.argsort(table.metadata["split"] == EXTERNAL, kind="stable")])
    write_subgroup_results(model_directory, data_directory)


def rescore_model(model_directory: Path, data_directory: Path) -> None:
    """As `score_model`, for the rows of the saved `predictions.csv`, whatever their split in `data_directory`.

    Those are the rows that were held out when the model was trained. A row whose image `data_directory` lacks keeps
    its probabilities and status, and gets the label, `uncertain` flag and thresholds of the model's decision rule.
    """
    backend, saved = load_backend(model_directory), read_records(model_directory)
    if list(saved.labels) != list(backend.labels):
        raise ValueError(
            f"{model_directory / PREDICTIONS_NAME} must have the model's labels, {list(backend.labels)}, and has"
            f" {list(saved.labels)}. Delete it, if it belongs to an earlier model."
        )
    index = index_dataset(data_directory, None, ColumnMapping(), backend.labels)
    saved_rows = {image_id: row for row, image_id in enumerate(saved.ids.tolist())}
    is_selected = [example.id in saved_rows for example in index.examples]
    examples = list(compress(index.examples, is_selected))
    scored = score_examples(backend, examples, compress(index.files, is_selected), description=model_directory.name)
    rule = backend.decision_rule
    findings = {
        name: saved.findings[name]._replace(thresholds=np.full(len(saved), threshold))
        for name, threshold in zip(rule.findings, rule.finding_thresholds, strict=True)
        if name in saved.findings
    }
    fallback = PredictionTable.from_probabilities(
        rule, saved.y_true, saved.probabilities, saved.groups, saved.metadata, findings
    )
    rows = np.arange(len(saved))  # into `fallback` followed by `scored`
    rows[[saved_rows[example.id] for example in examples]] = len(saved) + np.arange(len(scored))
    table = concatenate_tables([fallback, scored])[rows]
    metadata = {**saved.metadata, "status": table.metadata["status"]}
    write_results(model_directory, replace(table, y_true=saved.y_true, groups=saved.groups, metadata=metadata))
    write_subgroup_results(model_directory, data_directory)


def write_subgroup_results(model_directory: Path, data_directory: Path) -> None:
    """Write `subgroups.json` from the saved `predictions.csv` and the dataset's sex, age and view, with no inference.

    It has each source with subgroups, and is deleted if there is none. A source with predicted rows that the dataset
    lacks keeps its entry, as `rescore_model` keeps those rows.
    """
    names = [attribute.name for attribute in _STORED_ATTRIBUTES]
    examples = index_dataset(data_directory, None, ColumnMapping(), attribute_names=names).examples
    attributes, path = {example.id: example.attributes for example in examples}, model_directory / SUBGROUPS_NAME
    stored = read_json(path) if path.exists() else {}
    by_source: dict[str, dict[str, Any]] = defaultdict(dict)
    for source, table in read_records(model_directory).group_by("source").items():
        if not attributes.keys() >= set(ids := table.ids.tolist()):
            if source in stored:
                by_source[source] = stored[source]
            continue
        for attribute in _STORED_ATTRIBUTES:
            cells = [attributes[image_id].get(attribute.name, "") for image_id in ids]
            if (results := evaluate_subgroups(table, attribute, cells))["groups"]:
                by_source[source][attribute.name] = results
    if by_source:
        write_json(path, by_source)
    else:
        path.unlink(missing_ok=True)
