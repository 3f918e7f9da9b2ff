"""What a transformers user does after `from_pretrained`."""

import base64
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from mock_hub import run_mock_hub
from synthetic import encode_image, write_file
from synthetic_runs import create_noisy_phantom
from tiny_models import TINY, create_perturbed_model, create_pixel_values, create_tiny_model
from torch.nn import functional
from transformers import AutoModel, AutoModelForImageClassification, Trainer, TrainingArguments, pipeline

import cxr_hf.auto  # noqa: F401
from cxr_hf import predict
from cxr_hf.hub.export import export_model
from cxr_hf.models.image_processing_cxr import CxrImageProcessor
from cxr_hf.models.registry import create_config
from cxr_hf.utils.storage import read_json

SMALL_ARCHITECTURES = [model_type for model_type in TINY if model_type != "cxr-googlenet"]
CALIBRATED = {"findings": ["mass"], "score_scale": [2, 2, 2, 2], "finding_thresholds": [0.1], "chest_gate": False}


def save_checkpoint(model, directory):
    model.save_pretrained(directory)
    CxrImageProcessor(image_size=model.config.image_size).save_pretrained(directory)
    return directory


@pytest.mark.integration
def test_docs_examples_run_and_the_tuned_model_predicts_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    export_model(save_checkpoint(create_perturbed_model("cxr-timm", **CALIBRATED), tmp_path / "run"), "exported")
    for index, name in enumerate(["chest.png", "xrays/a/0.png", "xrays/a/1.png", "xrays/b/0.png", "xrays/b/1.png"]):
        write_file(tmp_path / name, encode_image(create_noisy_phantom(200 + index, 180)))
    page, values = Path(__file__).parents[2] / "docs" / "transformers.md", {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, values)

    (expected,) = predict("chest.png", "exported")
    assert values["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-3)
    assert values["findings"] == pytest.approx(expected["findings"], abs=1e-3)
    torch.testing.assert_close(values["pipeline_embedding"], values["embedding"], atol=1e-3, rtol=1e-3)
    assert values["grad_cam"].shape == (2, 2)
    content = base64.b64encode(Path("chest.png").read_bytes()).decode()
    assert values["classify"]([content, f"data:image/png;base64,{content}"]) == [values["prediction"]] * 2

    (tuned,) = predict("chest.png", export_model("tuned", "tuned-export"))
    scores = {entry["label"]: entry["score"] for entry in pipeline("image-classification", model="tuned")("chest.png")}
    assert tuned["probabilities"] == pytest.approx(scores, abs=1e-3)
    assert list(tuned["probabilities"]) == ["a", "b"]


@pytest.mark.integration
def test_trainer_loss_is_independent_of_gradient_accumulation_and_calibration_is_dropped(tmp_path):
    losses = []
    for accumulation_steps in (1, 4):
        model = create_tiny_model("cxr-timm", **CALIBRATED)
        rows = [{"pixel_values": create_pixel_values(model)[0], "labels": 1}] * 8  # so that BatchNorm sees one image
        options = {
            "per_device_train_batch_size": 8 // accumulation_steps,
            "gradient_accumulation_steps": accumulation_steps,
        }
        arguments = TrainingArguments(
            tmp_path, max_steps=1, use_cpu=True, report_to="none", save_strategy="no", **options
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        losses.append(trainer.train().training_loss)
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    output = trainer.predict(rows)
    assert output.predictions.shape == (8, 3) and "test_loss" in output.metrics
    trainer.save_model(tmp_path)
    config = read_json(tmp_path / "config.json")
    assert (config["score_scale"], config["finding_thresholds"]) == (None, None)


def test_stored_config_may_have_unknown_keys():
    config = create_config("cxr-timm")
    assert type(config).from_dict(config.to_dict() | {"from_a_later_release": 1}).to_dict() == config.to_dict()


@pytest.mark.integration
@pytest.mark.parametrize("model_type", SMALL_ARCHITECTURES)
def test_auto_model_gives_the_classifiers_features(model_type, tmp_path):
    model = create_perturbed_model(model_type)
    encoder, loading_info = AutoModel.from_pretrained(save_checkpoint(model, tmp_path), output_loading_info=True)
    assert not loading_info["missing_keys"] and not loading_info["unexpected_keys"]
    pixel_values = create_pixel_values(model)
    features, pooled, hidden_states = encoder(pixel_values, output_hidden_states=True, return_dict=False)
    torch.testing.assert_close(features, model.forward_features(pixel_values))
    torch.testing.assert_close((pooled, hidden_states[-1]), (features.mean((2, 3)), features))
    assert encoder.num_parameters() <= model.num_parameters()
    assert read_json(tmp_path / "config.json")["auto_map"]["AutoModel"].endswith(type(encoder).__name__)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [*((name, {}) for name in SMALL_ARCHITECTURES), ("cxr-timm", {"backbone": "mobilenetv4_conv_small"})],
)
def test_gradient_checkpointing_keeps_the_gradients_and_stores_fewer_tensors(model_type, settings):
    gradients, saved_counts = [], []
    for is_enabled in (False, True):
        model, saved = create_tiny_model(model_type, **settings), []
        if is_enabled:
            model.activation_checkpointing_enable()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(1) or tensor, lambda x: x
        ):
            loss = model(create_pixel_values(model, 4), torch.tensor([0, 1, 2, 0])).loss
        loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
        saved_counts.append(len(saved))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert saved_counts[1] < saved_counts[0]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("problem_type", "label_count", "compute_loss"),
    [
        ("multi_label_classification", 3, functional.binary_cross_entropy_with_logits),
        ("regression", 1, functional.mse_loss),
    ],
)
def test_other_problem_types_use_raw_scores(problem_type, label_count, compute_loss, tmp_path):
    directory = save_checkpoint(create_tiny_model("cxr-timm", two_questions=True, score_scale=[2, 2]), tmp_path / "a")
    options = {"problem_type": problem_type, "num_labels": label_count, "ignore_mismatched_sizes": True}
    model = AutoModelForImageClassification.from_pretrained(directory, **options)
    pixel_values, targets = create_pixel_values(model), torch.ones(2, label_count)
    output, scores = model(pixel_values, targets), model.forward_head(model.forward_features(pixel_values))
    torch.testing.assert_close((output.logits, output.loss), (scores, compute_loss(scores, targets)))


@pytest.mark.integration
def test_push_to_hub_uploads_the_code_that_the_configs_name(tmp_path, monkeypatch):
    with run_mock_hub(tmp_path) as hub:
        hub.patch_client(monkeypatch)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # a cached client keeps its first endpoint
        create_tiny_model("cxr-timm").push_to_hub("org/tuned")
        CxrImageProcessor().save_pretrained(tmp_path / "tuned", push_to_hub=True, repo_id="org/tuned")
    assert {"modeling_timm.py", "pipeline_cxr.py", "image_processing_cxr.py"} <= set(hub.models["org/tuned"].files)


def test_subclass_is_saved_without_its_source(tmp_path):
    model = create_tiny_model("cxr-timm")
    type("Mine", (type(model),), {"__module__": __name__})(model.config).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.py"))


def test_processor_takes_every_layout():
    processor = CxrImageProcessor(image_size=16)
    images = np.random.default_rng(0).integers(0, 256, (5, 20, 24), np.uint8)
    expected = processor(list(images)).pixel_values
    colors = np.repeat(images[..., None], 3, 3)
    channels_first = torch.tensor(colors).permute(0, 3, 1, 2)
    for batch in (images, images[:, None], colors, channels_first, list(channels_first), torch.tensor(images) / 255):
        np.testing.assert_allclose(processor(batch).pixel_values, expected, atol=1e-4)
    np.testing.assert_allclose(processor(channels_first[0]).pixel_values, expected[:1], atol=1e-4)
    with pytest.raises(ValueError, match="list of images"):
        processor(images[:4])


def test_processor_honors_or_rejects_each_argument():
    processor, image = CxrImageProcessor(image_size=16), np.random.default_rng(0).random((20, 24))
    assert processor.size == {"height": 16, "width": 16}
    assert CxrImageProcessor(size=32).preprocessing.image_size == 32
    assert processor(image, size={"height": 8, "width": 8}, do_resize=True).pixel_values.shape == (1, 1, 8, 8)
    assert not np.allclose(processor(image, crop_margin=0.2).pixel_values, processor(image).pixel_values)
    for arguments in ({"do_normalize": False}, {"image_mean": [0.5]}, {"size": {"height": 8, "width": 9}}, {"typo": 1}):
        with pytest.raises(ValueError, match=next(iter(arguments))):
            processor(image, **arguments)
