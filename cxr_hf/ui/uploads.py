"""Uploaded files, which stay on disk only until they have been read."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder

from ..reading import ReadError, Source, walk
from ..reading.errors import ErrorCode
from ..reading.source import create_failed_source, create_file_source
from ..utils.directories import create_temporary_directory

Upload = dict[str, Any]  # as Gradio sends it: `path` on the server, and the user's file name in `orig_name`
UPLOAD_TTL_SECONDS = 300  # for an upload that no request acquires
UPLOAD_DIRECTORY_PREFIX = "cxr-uploads-"
_ACQUIRED_PREFIX = "acquired-"


@contextmanager
def create_upload_directory() -> Iterator[Path]:
    """Point Gradio at a directory of mode 700. It is removed on exit or, after a kill, at the next start."""
    parent = Path(os.environ.get("GRADIO_TEMP_DIR") or tempfile.gettempdir()).resolve()
    parent.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(parent, UPLOAD_DIRECTORY_PREFIX) as directory:
        os.environ["GRADIO_TEMP_DIR"] = str(directory)
        yield directory


def remove_expired_uploads(directory: Path) -> None:
    """Acquired uploads stay, however long their batch takes."""
    for path in directory.glob("*"):
        with suppress(OSError):  # a request may acquire it meanwhile
            if not path.name.startswith(_ACQUIRED_PREFIX) and time.time() - path.stat().st_mtime > UPLOAD_TTL_SECONDS:
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)


def create_acquired_directory() -> tempfile.TemporaryDirectory[str]:
    """A directory for uploads that are in use. It does not expire, and its owner removes it."""
    return tempfile.TemporaryDirectory(prefix=_ACQUIRED_PREFIX, dir=get_upload_folder(), ignore_cleanup_errors=True)


def remove_acquired_directory(directory: tempfile.TemporaryDirectory[str]) -> None:
    """Renames `directory` first: a file that another thread created during the removal would otherwise stay."""
    path = Path(directory.name)
    with suppress(OSError):
        shutil.rmtree(path.rename(path.with_name(f"removed-{path.name}")))
    directory.cleanup()


def read_upload[Result](upload: Upload | None, read: Callable[[Source], Result]) -> Result:
    """Call `read` on the single image in `upload`, under the user's own file name, and delete the file."""
    path = Path(upload["path"] if upload else "").resolve()
    name = (upload.get("orig_name") or path.name) if upload else ""  # Gradio drops characters from the name on disk
    with create_acquired_directory() as directory:
        acquired_path = Path(directory, "upload")
        if path.is_relative_to(get_upload_folder()) and path.is_file():  # the client chooses `path`
            with suppress(OSError):
                path.rename(acquired_path)
                path.parent.rmdir()
        if not acquired_path.exists():
            return read(create_failed_source(ReadError(name, "No file was uploaded.", ErrorCode.NOT_FOUND)))
        source, *other_sources = islice(walk([create_file_source(acquired_path, name)]), 2)
        if other_sources:
            reason = "The zip archive holds several images. Upload one, or use the Batch tab."
            source = create_failed_source(ReadError(name, reason))
        return read(source)
