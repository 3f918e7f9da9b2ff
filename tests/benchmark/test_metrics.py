import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prediction_tables import LABELS, create_confident_table, create_label_table, create_table
from sklearn import metrics

from cxr_hf.benchmark.bootstrap import bootstrap_metrics, compute_metrics, estimate_rate, get_quantity
from cxr_hf.benchmark.functional import create_mean, create_rate
from cxr_hf.benchmark.metrics import LABEL_METRICS, METRICS, get_metric, register_metric
from cxr_hf.benchmark.paired import compare
from cxr_hf.benchmark.records import read_records, write_results
from cxr_hf.cli import main
from cxr_hf.utils.storage import read_json


def assert_values(table, expected, tolerance=1e-9):
    actual = compute_metrics(table, expected)
    assert {name: estimate["value"] for name, estimate in actual.items()} == pytest.approx(expected, abs=tolerance)


def estimate_accuracy(y_true, predicted_indices, groups=None):
    return compute_metrics(create_confident_table(y_true, predicted_indices, groups), ["accuracy"])["accuracy"]


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(0, 10_000), st.integers(0, 40))
def test_metrics_match_sklearn(seed, extra_row_count):
    rng = np.random.default_rng(seed)
    y_true = np.r_[0, 1, 2, rng.integers(0, 3, extra_row_count)]
    counts = rng.integers(1, 5, (len(y_true), 3))  # few distinct values, so that scores tie
    probabilities = counts / counts.sum(1, keepdims=True)
    y_pred = probabilities.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": metrics.balanced_accuracy_score(y_true, y_pred),
        "auc": metrics.roc_auc_score(y_true, probabilities, multi_class="ovr"),
        "auprc": metrics.average_precision_score(np.eye(3)[y_true], probabilities),
        "abnormal_auc": metrics.roc_auc_score(y_true > 0, -probabilities[:, 0]),
        "abnormal_auprc": metrics.average_precision_score(y_true > 0, -probabilities[:, 0]),
        "sensitivity": metrics.recall_score(y_true > 0, y_pred > 0),
        "loss": metrics.log_loss(y_true, probabilities),
        "brier_score": metrics.brier_score_loss(y_true, probabilities),
        "rmse": metrics.root_mean_squared_error(np.eye(3)[y_true].ravel(), probabilities.ravel()),
    }
    for index, label in enumerate(LABELS):
        expected[f"auprc_{label}"] = metrics.average_precision_score(y_true == index, probabilities[:, index])
        expected[f"recall_{label}"] = metrics.recall_score(y_true == index, y_pred == index)
        expected[f"specificity_{label}"] = metrics.recall_score(y_true != index, y_pred != index)
        expected[f"f1_{label}"] = metrics.f1_score(y_true == index, y_pred == index)
        if index in y_pred:
            expected[f"precision_{label}"] = metrics.precision_score(y_true == index, y_pred == index)
    assert_values(create_table(np.array(LABELS)[y_true], probabilities), expected)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.sampled_from("abcde")), max_size=25))
def test_averages_match_sklearn_with_labels_never_true_or_never_predicted(pairs):
    y_true, y_pred = np.array([("a", "b"), ("b", "b"), *pairs]).T
    expected = {}
    for average in ("macro", "micro", "weighted"):
        values = metrics.precision_recall_fscore_support(y_true, y_pred, average=average, zero_division=0)[:3]
        expected.update(zip((f"{average}_{name}" for name in ("precision", "recall", "f1")), values, strict=True))
    assert_values(create_label_table(y_true, y_pred, [*"abcdef"]), expected)


def test_probability_metrics_are_omitted_without_probabilities():
    actual = compute_metrics(create_label_table(LABELS, LABELS, LABELS))
    assert "accuracy" in actual
    assert not actual.keys() & {"auc", "abnormal_auc", "loss", "rmse", "brier_score", "calibration_error"}


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.tuples(st.sampled_from([*LABELS, "other"]), st.integers(0, 2)), max_size=20))
def test_metrics_match_sklearn_with_true_label_unknown_to_model(pairs):
    y_true, indices = map(np.array, zip(("normal", 0), ("other", 1), *pairs, strict=True))
    y_pred = np.array(LABELS)[indices]
    expected = {
        "accuracy": metrics.accuracy_score(y_true, y_pred),
        "balanced_accuracy": metrics.recall_score(y_true, y_pred, labels=np.unique(y_true), average="macro"),
        "macro_f1": metrics.f1_score(y_true, y_pred, average="macro"),
        "precision_normal": metrics.precision_score(y_true == "normal", y_pred == "normal"),
    }
    assert_values(create_confident_table(y_true, indices), expected)


def test_metrics_reproduce_confusion_matrix_of_mhsa_paper():
    matrix = np.array([[232, 23, 1], [6, 261, 1], [2, 6, 231]])  # its Table 10, in the order of LABELS
    y_true, y_pred = np.divmod(np.repeat(np.arange(9), matrix.ravel()), 3)
    table = create_confident_table(np.array(LABELS)[y_true], y_pred)
    specificities = np.array([499 / 507, 466 / 495, 522 / 524])
    expected = {
        "accuracy": 724 / 763,
        "precision_covid": 231 / 233,
        "recall_normal": 232 / 256,
        "f1_pneumonia": 2 * 261 / (268 + 290),
        "macro_specificity": specificities.mean(),
        "micro_specificity": (499 + 466 + 522) / (2 * 763),
        "weighted_specificity": specificities @ [256, 268, 239] / 763,
    }
    assert_values(table, expected)
    assert compute_metrics(table, ["accuracy"])["accuracy"]["count"] == 763


def test_binary_brier_score_is_halved_as_in_sklearn():
    probabilities = np.array([[0.8, 0.2], [0.4, 0.6], [1, 0]])
    expected = {
        "brier_score": metrics.brier_score_loss([0, 1, 1], probabilities[:, 1]),
        "loss": metrics.log_loss([0, 1, 1], probabilities),
    }
    assert_values(create_table([*"abb"], probabilities, labels=["a", "b"]), expected)


def test_rejection_counts_as_error_in_worked_example():
    table = create_table(
        ["normal", "normal", "covid", "covid", "tuberculosis"],
        [[0.9, 0.05, 0.05], [0.2, 0.3, 0.5], [0.1, 0.2, 0.7], [np.nan] * 3, [0.1, 0.8, 0.1]],
    )
    expected = {
        "accuracy": 2 / 5,
        "accuracy_known_labels": 2 / 4,
        "refused": 1 / 5,
        "uncertain": 1 / 4,
        "accuracy_when_confident": 2 / 3,
        "accuracy_when_uncertain": 0,
        "sensitivity": 2 / 3,
        "normal_called_covid": 1 / 2,
        "others_called_covid": 1 / 3,
        "abnormal_auc": 4 / 6,
        "calibration_error": (0.1 + 0.5 + 0.3) / 3,
        "loss": -np.log(0.9 * 0.2 * 0.7) / 3,
        "brier_score": (0.015 + 0.98 + 0.14) / 3,
        "precision_covid": 1 / 2,
        "specificity_normal": 2 / 3,
    }
    assert_values(table, expected)
    assert "covid_auc" not in compute_metrics(table)


@pytest.mark.parametrize(("rejected_count", "expected"), [(0, 0), (1, 0.25), (4, 1)])
def test_rejection_counts_as_false_positive(rejected_count, expected):
    probabilities = np.eye(3)[[0] * 4]
    probabilities[:rejected_count] = np.nan
    table = create_table(["normal"] * 4, probabilities)
    assert_values(table, {"normal_called_covid": expected, "others_called_covid": expected})


def test_metric_is_omitted_without_its_required_labels():
    actual = compute_metrics(create_table(["normal", "covid"], np.eye(2), labels=["normal", "covid"]))
    assert "sensitivity" in actual
    assert "covid_auc" not in actual


@pytest.mark.integration
def test_intervals_match_naive_patient_bootstrap():
    rng = np.random.default_rng(1)
    y_true, probabilities = rng.integers(3, size=150), rng.dirichlet([1, 1, 1], 150)
    patient_rows = np.arange(150).reshape(50, 3)
    resamples = [patient_rows[rng.integers(50, size=50)].ravel() for _ in range(300)]
    actual = compute_metrics(create_table(np.array(LABELS)[y_true], probabilities, np.arange(150) // 3))
    references = {
        "macro_f1": lambda rows: metrics.f1_score(y_true[rows], probabilities[rows].argmax(1), average="macro"),
        "abnormal_auc": lambda rows: metrics.roc_auc_score(y_true[rows] > 0, -probabilities[rows, 0]),
    }
    for name, compute_reference in references.items():
        expected = np.percentile([compute_reference(rows) for rows in resamples], [2.5, 97.5])
        assert [actual[name]["low"], actual[name]["high"]] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(("group_size", "group_count"), [(1, 400), (25, 16)])
def test_interval_width_depends_on_patient_count(group_size, group_count):
    actual = estimate_accuracy(["normal"] * 400, np.repeat([0, 1], 200), np.arange(400) // group_size)
    assert actual["high"] - actual["low"] == pytest.approx(2 * 1.96 * 0.5 / np.sqrt(group_count), rel=0.15)


def test_large_sample_interval_is_close_to_the_percentile_interval():
    rng = np.random.default_rng(0)
    y_true = rng.integers(3, size=5000)
    scores = np.exp(rng.normal(size=(5000, 3)) + np.eye(3)[y_true])
    scores[:3] = np.nan
    table = create_table(np.array(LABELS)[y_true], scores / scores.sum(1, keepdims=True))
    names = ["accuracy", "abnormal_auc", "abnormal_auprc", "loss", "refused"]
    samples = bootstrap_metrics(table, names, allow_early_stop=True)
    assert [name for name in names if not samples[name].is_normal] == ["refused"]  # three events are skewed
    actual = compute_metrics(table, names)
    for name, sample in bootstrap_metrics(table, names).items():
        expected = np.percentile(sample.values, [2.5, 97.5])
        assert [actual[name]["low"], actual[name]["high"]] == pytest.approx(expected, abs=0.08 * np.ptp(expected))


def test_degenerate_bootstrap_uses_wilson_interval():
    assert estimate_accuracy(["normal"] * 10, [0] * 10)["low"] == pytest.approx(0.7225, abs=1e-3)
    assert estimate_accuracy(["normal"] * 10, [0, 1] * 5, groups=np.zeros(10))["low"] < 0.1
    perfect = create_confident_table(["normal"] * 50 + ["covid"] * 2, [0] * 50 + [2] * 2)
    assert compute_metrics(perfect)["auc"]["low"] < 0.5


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 6)), min_size=1, max_size=20))
def test_estimate_rate_matches_accuracy(rows):
    hits, groups = map(np.array, zip(*rows, strict=True))
    assert estimate_rate(hits, groups) == estimate_accuracy(["normal"] * len(hits), np.where(hits, 0, 1), groups)


@pytest.mark.parametrize("label", ["covid", "loss", "high_auc", "f1_error"])
def test_per_label_format_and_direction_do_not_depend_on_label(label):
    metric = get_metric(f"recall_{label}")
    assert (metric.name, metric.format_spec, metric.greater_is_better) == (f"recall_{label}", ".1%", True)


def test_registry_rejects_unknown_and_duplicate_names():
    with pytest.raises(KeyError):
        get_metric("made_up_auc")
    with pytest.raises(ValueError, match="accuracy"):
        register_metric("accuracy", "Accuracy", "y_pred")(lambda table: None)


def test_quantity_notes_partial_coverage():
    estimates = compute_metrics(create_confident_table(["normal", "normal", "tuberculosis"], [0, 0, 0]))
    assert get_quantity(estimates, "calibration_error").note == "2 of 3 images"
    assert get_quantity(estimates, "accuracy").note == get_quantity(estimates, "specificity").note == ""
    assert get_quantity(estimates, "covid_auc") is None


@pytest.fixture
def extra_metrics():
    @register_metric("mean_confidence", "Mean confidence", "probabilities", format_spec=".2f")
    def create_mean_confidence(table):
        return create_mean(table.confidence, table.has_prediction)

    @register_metric("prevalence", "Prevalence", "y_pred", per_label=True)
    def create_prevalence(table, label):
        return create_rate(table.y_true == label)

    yield
    del METRICS["mean_confidence"], LABEL_METRICS["prevalence"]


@pytest.mark.usefixtures("extra_metrics")
def test_registered_metric_reaches_results_table_and_paired_test(tmp_path, capsys):
    write_results(tmp_path, create_confident_table(["normal"] * 3 + ["covid"], [0, 0, 1, 2]))
    overall = read_json(tmp_path / "results.json")["overall"]
    assert (overall["mean_confidence"]["value"], overall["prevalence_covid"]["value"]) == (0.8, 0.25)
    assert {"mean_confidence", "prevalence_covid"} <= compare(read_records(tmp_path), read_records(tmp_path)).keys()

    path = str(tmp_path / "predictions.csv")
    assert main(["evaluate", "--predictions", path, "--labels", path]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert "Mean confidence 0.80 " in output
    assert "Prevalence" in output
