"""Entry points: decode a file of any supported format, and optionally crop it for a model."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ..models.localization import Box, locate_radiograph
from ..models.preprocessing import PreprocessingConfig
from .decoders import DECODERS
from .errors import ErrorCode, ReadError, wrap_read_errors
from .formats import HEADER_BYTES, UNSUPPORTED_FORMAT_MESSAGES, Format, identify_format
from .image import Picture, downsample, render_array, render_samples, rescale_intensity
from .inputs import ImageInput, create_source
from .source import Source

MIN_OVERSAMPLING = 1.5  # times the model's input size; a smaller crop of a reduced image is decoded again in full
MIN_CONTRAST = 0.04  # standard deviation; a crop with less had its intensity range set by the border


def read_xray(image: ImageInput) -> np.ndarray:
    """Return the image at full resolution, as 2-D float32 in [0, 1] with MONOCHROME2 polarity.

    Args:
        image: A path, bytes, an open file, an array, a PIL image, a pydicom dataset or a `datasets` image cell.

    Raises:
        ReadError: If the file cannot be read or decoded.
    """
    return read_picture(image).pixels


def read_picture(source: ImageInput, min_side: int | None = None) -> Picture:
    """Decode a file of any supported format.

    Args:
        source: What `read_xray` takes, or a source from `walk`.
        min_side: If given, a large image is downsampled, which is faster. The result is antialiased, keeps its
            aspect ratio, and has no side below `min_side`.

    Raises:
        ReadError: If the file cannot be read or decoded.
    """
    if min_side is not None and min_side < 1:
        raise ValueError(f"min_side must be at least 1, got {min_side}.")
    source = create_source(source)
    if source.samples is not None:
        with wrap_read_errors(source.name, "array"):
            return render_array(source.samples, min_side)
    data = source.read()
    if not data:
        raise ReadError(source.name, "The file is empty.", ErrorCode.EMPTY_FILE)
    file_format = identify_format(data[:HEADER_BYTES])
    if file_format is None:
        reason = "The file is corrupt or is not an image: it has no DICOM, PNG, JPEG, TIFF or other known header."
        raise ReadError(source.name, reason, ErrorCode.UNKNOWN_FORMAT)
    if file_format is Format.ZIP:
        reason = "The file is a zip or an Office document, not a single image."
        raise ReadError(source.name, reason, ErrorCode.UNSUPPORTED_FORMAT)
    if file_format in UNSUPPORTED_FORMAT_MESSAGES:
        raise ReadError(source.name, UNSUPPORTED_FORMAT_MESSAGES[file_format], ErrorCode.UNSUPPORTED_FORMAT)

    with wrap_read_errors(source.name, f"{file_format} file"):
        if file_format is Format.DICOM:
            from .dicom import read_dicom  # pydicom is slow to import.

            return read_dicom(data, min_side)
        decoded = DECODERS[file_format](data, min_side)
        return render_samples(decoded.samples, min_side, decoded.orientation)


def read_patient_digest(source: Source) -> bytes:
    """Return a hash of the DICOM PatientID. It is empty for other formats and for an absent or placeholder ID.

    Raises:
        ReadError: If `source` cannot be read, or its DICOM header is corrupt.
    """
    if identify_format(source.read(HEADER_BYTES)) is not Format.DICOM:
        return b""
    from .dicom import compute_patient_digest

    with wrap_read_errors(source.name, "DICOM file"):
        return compute_patient_digest(source.read())


def read_tags(source: Source, keywords: Iterable[str]) -> dict[str, str]:
    """Return the uppercase text of each DICOM tag in `keywords`, or "" if it is absent. Other formats give {}.

    Raises:
        ReadError: If `source` cannot be read, or its DICOM header is corrupt.
    """
    if identify_format(source.read(HEADER_BYTES)) is not Format.DICOM:
        return {}
    from .dicom_header import parse_tags

    with wrap_read_errors(source.name, "DICOM file"):
        tags = parse_tags(source.read())
    return {keyword: tags.get_text(keyword) for keyword in keywords}


def read_radiograph(source: ImageInput, preprocessing: PreprocessingConfig) -> Picture:
    """Read an image for training, evaluation or inference: cropped and downsampled as `preprocessing` specifies.

    Raises:
        ReadError: If the file cannot be read or decoded.
    """
    return _load_radiograph(partial(read_picture, create_source(source)), preprocessing)


def convert_radiograph(samples: np.ndarray, preprocessing: PreprocessingConfig) -> Picture:
    """Like `read_radiograph`, for a grayscale, RGB or RGBA array."""
    return _load_radiograph(partial(render_array, samples), preprocessing)


def locate_in_region(image: Picture) -> Box:
    """Return the radiograph's bounding box, searching only `image.region`."""
    return image.region.align(*image.pixels.shape).compose(locate_radiograph(image.region.crop(image.pixels)))


def _load_radiograph(decode: Callable[[int | None], Picture], preprocessing: PreprocessingConfig) -> Picture:
    image = decode(None if preprocessing.exact else preprocessing.decode_size)
    box = locate_in_region(image) if preprocessing.crop_borders else Box()
    if box != Box():
        may_be_reduced = not preprocessing.exact and min(image.pixels.shape) >= preprocessing.decode_size
        crop = box.crop(image.pixels)
        # Downsampling blends the border into the edge, which dominates a radiograph of much lower contrast.
        if may_be_reduced and (min(crop.shape) < MIN_OVERSAMPLING * preprocessing.image_size or _is_low_contrast(crop)):
            image = decode(None)
            box = locate_in_region(image)
        image = _crop_image(image, box)
    return replace(image, pixels=downsample(image.pixels, preprocessing.decode_size))


def _is_low_contrast(pixels: np.ndarray) -> bool:
    sample = pixels[1:-1:4, 1:-1:4]
    return bool(sample.size and sample.std() < MIN_CONTRAST)


def _crop_image(image: Picture, box: Box) -> Picture:
    if box == Box():
        return image
    pixels = box.crop(image.pixels).copy()  # A view would keep the border, and any text on it, in memory.
    if _is_low_contrast(pixels):
        pixels = rescale_intensity(pixels, float(pixels.min()), float(pixels.max()))
    thumbnail = None if image.rgb_thumbnail is None else box.crop(image.rgb_thumbnail).copy()
    top, left, bottom, right = (round(100 * edge) for edge in box)
    correction = f"cropped to {left}-{right}% of the width and {top}-{bottom}% of the height"
    return Picture(pixels, image.objection, thumbnail, corrections=(*image.corrections, correction))
