import csv
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from bundled import BUNDLED_MODELS
from safetensors.torch import load_file
from synthetic import write_file
from torch import nn

from cxr_hf import load, predict, read_xray
from cxr_hf.data.parquet import load_split
from cxr_hf.inference.backends import load_backend
from cxr_hf.models.image_processing_cxr import to_grayscale
from cxr_hf.models.labels import DecisionRule
from cxr_hf.zoo.registry import ZOO_DIRECTORY, list_bundled_models, read_model_json
from cxr_hf.zoo.weights import load_trained_weights, save_weights


def get_size_in_megabytes(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file()) / 1e6


def test_zoo_is_within_size_budget():
    assert get_size_in_megabytes(ZOO_DIRECTORY / "compact") <= 12
    assert get_size_in_megabytes(ZOO_DIRECTORY) <= 60


def predict_with_torch(name, files):
    model, processor = load(name)
    with torch.no_grad():
        logits = model(**processor([read_xray(file) for file in files], return_tensors="pt")).logits
    return [dict(zip(model.config.labels, row, strict=True)) for row in logits.softmax(1).tolist()]


@pytest.mark.parametrize("name", BUNDLED_MODELS)
@pytest.mark.integration
def test_bundled_onnx_matches_torch(name, synthetic_chest_file):
    (prediction,) = predict(synthetic_chest_file, name)
    assert predict_with_torch(name, [synthetic_chest_file]) == [pytest.approx(prediction["probabilities"], abs=0.01)]


@pytest.mark.parametrize("model", BUNDLED_MODELS)
@pytest.mark.parametrize("name", ["chest_rg1_j2k.dcm", "chest_siim_jpeg8.dcm"])
def test_prediction_matches_full_resolution_decoding(model, name, shared_data):
    file, backend = shared_data / "dicom" / name, load_backend(model)
    whole = np.exp(backend.run(backend.preprocessing(to_grayscale(read_xray(file), backend.preprocessing))[None])[0][0])
    (prediction,) = predict(file, model)
    tolerance = 0.01 if backend.preprocessing.quick_decoding else 1e-4
    assert list(prediction["probabilities"].values()) == pytest.approx(whole, abs=tolerance)


class TwoLayers(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 2), nn.Linear(2, 2))

    def load_pretrained_backbone(self):
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.1)


def test_trained_tensors_round_trip(tmp_path):
    trained, start, loaded = TwoLayers(), TwoLayers(), TwoLayers()
    trained.load_pretrained_backbone()
    start.load_pretrained_backbone()
    nn.init.constant_(trained[1].weight, 0.5)
    save_weights(trained, tmp_path / "trained.safetensors", start)
    assert list(load_file(tmp_path / "trained.safetensors")) == ["1.weight"]
    load_trained_weights(loaded, tmp_path / "trained.safetensors")
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


@pytest.mark.integration
@pytest.mark.slow
def test_offline_download_gives_one_line_error(tmp_path):
    empty = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    script = "import sys; from cxr_hf.cli import main; sys.exit(main(['predict', 'a.png', '--model', 'resnet50']))"
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | empty, capture_output=True, text=True)
    assert result.returncode == 2
    assert "downloads its pretrained backbone" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if "fusion" in name else ()) for name in list_bundled_models()]
)
@pytest.mark.network
def test_stored_predictions_match_bundled_weights(name, shared_data, tmp_path):
    with (ZOO_DIRECTORY / name / "predictions.csv").open() as file:
        saved = {row["id"]: row for row in csv.DictReader(file)}
    test_split = load_split(shared_data / "xrays", "test")
    indices = [index for index, image_id in enumerate(test_split["id"][:]) if saved.get(image_id, {}).get("p_normal")]
    rows = test_split.select(indices[:: len(indices) // 4][:4])
    assert len(rows) == 4
    files = [write_file(tmp_path / f"{number}.jpg", row["image"]["bytes"]) for number, row in enumerate(rows)]
    for row, probabilities in zip(rows, predict_with_torch(name, files), strict=True):
        for label, probability in probabilities.items():
            assert probability == pytest.approx(float(saved[row["id"]][f"p_{label}"]), abs=0.01)


@pytest.mark.parametrize("name", list_bundled_models())
def test_covid_is_always_uncertain_until_its_within_source_auc_is_high(name):
    auc = read_model_json(ZOO_DIRECTORY / name, "results.json")["by_source"]["cohen"]["covid_auc"]["value"]
    rule = DecisionRule.from_config(read_model_json(ZOO_DIRECTORY / name, "config.json"))
    certainties = np.eye(len(rule.labels))[[rule.labels.index("covid"), rule.labels.index("pneumonia")]]
    assert rule.is_uncertain(certainties).tolist() == [auc <= 0.85, False]
