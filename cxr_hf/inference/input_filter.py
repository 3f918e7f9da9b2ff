"""The out-of-distribution detector: it accepts frontal chest X-rays, and corrects their orientation and polarity."""

import functools
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from ..models.preprocessing import PreprocessingConfig
from ..reading import Picture
from ..reading.image import downsample
from ..utils.storage import CONFIG_NAME, ONNX_NAME, read_json
from ..zoo.registry import INPUT_FILTER_DIRECTORY
from .runtime import open_session


class RejectionCode(StrEnum):
    """Why a readable image has no prediction."""

    METADATA = "metadata"  # `Picture.objection`
    TOO_SMALL = "too small"
    BLANK = "blank"
    COLOR = "color"
    ASPECT_RATIO = "aspect ratio"
    LATERAL_CHEST = "lateral chest"
    CT_SLICE = "CT slice"
    OTHER = "other"
    PARTIAL_CHEST = "partial chest"
    NON_FINITE_LOGITS = "non-finite logits"


# The filter model's classes, in order: a frontal chest in each of `ORIENTATIONS`, then the keys of `REJECTION_REASONS`.
# An orientation is (counterclockwise quarter turns, inverted).
ORIENTATIONS = [(turns, inverted) for inverted in (False, True) for turns in range(4)]
REJECTION_REASONS = {
    RejectionCode.LATERAL_CHEST: "It looks like a lateral view; the models need a frontal view.",
    RejectionCode.CT_SLICE: "It looks like a CT slice, not a frontal chest X-ray.",
    RejectionCode.OTHER: (
        "It does not look like a frontal chest X-ray: it may be a photo, a screenshot or another body part."
    ),
    RejectionCode.PARTIAL_CHEST: "It shows only a part of a chest; both lungs must be in view, from apex to base.",
}
INPUT_FILTER_PREPROCESSING = PreprocessingConfig(image_size=112, crop_borders=True)

MIN_SIDE = 64
MAX_ASPECT_RATIO = 3
MAX_COLOR = 0.3
MIN_CONTRAST = 0.004  # a standard deviation of one 8-bit gray level
MIN_REASON_PROBABILITY = 0.8  # at or below this, a rejection is reported as `OTHER`


def undo_orientation(image: np.ndarray, turns: int, inverted: bool) -> np.ndarray:
    return np.ascontiguousarray(np.rot90(1 - image if inverted else image, -turns))


def apply_orientation(image: np.ndarray, index: int) -> np.ndarray:
    turns, inverted = ORIENTATIONS[index]
    return undo_orientation(image, -turns, inverted)


def compute_lung_area(lung_margins: np.ndarray) -> np.ndarray:
    """(..., 4) top, left, bottom and right margins to the area of the lungs' box, as a fraction of the image."""
    return (1 - lung_margins[..., :2] - lung_margins[..., 2:]).prod(-1)


@dataclass(frozen=True)
class FilterResult:
    """An accepted image is upright and MONOCHROME2. A rejected one is unchanged, and has a `code` and a `reason`."""

    pixels: np.ndarray
    code: RejectionCode | None = None
    reason: str | None = None
    turns: int = 0  # the orientation of the input
    inverted: bool = False
    warning: str | None = None  # why a prediction for this accepted image is uncertain

    @property
    def corrections(self) -> list[str]:
        corrections = ["inverted"] if self.inverted else []
        if self.turns:
            corrections.append(f"turned {90 * self.turns} degrees clockwise")
        return corrections


class InputFilter:
    def __init__(self, directory: Path) -> None:
        self.session = open_session(directory / ONNX_NAME)
        config = read_json(directory / CONFIG_NAME)
        self.min_probability, self.max_distance = config["least_probability"], config["most_distance"]
        self.min_lung_margins = np.array(config["min_lung_margins"])
        self.min_confident_lung_area = config["min_confident_lung_area"]

    def validate_image(self, image: Picture) -> FilterResult:
        pixels = image.pixels
        reduced_image = downsample(pixels, 2 * INPUT_FILTER_PREPROCESSING.image_size)  # an integer factor is faster
        resized_image = INPUT_FILTER_PREPROCESSING.crop_and_resize(reduced_image)
        if rejection := _apply_heuristics(image, resized_image):
            return FilterResult(pixels, *rejection)

        probabilities, distance, lung_margins = self._run_model(resized_image)
        turns, inverted = ORIENTATIONS[probabilities[: len(ORIENTATIONS)].argmax()]
        if turns or inverted:  # the corrected image must itself be classified as upright
            probabilities, distance, lung_margins = self._run_model(undo_orientation(resized_image, turns, inverted))
        if probabilities[0] < self.min_probability or distance > self.max_distance:
            scores = probabilities[len(ORIENTATIONS) :]
            is_confident = scores.max() > MIN_REASON_PROBABILITY
            code = list(REJECTION_REASONS)[scores.argmax()] if is_confident else RejectionCode.OTHER
            return FilterResult(pixels, code, REJECTION_REASONS[code])
        if (lung_margins < self.min_lung_margins).any():
            return FilterResult(pixels, RejectionCode.PARTIAL_CHEST, REJECTION_REASONS[RejectionCode.PARTIAL_CHEST])

        warning = None
        if lung_margins.min() < 0:
            warning = "The lungs reach the edge of the image, so a part of them may be out of view."
        elif compute_lung_area(lung_margins) < self.min_confident_lung_area:
            warning = "The lungs fill very little of the image; crop it to the chest."
        return FilterResult(undo_orientation(pixels, turns, inverted), turns=turns, inverted=inverted, warning=warning)

    def _run_model(self, resized_image: np.ndarray) -> list[np.ndarray]:
        """The class probabilities, the feature distance from the training chests, and the four lung margins."""
        outputs = self.session.run(None, {"pixel_values": INPUT_FILTER_PREPROCESSING.encode(resized_image)[None]})
        return [output[0] for output in outputs]


@functools.cache
def load_input_filter() -> InputFilter:
    return InputFilter(INPUT_FILTER_DIRECTORY)


def _apply_heuristics(image: Picture, resized_image: np.ndarray) -> tuple[RejectionCode, str] | None:
    """The code and the reason of the first failed check that needs no model."""
    height, width = image.pixels.shape
    if image.objection:
        return RejectionCode.METADATA, image.objection
    if min(height, width) < MIN_SIDE:
        return RejectionCode.TOO_SMALL, f"It is too small: {width} x {height} pixels, and each side needs {MIN_SIDE}."
    if resized_image.std() < MIN_CONTRAST:
        return RejectionCode.BLANK, "The image is blank."
    if image.colour > MAX_COLOR:
        return RejectionCode.COLOR, "It is a color image, such as a photo or a screenshot, not an X-ray."
    if (ratio := max(height, width) / min(height, width)) > MAX_ASPECT_RATIO:
        return RejectionCode.ASPECT_RATIO, f"Its aspect ratio is {ratio:.1f}, and the maximum is {MAX_ASPECT_RATIO}."
    return None
