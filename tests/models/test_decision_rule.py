import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxr_hf.models.labels import DecisionRule

LABELS = ["normal", "pneumonia", "covid"]
RULE = DecisionRule(LABELS, hierarchical=True, confidence_threshold=0.7, uncertain_labels=["covid"])


@pytest.mark.parametrize(
    ("probabilities", "label", "is_uncertain"),
    [
        ([0.36, 0.34, 0.3], "pneumonia", True),
        ([0.5, 0.2, 0.3], "covid", True),
        ([0.51, 0.49, 0], "normal", True),
        ([0.7, 0.2, 0.1], "normal", False),
        ([0.1, 0.8, 0.1], "pneumonia", False),
        ([0.001, 0.001, 0.998], "covid", True),
    ],
)
def test_hierarchical_rule_by_hand(probabilities, label, is_uncertain):
    assert LABELS[RULE.predict_indices(np.array(probabilities))] == label
    assert RULE.is_uncertain(np.array(probabilities)) == is_uncertain


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(0, 2**32))
def test_rules_differ_only_where_normal_leads_without_a_majority(seed):
    probabilities = np.random.default_rng(seed).dirichlet([2, 2, 2], 50)
    differs = RULE.predict_indices(probabilities) != DecisionRule(LABELS).predict_indices(probabilities)
    assert np.array_equal(differs, (probabilities.argmax(1) == 0) & (probabilities[:, 0] <= 0.5))


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (DecisionRule(["covid", "normal"]), "normal"),
        (DecisionRule(["clear", "a", "b"], hierarchical=True), "clear"),
        (DecisionRule(["left", "right"]), None),
    ],
)
def test_negative_label(rule, expected):
    assert rule.negative_label == expected


@pytest.mark.parametrize(("threshold", "expected"), [(0.25, "a"), (0.26, "normal"), (0, "a"), (None, "normal")])
def test_abnormal_threshold_selects_the_most_probable_other_label(threshold, expected):
    rule = DecisionRule(["b", "normal", "a"], abnormal_threshold=threshold)
    assert rule.labels[rule.predict_indices(np.array([0.05, 0.75, 0.2]))] == expected


def test_high_abnormal_threshold_predicts_normal_against_the_majority():
    rule = DecisionRule(LABELS, hierarchical=True, abnormal_threshold=0.9)
    assert rule.predict_indices(np.array([[0.2, 0.7, 0.1], [0.05, 0.2, 0.75]])).tolist() == [0, 2]
