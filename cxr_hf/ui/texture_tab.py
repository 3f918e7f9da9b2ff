"""The Texture tab: an image's lung mask and GLCM maps."""

import functools
from collections.abc import Iterator

import cv2
import gradio as gr
import numpy as np

from ..benchmark.texture import render_texture_maps
from ..inference.cam import DISPLAY_SIZE, resize_for_display
from ..inference.input_filter import load_input_filter
from ..inference.segmentation import compute_lung_mask
from ..models.glcm import DEFAULT_LEVELS, DEFAULT_WINDOW, DIRECTIONS
from ..models.preprocessing import PreprocessingConfig
from ..reading import Picture, ReadError
from ..zoo.registry import SEGMENTER_DIRECTORY
from .components import render_card, render_figure, render_message, render_paragraph
from .errors import report_error
from .inputs import DecodedImage, ImageInput, SharedImage
from .preparation import export_in_subprocess

_PLACEHOLDER = "Drop one here or in Predict, to see its lung mask and its gray-level co-occurrence (GLCM) texture maps."
_SEGMENTING_NOTE = "Segmenting the lungs. The model is downloaded and prepared on first use, which can take a minute."
_MAP_CAPTIONS = {
    "contrast": "Contrast: high where neighboring pixels differ",
    "entropy": "Entropy: high where the texture is disordered",
    "homogeneity": "Homogeneity: high where neighboring pixels are similar",
    "energy": "Energy: high where a few gray-level pairs repeat",
    "correlation": "Correlation: high where a pixel predicts its neighbor",
    "ASM": "Angular second moment (ASM): the square of the energy",
}
_MASK_COLOR = (45, 212, 191)


def build_texture_tab(tab: gr.Tab, shared_image: SharedImage) -> None:
    with gr.Row(equal_height=True):
        with gr.Column(scale=1, min_width=300):
            image_input = ImageInput(tab, shared_image, "texture-upload")
        with gr.Column(scale=3, min_width=300), gr.Row(equal_height=True):
            angles = [(f"{degrees}°", degrees) for degrees in DIRECTIONS]
            direction = gr.Radio(angles, value=0, label="Offset angle", scale=4, min_width=300)
            levels = gr.Radio([8, 16, 32], value=DEFAULT_LEVELS, label="Gray levels", scale=3, min_width=230)
            window = gr.Radio([3, 5, 9], value=DEFAULT_WINDOW, label="Window size, in pixels", scale=3, min_width=230)
    image_input.add_view(_stream_texture, [direction, levels, window], "texture", _PLACEHOLDER)


def _stream_texture(decoded: DecodedImage, degrees: int, levels: int, window: int) -> Iterator[str]:
    if isinstance(decoded.image, ReadError):
        yield render_message("Unreadable", decoded.image.reason, decoded.name, icon="alert")
        return
    filter_result = load_input_filter().validate_image(decoded.image)
    image = filter_result.pixels
    image_html = render_figure(resize_for_display(image), "The image, resized to a square")
    maps_html = render_maps(image, degrees, levels, window)

    def render_grid(mask_html: str) -> str:
        return render_card(f'<div class="cxr-maps">{image_html}{mask_html}{maps_html}</div>', decoded.name)

    reason = filter_result.reason
    if not reason:
        yield render_grid(render_paragraph(_SEGMENTING_NOTE, "cxr-placeholder"))
        try:
            yield render_grid(_render_lung_mask(image))
            return
        except Exception as error:  # the maps are still shown
            reason = report_error(error)
    yield render_grid(render_paragraph(f"No lung mask. {reason}", "cxr-placeholder"))


def render_maps(image: np.ndarray, degrees: int, levels: int, window: int) -> str:
    """With the preprocessing of `cxr texture`."""
    preprocessing = PreprocessingConfig(resizing="bicubic", texture_levels=levels, texture_window=window)
    maps = render_texture_maps(preprocessing.compute_texture_maps(preprocessing.crop_and_resize(image)), window)
    return "".join(render_figure(maps[f"{name}-{degrees}"], caption) for name, caption in _MAP_CAPTIONS.items())


@functools.cache
def _export_segmenter() -> None:
    export_in_subprocess(SEGMENTER_DIRECTORY)


def _render_lung_mask(image: np.ndarray) -> str:
    _export_segmenter()
    mask = cv2.resize(compute_lung_mask(Picture(image)).astype(np.float32), (DISPLAY_SIZE, DISPLAY_SIZE)) > 0.5
    overlay = cv2.cvtColor(resize_for_display(image), cv2.COLOR_GRAY2RGB)
    overlay[mask] = 0.8 * overlay[mask] + 0.2 * np.array(_MASK_COLOR)
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(overlay, contours, -1, _MASK_COLOR, 2, cv2.LINE_AA)
    return render_figure(overlay, f"Lung mask: {mask.mean():.0%} of the image, including the lung behind the heart")
