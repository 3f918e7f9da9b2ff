"""The default labels, and the rule from class probabilities to a predicted label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

NORMAL, PNEUMONIA, COVID = DEFAULT_LABELS = ("normal", "pneumonia", "covid")
OTHER = "other"  # abnormal, but neither pneumonia nor COVID-19
ABNORMAL = "abnormal"  # the second label of a dataset that has only findings
_DISPLAY_NAMES = {
    NORMAL: "Normal",
    PNEUMONIA: "Pneumonia",
    COVID: "COVID-19",
    OTHER: "Other abnormality",
    ABNORMAL: "Abnormal",
}


def get_display_name(label: str) -> str:
    return _DISPLAY_NAMES.get(label, label)


def get_labels(config: Mapping[str, Any]) -> list[str]:
    """The labels of a `config.json` or of a config's attributes, in the order of the logits."""
    id2label = config.get("id2label") or dict(enumerate(DEFAULT_LABELS))
    return [id2label[index] for index in sorted(id2label, key=int)]


@dataclass(frozen=True)
class DecisionRule:
    """The one rule that prediction, calibration, evaluation and the audits share.

    Args:
        labels: The class names, in the order of the probabilities.
        hierarchical: The head first decides between `labels[0]`, the negative class, and all the others.
        confidence_threshold: A label whose probability is below this is uncertain.
        uncertain_labels: Labels that are uncertain at any probability.
        findings: The names of the independent outputs, any number of which may be present in one image.
        finding_thresholds: The probability from which each finding is reported.
        abnormal_threshold: The value of 1 - P(`negative_label`) from which an image is abnormal.
    """

    labels: Sequence[str]
    hierarchical: bool = False
    confidence_threshold: float = 0.5
    uncertain_labels: Sequence[str] = ()
    findings: Sequence[str] = ()
    finding_thresholds: Sequence[float] = ()
    abnormal_threshold: float | None = None

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is the content of `config.json`, or the result of `CxrConfig.to_dict`."""
        findings = tuple(config.get("findings") or ())
        return cls(
            get_labels(config),
            config["two_questions"],
            config["confidence_threshold"],
            config.get("uncertain_labels") or (),
            findings,
            tuple(config.get("finding_thresholds") or [0.5] * len(findings)),
            config.get("abnormal_threshold"),
        )

    @property
    def negative_label(self) -> str | None:
        """The label that means no disease, if there is one."""
        if self.hierarchical:
            return self.labels[0]
        return NORMAL if NORMAL in self.labels else None

    def predict_indices(self, probabilities: np.ndarray) -> np.ndarray:
        """(..., labels) to the index of the predicted label, (...).

        An abnormal image gets the most probable other label. Without `abnormal_threshold`, a hierarchical head has a
        threshold of 0.5, and any other head predicts the most probable label.
        """
        if not self.negative_label or (self.abnormal_threshold is None and not self.hierarchical):
            return probabilities.argmax(-1)
        negative_index = self.labels.index(self.negative_label)
        threshold = 0.5 if self.abnormal_threshold is None else self.abnormal_threshold
        positive_indices = np.where(np.arange(len(self.labels)) == negative_index, -1, probabilities).argmax(-1)
        return np.where(1 - probabilities[..., negative_index] >= threshold, positive_indices, negative_index)

    def compute_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """(..., labels) to the probability of the predicted label, (...)."""
        return np.take_along_axis(probabilities, self.predict_indices(probabilities)[..., None], -1)[..., 0]

    def is_uncertain(self, probabilities: np.ndarray) -> np.ndarray:
        """(..., labels) to a bool array, (...)."""
        is_unreliable = np.array([label in self.uncertain_labels for label in self.labels])
        is_below_threshold = self.compute_confidence(probabilities) < self.confidence_threshold
        return is_below_threshold | is_unreliable[self.predict_indices(probabilities)]
