import csv
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from prediction_tables import create_table
from synthetic import write_file

from cxr_hf.benchmark.bootstrap import compute_metrics
from cxr_hf.benchmark.records import compute_results, read_records, summarize_predictions, write_records, write_results

HEADER = "id,split,source,group,label,status,uncertain,p_normal,p_pneumonia,p_covid\n"


def test_formulas_are_escaped_and_labels_may_match_column_names(tmp_path):
    labels = ["-", "=id", "status"]
    write_results(tmp_path, create_table(labels, np.eye(3), labels=labels, id=["=a.png"] * 3, source=["@here"] * 3))
    with (tmp_path / "predictions.csv").open(newline="") as file:
        rows = list(csv.reader(file))
    assert rows[1][0] == "'=a.png"
    assert not any(cell.startswith(("=", "@", "-")) for row in rows for cell in row)
    assert compute_results([tmp_path])["by_source"]["@here"]["accuracy"]["value"] == 1


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.text('a0 .,;"=-#é\\\t\r\n', max_size=5), min_size=2, max_size=6))
@example(["007", "NA", "nan", "None", "1e3", "True", ""])
def test_predictions_round_trip_exactly(tmp_path_factory, names):
    probabilities = np.random.default_rng(0).dirichlet([0.1] * 3, len(names))
    probabilities[0] = np.nan
    expected = create_table(names, probabilities, groups=names, id=names, source=names)
    directory = tmp_path_factory.mktemp("records")
    write_records(directory, expected)
    np.testing.assert_equal(vars(read_records(directory)), vars(expected))


def test_metric_on_the_rows_of_one_source_has_one_interval():
    y_true, sources = ["normal"] * 50 + ["covid"] * 30, ["a"] * 50 + ["b"] * 20 + ["c"] * 10
    probabilities = np.random.default_rng(0).dirichlet([1] * 3, 80)
    table = create_table(y_true, probabilities, source=sources, split=["external"] * 70 + ["test"] * 10)
    results = summarize_predictions(table)
    expected = compute_metrics(table[:50])["specificity"]
    assert results["overall"]["specificity"] == results["by_split"]["external"]["specificity"] == expected
    assert results["by_source"]["a"]["specificity"] == expected
    assert results["overall"]["sensitivity"] == compute_metrics(table)["sensitivity"]


def test_predicted_label_is_stored_and_defaults_to_argmax(tmp_path):
    table = create_table(["pneumonia"], [[0.4, 0.35, 0.25]])
    write_results(tmp_path, replace(table, y_pred=np.array(["pneumonia"])))
    assert compute_results([tmp_path])["overall"]["accuracy"]["value"] == 1
    rows = "b.png,test,all,2,pneumonia,ok,True,0.4,0.35,0.25\nc.png,test,all,3,covid,refused,True,,,\n"
    write_file(tmp_path / "old" / "predictions.csv", (HEADER + rows).encode())
    assert read_records(tmp_path, tmp_path / "old").y_pred.tolist() == ["pneumonia", "normal", ""]


@pytest.mark.parametrize(
    "content",
    [
        "",
        HEADER,
        HEADER + "a.png,test,all,1,norm",
        HEADER + "a.png,test,all,1,normal,ok,False,high,0,0\n",
        HEADER.replace("group", "patient") + "a.png,test,all,1,normal,ok,False,1,0,0\n",
        HEADER.replace("p_", "") + "a.png,test,all,1,normal,ok,False,1,0,0\n",
    ],
)
def test_read_records_rejects_malformed_file(tmp_path, content):
    write_file(tmp_path / "predictions.csv", content.encode())
    with pytest.raises(ValueError, match=r"predictions\.csv"):
        read_records(tmp_path)
