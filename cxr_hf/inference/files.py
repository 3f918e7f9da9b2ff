"""Batch file I/O: a threaded map over the input files, and PNG outputs in a directory tree that mirrors theirs."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path, PurePath

import cv2
import numpy as np

from ..models.preprocessing import to_uint8
from ..reading import NoPictureError, ReadError, Source, read_picture, walk
from ..reading.inputs import ImageInputs, create_sources
from ..utils.parallel import map_in_threads, track_progress

logger = logging.getLogger(__name__)

_MAX_STEM_BYTES = 210  # of the 255 that file systems allow, which leaves room for a number, a caption and the extension
_MAX_CAPTION_BYTES = 30


def map_files[Result](
    function: Callable[[Source], Result],
    inputs: ImageInputs,
    excluded_paths: Collection[Path] = (),
    show_progress: bool = True,
) -> Iterator[Result]:
    """One result for each of `walk_inputs`, in order.

    Args:
        show_progress: Whether a long run shows a progress bar, if stderr is a terminal.
    """
    results = map_in_threads(function, walk_inputs(inputs, excluded_paths))
    return track_progress(results, unit=" files") if show_progress else results


def walk_inputs(inputs: ImageInputs, excluded_paths: Collection[Path] = ()) -> Iterator[Source]:
    """One source per image file. Skipped files are logged.

    Args:
        excluded_paths: Resolved paths that are not inputs. The caller may add its outputs during the iteration.
    """

    def is_input(source: Source) -> bool:
        return not excluded_paths or Path(os.path.realpath(source.name)) not in excluded_paths

    return filter(is_input, walk(create_sources(inputs), _log_skipped_file))


def _log_skipped_file(name: str, reason: str) -> None:
    logger.warning("Skipped %r: %s", name, reason)


def convert_images(
    paths: Sequence[str | os.PathLike[str]], output_directory: Path, show_progress: bool = True
) -> Iterator[tuple[str, Path] | ReadError]:
    """Write each image as an 8-bit PNG, and yield its name and that path, or its error. DICOM reports are skipped."""

    def read_image(source: Source) -> tuple[str, np.ndarray] | ReadError:
        try:
            image = read_picture(source)
            return source.name, to_uint8(image.region.crop(image.pixels))  # a PNG cannot store the DICOM shutter
        except ReadError as error:
            return error

    writer = ImageWriter(output_directory, paths)
    for result in map_files(read_image, paths, writer.written_paths, show_progress):
        if isinstance(result, NoPictureError):
            _log_skipped_file(result.file, result.reason)
        elif isinstance(result, ReadError):
            yield result
        else:
            yield result[0], writer.write_image(*result)


def encode_png(image: np.ndarray) -> bytes:
    """`image` is 8-bit grayscale or RGB. No metadata is written."""
    _, encoded = cv2.imencode(".png", image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    return encoded.tobytes()


class ImageWriter:
    """Writes under `output_directory` at each input's path below the common parent of `input_paths`.

    Nothing is overwritten. The second of `a.dcm` and `a.jpg` becomes `a.jpg.png`, and a name that is still taken
    becomes `<stem>-2.png`, `<stem>-3.png` and so on.

    Attributes:
        written_paths: The resolved path of every file written, for `walk_inputs` to exclude.
    """

    def __init__(self, output_directory: Path, input_paths: Sequence[str | os.PathLike[str]]) -> None:
        self.output_directory = output_directory
        self.written_paths = set[Path]()
        self._input_root = Path(os.path.commonpath([_make_absolute(path) for path in input_paths] or [Path()]))
        self._attempt_counts = Counter[Path]()

    def write_image(self, input_name: str, image: np.ndarray) -> Path:
        """`input_name` is the `Source.name` of the file that `image` was made from."""
        relative_path = self._get_relative_path(input_name)
        directory = self.output_directory / relative_path.parent
        # DICOM files are often named by a UID, whose last part is no extension.
        is_uid = relative_path.suffix[1:].isdigit()
        stem = directory / _shorten_name(relative_path.name if is_uid else relative_path.stem)
        if stem in self._attempt_counts:
            stem = directory / _shorten_name(relative_path.name)
        return self.write_numbered(stem, image)

    def write_variant(self, path: Path, caption: str, image: np.ndarray) -> Path:
        """Write `<stem>-<caption>.png` beside `path`. `caption` may come from a model's config, so it is sanitized."""
        suffix = re.sub(r"[^\w-]", "_", caption).encode()[:_MAX_CAPTION_BYTES].decode(errors="ignore")
        return self.write_numbered(path.with_name(f"{path.stem}-{suffix}"), image)

    def write_numbered(self, stem: Path, image: np.ndarray) -> Path:
        """Write `<stem>.png`, or the first free numbered name."""
        stem.parent.mkdir(parents=True, exist_ok=True)
        content = encode_png(image)
        while True:
            self._attempt_counts[stem] += 1
            number = self._attempt_counts[stem]
            path = Path(f"{stem}.png" if number == 1 else f"{stem}-{number}.png")
            if _write_new_file(path, content):
                self.written_paths.add(path.resolve())
                return path

    def _get_relative_path(self, input_name: str) -> PurePath:
        path = _make_absolute(input_name)
        # A zip member's name may hold `..`, which must not lead out of the output directory.
        parts = [part for part in PurePath(os.path.relpath(path, self._input_root)).parts if part != ".."]
        *directories, name = parts or [path.name or "image"]
        # `a.zip/` becomes `a_zip/`, since the archive has that path if the output is beside it.
        directories = [f"{part[:-4]}_zip" if part.lower().endswith(".zip") else part for part in directories]
        return PurePath(*map(_shorten_name, directories), name)


def _make_absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (`resolve` would follow links, and lose the names as given)


def _shorten_name(name: str) -> str:
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_STEM_BYTES:
        return name
    return f"{encoded[: _MAX_STEM_BYTES - 9].decode(errors='ignore')}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def _write_new_file(path: Path, content: bytes) -> bool:
    """False if `path` exists. A failed write leaves no partial file."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    try:
        path.write_bytes(content)
    except BaseException:
        path.unlink()
        raise
    return True
