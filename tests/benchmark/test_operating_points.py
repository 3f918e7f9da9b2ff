import numpy as np
import pytest
from sklearn import metrics

from cxr_hf.benchmark.operating_points import find_threshold


@pytest.mark.parametrize(("sensitivity", "expected"), [(0.25, 0.9), (0.26, 0.6), (0.75, 0.6), (0.76, 0.2), (1, 0.2)])
def test_threshold_is_the_highest_that_reaches_the_sensitivity(sensitivity, expected):
    scores, is_positive = np.array([0.9, 0.6, 0.6, 0.2, 0.7, 0.1]), np.array([1, 1, 1, 1, 0, 0], bool)
    assert find_threshold(scores, is_positive, sensitivity) == expected


@pytest.mark.parametrize("sensitivity", [0.07, 0.5, 0.9, 0.95, 1])
def test_threshold_equals_the_roc_curve_of_scikit_learn(sensitivity):
    is_positive = np.arange(300) < 100
    scores = np.random.default_rng(0).normal(is_positive).round(2)
    _, true_positive_rates, thresholds = metrics.roc_curve(is_positive, scores, drop_intermediate=False)
    assert find_threshold(scores, is_positive, sensitivity) == thresholds[(true_positive_rates >= sensitivity).argmax()]


def test_positive_row_without_a_score_is_a_false_negative():
    scores, is_positive = np.array([0.9, 0.5, np.nan, -np.inf]), np.ones(4, bool)
    assert find_threshold(scores, is_positive, 0.5) == 0.5
    with pytest.raises(ValueError, match="2 of 4"):
        find_threshold(scores, is_positive, 0.75)


@pytest.mark.parametrize(("is_positive", "sensitivity"), [(True, 0), (True, 90), (True, np.nan), (False, 0.9)])
def test_threshold_rejects_invalid_arguments(is_positive, sensitivity):
    with pytest.raises(ValueError):
        find_threshold(np.array([0.5]), np.array([is_positive]), sensitivity)


# On validation, 1 - P(normal) of the abnormal images is 0.875, 0.75, 0.375 and 0.125, and effusion is 0.9, 0.6 and 0.2.
ROWS = [
    ("validation", "Effusion", 0.125, 0.9),
    ("validation", "Effusion|Mass", 0.25, 0.6),
    ("validation", "Effusion", 0.625, 0.2),
    ("validation", "Hernia", 0.875, 0.1),
    ("validation", "No Finding", 0.5, 0.3),
    ("test", "Effusion", 0.625, 0.2),
    ("test", "Effusion", 0.5, 0.1),
    ("test", "Edema", 0.75, 0.1),
    ("test", "No Finding", 0.25, 0.7),
    ("test", "No Finding", 0.5, 0.1),
    ("test", "No Finding", 0.875, 0.1),
    ("test", "No Finding", 1, 0.1),
    ("test", "No Finding", 1, 0.1),
]
LABELS = "file,split,label,site\n" + "".join(f"{i},{row[0]},{row[1]},{'ab'[i > 9]}\n" for i, row in enumerate(ROWS))
PREDICTIONS = "file,normal,finding_effusion,finding_edema\n" + "".join(
    f"{index},{normal},{effusion},0.5\n" for index, (_, _, normal, effusion) in enumerate(ROWS)
)


def get_values(rates):
    return {name: pytest.approx(estimate["value"]) for name, estimate in rates.items()}


def test_threshold_from_validation_gives_hand_worked_rates_on_test(evaluate_tables):
    actual = evaluate_tables(PREDICTIONS, LABELS, "--sensitivity", 0.75)
    points = actual.pop("operating_points")
    assert points["thresholds"] == {
        "abnormal": {"value": 0.375, "validation_positives": 4},
        "finding_effusion": {"value": 0.2, "validation_positives": 3},
    }
    rates = points["by_split"]["test"]
    assert get_values(rates["abnormal"]) == {"sensitivity": 2 / 3, "specificity": 3 / 5, "ppv": 1 / 2, "npv": 3 / 4}
    expected = {"sensitivity": 1 / 2, "specificity": 5 / 6, "ppv": 1 / 2, "npv": 5 / 6}
    assert get_values(rates["finding_effusion"]) == expected
    assert rates["abnormal"]["ppv"]["low"] < 1 / 2 < rates["abnormal"]["ppv"]["high"]
    assert any("finding_edema" in note for note in actual.pop("notes"))
    assert actual.items() <= evaluate_tables(PREDICTIONS, LABELS).items()  # validation changes no other result


def test_missing_prediction_is_an_error_at_the_operating_point(evaluate_tables):
    actual = evaluate_tables(PREDICTIONS.removesuffix("12,1,0.1,0.5\n"), LABELS, "--sensitivity", 0.75)
    expected = {"sensitivity": 2 / 3, "specificity": 2 / 5, "ppv": 2 / 5, "npv": 2 / 3}
    assert get_values(actual["operating_points"]["by_split"]["test"]["abnormal"]) == expected


@pytest.mark.parametrize(
    ("predictions", "labels", "options", "fragment"),
    [
        (PREDICTIONS, LABELS.replace("validation", "train"), [0.9], "validation split, and the data has none"),
        (PREDICTIONS, LABELS.replace("test", "train"), [0.9], "another split"),
        (PREDICTIONS, LABELS, [0.9, "--split", "all"], "another split"),
        (PREDICTIONS, LABELS, [90], "got 90"),
        ("file,normal\n5,0.5\n", LABELS, [0.9], "only 0 of 4"),
        ("file,normal\n5,0.5\n", LABELS, [0.9, "--skip-missing"], "validation images"),
        ("file,prediction\n0,normal\n5,normal\n", LABELS, [0.9], "no probability"),
    ],
)
def test_sensitivity_is_rejected_without_validation_scores(evaluate_tables, predictions, labels, options, fragment):
    assert fragment in evaluate_tables(predictions, labels, "--sensitivity", *options)


def test_held_out_source_is_the_external_split(evaluate_tables):
    actual = evaluate_tables(PREDICTIONS, LABELS, "--hold-out-source", "B", "--sensitivity", 0.75)
    assert actual["by_split"] == {"test": actual["by_source"]["a"], "external": actual["by_source"]["b"]}
    assert get_values(actual["operating_points"]["by_split"]["external"]["abnormal"]) == {"specificity": 1}
    unsplit = evaluate_tables(PREDICTIONS, LABELS, "--hold-out-source", "b", "--split-column", "none")
    assert {name: each["refused"]["count"] for name, each in unsplit["by_split"].items()} == {"test": 10, "external": 3}
    notes = evaluate_tables(PREDICTIONS, LABELS, "--hold-out-source", "a")["notes"]
    assert any("5 images in train or validation" in note for note in notes)
    assert "(a, b)" in evaluate_tables(PREDICTIONS, LABELS, "--hold-out-source", "c")
