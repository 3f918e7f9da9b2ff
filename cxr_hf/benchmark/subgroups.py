"""Metrics for each subgroup of an attribute, with small-cell suppression and a test of the largest gap."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, TypedDict

import numpy as np

from ..data.attributes import Attribute
from ..models.labels import NORMAL
from . import functional as F
from .bootstrap import Estimate, compute_metrics, remove_float_noise
from .metrics import get_metric
from .predictions import PredictionTable

SUBGROUPS_NAME = "subgroups.json"  # of a bundled model: {source: {attribute: `SubgroupResults`}}
MIN_PATIENT_COUNT = 10  # of a subgroup
MIN_CLASS_PATIENT_COUNT = 5  # of a subgroup's positives, and of its negatives
MAX_SUBGROUP_COUNT = 30
POOLED_NAME = "small groups"
SIGNIFICANCE_LEVEL = 0.05
_MEAN_METRIC = "mean_finding_auroc"


class Subgroup(TypedDict):
    images: int
    patients: int
    metrics: dict[str, Estimate]


class Gap(TypedDict):
    """The metric of `higher` minus that of `lower`. The interval and `p_value` are adjusted within its family."""

    higher: str
    lower: str
    value: float
    low: float
    high: float
    p_value: float
    significant: bool


class SubgroupResults(TypedDict):
    """`groups` is empty if fewer than two can be reported.

    Attributes:
        gaps: By metric.
        unknown: The number of images whose value is missing or invalid. They are in no subgroup.
        mean_findings: The findings in each subgroup's `mean_finding_auroc`: those that all subgroups report.
    """

    groups: dict[str, Subgroup]
    gaps: dict[str, Gap]
    unknown: int
    mean_findings: list[str]


class _Sample(NamedTuple):
    """One metric in one subgroup. `variance_scale` is the sum over its classes of 1 / patient count."""

    subgroup: str
    value: float
    variance: float
    variance_scale: float
    degrees_of_freedom: float


def evaluate_subgroups(table: PredictionTable, attribute: Attribute, cells: Sequence[str]) -> SubgroupResults:
    """`cells` has the attribute's text for each row of `table`. The result holds no value of a single image."""
    values, names = attribute.assign_subgroups(cells)
    masks = _pool_small_subgroups(table, values, names)
    metric_names: dict[str, list[str]] = {name: [] for name in masks}
    for target_metrics, classes in _list_targets(table):
        for name in _find_reportable_subgroups(table, masks, classes):
            metric_names[name] += target_metrics
    subsets = {name: table[mask] for name, mask in masks.items()}
    estimates = {name: compute_metrics(subset, metric_names[name]) for name, subset in subsets.items()}
    # Means over different findings would not be comparable.
    mean_findings = [
        finding
        for finding in table.findings
        if masks and all(f"finding_auroc_{finding}" in each for each in estimates.values())
    ]

    groups: dict[str, Subgroup] = {}
    samples: dict[str, list[_Sample]] = {}
    for name, subset in subsets.items():
        mean_subset = replace(subset, findings={finding: subset.findings[finding] for finding in mean_findings})
        if len(mean_findings) > 1:
            estimates[name] |= compute_metrics(mean_subset, [_MEAN_METRIC])
        groups[name] = Subgroup(
            images=len(subset), patients=_count_patients(table, masks[name]), metrics=estimates[name]
        )
        for metric, estimate in estimates[name].items():
            sample = _create_sample(name, mean_subset if metric == _MEAN_METRIC else subset, metric, estimate)
            samples.setdefault(metric, []).append(sample)
    gaps = _test_gaps({metric: each for metric, each in samples.items() if len(each) > 1})
    return SubgroupResults(groups=groups, gaps=gaps, unknown=int((values == "").sum()), mean_findings=mean_findings)


def _count_patients(table: PredictionTable, mask: np.ndarray) -> int:
    return F.count_unique(table.group_indices[mask])


def _pool_small_subgroups(table: PredictionTable, values: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The row mask of each subgroup, or none if fewer than two remain. No small subgroup is named or left out.

    One that was left out would follow from subtracting the others from the overall metrics.
    """
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    pairs = np.unique(value_indices * len(table) + table.group_indices)
    sizes = dict(zip(distinct_values.tolist(), np.bincount(pairs // len(table)).tolist(), strict=True))
    large_names = [name for name in names if sizes.get(name, 0) >= MIN_PATIENT_COUNT and name != POOLED_NAME]
    large_names = sorted(large_names, key=sizes.__getitem__, reverse=True)[:MAX_SUBGROUP_COUNT]
    masks = {name: values == name for name in names if name in large_names}
    pooled = ~np.isin(values, ["", *large_names])
    if _count_patients(table, pooled) >= MIN_PATIENT_COUNT:
        masks[POOLED_NAME] = pooled
    elif pooled.any() and large_names:
        masks[f"{large_names[-1]} + {POOLED_NAME}"] = masks.pop(large_names[-1]) | pooled
    return masks if len(masks) > 1 else {}


def _list_targets(table: PredictionTable) -> list[tuple[list[str], list[np.ndarray]]]:
    """For each target, its metrics and the row masks of the classes whose counts they reveal."""
    targets = [(["accuracy"], [table.has_true_label])]
    if NORMAL in table.labels:
        is_normal = table.y_true == NORMAL
        targets.append((["abnormal_auc", "sensitivity", "specificity"], [is_normal, table.has_true_label & ~is_normal]))
    else:
        targets.append((["auc"], [table.y_true == label for label in table.true_labels]))
    for name, columns in table.findings.items():
        classes = [columns.targets == 0, columns.is_positive]
        targets.append(([f"finding_auroc_{name}", f"finding_sensitivity_{name}"], classes))
    return targets


def _find_reportable_subgroups(
    table: PredictionTable, masks: Mapping[str, np.ndarray], classes: Sequence[np.ndarray]
) -> list[str]:
    """The subgroups without a small class. More are suppressed until the rows outside them have none either."""

    def has_small_class(mask: np.ndarray) -> bool:
        return any(0 < _count_patients(table, mask & members) < MIN_CLASS_PATIENT_COUNT for members in classes)

    names = [name for name, mask in masks.items() if not has_small_class(mask)]
    names.sort(key=lambda name: masks[name].sum(), reverse=True)
    while 0 < len(names) < len(masks) and has_small_class(~np.any([masks[name] for name in names], 0)):
        names.pop()
    return names


def _create_sample(subgroup: str, table: PredictionTable, name: str, estimate: Estimate) -> _Sample:
    metric = get_metric(name)
    table = table.labelled if metric.needs_true_label else table
    statistic = metric.function(table)
    assert statistic is not None  # it has an estimate
    sizes = np.array([_count_patients(table, stratum) for stratum in statistic.strata], float)
    scale, variance = (1 / sizes).sum(), ((estimate["high"] - estimate["low"]) / (2 * F.Z_95)) ** 2
    return _Sample(subgroup, estimate["value"], variance, scale, scale**2 / (sizes**-2 / (sizes - 1)).sum())


def _test_gaps(samples: Mapping[str, Sequence[_Sample]]) -> dict[str, Gap]:
    """Each metric's largest significant gap, or else its largest gap.

    Every pair of subgroups gets Welch's t-test on the bootstrap variances. The Bonferroni correction is over all pairs
    and metrics of a family, so it holds for whichever gap is chosen. The per-finding metrics are one family and the
    summary metrics another, so that the power for specificity does not fall with the number of findings.
    """
    is_per_finding = {metric: bool(get_metric(metric).finding) for metric in samples}
    comparison_counts: Counter[bool] = Counter()
    for metric, metric_samples in samples.items():
        comparison_counts[is_per_finding[metric]] += math.comb(len(metric_samples), 2)
    gaps = {}
    for metric, metric_samples in samples.items():
        # A small subgroup that is perfect by chance has too narrow an interval, so the pooled variance is a minimum.
        weights = [1 / sample.variance_scale for sample in metric_samples]
        pooled = np.average([sample.variance / sample.variance_scale for sample in metric_samples], weights=weights)
        ranked = [
            sample._replace(variance=max(sample.variance, pooled * sample.variance_scale, np.finfo(float).eps))
            for sample in sorted(metric_samples, key=lambda sample: sample.value, reverse=True)
        ]
        comparison_count = comparison_counts[is_per_finding[metric]]
        candidates = [_test_pair(higher, lower, comparison_count) for higher, lower in combinations(ranked, 2)]
        gaps[metric] = max(candidates, key=lambda gap: (gap["significant"], gap["value"]))
    return gaps


def _test_pair(higher: _Sample, lower: _Sample, comparison_count: int) -> Gap:
    from scipy.special import stdtr, stdtrit  # slow to import

    value, variance = higher.value - lower.value, higher.variance + lower.variance
    degrees_of_freedom = variance**2 / sum(each.variance**2 / each.degrees_of_freedom for each in (higher, lower))
    p_value = min(2 * comparison_count * stdtr(degrees_of_freedom, -value / np.sqrt(variance)), 1)
    radius = -stdtrit(degrees_of_freedom, SIGNIFICANCE_LEVEL / 2 / comparison_count) * np.sqrt(variance)
    return Gap(
        higher=higher.subgroup,
        lower=lower.subgroup,
        value=remove_float_noise(value),
        low=remove_float_noise(max(value - radius, -1)),
        high=remove_float_noise(min(value + radius, 1)),
        p_value=float(f"{p_value:.6g}"),  # significant digits, so that a small one is not 0
        significant=bool(p_value < SIGNIFICANCE_LEVEL),
    )
