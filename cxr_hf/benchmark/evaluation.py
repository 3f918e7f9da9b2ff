"""What evaluating a model and evaluating a prediction table share: options, split selection, notes and results."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from ..data.attributes import Attribute, get_kind
from ..data.config import ColumnMapping
from ..data.examples import EXTERNAL, SPLITS, TEST, TRAIN, VALIDATION, Example, parse_split_name
from ..data.labels import build_label_map, match_findings, match_spellings
from ..data.splits import hold_out_source
from ..models.labels import ABNORMAL, NORMAL, OTHER
from ..utils.storage import RESULTS_NAME, SPLITS_NAME, write_json
from .operating_points import evaluate_operating_points, validate_sensitivity
from .predictions import PredictionTable, get_finding_targets
from .records import THRESHOLD_PREFIX, summarize_predictions, write_records
from .reports import list_headline_metrics
from .subgroups import MIN_PATIENT_COUNT, evaluate_subgroups

ALL_SPLITS = "all"
MAX_LABEL_COUNT = 100
_MIN_RUN_OVERLAP = 0.9  # data with this fraction of a run's (id, label) pairs is the run's own
_MAX_LISTED_FILES = 3
_FAILURE_TITLES = {"refused": "Rejected", "error": "Unreadable", "missing": "Without a prediction"}  # by status


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """The options of `cxr evaluate`. `attributes` are those of `--by`."""

    columns: ColumnMapping = field(default_factory=ColumnMapping)
    splits: Sequence[str] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    hold_out_source: str = ""
    attributes: Sequence[Attribute] = ()
    sensitivity: float | None = None

    def __post_init__(self) -> None:
        if self.sensitivity is not None:
            validate_sensitivity(self.sensitivity)
        # The difference between two binnings of one attribute could be a single patient.
        for kind, count in Counter(map(get_kind, self.attribute_names)).items():
            if count > 1:
                raise ValueError(f"--by must name each attribute once, and names {kind!r} {count} times")

    @property
    def attribute_names(self) -> list[str]:
        return [attribute.name for attribute in self.attributes]


@dataclass(frozen=True)
class Evaluation:
    """The outcome of `cxr evaluate`.

    Attributes:
        input_notes: Warnings from reading the data.
        excluded_count: The input's files and rows that are not in `table`.
        optional_results: `subgroups` and `operating_points`, if they were requested.
    """

    table: PredictionTable
    input_notes: list[str]
    excluded_count: int
    optional_results: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def notes(self) -> list[str]:
        """`input_notes`, then the warnings that follow from the predictions."""
        table, notes = self.table, list(self.input_notes)
        for status, title in _FAILURE_TITLES.items():
            ids = table.ids[table.metadata["status"] == status].tolist()
            notes += describe_files(f"{title}, and counted as errors", ids)
        return notes + _describe_labels(table.labelled) + _describe_findings(table)

    @cached_property
    def results(self) -> dict[str, Any]:
        """The content of `results.json`."""
        table, status_counts = self.table, Counter(self.table.metadata["status"].tolist())
        counts = {
            "pictures": len(table),
            "patients": int(table.group_indices.max()) + 1,
            "answered": status_counts["ok"],
            "refused": status_counts["refused"],
            "unreadable": status_counts["error"],
            "missing": status_counts["missing"],
            "left_out": self.excluded_count,
            "label_unknown": int((~table.has_true_label).sum()),
            "label_not_in_model": int((~table.labelled.has_known_label).sum()),
        }
        matrix = table.compute_confusion_matrix()
        confusion = {"truth": matrix.y_true, "called": matrix.y_pred, "counts": matrix.counts}
        details = {"counts": counts, "confusion": confusion, "notes": self.notes}
        return {**summarize_predictions(table), **self.optional_results, **details}

    @property
    def summary(self) -> dict[str, Any]:
        """`results` with the overall metrics at the top level, the headline ones first."""
        results = dict(self.results)
        overall = results.pop("overall")
        return {name: overall[name] for name in list_headline_metrics(results) if name in overall} | overall | results

    def save(self, directory: Path) -> None:
        """Write the predictions, the results and the plots."""
        from .plots import create_plots  # matplotlib is slow to import

        write_records(directory, self.table)
        write_json(directory / RESULTS_NAME, self.results)
        for name, figure in create_plots(self.table).items():
            figure.savefig(directory / f"{name}.png")


def create_evaluation(
    table: PredictionTable, examples: Sequence[Example], config: EvaluationConfig, notes: list[str], excluded_count: int
) -> Evaluation:
    """`table` has a row for each of `examples`, which `select_examples` chose. Their attributes are not kept."""
    results: dict[str, Any] = {}
    if config.sensitivity is not None:
        is_validation = table.metadata["split"] == VALIDATION
        if is_validation.all() or not is_validation.any():
            split = "held-out" if is_validation.all() else VALIDATION
            raise ValueError(f"--sensitivity requires predictions for labelled {split} images, and there is none")
        validation, table = table[is_validation], table[~is_validation]
        examples = list(compress(examples, ~is_validation))
        results["operating_points"] = evaluate_operating_points(validation, table, config.sensitivity, notes)
        if shared_count := len(np.intersect1d(validation.groups, table.groups)):
            notes.append(
                f"Patients in both validation and a held-out split, biasing the operating points: {shared_count:,}."
            )
    for attribute in config.attributes:
        name = attribute.name
        cells = [example.attributes.get(name, "") for example in examples]
        subgroups = evaluate_subgroups(table, attribute, table.sources.tolist() if _is_source(name) else cells)
        results.setdefault("subgroups", {})[name] = subgroups
        if subgroups["unknown"]:
            notes.append(f"Images with a missing or invalid {name}, in no subgroup: {subgroups['unknown']:,}.")
        if not subgroups["groups"]:
            notes.append(f"No subgroups by {name}: fewer than two have {MIN_PATIENT_COUNT} patients.")
    return Evaluation(table, notes, excluded_count, results)


def _is_source(attribute_name: str) -> bool:
    return get_kind(attribute_name) == "source"


def list_absent_attributes(examples: Sequence[Example], config: EvaluationConfig) -> list[str]:
    """The names in `--by` that have no column."""
    return [
        name
        for name in config.attribute_names
        if not (_is_source(name) or any(name in example.attributes for example in examples))
    ]


def _describe_labels(table: PredictionTable) -> list[str]:
    notes = []
    if unknown_counts := Counter(table.y_true[~table.has_known_label].tolist()):
        labels = ", ".join(f"{label!r} ({count:,})" for label, count in unknown_counts.most_common())
        binary_note = " They are abnormal in normal vs abnormal." if NORMAL in table.labels else ""
        other_note = f", and for another disease --rename OLD={OTHER}" if OTHER in table.labels else ""
        notes.append(
            "True labels that the model lacks count as errors in accuracy, and are excluded from loss and calibration:"
            f" {labels}.{binary_note} If one is a synonym of a model label, use --rename OLD=NEW{other_note}."
        )
    if not table.has_probabilities:
        if absent := [repr(label) for label in table.labels if label not in table.present_labels]:
            notes.append(f"No image is labelled {', '.join(absent)}. For another spelling, use --rename OLD=NEW.")
        notes.append("No column holds a label's probability, so labels have no AUROC, loss, RMSE or calibration.")
    return notes


def _describe_findings(table: PredictionTable) -> list[str]:
    findings = {name: columns for name, columns in table.findings.items() if columns.is_known.any()}
    notes = describe_files(
        "Findings without both positive and negative images, excluded from the means",
        [name for name, columns in findings.items() if not columns.has_both_classes],
    )
    notes += describe_files(
        f"Findings whose sensitivity and specificity need a threshold, from --model or a column {THRESHOLD_PREFIX}NAME",
        [name for name, columns in findings.items() if np.isnan(columns.thresholds).all()],
    )
    notes += describe_files(
        "Findings with scores outside 0 to 1, which were read as logits or other raw scores",
        [name for name, columns in findings.items() if (np.abs(columns.probabilities - 0.5) > 0.5).any()],
    )
    lacks_probability = [columns.is_known & np.isnan(columns.probabilities) for columns in findings.values()]
    is_incomplete = table.has_prediction & np.any(lacks_probability, 0)
    ids = table.ids[is_incomplete].tolist()
    return notes + describe_files("Without a finding's probability, and counted as errors for it", ids)


def describe_files(description: str, names: Collection[str]) -> list[str]:
    """One note that counts `names` and lists the first few, or no note if there are none."""
    listed = sorted(names)[:_MAX_LISTED_FILES]
    if len(names) > len(listed):
        listed.append("...")
    return [f"{description}: {len(names):,} ({', '.join(listed)})."] if listed else []


def select_examples(
    examples: list[Example], config: EvaluationConfig, notes: list[str]
) -> tuple[list[Example], np.ndarray]:
    """`examples` with their final splits, and the mask of those that need a prediction. Appends to `notes`.

    Raises:
        ValueError: The data lacks a requested source or split, or the splits that `config.sensitivity` needs.
    """
    if config.hold_out_source:
        moved = hold_out_source(examples, config.hold_out_source)
        pairs = zip(examples, moved, strict=True)
        if count := sum(old.split in (TRAIN, VALIDATION) and new.split == EXTERNAL for old, new in pairs):
            notes.append(
                f"{config.hold_out_source} had {count:,} images in train or validation, so it is not external to a"
                " model that was developed on those splits."
            )
        is_unsplit = not any(example.split for example in examples)
        examples = [replace(example, split=example.split or TEST) for example in moved] if is_unsplit else moved
    splits = choose_splits(examples, config.splits, notes)
    if config.sensitivity is not None:
        if not any(example.split == VALIDATION for example in examples):
            raise ValueError(
                "--sensitivity chooses its thresholds on the validation split, and the data has none. Mark validation"
                " and test images, with a split column or with directories of those names."
            )
        if VALIDATION in splits:
            raise ValueError(
                "--sensitivity chooses its thresholds on the validation split, so it must report on another split,"
                " such as test, and not on validation"
            )
        splits.add(VALIDATION)
    return examples, np.array([example.split in splits for example in examples])


def choose_splits(examples: Sequence[Example], requested: Sequence[str], notes: list[str]) -> set[str]:
    """The `requested` splits. The default is test and external, else validation, else all. Appends to `notes`.

    Raises:
        ValueError: `examples` has no row in a requested split.
    """
    sizes = Counter(example.split for example in examples)
    if ALL_SPLITS in requested:
        splits = set(sizes)
    elif requested:
        available = [split for split in SPLITS if sizes[split]]
        if invalid := [name for name in requested if parse_split_name(name) not in available]:
            choices = ", ".join([*available, ALL_SPLITS])
            raise ValueError(f"--split must be among {choices} for this data, got {invalid[0]!r}")
        splits = {parse_split_name(name) for name in requested}
    else:
        splits = {TEST, EXTERNAL} & set(sizes) or {VALIDATION} & set(sizes) or set(sizes)
    if excluded := [f"{sizes[split]:,} in {split or 'no split'}" for split in sorted(sizes.keys() - splits)]:
        included = " and ".join(split for split in SPLITS if split in splits)
        notes.append(f"Scored on {included} only, excluding {', '.join(excluded)}. Choose with --split.")
    if development := " and ".join(split for split in (TRAIN, VALIDATION) if split in splits):
        notes.append(f"The metrics include {development}, and are optimistically biased for a model developed there.")
    return splits


def apply_run_splits(examples: list[Example], model_directory: Path | None, notes: list[str]) -> list[Example]:
    """If `examples` are the model's training data, give them the splits in its `splits.csv`. Appends to `notes`."""
    if not (model_directory and (model_directory / SPLITS_NAME).is_file()):
        return examples
    from ..data.dataset import read_splits  # imports `datasets`, which is slow

    if not (run_examples := read_splits(model_directory)):
        return examples
    spellings = match_spellings({example.label for example in run_examples}, {example.label for example in examples})
    run_splits = {(example.id, spellings[example.label]): example.split for example in run_examples}
    splits = [run_splits.get((example.id, example.label)) for example in examples]
    if len(splits) - splits.count(None) < _MIN_RUN_OVERLAP * len(run_splits):
        ids = [example.id for example, split in zip(examples, splits, strict=True) if split in (TRAIN, VALIDATION)]
        notes += describe_files("Images with the name and label of one in the model's train or validation split", ids)
        return examples
    notes.append(f"The model was trained on this data, so the splits are those in its {SPLITS_NAME}.")
    return [replace(example, split=split or example.split) for example, split in zip(examples, splits, strict=True)]


def find_scorable_examples(examples: Sequence[Example], findings: Sequence[str], notes: list[str]) -> np.ndarray:
    """The mask of the `examples` that have a label, or a target for one of the model's `findings`. Appends to `notes`.

    Raises:
        ValueError: There is no such example.
    """
    true_findings = match_findings({name for example in examples for name in example.findings}, findings)
    unscored = [name for name, match in true_findings.items() if match not in findings]
    notes += describe_files("True findings without a prediction, not scored", unscored)
    is_scorable = ~np.isnan(get_finding_targets(examples, findings)).all(1)
    is_scorable |= np.array([bool(example.label) for example in examples], bool)
    if not is_scorable.any():
        raise ValueError(
            f"an image must have a true label or one of the predicted findings ({', '.join(findings) or 'none'}),"
            f" and none has. The true findings are {', '.join(sorted(true_findings)) or 'none'}."
        )
    skipped = [example.id for example in compress(examples, ~is_scorable)]
    notes += describe_files("With no target that was predicted, skipped", skipped)
    return is_scorable


def validate_label_count(labels: Collection[str], location: object) -> None:
    """Raise ValueError for more than `MAX_LABEL_COUNT` distinct `labels`, which suggests a column of ids."""
    if len(labels) > MAX_LABEL_COUNT:
        raise ValueError(
            f"{location} must have at most {MAX_LABEL_COUNT} different labels, and has {len(labels):,}, such as"
            f" {min(labels)!r}. Check that the correct column was read."
        )


def resolve_label_names(
    model_labels: Sequence[str], examples: Sequence[Example], renames: Mapping[str, str], notes: list[str]
) -> dict[str, str]:
    """Map each model label and true label to its name in the results. Appends to `notes`.

    That is its canonical spelling, after `renames`. If the model or the data has only normal and abnormal, the other
    side's diseases are merged into abnormal.

    Raises:
        ValueError: A key of `renames` matches no label, or no true label matches a model label.
    """
    true_labels = sorted({example.label for example in examples} - {""})
    labels = [*model_labels, *true_labels]
    spellings = build_label_map([*labels, *renames, *renames.values()])
    if unused := [name for name in renames if spellings[name] not in map(spellings.get, labels)]:
        raise ValueError(f"--rename must name one of the labels {', '.join(sorted(set(labels)))}, got {unused[0]!r}")
    renamed = {spellings[old]: spellings[new] for old, new in renames.items()}
    label_map = {label: renamed.get(spellings[label], spellings[label]) for label in labels}
    model_names, true_names = ({label_map[label].casefold() for label in side} for side in (model_labels, true_labels))
    for binary, detailed in ((true_names, model_names), (model_names, true_names)):
        diseases = sorted(detailed - {NORMAL, ABNORMAL})
        if binary - {NORMAL} == {ABNORMAL} and NORMAL in detailed and diseases:
            notes.append(f"The task is {NORMAL} vs {ABNORMAL}, so these are {ABNORMAL}: {', '.join(diseases)}.")
            return {label: NORMAL if name == NORMAL else ABNORMAL for label, name in label_map.items()}
    if true_names and model_names.isdisjoint(true_names):
        raise ValueError(
            f"the true labels ({', '.join(true_labels)}) must include one of the model's"
            f" ({', '.join(model_labels)}). Map them with --rename OLD=NEW."
        )
    return label_map


def get_patient_sort_key(example: Example) -> tuple[str, str]:
    """Groups are numbered in this order, so that the order of the input rows cannot change an interval."""
    return example.patient or example.id, example.id


def format_group_names(groups: np.ndarray, notes: list[str]) -> np.ndarray:
    """Group indices as zero-padded numbers from 1, which are stored instead of patient ids. Appends to `notes`."""
    group_count = groups.max() + 1
    if group_count == len(groups):
        notes.append("No patient is known to have two images, so the confidence intervals treat images as independent.")
    return np.strings.zfill((groups + 1).astype(str), len(str(group_count)))
