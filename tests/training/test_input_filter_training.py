"""Training of the input filter and the lung segmenter, from randomly initialized backbones."""

import runpy
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from synthetic import create_chest, create_phantom, encode_image

from cxr_hf.data.parquet import load_split
from cxr_hf.inference.input_filter import INPUT_FILTER_PREPROCESSING, InputFilter, compute_lung_area
from cxr_hf.inference.runtime import open_session
from cxr_hf.inference.segmentation import SEGMENTER_PREPROCESSING
from cxr_hf.models.backbones import create_backbone
from cxr_hf.models.lung_segmenter import LungSegmenter
from cxr_hf.reading import Picture
from cxr_hf.training import input_filter, input_filter_data, segmenter
from cxr_hf.training.input_filter_data import compute_lung_margins, compute_visible_fraction, get_lung_points
from cxr_hf.training.input_filter_negatives import sample_negative
from cxr_hf.utils.directories import lock_directory
from cxr_hf.utils.storage import CONFIG_NAME, ONNX_NAME, TRAINED_WEIGHTS_NAME, read_json
from cxr_hf.zoo.weights import load_trained_weights

SCRIPTS = Path(__file__).parents[2] / "train"
CHEST = create_chest(112)
MASK = np.zeros((56, 56), bool)
MASK[7:42, 14:49] = True


def encode_cell(image):
    return {"bytes": encode_image(image), "path": None}


def write_parquet(path, rows):
    table = datasets.Dataset.from_list(rows)
    for column in {"image", "lung_mask"} & set(table.column_names):
        table = table.cast_column(column, datasets.Image())
    table.to_parquet(path)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    chest = {"image": encode_cell(CHEST), "lung_mask": encode_cell(MASK.astype(np.uint8) * 255), "label": "normal"}
    write_parquet(directory / "train-0.parquet", [chest] * 4)
    write_parquet(directory / "validation-0.parquet", [chest] * 2)
    kinds = ["lateral chest", "lateral chest", "CT slice", "CT slice"]
    rows = [
        {"image": encode_cell(create_phantom()), "kind": kind, "group": str(index)} for index, kind in enumerate(kinds)
    ]
    write_parquet(directory / "not-frontal.parquet", rows)
    return directory


@pytest.fixture
def run_script(monkeypatch, data_directory, tmp_path):
    """Runs a script of train/ for a few steps, with `tmp_path` as its output."""

    def run(name, *options):
        arguments = ["--data", data_directory, "--output", tmp_path, "--steps", 3, "--batch-size", 2, *options]
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")

    return run


@pytest.mark.integration
@pytest.mark.slow
def test_gate_script_writes_a_loadable_input_filter(run_script, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(input_filter, "create_backbone", lambda name, pretrained: create_backbone(name))
    monkeypatch.setattr(input_filter, "GAUSSIAN_BATCH_COUNT", 4)  # yields more chests than `COMPONENT_COUNT`
    run_script("gate.py", "--not-frontal", data_directory / "not-frontal.parquet")

    assert (np.load(tmp_path / input_filter.LUNG_MASKS_NAME) == MASK).all()
    # The validation split contains only `CHEST`, so the thresholds derive from the outputs for it.
    chest, thresholds = CHEST.astype(np.float32) / 255, read_json(tmp_path / CONFIG_NAME)
    inputs = {"pixel_values": INPUT_FILTER_PREPROCESSING(chest)[None]}
    (probabilities,), (distance,), (margins,) = open_session(tmp_path / ONNX_NAME).run(None, inputs)
    assert thresholds["least_probability"] == pytest.approx(probabilities[0], abs=1e-4)
    assert thresholds["most_distance"] == pytest.approx(input_filter.DISTANCE_FACTOR * distance, rel=0.01)
    assert thresholds["min_confident_lung_area"] == pytest.approx(compute_lung_area(margins), abs=1e-4)
    assert InputFilter(tmp_path).validate_image(Picture(chest)).pixels.shape == chest.shape


@pytest.mark.integration
@pytest.mark.slow
def test_segmenter_script_writes_a_trained_decoder_only(run_script, tmp_path, monkeypatch):
    encoder_state = LungSegmenter().encoder.state_dict()
    monkeypatch.setattr(
        LungSegmenter, "load_pretrained_backbone", lambda self: self.encoder.load_state_dict(encoder_state)
    )
    run_script("segmenter.py", "--learning-rate", 0.02)

    tensors = load_file(tmp_path / TRAINED_WEIGHTS_NAME)
    assert {name.partition(".")[0] for name in tensors} == {"decoder", "classifier"}
    torch.manual_seed(segmenter.DEFAULT_OPTIMIZATION.seed)
    model = LungSegmenter()
    initial_bias = model.classifier.bias.item()
    load_trained_weights(model, tmp_path / TRAINED_WEIGHTS_NAME)
    assert model.classifier.bias.item() != initial_bias
    logits = model(torch.tensor(SEGMENTER_PREPROCESSING(CHEST.astype(np.float32) / 255))[None])
    assert logits.shape == (1, 1, 224, 224) and logits.isfinite().all()


def test_segmenter_rejects_a_locked_directory(data_directory, tmp_path):
    with lock_directory(tmp_path), pytest.raises(BlockingIOError):
        segmenter.train_segmenter(data_directory, tmp_path, segmenter.DEFAULT_OPTIMIZATION)


def test_rows_without_a_mask_are_segmented(tmp_path, monkeypatch):
    monkeypatch.setattr(input_filter_data, "compute_lung_logits", lambda image: np.where(MASK, -1, 1).astype("float32"))
    masks = [encode_cell(MASK.astype(np.uint8) * 255), None]
    rows = [{"image": encode_cell(CHEST), "lung_mask": mask, "label": "normal"} for mask in masks]
    write_parquet(tmp_path / "train-0.parquet", rows)
    input_filter_data.write_lung_masks(load_split(tmp_path, "train"), tmp_path / "masks.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "masks.npy"), [MASK, ~MASK])


def test_thresholds_ignore_validation_images_that_are_not_upright():
    probabilities, distances, margins = np.full(1000, 0.9), np.full(1000, 2.0), np.full((1000, 4), 0.25)
    probabilities[0], distances[0], margins[0] = 0.1, 1e6, -1e6
    assert input_filter.fit_thresholds(probabilities, distances, margins) == {
        "least_probability": 0.8,
        "most_distance": 2.7,
        "min_lung_margins": [-0.03] * 4,
        "min_confident_lung_area": 0.25,
    }


def test_lung_margins_match_a_worked_example():
    margins = compute_lung_margins(get_lung_points(MASK))
    assert margins == pytest.approx(np.array([7.5, 14.5, 14.5, 7.5]) / 56)
    assert compute_lung_area(margins) == pytest.approx((34 / 56) ** 2)
    assert compute_visible_fraction(get_lung_points(MASK) * [2, 1]) == pytest.approx(21 / 35)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**32), st.booleans())
def test_lung_points_stay_aligned_with_the_augmented_image(seed, is_partial):
    rng = np.random.default_rng(seed)
    image, points = input_filter_data.sample_chest(MASK.astype(np.float32), MASK, rng, is_partial)
    rows, columns = (points[((points >= 0) & (points < 1)).all(1)] * len(image)).astype(int).T
    assert (image[rows, columns] > 0.4).sum() >= 0.95 * len(rows)
    assert len(rows) or is_partial


def test_negatives_are_finite_and_keep_the_shape_and_dtype():
    chest, rng = CHEST.astype(np.float32) / 255, np.random.default_rng(0)
    for _ in range(100):
        image = sample_negative(chest, [chest[:50]], rng)
        assert (image.shape, image.dtype) == (chest.shape, np.float32) and np.isfinite(image).all()
