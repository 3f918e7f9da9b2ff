"""Calibrates a model's probabilities and thresholds on the validation split."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..benchmark.operating_points import find_threshold
from ..models.configuration_cxr import CxrConfig
from ..models.head import compute_log_probabilities
from .data import Split

TARGET_ACCURACY = 0.9  # of the predictions that are not flagged as uncertain
MIN_THRESHOLD_PERCENT = 70  # so that a model that reaches `TARGET_ACCURACY` overall still flags borderline cases
FINDING_SPECIFICITY = 0.9  # at each threshold; it needs no positives, of which a rare finding has few
THRESHOLD_MARGIN = 1e-5


def compute_prior_weights(sources: np.ndarray, labels: np.ndarray, class_prior: dict[str, float]) -> np.ndarray:
    """Row weights that sum to `class_prior`. Within a label, a source counts by the square root of its size."""
    weights = np.zeros(len(labels))
    for label, prior in class_prior.items():
        mask = labels == label
        _, source_indices, counts = np.unique(sources[mask], return_inverse=True, return_counts=True)
        weights[mask] = prior / np.sqrt(counts)[source_indices] / np.sqrt(counts).sum()
    return weights / weights.sum()


def fit_scale_and_shift(
    scores: Tensor, compute_loss: Callable[[Tensor], Tensor], shared_scale: bool = False
) -> tuple[Tensor, Tensor]:
    """Minimize the mean log loss `compute_loss(scores * scale + shift)`: Platt scaling, or one shared temperature."""
    log_scale = torch.zeros(1 if shared_scale else scores.shape[1], dtype=scores.dtype, requires_grad=True)
    shift = torch.zeros(scores.shape[1], dtype=scores.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_scale, shift], max_iter=200, line_search_fn="strong_wolfe")

    def compute_objective() -> Tensor:
        optimizer.zero_grad()
        # A standard normal prior on the parameters keeps them finite when the classes are separable.
        penalty = (log_scale.square().sum() + shift.square().sum()) / (2 * len(scores))
        objective = compute_loss(scores * log_scale.exp() + shift) + penalty
        objective.backward()
        return objective

    optimizer.step(compute_objective)
    return log_scale.detach().exp().expand_as(shift), shift.detach()


def calibrate_finding(scores: Tensor, targets: np.ndarray, sensitivity: float = 0) -> tuple[float, float, float]:
    """Scale, shift and probability threshold, at the finding's own prevalence. `targets` is NaN where unknown."""
    is_known = ~np.isnan(targets)
    if not (targets == 0).any():
        return 1.0, 0.0, 0.5
    scores, y_true = scores[torch.tensor(is_known), None], torch.tensor(targets[is_known, None])
    scale, shift = fit_scale_and_shift(
        scores, lambda logits: functional.binary_cross_entropy_with_logits(logits, y_true)
    )
    probabilities, is_positive = (scores * scale + shift).sigmoid()[:, 0].numpy(), targets[is_known] == 1
    if sensitivity and is_positive.any():
        threshold = _find_stored_threshold(probabilities, is_positive, sensitivity)
    else:
        threshold = float(np.quantile(probabilities[~is_positive], FINDING_SPECIFICITY))
    return scale.item(), shift.item(), threshold


def _find_stored_threshold(probabilities: np.ndarray, is_positive: np.ndarray, sensitivity: float) -> float:
    """Slightly lowered, so that the image that defines it still reaches it in float32."""
    return find_threshold(probabilities, is_positive, sensitivity) * (1 - THRESHOLD_MARGIN)


def find_confidence_threshold(confidence: np.ndarray, is_correct: np.ndarray, weights: np.ndarray) -> float:
    """The lowest threshold above which predictions reach `TARGET_ACCURACY`; else 1, which flags all as uncertain."""
    for threshold in np.arange(MIN_THRESHOLD_PERCENT, 100) / 100:
        mask = confidence >= threshold
        if mask.any() and np.average(is_correct[mask], weights=weights[mask]) >= TARGET_ACCURACY:
            return float(threshold)
    return 1.0


def calibrate(
    config: CxrConfig, scores: Tensor, validation: Split, class_prior: dict[str, float], sensitivity: float = 0
) -> None:
    """Fit the calibration to the raw `scores` of `validation`, and write it into `config`.

    Args:
        sensitivity: If above 0, the thresholds for abnormal and for each finding are the highest that reach it.
    """
    head, scores = config.head_signature, scores.double()
    class_prior = {label: round(weight / sum(class_prior.values()), 6) for label, weight in class_prior.items()}
    is_known = validation.labels != ""
    labels, label_scores = validation.labels[is_known], scores[is_known, : head.num_label_scores]
    weights = compute_prior_weights(validation.sources[is_known], labels, class_prior)
    y_true = torch.tensor([head.labels.index(label) for label in labels])

    def compute_loss(scores: Tensor) -> Tensor:
        losses = functional.nll_loss(compute_log_probabilities(scores, head), y_true, reduction="none")
        return losses @ torch.tensor(weights)

    scale, shift = fit_scale_and_shift(label_scores, compute_loss, shared_scale=not head.hierarchy)
    probabilities = compute_log_probabilities(label_scores * scale + shift, head).exp().numpy()
    if sensitivity and (negative_label := config.decision_rule.negative_label):
        abnormal_probabilities = 1 - probabilities[:, head.labels.index(negative_label)]
        threshold = _find_stored_threshold(abnormal_probabilities, labels != negative_label, sensitivity)
        config.abnormal_threshold = threshold
    rule = config.decision_rule
    is_correct = rule.predict_indices(probabilities) == y_true.numpy()
    config.confidence_threshold = find_confidence_threshold(rule.compute_confidence(probabilities), is_correct, weights)

    finding_scores = zip(scores[:, head.num_label_scores :].T, validation.findings.values(), strict=True)
    fits = np.array([calibrate_finding(*pair, sensitivity) for pair in finding_scores]).reshape(-1, 3)
    finding_scales, finding_shifts, thresholds = fits.T.tolist()
    config.score_scale, config.score_shift = scale.tolist() + finding_scales, shift.tolist() + finding_shifts
    config.class_mix, config.finding_thresholds = class_prior, thresholds or None
