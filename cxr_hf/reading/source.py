"""Lazily read inputs, and the expansion of directories and zips into them."""

# pathlib would normalize the names that the user typed, so the walk uses os.path.
# ruff: noqa: PTH110, PTH112, PTH113, PTH118, PTH119, PTH208

import io
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import numpy as np

from . import errors
from .errors import ContentError, ErrorCode, ReadError, check_limit, wrap_read_errors
from .formats import (
    HEADER_BYTES,
    UNSUPPORTED_FORMAT_MESSAGES,
    Format,
    identify_format,
    is_dicomdir,
    may_be_corrupt_image,
)

type SkipCallback = Callable[[str, str], None]  # (name, reason)

MACOS_METADATA = "macOS metadata"  # the skip reason of the files that Finder adds to a directory or zip

_ZIP_UTF8_FLAG = 0x800
# Office and OpenDocument files, e-books and Java programs are zips that contain one of these.
_DOCUMENT_MEMBERS = {"[Content_Types].xml", "mimetype", "META-INF/MANIFEST.MF"}


@dataclass(frozen=True)
class Source:
    """A named input on disk, in a zip or in memory. It holds no file descriptor, and any thread may read it.

    Attributes:
        path: The file that `fetch` reads, if it is on disk.
        samples: An image that is already decoded, with channels last. Such a source has no bytes.
    """

    name: str
    fetch: Callable[[int | None], bytes] = field(repr=False, compare=False)
    path: Path | None = None
    samples: np.ndarray | None = field(default=None, repr=False, compare=False)

    def read(self, count: int | None = None) -> bytes:
        """Return the first `count` bytes, or the whole file. Raises `ReadError` on failure."""
        with wrap_read_errors(self.name):
            return self.fetch(count)


def create_file_source(path: str | os.PathLike[str], name: str | None = None) -> Source:
    """`name` replaces `path` in results and errors."""
    return Source(name or os.fspath(path), partial(_read_file, Path(path)), Path(path))


def create_memory_source(name: str, content: bytes) -> Source:
    return Source(name, lambda count: content[:count])


def create_failed_source(error: ReadError) -> Source:
    """Return a source that raises an error equal to `error` when it is read."""
    code, reason = error.code, error.reason  # `error` itself would keep its traceback's frames alive.

    def raise_error(count: int | None) -> bytes:
        raise ContentError(code, reason)

    return Source(error.file, raise_error)


def _read_file(path: Path, count: int | None) -> bytes:
    status = path.stat()
    if stat.S_ISDIR(status.st_mode):
        raise ContentError(ErrorCode.NOT_A_FILE, "The path is a directory, not an image file.")
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would block.
        raise ContentError(ErrorCode.NOT_A_FILE, "The path is a pipe, socket or device, not a regular file.")
    if count is None:
        count = status.st_size
        check_limit("file", count, errors.MAX_FILE_BYTES, "bytes")
    with path.open("rb") as file:
        return file.read(count)


@dataclass(frozen=True)
class _WalkOptions:
    on_skip: SkipCallback
    include_suffixes: tuple[str, ...]


def walk(
    paths: Iterable[str | os.PathLike[str] | Source],
    on_skip: SkipCallback | None = None,
    include_suffixes: tuple[str, ...] = (),
) -> Iterator[Source]:
    """Lazily yield a source for each image under `paths`.

    Every path yields at least one source. An invalid path yields a source that raises `ReadError` when it is read.

    Args:
        paths: Files, directories and zips, visited in this order. Their contents are visited in sorted order.
        on_skip: Called with the name and the reason for each non-image file inside a directory or zip.
        include_suffixes: Lowercase suffixes of files that are yielded whatever their content, such as label tables.
    """
    options = _WalkOptions(on_skip or (lambda name, reason: None), include_suffixes)
    for path in paths:
        source = path if isinstance(path, Source) else create_file_source(path)
        if source.path and source.name and os.path.isdir(source.path):
            container, sources = "directory", _walk_directory(source.name, options)
        elif not source.name.lower().endswith(include_suffixes) and _is_zip(source):
            container, sources = "file", _walk_zip(source, options, 1, _ZipTotals())
        else:
            yield source
            continue
        error = ReadError(source.name, f"The {container} contains no image.", ErrorCode.NO_IMAGES)
        yield next(sources, create_failed_source(error))
        yield from sources


def walk_directory_entry(
    source: Source, on_skip: SkipCallback, include_suffixes: tuple[str, ...] = ()
) -> Iterator[Source]:
    """As `walk`, for one file of a directory that the caller has listed: it is skipped unless it holds an image."""
    return _filter_file(source, "", _WalkOptions(on_skip, include_suffixes), 0, _ZipTotals())


def _is_zip(source: Source) -> bool:
    try:
        return identify_format(source.read(HEADER_BYTES)) is Format.ZIP
    except ReadError:  # The caller gets the same error when it reads the source.
        return False


def _walk_directory(root: str, options: _WalkOptions) -> Iterator[Source]:
    stack = [root]
    visited = set()
    while stack:
        path = stack.pop()
        if os.path.basename(path) == "__MACOSX":
            options.on_skip(path, MACOS_METADATA)
        elif os.path.isfile(path) or not os.path.exists(path):  # A broken link is an error, not a skip.
            yield from _filter_file(create_file_source(path), root, options, 0, _ZipTotals())
        elif not os.path.isdir(path):
            options.on_skip(path, "not a regular file")
        elif (real_path := os.path.realpath(path)) in visited:
            options.on_skip(path, "a directory already visited through a link")
        else:
            visited.add(real_path)
            try:
                with wrap_read_errors(path):
                    stack += [os.path.join(path, name) for name in sorted(os.listdir(path), reverse=True)]
            except ReadError as error:
                yield create_failed_source(error)


def _walk_zip(source: Source, options: _WalkOptions, depth: int, totals: _ZipTotals) -> Iterator[Source]:
    try:
        with wrap_read_errors(source.name, "zip"):
            members = _list_zip_members(source, depth, totals)
    except ReadError as error:
        yield create_failed_source(error)
        return
    if members is None:
        options.on_skip(source.name, "a document or a program")
        return
    for member in members:
        yield from _filter_file(member, source.name, options, depth, totals)


def _filter_file(source: Source, root: str, options: _WalkOptions, depth: int, totals: _ZipTotals) -> Iterator[Source]:
    """Yield, expand or skip a file in the directory or zip `root`. `depth` is the number of zips around the file."""
    path = PurePosixPath(source.name.removeprefix(root).replace("\\", "/").lower())
    if path.name.startswith("._") or path.name == ".ds_store" or "__macosx" in path.parts:
        options.on_skip(source.name, MACOS_METADATA)
        return
    if path.name.endswith(options.include_suffixes):
        yield source
        return
    try:
        header = source.read(HEADER_BYTES)
    except ReadError as error:
        yield create_failed_source(error)
        return
    file_format = identify_format(header)
    if path.name == "dicomdir" or is_dicomdir(header):
        options.on_skip(source.name, "a DICOMDIR index")
    elif file_format is Format.ZIP:
        yield from _walk_zip(source, options, depth + 1, totals)
    elif file_format is Format.PDF:  # Usually a report or a manual, which must not fail the batch.
        options.on_skip(source.name, UNSUPPORTED_FORMAT_MESSAGES[file_format])
    elif file_format or may_be_corrupt_image(path, header):
        yield source
    else:
        options.on_skip(source.name, "not an image")


@dataclass
class _ZipTotals:
    """Running totals of a zip and the zips nested in it, which share one set of limits."""

    entry_count: int = 0
    unpacked_bytes: int = 0


class _ZipStream(io.RawIOBase):
    """A seekable stream that opens its file for each read, so that sources from many zips hold no descriptors.

    ZipFile(path) would keep its file open (test_sources_from_zips_hold_no_file_descriptors).
    """

    def __init__(self, open_file: Callable[[], BinaryIO], size: int) -> None:
        self._open_file = open_file
        self._size = size
        self._position = 0
        self.is_reading_index = True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(origin + offset, 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self.is_reading_index:  # zipfile loads the central directory in one read, and has no limit of its own.
            check_limit("zip index", size, errors.MAX_ZIP_INDEX_BYTES, "bytes")
        with self._open_file() as file:
            file.seek(self._position)
            data = file.read(size)
        self._position += len(data)
        return data


def _list_zip_members(source: Source, depth: int, totals: _ZipTotals) -> list[Source] | None:
    """Return the files of a zip, sorted by path, or None if the zip is a document or a program."""
    import zipfile  # Deferred to keep start-up fast.

    check_limit("zip nesting", depth, errors.MAX_ZIP_DEPTH, "levels")
    if path := source.path:
        stream = _ZipStream(lambda: path.open("rb"), path.stat().st_size)
    else:
        data = source.read()
        stream = _ZipStream(lambda: io.BytesIO(data), len(data))
    archive = zipfile.ZipFile(stream)
    stream.is_reading_index = False
    if _DOCUMENT_MEMBERS.intersection(archive.namelist()):
        return None

    members = [member for member in archive.infolist() if not member.filename.endswith("/")]
    totals.entry_count += len(archive.infolist())
    totals.unpacked_bytes += sum(member.file_size for member in members)
    check_limit("zip", totals.entry_count, errors.MAX_ZIP_ENTRIES, "entries")
    check_limit("zip", totals.unpacked_bytes, errors.MAX_ZIP_UNPACKED_BYTES, "bytes when unpacked")
    if any(member.flag_bits & 1 for member in members):
        raise ContentError(ErrorCode.ENCRYPTED, "The zip is encrypted. Unpack it with its password first.")
    # zipfile bounds the output of one decompression step only for these two methods.
    if methods := {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        reason = f"The zip uses compression method {min(methods)}, not stored or deflated. Unpack it first."
        raise ContentError(ErrorCode.UNSUPPORTED_FORMAT, reason)
    lock = threading.Lock()  # ZipFile locks its reads, but not its count of open members.

    def read_member(member: zipfile.ZipInfo, count: int | None) -> bytes:
        if count is None:
            count = member.file_size
            check_limit("file", count, errors.MAX_FILE_BYTES, "bytes")
        with lock:
            file = archive.open(member)
        try:
            return file.read(count)
        finally:
            with lock:
                file.close()

    def decode_name(member: zipfile.ZipInfo) -> str:
        """macOS writes UTF-8 without setting the flag for it, and zipfile then decodes the name as code page 437."""
        if not member.flag_bits & _ZIP_UTF8_FLAG:
            with suppress(UnicodeError):
                return member.filename.encode("cp437").decode()
        return member.filename

    sources = [Source(f"{source.name}/{decode_name(member)}", partial(read_member, member)) for member in members]
    return sorted(sources, key=lambda member: member.name.split("/"))
