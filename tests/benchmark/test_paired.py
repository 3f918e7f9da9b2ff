from dataclasses import replace

import numpy as np
import pytest
from prediction_tables import create_confident_table

from cxr_hf.benchmark.bootstrap import compute_metrics
from cxr_hf.benchmark.paired import compare


def create_outcomes(is_correct, groups=None):
    return create_confident_table(["normal"] * len(is_correct), np.where(is_correct, 0, 1), groups)


def compare_accuracy(first, second):
    differences = compare(first, second, ["accuracy"])
    assert list(differences) == ["accuracy"]
    return differences["accuracy"]


def test_compare_detects_difference_inside_overlapping_intervals():
    better, worse = create_outcomes(np.arange(400) < 212), create_outcomes(np.arange(400) < 200)
    assert compute_metrics(better)["accuracy"]["low"] < compute_metrics(worse)["accuracy"]["value"]
    actual = compare_accuracy(better, worse[np.arange(400)[::-1]])
    assert (actual["value"], actual["count"], actual["within_noise"]) == (0.03, 400, False)
    assert actual["high"] - actual["low"] == pytest.approx(2 * 1.96 * np.sqrt(0.03 * 0.97 / 400), rel=0.15)
    assert compare_accuracy(worse, better)["high"] == -actual["low"]


@pytest.mark.parametrize(("discordant_count", "within_noise"), [(1, True), (5, True), (10, False)])
def test_significance_requires_enough_discordant_patients(discordant_count, within_noise):
    groups = np.arange(400) // 10
    better, worse = create_outcomes(groups < 20 + discordant_count, groups), create_outcomes(groups < 20, groups)
    assert compare_accuracy(better, worse)["within_noise"] is within_noise


def test_uncertain_flags_are_discordant_for_uncertainty_metrics():
    confident = create_outcomes([True] * 40)
    actual = compare(replace(confident, uncertain=np.arange(40) < 20), confident)
    assert (actual["uncertain"]["within_noise"], actual["accuracy"]["within_noise"]) == (False, True)


@pytest.mark.integration
def test_type_one_error_rate_is_near_five_percent():
    rng = np.random.default_rng(0)
    pairs = [[create_outcomes(rng.random(100) < 0.8) for _ in range(2)] for _ in range(60)]
    assert sum(not compare_accuracy(*pair)["within_noise"] for pair in pairs) <= 7


def test_compare_uses_shared_ids_and_rejects_inconsistent_tables():
    table = create_outcomes([True] * 10)
    assert compare_accuracy(table, table[np.arange(4)])["count"] == 4
    with pytest.raises(ValueError, match="no id"):
        compare(table[np.arange(5)], table[np.arange(5, 10)])
    with pytest.raises(ValueError, match=r"3\.png"):
        compare(table, table[np.array([3, 3])])
    with pytest.raises(ValueError, match=r"9\.png"):
        compare(table, replace(table, y_true=np.array(["normal"] * 9 + ["covid"])))


def test_compare_skips_an_image_that_one_table_has_no_label_for():
    table = create_outcomes([False] + [True] * 9)
    unlabelled = replace(create_outcomes([True] * 10), y_true=np.array([""] + ["normal"] * 9))
    actual = compare_accuracy(table, unlabelled)
    assert (actual["value"], actual["count"]) == (0, 9)


def test_compare_matches_label_spellings():
    labels, indices = ["Healthy", "pneumonia", "COVID-19"], [0, 2, 2, 2]
    first = create_confident_table(["Healthy", "COVID-19"] * 2, indices, labels=labels)
    assert compare(first, create_confident_table(["normal", "covid"] * 2, indices))["recall_covid"]["value"] == 0
