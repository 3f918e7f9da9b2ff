"""The audits that need only predictions equal `cxr evaluate`, and reuse saved predictions only for the same data."""

from dataclasses import replace

import pytest
from audit_fixtures import create_chest, create_mock_backend, create_rows, detect_stripes, get_entry, write_dataset

from cxr_hf.benchmark.audits import run
from cxr_hf.benchmark.evaluation import EvaluationConfig
from cxr_hf.benchmark.records import write_results
from cxr_hf.benchmark.scoring import evaluate_model
from cxr_hf.utils.storage import write_json

pytestmark = pytest.mark.integration

ROWS = [
    row | {"patient": f"{row['source']}-{index % 17}"}
    for index, row in enumerate(create_rows(15, "test") + create_rows(30, "external", "east", ["normal"]))
]


def create_image(row):
    """Some images have the other label's texture, so that no interval is trivial."""
    return create_chest(row["file"], (row["label"] == "covid") != (row["file"][-5] in "14"))


@pytest.fixture(autouse=True)
def select_prediction_audits(monkeypatch):
    monkeypatch.setattr(run, "MODEL_AUDITS", run.PREDICTION_AUDITS)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), ROWS, create_image)


@pytest.fixture(scope="module")
def evaluation(dataset):
    return evaluate_model(create_mock_backend(), str(dataset), None, EvaluationConfig())


@pytest.fixture(scope="module")
def backend(evaluation, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    write_results(directory, evaluation.table)
    write_json(directory / "run.json", {"data": {"counts": {"train": {"north": {"normal": 9}}}}})
    return replace(create_mock_backend(), directory=directory)


def run_audit(dataset, backend, **options):
    return run.audit(dataset, backend, only="model", before_2020=["east"], pictures=False, **options)


@pytest.mark.parametrize("is_saved", [False, True])
def test_estimates_equal_those_of_evaluate(dataset, evaluation, backend, tmp_path, is_saved):
    (tmp_path / "run.json").write_bytes((backend.directory / "run.json").read_bytes())
    report = run_audit(dataset, backend if is_saved else replace(backend, directory=tmp_path))
    north, east = (evaluation.results["by_source"][source] for source in ("north", "east"))
    assert report["sample"]["saved"] == 60 * is_saved
    assert get_entry(report, "false_covid")["figures"]["by_source"] == {"east": east["others_called_covid"]}
    (recall,) = get_entry(report, "held_out_source")["figures"]["recalls"]
    assert (recall["familiar"], recall["new"]) == (north["recall_normal"], east["recall_normal"])
    assert recall["new"]["low"] < recall["new"]["value"] == 0.8
    calibration = get_entry(report, "calibration")["figures"]["by_source"]["north"]
    assert calibration["calibration_error"] == north["calibration_error"]


@pytest.mark.parametrize("change", ["added", "removed", "relabelled", "other pixels"])
def test_only_the_changed_source_is_scored_again(backend, tmp_path, change):
    rows = {
        "added": [*ROWS, ROWS[-1] | {"file": "new-0.png"}],
        "removed": ROWS[:-1],
        "relabelled": [*ROWS[:-1], ROWS[-1] | {"label": "covid"}],
    }.get(change, ROWS)

    def create_changed_image(row):
        is_replaced = change == "other pixels" and row["source"] == "east"
        return create_image(row | {"label": "covid"} if is_replaced else row)

    sample = run_audit(write_dataset(tmp_path, rows, create_changed_image), backend)["sample"]
    assert (sample["saved"], sample["scored"]) == (30, len(rows))


def test_predictions_of_other_weights_are_not_reused(dataset, backend):
    retrained = replace(backend, run=create_mock_backend(lambda pixels: -detect_stripes(pixels)).run)
    assert run_audit(dataset, retrained)["sample"]["saved"] == 0


def test_saved_only_ignores_other_held_out_images(backend, tmp_path):
    dataset = write_dataset(tmp_path, [*ROWS, *create_rows(5, "test", "west")], create_image)
    report = run_audit(dataset, backend, saved_only=True)
    assert report["sample"]["saved"] == report["sample"]["scored"] == report["data"]["pictures"] == 60
