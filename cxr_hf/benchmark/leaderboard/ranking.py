"""Ranks models by paired tests. Two models are paired for a metric on the images where it asks both one question."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np

from ...utils.tables import Quantity
from ..bootstrap import compute_metrics, get_quantity, remove_float_noise
from ..metrics import Metric, get_metric
from ..paired import Difference, align_tables, compare
from ..predictions import PredictionTable

TOP, TIED, BEHIND, UNPAIRED = "top", "tied", "behind", "unpaired"
MIN_SHARED_IMAGE_COUNT = 20  # or half the images of the larger table

type RankedMetrics = dict[str, dict[str, Quantity]]  # by model, then by metric


@dataclass(frozen=True)
class Pairing:
    """Two models' predictions for the same rows and targets.

    Attributes:
        margins: By metric, how much better `first` is than `second`. It is negative where `first` is worse.
    """

    first: PredictionTable
    second: PredictionTable
    margins: dict[str, float]

    @cached_property
    def test_set(self) -> tuple[str, ...]:
        """Equal for pairings on the same images and findings."""
        return (*sorted(self.first.findings), *self.first.ids.tolist())

    @cached_property
    def differences(self) -> dict[str, Difference]:
        return compare(self.first, self.second, self.margins)


def rank_models(tables: Mapping[str, PredictionTable], metrics: Sequence[str]) -> RankedMetrics:
    """Each model's value, on all its own rows, and its rank for the `metrics` that its table defines."""
    estimates = {model: compute_metrics(table, metrics) for model, table in tables.items()}
    margins = defaultdict(list)  # by (model, metric)
    for first, second in combinations(tables, 2):
        shared_metrics = [metric for metric in metrics if metric in estimates[first] and metric in estimates[second]]
        for pairing in pair_tables(tables[first], tables[second], shared_metrics):
            for metric, margin in pairing.margins.items():
                margins[first, metric].append((margin, pairing))
                margins[second, metric].append((-margin, pairing))

    ranked: RankedMetrics = {model: {} for model in tables}
    for metric in metrics:
        quantities = {model: quantity for model in tables if (quantity := get_quantity(estimates[model], metric))}
        for model, quantity in quantities.items():
            rank = _choose_rank(margins[model, metric], metric) if len(quantities) > 1 else ""
            ranked[model][metric] = replace(quantity, rank=rank)
    return ranked


def _choose_rank(margins: Sequence[tuple[float, Pairing]], metric: str) -> str:
    """A model is tested against the best other model of each test set that it shares with one."""
    if not margins:
        return UNPAIRED
    best_pairings: dict[tuple[str, ...], Pairing] = {}
    for margin, pairing in sorted(margins, key=lambda item: item[0]):
        if margin < 0:
            best_pairings.setdefault(pairing.test_set, pairing)
    if not best_pairings:
        return TOP if any(margin for margin, _ in margins) else TIED
    return TIED if all(pairing.differences[metric]["within_noise"] for pairing in best_pairings.values()) else BEHIND


def pair_tables(first: PredictionTable, second: PredictionTable, metrics: Sequence[str]) -> list[Pairing]:
    """Each of `metrics`, which both tables must define, is in one of the pairings, or in none if it is unpaired."""
    min_count = min(MIN_SHARED_IMAGE_COUNT, max(len(first), len(second)) / 2)
    if any(len(np.unique(table.ids)) < len(table) for table in (first, second)):
        return []
    _, first_rows, second_rows = np.intersect1d(first.ids, second.ids, assume_unique=True, return_indices=True)
    if len(first_rows) < min_count:
        return []
    first, second = first[first_rows], second[second_rows]

    pairings: dict[bytes, Pairing | None] = {}  # one bootstrap tests all the metrics with the same targets
    for metric in map(get_metric, metrics):
        y_true = _find_shared_labels(first, second, metric)
        if metric.needs_true_label and (y_true != "").sum() < min_count:
            continue
        if (key := y_true.tobytes()) not in pairings:
            pairings[key] = _create_pairing(first, second, y_true)
        if pairing := pairings[key]:
            margin = _compute_value(pairing.first, metric) - _compute_value(pairing.second, metric)
            if not np.isnan(margin):
                pairing.margins[metric.name] = remove_float_noise(margin if metric.greater_is_better else -margin)
    return [pairing for pairing in pairings.values() if pairing and pairing.margins]


def _find_shared_labels(first: PredictionTable, second: PredictionTable, metric: Metric) -> np.ndarray:
    """The `y_true` of both row-aligned tables for `metric`, with "" in the rows that it cannot compare.

    That is every row if the tables disagree on a label, as when two datasets use the same file names.
    """
    mask = first.has_true_label & second.has_true_label & metric.needs_true_label
    if metric.uses == "probabilities" and not metric.required_labels:
        mask &= first.has_known_label & second.has_known_label  # a loss skips the true labels that a model lacks
    # The result keeps each row's label for a model that has it, so neither model's metric changes.
    y_true = np.where(first.has_known_label, first.y_true, second.y_true)
    is_equivalent = np.ones(len(first), bool)
    for table in (first, second):
        labels = list(metric.required_labels or table.labels)  # normal vs abnormal does not tell diseases apart
        is_equivalent &= (table.y_true == y_true) | ~(np.isin(table.y_true, labels) | np.isin(y_true, labels))
    return np.where(mask & is_equivalent[mask].all(), y_true, "")


def _create_pairing(first: PredictionTable, second: PredictionTable, y_true: np.ndarray) -> Pairing | None:
    """On the rows of `y_true` that have a label or, if none has, on the findings. None if those are inconsistent."""
    first, second = (replace(table, y_true=y_true) for table in (first, second))
    if first.has_true_label.any():
        return Pairing(replace(first.labelled, findings={}), replace(second.labelled, findings={}), {})
    try:
        first, second = align_tables(first, second)
    except ValueError:
        return None
    return Pairing(first, second, {}) if first.findings or (first.labels and second.labels) else None


def _compute_value(table: PredictionTable, metric: Metric) -> float:
    statistic = metric.function(table)
    return statistic.compute_unweighted() if statistic else np.nan
