"""Locates the radiograph inside borders, letterboxing and screenshots."""

from typing import NamedTuple, Self

import cv2
import numpy as np

_MAX_THUMBNAIL_SIDE = 320
_MIN_LINE_SAMPLES = 64
# Intensities, as fractions of the image's range.
_NOISE_TOLERANCE = 0.01  # above JPEG's noise in a uniform area
_DRAWN_TOLERANCE = 0.003  # below one 8-bit level
_MAX_BLACK_LEVEL = 0.15
_MIN_WHITE_LEVEL = 0.97
_MAX_ANATOMY_GRADIENT = 0.25  # over 3 x 3 thumbnail pixels; text and icons are sharper
# A background with grain or a gradient is smooth along a row or column, and ends at a straight edge.
_MAX_BACKGROUND_GRADIENT = 0.03
_MIN_EDGE_CONTRAST = 0.05
_MIN_EDGE_LENGTH = 0.65  # as a fraction of the row or column
# The fraction of a row or column that has one shade.
_BORDER_UNIFORMITY = 0.98
_ANNOTATED_BORDER_UNIFORMITY = 0.5  # enough for a toolbar or a caption, if that shade begins abruptly
_MIN_UNIFORMITY_STEP = 0.45
_MIN_BLACK_UNIFORMITY_STEP = 0.65  # higher, since air begins almost as abruptly at the side of a body
_MIN_FLAT_LENGTH = 0.75
_MIN_FLAT_LINES = 0.05  # as a fraction of the rows or columns
_MIN_CONTENT_RANGE = 0.08  # of the image's intensities; a radiograph with less is stretched
_MIN_CONTENT_AREA = 0.1  # of the image; a smaller radiograph is searched for in a crop around it
_RINGING_PIXELS = 8  # how far JPEG's artefacts reach from an edge
_MAX_OUTSIDE_ANATOMY = 0.5  # relative to the inside; more means several radiographs, and none is chosen
# Radiographs have thin black margins of their own, which models are trained with.
_MIN_BLACK_BORDER_AREA = 0.09
_MIN_BORDER_AREA = 0.025


class Box(NamedTuple):
    """A rectangle, in fractions of an image's height and width. The default is the whole image."""

    top: float = 0.0
    left: float = 0.0
    bottom: float = 1.0
    right: float = 1.0

    def to_slices(self, height: int, width: int) -> tuple[slice, slice]:
        """The rows and columns of the box, at least one of each."""
        top, left = min(round(self.top * height), height - 1), min(round(self.left * width), width - 1)
        bottom, right = max(round(self.bottom * height), top + 1), max(round(self.right * width), left + 1)
        return slice(top, bottom), slice(left, right)

    def crop(self, image: np.ndarray) -> np.ndarray:
        return image[self.to_slices(*image.shape[:2])]

    def align(self, height: int, width: int) -> Self:
        """The box with its edges on the pixel grid that `crop` uses."""
        rows, columns = self.to_slices(height, width)
        return type(self)(rows.start / height, columns.start / width, rows.stop / height, columns.stop / width)

    def compose(self, inner: "Box") -> Self:
        """`inner`, which is relative to this box, as a box of the whole image."""
        height, width = self.bottom - self.top, self.right - self.left
        return type(self)(
            self.top + inner.top * height,
            self.left + inner.left * width,
            self.top + inner.bottom * height,
            self.left + inner.right * width,
        )


def locate_radiograph(image: np.ndarray) -> Box:
    """The box of the radiograph in a 2-D float32 `image`; the whole image if it has no border worth cropping.

    From the most anatomy-like part of a thumbnail, the box grows in each direction up to the first border line: a row
    or column of one shade, or the start of a toolbar or a smooth background. Its edges are refined at full resolution.
    """
    thumbnail, scale = _create_thumbnail(image)
    low, high, _, _ = cv2.minMaxLoc(thumbnail)
    if min(thumbnail.shape) < 16 or high == low or not _may_have_border(thumbnail, low, high):
        return Box()
    thumbnail = _stretch_content((thumbnail - low) / (high - low))
    levels = cv2.convertScaleAbs(thumbnail, alpha=255)
    gradient = cv2.morphologyEx(levels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    if (content_box := _find_small_content(gradient)) is not None:
        inner_box = locate_radiograph(content_box.crop(image))
        return Box() if inner_box == Box() else content_box.align(*image.shape).compose(inner_box)
    is_anatomy = (
        (gradient > int(255 * _MAX_BACKGROUND_GRADIENT)) & (gradient < int(255 * _MAX_ANATOMY_GRADIENT))
    ).view(np.uint8)
    y, x = _find_seed(is_anatomy)
    rows, columns = _grow_box(thumbnail, y, x, _NOISE_TOLERANCE)
    if not _is_worth_cropping(thumbnail, rows, columns):
        return Box()
    # A drawn border has no noise, which tells it from the radiograph's own thin margin.
    outer_box = _grow_box(thumbnail, y, x, _DRAWN_TOLERANCE)
    has_thin_margin = thumbnail[rows, columns].size > (1 - _MIN_BLACK_BORDER_AREA) * thumbnail[outer_box].size
    if has_thin_margin and _is_worth_cropping(thumbnail, *outer_box):
        rows, columns = outer_box
    if _has_second_radiograph(is_anatomy, rows, columns):
        return Box()
    top, bottom = _refine_edges(image[:, columns.start * scale : columns.stop * scale], rows, scale)
    left, right = _refine_edges(image[top:bottom].T, columns, scale)
    height, width = image.shape
    return Box(top / height, left / width, bottom / height, right / width)


def _may_have_border(thumbnail: np.ndarray, low: float, high: float) -> bool:
    """A quick test that spares most radiographs the search. `low` and `high` are the extremes of `thumbnail`."""
    step, intensity_range = max(min(thumbnail.shape) // 32, 1), high - low
    grid = np.ascontiguousarray(thumbnail[::step, ::step])
    for lines, outer_lines in ((grid, thumbnail[[0, -1], ::step]), (grid.T, thumbnail[::step, [0, -1]].T)):
        differences = np.abs(np.diff(outer_lines)).max(1) / intensity_range
        if differences.min() <= _DRAWN_TOLERANCE or differences.max() <= _MAX_BACKGROUND_GRADIENT:
            return True  # a drawn border on one side, or a background on two opposite sides
        is_flat = np.abs(np.diff(lines)) <= _DRAWN_TOLERANCE * intensity_range
        if np.count_nonzero(is_flat.sum(1) >= _MIN_FLAT_LENGTH * is_flat.shape[1]) >= _MIN_FLAT_LINES * len(lines):
            return True  # the panels of a screenshot
    return False


def _stretch_content(thumbnail: np.ndarray) -> np.ndarray:
    """Restore the contrast of a radiograph whose border lies far outside its range, as 65535 does for 12 bits."""
    grid = thumbnail[::8, ::8]
    is_extreme = (grid == 0) | (grid == 1)
    samples = np.unique(grid[~is_extreme])  # so that a large area of one shade counts once
    if is_extreme.mean() < _MIN_BORDER_AREA or not len(samples):
        return thumbnail
    low, high = samples[len(samples) // 10], samples[len(samples) * 9 // 10]
    if not 0 < high - low < _MIN_CONTENT_RANGE:
        return thumbnail
    return ((thumbnail - low) / (2 * (high - low)) + 0.25).clip(0, 1)


def _find_small_content(gradient: np.ndarray) -> Box | None:
    """A box with a margin around all that is not uniform, if that is too small a part of the thumbnail to analyse."""
    height, width = gradient.shape
    x, y, content_width, content_height = cv2.boundingRect((gradient > int(255 * _NOISE_TOLERANCE)).view(np.uint8))
    if not 0 < content_width * content_height < _MIN_CONTENT_AREA * gradient.size:
        return None
    top, left = max(y - content_height / 4, 0), max(x - content_width / 4, 0)
    bottom, right = min(y + 1.25 * content_height, height), min(x + 1.25 * content_width, width)
    return Box(top / height, left / width, bottom / height, right / width)


def _find_seed(is_anatomy: np.ndarray) -> tuple[int, int]:
    """The y and x around which `is_anatomy` is densest."""
    window = min(is_anatomy.shape) // 6
    density = cv2.boxFilter(is_anatomy[::2, ::2], cv2.CV_32F, (window, window), borderType=cv2.BORDER_CONSTANT)
    x, y = cv2.minMaxLoc(density)[3]
    return 2 * y, 2 * x


def _is_worth_cropping(thumbnail: np.ndarray, rows: slice, columns: slice) -> bool:
    inside = thumbnail[rows, columns]
    border_size = thumbnail.size - inside.size
    if border_size < _MIN_BORDER_AREA * thumbnail.size:
        return False
    black_count = np.count_nonzero(thumbnail < _MAX_BLACK_LEVEL) - np.count_nonzero(inside < _MAX_BLACK_LEVEL)
    return bool(black_count < border_size / 2 or border_size >= _MIN_BLACK_BORDER_AREA * thumbnail.size)


def _has_second_radiograph(is_anatomy: np.ndarray, rows: slice, columns: slice) -> bool:
    """Whether a connected area of anatomy outside the box rivals the largest inside. A viewer's previews do not."""
    anatomy = cv2.morphologyEx(is_anatomy, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))

    def get_largest_area(mask: np.ndarray) -> int:
        return int(cv2.connectedComponentsWithStats(mask)[2][1:, cv2.CC_STAT_AREA].max(initial=0))

    inside_area = get_largest_area(anatomy[rows, columns])
    anatomy[rows, columns] = 0
    return get_largest_area(anatomy) >= _MAX_OUTSIDE_ANATOMY * inside_area


def _create_thumbnail(image: np.ndarray) -> tuple[np.ndarray, int]:
    """`image` halved until it is small, and the factor. Halving is OpenCV's fastest area resampling."""
    scale = 1
    while max(image.shape) > _MAX_THUMBNAIL_SIDE and min(image.shape) > 1:
        height, width = image.shape[0] // 2, image.shape[1] // 2
        image = cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
        scale *= 2
    return image, scale


def _grow_box(thumbnail: np.ndarray, y: int, x: int, tolerance: float) -> tuple[slice, slice]:
    """The rows and columns between the border lines that are nearest to (`y`, `x`)."""
    radius = min(thumbnail.shape) // 9
    rows, columns = slice(0, 0), slice(max(x - radius, 0), x + radius + 1)
    # Over a short span, saturated tissue passes for a border, so each pass uses the longer span of the last.
    for _ in range(3):
        previous_rows, rows = rows, _find_extent(thumbnail[:, columns], y, tolerance)
        if rows == previous_rows:
            break
        columns = _find_extent(thumbnail[rows].T, x, tolerance)
        if thumbnail[rows, columns].size == thumbnail.size:
            break
    return rows, columns


def _find_extent(lines: np.ndarray, seed_index: int, tolerance: float) -> slice:
    """The run of `lines` around `seed_index` that holds no border line."""
    line_count, span = lines.shape
    inset = span // 32  # the ends may overlap the neighbouring border
    # (samples, lines), since NumPy reduces fastest over the first axis.
    samples = np.ascontiguousarray(lines[:, inset : span - inset : max(span // _MIN_LINE_SAMPLES, 1)].T)
    indices = np.arange(line_count)
    inner_samples = samples.take(indices + 2 * np.sign(seed_index - indices), 1, mode="clip")
    subset = np.sort(samples[:: max(len(samples) // 15, 1)], 0)
    shades = subset[len(subset) // 2]

    def compute_fraction(mask: np.ndarray) -> np.ndarray:
        return mask.sum(0, dtype=np.uint16) / len(mask)

    is_saturated = (shades < _MAX_BLACK_LEVEL) | (shades > _MIN_WHITE_LEVEL)  # in between, tissue can be almost uniform
    tolerances = np.where(is_saturated, np.float32(tolerance), np.float32(_DRAWN_TOLERANCE))
    uniformity = compute_fraction(np.abs(samples - shades) <= tolerances)
    uniformity_step = uniformity - compute_fraction(np.abs(inner_samples - shades) <= 3 * _NOISE_TOLERANCE)
    min_step = np.where(shades < _NOISE_TOLERANCE, _MIN_BLACK_UNIFORMITY_STEP, _MIN_UNIFORMITY_STEP)
    is_toolbar = (uniformity >= _ANNOTATED_BORDER_UNIFORMITY) & (uniformity_step >= min_step)
    is_smooth = np.abs(samples[1:] - samples[:-1]).max(0, initial=0) <= _MAX_BACKGROUND_GRADIENT
    is_edge = compute_fraction(np.abs(samples - inner_samples) > _MIN_EDGE_CONTRAST) >= _MIN_EDGE_LENGTH
    is_background = is_smooth & is_edge
    for index in indices[is_background]:  # few, and a background goes on where a stripe does not
        beyond = samples[:, max(index - 3, 0) : index + 1] if index < seed_index else samples[:, index : index + 4]
        is_background[index] = np.median(np.ptp(beyond, axis=1)) <= _MAX_BACKGROUND_GRADIENT
    borders = indices[(uniformity >= _BORDER_UNIFORMITY) | is_toolbar | is_background]
    before, after = borders[borders < seed_index - 2], borders[borders > seed_index + 2]
    return slice(int(before.max(initial=-1)) + 1, int(after.min(initial=line_count)))


def _refine_edges(lines: np.ndarray, extent: slice, scale: int) -> tuple[int, int]:
    """The start and stop in full-resolution `lines` of an `extent` that was found at 1 / `scale`."""
    length = (extent.stop - extent.start) * scale

    def count_border_lines(inward: np.ndarray, estimate: int) -> int:
        if estimate < scale:
            return 0
        nearby = inward[estimate - 1 : estimate + min(2 * scale + _RINGING_PIXELS, length // 3)]
        deviation = np.abs(nearby - np.median(nearby[0])).mean(1)
        return estimate - 1 + int((deviation >= deviation.max() / 2).argmax())

    return (
        count_border_lines(lines, extent.start * scale),
        len(lines) - count_border_lines(lines[::-1], len(lines) - extent.stop * scale),
    )
