"""A Python callable as a model: batches, output names and occlusion maps."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from synthetic import create_phantom, encode_image, write_file

from cxr_hf import create_backend, load_backend, predict
from cxr_hf.inference.prediction import predict_source, predict_sources
from cxr_hf.reading.inputs import create_source, create_sources
from cxr_hf.zoo.registry import ModelError

IMAGE = create_phantom()


def create_constant_backend(probabilities, labels=(), findings=(), **options):
    def predict_constant(batch):
        return np.tile(probabilities, (len(batch), 1))

    return create_backend(predict_constant, labels, findings, **{"chest_gate": False} | options)


def get_probabilities(backend):
    (prediction,) = predict(IMAGE, backend)
    return prediction["probabilities"], prediction["findings"]


def test_function_gets_real_batches_and_each_result_keeps_its_row():
    shapes = []

    def predict_brightness(batch):
        shapes.append((batch.shape, batch.dtype))
        return batch.mean((1, 2))

    backend = create_backend(predict_brightness, findings=["bright"], image_size=16, batch_size=3, chest_gate=False)
    inputs = [np.full((40, 30), value / 10, np.float32) for value in range(1, 7)]
    inputs.insert(1, b"not an image")
    predictions = predict(inputs, backend)
    assert shapes == [((count, 16, 16), np.float32) for count in (2, 3, 1)]
    assert predictions.pop(1)["status"] == "error"
    assert [row["findings"]["bright"] for row in predictions] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], abs=1e-5)
    assert (backend.name, backend.directory) == ("predict_brightness", None)
    assert load_backend(backend) is backend


def test_batches_are_read_lazily():
    images = iter([IMAGE] * 1000)
    results = predict_sources(create_sources(images), create_constant_backend([0.5], findings=["a"], batch_size=4))
    next(results)
    results.close()
    assert len(list(images)) > 900


def test_preprocess_gets_the_whole_image_at_full_resolution():
    image = np.pad(create_phantom(900, 1100), 200)
    backend = create_backend(
        lambda batch: batch / 10_000, findings=["height", "width"], preprocess=np.shape, chest_gate=False
    )
    assert predict(image, backend)[0]["findings"] == {"height": 0.13, "width": 0.15}


def test_input_filter_rejects_but_does_not_correct(synthetic_chest):
    backend = create_backend(lambda batch: batch.mean((1, 2)), findings=["bright"])
    images = [synthetic_chest, 255 - synthetic_chest, np.pad(synthetic_chest, 512)]
    upright, inverted, padded, blank = predict([*images, np.zeros((300, 300), np.uint8)], backend)
    for prediction, image in zip([upright, inverted, padded], images, strict=True):
        assert prediction["findings"]["bright"] == pytest.approx(image.mean() / 255, abs=2e-3)
        assert prediction["corrections"] == []
    assert (upright["uncertain"], inverted["uncertain"], blank["status"]) == (False, True, "refused")


@pytest.mark.parametrize(
    ("labels", "findings", "values", "expected"),
    [
        (["NORMAL", "COVID-19", "TB"], [], [0, 1, 0], ({"normal": 0, "covid": 1, "TB": 0}, None)),
        (["a", "b"], ["Lung Opacity"], [0.3, 0.7, 0.9], ({"a": 0.3, "b": 0.7}, {"lung_opacity": 0.9})),
        ([], ["Mass", "", "Edema"], [0.2, 0.9, 0.6], ({"normal": 0.4, "abnormal": 0.6}, {"mass": 0.2, "edema": 0.6})),
        ([], ["Mass", "No Finding"], [0.2, 0.3], ({"normal": 0.3, "abnormal": 0.7}, {"mass": 0.2})),
    ],
)
def test_output_names_are_canonical(labels, findings, values, expected):
    assert get_probabilities(create_constant_backend(values, labels, findings)) == expected


def test_rename_ignores_case_swaps_and_merges():
    backend = create_constant_backend([0.4, 0.3, 0.2, 0.1], ["LABEL_0", "Viral", "Bacterial", "TB"])
    renamed = backend.rename({"label_0": "Normal", "VIRAL": "pneumonia", "bacterial": "Pneumonia", "absent": "x"})
    (prediction,) = predict(IMAGE, renamed)
    assert prediction["probabilities"] == {"normal": 0.4, "pneumonia": 0.5, "TB": 0.1}
    assert (prediction["label"], renamed.decision_rule.negative_label) == ("pneumonia", "normal")
    assert get_probabilities(backend.rename({"TB": "Viral", "Viral": "TB"}))[0]["TB"] == 0.3
    with pytest.raises(ModelError):
        backend.rename(dict.fromkeys(backend.labels, "same"))


def test_renamed_negative_label_keeps_its_threshold():
    backend = create_constant_backend([0.7, 0.3], ["normal", "pneumonia"])
    backend = replace(backend, decision_rule=replace(backend.decision_rule, abnormal_threshold=0.2))
    assert predict(IMAGE, backend.rename({"normal": "negative"}))[0]["label"] == "pneumonia"


def test_finding_renamed_to_normal_becomes_the_label():
    backend = create_constant_backend([0.9, 0.3], findings=["LABEL_0", "LABEL_1"], finding_thresholds=[0.5, 0.2])
    renamed = backend.rename({"LABEL_0": "No Finding", "LABEL_1": "Effusion"})
    assert get_probabilities(renamed) == ({"normal": 0.9, "abnormal": 0.1}, {"effusion": 0.3})
    assert renamed.decision_rule.finding_thresholds == (0.2,)
    with pytest.raises(ModelError):
        backend.rename({"label_0": "label_1"})


def test_merged_labels_of_a_bundled_model_keep_their_heat_map(synthetic_chest):
    backend = load_backend("compact")
    renamed = backend.rename(dict.fromkeys(backend.labels[1:], "abnormal"))
    original, merged = (predict_source(create_source(synthetic_chest), model) for model in (backend, renamed))
    normal = original.prediction["probabilities"]["normal"]
    assert merged.prediction["probabilities"] == pytest.approx({"normal": normal, "abnormal": 1 - normal}, abs=1e-5)
    np.testing.assert_allclose(merged.compute_cam(), original.compute_cam(), atol=1e-4)


@pytest.mark.parametrize("values", [[0.5, 0.3, 0.2], [-1.0, 2.0], [0.9, 0.8]], ids=["shape", "logits", "sum"])
def test_invalid_result_is_an_error(values):
    with pytest.raises(ModelError):
        predict(IMAGE, create_constant_backend(values, ["a", "b"]))


@pytest.mark.parametrize("names", [{"labels": ["a", "b"]}, {"findings": ["a", "b"]}])
def test_nan_is_the_error_of_its_image(names):
    assert predict(IMAGE, create_constant_backend([np.nan, 0.5], **names))[0]["status"] == "error"


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"labels": "ab"},
        {"labels": ["a"]},
        {"findings": [""]},
        {"findings": ["a", "A"]},
        {"findings": ["a"], "finding_thresholds": [0.1, 0.2]},
        {"findings": ["a"], "batch_size": 0},
    ],
)
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(ValueError):
        create_backend(np.mean, **arguments)


def test_callable_without_names_is_rejected():
    with pytest.raises(TypeError, match="create_backend"):
        predict(IMAGE, np.mean)


def test_occlusion_runs_once_on_request_and_finds_each_region():
    image_counts = []

    def predict_corners(batch):
        image_counts.append(len(batch))
        log_odds = np.stack([batch[:, :8, -8:].mean((1, 2)), batch[:, -8:, :8].mean((1, 2)) / 2], 1)
        return 1 / (1 + np.exp(-log_odds))

    image = np.zeros((64, 64), np.float32)
    image[:8, -8:] = image[-8:, :8] = 1
    backend = create_backend(predict_corners, findings=["right", "left"], image_size=64, chest_gate=False)
    result = predict_source(create_source(image), backend)
    assert image_counts == [1]
    # Only the corner patch covers the top right cell. It lowers the log-odds from 1 to the image's mean, 1 / 32.
    expected = np.zeros((8, 8))
    expected[:2, -2:] = np.array([[1 / 2, 1], [1 / 4, 1 / 2]]) * 16 * (1 - 1 / 32)
    np.testing.assert_allclose(result.compute_cam("right"), expected, atol=1e-4)
    np.testing.assert_allclose(result.compute_cam("left"), expected.T / 2, atol=1e-4)
    assert np.unravel_index(result.compute_cam().argmax(), (8, 8)) == (0, 7)
    assert image_counts == [1, 32, 18]


@pytest.mark.integration
def test_documented_torchxrayvision_example_equals_its_own_loader(synthetic_chest, tmp_path, monkeypatch):
    import torch
    import torchxrayvision as xrv

    torch.manual_seed(0)
    densenet = xrv.models.DenseNet(growth_rate=4, block_config=(1, 1), num_init_features=8, apply_sigmoid=True).eval()
    densenet.classifier.weight.data /= 100  # unnormalized features would saturate the sigmoid
    densenet.pathologies = xrv.models.model_urls["densenet121-res224-all"]["labels"]
    monkeypatch.setattr(xrv.models, "DenseNet", lambda weights: densenet)
    monkeypatch.chdir(tmp_path)
    images = {"normal": synthetic_chest[:, 40:-40], "effusion": synthetic_chest // 2}
    paths = [write_file(tmp_path / "xrays" / name / "0.png", encode_image(image)) for name, image in images.items()]
    Path("labels.csv").write_text("file,Finding Labels\nnormal/0.png,No Finding\neffusion/0.png,Effusion\n")
    page, values = Path(__file__).parents[2] / "docs" / "third-party-models.md", {}
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(snippet, values)

    batch = np.stack([values["resize"](values["crop"](xrv.utils.load_image(str(path)))) for path in sorted(paths)])
    expected = values["predict_batch"](batch).numpy()
    assert np.ptp(expected, 0).max() > 1e-2
    np.testing.assert_allclose([list(row["findings"].values()) for row in values["predictions"]], expected, atol=1e-5)
    assert (values["results"]["counts"]["answered"], values["report"]["model"]) == (2, "densenet121")
