"""Audits of a multi-label dataset, whose finding `effusion` is the positive texture of `create_chest`."""

from dataclasses import replace

import datasets
import numpy as np
import pandas as pd
import pytest
from audit_fixtures import (
    LUNG_MASK,
    create_chest,
    create_mock_backend,
    create_rows,
    get_entry,
    get_statuses,
    write_dataset,
)
from synthetic import encode_image

from cxr_hf.benchmark.audits import model_context, run
from cxr_hf.models.labels import DecisionRule

pytestmark = pytest.mark.integration

NAMES = ("finding_shortcuts", "finding_gain", "finding_shift", "finding_calibration")
ALL_PASS = dict.fromkeys(NAMES, "pass")
LABELS = ["No Finding", "Effusion"]
ROWS = [
    *create_rows(12, "train", labels=LABELS),
    *create_rows(2, "validation", labels=LABELS),
    *create_rows(12, "test", labels=LABELS),
    *create_rows(12, "external", "east", LABELS),
]


def create_image(row):
    return create_chest(row["file"], row["label"] != "No Finding")


def write_nih_table(directory, create_image=create_image):
    write_dataset(directory, ROWS, create_image)
    table = pd.read_csv(directory / "metadata.csv").rename(columns={"file": "Image Index", "label": "Finding Labels"})
    table.loc[12, "Finding Labels"] = "Effusion|Hernia"
    table.to_csv(directory / "metadata.csv", index=False)
    return directory


def create_backend(shift=0.0, scale=1.0):
    """Four labels, of which `other` follows the texture. So does `effusion`, with its log-odds scaled and shifted."""
    backend = create_mock_backend()

    def add_labels(log_probabilities):
        return np.insert(log_probabilities, [1, 1], -30, axis=-1)

    def add_findings(log_probabilities):
        log_odds = log_probabilities[..., 1] - log_probabilities[..., 0]
        return np.stack([log_odds * scale + shift, np.zeros_like(log_odds)], -1)

    def run_model(pixel_values):
        outputs = backend.run(pixel_values)
        return [*map(add_labels, outputs), *map(add_findings, outputs)]

    labels = ["normal", "pneumonia", "covid", "other"]
    rule = DecisionRule(labels, True, findings=["effusion", "hernia"], finding_thresholds=[0.5, 0.5])
    return replace(backend, decision_rule=rule, run=run_model)


@pytest.fixture(scope="module")
def nih_dataset(tmp_path_factory):
    return write_nih_table(tmp_path_factory.mktemp("nih"))


@pytest.fixture
def run_audit(monkeypatch):
    """Runs only the findings' audits, unless `all_audits`."""
    monkeypatch.setattr(model_context, "compute_lung_mask", lambda image: LUNG_MASK)

    def run_with_backend(dataset, backend, all_audits=False, **options):
        for name in ("DATA_AUDITS", "MODEL_AUDITS"):  # borders would resample the texture
            audits = [each for each in getattr(run, name) if each.name != "borders"]
            monkeypatch.setattr(run, name, [each for each in audits if all_audits or each.name in NAMES])
        return run.audit(dataset, backend, sample=40, **options)

    return run_with_backend


def test_four_label_model_passes_every_audit_on_an_nih_table(run_audit, nih_dataset):
    report = run_audit(nih_dataset, create_backend(), all_audits=True, before_2020=["east"])
    statuses = get_statuses(report)
    assert statuses == dict.fromkeys(statuses, "pass") | {"class_by_source": "not run"}  # one source is not external
    assert report["sample"]["labels_unknown_to_model"] == []
    assert get_entry(report, "calibration")["figures"]["by_source"]["east"]["accuracy"]["count"] == 24
    assert list(get_entry(report, "finding_gain")["figures"]["by_finding"]) == ["effusion"]
    assert "hernia" in get_entry(report, "finding_gain")["summary"]


def test_marker_that_reveals_a_finding_fails(run_audit, tmp_path):
    def create_marked_image(row):
        return create_chest(row["file"], False, has_marker=row["label"] == "Effusion")

    report = run_audit(write_nih_table(tmp_path / "data", create_marked_image), create_backend())
    assert get_statuses(report)["finding_shortcuts"] == get_statuses(report)["finding_gain"] == "fail"
    assert get_entry(report, "finding_shortcuts")["figures"]["by_finding"]["effusion"]["value"] == 1


def test_finding_that_is_invisible_at_a_new_source_fails(run_audit, tmp_path):
    def create_shifted_image(row):
        return create_chest(row["file"], row["label"] == "Effusion" and row["source"] != "east")

    entry = get_entry(
        run_audit(write_nih_table(tmp_path / "data", create_shifted_image), create_backend()), "finding_shift"
    )
    (shift,) = entry["figures"]["aurocs"]
    assert (entry["verdict"], shift["source"], shift["reference"]["value"]) == ("fail", "east", 1)


def test_constant_offset_fails_only_calibration(run_audit, nih_dataset):
    report = run_audit(nih_dataset, create_backend(shift=-2.5, scale=0.02))
    assert get_statuses(report) == ALL_PASS | {"finding_calibration": "fail"}
    calibration = get_entry(report, "finding_calibration")["figures"]["calibrations"][0]
    assert calibration["prevalence"]["value"] == 0.5
    assert calibration["ece"] == pytest.approx(0.5 - calibration["mean_probability"])


def test_unseen_train_rows_are_not_compared_with_their_own_baseline(run_audit, nih_dataset):
    report = run_audit(nih_dataset, create_backend(), unseen=True)
    assert report["sample"]["scored"] == len(ROWS)
    assert get_entry(report, "finding_gain")["figures"]["by_finding"]["effusion"]["gain"]["count"] == len(ROWS) - 24


def test_unknown_label_is_neither_a_class_nor_abnormal(run_audit, tmp_path):
    for split in ("train", "validation", "test", "external"):
        rows = [row for row in ROWS if row["split"] == split]
        rows += create_rows(10, split, rows[0]["source"], ["No Finding"] * 3)[20:]  # these get no label
        records = [
            {
                "image": {"bytes": encode_image(create_image(row)), "path": None},
                "label": None
                if index >= len(rows) - 10
                else {"No Finding": "normal", "Effusion": "mass"}[row["label"]],
                "findings": row["label"].replace("Effusion", "Effusion|Mass"),
                "source": row["source"],
            }
            for index, row in enumerate(rows)
        ]
        datasets.Dataset.from_list(records).to_parquet(tmp_path / "data" / f"{split}-0.parquet")
    report = run_audit(tmp_path / "data", create_backend(), all_audits=True, before_2020=["east"])
    assert report["sample"]["labels_unknown_to_model"] == ["mass"]
    assert get_entry(report, "blind_baselines")["figures"]["chance"] == 0.5
    recalls = get_entry(report, "held_out_source")["figures"]["recalls"]
    assert [(recall["new"]["value"], recall["new"]["count"]) for recall in recalls] == [(1, 12), (1, 12)]
    assert get_entry(report, "false_covid")["figures"]["by_source"]["east"]["count"] == 24
    assert get_entry(report, "finding_shift")["figures"]["aurocs"][0]["auroc"]["count"] == 34
