"""`cxr evaluate` on multi-label tables, and where the model's labels and the true labels differ."""

import json

import pytest
from synthetic import write_file

from cxr_hf.benchmark.records import compute_results
from cxr_hf.cli import main

PREDICTIONS = """\
file,status,label,uncertain,normal,pneumonia,covid,other,finding_effusion,finding_mass,finding_pneumonia
a.png,ok,normal,false,0.7,0.1,0.1,0.1,0.1,0.1,0.1
b.png,ok,other,false,0.1,0.1,0.1,0.7,0.9,0.6,0.3
c.png,ok,pneumonia,false,0.1,0.7,0.1,0.1,0.5,0.2,0.2
d.png,ok,normal,false,0.6,0.2,0.1,0.1,0.3,0.7,0.4
"""
LISTS = "Image Index,Finding Labels\na.png,No Finding\nb.png,Effusion|Mass\nc.png,Pneumonia\nd.png,Effusion\n"
COLUMNS = "Path,Pleural Effusion,Mass,Pneumonia\na.png,0,0,0\nb.png,1,1,0\nc.png,0,0,1\nd.png,1,0,0\n"
EXPECTED_AUROCS = {"finding_auroc_effusion": 3 / 4, "finding_auroc_mass": 2 / 3, "finding_auroc_pneumonia": 1 / 3}


def get_values(results, names):
    return {name: pytest.approx(results[name]["value"]) for name in names}


def has_note(results, *fragments):
    return any(all(fragment in note for fragment in fragments) for note in results["notes"])


def format_labels(*labels):
    return "file,label\n" + "".join(f"{name}.png,{label}\n" for name, label in zip("abcd", labels, strict=True))


@pytest.mark.parametrize("labels", [LISTS, COLUMNS])
def test_predict_output_is_scored_against_multi_label_table(evaluate_tables, labels):
    actual = evaluate_tables(PREDICTIONS, labels)
    assert get_values(actual, EXPECTED_AUROCS) == EXPECTED_AUROCS
    assert next(iter(actual)) == "mean_finding_auroc"
    assert (actual["accuracy"]["value"], actual["confusion"]["called"]) == (0.75, ["normal", "abnormal"])
    assert "finding_sensitivity_mass" not in actual
    assert has_note(actual, "threshold", "--model")


@pytest.mark.parametrize(
    ("predictions", "labels"),
    [
        ("file,Effusion,Mass,Pneumonia\na,.1,.1,.1\nb,.9,.6,.3\nc,.5,.2,.2\nd,.3,.7,.4\n", LISTS),
        ("file,Effusion,Mass,Pneumonia\na,-2,-2,-2\nb,2,.4,-.8\nc,0,-1.4,-1.4\nd,-.8,.8,-.4\n", LISTS),
        ("file;P(Pleural Effusion);mass;p_pneumonia\na;10;10;10\nb;90;60;30\nc;50;20;20\nd;30;70;40\n", LISTS),
        (
            "file,Effusion,Mass,Pneumonia,p_effusion,p_mass,p_pneumonia\n"
            "a,0,0,0,.1,.1,.1\nb,1,1,0,.9,.6,.3\nc,0,0,1,.5,.2,.2\nd,1,0,0,.3,.7,.4\n",
            None,
        ),
    ],
)
def test_table_with_only_findings_has_no_label_metric(evaluate_tables, predictions, labels):
    actual = evaluate_tables(predictions, labels)
    assert sorted(
        value["value"] for name, value in actual.items() if name.startswith("finding_auroc")
    ) == pytest.approx(sorted(EXPECTED_AUROCS.values()))
    assert not actual.keys() & {"accuracy", "sensitivity"}
    assert (actual["counts"]["answered"], actual["refused"]["value"]) == (4, 0)


def test_independent_scores_are_scored_against_single_labels(evaluate_tables):
    predictions = "file,finding_effusion,finding_mass\na,.1,.1\nb,.9,.6\nc,.5,.8\nd,.3,.7\n"
    labels = format_labels("No Finding", "Effusion", "Mass", "Effusion")
    expected = {"finding_auroc_effusion": 3 / 4, "finding_auroc_mass": 1}
    assert get_values(evaluate_tables(predictions, labels), expected) == expected
    assert "finding_NAME" in evaluate_tables(predictions.replace("finding_", ""), labels)


def test_label_probability_is_not_read_as_finding_of_same_name(evaluate_tables):
    predictions = "file,normal,pneumonia,covid\na,.8,.1,.1\nb,.1,.8,.1\nc,.1,.8,.1\nd,.1,.1,.8\n"
    actual = evaluate_tables(predictions, LISTS)
    assert (actual["accuracy"]["value"], "mean_finding_auroc" in actual) == (1, False)
    assert has_note(actual, "not scored: 3 (effusion, mass, pneumonia)")


def test_targets_in_same_file_are_never_read_as_probabilities(evaluate_tables):
    table = "file,truth,prediction,finding_mass\na,normal,normal,0\nb,other,normal,1\n"
    assert "mean_finding_auroc" not in evaluate_tables(table)


def test_uncertain_lateral_rejected_and_incomplete_rows_are_reported(evaluate_tables):
    labels = (
        "Path,Frontal/Lateral,No Finding,Effusion,Mass\n"
        "a.png,Frontal,1,,\nb.png,Frontal,,1,\nc.png,Frontal,,-1,\nd.png,Frontal,,1,\ne.png,Frontal,,1,\nf.png,Lateral,,1,\n"
    )
    predictions = PREDICTIONS.replace("0.3,0.7,0.4", ",0.7,0.4") + "e.png,refused,,true,,,,,0.9,0.9,0.9\n"
    actual = evaluate_tables(predictions, labels)
    assert (actual["finding_auroc_effusion"]["value"], actual["finding_auroc_effusion"]["count"]) == (
        pytest.approx(1 / 3),
        4,
    )
    assert (actual["counts"]["label_unknown"], actual["counts"]["left_out"], actual["accuracy"]["count"]) == (1, 1, 4)
    assert has_note(actual, "excluded from the means: 1 (mass)")
    assert has_note(actual, "probability", "1 (d.png)")
    assert has_note(actual, "lateral", "1 (f.png)")
    assert (
        evaluate_tables(predictions, labels, "--uncertain-labels", "negative")["finding_auroc_effusion"]["count"] == 5
    )


@pytest.mark.parametrize(
    ("predictions", "fragment"),
    [
        (PREDICTIONS.replace("0.9,0.6", "high,0.6"), "row 3: 'finding_effusion' must be a number"),
        (PREDICTIONS.replace("finding_mass", "finding_Effusion"), "second probability column"),
        (PREDICTIONS + PREDICTIONS.splitlines()[1][:-1] + "9\n", "different finding_pneumonia"),
        ("file,score\na.png,0.5\n", "'finding_effusion'"),
    ],
)
def test_invalid_finding_columns_are_rejected(evaluate_tables, predictions, fragment):
    assert fragment in evaluate_tables(predictions, LISTS)


@pytest.mark.integration
def test_report_has_thresholds_of_model_and_can_be_evaluated_again(tmp_path, evaluate, capsys):
    config = {"two_questions": True, "confidence_threshold": 0.5}
    config |= {"findings": ["effusion", "mass", "pneumonia"], "finding_thresholds": [0.3, 0.65, 0.5]}
    model = write_file(tmp_path / "model" / "config.json", json.dumps(config).encode()).parent
    predictions, labels = (
        write_file(tmp_path / "p.csv", PREDICTIONS.encode()),
        write_file(tmp_path / "l.csv", LISTS.encode()),
    )
    report = tmp_path / "report"
    arguments = ["--predictions", predictions, "--labels", labels, "--model", model, "--output", report]
    assert main(["evaluate", *map(str, arguments)]) == 0
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("effusion"))
    assert [cell.split()[0] for cell in row.split("  ") if cell] == [
        "effusion",
        "4",
        "50.0%",
        "0.750",
        "0.833",
        "100.0%",
        "50.0%",
    ]
    assert {"finding-roc.png", "finding-precision-recall.png", "roc.png"} <= {path.name for path in report.iterdir()}
    expected, stored = json.loads((report / "results.json").read_text())["by_source"], report / "predictions.csv"
    assert compute_results([report])["by_source"] == expected
    assert evaluate("--predictions", stored, "--labels", stored)["by_source"] == expected
    write_file(model / "config.json", json.dumps(config | {"findings": None}).encode())
    assert "has no findings" in evaluate(*arguments[:-2])


def test_other_is_abnormal_and_not_covid(evaluate_tables):
    actual = evaluate_tables(PREDICTIONS, format_labels("normal", "other", "other", "covid"))
    expected = {"accuracy": 1 / 2, "sensitivity": 2 / 3, "specificity": 1, "abnormal_auc": 1, "recall_other": 1 / 2}
    assert get_values(actual, expected) == expected
    assert (actual["others_called_covid"]["count"], actual["counts"]["label_not_in_model"]) == (3, 0)
    assert actual["confusion"]["called"] == ["normal", "pneumonia", "covid", "other"]


def test_three_label_model_is_scored_on_four_labels(evaluate_tables):
    predictions = "file,normal,pneumonia,covid\na,.8,.1,.1\nb,.1,.8,.1\nc,.1,.8,.1\nd,.1,.1,.8\n"
    actual = evaluate_tables(predictions, format_labels("normal", "other", "pneumonia", "other"))
    expected = {"abnormal_accuracy": 1, "accuracy": 1 / 2, "accuracy_known_labels": 1, "others_called_covid": 1 / 4}
    assert get_values(actual, expected) == expected
    assert next(iter(actual)) == "abnormal_accuracy"


def test_model_diseases_are_merged_for_normal_and_abnormal_labels(evaluate_tables):
    actual = evaluate_tables(PREDICTIONS, format_labels("Normal", "Abnormal", "Abnormal", "Abnormal"))
    expected = {"accuracy": 3 / 4, "recall_abnormal": 2 / 3, "auc": 1, "brier_score": (0.09 + 0.01 + 0.01 + 0.36) / 4}
    assert get_values(actual, expected) == expected
    assert "others_called_covid" not in actual  # an abnormal image may have COVID-19
    assert has_note(actual, "covid, other, pneumonia")


def test_true_diseases_are_merged_for_normal_and_abnormal_model(evaluate_tables):
    predictions = "file,normal,abnormal\na,.8,.2\nb,.1,.9\nc,.1,.9\nd,.6,.4\n"
    assert evaluate_tables(predictions, format_labels("normal", "other", "covid", "covid"))["accuracy"]["value"] == 0.75
    predicted_labels = "file,pred,normal,abnormal\na,normal,.8,.2\nb,abnormal,.1,.9\n"
    assert "--rename" in evaluate_tables(predicted_labels, format_labels("clear", "abnormal lungs", "covid", "covid"))


def test_disease_that_model_lacks_is_abnormal_until_renamed_to_other(evaluate_tables):
    labels = format_labels("normal", "tuberculosis", "tuberculosis", "tuberculosis")
    actual = evaluate_tables(PREDICTIONS, labels)
    expected = {"abnormal_accuracy": 3 / 4, "sensitivity": 2 / 3, "abnormal_auc": 1, "accuracy": 1 / 4}
    assert get_values(actual, expected) == expected
    assert has_note(actual, "'tuberculosis' (3)", "OLD=other")
    assert evaluate_tables(PREDICTIONS, labels, "--rename", "tuberculosis=other")["accuracy"]["value"] == 0.5


@pytest.mark.parametrize("scale", [1, 100])
def test_row_of_totals_and_empty_column_do_not_change_finding_metrics(evaluate_tables, scale):
    scores = {"a": 0.9, "b": 0.8, "c": 0.2, "d": 0.1, "Total": 2.0}
    rows = [f"{name},{score * scale}," for name, score in scores.items()]
    predictions = "\n".join(["file,finding_effusion,finding_mass", *rows])
    labels = "file,split,Effusion,Mass\na,validation,1,0\nb,test,1,1\nc,test,0,1\nd,test,0,0\n"
    results = evaluate_tables(predictions, labels, "--sensitivity", "0.9")
    assert results["mean_finding_auroc"]["value"] == 1
    assert results["operating_points"]["thresholds"]["finding_effusion"]["value"] == pytest.approx(0.9)
