"""The table of per-image predictions that every metric, plot and report reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..data.examples import NO_SPLIT, Example
from ..data.labels import build_label_map, match_findings
from ..models.labels import NORMAL, DecisionRule
from .functional import Ranking, encode_ordinal

NO_PREDICTION_LABEL = "(no answer)"  # stored in the confusion matrix of results.json
_ROW_FIELDS = ("y_true", "probabilities", "groups", "uncertain", "y_pred")


class ConfusionMatrix(NamedTuple):
    """`counts[i][j]` images have the true label `y_true[i]` and the predicted label `y_pred[j]`."""

    y_true: list[str]
    y_pred: list[str]
    counts: list[list[int]]


class FindingColumns(NamedTuple):
    """One finding's columns in a `PredictionTable`.

    Attributes:
        probabilities: NaN in a row without a prediction.
        targets: 1 if the finding is present, 0 if it is absent, and NaN if that is unknown.
        thresholds: The lowest probability that is a positive prediction, or NaN. Pooled folds each have their own.
    """

    probabilities: np.ndarray
    targets: np.ndarray
    thresholds: np.ndarray

    @property
    def is_known(self) -> np.ndarray:
        return ~np.isnan(self.targets)

    @property
    def is_positive(self) -> np.ndarray:
        return self.targets == 1

    @property
    def has_both_classes(self) -> bool:
        return 0 in self.targets and 1 in self.targets

    @property
    def scores(self) -> np.ndarray:
        """For a ranking metric. A row without a prediction is last if it is positive, and first if it is negative."""
        return np.where(np.isnan(self.probabilities), np.where(self.is_positive, -np.inf, np.inf), self.probabilities)

    @property
    def is_correct(self) -> np.ndarray:
        """At `thresholds`. False in a row without a prediction."""
        return np.where(self.is_positive, self.probabilities >= self.thresholds, self.probabilities < self.thresholds)


@dataclass(frozen=True)
class PredictionTable:
    """One row for each image. Index it with a mask or with row indices, as in `table[table.sources == name]`.

    Attributes:
        labels: The model's labels, or none if it predicts only findings. A true label need not be one of them.
        y_true: The true label, or "" where it is unknown. Such a row counts only for `findings`.
        probabilities: (rows, labels). NaN in a row without a prediction, and everywhere if only labels were given.
        groups: The unit of the bootstrap: a patient, or a set of near-duplicates.
        y_pred: The predicted label, or "" where the image was rejected, unreadable or missing.
        metadata: Further columns by name. A stored table has "id", "split", "source" and "status".
        findings: The model's findings by name. A finding and a label may have the same name.
    """

    labels: Sequence[str]
    y_true: np.ndarray
    probabilities: np.ndarray
    groups: np.ndarray
    uncertain: np.ndarray
    y_pred: np.ndarray
    metadata: Mapping[str, np.ndarray] = field(default_factory=dict)
    findings: Mapping[str, FindingColumns] = field(default_factory=dict)

    @classmethod
    def from_probabilities(
        cls,
        decision_rule: DecisionRule,
        y_true: np.ndarray,
        probabilities: np.ndarray,
        groups: np.ndarray,
        metadata: Mapping[str, np.ndarray] | None = None,
        findings: Mapping[str, FindingColumns] | None = None,
    ) -> Self:
        """Derive `y_pred`, `uncertain` and the default "status" as `predict` does. A row of NaN is a rejection."""
        is_rejected = np.isnan(probabilities[:, 0])
        y_pred = np.where(is_rejected, "", np.array(decision_rule.labels)[decision_rule.predict_indices(probabilities)])
        uncertain = decision_rule.is_uncertain(probabilities) | is_rejected
        metadata = {"status": np.where(is_rejected, "refused", "ok"), **(metadata or {})}
        return cls(decision_rule.labels, y_true, probabilities, groups, uncertain, y_pred, metadata, findings or {})

    def __len__(self) -> int:
        return len(self.y_true)

    def __getitem__(self, rows: np.ndarray) -> Self:
        columns = {name: getattr(self, name)[rows] for name in _ROW_FIELDS}
        metadata = {name: column[rows] for name, column in self.metadata.items()}
        findings = {name: FindingColumns(*(column[rows] for column in each)) for name, each in self.findings.items()}
        return replace(self, **columns, metadata=metadata, findings=findings)

    def predict_argmax(self) -> Self:
        """A copy whose `y_pred` is the most probable label, or "" in a row of NaN."""
        most_probable = np.array(self.labels)[self.probabilities.argmax(1)]
        return replace(self, y_pred=np.where(np.isnan(self.probabilities[:, 0]), "", most_probable))

    def group_by(self, column: str) -> dict[str, Self]:
        """The rows for each value of a `metadata` column, in order of first appearance."""
        values = self.metadata[column]
        return {value: self[values == value] for value in dict.fromkeys(values.tolist())}

    @property
    def ids(self) -> np.ndarray:
        return self.metadata["id"]

    @property
    def sources(self) -> np.ndarray:
        return self.metadata["source"]

    @cached_property
    def has_prediction(self) -> np.ndarray:
        if self.labels:
            return self.y_pred != ""
        return ~np.isnan(np.stack([columns.probabilities for columns in self.findings.values()])).all(axis=0)

    @cached_property
    def has_true_label(self) -> np.ndarray:
        return self.y_true != ""

    @cached_property
    def has_true_finding(self) -> np.ndarray:
        return np.any([np.zeros(len(self), bool), *(columns.is_known for columns in self.findings.values())], 0)

    @cached_property
    def group_indices(self) -> np.ndarray:
        return encode_ordinal(self.groups)

    @cached_property
    def cell_indices(self) -> np.ndarray:
        """Equal for the rows that have equal `y_true`, `y_pred`, `has_prediction` and `uncertain`."""
        true_indices, predicted_indices = encode_ordinal(self.y_true), encode_ordinal(self.y_pred)
        pairs = true_indices * (predicted_indices.max() + 1) + predicted_indices
        return pairs * 4 + self.has_prediction * 2 + self.uncertain

    @property
    def labelled(self) -> Self:
        """The rows that have a true label."""
        return self if self.has_true_label.all() else self[self.has_true_label]

    @cached_property
    def has_known_label(self) -> np.ndarray:
        """Whether each true label is one of `labels`."""
        return np.isin(self.y_true, self.labels)

    @cached_property
    def is_correct(self) -> np.ndarray:
        return self.has_true_label & (self.y_pred == self.y_true)

    @property
    def is_scorable(self) -> np.ndarray:
        """Whether the model gave each row's true label a probability, as losses and calibration require."""
        return self.has_known_label & self.has_prediction

    @cached_property
    def present_labels(self) -> list[str]:
        """The members of `labels` that occur in `y_true`."""
        return [label for label in self.labels if label in self.y_true]

    @cached_property
    def true_labels(self) -> list[str]:
        """`present_labels`, then the true labels that the model lacks."""
        return [*self.present_labels, *np.unique(self.y_true[self.has_true_label & ~self.has_known_label]).tolist()]

    @cached_property
    def observed_labels(self) -> list[str]:
        """The labels that occur in `y_true` or `y_pred`, the model's first."""
        labels = dict.fromkeys([*self.labels, *self.true_labels])
        return [label for label in labels if label in self.true_labels or label in self.y_pred]

    @property
    def has_both_classes(self) -> bool:
        """Whether some label of the model has both positive and negative rows."""
        return bool(self.present_labels) and len(self.true_labels) > 1

    @cached_property
    def has_probabilities(self) -> bool:
        """False if there are predicted labels and no probability."""
        return not (self.has_prediction.any() and np.isnan(self.probabilities).all())

    @cached_property
    def targets(self) -> np.ndarray:
        """One-hot `y_true`, (rows, labels)."""
        return self.y_true[:, None] == np.array(self.labels)

    @cached_property
    def indicators(self) -> tuple[np.ndarray, np.ndarray]:
        """One-hot `y_true` and `y_pred`, each (observed_labels, rows)."""
        labels = np.array(self.observed_labels)[:, None]
        return self.y_true == labels, self.y_pred == labels

    @cached_property
    def label_rankings(self) -> dict[str, Ranking]:
        """One-vs-rest, for each of `labels` that has both positive and negative rows."""
        return {label: Ranking(*self.get_one_vs_rest(label)) for label in self.present_labels if self.has_both_classes}

    @cached_property
    def abnormal_ranking(self) -> Ranking:
        """Every other label against `normal`, which must be one of `labels`."""
        is_normal, scores = self.get_one_vs_rest(NORMAL)
        return Ranking(~is_normal, -scores)

    @cached_property
    def finding_rankings(self) -> dict[str, Ranking]:
        """The rows with a known target, for each finding that has both positives and negatives."""
        findings = {name: columns for name, columns in self.findings.items() if columns.has_both_classes}
        return {name: Ranking(each.is_positive, each.scores, each.is_known) for name, each in findings.items()}

    @property
    def confidence(self) -> np.ndarray:
        """The probability of each predicted label, or 0 without a prediction."""
        return np.where(self.y_pred[:, None] == np.array(self.labels), self.probabilities, 0).sum(1)

    def get_probabilities(self, label: str) -> np.ndarray:
        return self.probabilities[:, self.labels.index(label)]

    def fill_worst_scores(self, is_positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Rank each row without a prediction last if it is positive, and first if it is negative."""
        return np.where(self.has_prediction, scores, np.where(is_positive, -np.inf, np.inf))

    def get_one_vs_rest(self, label: str) -> tuple[np.ndarray, np.ndarray]:
        """The binary targets and the scores of `label`, for a ranking metric."""
        is_positive = self.y_true == label
        return is_positive, self.fill_worst_scores(is_positive, self.get_probabilities(label))

    def compute_confusion_matrix(self) -> ConfusionMatrix:
        """True labels that the model lacks get rows, and the images without a prediction get a column."""
        columns = list(self.labels) if self.has_prediction[self.has_true_label].all() else [*self.labels, ""]
        rows = [self.y_pred[self.y_true == label] for label in self.true_labels]
        counts = [[int((y_pred == label).sum()) for label in columns] for y_pred in rows]
        return ConfusionMatrix(self.true_labels, [label or NO_PREDICTION_LABEL for label in columns], counts)


def create_findings(rule: DecisionRule, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, FindingColumns]:
    """The `findings` of a table. `probabilities` and `targets` are (rows, `rule.findings`)."""
    thresholds = np.broadcast_to(rule.finding_thresholds or np.nan, probabilities.shape)
    return {
        name: FindingColumns(probabilities[:, index], targets[:, index], thresholds[:, index])
        for index, name in enumerate(rule.findings)
    }


def get_finding_targets(examples: Sequence[Example], findings: Sequence[str]) -> np.ndarray:
    """(examples, findings), with NaN where an example has no target for the finding or for a synonym."""
    mappings = [example.findings for example in examples]
    # Examples with equal targets usually share one mapping, which is converted once.
    _, first_rows, rows = np.unique(np.fromiter(map(id, mappings), np.uint64), return_index=True, return_inverse=True)
    distinct = [mappings[row] for row in first_rows.tolist()]
    true_names = match_findings(findings, {name for mapping in distinct for name in mapping})
    targets = [[mapping.get(true_names[name], np.nan) for name in findings] for mapping in distinct]
    return np.array(targets, float).reshape(len(distinct), len(findings))[rows]


def create_metadata(examples: Sequence[Example], statuses: Sequence[str] | np.ndarray) -> dict[str, np.ndarray]:
    """The `metadata` of a stored table. Patient ids are left out, so that they are never written."""
    return {
        "id": np.array([example.id for example in examples], str),
        "split": np.array([example.split or NO_SPLIT for example in examples], str),
        "source": np.array([example.source for example in examples], str),
        "status": np.array(statuses, str),
    }


def concatenate_tables(tables: Sequence[PredictionTable]) -> PredictionTable:
    """Pool the rows of `tables`, which must have the same `labels` and `metadata` columns.

    A finding is unknown in the rows of a table that lacks it.
    """
    columns = {name: np.concatenate([getattr(table, name) for table in tables]) for name in _ROW_FIELDS}
    metadata = {name: np.concatenate([table.metadata[name] for table in tables]) for name in tables[0].metadata}
    findings = {}
    for name in dict.fromkeys(name for table in tables for name in table.findings):
        parts = [
            table.findings.get(name, np.full((len(FindingColumns._fields), len(table)), np.nan)) for table in tables
        ]
        findings[name] = FindingColumns(*np.concatenate(parts, axis=1))
    return PredictionTable(tables[0].labels, **columns, metadata=metadata, findings=findings)


def relabel(table: PredictionTable, label_map: Mapping[str, str]) -> PredictionTable:
    """Apply `label_map`. Labels that map to one name have their probabilities summed; `y_pred` is only renamed."""

    def map_labels(column: np.ndarray) -> np.ndarray:
        return np.array([label_map[label] if label else "" for label in column.tolist()], str)

    column_labels = map_labels(np.array(table.labels))
    labels = list(dict.fromkeys(column_labels.tolist()))
    return replace(
        table,
        labels=labels,
        y_true=map_labels(table.y_true),
        y_pred=map_labels(table.y_pred),
        probabilities=table.probabilities @ (column_labels[:, None] == np.array(labels, str)),
    )


def normalize_labels(table: PredictionTable) -> PredictionTable:
    """Give the model's labels and the true labels their canonical spellings."""
    return relabel(table, build_label_map([*table.labels, *table.true_labels]))
