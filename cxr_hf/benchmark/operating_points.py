"""Operating points: a threshold that reaches a target sensitivity on validation, and its rates on held-out images."""

from typing import Any

import numpy as np

from ..data.examples import FINDING_PREFIX
from ..models.labels import ABNORMAL, NORMAL
from .bootstrap import estimate_rate
from .predictions import FindingColumns, PredictionTable

RATE_TITLES = {"sensitivity": "Sensitivity", "specificity": "Specificity", "ppv": "PPV", "npv": "NPV"}


def validate_sensitivity(sensitivity: float) -> None:
    if not 0 < sensitivity <= 1:
        raise ValueError(f"sensitivity must be above 0 and at most 1, such as 0.9, got {sensitivity:g}")


def find_threshold(scores: np.ndarray, is_positive: np.ndarray, sensitivity: float) -> float:
    """The highest threshold at which `scores >= threshold` has at least `sensitivity`. It is a positive row's score.

    A positive row whose score is NaN or -inf has no prediction, and is a false negative at every threshold.

    Raises:
        ValueError: `sensitivity` is outside (0, 1], no row is positive, or too few positive rows have a score.
    """
    validate_sensitivity(sensitivity)
    positive_scores = np.asarray(scores, float)[np.asarray(is_positive, bool)]
    if not (positive_count := len(positive_scores)):
        raise ValueError("a threshold requires a positive image, and there is none")
    thresholds = np.sort(positive_scores[positive_scores > -np.inf])[::-1]
    # Compared as rates: ceil(0.07 * 100) is 8 in floating point.
    index = np.searchsorted(np.arange(1, len(thresholds) + 1) / positive_count, sensitivity)
    if index == len(thresholds):
        raise ValueError(
            f"no threshold has a sensitivity of {sensitivity:g}: only {len(thresholds):,} of {positive_count:,}"
            " positive images have a prediction"
        )
    return float(thresholds[index])


def evaluate_operating_points(
    validation: PredictionTable, held_out: PredictionTable, sensitivity: float, notes: list[str]
) -> dict[str, Any]:
    """Choose each target's threshold on `validation`, and apply it to each split of `held_out`. Appends to `notes`.

    Raises:
        ValueError: No target has a threshold.
    """
    thresholds, errors = {}, {}
    for name, columns in _list_targets(validation).items():
        try:
            threshold = find_threshold(columns.probabilities, columns.is_positive, sensitivity)
            thresholds[name] = {"value": threshold, "validation_positives": int(columns.is_positive.sum())}
        except ValueError as error:
            errors[name] = f"{name} in the validation split: {error}"
    if not thresholds:
        default = f"there is no probability of a finding or of the label {NORMAL!r}, which --rename can name"
        raise ValueError(f"--sensitivity cannot choose a threshold: {next(iter(errors.values()), default)}")
    notes += [f"No operating point for {error}." for error in errors.values()]
    by_split = {
        split: {
            name: _estimate_rates(columns, thresholds[name]["value"], subset.group_indices)
            for name, columns in _list_targets(subset).items()
            if name in thresholds and columns.is_known.any()
        }
        for split, subset in held_out.group_by("split").items()
    }
    return {"sensitivity": sensitivity, "thresholds": thresholds, "by_split": by_split}


def _list_targets(table: PredictionTable) -> dict[str, FindingColumns]:
    """`abnormal`, whose score is 1 - P(normal), and `finding_<name>` for each finding."""
    targets = {}
    if NORMAL in table.labels and table.has_probabilities:
        is_abnormal = np.where(table.has_true_label, table.y_true != NORMAL, np.nan)
        targets[ABNORMAL] = FindingColumns(1 - table.get_probabilities(NORMAL), is_abnormal, np.empty(0))
    return targets | {FINDING_PREFIX + name: columns for name, columns in table.findings.items()}


def _estimate_rates(columns: FindingColumns, threshold: float, groups: np.ndarray) -> dict[str, Any]:
    """A row without a prediction is an error in each rate. The predictive values need both classes."""
    is_known = columns.is_known
    is_positive, is_predicted = columns.is_positive[is_known], columns.scores[is_known] >= threshold
    masks = {"sensitivity": is_positive, "specificity": ~is_positive}
    if columns.has_both_classes:
        masks |= {"ppv": is_predicted, "npv": ~is_predicted}
    is_correct = is_predicted == is_positive
    return {name: estimate_rate(is_correct, groups[is_known], mask) for name, mask in masks.items() if mask.any()}
