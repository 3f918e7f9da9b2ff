"""Weighted statistics and the cluster bootstrap.

A resample is a vector of row weights, so a statistic is prepared once and then evaluated on many resamples at a time.
scikit-learn's metrics take one resample a call, which is too slow for a thousand resamples of every metric.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

CALIBRATION_BIN_COUNT = 10
Z_95 = 1.96  # standard errors on each side of a 95% interval
_MAX_BATCH_WEIGHTS = 100_000  # keeps a batch of resamples in the CPU cache


@dataclass(frozen=True)
class Statistic:
    """A function of row weights.

    Attributes:
        compute: (resamples, rows) weights to (resamples,) values, NaN where the statistic is undefined.
        mask: The rows that it covers.
        strata: For a rate between 0 and 1, the row masks of its denominators. The smallest is the sample size of its
            Wilson interval. Empty for any other statistic.
    """

    compute: Callable[[np.ndarray], np.ndarray]
    mask: np.ndarray
    strata: Sequence[np.ndarray] = ()

    def compute_unweighted(self) -> float:
        return float(self.compute(np.ones((1, len(self.mask))))[0])


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where `denominator` is 0."""
    return np.divide(numerator, denominator, out=np.full(numerator.shape, np.nan), where=denominator > 0)


def create_ratio(numerator: np.ndarray, denominator: np.ndarray) -> Statistic:
    """The weighted sum of `numerator` over that of `denominator`, as a rate."""
    terms, mask = np.array([numerator, denominator], float), denominator > 0
    return Statistic(lambda weights: safe_divide(*terms @ weights.T), mask, [mask])


def create_rate(hits: np.ndarray, mask: np.ndarray | None = None) -> Statistic:
    """The fraction of the rows in `mask`, by default all, that are in `hits`."""
    mask = np.ones_like(hits) if mask is None else mask
    return create_ratio(hits & mask, mask)


def create_mean(values: np.ndarray, mask: np.ndarray) -> Statistic:
    return Statistic(create_ratio(np.where(mask, values, 0), mask).compute, mask)


def average_rates(rates: Sequence[Statistic]) -> Statistic:
    """The unweighted mean of those `rates` that a resample defines."""

    def compute(weights: np.ndarray) -> np.ndarray:
        values = np.array([rate.compute(weights) for rate in rates])
        return safe_divide(np.nansum(values, 0), np.isfinite(values).sum(0))

    strata = [stratum for rate in rates for stratum in rate.strata]
    return Statistic(compute, np.any([rate.mask for rate in rates], 0), strata)


def create_label_average(
    numerators: np.ndarray, denominators: np.ndarray, is_true: np.ndarray, is_predicted: np.ndarray, average: str
) -> Statistic:
    """Average per-label ratios as scikit-learn does with `zero_division=0`. Each array is (labels, rows).

    Args:
        average: "micro", "weighted" (by support) or "macro" (over the labels that are true or predicted).
    """
    is_weighted, all_rows = average == "weighted", np.ones(is_true.shape[1], bool)
    if average == "micro":
        return Statistic(create_ratio(numerators.sum(0), denominators.sum(0)).compute, all_rows, [all_rows])
    terms = np.array([numerators, denominators, is_true if is_weighted else is_true | is_predicted], float)

    def compute(weights: np.ndarray) -> np.ndarray:
        numerator, denominator, support = terms @ weights.T  # each (labels, resamples)
        label_weights = support if is_weighted else support > 0
        ratios = np.nan_to_num(safe_divide(numerator, denominator))
        return safe_divide((ratios * label_weights).sum(0), label_weights.sum(0))

    return Statistic(compute, all_rows, [all_rows] if is_weighted else list(is_true[is_true.any(1)]))


class Ranking:
    """The rows in `mask`, ranked by `scores`. Its statistics share one pass over each batch of weights."""

    def __init__(self, is_positive: np.ndarray, scores: np.ndarray, mask: np.ndarray | None = None) -> None:
        self._mask = np.ones_like(is_positive) if mask is None else mask
        self._strata = [self._mask & is_positive, self._mask & ~is_positive]
        order = np.argsort(-scores)
        self._positive_rows, self._negative_rows = (order[stratum[order]] for stratum in self._strata)
        positive_keys, negative_keys = -scores[self._positive_rows], -scores[self._negative_rows]
        # For each positive row, how many rows have a higher score, and a higher or equal one.
        self._higher_negatives = np.searchsorted(negative_keys, positive_keys)
        self._retrieved_negatives = np.searchsorted(negative_keys, positive_keys, "right")
        self._retrieved_positives = np.searchsorted(positive_keys, positive_keys, "right")
        self._finite_count = np.searchsorted(positive_keys, np.inf)
        self._weights: np.ndarray = np.empty(0)
        self._counts: tuple[np.ndarray, ...] = ()
        self._average_precision: np.ndarray | None = None  # at `_weights`; a mean over rankings reads it again

    def _count(self, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """The positives' weights, the false positives at each one's score, and the negatives' cumulative weights."""
        if weights is not self._weights:
            counts = weights.astype(np.int32)  # weights are whole numbers, and integers accumulate faster
            negatives, positives = _accumulate(counts.take(self._negative_rows, 1)), counts.take(self._positive_rows, 1)
            fp = negatives.take(self._retrieved_negatives, 1).astype(float)
            self._weights, self._counts, self._average_precision = weights, (positives, fp, negatives), None
        return self._counts

    def create_auroc(self) -> Statistic:
        """The probability that a positive row has a higher score than a negative one. A tie counts half."""
        tied = np.flatnonzero(self._higher_negatives < self._retrieved_negatives)

        def compute(weights: np.ndarray) -> np.ndarray:
            positives, fp, negatives = self._count(weights)
            pair_count = positives.sum(1) * negatives[:, -1]
            ties = np.vecdot(
                positives.take(tied, 1), fp.take(tied, 1) - negatives.take(self._higher_negatives[tied], 1)
            )
            return safe_divide(pair_count - np.vecdot(positives, fp) + ties / 2, pair_count)

        return Statistic(compute, self._mask, self._strata)

    def create_average_precision(self) -> Statistic:
        """The mean over the positive rows of the precision at each one's score, as in scikit-learn.

        A positive row with a score of -inf is never retrieved, and adds a precision of 0.
        """
        retrieved = np.s_[:, : self._finite_count]

        def compute(weights: np.ndarray) -> np.ndarray:
            positives, fp, _ = self._count(weights)
            if self._average_precision is None:
                tp = _accumulate(positives).take(self._retrieved_positives, 1)
                precision = tp / np.maximum(tp + fp, 1)
                total = np.vecdot(positives[retrieved], precision[retrieved])
                self._average_precision = safe_divide(total, positives.sum(1))
            return self._average_precision

        return Statistic(compute, self._mask, self._strata[:1])


def _accumulate(weights: np.ndarray) -> np.ndarray:
    """Column i of the result is the sum of the first i columns."""
    sums = np.empty((len(weights), weights.shape[1] + 1), weights.dtype)
    sums[:, 0] = 0
    weights.cumsum(1, weights.dtype, sums[:, 1:])
    return sums


def create_auroc(is_positive: np.ndarray, scores: np.ndarray, mask: np.ndarray | None = None) -> Statistic:
    return Ranking(is_positive, scores, mask).create_auroc()


def assign_calibration_bins(confidence: np.ndarray) -> np.ndarray:
    return np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1).astype(int)


def create_calibration_error(mask: np.ndarray, is_correct: np.ndarray, confidence: np.ndarray) -> Statistic:
    """Expected calibration error: the gap between accuracy and confidence, averaged over equal-width bins."""
    bins, sizes = assign_calibration_bins(confidence), mask.astype(float)
    bin_rows = [np.flatnonzero(mask & (bins == index)) for index in range(CALIBRATION_BIN_COUNT)]
    bin_gaps = [(is_correct - confidence)[rows] for rows in bin_rows]

    def compute(weights: np.ndarray) -> np.ndarray:
        totals = [weights.take(rows, 1) @ gaps for rows, gaps in zip(bin_rows, bin_gaps, strict=True)]
        return safe_divide(np.abs(totals).sum(0), weights @ sizes)

    return Statistic(compute, mask)


def encode_ordinal(values: np.ndarray) -> np.ndarray:
    """The index of each value among the sorted unique values."""
    return np.unique(values, return_inverse=True)[1]


def count_unique(indices: np.ndarray) -> int:
    """The number of distinct values among the non-negative `indices`."""
    return int(np.count_nonzero(np.bincount(indices)))


def generate_resamples(groups: np.ndarray, resample_count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield batches of (resamples, rows) weights: how often each row's group was drawn."""
    group_indices = encode_ordinal(groups)
    group_count, batch_size = group_indices.max() + 1, max(_MAX_BATCH_WEIGHTS // len(groups), 1)
    for start in range(0, resample_count, batch_size):
        draws = rng.integers(group_count, size=(min(batch_size, resample_count - start), group_count))
        yield np.array([np.bincount(draw, minlength=group_count) for draw in draws], float).take(group_indices, 1)


def compute_normal_interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95% of the normal distribution that is fitted to `values`, within their range."""
    low, high = np.clip(values.mean() + np.array([-Z_95, Z_95]) * values.std(ddof=1), values.min(), values.max())
    return low, high


def compute_percentile_interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95% of the `values` that are not NaN."""
    low, high = np.percentile(values[~np.isnan(values)], [2.5, 97.5])
    return low, high


def compute_wilson_interval(rate: float, sample_size: int) -> tuple[float, float]:
    """The 95% Wilson score interval."""
    shrinkage = Z_95**2 / sample_size
    center, radius = rate + shrinkage / 2, np.sqrt(shrinkage * (rate * (1 - rate) + shrinkage / 4))
    return (center - radius) / (1 + shrinkage), (center + radius) / (1 + shrinkage)
