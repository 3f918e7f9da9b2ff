"""A user's model in ONNX Runtime, and the cache of exports."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from constant_models import LABEL_PROBABILITIES, write_findings_model
from safetensors.torch import load_file, save_file
from synthetic import create_phantom
from tiny_models import TINY, create_perturbed_model, create_pixel_values

from cxr_hf import predict
from cxr_hf.inference import backends, onnx_cache, runtime, tracing
from cxr_hf.inference.onnx_cache import CacheEntry
from cxr_hf.models.image_processing_cxr import CxrImageProcessor
from cxr_hf.models.registry import create_model
from cxr_hf.zoo.registry import INPUT_FILTER_DIRECTORY, ModelError

EXPECTED_PROBABILITIES = pytest.approx(LABEL_PROBABILITIES, abs=1e-5)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return onnx_cache.get_cache_directory()


@pytest.fixture
def model(tmp_path):
    return write_findings_model(tmp_path / "run [1]", chest_gate=False)


def predict_probabilities(model):
    """Bypasses the backend that this process has loaded."""
    backends._backends.pop(model, None)
    return predict(create_phantom(), model)[0]["probabilities"]


def update_config(model, **settings):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def write_entry(model_directory, unused_seconds=0):
    path = CacheEntry(model_directory).write_file(lambda path: path.write_bytes(bytes(100)))
    os.utime(path, (time.time() - unused_seconds,) * 2)
    return path


def test_model_is_converted_once_and_its_own_onnx_file_is_ignored(model, cache_directory, monkeypatch, capsys):
    shutil.copy(INPUT_FILTER_DIRECTORY / "model.onnx", model)
    capsys.readouterr()
    assert predict_probabilities(model) == EXPECTED_PROBABILITIES
    assert capsys.readouterr() == ("", "")
    (path,) = cache_directory.iterdir()
    assert path.stat().st_mode & 0o077 == 0
    monkeypatch.delattr("cxr_hf.zoo.weights.load")
    assert predict_probabilities(model) == EXPECTED_PROBABILITIES


@pytest.mark.integration
def test_changed_weights_calibration_and_problem_type_invalidate_the_export(model, cache_directory):
    predict_probabilities(model)
    path = model / "model.safetensors"
    status, weights = path.stat(), load_file(path)
    save_file(weights | {"classifier.bias": torch.zeros(8)}, path, {"format": "pt"})
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    assert predict_probabilities(model)["normal"] == pytest.approx(1 / 4)
    update_config(model, score_shift=[np.log(3), *[0] * 7])
    assert predict_probabilities(model)["normal"] == pytest.approx(1 / 2)
    assert len(list(cache_directory.iterdir())) == 1
    update_config(model, problem_type="regression")
    with pytest.raises(ModelError, match="problem_type"):
        predict_probabilities(model)


def test_incorrect_conversion_falls_back_to_torch(model, cache_directory, monkeypatch, caplog):
    trace_model = tracing.trace_model

    def trace_with_other_calibration(classifier, has_batch_axis):
        with monkeypatch.context() as patch:
            patch.setattr(classifier.config, "score_scale", [2] * 8)
            return trace_model(classifier, has_batch_axis)

    monkeypatch.setattr(tracing, "trace_model", trace_with_other_calibration)
    assert predict_probabilities(model) == EXPECTED_PROBABILITIES
    assert "differ" in caplog.text and not cache_directory.exists()


def test_unsupported_operator_falls_back_to_torch_with_empty_stdout(model, monkeypatch, caplog, capfd):
    monkeypatch.setattr(tracing.Explainer, "forward", lambda self, pixel_values: pixel_values.lgamma())
    assert predict_probabilities(model) == EXPECTED_PROBABILITIES
    assert "lgamma" in caplog.text and capfd.readouterr().out == ""


def test_unwritable_cache_gives_a_warning_and_a_prediction(model, cache_directory, caplog):
    cache_directory.parent.touch()
    assert predict_probabilities(model) == EXPECTED_PROBABILITIES
    assert str(cache_directory) in caplog.text


def predict_in_batches(model):
    """Returns the size of each batch that 33 images make."""
    backend, batch_sizes = backends.load_backend(model), []

    def record_batch(pixel_values):
        batch_sizes.append(len(pixel_values))
        return backend.run(pixel_values)

    predictions = predict([create_phantom()] * 33, replace(backend, run=record_batch))
    assert [prediction["probabilities"] for prediction in predictions] == [EXPECTED_PROBABILITIES] * 33
    return batch_sizes


@pytest.mark.parametrize(
    ("provider", "expected"), [("CUDAExecutionProvider", [32, 1]), ("CPUExecutionProvider", [1] * 33)]
)
def test_onnx_runs_batches_only_on_cuda(model, cache_directory, monkeypatch, provider, expected):
    class CpuSession(onnxruntime.InferenceSession):
        def __init__(self, onnx_model, options, providers):
            super().__init__(onnx_model, options, ["CPUExecutionProvider"])

        def get_providers(self):
            return [provider]

    monkeypatch.setattr(runtime, "_load_providers", lambda: [provider])
    monkeypatch.setattr(onnxruntime, "InferenceSession", CpuSession)
    assert predict_in_batches(model) == expected
    assert len(list(cache_directory.iterdir())) == 1


def test_multi_label_model_of_this_package_has_only_findings(tmp_path):
    settings = {"findings": [], "finding_thresholds": None, "problem_type": "multi_label_classification"}
    classifier = create_model(
        "cxr-timm", backbone="test_resnet", id2label={0: "mass", 1: "edema"}, chest_gate=False, **settings
    )
    torch.nn.init.zeros_(classifier.classifier.weight)
    classifier.classifier.bias.data = torch.tensor([0.9, 0.8]).logit()
    classifier.save_pretrained(tmp_path)
    CxrImageProcessor().save_pretrained(tmp_path)
    assert predict(create_phantom(), tmp_path)[0]["findings"] == pytest.approx({"mass": 0.9, "edema": 0.8}, abs=1e-5)


def test_large_model_runs_in_batches_on_a_gpu_that_only_torch_can_use(model, cache_directory, monkeypatch):
    devices = []
    monkeypatch.setattr(runtime, "MAX_CPU_PARAMETER_COUNT", 0)
    monkeypatch.setattr(runtime, "_load_providers", lambda: ["CPUExecutionProvider"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("transformers.PreTrainedModel.to", lambda self, device: devices.append(device))
    assert predict_in_batches(model) == [32, 1]
    assert devices == ["cuda"] and not cache_directory.exists()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TINY)
def test_traced_architecture_matches_torch(model_type):
    classifier = create_perturbed_model(model_type)
    pixel_values = create_pixel_values(classifier, 1).numpy()
    expected_outputs = tracing.run_torch_model(classifier, pixel_values)
    outputs = runtime.open_session(tracing.trace_model(classifier)).run(None, {"pixel_values": pixel_values})
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("content", [b"", bytes(50), bytes(99) + b"1"], ids=len)
def test_corrupt_cached_file_is_deleted(tmp_path, cache_directory, content):
    write_entry(tmp_path / "model").write_bytes(content)
    assert CacheEntry(tmp_path / "model").find_file() is None
    assert list(cache_directory.iterdir()) == []


def test_failed_write_caches_no_file(tmp_path, cache_directory):
    def write_part(path):
        path.write_bytes(bytes(50))
        raise OSError

    with pytest.raises(OSError):
        CacheEntry(tmp_path / "model").write_file(write_part)
    assert list(cache_directory.iterdir()) == []


def test_concurrent_loads_trace_each_model_once_and_one_at_a_time(model, tmp_path, monkeypatch):
    events, trace_model = [], tracing.trace_model

    def record_trace(*arguments, **options):
        events.append("start")
        time.sleep(0.05)
        content = trace_model(*arguments, **options)
        events.append("end")
        return content

    monkeypatch.setattr(tracing, "trace_model", record_trace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(backends.load_backend, [model, shutil.copytree(model, tmp_path / "copy")] * 2))
    assert events == ["start", "end"] * 2


def test_cache_evicts_least_recently_used_file_over_the_size_limit(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(onnx_cache, "MAX_CACHE_BYTES", 250)
    first_path, _ = write_entry(tmp_path / "a" / "model", 200), write_entry(tmp_path / "b" / "model", 100)
    assert CacheEntry(tmp_path / "a" / "model").find_file() == first_path
    third_path = write_entry(tmp_path / "c" / "model")
    assert set(cache_directory.iterdir()) == {first_path, third_path}


def test_cache_evicts_expired_file(tmp_path, cache_directory):
    recent_path = write_entry(tmp_path / "a", onnx_cache.MAX_UNUSED_SECONDS - 3600)
    write_entry(tmp_path / "b", onnx_cache.MAX_UNUSED_SECONDS + 3600)
    new_path = write_entry(tmp_path / "c")
    assert set(cache_directory.iterdir()) == {recent_path, new_path}


@pytest.mark.parametrize("providers", [["CPUExecutionProvider"], ["CUDAExecutionProvider", "CPUExecutionProvider"]])
def test_cuda_libraries_are_preloaded_only_for_the_cuda_provider(providers, monkeypatch, capsys):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["AzureExecutionProvider", *providers])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load"))
    assert runtime._load_providers.__wrapped__() == providers
    assert capsys.readouterr() == ("", "Failed to load\n" if "CUDAExecutionProvider" in providers else "")
