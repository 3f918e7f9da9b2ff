"""The inputs and outputs of a third-party model: a transformers classifier with its own processor, or a callable."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..models.preprocessing import PreprocessingConfig, to_uint8
from ..reading import Picture, ReadError, Source, read_picture
from ..reading.errors import ErrorCode
from ..reading.formats import HEADER_BYTES, Format, identify_format
from ..reading.image import downsample
from ..zoo.registry import ModelError
from .outputs import ModelOutput

MAX_ASPECT_RATIO = 20  # a processor that resizes the shorter side needs memory in proportion to it
PROBABILITY_TOLERANCE = 1e-2  # on the sum over the labels; it allows for half precision

_MIN_PROBABILITY = 1e-12  # keeps the logits finite


@dataclass(frozen=True, eq=False)
class EncodedImage(Picture):
    """A downsampled image, with the model input that was computed from it at full resolution."""

    encoded: Any = None


@dataclass(frozen=True, kw_only=True)
class ThirdPartyPreprocessing(PreprocessingConfig):
    """The model's own preprocessing, of the whole image. `crop_and_resize` serves only heat maps and audits.

    Attributes:
        transform: Maps one image of any size to the model's input.
        takes_pil_images: That image is a PIL image, and otherwise 2-D float32 in [0, 1].
    """

    transform: Callable[[Any], Any] = field(repr=False)
    takes_pil_images: bool = False

    def encode(self, image: np.ndarray) -> Any:
        return self.transform(Image.fromarray(to_uint8(image)) if self.takes_pil_images else image)

    def read_image(self, source: Source) -> EncodedImage:
        """Raises ReadError."""
        image = read_picture(source)  # also checks the size limits, before Pillow decodes the file
        if (ratio := max(image.pixels.shape) / min(image.pixels.shape)) > MAX_ASPECT_RATIO:
            reason = f"The image's aspect ratio is {ratio:.1f}, and the maximum is {MAX_ASPECT_RATIO}."
            raise ReadError(source.name, reason, ErrorCode.TOO_LARGE)
        original = _read_8_bit_image(source) if self.takes_pil_images else None
        encoded = self.encode(image.pixels.copy()) if original is None else self.transform(original)
        fields: dict[str, Any] = vars(image) | {"pixels": downsample(image.pixels, self.decode_size)}
        return EncodedImage(**fields, encoded=encoded)


def _read_8_bit_image(source: Source) -> Image.Image | None:
    """The image as a transformers pipeline reads it, or None where that fails or would clip the values."""
    if (samples := source.samples) is not None:
        return Image.fromarray(samples) if samples.dtype == np.uint8 and samples.shape[2:] in ((3,), (4,)) else None
    content = source.read()
    if identify_format(content[:HEADER_BYTES]) is not Format.DICOM:  # its preamble may be a TIFF header
        # Pillow's plugins have no common exception type, and the reader has decoded this file.
        with suppress(Exception), Image.open(io.BytesIO(content)) as image:
            if not image.mode.startswith(("I", "F")):
                return ImageOps.exif_transpose(image).convert("RGB")
    return None


def convert_probabilities(result: Any, image_count: int, label_count: int, finding_count: int) -> ModelOutput:
    """A callable's result to a batch of logits. NaN passes, and becomes that image's error. Raises ModelError."""
    probabilities = np.asarray(result.detach().cpu().double() if hasattr(result, "detach") else result, float)
    shape = image_count, label_count + finding_count
    if probabilities.shape != shape and (*probabilities.shape, 1) != shape:
        raise ModelError(f"function must return (images, labels + findings), {shape}, got {probabilities.shape}")
    probabilities = probabilities.reshape(shape)
    if (invalid_values := probabilities[(probabilities < 0) | (probabilities > 1)]).size:
        raise ModelError(f"function must return probabilities, not logits, got {invalid_values[0]:.3g}")
    labels, findings = np.split(probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY), [label_count], 1)
    sums = labels.sum(1)
    if label_count and (invalid_sums := sums[abs(sums - 1) > PROBABILITY_TOLERANCE]).size:
        message = f"the probabilities of labels must sum to 1, got {invalid_sums[0]:.3g}"
        raise ModelError(f"{message}: name independent outputs in findings")
    return ModelOutput(np.log(labels), None, np.log(findings / (1 - findings)) if finding_count else None)
