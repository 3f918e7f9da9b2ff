"""Perturbations of a radiograph: small acquisition changes, borders, screenshots, partial views and downsampling."""

import string
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal

import cv2
import numpy as np
from numpy.random import Generator

from ...inference.backends import Backend
from ...inference.prediction import Prediction, predict_source
from ...models.preprocessing import to_float32, to_uint8
from ...reading.source import create_memory_source

type Perturbation = Callable[[np.ndarray, Generator], np.ndarray]  # 8-bit grayscale to 8-bit grayscale or BGR
type Outcome = Literal["same", "rejected", "changed_uncertain", "changed_confident"]


def compress_jpeg(image: np.ndarray) -> np.ndarray:
    _, encoded = cv2.imencode(".jpg", to_uint8(image), [cv2.IMWRITE_JPEG_QUALITY, 60])
    return to_float32(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)))


def crop_edges(image: np.ndarray) -> np.ndarray:
    top, left = (round(side * 0.03) for side in image.shape)
    return image[top : image.shape[0] - top, left : image.shape[1] - left]


def add_corner_markers(image: np.ndarray) -> np.ndarray:
    """A white R and L on black squares in the top corners, each a tenth of the shorter side."""
    output, size = image.copy(), max(min(image.shape) // 10, 1)
    for letter, left in (("R", size // 4), ("L", image.shape[1] - size - size // 4)):
        marker = cv2.putText(np.zeros((64, 64), np.uint8), letter, (10, 54), cv2.FONT_HERSHEY_SIMPLEX, 2, [255], 8)
        marker = cv2.resize(marker, (size, size), interpolation=cv2.INTER_AREA)
        output[size // 4 : size // 4 + size, left : left + size] = to_float32(marker)
    return output


# The names are keys in audit.json. These take and return a grayscale image in [0, 1].
SMALL_PERTURBATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "JPEG at quality 60": compress_jpeg,
    "Gamma 0.8": lambda image: image**0.8,
    "Gamma 1.25": lambda image: image**1.25,
    "3% cut from each edge": crop_edges,
    "Corner markers": add_corner_markers,
}


def add_border(image: np.ndarray, rng: Generator, shades: tuple[int, int]) -> np.ndarray:
    """5% to 40% of the side on each edge, unequal half of the time."""
    fractions = rng.uniform(0.05, 0.4, 4 if rng.random() < 0.5 else 1)
    top, bottom, left, right = (fractions * np.repeat(image.shape, 2)).astype(int).tolist()
    shade = int(rng.integers(*shades, endpoint=True))
    return cv2.copyMakeBorder(image, top, bottom, left, right, cv2.BORDER_CONSTANT, value=shade)


def add_letterbox(image: np.ndarray, rng: Generator) -> np.ndarray:
    axis = int(rng.random() < 0.7)
    width = int(image.shape[axis] * (rng.choice([4 / 3, 3 / 2, 16 / 9, 21 / 9]) - 1) / 2)
    return np.pad(image, [(width, width) if index == axis else (0, 0) for index in range(2)])


def _draw_text(page: np.ndarray, rng: Generator, x: int, y: int, length: int, colour: tuple[int, ...]) -> None:
    text = "".join(rng.choice(list(string.ascii_letters + string.digits + " " * 10), length))
    cv2.putText(page, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, min(page.shape[:2]) / 1500, colour, 1, cv2.LINE_AA)


def _paste_centred(viewport: np.ndarray, image: np.ndarray, fill: float) -> None:
    scale = fill * min(np.divide(viewport.shape[:2], image.shape))
    height, width = (max(int(side * scale), 1) for side in image.shape)
    top, left = (viewport.shape[0] - height) // 2, (viewport.shape[1] - width) // 2
    resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    viewport[top : top + height, left : left + width] = resized[..., None]


def create_phone_screenshot(image: np.ndarray, rng: Generator) -> np.ndarray:
    """A gallery or a chat, dark or light, with a status bar, buttons and a caption."""
    width = int(rng.choice([750, 1080]))
    height, shade = int(width * 2.16), int(rng.choice([0, 0, 18, 245, 255]))
    page, ink = np.full((height, width, 3), shade, np.uint8), (255 * int(shade < 128),) * 3
    if rng.random() < 0.5:
        page[: height // 10] = rng.integers(0, 256, 3)
    _draw_text(page, rng, width // 20, height // 40, 50, ink)
    for index in range(5):
        cv2.circle(page, ((2 * index + 1) * width // 10, height * 19 // 20), width // 30, (240, 130, 20), -1)
    _paste_centred(page[height // 10 : height * 9 // 10], image, rng.choice([1, 1, 0.9, 0.7]))
    for index in range(rng.integers(0, 4)):
        _draw_text(page, rng, width // 20, (height + width) // 2 + (index + 1) * width // 25, 60, ink)
    return page


def create_viewer_screenshot(image: np.ndarray, rng: Generator) -> np.ndarray:
    """A toolbar, a side panel with thumbnails, a status bar, and a black viewport with annotations in its corners."""
    height, width = [(720, 1280), (900, 1440), (1080, 1920), (1024, 1280)][rng.integers(4)]
    page = np.zeros((height, width, 3), np.uint8)
    top, left, bottom = int(height * rng.uniform(0.05, 0.14)), int(width * rng.uniform(0.08, 0.22)), height * 29 // 30
    page[:] = np.clip(rng.choice([35, 60, 235]) + rng.integers(-15, 16, 3), 0, 255)
    for x in range(10, int(width * 0.7), top * 3 // 4):
        cv2.rectangle(page, (x, top // 3), (x + top // 2, top * 5 // 6), rng.integers(60, 220, 3).tolist(), -1)
    for index in range(rng.integers(0, 4)):
        _paste_centred(page[top + index * left : top + (index + 1) * left, :left][: bottom - top], image, 0.75)
    _draw_text(page, rng, 10, height - 6, 90, (128, 128, 128))
    viewport = page[top:bottom, left:]
    viewport[:] = 0
    _paste_centred(viewport, image, rng.choice([1, 0.97, rng.uniform(0.6, 0.95)]))
    for x in (8, viewport.shape[1] - height // 5):
        for y in (height // 35, viewport.shape[0] - height // 12):
            for index in range(3):
                _draw_text(viewport, rng, x, y + index * height // 35, 14, (80, 220, 240))
    return page


def crop_top_60(image: np.ndarray, rng: Generator) -> np.ndarray:
    return image[: round(0.6 * len(image))]


def crop_one_lung(image: np.ndarray, rng: Generator) -> np.ndarray:
    width = int(image.shape[1] * rng.uniform(0.48, 0.58))
    return image[:, :width] if rng.random() < 0.5 else image[:, -width:]


def resize_to_96(image: np.ndarray, rng: Generator) -> np.ndarray:
    return cv2.resize(image, (96, 96), interpolation=cv2.INTER_AREA)


BORDER_PERTURBATIONS: dict[str, Perturbation] = {
    "Black border": partial(add_border, shades=(0, 0)),
    "Gray border": partial(add_border, shades=(30, 225)),
    "White border": partial(add_border, shades=(255, 255)),
    "Letterbox": add_letterbox,
    "Phone screenshot": create_phone_screenshot,
    "Viewer screenshot": create_viewer_screenshot,
}
LOSSY_PERTURBATIONS: dict[str, Perturbation] = {
    "Top 60%": crop_top_60,
    "One lung": crop_one_lung,
    "96 pixels": resize_to_96,
}


def predict_perturbed_files(
    pixels: np.ndarray, perturbations: Iterable[Perturbation], backend: Backend, rng: Generator
) -> Iterator[tuple[np.ndarray, Prediction]]:
    """Yield the reference image and then each perturbation of it, with its prediction as a JPEG file.

    Args:
        pixels: Grayscale in [0, 1]. The reference is this with a longer side of 400 to 900 pixels, as on a screen.
    """

    def predict_jpeg(image: np.ndarray, quality: int) -> tuple[np.ndarray, Prediction]:
        content = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
        return image, predict_source(create_memory_source("", content), backend).prediction

    scale = int(rng.integers(400, 900)) / max(pixels.shape)
    size = [max(round(side * scale), 1) for side in pixels.shape[::-1]]
    reference = cv2.resize(to_uint8(pixels), size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    yield predict_jpeg(reference, 92)
    for perturb in perturbations:
        yield predict_jpeg(perturb(reference, rng), int(rng.integers(75, 96)))


def classify_outcome(reference: Prediction, prediction: Prediction) -> Outcome:
    """How the `prediction` for a perturbed image compares with that for the `reference` image."""
    if prediction["status"] != "ok":
        return "rejected"
    if prediction["label"] == reference["label"]:
        return "same"
    return "changed_uncertain" if prediction["uncertain"] else "changed_confident"
