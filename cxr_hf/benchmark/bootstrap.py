"""Estimates of the registered metrics, with 95% confidence intervals from a patient-level bootstrap."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from ..utils.tables import Quantity
from . import functional as F
from .metrics import Metric, get_metric, list_metrics
from .predictions import PredictionTable

RESAMPLE_COUNT = 1000
# A normal interval from 200 resamples has about the Monte Carlo error of a percentile interval from 1,000.
NORMAL_RESAMPLE_COUNT = 200
MIN_NORMAL_GROUP_COUNT = 5000


class Estimate(TypedDict):
    """A value, the bounds of its 95% confidence interval, and the number of images that it covers."""

    value: float
    low: float
    high: float
    count: int


class BootstrapSample(NamedTuple):
    """`values` starts with that of the sample itself. `mask` and `strata` are those of `Statistic`.

    Attributes:
        is_normal: Resampling stopped at `NORMAL_RESAMPLE_COUNT`, which is too few for percentiles.
    """

    values: np.ndarray
    mask: np.ndarray
    strata: Sequence[np.ndarray]
    is_normal: bool = False


def bootstrap_metrics(
    table: PredictionTable, names: Collection[str] | None = None, allow_early_stop: bool = False
) -> dict[str, BootstrapSample]:
    """Resample every metric that `table` defines, or those in `names`. Equal targets and `groups` give equal resamples.

    Each metric is resampled over the rows that have its target, so that no other row can change its interval.

    Args:
        allow_early_stop: Stop resampling a metric whose distribution is close to normal.
    """
    metrics = [metric for metric in list_metrics(table) if names is None or metric.name in names]
    metrics_by_mask = defaultdict(list)
    for metric in metrics:
        metrics_by_mask[_get_target_mask(table, metric).tobytes()].append(metric)
    samples: dict[str, BootstrapSample] = {}
    for mask, mask_metrics in metrics_by_mask.items():
        if len(rows := np.flatnonzero(np.frombuffer(mask, bool))):
            samples |= _bootstrap_rows(table, rows, mask_metrics, allow_early_stop)
    return {metric.name: samples[metric.name] for metric in metrics if metric.name in samples}


def _get_target_mask(table: PredictionTable, metric: Metric) -> np.ndarray:
    if metric.needs_true_label:
        return table.has_true_label
    if metric.finding:
        return table.findings[metric.finding].is_known
    return table.has_true_finding if metric.uses in ("findings", "thresholds") else np.ones(len(table), bool)


def _bootstrap_rows(
    table: PredictionTable, rows: np.ndarray, metrics: Sequence[Metric], allow_early_stop: bool
) -> dict[str, BootstrapSample]:
    """Resample the row indices `rows`. The masks of the result are over the whole `table`."""
    # Most metrics need only the total weight of each cell of `table.cell_indices`.
    rows = rows[np.argsort(table.cell_indices[rows], kind="stable")]
    _, cell_starts, cells = np.unique(table.cell_indices[rows], return_index=True, return_inverse=True)
    row_table, cell_table, groups = table[rows], table[rows[cell_starts]], table.group_indices[rows]
    cell_names = {metric.name for metric in metrics if metric.uses in ("y_pred", "uncertain")}

    def expand_mask(name: str, mask: np.ndarray) -> np.ndarray:
        table_mask = np.zeros(len(table), bool)
        table_mask[rows] = mask[cells] if name in cell_names else mask
        return table_mask

    pending, samples = {}, {}
    ones, cell_sizes = np.ones((1, len(rows))), np.bincount(cells)[None].astype(float)
    for metric in metrics:
        name, statistic = metric.name, metric.function(cell_table if metric.name in cell_names else row_table)
        if statistic and not np.isnan(value := statistic.compute(cell_sizes if name in cell_names else ones)).any():
            pending[name], strata = statistic, [expand_mask(name, stratum) for stratum in statistic.strata]
            samples[name] = BootstrapSample(value, expand_mask(name, statistic.mask), strata)

    rng = np.random.default_rng(0)
    first_count = min(NORMAL_RESAMPLE_COUNT, RESAMPLE_COUNT)
    may_stop = allow_early_stop and F.count_unique(groups) >= MIN_NORMAL_GROUP_COUNT
    for resample_count in (first_count, RESAMPLE_COUNT - first_count) if may_stop else (RESAMPLE_COUNT,):
        if not (pending and resample_count):
            break
        batches, cell_weights = {name: [samples[name].values] for name in pending}, []
        for weights in F.generate_resamples(groups, resample_count, rng):
            cell_weights.append(np.add.reduceat(weights, cell_starts, axis=1))
            for name in pending.keys() - cell_names:
                batches[name].append(pending[name].compute(weights))
        for name in pending.keys() & cell_names:
            batches[name].append(pending[name].compute(np.vstack(cell_weights)))
        for name, values in batches.items():
            sample = samples[name]._replace(values=np.concatenate(values))
            samples[name] = sample._replace(is_normal=len(sample.values) <= RESAMPLE_COUNT and _is_normal(sample))
        pending = {name: statistic for name, statistic in pending.items() if not samples[name].is_normal}
    return samples


def _is_normal(sample: BootstrapSample) -> bool:
    """A rate is skewed near 0 and 1. A distance of 10 standard errors means about 100 events."""
    distance = min(sample.values[0], 1 - sample.values[0]) if sample.strata else np.inf
    return bool(distance >= 10 * sample.values.std())  # False if a resample is undefined


def remove_float_noise(number: float) -> float:
    """Drop the last bits, which depend on the order of summation. A metric is rounded only when it is printed."""
    return round(float(number), 12) + 0.0  # adding 0.0 turns -0.0 into 0.0


def _summarize_sample(sample: BootstrapSample, group_indices: np.ndarray) -> Estimate:
    value = remove_float_noise(sample.values[0])
    # The bootstrap interval of a rate has zero width at 0, at 1 and for a single patient.
    if sample.strata and (value in (0, 1) or np.ptp(group_indices[sample.mask]) == 0):
        sample_size = min(F.count_unique(group_indices[stratum]) for stratum in sample.strata)
        bounds = F.compute_wilson_interval(sample.values[0], sample_size)
    elif sample.is_normal:
        bounds = F.compute_normal_interval(sample.values[1:])
    else:
        bounds = F.compute_percentile_interval(sample.values)
    low, high = map(remove_float_noise, bounds)
    return Estimate(value=value, low=low, high=high, count=int(sample.mask.sum()))


def compute_metrics(table: PredictionTable, names: Collection[str] | None = None) -> dict[str, Estimate]:
    """Estimate every metric that `table` defines, or those in `names`. Whole groups are resampled."""
    samples = bootstrap_metrics(table, names, allow_early_stop=True)
    return {name: _summarize_sample(sample, table.group_indices) for name, sample in samples.items()}


def estimate_rate(hits: np.ndarray, groups: np.ndarray, mask: np.ndarray | None = None) -> Estimate:
    """The mean of the bool array `hits` in the non-empty `mask`, with the interval that `compute_metrics` gives."""
    y_true = np.full(len(hits), "in") if mask is None else np.where(mask, "in", "out")
    y_pred, probabilities = np.where(hits, "in", "out"), np.full((len(hits), 2), np.nan)
    table = PredictionTable(["in", "out"], y_true, probabilities, groups, np.zeros_like(hits), y_pred)
    return compute_metrics(table, ["recall_in"])["recall_in"]


def to_quantity(estimate: Estimate, format_spec: str = ".1%", note: str = "") -> Quantity:
    return Quantity(estimate["value"], format_spec, estimate["low"], estimate["high"], note)


def get_quantity(estimates: Mapping[str, Estimate], name: str) -> Quantity | None:
    """The table cell of a metric, or None if `estimates` lacks it. Its note is like "57 of 115 images", or empty."""
    if name not in estimates:
        return None
    metric, estimate = get_metric(name), estimates[name]
    image_count = estimates.get("refused", estimate)["count"]  # the rejection rate covers every image
    is_partial = metric.reports_coverage and estimate["count"] < image_count
    note = f"{estimate['count']:,} of {image_count:,} images" if is_partial else ""
    return to_quantity(estimate, metric.format_spec, note)
