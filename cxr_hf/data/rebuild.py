"""Rebuilds the training dataset from its original downloads and `manifest.csv.gz`, whose schema this module owns."""

import csv
import io
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
from PIL import Image

from ..reading.errors import ReadError, wrap_read_errors
from ..reading.source import create_file_source
from ..utils.directories import create_output_directory
from ..utils.parallel import map_in_threads, track_progress
from ..utils.tables import Cell, Table
from .downloads import DOWNLOADS, MASK_DOWNLOAD, Download, DownloadIndex, index_downloads
from .duplicates import compute_descriptor

type Row = dict[str, Any]

MANIFEST_PATH = Path(__file__).with_name("manifest.csv.gz")
XRAYS_NAME = "xrays"
NOT_FRONTAL_NAME = "not-frontal.parquet"
PROBLEMS_NAME = "problems.csv"
# The report's rows beside those of the sources.
NOT_FRONTAL = "not-frontal"
LUNG_MASKS = "lung masks"

_IMAGE_SIZE = (224, 224)
_ROW_GROUP_SIZE = 512
_HASH_BIT_COUNT = 64
_MAX_HASH_DISTANCE = 16  # resampling and JPEG flip a few bits; unrelated images differ in about half
_V7_LUNG_VALUE = 255  # 127 is V7's "Ignore" class: devices and lettering
_PART_DOWNLOADS = {**DOWNLOADS, NOT_FRONTAL: DOWNLOADS["cohen"], LUNG_MASKS: MASK_DOWNLOAD}

_TEXT, _NUMBER, _IMAGE = datasets.Value("string"), datasets.Value("float32"), datasets.Image()
_XRAY_SCHEMA = datasets.Features(
    id=_TEXT,
    image=_IMAGE,
    label=_TEXT,
    abnormal=_NUMBER,
    findings=_TEXT,
    source=_TEXT,
    group=_TEXT,
    age=_NUMBER,
    sex=_TEXT,
    view=_TEXT,
    lung_mask=_IMAGE,
    licence=_TEXT,
).arrow_schema
_NOT_FRONTAL_SCHEMA = datasets.Features(id=_TEXT, image=_IMAGE, kind=_TEXT, group=_TEXT, licence=_TEXT).arrow_schema


class FileStatus(StrEnum):
    OK = "ok"
    MISMATCHED = "mismatched"  # written, although its perceptual hash is not the manifest's
    MISSING = "missing"
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class _Conversion:
    """One image or mask. `cell` is the value of its `datasets.Image` column."""

    status: FileStatus
    file: str
    cell: Row | None = None
    reason: str = ""


@dataclass
class BuildReport:
    """What `build_dataset` wrote.

    Attributes:
        counts: By part: a source, `NOT_FRONTAL`, or `LUNG_MASKS`, which counts the masks of written images only.
        listing_errors: The directories that could not be searched.
        first_read_error: The first unreadable file and the reason, if any.
    """

    counts: dict[str, Counter[FileStatus]] = field(default_factory=lambda: defaultdict(Counter))
    listing_errors: list[OSError] = field(default_factory=list)
    first_read_error: str = ""

    def get_total(self, *statuses: FileStatus) -> int:
        return sum(counts[status] for counts in self.counts.values() for status in statuses)

    def to_table(self) -> Table:
        rows: list[list[Cell]] = [
            [part, counts.total(), *(counts[status] for status in FileStatus)] for part, counts in self.counts.items()
        ]
        return Table(["Source", "Expected", "OK", "Mismatched", "Missing", "Unreadable"], rows)

    def describe_missing_downloads(self) -> list[str]:
        """A message for each download with missing files, which gives its address and its layout."""
        parts_by_download = defaultdict(list)
        for part, counts in self.counts.items():
            if counts[FileStatus.MISSING]:
                parts_by_download[_PART_DOWNLOADS[part]].append(part)
        return [f"Cannot list {error.filename}: {error.strerror}" for error in self.listing_errors] + [
            f"{', '.join(parts)}: download {download.url} and unpack it below --sources, with paths such as"
            f" {download.example_path}. {download.note}".rstrip()
            for download, parts in parts_by_download.items()
        ]


def read_manifest() -> pa.Table:
    """The columns are described in docs/data.md. An empty cell is null."""
    types = dict.fromkeys(["file", "mask_file", "hash", "kind", "split"], pa.string())
    types |= {column.name: column.type for column in _XRAY_SCHEMA}
    options = pyarrow.csv.ConvertOptions(column_types=types, null_values=[""], strings_can_be_null=True)
    return pyarrow.csv.read_csv(MANIFEST_PATH, convert_options=options)


def compute_perceptual_hash(image: np.ndarray) -> str:
    """The signs of 64 coefficients of the near-duplicate descriptor, in hexadecimal. `image` is 2-D uint8."""
    descriptor = compute_descriptor(image.astype(np.float32) / 255)
    return np.packbits(descriptor[:: len(descriptor) // _HASH_BIT_COUNT][:_HASH_BIT_COUNT] > 0).tobytes().hex()


def build_dataset(
    sources_directory: str | os.PathLike[str], output_directory: str | os.PathLike[str], manifest: pa.Table
) -> BuildReport:
    """Write the rows of `manifest` whose images are below `sources_directory`, atomically.

    Raises:
        FileExistsError: If `output_directory` is not empty.
        NotADirectoryError: If `sources_directory` is not a directory.
        FileNotFoundError: If it has no readable image of the manifest.
    """
    sources_directory = Path(sources_directory).expanduser()
    if not sources_directory.is_dir():
        raise NotADirectoryError(f"--sources must be a directory of unpacked downloads, got {sources_directory}")
    with create_output_directory(output_directory) as staging_directory:
        index = index_downloads(sources_directory)
        report = BuildReport(listing_errors=index.errors)
        (staging_directory / XRAYS_NAME).mkdir()
        with (staging_directory / PROBLEMS_NAME).open("w", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["id", "source", "status", "file", "reason"])
            present_sources = _find_present_sources(index, manifest)
            for part, path, schema, rows in _split_manifest(manifest):
                if rows["source"][0].as_py() not in present_sources:  # one message, and no rows in problems.csv
                    report.counts[part][FileStatus.MISSING] += len(rows)
                    continue
                converted = map_in_threads(partial(_convert_row, index, part), _iterate_rows(rows))
                converted = track_progress(converted, path.stem, len(rows))
                _write_parquet(staging_directory / path, schema, _record_outcomes(converted, report, writer))
        if not report.get_total(FileStatus.OK, FileStatus.MISMATCHED):
            summary = f"{sources_directory} has no readable image of the dataset. {report.first_read_error}".rstrip()
            raise FileNotFoundError("\n".join([summary, *report.describe_missing_downloads()]))
    if LUNG_MASKS in report.counts:
        report.counts[LUNG_MASKS] = report.counts.pop(LUNG_MASKS)  # the last row
    return report


def _split_manifest(manifest: pa.Table) -> Iterator[tuple[str, Path, pa.Schema, pa.Table]]:
    """The part, the relative path, the schema and the rows of each output file."""
    for keys in manifest.group_by(["source", "split"], use_threads=False).aggregate([]).to_pylist():
        source, split = keys["source"], keys["split"]
        if split:
            rows = manifest.filter((pc.field("source") == source) & (pc.field("split") == split))
            yield source, Path(XRAYS_NAME, f"{split}-{source}.parquet"), _XRAY_SCHEMA, rows
    if rows := manifest.filter(pc.field("split").is_null()):
        yield NOT_FRONTAL, Path(NOT_FRONTAL_NAME), _NOT_FRONTAL_SCHEMA, rows


def _iterate_rows(rows: pa.Table) -> Iterator[Row]:
    return chain.from_iterable(batch.to_pylist() for batch in rows.to_batches(_ROW_GROUP_SIZE))


def _get_file_name(row: Row) -> str:
    """The name of a manifest row's image in its download."""
    return row["file"] or f"{row['id'].partition('/')[2]}.png"


def _find_present_sources(index: DownloadIndex, manifest: pa.Table) -> set[str]:
    rows = _iterate_rows(manifest.select(["id", "source", "file"]))
    return {row["source"] for row in rows if index.get_paths(DOWNLOADS[row["source"]], _get_file_name(row))}


def _convert_row(index: DownloadIndex, part: str, row: Row) -> tuple[Row, dict[str, _Conversion]]:
    """The row with its image cells, and the outcome for each part that it belongs to."""
    download = DOWNLOADS[row["source"]]
    image = _convert_best_copy(index, download, _get_file_name(row), partial(_convert_image, download, row["hash"]))
    if not (image.cell and row["mask_file"]):
        return {**row, "image": image.cell}, {part: image}
    mask = _convert_best_copy(index, MASK_DOWNLOAD, row["mask_file"], _convert_mask)
    return {**row, "image": image.cell, "lung_mask": mask.cell}, {part: image, LUNG_MASKS: mask}


def _convert_best_copy(
    index: DownloadIndex, download: Download, file_name: str, convert: Callable[[Path], _Conversion]
) -> _Conversion:
    """The largest copy with the best status, so that an original wins over a resized copy of it."""
    conversions = []
    paths = index.get_paths(download, file_name)
    for path in sorted(paths, key=lambda path: -path.stat().st_size if path.exists() else 0):
        try:
            conversions.append(convert(path))
        except ReadError as error:
            conversions.append(_Conversion(FileStatus.UNREADABLE, str(path), reason=error.reason))
        if conversions[-1].status is FileStatus.OK:
            return conversions[-1]
    return max(conversions, key=lambda item: bool(item.cell), default=_Conversion(FileStatus.MISSING, file_name))


def _read_grayscale(path: Path) -> Image.Image:
    """With Pillow's own conversion, as the stored images were. `read_picture` would give other pixel values."""
    content = create_file_source(path).read()
    with wrap_read_errors(str(path), "image"), Image.open(io.BytesIO(content), formats=["PNG", "JPEG"]) as image:
        return image.convert("L")


def _encode_cell(image: Image.Image, image_format: str, **options: Any) -> Row:
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return {"bytes": buffer.getvalue(), "path": None}


def _convert_image(download: Download, expected_hash: str, path: Path) -> _Conversion:
    image = _read_grayscale(path).resize(_IMAGE_SIZE, download.resampling)
    cell = _encode_cell(image, "JPEG", quality=download.jpeg_quality)
    distance = (int(compute_perceptual_hash(np.asarray(image)), 16) ^ int(expected_hash, 16)).bit_count()
    if distance <= _MAX_HASH_DISTANCE:
        return _Conversion(FileStatus.OK, str(path), cell)
    reason = f"Its perceptual hash differs from the manifest's in {distance} of {_HASH_BIT_COUNT} bits."
    return _Conversion(FileStatus.MISMATCHED, str(path), cell, reason)


def _convert_mask(path: Path) -> _Conversion:
    lungs = _read_grayscale(path).point(lambda value: 255 * (value == _V7_LUNG_VALUE))
    mask = lungs.resize(_IMAGE_SIZE, MASK_DOWNLOAD.resampling).convert("1", dither=Image.Dither.NONE)
    return _Conversion(FileStatus.OK, str(path), _encode_cell(mask, "PNG"))


def _record_outcomes(
    converted: Iterable[tuple[Row, dict[str, _Conversion]]], report: BuildReport, problem_writer: Any
) -> Iterator[Row]:
    """Count each outcome, write each problem, and yield the rows that have an image."""
    for row, conversions in converted:
        for part, conversion in conversions.items():
            report.counts[part][conversion.status] += 1
            if conversion.status is not FileStatus.OK:
                problem_writer.writerow([row["id"], part, conversion.status, conversion.file, conversion.reason])
            if conversion.status is FileStatus.UNREADABLE and not report.first_read_error:
                report.first_read_error = f"{conversion.file}: {conversion.reason}"
        if row["image"]:
            yield row


def _write_parquet(path: Path, schema: pa.Schema, rows: Iterable[Row]) -> None:
    """Holds one row group in memory. Without rows there is no file, since `datasets` rejects an empty one."""
    with ExitStack() as stack:
        writer = None
        for batch in batched(rows, _ROW_GROUP_SIZE, strict=False):
            writer = writer or stack.enter_context(pq.ParquetWriter(path, schema))
            writer.write_table(pa.Table.from_pylist(list(batch), schema))
