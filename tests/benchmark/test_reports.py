"""No headline metric omits rows silently or is rounded twice."""

from prediction_tables import create_confident_table, create_finding_table

from cxr_hf.benchmark import reports
from cxr_hf.benchmark.bootstrap import compute_metrics
from cxr_hf.benchmark.evaluation import Evaluation
from cxr_hf.benchmark.metrics import get_metric
from cxr_hf.benchmark.records import compute_results, write_results
from cxr_hf.benchmark.reports import create_evaluation_tables, create_metric_table, format_estimate


def test_evaluation_leads_with_binary_metrics_if_model_lacks_a_label():
    # Every normal image is correct, and 6 of 10 tuberculosis images are predicted normal.
    evaluation = Evaluation(create_confident_table(["normal"] * 10 + ["tuberculosis"] * 10, [0] * 16 + [1] * 4), [], 0)
    summary = evaluation.summary
    assert list(summary)[:3] == ["abnormal_accuracy", "sensitivity", "specificity"]
    expected = {"accuracy": (0.5, 20), "sensitivity": (0.4, 10), "accuracy_known_labels": (1, 10)}
    assert {name: (summary[name]["value"], summary[name]["count"]) for name in expected} == expected

    cells = {title: quantity for title, quantity, _ in create_evaluation_tables(evaluation.results)[0].rows}
    title, quantity = next(iter(cells.items()))
    assert (title, quantity.value) == (get_metric("abnormal_accuracy").title, 0.7)
    for name in ("accuracy_known_labels", "calibration_error"):
        assert cells[get_metric(name).title].note == "10 of 20 images"


def test_metric_is_rounded_once(tmp_path):
    table = create_confident_table(["normal"] * 86, [0] * 47 + [1] * 39)  # 54.651%, which is 0.5465 to four decimals
    write_results(tmp_path, table)
    assert format_estimate(compute_results([tmp_path])["overall"], "accuracy").startswith("54.7%")
    assert "54.7%" in create_evaluation_tables(Evaluation(table, [], 0).results)[0].format_rows()[1][1]


def test_metric_table_omits_columns_that_no_subset_defines():
    subsets = {label: compute_metrics(create_confident_table([label] * 2, [0, 0])) for label in ("normal", "covid")}
    table = create_metric_table(subsets, ["auc", "sensitivity"])
    assert list(table.columns) == ["Source", "Images", "Sensitivity"]
    assert (table.rows[0], table.rows[1][2].value) == (["normal", 2, None], 0)


def test_models_table_has_mean_auroc_only_if_a_model_has_findings(monkeypatch):
    by_source = {"nih": compute_metrics(create_finding_table([[0.9], [0.1]], [[1], [0]]))}
    monkeypatch.setattr(reports, "list_bundled_models", lambda: ["new", "old"])
    monkeypatch.setattr(reports, "read_bundled_results", lambda name: {"by_source": by_source if name == "new" else {}})
    assert [row[2:] for row in reports.create_models_table().format_rows()] == [
        ["Mean AUROC of findings"],
        [format_estimate(by_source["nih"], "mean_finding_auroc")],
        ["-"],
    ]
    assert create_metric_table(by_source, reports.SOURCE_METRICS).rows[0][2].value == 1
    by_source.clear()
    assert list(reports.create_models_table().columns) == ["Model", "Download"]


def test_patient_leakage_needs_a_source_in_both_training_and_evaluation():
    def describe(*train_sources):
        run = {"data": {"counts": {"train": dict.fromkeys(train_sources), "validation": {"rsna": {}}}}}
        return reports.describe_patient_leakage(run, ["nih", "rsna", "kermany"])

    assert "of rsna may" in describe("rsna", "bimcv", "kermany")
    assert describe("nih", "bimcv", "kermany") == reports.describe_patient_leakage({}, ["rsna"]) == ""
