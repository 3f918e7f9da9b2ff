import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import create_phantom, encode_image, write_file

from cxr_hf.benchmark.audits.perturbations import BORDER_PERTURBATIONS
from cxr_hf.models.localization import Box, locate_radiograph
from cxr_hf.models.preprocessing import PreprocessingConfig, to_float32
from cxr_hf.reading.reader import read_radiograph

seeded = settings(derandomize=True, deadline=None, max_examples=40)


def create_radiograph(height, width):
    """A phantom with ribs and a spine."""
    x = np.linspace(-1, 1, width)
    ribs = 18 * np.sin(np.linspace(0, 60, height)[:, None] + 20 * np.abs(x))
    return (create_phantom(height, width) * 0.6 + 35 + ribs + 40 * (np.abs(x) < 0.08)).astype(np.uint8)


@seeded
@given(st.integers(200, 700), st.integers(200, 700), st.tuples(*[st.integers(60, 300)] * 4), st.integers(0, 255))
def test_border_of_any_shade_and_width_is_cropped_exactly(height, width, widths, shade):
    image = create_radiograph(height, width)
    bordered = cv2.copyMakeBorder(image, *widths, cv2.BORDER_CONSTANT, value=shade)
    assert np.array_equal(locate_radiograph(to_float32(bordered)).crop(bordered), image)
    assert locate_radiograph(to_float32(image)) == Box()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("perturbation", BORDER_PERTURBATIONS)
def test_crop_of_a_compressed_screenshot_is_the_radiograph(perturbation, seed):
    image = create_radiograph(500, 460)
    encoded = cv2.imencode(".jpg", BORDER_PERTURBATIONS[perturbation](image, np.random.default_rng(seed)), [1, 80])[1]
    page = to_float32(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))
    crop = cv2.resize(locate_radiograph(page).crop(page), image.shape[::-1], interpolation=cv2.INTER_AREA)
    assert np.abs(crop - to_float32(image)).mean() < 0.015


def test_thin_black_margin_stays_and_a_thin_white_one_goes():
    image = to_float32(create_radiograph(400, 400))
    assert locate_radiograph(np.pad(image, 6)) == Box()
    assert locate_radiograph(np.pad(image, 12, constant_values=1)).to_slices(424, 424) == (slice(12, 412),) * 2


def test_neither_of_two_radiographs_is_chosen():
    panel = np.pad(to_float32(create_radiograph(300, 300)), 30, constant_values=1)
    assert locate_radiograph(np.hstack([panel, panel])) == Box()


@seeded
@given(st.integers(1, 700), st.integers(1, 700), st.integers(1, 12), st.integers(0, 2**32))
def test_any_image_gives_a_box_inside_it(height, width, block_count, seed):
    rng = np.random.default_rng(seed)
    blocks = cv2.resize(rng.integers(0, 3, (block_count,) * 2).astype(np.float32), (width, height), interpolation=0)
    box = locate_radiograph(blocks / 3 + (blocks == 1) * rng.random((height, width), np.float32) / 8)
    assert 0 <= box.top < box.bottom <= 1 and 0 <= box.left < box.right <= 1


def test_small_radiograph_in_a_large_file_keeps_its_resolution(tmp_path):
    image = create_radiograph(500, 500)
    file = write_file(tmp_path / "page.bmp", encode_image(np.pad(image, 700, constant_values=255), "BMP"))
    result = read_radiograph(file, PreprocessingConfig(quick_decoding=True, crop_borders=True))
    assert np.array_equal(result.pixels, to_float32(image))
    assert read_radiograph(file, PreprocessingConfig(quick_decoding=True)).corrections == ()


@pytest.mark.parametrize("quick_decoding", [False, True])
@pytest.mark.parametrize(("offset", "border_value"), [(0, 65535), (30000, 0)])
def test_border_far_outside_the_radiographs_range_is_cropped(tmp_path, quick_decoding, offset, border_value):
    image = create_radiograph(701, 701)
    bordered = np.pad(image.astype(np.uint16) * 16 + offset, 151, constant_values=border_value)
    file = write_file(tmp_path / "a.tif", encode_image(bordered, "TIFF"))
    pixels = read_radiograph(file, PreprocessingConfig(quick_decoding=quick_decoding, crop_borders=True)).pixels
    expected = (image - image.min()) / np.ptp(image)
    assert pixels.shape == image.shape and np.abs(pixels - expected).max() < 1e-3


def test_small_radiograph_on_a_large_canvas_is_cropped_exactly():
    image = to_float32(create_radiograph(300, 300))
    canvas = np.pad(image, ((1001, 859), (403, 3137)))
    assert np.array_equal(locate_radiograph(canvas).crop(canvas), image)
