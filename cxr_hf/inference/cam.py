"""Class activation maps (CAM), and their overlay on the model's input."""

from collections.abc import Mapping

import cv2
import numpy as np

from ..models.labels import DecisionRule
from ..models.preprocessing import resize, to_float32, to_uint8

DISPLAY_SIZE = 448
MIN_SATURATION_LOG_ODDS = 8  # a weaker map is not stretched to the full color range, so that it looks weak
DEFAULT_OPACITY = 0.6
# Activation: RGBA. Weak activation is nearly transparent, and red is reserved for the strongest.
CAM_COLORS = {
    0.0: (250, 204, 21, 0),
    0.1: (250, 204, 21, 0),
    0.25: (250, 204, 21, 40),
    0.5: (251, 176, 36, 170),
    0.75: (249, 115, 22, 230),
    1.0: (225, 29, 46, 255),
}


def select_cam(class_maps: np.ndarray, rule: DecisionRule, predicted_label: str) -> np.ndarray:
    """(height, width, labels) to the log-odds against `rule.negative_label`, or for `predicted_label` without one."""
    index = rule.labels.index(rule.negative_label or predicted_label)
    log_odds = class_maps[..., index] - np.logaddexp.reduce(np.delete(class_maps, index, -1), -1)
    return -log_odds if rule.negative_label else log_odds


def select_finding_cam(finding_maps: np.ndarray, rule: DecisionRule, finding: str) -> np.ndarray:
    """(height, width, findings) to the log-odds of `finding` above its threshold, which is often far below 0.5."""
    index = rule.findings.index(finding)
    threshold = np.clip(rule.finding_thresholds[index], 1e-6, 1 - 1e-6)
    return finding_maps[..., index] - np.log(threshold / (1 - threshold))


def compute_cam_weight(
    rule: DecisionRule, label: str, probabilities: Mapping[str, float], finding: str | None = None
) -> float:
    """The `weight` of `colorize_cam`: probability / threshold, at most 1, since a normal chest has positive cells too.

    Args:
        label: The predicted label.
        probabilities: Those of the findings if `finding` is given, and otherwise those of the labels.
    """
    if finding is not None:
        probability, threshold = probabilities[finding], rule.finding_thresholds[rule.findings.index(finding)]
    elif label == rule.negative_label:
        probability, threshold = 1 - probabilities[label], rule.abnormal_threshold or 0.5
    else:
        return 1.0
    return 1.0 if probability >= threshold else probability / threshold


def resize_for_display(image: np.ndarray) -> np.ndarray:
    return to_uint8(resize(image, DISPLAY_SIZE, DISPLAY_SIZE))


def colorize_cam(log_odds: np.ndarray, size: int, weight: float = 1.0) -> np.ndarray:
    """8-bit RGBA of shape (size, size, 4): transparent where `log_odds` is negative, then along `CAM_COLORS`.

    Args:
        weight: From 0 to 1. It scales the map after its normalization, so that a lower one looks weaker.
    """
    scale = max(float(log_odds.max()), MIN_SATURATION_LOG_ODDS)
    activation = weight * resize((log_odds / scale).astype(np.float32), size, size)
    channels = [
        np.interp(np.linspace(0, 1, 256), list(CAM_COLORS), values) for values in zip(*CAM_COLORS.values(), strict=True)
    ]
    return np.stack(channels, -1).round().astype(np.uint8)[to_uint8(activation)]


def render_cam(image: np.ndarray, log_odds: np.ndarray, weight: float = 1.0) -> np.ndarray:
    """`colorize_cam` over `image`, as 8-bit RGB."""
    colors = colorize_cam(log_odds, DISPLAY_SIZE, weight)
    opacity = DEFAULT_OPACITY * to_float32(colors[..., 3])
    background = cv2.cvtColor(resize_for_display(image), cv2.COLOR_GRAY2RGB)
    return cv2.blendLinear(background, cv2.cvtColor(colors, cv2.COLOR_RGBA2RGB), 1 - opacity, opacity)
