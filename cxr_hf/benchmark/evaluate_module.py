"""The metric registry as a Hugging Face `evaluate` module, which works offline."""

from collections.abc import Sequence
from dataclasses import replace

import datasets
import evaluate
import numpy as np
from numpy.typing import ArrayLike

from ..models.labels import DecisionRule
from .bootstrap import Estimate, compute_metrics
from .predictions import PredictionTable, create_findings, normalize_labels

_INPUTS_DESCRIPTION = """
Args:
    predictions: For each image, a probability for each label.
    references: The true label of each image, by name, or "" where it is unknown.
    labels: The label names, in the order of the probabilities.
    groups: The patient of each image. By default the bootstrap treats images as independent.
    confidence_threshold: Without `decision_rule`, the most probable label is predicted, and is uncertain below this.
    decision_rule: The model's `config.decision_rule`, to score the label that `cxr predict` gives.
    findings: The finding names. By default those of `decision_rule`, which also has their thresholds.
    finding_predictions: For each image, a probability for each finding.
    finding_references: For each image and finding, 1 if it is present, 0 if it is absent, and NaN if that is unknown.
"""


class ClassificationMetrics(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(
            description="Classification metrics for chest X-rays, with 95% bootstrap confidence intervals.",
            citation="",
            inputs_description=_INPUTS_DESCRIPTION,
            features=datasets.Features(
                {"predictions": datasets.List(datasets.Value("float64")), "references": datasets.Value("string")}
            ),
        )

    def _compute(
        self,
        *,
        predictions: list[list[float]],
        references: list[str],
        labels: Sequence[str],
        groups: Sequence[str] | None = None,
        confidence_threshold: float = 0.5,
        decision_rule: DecisionRule | None = None,
        findings: Sequence[str] = (),
        finding_predictions: ArrayLike | None = None,
        finding_references: ArrayLike | None = None,
    ) -> dict[str, Estimate]:
        rule = decision_rule or DecisionRule(labels, confidence_threshold=confidence_threshold, findings=findings)
        if list(rule.labels) != list(labels):
            raise ValueError(f"labels must equal decision_rule.labels, {list(rule.labels)}, got {list(labels)}")
        if findings and list(rule.findings) != list(findings):
            raise ValueError(f"findings must equal decision_rule.findings, {list(rule.findings)}, got {list(findings)}")
        patients = np.arange(len(references)) if groups is None else np.array(groups)
        table = PredictionTable.from_probabilities(rule, np.array(references), np.array(predictions), patients)
        if finding_predictions is not None or finding_references is not None:
            probabilities, targets = np.array(finding_predictions, float), np.array(finding_references, float)
            if not probabilities.shape == targets.shape == (expected_shape := (len(table), len(rule.findings))):
                raise ValueError(
                    f"finding_predictions and finding_references must have the shape (images, findings),"
                    f" {expected_shape}, got {probabilities.shape} and {targets.shape}"
                )
            if not (is_valid := np.isin(targets, (0, 1)) | np.isnan(targets)).all():
                raise ValueError(f"finding_references must be 1, 0 or NaN, got {targets[~is_valid][0]:g}")
            table = replace(table, findings=create_findings(rule, probabilities, targets))
        return compute_metrics(normalize_labels(table))
