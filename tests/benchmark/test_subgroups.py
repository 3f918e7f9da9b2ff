import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from prediction_tables import create_confident_table, create_finding_table, create_table
from scipy import stats
from sklearn import metrics

from cxr_hf.benchmark import bootstrap
from cxr_hf.benchmark.reports import create_subgroup_tables
from cxr_hf.benchmark.subgroups import evaluate_subgroups
from cxr_hf.data.attributes import Attribute

WARD = Attribute("ward")


def repeat_cells(**counts):
    return np.repeat(list(counts), list(counts.values())).tolist()


def create_binary_table(rng, separation, groups=None):
    """`separation` is each row's difference between the classes' mean logits."""
    is_covid = rng.random(len(separation)) < 0.4
    scores = 1 / (1 + np.exp(-rng.normal((is_covid - 0.5) * separation)))
    return create_table(np.where(is_covid, "covid", "normal"), np.c_[1 - scores, scores], groups, ["normal", "covid"])


def get_sizes(results):
    return {name: group["images"] for name, group in results["groups"].items()}


def test_nih_table_gives_the_subgroup_metrics_of_scikit_learn(evaluate_tables):
    rng = np.random.default_rng(0)
    effusion, mass, ages = rng.random(200) < 0.4, rng.random(200) < 0.3, rng.integers(20, 90, 200)
    ages[0] = 414
    labels = pd.DataFrame(
        {
            "Image Index": range(200),
            "Finding Labels": np.array(["No Finding", "Effusion", "Mass", "Effusion|Mass"])[effusion + 2 * mass],
            "Patient ID": np.arange(200) // 2,
            "Patient Age": [f"{age:03}Y" for age in ages],
            "Patient Gender": rng.choice(["F", "M"], 100).repeat(2),
        }
    )
    scores = pd.DataFrame({name: rng.random(200) for name in ("normal", "finding_effusion", "finding_mass")})
    tables = scores.to_csv(index_label="file"), labels.to_csv(index=False)
    actual = evaluate_tables(*tables, "--by", "sex", "--by", "age:55")["subgroups"]
    assert (actual["sex"]["unknown"], actual["age"]["unknown"]) == (0, 1)
    masks = {("sex", "female"): labels["Patient Gender"] == "F", ("age", "55 and over"): (ages >= 55) & (ages < 414)}
    for (attribute, name), mask in masks.items():
        is_abnormal, rows, group = (effusion | mass)[mask], scores[mask], actual[attribute]["groups"][name]
        aurocs = metrics.roc_auc_score(np.c_[effusion, mass][mask], rows.iloc[:, 1:], average=None)
        expected = {
            "accuracy": metrics.accuracy_score(is_abnormal, rows["normal"] < 0.5),
            "abnormal_auc": metrics.roc_auc_score(is_abnormal, -rows["normal"]),
            "sensitivity": metrics.recall_score(is_abnormal, rows["normal"] < 0.5),
            "specificity": metrics.recall_score(~is_abnormal, rows["normal"] > 0.5),
            "finding_auroc_effusion": aurocs[0],
            "finding_auroc_mass": aurocs[1],
            "mean_finding_auroc": aurocs.mean(),
        }
        assert {name: estimate["value"] for name, estimate in group["metrics"].items()} == pytest.approx(expected)
        assert (group["images"], group["patients"]) == (mask.sum(), labels["Patient ID"][mask].nunique())
    assert "'Patient Gender'" in evaluate_tables(*tables, "--by", "ward")
    assert "once" in evaluate_tables(*tables, "--by", "age:40", "--by", "Patient Age:41")


def test_planted_gap_is_found_between_the_correct_subgroups():
    table = create_binary_table(np.random.default_rng(0), np.repeat([2.5, 2.5, 0.8], 300))
    results = evaluate_subgroups(table, WARD, repeat_cells(a=300, b=300, c=300))
    gap, values = (
        results["gaps"]["abnormal_auc"],
        [each["metrics"]["abnormal_auc"] for each in results["groups"].values()],
    )
    assert (gap["lower"], gap["significant"]) == ("c", True)
    assert 0 < gap["low"] < gap["value"] == pytest.approx(np.ptp([each["value"] for each in values]))
    (rendered,) = create_subgroup_tables({"ward": results})
    assert list(rendered.columns[1:4]) == ["a", "b", "c"]
    assert [row[-1].rank for row in rendered.rows if row[0].startswith("AUROC")] == ["significant"]


def test_p_value_is_the_two_proportion_test_times_the_comparison_count():
    table = create_confident_table(["covid"] * 1500, np.repeat([2, 0, 2, 0, 2, 0], [400, 100, 375, 125, 380, 120]))
    gap = evaluate_subgroups(table, WARD, repeat_cells(a=500, b=500, c=500))["gaps"]["accuracy"]
    p_value = 2 * stats.norm.sf(0.05 / np.sqrt((0.8 * 0.2 + 0.75 * 0.25) / 500))  # 0.058
    assert (gap["value"], gap["significant"]) == (0.05, False)
    assert gap["p_value"] == pytest.approx(3 * 2 * p_value, rel=0.35)  # 3 pairs, of accuracy and sensitivity


def test_single_findings_do_not_raise_the_p_value_of_a_summary_metric():
    table = create_confident_table(["covid"] * 400, np.repeat([2, 0, 2, 0], [170, 30, 145, 55]))
    rng, cells = np.random.default_rng(0), repeat_cells(a=200, b=200)
    findings = create_finding_table(rng.random((400, 3)), rng.integers(2, size=(400, 3))).findings
    without, actual = (
        evaluate_subgroups(replace(table, findings=each), WARD, cells)["gaps"] for each in ({}, findings)
    )
    assert len(actual) == len(without) + 7
    # Of the seven added metrics, only the mean AUROC joins accuracy and sensitivity.
    assert actual["accuracy"]["p_value"] == pytest.approx(without["accuracy"]["p_value"] * 3 / 2, rel=1e-4)


@pytest.mark.integration
def test_no_gap_is_found_between_equal_subgroups_with_repeated_patients(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 100)
    rng, cells = np.random.default_rng(0), repeat_cells(a=400, b=200, c=100, d=80, e=60)
    significant_count = 0
    for _ in range(30):
        patients = np.arange(210).repeat(4)
        table = create_binary_table(rng, np.full(210, 1.5))[patients]
        significant_count += any(gap["significant"] for gap in evaluate_subgroups(table, WARD, cells)["gaps"].values())
    assert significant_count <= 3


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"a": 30, "b": 10}, {"a": 30, "b": 10}),
        ({"a": 30, "b": 20, "rare": 1}, {"a": 30, "b + small groups": 21}),
        ({"a": 30, "rare": 9, "rarer": 1}, {"a": 30, "small groups": 10}),
        ({"a": 30, "rare": 9}, {}),
        ({f"rare {index}": 1 for index in range(30)}, {}),
    ],
)
def test_small_subgroup_is_neither_named_nor_left_to_subtraction(counts, expected):
    patients = np.arange(sum(counts.values())).repeat(2)
    table = create_confident_table(["normal"] * len(patients), [0] * len(patients), patients)
    results = evaluate_subgroups(table, WARD, np.repeat(repeat_cells(**counts), 2).tolist())
    assert get_sizes(results) == {name: 2 * count for name, count in expected.items()}
    assert "rare" not in json.dumps(results)


def test_small_class_is_suppressed_with_a_second_subgroup():
    # The first finding has 10, 6 and 1 positives in the three subgroups. The others have 10 or more in each.
    targets = np.c_[np.repeat([1, 0] * 3, [10, 20, 6, 19, 1, 19]), np.arange(75) % 2, np.arange(75) % 2]
    table = create_finding_table(np.random.default_rng(0).random((75, 3)), targets)
    results = evaluate_subgroups(table, WARD, repeat_cells(x=30, y=25, z=20))
    reported = [[name for name in group["metrics"] if name.endswith("_a")] for group in results["groups"].values()]
    assert reported == [["finding_auroc_a", "finding_sensitivity_a"], [], []]
    assert results["mean_findings"] == ["b", "c"]
    values = {name: estimate["value"] for name, estimate in results["groups"]["x"]["metrics"].items()}
    assert values["mean_finding_auroc"] == pytest.approx((values["finding_auroc_b"] + values["finding_auroc_c"]) / 2)


def test_binary_attribute_is_not_read_as_a_finding(evaluate_tables):
    predictions = "file,normal,abnormal\na,0.9,0.1\nb,0.2,0.8\nc,0.7,0.3\n"
    tables = predictions, "file,Effusion,Mass,ICU\na,0,0,1\nb,1,1,0\nc,0,0,0\n"
    assert "--label-column" in evaluate_tables(*tables, "--by", "icu")
    assert evaluate_tables(*tables, "--by", "icu", "--label-column", "Effusion,Mass")["accuracy"]["value"] == 1
    assert "Mass" in evaluate_tables(*tables, "--by", "Mass")["subgroups"]
