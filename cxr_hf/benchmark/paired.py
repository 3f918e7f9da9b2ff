"""A paired bootstrap test of the difference between two models on the same images."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from .bootstrap import Estimate, bootstrap_metrics, remove_float_noise
from .functional import compute_percentile_interval
from .metrics import Metric, get_metric
from .predictions import PredictionTable, normalize_labels

# With five discordant patients, even a unanimous result has a two-sided p-value of 2 / 2**5 > 0.05.
MIN_DISCORDANT_GROUP_COUNT = 6


class Difference(Estimate):
    """The first model's metric minus the second's. `within_noise` means not statistically significant."""

    within_noise: bool


def compare(
    first: PredictionTable, second: PredictionTable, names: Collection[str] | None = None
) -> dict[str, Difference]:
    """Test every metric, or those in `names`, on the ids that both tables have. Each resample scores both models.

    The groups are those of `first`. Only the true labels, findings and finding targets that both tables have
    are compared.

    Raises:
        ValueError: A table repeats an id, the tables share no id, or they disagree on a true label or finding.
    """
    first, second = align_tables(first, second)
    first_samples, second_samples = bootstrap_metrics(first, names), bootstrap_metrics(second, names)
    differences = {}
    for name, sample in first_samples.items():
        if name not in second_samples:
            continue
        values, mask = sample.values - second_samples[name].values, sample.mask | second_samples[name].mask
        value, low, high = map(remove_float_noise, (values[0], *compute_percentile_interval(values)))
        discordant_groups = np.unique(first.groups[mask & _find_discordant_rows(first, second, get_metric(name))])
        within_noise = low <= 0 <= high or len(discordant_groups) < MIN_DISCORDANT_GROUP_COUNT
        differences[name] = Difference(
            value=value, low=low, high=high, count=int(mask.sum()), within_noise=within_noise
        )
    return differences


def _find_discordant_rows(first: PredictionTable, second: PredictionTable, metric: Metric) -> np.ndarray:
    """The mask of the rows where the output that `metric` uses may differ between the models."""
    match metric.uses:
        case "y_pred":
            return first.y_pred != second.y_pred
        case "uncertain":
            return (first.y_pred != second.y_pred) | (first.uncertain != second.uncertain)
        case "thresholds" if metric.finding:
            return first.findings[metric.finding].is_correct != second.findings[metric.finding].is_correct
        case _:
            return np.ones(len(first), bool)


def align_tables(first: PredictionTable, second: PredictionTable) -> tuple[PredictionTable, PredictionTable]:
    """Both tables on their shared ids, findings and targets, in one order. Raises ValueError as `compare` does."""
    for table in (first, second):
        ids, counts = np.unique(table.ids, return_counts=True)
        if (counts > 1).any():
            raise ValueError(f"a paired test requires unique ids, and {ids[counts > 1].item(0)!r} is repeated")
    ids, first_rows, second_rows = np.intersect1d(first.ids, second.ids, assume_unique=True, return_indices=True)
    if not len(ids):
        raise ValueError("a paired test requires predictions for the same images, and the tables share no id")
    first, second = normalize_labels(first[first_rows]), normalize_labels(second[second_rows])
    is_labelled = first.has_true_label & second.has_true_label
    if (is_conflict := is_labelled & (first.y_true != second.y_true)).any():
        raise ValueError(f"a paired test requires one true label per image, and {ids[is_conflict].item(0)!r} has two")
    first_findings, second_findings = {}, {}
    for name in filter(second.findings.__contains__, first.findings):
        columns, other_columns = first.findings[name], second.findings[name]
        is_known = columns.is_known & other_columns.is_known
        if (is_conflict := is_known & (columns.targets != other_columns.targets)).any():
            raise ValueError(
                f"a paired test requires equal targets, and {ids[is_conflict].item(0)!r} differs in {name!r}"
            )
        targets = np.where(is_known, columns.targets, np.nan)
        first_findings[name], second_findings[name] = (
            each._replace(targets=targets) for each in (columns, other_columns)
        )
    shared: dict[str, Any] = {"y_true": np.where(is_labelled, first.y_true, ""), "groups": first.groups}
    return replace(first, **shared, findings=first_findings), replace(second, **shared, findings=second_findings)
