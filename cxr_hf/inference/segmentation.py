"""Lung segmentation with the bundled segmenter."""

import functools
from threading import Lock

import cv2
import numpy as np

from ..models.preprocessing import PreprocessingConfig
from ..reading import Picture, read_picture
from ..reading.inputs import ImageInput
from ..reading.reader import locate_in_region
from ..zoo.registry import SEGMENTER_DIRECTORY
from .input_filter import load_input_filter
from .runtime import Runner, load_runner

SEGMENTER_PREPROCESSING = PreprocessingConfig()
MIN_COMPONENT_FRACTION = 0.1  # of the largest component's area

_load_lock = Lock()  # so that concurrent first calls convert the segmenter once
_load_cached_runner = functools.cache(load_runner)


def segment_lungs(image: ImageInput) -> np.ndarray:
    """A bool mask of the image's own shape, which includes the lung behind the heart. Raises ReadError."""
    return compute_lung_mask(read_picture(image))


def compute_lung_mask(image: Picture) -> np.ndarray:
    """The radiograph is cropped and made upright for the segmenter, and both steps are reversed on its mask."""
    box, mask = locate_in_region(image), np.zeros(image.pixels.shape, bool)
    radiograph = box.crop(image.pixels)
    result = load_input_filter().validate_image(Picture(radiograph, image.objection))
    logits = np.rot90(compute_lung_logits(result.pixels), result.turns)
    box.crop(mask)[:] = cv2.resize(logits, radiograph.shape[::-1]) > 0
    return mask


def compute_lung_logits(image: np.ndarray) -> np.ndarray:
    """An upright chest to (224, 224) logits, positive inside the lungs."""
    (logits,) = load_segmenter_runner().run(SEGMENTER_PREPROCESSING(image)[None])
    return keep_largest_components(logits[0, 0])


def keep_largest_components(logits: np.ndarray) -> np.ndarray:
    """Set the signs of `logits` so that only the two largest connected components, with their holes, are positive."""
    contours, _ = cv2.findContours((logits > 0).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    largest = sorted(contours, key=cv2.contourArea, reverse=True)[:2]
    lungs = [part for part in largest if cv2.contourArea(part) >= MIN_COMPONENT_FRACTION * cv2.contourArea(largest[0])]
    mask = cv2.drawContours(np.zeros(logits.shape, np.uint8), lungs, -1, 1, cv2.FILLED)
    return np.where(mask, np.abs(logits), -np.abs(logits))


def load_segmenter_runner() -> Runner:
    with _load_lock:
        return _load_cached_runner(SEGMENTER_DIRECTORY)
