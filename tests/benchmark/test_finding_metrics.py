"""Multi-label metrics, and rows whose true label is unknown."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prediction_tables import LABELS, create_confident_table, create_finding_table, create_table
from sklearn import metrics

from cxr_hf.benchmark.bootstrap import compute_metrics
from cxr_hf.benchmark.evaluate_module import ClassificationMetrics
from cxr_hf.benchmark.functional import Ranking
from cxr_hf.benchmark.metrics import get_metric
from cxr_hf.benchmark.paired import compare
from cxr_hf.benchmark.plots import create_plots
from cxr_hf.benchmark.records import compute_results, read_records, write_records
from cxr_hf.benchmark.reports import create_findings_table
from cxr_hf.models.labels import DecisionRule

NAN = np.nan


def create_random_findings(seed, row_count=30):
    """Probabilities with ties, and targets of which some are unknown. The first two rows have both classes."""
    rng = np.random.default_rng(seed)
    targets = rng.choice([0, 0, 1, NAN], (row_count, 2))
    targets[:2] = [[0], [1]]
    return rng.integers(0, 6, targets.shape) / 5, targets


def compute_values(table):
    return {name: estimate["value"] for name, estimate in compute_metrics(table).items()}


@pytest.mark.integration
@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(0, 10_000))
def test_finding_metrics_match_sklearn_on_known_targets(seed):
    probabilities, targets = create_random_findings(seed)
    expected = {"refused": 0}
    for name, scores, y_true in zip("ab", probabilities.T, targets.T, strict=True):
        scores, y_true = scores[~np.isnan(y_true)], y_true[~np.isnan(y_true)] == 1
        expected[f"finding_prevalence_{name}"] = y_true.mean()
        expected[f"finding_auroc_{name}"] = metrics.roc_auc_score(y_true, scores)
        expected[f"finding_auprc_{name}"] = metrics.average_precision_score(y_true, scores)
        expected[f"finding_sensitivity_{name}"] = metrics.recall_score(y_true, scores >= 0.4)
        expected[f"finding_specificity_{name}"] = metrics.recall_score(~y_true, scores < 0.4)
    for metric in ("finding_auroc", "finding_auprc"):
        expected[f"mean_{metric}"] = (expected[f"{metric}_a"] + expected[f"{metric}_b"]) / 2
    assert compute_values(create_finding_table(probabilities, targets, threshold=0.4)) == pytest.approx(expected)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.integers(0, 10_000))
def test_ranking_matches_sklearn_on_each_resample(seed):
    rng = np.random.default_rng(seed)
    y_true, scores = np.r_[True, False, rng.random(18) < 0.4], rng.integers(5, size=20) / 4
    ranking = Ranking(y_true, scores)
    for weights in rng.integers(3, size=(2, 20)) + (np.arange(20) < 2):
        resample, batch = (y_true.repeat(weights), scores.repeat(weights)), weights[None].astype(float)
        actual = ranking.create_auroc().compute(batch)[0], ranking.create_average_precision().compute(batch)[0]
        assert actual == pytest.approx((metrics.roc_auc_score(*resample), metrics.average_precision_score(*resample)))


@pytest.mark.integration
@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 10_000), st.sets(st.integers(0, 7), min_size=1))
def test_rejection_never_improves_a_finding_metric(seed, rejected_rows):
    probabilities, targets = create_random_findings(seed, row_count=8)
    before = compute_values(create_finding_table(probabilities, targets))
    probabilities[list(rejected_rows)] = NAN
    after = compute_values(create_finding_table(probabilities, targets))
    assert after.keys() == before.keys()
    assert not [name for name in before if after[name] > before[name] + 1e-9]


def test_rejection_counts_as_error_in_worked_example():
    actual = compute_values(create_finding_table([[0.9], [NAN], [0.2], [NAN]], [[1], [1], [0], [0]]))
    names = ("finding_auroc_a", "finding_auprc_a", "finding_sensitivity_a", "finding_specificity_a")
    assert [actual[name] for name in names] == [1 / 4, (1 / 2 + 0) / 2, 1 / 2, 1 / 2]


def test_finding_without_both_classes_is_excluded_from_means_and_named():
    targets = [[1, 0, 1, NAN], [0, 0, 1, NAN], [1, 0, NAN, NAN]]
    estimates = compute_metrics(create_finding_table(np.tile([[0.9], [0.5], [0.1]], 4), targets))
    assert estimates["mean_finding_auroc"]["value"] == 0.5
    assert estimates["mean_finding_auprc"] == estimates["finding_auprc_a"]
    table = create_findings_table(estimates)
    assert [row[:2] for row in table.rows] == [["a", 3], ["b", 3], ["c", 2], ["mean of 1", 3]]
    assert table.note.endswith(": b, c.")
    assert not create_findings_table(compute_metrics(create_confident_table(LABELS, [0, 1, 2]))).rows


def test_finding_intervals_resample_patients():
    probabilities, targets = create_random_findings(0, row_count=40)
    expected = compute_metrics(create_finding_table(probabilities, targets))["mean_finding_auroc"]
    repeated = create_finding_table(probabilities.repeat(5, 0), targets.repeat(5, 0), groups=np.arange(200) // 5)
    actual = compute_metrics(repeated)["mean_finding_auroc"]
    assert expected["low"] < expected["value"] < expected["high"]
    assert (actual["low"], actual["high"]) == pytest.approx((expected["low"], expected["high"]))


@pytest.mark.integration
@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.integers(0, 10_000))
def test_rows_without_true_label_change_no_label_metric(seed):
    rng = np.random.default_rng(seed)
    y_true, probabilities = rng.choice([*LABELS, "other", "", ""], 30), rng.dirichlet([1, 1, 1], 30)
    probabilities[rng.random(30) < 0.2] = NAN
    table = create_table(y_true, probabilities, np.arange(30) // 2)
    actual, expected = compute_metrics(table), compute_metrics(table[y_true != ""])
    assert (actual.pop("refused")["count"], expected.pop("refused")["count"]) == (30, (y_true != "").sum())
    assert actual == expected
    assert table.compute_confusion_matrix() == table[y_true != ""].compute_confusion_matrix()


def test_rows_without_the_target_change_no_finding_interval():
    probabilities, targets = create_random_findings(0, row_count=40)
    targets[::3], targets[1::5, 0] = NAN, NAN
    table = create_finding_table(probabilities, targets)
    actual = compute_metrics(table)
    for name, mask in {
        "finding_auroc_a": ~np.isnan(targets[:, 0]),
        "mean_finding_auroc": np.arange(40) % 3 > 0,
    }.items():
        assert actual[name] == compute_metrics(table[mask], [name])[name]


def test_finding_and_label_with_one_name_have_different_metrics():
    assert get_metric("finding_specificity_pneumonia").finding == "pneumonia"
    assert not get_metric("specificity_pneumonia").finding


def test_findings_round_trip_and_pooled_folds_keep_their_thresholds(tmp_path):
    first = create_finding_table([[0.3, 0.1], [NAN, NAN]], [[1, NAN], [0, 1]], ["", "normal"], threshold=0.2)
    second = create_finding_table([[0.3]], [[1]], threshold=0.4)
    directories = tmp_path / "first", tmp_path / "second"
    for directory, table in zip(directories, (first, second), strict=True):
        directory.mkdir()
        write_records(directory, table)
    np.testing.assert_equal(read_records(directories[0]).findings, first.findings)
    assert (directories[0] / "predictions.csv").read_text().splitlines()[1].endswith(",0.3,1,0.2,0.1,,0.2")
    pooled = compute_results(directories)["overall"]
    assert (pooled["finding_sensitivity_a"]["value"], pooled["finding_prevalence_b"]["count"]) == (0.5, 1)


def test_compare_uses_shared_findings_and_counts_discordant_decisions():
    targets = np.tile([[1.0], [0.0]], (20, 2))
    better = create_finding_table(np.abs(targets - [0.1, 0.9]), targets)  # its second finding is always wrong
    for error_count, within_noise in ((5, True), (10, False)):
        probabilities = np.abs(targets[:, :1] - 0.2)
        probabilities[: 2 * error_count : 2] = 0.1
        actual = compare(better, create_finding_table(probabilities, targets[:, :1]))
        assert actual["mean_finding_auroc"]["value"] == error_count / 20
        assert actual["finding_sensitivity_a"]["within_noise"] is within_noise
    assert "mean_finding_auroc" not in compare(better, replace(better, findings={}))
    with pytest.raises(ValueError, match=r"0\.png"):
        compare(better, create_finding_table(targets, 1 - targets))


def test_evaluate_module_scores_findings():
    module = ClassificationMetrics(keep_in_memory=True)
    inputs = {"predictions": [[0.9, 0.1]] * 3, "references": ["a", "", "b"], "labels": ["a", "b"]}
    inputs |= {"finding_predictions": [[0.3], [0.2], [0.1]], "finding_references": [[1], [0], [None]]}
    actual = module.compute(**inputs, findings=["mass"])
    assert (actual["mean_finding_auroc"]["value"], actual["accuracy"]["value"]) == (1, 0.5)
    assert "finding_sensitivity_mass" not in actual
    rule = DecisionRule(["a", "b"], findings=["mass"], finding_thresholds=[0.25])
    assert module.compute(**inputs, decision_rule=rule)["finding_sensitivity_mass"]["value"] == 1
    with pytest.raises(ValueError, match="shape"):
        module.compute(**inputs)
    with pytest.raises(ValueError, match="got -1"):
        module.compute(**inputs | {"finding_references": [[1], [0], [-1]]}, findings=["mass"])


def test_finding_curves_end_below_full_recall_if_a_positive_is_rejected():
    plots = create_plots(create_finding_table([[0.9, NAN], [NAN, NAN], [0.2, NAN]], [[1, 1], [1, 1], [0, 0]]))
    assert list(plots) == ["finding-roc", "finding-precision-recall"]
    axes = plots["finding-precision-recall"].axes[0]
    assert [line.get_xdata()[-1] for line in axes.lines] == [0.5, 0]
    assert [text.get_text() for text in axes.get_legend().texts] == ["a (AUPRC 0.500)", "b (AUPRC 0.000)"]
