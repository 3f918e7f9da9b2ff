"""Batched augmentation and preprocessing in torch, against the per-image NumPy and OpenCV code."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from synthetic import create_chest
from tiny_models import TINY
from toy_task import RECIPE, interrupt_after, read_predictions, write_toy_task

from cxr_hf.models.preprocessing import PreprocessingConfig, resize, to_float32
from cxr_hf.training import data, trainer, transforms
from cxr_hf.training.device_transforms import DeferredBatch
from cxr_hf.training.recipes import RECIPES
from cxr_hf.training.run import train
from cxr_hf.training.transforms import AcquisitionAugmentation, DomainAugmentation, apply_operations

CPU, META = torch.device("cpu"), torch.device("meta")
CHEST = to_float32(create_chest(128))
BAND_CONTRASTS = RECIPES["compact"].preparation["band_contrasts"]
# The largest (maximum, mean) absolute error of an image, in 8-bit levels.
DEFAULT_TOLERANCE = (0.05, 0.01)
TOLERANCES = {
    transforms.Clahe: (1.01, 0.05),  # ties in rounding
    transforms.HistogramEqualization: (1.01, 0.05),
    transforms.Annotations: (8, 0.1),  # OpenCV rounds after each antialiased stroke
    transforms.JpegCompression: (24, 1),  # libjpeg's integer DCT rounds a few coefficients the other way
}
seeded = settings(derandomize=True, deadline=None, max_examples=12)


def create_images(count, size, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.02, (count, size, size)).astype(np.float32)
    return list((resize(CHEST, size, size) + noise).clip(0, 1))


def sample_operations(count, size, seed=0):
    rng = np.random.default_rng(seed)
    return [AcquisitionAugmentation().sample_operations(rng, size) for _ in range(count)]


def compute_level_errors(images, operations):
    actual = DeferredBatch.from_images(images, PreprocessingConfig(), operations).augment(CPU).numpy()
    return 255 * np.abs(actual - np.stack(list(map(apply_operations, images, operations, strict=True))))


@pytest.mark.parametrize("size", [32, 45])  # 45 is no multiple of a JPEG block, and has odd pyramid levels
def test_each_batched_operation_matches_opencv(size):
    for step in zip(*sample_operations(120, size), strict=True):
        operations = [[operation] for operation in step if operation][:20]
        operation_type = type(operations[0][0])
        errors = compute_level_errors(create_images(len(operations), size), operations)
        max_error, max_mean_error = TOLERANCES.get(operation_type, DEFAULT_TOLERANCE)
        assert errors.max() < max_error and errors.mean((1, 2)).max() < max_mean_error, operation_type


@seeded
@given(st.integers(16, 64), st.integers(0, 2**32))
def test_batched_augmentation_matches_opencv(size, seed):
    errors = compute_level_errors(create_images(4, size, seed), sample_operations(4, size, seed))
    assert errors.mean((1, 2)).max() < 1.5


@pytest.mark.parametrize("operation", [transforms.HistogramEqualization(), transforms.Clahe(2, 3)])
def test_equalization_of_a_constant_image_matches_opencv(operation):
    assert compute_level_errors([np.full((16, 16), 0.4, np.float32)], [[operation]]).max() < 0.01


@pytest.mark.parametrize("texture", ["none", "pca", "all"])
@pytest.mark.parametrize("band_contrasts", [None, BAND_CONTRASTS])
@settings(seeded, max_examples=6)
@given(size=st.integers(8, 50), levels=st.sampled_from([16, 5, 256]), window=st.sampled_from([5, 3, 7]))
def test_batched_preprocessing_matches_encode(texture, band_contrasts, size, levels, window):
    images = [*create_images(2, size), np.zeros((size, size), np.float32)]
    config = PreprocessingConfig(size, band_contrasts, texture=texture, texture_levels=levels, texture_window=window)
    config = config.fit_resized(images)
    actual = DeferredBatch.from_images(images, config).to(CPU).numpy()
    expected = np.stack([config.encode(image) for image in images])
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual[:, 0], expected[:, 0], atol=1e-4)
    # After band normalization, a pixel within rounding error of the next gray level changes the windows around it.
    assert (np.abs(actual - expected) < 1e-3).mean() >= (0.99 if band_contrasts else 1)


def test_texture_without_a_fitted_pca_is_rejected():
    with pytest.raises(ValueError, match="texture_pca"):
        DeferredBatch.from_images(create_images(1, 16), PreprocessingConfig(texture="pca")).to(CPU)


@pytest.mark.integration  # torch imports its decompositions for the first meta kernel
def test_batch_is_computed_on_the_device_without_reading_values():
    """A meta tensor has no values, so `item`, `nonzero` and boolean indexing fail, as does mixing in a CPU tensor."""
    images = create_images(48, 32)
    config = PreprocessingConfig(32, BAND_CONTRASTS, texture="pca", texture_window=3).fit_resized(images[:1])
    batch = DeferredBatch.from_images(images, config, sample_operations(len(images), 32))
    assert len({call.function for call in batch.calls}) == 10  # every batched function
    pixel_values = send_to_device({"pixel_values": batch}, META, non_blocking=True)["pixel_values"]
    assert (pixel_values.device, pixel_values.shape, pixel_values.dtype) == (META, (48, 3, 32, 32), torch.float32)


def test_batch_is_unchanged_by_pickling_pinning_and_autocast(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)  # pinning needs a GPU
    batch = DeferredBatch.from_images(create_images(16, 32), PreprocessingConfig(), sample_operations(16, 32))
    expected = batch.to(CPU)
    with torch.autocast("cpu"):
        assert torch.equal(pickle.loads(pickle.dumps(batch)).pin_memory().to(CPU), expected)


@pytest.mark.parametrize("transform", [None, DomainAugmentation(), transforms.apply_mles_augmentation])
def test_dataset_gives_the_same_batch_on_both_paths(transform, monkeypatch):
    images = dict(zip("abc", create_images(3, 48), strict=True))
    monkeypatch.setattr(data, "load_cached_image", images.get)
    dataset = data.ImageDataset(list(images), PreprocessingConfig(48, BAND_CONTRASTS), transform, size=32)
    expected = dataset.load([2, 0], np.random.default_rng(0))
    actual = replace(dataset, on_device=True).load([2, 0], np.random.default_rng(0)).to(CPU).numpy()
    assert actual.shape == (2, 1, 32, 32) and np.abs(actual - expected).mean() < 0.02


@pytest.fixture(scope="module")
def toy_data(tmp_path_factory):
    return write_toy_task(tmp_path_factory.mktemp("toy"), {"train": 12, "val": 5, "test": 5})


@pytest.fixture
def device_batch_sizes(monkeypatch, without_slow_steps):
    """Selects the device path, and collects the image size of each batch that takes it."""
    sizes, to_device = [], DeferredBatch.to

    def record_size(batch, *arguments, **options):
        sizes.append(batch.images.shape[1])
        return to_device(batch, *arguments, **options)

    monkeypatch.setenv("CXR_DEVICE_TRANSFORMS", "1")
    monkeypatch.setattr(DeferredBatch, "to", record_size)
    return sizes


@pytest.mark.integration
@pytest.mark.slow
def test_run_with_progressive_resizing_learns_and_resumes_exactly(device_batch_sizes, toy_data, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MIN_FULL_SIZE_STEPS", 1)
    recipe = replace(RECIPE, steps=30, evaluations=2, min_image_size=24)
    train("compact", recipe, toy_data, tmp_path / "uninterrupted")
    assert device_batch_sizes.count(24) == 19 + 1  # and one validation batch
    assert device_batch_sizes.count(32) == 11 + 2
    rows = read_predictions(tmp_path / "uninterrupted")
    assert all((float(row["p_left"]) > 0.5) == ("left" in row["id"]) for row in rows)

    with interrupt_after(trainer, "save_state"):
        train("compact", recipe, toy_data, tmp_path / "resumed")
    train("compact", recipe, toy_data, tmp_path / "resumed")
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("uninterrupted", "resumed"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.integration
def test_feature_cache_is_filled_with_texture_channels(device_batch_sizes, toy_data, tmp_path):
    model = TINY["cxr-mhsa-resnet"] | {"image_size": 64}
    recipe = replace(RECIPES["mhsa-resnet50"], model=model, pretrained=False, steps=2, batch_size=4, evaluations=1)
    train("mhsa-resnet50", recipe, toy_data, tmp_path, skip_test=True)
    assert device_batch_sizes == [64, 64]  # one shard each of training and validation features
