import math

import numpy as np
import pytest
import torch

from cxr_hf.models.configuration_cxr import CxrConfig
from cxr_hf.training import calibration
from cxr_hf.training.calibration import calibrate, find_confidence_threshold
from cxr_hf.training.data import Split


def test_calibration_recovers_the_true_odds_for_the_class_prior():
    rng = np.random.default_rng(0)
    is_positive = rng.random(20_000) < 0.5
    log_odds = rng.normal(np.where(is_positive, 2, -2), 2)  # the true ones at a uniform prior
    scores = torch.tensor(np.stack([np.zeros_like(log_odds), 3 * log_odds + 1], 1))
    config, labels = CxrConfig(id2label={0: "negative", 1: "positive"}), np.where(is_positive, "positive", "negative")
    calibrate(config, scores, Split([], np.zeros(len(labels)), labels), {"negative": 4, "positive": 1})
    assert config.class_mix == {"negative": 0.8, "positive": 0.2}
    assert config.score_scale == pytest.approx([1 / 3, 1 / 3], abs=0.01)
    assert config.score_shift[1] - config.score_shift[0] == pytest.approx(math.log(1 / 4) - 1 / 3, abs=0.06)


def test_finding_is_calibrated_at_its_prevalence_with_a_threshold_at_the_target_specificity():
    rng = np.random.default_rng(0)
    is_present = rng.random(10_000) < 0.2
    likelihood_ratios = rng.normal(np.where(is_present, 2, -2), 2)
    scores = torch.tensor(np.column_stack([np.zeros((10_000, 2)), 2 * likelihood_ratios, np.zeros(10_000)]))
    findings = {"mass": np.where(np.arange(10_000) % 4, is_present, np.nan), "unknown": np.full(10_000, np.nan)}
    config = CxrConfig(id2label={0: "a", 1: "b"}, findings=list(findings))
    calibrate(
        config, scores, Split([], np.zeros(10_000), rng.choice(["a", "b", ""], 10_000), findings), {"a": 1, "b": 1}
    )
    assert config.score_scale[2:] == pytest.approx([0.5, 1], abs=0.03)
    assert config.score_shift[2:] == pytest.approx([math.log(0.2 / 0.8), 0], abs=0.1)
    probabilities = (scores[~is_present, 2] * config.score_scale[2] + config.score_shift[2]).sigmoid()
    assert (probabilities < config.finding_thresholds[0]).double().mean() == pytest.approx(0.9, abs=0.01)


def test_threshold_is_the_lowest_that_reaches_the_target_accuracy():
    confidence, is_correct = np.array([0.55, 0.75, 0.8, 0.9]), np.array([False, False, True, True])
    assert find_confidence_threshold(confidence, is_correct, np.ones(4)) == 0.76
    assert find_confidence_threshold(confidence, np.ones(4, bool), np.ones(4)) == 0.7
    assert find_confidence_threshold(confidence, np.zeros(4, bool), np.ones(4)) == 1


def test_threshold_is_fitted_on_the_hierarchical_decision(monkeypatch):
    logits, calls = torch.tensor([0.4, 0.35, 0.25]).log(), []  # the argmax is normal, and the decision is pneumonia
    monkeypatch.setattr(calibration, "compute_log_probabilities", lambda scores, _: logits + 0 * scores[:, :1])
    monkeypatch.setattr(calibration, "find_confidence_threshold", lambda *arguments: calls.append(arguments) or 1.0)
    labels = np.array(["normal", "pneumonia"])
    calibrate(
        CxrConfig(two_questions=True), torch.zeros(2, 2), Split([], np.zeros(2), labels), dict.fromkeys(labels, 1)
    )
    [(confidence, is_correct, _)] = calls
    assert confidence == pytest.approx([0.35, 0.35])
    assert is_correct.tolist() == [False, True]


def test_stored_thresholds_reach_the_requested_sensitivity_in_float32():
    rng = np.random.default_rng(0)
    is_positive = np.arange(400) < 100
    scores = torch.tensor(np.column_stack([rng.normal(is_positive), np.zeros(400), rng.normal(is_positive)]))
    config = CxrConfig(id2label={0: "abnormal", 1: "normal"}, findings=["mass"])
    validation = Split([], np.zeros(400), np.where(is_positive, "abnormal", "normal"), {"mass": is_positive * 1.0})
    calibrate(config, scores, validation, {"abnormal": 1, "normal": 1}, sensitivity=0.9)
    rule = CxrConfig.from_dict(config.to_dict()).decision_rule
    logits = (scores * torch.tensor(config.score_scale) + torch.tensor(config.score_shift)).float()[:100]
    assert (rule.predict_indices(logits[:, :2].softmax(1).numpy()) == 0).sum() == 90
    assert (logits[:, 2].sigmoid() >= rule.finding_thresholds[0]).sum() == 90
