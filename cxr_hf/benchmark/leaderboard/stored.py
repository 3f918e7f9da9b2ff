"""Bootstrap results as JSON files, each valid while the files that it was computed from are unchanged."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

from ...utils.storage import read_json, write_json

FORMAT_VERSION = 1

_locks: dict[Path, Lock] = {}
_loaded: dict[Path, tuple[str, Any]] = {}  # path: (digest, results)


def compute_digest(paths: Iterable[Path]) -> str:
    """Of the files' contents, in order."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


@dataclass(frozen=True)
class StoredResults:
    """The JSON-serializable result of `compute`, stored at `path` with the `digest` of its inputs."""

    path: Path
    digest: str
    compute: Callable[[], Any]

    def read(self) -> Any:
        """None if the file is missing, corrupt or outdated."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            content = read_json(self.path)
            if (content["format_version"], content["digest"]) == (FORMAT_VERSION, self.digest):
                return content["results"]
        return None

    def write(self, results: Any) -> None:
        write_json(self.path, {"format_version": FORMAT_VERSION, "digest": self.digest, "results": results})

    def load(self, update_file: bool = False) -> Any:
        """Read the results, or else compute them, once per process however many threads ask.

        Args:
            update_file: Store computed results, unless the directory is read-only.
        """
        with _locks.setdefault(self.path, Lock()):
            digest, results = _loaded.get(self.path, ("", None))
            if digest != self.digest and (results := self.read()) is None:
                results = self.compute()
                if update_file:
                    with suppress(OSError):
                        self.write(results)
            _loaded[self.path] = self.digest, results
            return results
