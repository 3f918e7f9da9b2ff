"""Any transformers image classifier as a model, against its own pipeline."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import transformers
from mock_hub import Repository, run_mock_hub
from PIL import Image
from safetensors.torch import load_file
from synthetic import create_phantom, write_dicom
from third_party_models import save_vit

from cxr_hf import load_backend, predict
from cxr_hf.cli import main
from cxr_hf.zoo.registry import ModelError, RemoteCodeError

REMOTE_CODE = """
from pathlib import Path
from transformers import ViTConfig, ViTForImageClassification

Path({marker!r}).touch()

class CustomConfig(ViTConfig):
    model_type = "custom"

class CustomModel(ViTForImageClassification):
    config_class = CustomConfig
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Files that this package's reader would crop, reduce, convert to gray or composite."""
    directory, gray = tmp_path_factory.mktemp("files"), create_phantom(120, 90)
    color = np.dstack([gray, gray // 2, 255 - gray])
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.pad(create_phantom(1000, 900), 150)).save(directory / "bordered.jpg")
    Image.fromarray(gray).save(directory / "gray.png")
    Image.fromarray(color).save(directory / "color.jpg", exif=exif)
    Image.fromarray(np.dstack([color, gray])).save(directory / "alpha.png")
    Image.fromarray(color).quantize(16).save(directory / "palette.png")
    return sorted(map(str, directory.iterdir()))


@pytest.fixture
def vit(tmp_path):
    return save_vit(tmp_path / "vit", chest_gate=False)


def save_convnext(directory):
    """Its processor crops the center."""
    config = transformers.ConvNextConfig(
        num_stages=1, hidden_sizes=[8], depths=[1], num_labels=3, initializer_range=0.3, chest_gate=False
    )
    transformers.ConvNextForImageClassification(config).save_pretrained(directory)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8).save_pretrained(directory)


def save_unresized_convnext(directory):
    save_convnext(directory)
    transformers.ViTImageProcessor(size={"shortest_edge": 32}).save_pretrained(directory)


def save_timm_model(directory):
    """A config without a `model_type`, and no `preprocessor_config.json`."""
    config = {"label_names": ["a", "b"], "chest_gate": False}
    model = timm.create_model("test_vit", num_classes=2)
    torch.nn.init.normal_(model.head.weight, std=0.2)
    timm.models._hub.save_for_hf(model, directory, config, safe_serialization=True)


def update_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def run_pipeline(directory, files):
    classify = transformers.pipeline("image-classification", str(directory), trust_remote_code=False)
    return [{entry["label"].lower(): entry["score"] for entry in entries} for entries in classify(files)]


@pytest.mark.parametrize(
    "save", [lambda path: save_vit(path, chest_gate=False), save_convnext, save_unresized_convnext, save_timm_model]
)
def test_probabilities_equal_the_pipelines(save, files, tmp_path):
    torch.manual_seed(0)
    save(tmp_path)
    expected_rows = run_pipeline(tmp_path, files)
    assert np.ptp([max(row.values()) for row in expected_rows]) > 1e-2
    for prediction, expected in zip(predict(files, tmp_path), expected_rows, strict=True):
        actual = {label.lower(): value for label, value in prediction["probabilities"].items()}
        assert actual == pytest.approx(expected, abs=1e-5)
        assert prediction["findings"] is None


@pytest.mark.parametrize(
    ("labels", "problem_type"), [(["Effusion", "Mass"], "multi_label_classification"), (["Pneumonia"], None)]
)
def test_sigmoid_outputs_are_findings(labels, problem_type, files, tmp_path):
    save_vit(tmp_path, labels, problem_type=problem_type, chest_gate=False)
    for prediction, expected in zip(predict(files, tmp_path), run_pipeline(tmp_path, files), strict=True):
        assert prediction["findings"] == pytest.approx(expected, abs=1e-5)
        assert prediction["probabilities"]["abnormal"] == pytest.approx(max(expected.values()), abs=1e-5)


def test_dicom_16_bit_and_in_memory_images_equal_their_8_bit_png(vit, tmp_path):
    image = create_phantom()
    image[0, :2] = 0, 255
    Image.fromarray(image).save(tmp_path / "8.png")
    Image.fromarray(image.astype(np.uint16) * 16).save(tmp_path / "16.png")
    inputs = [tmp_path / "16.png", write_dicom(tmp_path / "a.dcm", image), image, Image.fromarray(image).convert("RGB")]
    (expected,) = run_pipeline(vit, [str(tmp_path / "8.png")])
    assert [row["probabilities"] for row in predict(inputs, vit)] == [pytest.approx(expected, abs=1e-5)] * 4


def test_images_reach_the_model_in_batches(vit, monkeypatch):
    backend, batch_sizes = load_backend(vit), []
    forward = transformers.ViTForImageClassification.forward

    def record_batch(self, pixel_values):
        batch_sizes.append(len(pixel_values))
        return forward(self, pixel_values)

    monkeypatch.setattr(transformers.ViTForImageClassification, "forward", record_batch)
    predict([create_phantom()] * (backend.batch_size + 2), backend)
    assert batch_sizes == [backend.batch_size, 2] and backend.batch_size > 1


def test_input_filter_applies_by_default(tmp_path, synthetic_chest):
    predictions = predict([synthetic_chest, np.zeros((99, 99), np.uint8), np.eye(4, 400)], save_vit(tmp_path))
    assert [prediction["status"] for prediction in predictions] == ["ok", "refused", "error"]


def test_single_channel_model_gets_a_grayscale_image(tmp_path):
    save_vit(tmp_path, num_channels=1, chest_gate=False)
    transformers.ViTImageProcessor(size=32, image_mean=[0.5], image_std=[0.5]).save_pretrained(tmp_path)
    assert predict(create_phantom(), tmp_path)[0]["status"] == "ok"


def test_predict_command_renames_and_writes_heat_maps(vit, files, tmp_path, capsys):
    command = ["predict", files[0], "--model", str(vit), "--format", "jsonl"]
    assert main([*command, "--rename", "Pneumonia=opacity", "--heatmaps", str(tmp_path / "maps")]) == 0
    prediction = json.loads(capsys.readouterr().out)
    assert list(prediction["probabilities"]) == ["normal", "opacity"]
    assert Image.open(prediction["heatmap"]).mode == "RGB"
    assert main([*command, "--rename", "typo=opacity"]) == 2


def test_demo_command_serves_the_renamed_model(vit, monkeypatch):
    served = []
    server = SimpleNamespace(serve_app=lambda models, *_: served.extend(models))  # spares the import of Gradio
    monkeypatch.setitem(sys.modules, "cxr_hf.ui.server", server)
    assert main(["demo", "--model", str(vit), "--rename", "PNEUMONIA=opacity"]) == 0
    assert [(backend.name, backend.labels) for backend in served] == [("vit", ["normal", "opacity"])]


def test_remote_code_on_the_hub_runs_only_if_trusted(vit, files, tmp_path, monkeypatch):
    expected, marker = predict(files[0], vit), tmp_path / "imported"
    (vit / "custom.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForImageClassification": "custom.CustomModel"}
    update_config(vit, model_type="custom", auto_map=auto_map)
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (tmp_path / "modules").mkdir()
    with run_mock_hub(tmp_path) as hub:
        hub.patch_client(monkeypatch)
        hub.models["someone/vit"] = Repository(False, {path.name: path.read_bytes() for path in vit.iterdir()})
        for model in ("someone/vit", vit):
            with pytest.raises(RemoteCodeError):
                load_backend(model)
        assert not marker.exists()
        backend = load_backend("someone/vit", trust_remote_code=True)
        assert marker.exists() and backend.name == "someone/vit"
        assert predict(files[0], backend) == expected
        with pytest.raises(RemoteCodeError):
            load_backend("someone/vit")


def test_attention_kernel_in_the_config_is_not_loaded(vit, files):
    expected = predict(files[0], vit)
    update_config(vit, attn_implementation="flash_attention_2")
    assert predict(files[0], vit) == expected


@pytest.mark.parametrize("reference", ["default", "config", "index"])
def test_pickled_weights_are_never_loaded(vit, reference, monkeypatch):
    weights = load_file(vit / "model.safetensors")
    torch.save(weights, vit / ("pytorch_model.bin" if reference == "default" else "adapter_model.bin"))
    (vit / "model.safetensors").rename(vit / ("unused" if reference == "default" else "unused.safetensors"))
    if reference == "config":
        update_config(vit, transformers_weights="adapter_model.bin")
    elif reference == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "adapter_model.bin")}
        (vit / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("unpickled a file"))
    with pytest.raises(ModelError, match="safetensors"):
        load_backend(vit)


def test_sharded_half_precision_weights_load(vit, files, tmp_path):
    model = transformers.ViTForImageClassification.from_pretrained(vit, dtype=torch.float16)
    model.save_pretrained(tmp_path / "sharded", max_shard_size=5000)
    (tmp_path / "sharded" / "preprocessor_config.json").write_bytes((vit / "preprocessor_config.json").read_bytes())
    expected = predict(files[0], vit)[0]["probabilities"]
    assert predict(files[0], tmp_path / "sharded")[0]["probabilities"] == pytest.approx(expected, abs=1e-2)
    assert load_backend(tmp_path / "sharded").parameter_count == model.num_parameters()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: (path / "preprocessor_config.json").unlink(),
        lambda path: (path / "model.safetensors").write_bytes(b"truncated"),
        lambda path: update_config(path, problem_type="regression"),
        lambda path: update_config(path, model_type="unknown"),
        lambda path: transformers.ViTModel.from_pretrained(path).save_pretrained(path),
        lambda path: transformers.ViTImageProcessor(size=64).save_pretrained(path),
    ],
    ids=["no processor", "corrupt weights", "regression", "unknown type", "no classifier", "other input size"],
)
def test_unusable_model_fails_when_it_is_loaded(vit, damage):
    damage(vit)
    with pytest.raises(ModelError):
        load_backend(vit)
