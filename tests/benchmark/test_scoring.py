from dataclasses import replace

import datasets
import numpy as np
import pytest
from prediction_tables import LABELS, create_table
from synthetic import create_phantom, encode_image, write_dicom, write_file
from third_party_models import save_vit
from tiny_models import create_perturbed_model

import cxr_hf
from cxr_hf.benchmark import scoring
from cxr_hf.benchmark.predictions import FindingColumns
from cxr_hf.benchmark.records import read_records, write_results
from cxr_hf.cli import main
from cxr_hf.models.image_processing_cxr import CxrImageProcessor
from cxr_hf.utils.storage import read_json

pytestmark = pytest.mark.integration


def test_model_evaluation_equals_evaluation_of_predict_output(tmp_path, chest, evaluate, capsys):
    data = tmp_path / "data"
    write_file(data / "NORMAL" / "1.png", encode_image(chest[::4, ::4]))
    write_file(data / "NORMAL" / "2.png", encode_image(chest[::4, ::4])[:200])
    write_file(data / "covid" / "1.png", encode_image(chest[8::4, 8::4]))
    write_file(data / "covid" / "2.png", encode_image(create_phantom() * 0))
    actual = evaluate("--model", "compact", "--data", data)
    assert [actual["counts"][name] for name in ("answered", "refused", "unreadable")] == [2, 1, 1]

    main(["predict", str(data), "--format", "csv"])
    predictions = write_file(tmp_path / "p.csv", capsys.readouterr().out.encode())
    rows = [f"{label}/{number}.png,{label}\n" for label in ("NORMAL", "covid") for number in (1, 2)]
    labels = write_file(tmp_path / "l.csv", "".join(["file,label\n", *rows]).encode())
    assert evaluate("--predictions", predictions, "--labels", labels) == actual


def test_model_evaluation_reads_label_table_and_dicom_patients(tmp_path, evaluate):
    for name, patient in zip("abce", "xxyz", strict=True):
        write_dicom(tmp_path / "data" / f"{name}.dcm", PatientID=patient)
    labels = b"file,label\na.png,normal\nb.png,normal\nc.png,covid\nd.png,covid\na.png,normal\n"
    actual = evaluate("--data", tmp_path / "data", "--labels", write_file(tmp_path / "l.csv", labels))
    assert [actual["counts"][name] for name in ("pictures", "patients", "left_out")] == [3, 2, 2]
    for name in ("a.dcm", "d.png", "e.dcm"):
        assert any(f": 1 ({name})" in note for note in actual["notes"])


@pytest.fixture
def model_directory(tmp_path):
    """A tiny model with `LABELS` and two findings. Its input filter rejects a blank image."""
    config = {"two_questions": True, "findings": ["effusion", "mass"], "finding_thresholds": [0.0001, 0.9999]}
    create_perturbed_model("cxr-timm", **config).save_pretrained(tmp_path / "model")
    CxrImageProcessor(image_size=64).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def data_directory(tmp_path, synthetic_chest):
    """A parquet dataset. Only the last two test images are not blank, and they have findings and no label."""
    images = [
        encode_image(pixels)
        for pixels in (create_phantom() * 0, synthetic_chest[::4, ::4], synthetic_chest[20::4, 20::4])
    ]
    splits = {
        "train": [("normal", None, 0)],
        "test": [("Healthy", "No Finding", 0), (None, None, 0), (None, "Effusion|Hernia", 1), (None, "Mass", 2)],
        "external": [("covid", None, 0)],
    }
    for split, rows in splits.items():
        labels, findings, indices = zip(*rows, strict=True)
        ids = [f"{split}{index}" for index in range(len(rows))]
        columns = {"label": labels, "findings": findings, "id": ids, "group": [f"g-{name}" for name in ids]}
        columns["image"] = [{"bytes": images[index], "path": None} for index in indices]
        datasets.Dataset.from_dict(columns).to_parquet(tmp_path / "data" / f"{split}-00000.parquet")
    return tmp_path / "data"


def test_score_model_writes_held_out_rows_with_label_or_findings(model_directory, data_directory, evaluate):
    scoring.score_model(model_directory, data_directory)
    table = read_records(model_directory)
    assert table.ids.tolist() == ["test0", "test2", "test3", "external0"]
    assert (table.y_true.tolist(), table.groups[0]) == (["normal", "", "", "covid"], "g-test0")
    np.testing.assert_equal(table.findings["effusion"].targets, [0, 1, 0, np.nan])
    assert np.isnan(table.findings["mass"].probabilities).tolist() == [True, False, False, True]
    results = read_json(model_directory / "results.json")
    assert list(results["by_split"]) == ["test", "external"]
    actual = evaluate("--model", model_directory, "--data", data_directory)
    assert any("not scored: 1 (hernia)" in note for note in actual["notes"])
    expected = {"sensitivity_effusion": 1, "specificity_effusion": 0, "sensitivity_mass": 0, "specificity_mass": 0.5}
    for estimates in (results["overall"], actual):
        assert {name: estimates[f"finding_{name}"]["value"] for name in expected} == expected


def test_model_without_findings_skips_rows_without_label(model_directory, data_directory, evaluate):
    create_perturbed_model("cxr-timm").save_pretrained(model_directory)
    actual = evaluate("--model", model_directory, "--data", data_directory)
    assert [actual["counts"][name] for name in ("pictures", "label_unknown", "left_out")] == [2, 0, 3]


def test_rescore_model_keeps_saved_rows_and_probabilities_of_absent_images(model_directory, data_directory):
    probabilities = [[0.4, 0.35, 0.25], [0.9, 0.05, 0.05], [np.nan] * 3]
    saved = create_table(LABELS, probabilities, id=["absent", "train0", "unreadable"], status=["ok", "ok", "error"])
    findings = {"mass": FindingColumns(np.array([0.7, 0.2, np.nan]), np.ones(3), np.full(3, 0.5))}
    write_results(model_directory, replace(saved, findings=findings))
    scoring.rescore_model(model_directory, data_directory)
    table = read_records(model_directory)
    assert (table.ids.tolist(), table.y_true.tolist()) == (saved.ids.tolist(), LABELS)
    assert table.metadata["status"].tolist() == ["ok", "refused", "error"]
    assert table.metadata["split"].tolist() == ["test"] * 3
    assert table.y_pred.tolist() == ["pneumonia", "", ""]  # the hierarchical decision rule, not the saved argmax
    assert table.probabilities[0].tolist() == probabilities[0]
    assert [column[0] for column in table.findings["mass"]] == [0.7, 1, 0.9999]

    write_results(model_directory, create_table(["a"], [[0.5, 0.5]], labels=["a", "b"]))
    with pytest.raises(ValueError, match="labels"):
        scoring.rescore_model(model_directory, data_directory)


def predict_brightness(images):
    brightness = images.mean((1, 2))
    return np.stack([1 - brightness, brightness], 1)


BRIGHTNESS_MODEL = cxr_hf.create_backend(predict_brightness, ["normal", "covid"], image_size=16, chest_gate=False)


def create_image(is_bright):
    """A mean of about 0.75 or 0.25."""
    return np.where((np.arange(64)[:, None] < 16) ^ is_bright, 255, 0).repeat(64, 1).astype(np.uint8)


def test_subgroups_come_from_dicom_tags_unless_the_table_has_a_column(tmp_path):
    rows = ["file,label,view"]
    for index in range(24):
        is_female = index < 12  # the model is correct for every woman, and for no man
        age = {"PatientAge": "064Y"} if index % 2 else {"PatientBirthDate": "19550301", "StudyDate": "20200301"}
        tags = {"PatientID": f"p{index}", "PatientSex": "MF"[is_female], "ViewPosition": "PA", **age}
        write_dicom(tmp_path / "data" / f"{index}.dcm", create_image(is_female), **tags)
        rows.append(f"{index}.dcm,covid,{['AP', 'PA'][index < 10]}")
    labels = write_file(tmp_path / "l.csv", "\n".join(rows).encode())
    by = ["sex", "age:65", "view"]
    actual = cxr_hf.evaluate(BRIGHTNESS_MODEL, tmp_path / "data", labels, by=by, output=tmp_path / "report")
    sizes = [{name: group["images"] for name, group in each["groups"].items()} for each in actual["subgroups"].values()]
    assert sizes == [{"female": 12, "male": 12}, {"under 65": 12, "65 and over": 12}, {"AP": 14, "PA": 10}]
    gap = actual["subgroups"]["sex"]["gaps"]["sensitivity"]
    assert (gap["higher"], gap["value"], gap["significant"]) == ("female", 1, True)
    assert read_json(tmp_path / "report" / "results.json")["subgroups"] == actual["subgroups"]
    header = (tmp_path / "report" / "predictions.csv").read_text().partition("\n")[0]
    assert header == "id,split,source,group,label,status,uncertain,called,p_normal,p_covid"
    with pytest.raises(ValueError, match="PatientID"):
        cxr_hf.evaluate(BRIGHTNESS_MODEL, tmp_path / "data", labels, by="PatientID")


def test_stored_subgroups_equal_those_of_evaluating_the_parquet_dataset(tmp_path):
    is_covid, data = np.arange(40) % 2 == 0, tmp_path / "data"
    images = [encode_image(create_image(is_covid[index] ^ (index % 7 == 0))) for index in range(40)]
    columns = {"label": np.where(is_covid, "covid", "normal"), "age": [30.0] * 19 + [70.0] * 19 + [414.0, None]}
    columns["image"] = [{"bytes": image, "path": None} for image in images]
    for split in ("validation", "test"):
        datasets.Dataset.from_dict(columns).to_parquet(data / f"{split}-00000.parquet")
    actual = cxr_hf.evaluate(BRIGHTNESS_MODEL, data, by="age", sensitivity=0.8, output=tmp_path / "report")
    age = actual["subgroups"]["age"]
    assert (list(age["groups"]), age["unknown"]) == (["under 40", "65 and over"], 2)
    assert actual["operating_points"]["by_split"]["test"]["abnormal"]["sensitivity"]["value"] == 17 / 20
    scoring.write_subgroup_results(tmp_path / "report", data)
    assert read_json(tmp_path / "report" / "subgroups.json") == {"all": {"age": age}}
    with pytest.raises(ValueError, match="'sex'"):
        cxr_hf.evaluate(BRIGHTNESS_MODEL, data, by="sex")
    (data / "test-00000.parquet").unlink()  # rows that cannot be joined keep their stored results
    scoring.write_subgroup_results(tmp_path / "report", data)
    assert read_json(tmp_path / "report" / "subgroups.json") == {"all": {"age": age}}


def test_evaluate_takes_a_callable_and_renames_its_findings(data_directory):
    def predict_findings(images):
        return np.tile([0.9, 0.1], (len(images), 1))

    options = {"model_findings": ["Fluid", "Mass"], "rename": {"fluid": "Effusion"}, "split": "test"}
    actual = cxr_hf.evaluate(predict_findings, data_directory, **options)
    assert [actual[f"finding_sensitivity_{name}"]["value"] for name in ("effusion", "mass")] == [1, 0]
    with pytest.raises(ValueError, match="model_labels"):
        cxr_hf.evaluate(predict_findings, data_directory)


def test_command_evaluates_a_third_party_classifier(tmp_path, data_directory, evaluate):
    save_vit(tmp_path / "vit", ["NORMAL", "SARS"], chest_gate=False)
    actual = evaluate("--model", tmp_path / "vit", "--data", data_directory, "--rename", "sars=covid")
    assert (actual["confusion"]["called"], actual["counts"]["answered"]) == (["normal", "covid"], 2)
