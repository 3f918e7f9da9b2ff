import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from synthetic import PATIENT_ID, create_phantom, encode_dicom, encode_image, encode_zip, write_file

from cxr_hf import load, predict, read_xray
from cxr_hf.benchmark.audits.perturbations import BORDER_PERTURBATIONS
from cxr_hf.inference.backends import load_backend
from cxr_hf.inference.input_filter import ORIENTATIONS, RejectionCode, apply_orientation
from cxr_hf.inference.prediction import predict_source
from cxr_hf.models.image_processing_cxr import CxrImageProcessor
from cxr_hf.models.labels import DecisionRule
from cxr_hf.models.preprocessing import to_uint8
from cxr_hf.models.registry import create_model
from cxr_hf.reading.errors import ErrorCode
from cxr_hf.reading.source import create_file_source, create_memory_source
from cxr_hf.zoo.registry import ZOO_DIRECTORY, ModelError, read_model_json


def predict_bytes(content, model="compact"):
    return predict_source(create_memory_source("image", content), load_backend(model)).prediction


def compute_max_difference(first, second):
    return max(abs(first["probabilities"][label] - value) for label, value in second["probabilities"].items())


def encode_with_exif_rotation(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(image), "JPEG", quality=95, exif=exif)


ENCODERS = {
    "12-bit": lambda image: encode_image(image.astype(np.uint16) * 16),
    "16-bit": lambda image: encode_image(image.astype(np.uint16) * 257, "TIFF"),
    "RGBA": lambda image: encode_image(Image.fromarray(image).convert("RGBA")),
    "palette": lambda image: encode_image(Image.fromarray(image).convert("P")),
    "EXIF": encode_with_exif_rotation,
    "DICOM": lambda image: encode_dicom(
        4095 - image.astype(np.uint16) * 16, BitsStored=12, PhotometricInterpretation="MONOCHROME1"
    ),
    "3,000 pixels": lambda image: encode_image(cv2.resize(image, (3000, 3000), interpolation=cv2.INTER_CUBIC), "BMP"),
}


@pytest.fixture(scope="module")
def reference_prediction(chest):
    return predict_bytes(encode_image(chest))


@pytest.fixture
def constant_model(tmp_path):
    """A model without the input filter, whose four labels are almost equally probable for every image."""
    labels = dict(enumerate(["left", "right", "=both", "none"]))
    model = create_model("cxr-timm", backbone="test_resnet", image_size=32, id2label=labels, chest_gate=False)
    torch.nn.init.zeros_(model.classifier.weight)
    model.classifier.bias.data = torch.tensor([0, 0.1, 0, 0])
    model.save_pretrained(tmp_path / "model")
    CxrImageProcessor(image_size=32).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_prediction_has_documented_fields(synthetic_chest_file):
    (prediction,) = predict(synthetic_chest_file)
    probabilities = prediction["probabilities"]
    assert (prediction["status"], prediction["reason"], prediction["corrections"]) == ("ok", None, [])
    rule = DecisionRule.from_config(read_model_json(ZOO_DIRECTORY / "compact", "config.json"))
    assert list(probabilities) == rule.labels
    assert list(prediction["findings"] or ()) == list(rule.findings)
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-4)
    assert prediction["label"] == rule.labels[rule.predict_indices(np.array(list(probabilities.values())))]
    assert json.loads(json.dumps(prediction)) == prediction


@pytest.mark.integration
def test_onnx_backend_matches_transformers(synthetic_chest_file):
    model, processor = load("compact")
    with torch.no_grad():
        output = model(**processor(read_xray(synthetic_chest_file), return_tensors="pt"))
    (prediction,) = predict(synthetic_chest_file)
    assert list(prediction["probabilities"].values()) == pytest.approx(output.logits.softmax(1)[0].tolist(), abs=0.01)
    expected_findings = output.finding_logits.sigmoid()[0].tolist() if model.config.findings else []
    assert list((prediction["findings"] or {}).values()) == pytest.approx(expected_findings, abs=0.01)


@pytest.mark.parametrize("encoding", ENCODERS)
def test_prediction_is_invariant_to_file_encoding(encoding, chest, reference_prediction):
    prediction = predict_bytes(ENCODERS[encoding](chest))
    assert prediction["corrections"] == []
    assert compute_max_difference(prediction, reference_prediction) <= 0.03
    assert PATIENT_ID not in json.dumps(prediction)


@pytest.mark.parametrize("index", range(1, len(ORIENTATIONS)))
def test_predict_corrects_and_reports_orientation_and_polarity(index, chest, reference_prediction):
    image = (apply_orientation(chest / 255, index) * 255).round().astype(np.uint8)
    prediction = predict_bytes(encode_image(image, "BMP"))
    assert ("inverted" in prediction["corrections"]) == ORIENTATIONS[index][1]
    assert prediction["corrections"]
    assert compute_max_difference(prediction, reference_prediction) <= 0.01


@pytest.mark.parametrize("border", BORDER_PERTURBATIONS)
def test_predict_crops_borders_and_screenshots(border, chest, reference_prediction):
    prediction = predict_bytes(encode_image(BORDER_PERTURBATIONS[border](chest, np.random.default_rng(1)), "JPEG"))
    assert [correction.split()[0] for correction in prediction["corrections"]] == ["cropped"]
    assert compute_max_difference(prediction, reference_prediction) <= 0.1


def test_predict_crops_to_dicom_shutter(chest, reference_prediction):
    frame = np.random.default_rng(0).integers(0, 256, (1424, 1624), np.uint8)
    frame[200:1224, 400:1424] = chest
    shutter = {
        "ShutterShape": "RECTANGULAR",
        "ShutterUpperHorizontalEdge": 201,
        "ShutterLowerHorizontalEdge": 1224,
        "ShutterLeftVerticalEdge": 401,
        "ShutterRightVerticalEdge": 1424,
    }
    prediction = predict_bytes(encode_dicom(frame, **shutter))
    assert prediction["corrections"] == ["cropped to 25-88% of the width and 14-86% of the height"]
    assert compute_max_difference(prediction, reference_prediction) <= 0.05


@pytest.mark.integration
def test_predict_crops_for_chest_checkpoint_without_crop_borders(synthetic_chest, tmp_path):
    shutil.copytree(ZOO_DIRECTORY / "compact", tmp_path / "model", ignore=shutil.ignore_patterns("*.onnx"))
    settings = read_model_json(tmp_path / "model", "preprocessor_config.json")
    del settings["crop_borders"]
    (tmp_path / "model" / "preprocessor_config.json").write_text(json.dumps(settings))
    assert predict_bytes(encode_image(np.pad(synthetic_chest, 300), "BMP"), tmp_path / "model")["corrections"]


@pytest.mark.parametrize(("side", "is_uncertain"), [(159, True), (165, False)])
def test_radiograph_under_160_pixels_is_uncertain(side, is_uncertain, shared_data):
    image = read_xray(shared_data / "dicom" / "chest_rg1_jpegls.dcm")
    image = to_uint8(cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA))
    backend = load_backend("compact")
    confident_rule = replace(backend.decision_rule, confidence_threshold=0, uncertain_labels=())
    for border_width in (0, 100):
        source = create_memory_source("image", encode_image(np.pad(image, border_width, constant_values=255)))
        prediction = predict_source(source, replace(backend, decision_rule=confident_rule)).prediction
        assert (prediction["status"], prediction["uncertain"]) == ("ok", is_uncertain)


def test_prediction_below_confidence_threshold_is_uncertain(constant_model):
    prediction = predict_bytes(encode_image(create_phantom()), constant_model)
    assert (prediction["label"], prediction["uncertain"]) == ("right", True)


def test_findings_are_null_for_model_without_any(constant_model):
    prediction = predict_bytes(encode_image(create_phantom()), constant_model)
    assert (prediction["status"], prediction["findings"]) == ("ok", None)


def test_predict_continues_after_unreadable_file(tmp_path, constant_model):
    content = encode_image(create_phantom())
    write_file(tmp_path / "in" / "a.png", content[:200])
    write_file(tmp_path / "in" / "b.png", b"")
    write_file(tmp_path / "in" / "c.zip", encode_zip({"x/d.png": content}))
    predictions = predict([tmp_path / "in", tmp_path / "absent.png"], constant_model)
    names = [prediction["file"].removeprefix(f"{tmp_path}/") for prediction in predictions]
    assert names == ["in/a.png", "in/b.png", "in/c.zip/x/d.png", "absent.png"]
    assert [prediction["status"] for prediction in predictions] == ["error", "error", "ok", "error"]


def test_result_carries_code_of_read_error(tmp_path):
    result = predict_source(create_file_source(tmp_path / "absent.png"), load_backend("compact"))
    assert (result.prediction["status"], result.code) == ("error", ErrorCode.NOT_FOUND)


def test_non_finite_logits_give_error_status(synthetic_chest_file):
    backend = replace(load_backend("compact"), run=lambda _: [np.full((1, 3), np.nan), np.zeros((1, 7, 7, 3))])
    result = predict_source(create_file_source(synthetic_chest_file), backend)
    assert (result.prediction["status"], result.code) == ("error", RejectionCode.NON_FINITE_LOGITS)


def test_predict_raises_for_truncated_weights(constant_model):
    weights_path = constant_model / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:1000])
    with pytest.raises(ModelError):
        predict("any.png", constant_model)


def test_predict_lists_bundled_models_for_unknown_model(tmp_path):
    with pytest.raises(ModelError, match="compact"):
        predict("any.png", tmp_path / "typo")
