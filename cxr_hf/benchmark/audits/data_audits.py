"""Audits of a dataset: shortcuts that predict the label without anatomy, and leakage between the provided splits."""

import numpy as np
import pandas as pd

from ...data.examples import EXTERNAL, SPLITS, TRAIN
from ...data.sources import SOURCES, describe_source_confounding
from ...models.labels import DecisionRule
from ...models.preprocessing import MIN_DECODE_SIZE
from ...reading import read_picture
from ...utils.tables import Table
from ..bootstrap import compute_metrics, to_quantity
from ..predictions import PredictionTable
from ..reports import create_metric_table
from . import BASELINE_TITLES, AuditStatus
from .blind import FEATURE_SLICES, THUMBNAIL_SIZE, blind_probabilities
from .context import AuditDataset, CannotRunError, correct_for_chance, define_audit, require_sample_size
from .report import MAX_THUMBNAILS, AuditResult, create_thumbnail, grade_value, select_status

BASELINE_WARN, BASELINE_FAIL = 0.2, 0.5
PERMUTATION_COUNT = 20
MAX_CHANCE_ACCURACY = 0.9
_BASELINE_RULE = f"Warns at a chance-corrected score of {BASELINE_WARN:.0%}, and fails at {BASELINE_FAIL:.0%}."


def _compute_source_accuracy(counts: pd.DataFrame) -> float:
    """The highest balanced accuracy of any classifier that sees only the source, from (sources, labels) counts."""
    return float((counts / counts.sum()).max(axis=1).sum() / len(counts.columns))


@define_audit(
    "class_by_source",
    "The best balanced accuracy of a classifier that sees only the source, outside the external split. Chance is the"
    " same with permuted labels.",
    f"{_BASELINE_RULE} Also fails when some sources almost determine one label.",
)
def audit_source_confounding(dataset: AuditDataset) -> AuditResult:
    rows = dataset.rows[(dataset.rows["provided_split"] != EXTERNAL) & (dataset.rows["label"] != "")]
    if rows["source"].nunique() < 2:
        raise CannotRunError("The dataset has fewer than two sources. Add a source column with each image's hospital.")
    if rows["label"].nunique() < 2:
        raise CannotRunError("The dataset has only one label.")
    require_sample_size(len(rows), "images")

    def count_labels(labels: np.ndarray) -> pd.DataFrame:
        return rows.groupby(["source", labels]).size().unstack(fill_value=0)

    labels, rng = rows["label"].to_numpy(), np.random.default_rng(0)
    counts = count_labels(labels)
    accuracy = _compute_source_accuracy(counts)
    null_accuracies = [
        _compute_source_accuracy(count_labels(rng.permutation(labels))) for _ in range(PERMUTATION_COUNT)
    ]
    chance = float(np.mean(null_accuracies))
    if chance > MAX_CHANCE_ACCURACY:
        raise CannotRunError("Nearly every image has its own source, so sources cannot be compared.")
    warnings = describe_source_confounding(counts.to_dict("index"))
    summary = f"The source alone gives a balanced accuracy of {accuracy:.1%}; chance is {chance:.1%}."
    return AuditResult(
        AuditStatus.FAIL
        if warnings
        else grade_value(correct_for_chance(accuracy, chance), BASELINE_WARN, BASELINE_FAIL),
        " ".join([summary, *warnings]),
        len(rows),
        {"balanced_accuracy": accuracy, "chance": chance, "counts": counts.to_dict("index")},
        Table(["Source", *counts.columns], list(counts.itertuples())),
        {"Source only": accuracy, "Chance": chance},
    )


@define_audit(
    "blind_baselines",
    "The majority class, and class-balanced logistic regressions on a thumbnail and on the intensity histogram, fitted"
    " on train. The best one is graded.",
    f"{_BASELINE_RULE} To fail, its confidence interval must be above chance.",
)
def audit_shortcut_baselines(dataset: AuditDataset) -> AuditResult:
    if not dataset.is_splittable:
        raise CannotRunError("It needs two or more labels, each with enough patients for train and validation.")
    y_true, splits, groups = (dataset.rows[name].to_numpy(str) for name in ("label", "split", "group"))
    splits, split = np.where(y_true == "", "", splits), dataset.test_split  # an image without a label is not used
    is_train = splits == TRAIN
    labels = np.unique(y_true[is_train]).tolist()
    is_test = (splits == split) & np.isin(y_true, labels)
    require_sample_size(is_test.sum(), f"images in the {split} split")
    if (label_count := len(set(y_true[is_test]))) < 2:
        raise CannotRunError(f"The {split} split has only one of the labels.")

    features, metrics, scores = dataset.features, ["accuracy", "balanced_accuracy"], {}
    outputs = blind_probabilities(features[is_train], y_true[is_train], features[is_test], labels, balanced=True)
    rule = DecisionRule(labels)
    for name, probabilities in outputs.items():
        table = PredictionTable.from_probabilities(rule, y_true[is_test], probabilities, groups[is_test])
        scores[name] = compute_metrics(table, metrics)
    best_name = max(scores, key=lambda name: scores[name]["balanced_accuracy"]["value"])
    best, chance = scores[best_name]["balanced_accuracy"], 1 / label_count
    is_significant = best["low"] > chance

    summary = (
        f"The best shortcut baseline, the {BASELINE_TITLES[best_name].lower()}, has a balanced accuracy of"
        f" {to_quantity(best)} on {is_test.sum():,} {split} images; chance is {chance:.1%}."
    )
    summary += " Compare models with this baseline." if is_significant else " That is not statistically significant."
    if excluded_count := (splits == split).sum() - is_test.sum():
        summary += f" {excluded_count:,} more have a label that train lacks, and are excluded."
    scores_by_title = {BASELINE_TITLES[name]: estimates for name, estimates in scores.items()}
    thumbnails = features[:, FEATURE_SLICES["thumbnail"]].reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    return AuditResult(
        grade_value(correct_for_chance(best["value"], chance), BASELINE_WARN, BASELINE_FAIL, is_significant),
        summary,
        best["count"],
        {"split": split, "chance": chance, "baselines": scores},
        create_metric_table(scores_by_title, metrics, "Baseline"),
        {title: estimates["balanced_accuracy"]["value"] for title, estimates in scores_by_title.items()},
        [
            create_thumbnail(f"Mean thumbnail of {label}", thumbnails[is_train & (y_true == label)].mean(0))
            for label in labels
        ],
    )


def _select_mixed_sets(rows: pd.DataFrame, key: str, column: str) -> pd.DataFrame:
    """The rows whose `key` occurs with several values of `column`. A missing key matches no other."""
    return rows[rows.groupby(key)[column].transform("nunique") > 1]


def _create_leakage_table(rows: pd.DataFrame, leaked_rows: pd.DataFrame, header: str) -> Table:
    totals, leaked = rows["provided_split"].value_counts(), leaked_rows["provided_split"].value_counts()
    cells = [(split, int(totals[split]), int(leaked.get(split, 0))) for split in SPLITS if split in totals]
    return Table(["Split", "Images", header], cells)


def _create_file_table(rows: pd.DataFrame, key: str) -> Table | None:
    """The sets of rows with equal `key` are numbered from 1, so that no patient id is shown."""
    rows = rows.assign(number=pd.factorize(rows[key])[0] + 1).sort_values("number", kind="stable")
    cells = rows[["number", "id", "provided_split", "label"]].to_numpy().tolist()
    return Table(["Set", "File", "Split", "Label"], cells) if cells else None


@define_audit(
    "near_copies",
    "Detects resized, re-encoded, intensity-transformed and mirrored duplicates, but not cropped or rotated ones.",
    "Fails when a set spans two provided splits. Warns when its labels differ, or if a dataset without splits has any.",
)
def audit_duplicate_leakage(dataset: AuditDataset) -> AuditResult:
    has_splits = dataset.rows["provided_split"].nunique() > 1
    duplicates = dataset.rows[dataset.rows.duplicated("cluster", keep=False)]
    leaks = _select_mixed_sets(duplicates, "cluster", "provided_split")
    conflicts = _select_mixed_sets(duplicates[duplicates["label"] != ""], "cluster", "label")
    set_count, leak_count, conflict_count = (rows["cluster"].nunique() for rows in (duplicates, leaks, conflicts))
    if has_splits:
        flagged = pd.concat([leaks, conflicts.drop(leaks.index, errors="ignore")])
        summary = f"Sets of near-duplicates: {leak_count:,} across splits, and {set_count - leak_count:,} within one."
    else:
        flagged, summary = duplicates, f"The dataset has no splits. Sets of near-duplicates: {set_count:,}."
        if set_count:
            summary += " A random split would leak them; training keeps each set in one split."
    if conflict_count:
        summary += f" Sets with conflicting labels: {conflict_count:,}."

    pairs, column = [], "provided_split" if leak_count else "label"
    for cluster in flagged["cluster"].unique()[:MAX_THUMBNAILS]:
        members = flagged[flagged["cluster"] == cluster]
        second_index = max((members[column] != members[column].iloc[0]).argmax(), 1)  # one that differs, if any does
        pairs.append(members.index[[0, second_index]])
    files, thumbnails = dict(dataset.stream_files(np.ravel(pairs))), []
    for pair in pairs:
        captions = [f"{row.id} ({row.provided_split or row.label})" for row in flagged.loc[pair].itertuples()]
        panels = [read_picture(files[index], MIN_DECODE_SIZE).pixels for index in pair]
        thumbnails.append(create_thumbnail(" and ".join(captions), *panels))
    return AuditResult(
        select_status(leak_count > 0, not flagged.empty),
        summary,
        len(dataset.rows),
        {"sets": set_count, "sets_across_splits": leak_count, "sets_with_mixed_labels": conflict_count},
        _create_leakage_table(dataset.rows, leaks, "With a duplicate in another split") if has_splits else None,
        images=thumbnails,
        files=_create_file_table(flagged, "cluster"),
    )


@define_audit(
    "shared_patients",
    "Patients come from a patient column, the DICOM PatientID or a public dataset's file names.",
    "Fails when a patient is in two of the provided splits. Warns when the patients of some images are unknown.",
)
def audit_patient_leakage(dataset: AuditDataset) -> AuditResult:
    rows = dataset.rows
    unknown_count = int(rows["patient"].isna().sum())
    if unknown_count == len(rows):
        raise CannotRunError("No image has a patient id. Add a patient column, or use DICOM files with a PatientID.")
    if rows["provided_split"].nunique() < 2:
        raise CannotRunError("The dataset has no splits. Training creates them, and keeps each patient in one.")
    leaks = _select_mixed_sets(rows, "patient", "provided_split")
    leak_count = leaks["patient"].nunique()
    summary = f"Patients with images in two splits: {leak_count:,}. {dataset.patient_description}"
    anonymous_sources = [
        name for name in sorted(set(rows["source"]) & set(SOURCES)) if not SOURCES[name].has_patient_ids
    ]
    if anonymous_sources:
        summary += f" No patient ids are known for {', '.join(anonymous_sources)}."
    return AuditResult(
        select_status(leak_count > 0, bool(unknown_count or anonymous_sources)),
        summary,
        len(rows),
        {"patients_across_splits": leak_count, "pictures_without_patient": unknown_count},
        _create_leakage_table(rows, leaks, "With a patient in another split"),
        files=_create_file_table(leaks, "patient"),
    )
