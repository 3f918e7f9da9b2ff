"""The X-ray viewer: an image at its own aspect ratio under a heat map. app.js implements its controls."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from ..inference.cam import CAM_COLORS, DEFAULT_OPACITY, colorize_cam, compute_cam_weight
from ..inference.prediction import PredictionResult
from ..models.labels import ABNORMAL, get_display_name
from ..models.localization import Box
from ..models.preprocessing import resize, to_uint8
from .components import create_data_url, escape_html, format_finding, render_term

_OVERLAY_SIZE = 96  # the browser enlarges it; a CAM has about 7 x 7 cells
_MIN_VISIBLE_ALPHA = 20  # of 255
_DEFINITION = (
    "The regions that raise the model's score for this output. It is coarse and is not a segmentation. "
    "It fades as the probability falls below the threshold."
)


class HeatMap(NamedTuple):
    """`weight` is that of `colorize_cam`. `finding` is None for the map of the label."""

    title: str
    log_odds: np.ndarray
    weight: float
    finding: str | None = None


@dataclass(frozen=True)
class ViewerImage:
    """All that the viewer needs of a prediction. `region` is the part of the image that the `maps` cover."""

    jpeg: bytes
    aspect_ratio: float
    region: Box = Box()  # noqa: RUF009  (immutable)
    maps: Sequence[HeatMap] = ()


def encode_jpeg(image: np.ndarray, max_side: int) -> bytes:
    """A grayscale `image` in [0, 1], reduced so that no side exceeds `max_side`."""
    scale = min(1, max_side / max(image.shape))
    height, width = (max(1, round(side * scale)) for side in image.shape)
    return cv2.imencode(".jpg", to_uint8(resize(image, height, width)), [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


def create_viewer_image(result: PredictionResult, max_side: int = 1024, with_maps: bool = True) -> ViewerImage:
    """The status of `result` must be `ok`."""
    assert result.image is not None
    height, width = result.image.shape
    maps = create_maps(result) if with_maps else []
    return ViewerImage(encode_jpeg(result.image, max_side), width / height, result.region, maps)


def create_maps(result: PredictionResult) -> list[HeatMap]:
    """The map of "abnormal", or else of the predicted label, and then each finding's, by margin over its threshold."""
    prediction, rule = result.prediction, result.decision_rule
    label, probabilities, findings = prediction["label"], prediction["probabilities"], prediction["findings"] or {}
    assert label is not None and probabilities is not None and rule is not None
    weight = compute_cam_weight(rule, label, probabilities)
    maps = [HeatMap(get_display_name(ABNORMAL if rule.negative_label else label), result.compute_cam(), weight)]
    thresholds = dict(zip(rule.findings, rule.finding_thresholds, strict=True))
    for name in sorted(findings, key=lambda name: thresholds[name] - findings[name]):
        weight = compute_cam_weight(rule, label, findings, name)
        maps.append(HeatMap(format_finding(name), result.compute_cam(name), weight, name))
    return maps


def render_viewer(image: ViewerImage, has_controls: bool = True, note: str = "") -> str:
    """Without controls, it shows the first map at the page's opacity. `note` is a caption over the image."""
    overlays = [_encode_overlay(heat_map) for heat_map in (image.maps if has_controls else image.maps[:1])]
    layers = f'<img src="{create_data_url(image.jpeg, "image/jpeg")}" alt="Chest X-ray">'
    if overlays:
        top, left, bottom, right = image.region
        style = f"top:{top:.2%};left:{left:.2%};height:{bottom - top:.2%};width:{right - left:.2%}"
        layers += f'<img class="cxr-overlay" style="{style}" src="{overlays[0].url}" alt="Heat map">'
    if note:
        layers += f'<span class="cxr-chip">{escape_html(note)}</span>'
    controls = ""
    if overlays and has_controls:
        layers += '<span class="cxr-chip cxr-empty-note">No region stands out</span>'
        controls = f'<div class="cxr-controls">{_render_selector(image.maps, overlays)}{render_map_controls()}</div>'
    stage = f'<div class="cxr-stage"><div style="--cxr-aspect-ratio:{image.aspect_ratio:.4f}">{layers}</div></div>'
    # gr.HTML patches elements in place, so a changed `data-key` tells app.js to reset the controls.
    key = zlib.crc32("".join([layers, controls]).encode())
    return f'<cxr-viewer data-key="{key}">{stage}{controls}</cxr-viewer>'


def render_map_controls() -> str:
    """The opacity slider, which applies to every viewer in the page, and the color key."""
    slider = f'<input class="cxr-opacity" type="range" min="0" max="1" step="0.05" value="{DEFAULT_OPACITY}">'
    stops = ", ".join(f"rgba({r},{g},{b},{alpha / 255:.2f}) {at:.0%}" for at, (r, g, b, alpha) in CAM_COLORS.items())
    key = f'<small>weak</small><i style="background-image:linear-gradient(90deg, {stops})"></i><small>strong</small>'
    return f'<label>Opacity {slider}</label><div class="cxr-key">{render_term("Evidence", _DEFINITION)}{key}</div>'


class _Overlay(NamedTuple):
    url: str
    is_empty: bool


def _encode_overlay(heat_map: HeatMap) -> _Overlay:
    colors = colorize_cam(heat_map.log_odds, _OVERLAY_SIZE, heat_map.weight)
    content = cv2.imencode(".png", cv2.cvtColor(colors, cv2.COLOR_RGBA2BGRA))[1].tobytes()
    return _Overlay(create_data_url(content, "image/png"), colors[..., 3].max() < _MIN_VISIBLE_ALPHA)


def _render_selector(maps: Sequence[HeatMap], overlays: Sequence[_Overlay]) -> str:
    groups: dict[str, str] = {}
    for heat_map, overlay in zip(maps, overlays, strict=True):
        group, attributes = "Overall", " data-empty" if overlay.is_empty else ""
        if heat_map.finding is not None:
            group = "Findings over their thresholds" if heat_map.weight == 1 else "Findings below their thresholds"
            attributes += f' data-finding="{escape_html(heat_map.finding)}"'
        option = f'<option value="{overlay.url}"{attributes}>{escape_html(heat_map.title)}</option>'
        groups[group] = groups.get(group, "") + option
    options = "".join(f'<optgroup label="{group}">{content}</optgroup>' for group, content in groups.items())
    return f'<label class="cxr-selector">Heat map <select aria-label="Heat map">{options}</select></label>'
