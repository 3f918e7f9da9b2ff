"""Each model audit passes on an unbiased model, detects its injected defect, and reports when it cannot run."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from audit_fixtures import (
    LUNG_MASK,
    create_chest,
    create_clean_rows,
    create_marked_image,
    create_mock_backend,
    create_rows,
    detect_marker,
    detect_stripes,
    get_entry,
    get_statuses,
    write_dataset,
)
from synthetic import create_chest as draw_chest

import cxr_hf
from cxr_hf.benchmark.audits import model_context, run
from cxr_hf.models.labels import DEFAULT_LABELS, DecisionRule

pytestmark = pytest.mark.integration

NAMES = ("lungs_removed", "held_out_source", "false_covid", "harmless_changes", "heat_in_lungs", "calibration")
FINDING_NAMES = ("finding_gain", "finding_shift", "finding_calibration")
ALL_PASS = dict.fromkeys(NAMES, "pass") | dict.fromkeys(FINDING_NAMES, "not run")  # the model has no findings
ROWS = create_clean_rows() + create_rows(30, "external", "east", ["normal"])


@pytest.fixture(scope="module")
def clean_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("clean"), ROWS)


@pytest.fixture
def model_directory(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.fixture
def run_audit(monkeypatch, model_directory):
    """Runs the audits in `names` with a mock backend, and a mock segmenter that returns `LUNG_MASK`."""
    monkeypatch.setattr(model_context, "compute_lung_mask", lambda image: LUNG_MASK)
    definitions = run.MODEL_AUDITS

    def run_with_backend(dataset, backend=None, names=ALL_PASS, **options):
        monkeypatch.setattr(run, "MODEL_AUDITS", [each for each in definitions if each.name in names])
        backend = replace(backend or create_mock_backend(), directory=model_directory)
        return run.audit(dataset, backend, **{"only": "model", "sample": 50, "before_2020": ["East"]} | options)

    return run_with_backend


def write_train_sources(model_directory, sources):
    counts = {"train": {source: {"normal": 9} for source in sources}}
    (model_directory / "run.json").write_text(json.dumps({"data": {"counts": counts}}))


def raise_network_error(image):
    raise OSError("no network")


def test_model_that_uses_lungs_passes(run_audit, clean_dataset):
    report = run_audit(clean_dataset)
    assert get_statuses(report) == ALL_PASS
    assert report["sample"]["scored"] == 110  # the test and external splits
    sample_sizes = {name: get_entry(report, name)["sample_size"] for name in ("false_covid", "harmless_changes")}
    assert sample_sizes == {"false_covid": 30, "harmless_changes": 50}
    assert all(entry["rule"] for entry in report["audits"])


def test_model_that_uses_corner_marker_fails(run_audit, tmp_path):
    report = run_audit(write_dataset(tmp_path / "data", ROWS, create_marked_image), create_mock_backend(detect_marker))
    expected_failures = dict.fromkeys(("lungs_removed", "heat_in_lungs", "harmless_changes"), "fail")
    assert get_statuses(report) == ALL_PASS | expected_failures
    assert get_entry(report, "lungs_removed")["figures"]["views"]["lungs_removed"]["auc"]["value"] == 1
    assert get_entry(report, "heat_in_lungs")["figures"] == pytest.approx(
        {"heat_in_lungs": 0, "lung_share": LUNG_MASK.mean(), "count": 25}, abs=0.01
    )
    flip_rates = get_entry(report, "harmless_changes")["figures"]["flips"]
    assert (flip_rates["Corner markers"]["value"], flip_rates["JPEG at quality 60"]["value"]) == (0.5, 0)


def test_false_positives_at_new_source_fail(run_audit, tmp_path):
    def create_image(row):  # half of the new source's normal images have the positive class's texture
        has_artifact = row["source"] == "east" and row["file"][-5] in "01234"
        return create_chest(row["file"], row["label"] == "covid" or has_artifact)

    report = run_audit(write_dataset(tmp_path / "data", ROWS, create_image))
    assert get_statuses(report) == ALL_PASS | dict.fromkeys(("held_out_source", "false_covid", "calibration"), "fail")
    assert get_entry(report, "false_covid")["figures"]["by_source"]["east"]["value"] == 0.5
    (recall,) = get_entry(report, "held_out_source")["figures"]["recalls"]
    assert (recall["source"], recall["familiar"]["value"], recall["new"]["value"]) == ("east", 1, 0.5)
    by_source = get_entry(report, "calibration")["figures"]["by_source"]
    errors = {source: metrics["calibration_error"]["value"] for source, metrics in by_source.items()}
    assert errors == pytest.approx({"east": 0.5, "north": 0, "south": 0}, abs=0.01)


def test_underconfident_model_fails_calibration(run_audit, clean_dataset):
    report = run_audit(clean_dataset, create_mock_backend(lambda pixels: detect_stripes(pixels) / 20))
    assert get_statuses(report) == ALL_PASS | {"calibration": "fail"}


def test_lung_audits_do_not_run_for_model_at_chance(run_audit, clean_dataset):
    report = run_audit(clean_dataset, create_mock_backend(lambda pixels: np.full_like(pixels, -1)))
    assert get_statuses(report)["lungs_removed"] == get_statuses(report)["heat_in_lungs"] == "not run"
    assert "0.50" in get_entry(report, "lungs_removed")["summary"]


def test_no_audit_runs_for_model_with_disjoint_labels(run_audit, clean_dataset):
    report = run_audit(clean_dataset, create_mock_backend(labels=["cat", "dog"]))
    assert get_statuses(report) == dict.fromkeys(ALL_PASS, "not run")
    assert report["sample"]["labels_unknown_to_model"] == ["covid", "normal"]
    assert "cat, dog" in get_entry(report, "harmless_changes")["summary"]


@pytest.mark.parametrize(
    ("segmenter", "hint"), [(raise_network_error, "segmenter"), (lambda image: np.zeros_like(LUNG_MASK), "lung mask")]
)
def test_segmentation_failure_skips_only_lung_audits(run_audit, clean_dataset, monkeypatch, segmenter, hint):
    monkeypatch.setattr(model_context, "compute_lung_mask", segmenter)
    report = run_audit(clean_dataset, sample=20)
    assert get_statuses(report) == ALL_PASS | {"lungs_removed": "not run", "heat_in_lungs": "not run"}
    assert hint in get_entry(report, "heat_in_lungs")["summary"]


@pytest.mark.parametrize(("sources", "hint"), [([], "--before-2020"), (["north"], "north")])
def test_covid_false_positives_need_source_before_2020(run_audit, clean_dataset, sources, hint):
    entry = get_entry(run_audit(clean_dataset, names=["false_covid"], before_2020=sources), "false_covid")
    assert entry["verdict"] == "not run"
    assert hint in entry["summary"]


def test_covid_false_positives_count_rejections(run_audit, tmp_path):
    def create_image(row):
        return create_chest(row["file"], False, has_marker=row["file"].endswith("0.png"))

    def reject_marked_image(pixels):
        return detect_stripes(pixels) + (np.nan if detect_marker(pixels).sum() > 0 else 0)

    dataset = write_dataset(tmp_path / "data", create_rows(30, "test", "nih", ["normal"]), create_image)
    with np.errstate(invalid="ignore"):
        report = run_audit(dataset, create_mock_backend(reject_marked_image), sample=20, before_2020=[])
    assert get_entry(report, "false_covid")["figures"]["by_source"]["nih"]["value"] == 0.1


def test_sample_follows_size_and_seed(run_audit, clean_dataset):
    first, repeated, other = (
        run_audit(clean_dataset, sample=20, sample_per_source=25, seed=seed) for seed in (1, 1, 2)
    )
    assert first == repeated
    assert first["audits"] != other["audits"]
    assert first["sample"]["scored"] == 75
    assert get_entry(first, "harmless_changes")["figures"]["flips"]["Gamma 0.8"]["count"] == 20


def test_unseen_dataset_is_compared_with_stored_results(run_audit, model_directory, tmp_path):
    dataset = write_dataset(
        tmp_path / "data", create_rows(15, "test"), lambda row: create_chest(row["file"], False), ("source", "split")
    )
    recall = {"value": 0.9, "low": 0.85, "high": 0.95, "count": 200}
    (model_directory / "results.json").write_text(json.dumps({"by_split": {"test": {"recall_covid": recall}}}))
    assert "--unseen" in get_entry(run_audit(dataset, before_2020=[]), "held_out_source")["summary"]
    report = run_audit(dataset, before_2020=[], unseen=True)
    assert (report["sample"]["scored"], get_statuses(report)["held_out_source"]) == (30, "fail")


def test_domain_shift_excludes_training_sources(run_audit, model_directory, clean_dataset):
    write_train_sources(model_directory, ["north", "south", "east"])
    assert get_statuses(run_audit(clean_dataset, names=["held_out_source"])) == {"held_out_source": "not run"}


def test_domain_shift_grades_sensitivity_on_unknown_label(run_audit, model_directory, tmp_path):
    rows = create_rows(10, "test") + create_rows(10, "external", "east", ["normal", "tuberculosis"])
    write_train_sources(model_directory, ["north"])
    dataset = write_dataset(tmp_path / "data", rows, lambda row: create_chest(row["file"], row["label"] == "covid"))
    report = run_audit(dataset, sample=20)
    assert get_statuses(report)["held_out_source"] == "fail"
    assert get_entry(report, "held_out_source")["sample_size"] == 10


def test_run_splits_decide_held_out_rows(run_audit, model_directory, tmp_path):
    rows = create_rows(20, "train")
    dataset = write_dataset(tmp_path / "data", rows, dropped_columns=["split"])
    splits = pd.DataFrame(rows).rename(columns={"file": "id", "patient": "group"})
    splits["split"] = np.resize(["test", "test", "test", "train"], len(rows))
    splits.to_csv(model_directory / "splits.csv", index=False)
    assert run_audit(dataset, before_2020=[])["sample"]["held_out"] == 30


def test_model_with_other_label_spellings_passes(run_audit, clean_dataset):
    report = run_audit(clean_dataset, create_mock_backend(labels=["Healthy", "COVID-19"]), sample=40)
    assert get_statuses(report) == ALL_PASS


def test_audits_use_decision_rule_instead_of_argmax(run_audit, tmp_path):
    def run_constant_model(pixel_values):
        return [np.log([[0.4, 0.25, 0.35]]), np.zeros((1, 8, 8, 3))]

    rule = DecisionRule(DEFAULT_LABELS, hierarchical=True)
    backend = replace(create_mock_backend(), decision_rule=rule, run=run_constant_model)
    report = run_audit(write_dataset(tmp_path / "data", create_rows(20, "test", "east", ["normal"])), backend)
    assert get_entry(report, "false_covid")["figures"]["by_source"]["east"]["value"] == 1
    assert get_entry(report, "calibration")["figures"]["by_source"]["east"]["confidence"] == pytest.approx(0.35)


@pytest.mark.parametrize(("crop_borders", "expected_status"), [(False, "fail"), (True, "pass")])
def test_borders_fail_a_model_that_reacts_to_them_unless_cropped(run_audit, tmp_path, crop_borders, expected_status):
    def detect_uniform_edge(pixels):
        return np.full_like(pixels, 5 if pixels[-2].std() < 0.01 else -5)

    chest, backend = draw_chest(224), create_mock_backend(detect_uniform_edge)
    backend = replace(backend, preprocessing=replace(backend.preprocessing, crop_borders=crop_borders))
    dataset = write_dataset(tmp_path / "data", create_rows(10, "test"), lambda row: chest)
    (entry,) = run_audit(dataset, backend, ["borders"], before_2020=[])["audits"]
    assert (entry["verdict"], entry["sample_size"]) == (expected_status, 20)
    assert entry["figures"]["flips"]["White border"]["value"] == len(entry["pictures"]) == (0 if crop_borders else 1)


def test_renames_apply_to_the_model_and_to_the_data(run_audit, tmp_path):
    rows = create_rows(10, "test", labels=["normal", "Viral"]) + create_rows(10, "external", "east", ["normal"])
    dataset, backend = write_dataset(tmp_path / "data", rows), create_mock_backend(labels=["LABEL_0", "LABEL_1"])
    renames = {"label_0": "Healthy", "LABEL_1": "covid", "viral": "COVID-19"}
    report = run_audit(dataset, backend, ["calibration"], rename=renames)
    assert report["sample"]["labels_unknown_to_model"] == []
    assert get_entry(report, "calibration")["figures"]["by_source"]["north"]["accuracy"]["value"] == 1
    with pytest.raises(ValueError, match="misspelt"):
        run_audit(dataset, backend, rename={"misspelt": "covid"})


def test_held_out_source_is_out_of_domain(run_audit, tmp_path):
    rows = create_rows(10, "train", "north") + create_rows(10, "test", "north") + create_rows(10, "train", "east")
    dataset, options = write_dataset(tmp_path / "data", rows), {"names": ["held_out_source"], "before_2020": []}
    (entry,) = run_audit(dataset, hold_out_source="EAST", **options)["audits"]
    assert [(each["source"], each["new"]["count"]) for each in entry["figures"]["recalls"]] == [("east", 10)] * 2
    with pytest.raises(ValueError, match="west"):
        run_audit(dataset, hold_out_source="west", **options)


def test_multi_label_callable_is_audited_through_the_input_filter(tmp_path, monkeypatch):
    def predict_effusion(batch):
        return np.full((len(batch), 1), 0.9)

    monkeypatch.setattr(run, "MODEL_AUDITS", run.PREDICTION_AUDITS)
    chest = draw_chest(224)
    dataset = write_dataset(tmp_path, create_rows(10, "test"), lambda row: chest)
    report = cxr_hf.audit(dataset, predict_effusion, model_findings=["Effusion"], only="model")
    calibration = get_entry(report, "calibration")["figures"]["by_source"]["north"]
    assert (report["model"], calibration["calibration_error"]["value"]) == ("predict_effusion", pytest.approx(0.4))
    with pytest.raises(ValueError, match="model_labels"):
        cxr_hf.audit(dataset, predict_effusion)
