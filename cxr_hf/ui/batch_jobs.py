"""Batches, which run in server threads whatever becomes of the connection, and the bounded store that holds them."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import chain, filterfalse
from pathlib import Path
from threading import Condition, Event, Thread
from typing import Annotated

from pydantic import Field

from ..data.examples import TABLE_SUFFIXES
from ..inference.backends import Backend
from ..inference.prediction import predict_sources
from ..reading import MAX_FILE_BYTES, ReadError, Source, walk
from ..reading.errors import MAX_ZIP_UNPACKED_BYTES, ErrorCode
from ..reading.source import (
    MACOS_METADATA,
    SkipCallback,
    create_failed_source,
    create_file_source,
    create_memory_source,
    walk_directory_entry,
)
from .batch_evaluation import MAX_TABLE_BYTES, BatchEvaluation, evaluate_batch
from .batch_table import BatchRow, list_tags
from .errors import render_error, report_error
from .inputs import ServedModels
from .uploads import UPLOAD_TTL_SECONDS, create_acquired_directory, remove_acquired_directory
from .viewer import ViewerImage, create_viewer_image

RESULT_TTL_SECONDS = 3600  # from the end of a batch, or from its owner's last request for it
WORKER_COUNT = 2  # batches that run at once

# Limits of one batch
MAX_IMAGES = 10_000
MAX_UPLOADED_FILES = 2 * MAX_IMAGES  # a directory from macOS can have a metadata file for each image
MAX_BATCH_BYTES = MAX_ZIP_UNPACKED_BYTES
MAX_TABLE_COUNT = 5
MAX_SKIPPED_NAMES = 100
# Limits of the store
MAX_BATCHES_PER_USER = 25
MAX_STORED_BATCHES = 200
MAX_STORED_ROWS = 100_000
MAX_PREVIEW_BYTES = 256_000_000

_CLEANUP_INTERVAL_SECONDS = 30
_MAX_NAME_LENGTH = 4096  # Linux's PATH_MAX
_HEAT_MAP_OVERHEAD_BYTES = 300  # its Python objects
_PREVIEW_SIDE, _SMALL_PREVIEW_SIDE = 640, 320  # pixels
_SMALL_PREVIEW_MIN_ROWS = 2000  # at up to 25 kB each, MAX_IMAGES small previews fit in MAX_PREVIEW_BYTES
_CLI_ADVICE = "or run cxr predict on your own machine"
_STORE_FULL_MESSAGE = f"The server holds as many results as it can. Delete a batch, try later, {_CLI_ADVICE}."


class BatchError(ValueError):
    """A request that the limits or the state of a batch do not allow. Its message is for the user."""


class BatchState(StrEnum):
    UPLOADING = auto()
    LOADING = auto()  # the model, which holds no worker
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()
    STOPPED = auto()
    FAILED = auto()


@dataclass(frozen=True, slots=True)
class UploadedFile:
    """As the browser declares it. `name` has directories if the user chose a directory; `size` is in bytes."""

    name: Annotated[str, Field(max_length=_MAX_NAME_LENGTH)]
    size: Annotated[int, Field(ge=0)]


class Batch:
    """One upload and its results. `BatchStore` changes its state; `rows` only grows, so any thread may read it.

    Attributes:
        files: Empty once the batch has ended.
        total: The number of images, 0 until a worker has listed them.
        skipped_files: The name and the reason of the first `MAX_SKIPPED_NAMES` files that are not images.
        label_tables: The label tables that have not been evaluated yet.
        error: Why the batch failed.
        upload_deadline: The `time.monotonic` at which an upload that has received nothing more is abandoned.
    """

    def __init__(self, model_name: str, files: Sequence[UploadedFile]) -> None:
        self.model_name, self.files = model_name, files
        self.oversized_files = [file for file in files if file.size > MAX_FILE_BYTES]
        self.title = files[0].name.partition("/")[0]
        if (count := len({file.name.partition("/")[0] for file in files})) > 1:
            self.title += f" and {count - 1:,} more"
        self.state, self.error = BatchState.UPLOADING, ""
        self.backend: Backend | None = None
        self.rows: list[BatchRow] = []
        self.total = self.skipped_count = self.preview_bytes = 0
        self.skipped_files: list[tuple[str, str]] = []
        self.label_tables: list[Source] = []
        self.evaluation: BatchEvaluation | None = None
        self.last_used_time = time.monotonic()
        self.upload_deadline = time.monotonic() + UPLOAD_TTL_SECONDS
        self.directory = create_acquired_directory()

    @property
    def has_ended(self) -> bool:
        return self.state in (BatchState.FINISHED, BatchState.STOPPED, BatchState.FAILED)

    def get_upload_path(self, file_index: int) -> Path:
        return Path(self.directory.name, str(file_index))

    @property
    def is_evaluating(self) -> bool:
        return self.has_ended and bool(self.label_tables)

    def walk_upload(self, file_index: int, file: UploadedFile, on_skip: SkipCallback) -> Iterator[Source]:
        """The images and label tables in one uploaded file, as `cxr predict` would find them."""
        if file.size > MAX_FILE_BYTES:
            return iter([create_failed_source(ReadError(file.name, describe_oversized(file), ErrorCode.TOO_LARGE))])
        source = create_file_source(self.get_upload_path(file_index), file.name)
        if "/" in file.name:
            return walk_directory_entry(source, on_skip, TABLE_SUFFIXES)
        return walk([source], on_skip, TABLE_SUFFIXES)

    def record_skipped_file(self, name: str, reason: str) -> None:
        if reason != MACOS_METADATA:
            self.skipped_count += 1
            if self.skipped_count <= MAX_SKIPPED_NAMES:
                self.skipped_files.append((name, reason))


def describe_oversized(file: UploadedFile) -> str:
    return (
        f"The file has {math.ceil(file.size / 1e6):,} MB, and the limit is {MAX_FILE_BYTES / 1e6:.0f} MB."
        f" If it is a zip, unpack it and choose its directory, {_CLI_ADVICE}."
    )


def _is_label_table(source: Source) -> bool:
    return source.name.lower().endswith(TABLE_SUFFIXES)


def _load_into_memory(source: Source) -> Source:
    """One byte more than `MAX_TABLE_BYTES` is kept, so that the evaluation can report a larger table."""
    try:
        return create_memory_source(source.name, source.read(MAX_TABLE_BYTES + 1))
    except ReadError as error:
        return create_failed_source(error)


def _estimate_bytes(preview: ViewerImage) -> int:
    return len(preview.jpeg) + sum(heat_map.log_odds.nbytes + _HEAT_MAP_OVERHEAD_BYTES for heat_map in preview.maps)


class BatchStore:
    """Every user's batches, in memory. A user is identified by `token`, a secret that only their browser holds."""

    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self._batches: dict[tuple[str, str], Batch] = {}  # by (token, batch id), oldest first
        self._waiting_batches: list[Batch] = []
        self._lock = Condition()
        self._is_closed = Event()
        self._evaluation_executor = ThreadPoolExecutor(1)
        for target in (*[self._run_waiting_batches] * WORKER_COUNT, self._clean_up_periodically):
            Thread(target=target, daemon=True).start()

    def close(self) -> None:
        """Stop and delete every batch."""
        with self._lock:
            self._is_closed.set()
            self._lock.notify_all()
            for token, batch_id in list(self._batches):
                self.delete_batch(token, batch_id)
        self._evaluation_executor.shutdown(wait=False, cancel_futures=True)

    def list_batches(self, token: str) -> dict[str, Batch]:
        """By id, oldest first."""
        with self._lock:
            return {batch_id: batch for (owner, batch_id), batch in self._batches.items() if owner == token}

    def get_batch(self, token: str, batch_id: str) -> Batch | None:
        """Also restarts the batch's time to live."""
        if batch := self._batches.get((token, batch_id)):
            batch.last_used_time = time.monotonic()
        return batch

    def count_batches_ahead(self, batch: Batch) -> int:
        """The number of batches that wait, and will start before `batch`."""
        with self._lock:
            return self._waiting_batches.index(batch) if batch in self._waiting_batches else 0

    def create_batch(self, token: str, batch_id: str, model_name: str, files: Sequence[UploadedFile]) -> Batch:
        """Return the existing batch if `batch_id` is repeated. A batch past its own limits has failed already.

        Raises:
            BatchError: If `model_name` is not served, or the user or the store has too many batches.
        """
        if model_name not in self._models.names:
            raise BatchError(f"model must be one of {', '.join(self._models.names)}, got {model_name!r}")
        with self._lock:
            if batch := self.get_batch(token, batch_id):
                return batch
            if len(self.list_batches(token)) >= MAX_BATCHES_PER_USER:
                raise BatchError(f"You can keep {MAX_BATCHES_PER_USER} batches. Delete one, and drop the files again.")
            if len(self._batches) >= MAX_STORED_BATCHES:
                raise BatchError(_STORE_FULL_MESSAGE)
            batch = self._batches[token, batch_id] = Batch(model_name, files)
            upload_bytes = sum(file.size for file in files if file.size <= MAX_FILE_BYTES)
            if len(files) > MAX_UPLOADED_FILES or upload_bytes > MAX_BATCH_BYTES:
                self.end_batch(batch, BatchState.FAILED, _describe_batch_limits())
            return batch

    def start_batch(self, batch: Batch) -> None:
        """Queue `batch` once its model is ready. A repeated call has no effect."""

        def enqueue_batch(future: Future[Backend]) -> None:
            with self._lock:
                if isinstance(error := future.exception(), Exception):
                    self.end_batch(batch, BatchState.FAILED, report_error(error))
                elif not batch.has_ended:
                    batch.backend, batch.state = future.result(), BatchState.WAITING
                    self._waiting_batches.append(batch)
                    self._lock.notify()

        with self._lock:
            if batch.state is BatchState.UPLOADING:
                batch.state = BatchState.LOADING
                self._models.start_preparation(batch.model_name).add_done_callback(enqueue_batch)

    def end_batch(self, batch: Batch, state: BatchState, error: str = "") -> None:
        """Delete the uploads, and evaluate the rows so far. A worker discards what it predicts afterwards."""
        with self._lock:
            if batch.has_ended:
                return
            if batch in self._waiting_batches:
                self._waiting_batches.remove(batch)
            remove_acquired_directory(batch.directory)
            if not batch.rows:
                batch.label_tables = []
            batch.error, batch.files, batch.last_used_time, batch.state = error, (), time.monotonic(), state
            if batch.label_tables:
                self._evaluation_executor.submit(self._evaluate_batch, batch)

    def delete_batch(self, token: str, batch_id: str) -> None:
        with self._lock:
            if batch := self._batches.pop((token, batch_id), None):
                batch.rows = []
                self.end_batch(batch, BatchState.STOPPED)

    def add_label_table(self, batch: Batch, table: Source) -> None:
        """Evaluate `batch` against `table` in place of any earlier one, as soon as the batch has ended."""
        with self._lock:
            if batch.is_evaluating or not batch.rows:
                raise BatchError("Wait until the batch has predictions and no evaluation is running, and try again.")
            batch.label_tables = [table]
            if batch.has_ended:
                self._evaluation_executor.submit(self._evaluate_batch, batch)

    def remove_expired_batches(self) -> None:
        """Also ends the batches whose upload has stalled."""
        with self._lock:
            for key, batch in list(self._batches.items()):
                idle_seconds = time.monotonic() - batch.last_used_time
                if batch.has_ended and idle_seconds > RESULT_TTL_SECONDS:
                    self.delete_batch(*key)
                elif batch.state is BatchState.UPLOADING and time.monotonic() > batch.upload_deadline:
                    self.end_batch(batch, BatchState.FAILED, "The upload was interrupted. Drop the files again.")

    def _clean_up_periodically(self) -> None:
        while not self._is_closed.wait(_CLEANUP_INTERVAL_SECONDS):
            self.remove_expired_batches()

    def _run_waiting_batches(self) -> None:
        while not self._is_closed.is_set():
            self._run_next_batch()  # in its own frame, so that an idle worker holds no batch

    def _run_next_batch(self) -> None:
        with self._lock:
            self._lock.wait_for(lambda: self._waiting_batches or self._is_closed.is_set())
            if not self._waiting_batches:
                return
            batch = self._waiting_batches.pop(0)
            batch.state, files = BatchState.RUNNING, batch.files
        try:
            self._predict_images(batch, files, self._index_uploads(batch, files))
            self.end_batch(batch, BatchState.FINISHED)
        except BatchError as error:
            self.end_batch(batch, BatchState.FAILED, str(error))
        except Exception as error:
            self.end_batch(batch, BatchState.FAILED, report_error(error))

    def _index_uploads(self, batch: Batch, files: Sequence[UploadedFile]) -> list[int]:
        """Read the label tables, reserve the rows, and return the index in `files` of each image.

        The sources are not kept, since they would hold every nested zip in memory.
        """
        file_indices, label_tables = [], list[Source]()
        for index, file in enumerate(files):
            for source in batch.walk_upload(index, file, batch.record_skipped_file):
                if not _is_label_table(source):
                    file_indices.append(index)
                elif len(label_tables) < MAX_TABLE_COUNT:
                    label_tables.append(_load_into_memory(source))
                else:
                    batch.record_skipped_file(source.name, f"only {MAX_TABLE_COUNT} tables are read")
                if len(file_indices) > MAX_IMAGES:
                    raise BatchError(_describe_batch_limits())
        if not file_indices:
            raise BatchError("There is no image among these files. Drop X-rays, with a label table if you have one.")
        with self._lock:
            reserved_count = sum(
                len(other.rows) if other.has_ended else other.total for other in self._batches.values()
            )
            if reserved_count + len(file_indices) > MAX_STORED_ROWS:
                raise BatchError(_STORE_FULL_MESSAGE)
            if not batch.has_ended:
                batch.total, batch.label_tables = len(file_indices), label_tables
        return file_indices

    def _predict_images(self, batch: Batch, files: Sequence[UploadedFile], file_indices: list[int]) -> None:
        last_rows = {index: row for row, index in enumerate(file_indices)}  # by index in `files`
        for index in set(range(len(files))) - last_rows.keys():
            batch.get_upload_path(index).unlink(missing_ok=True)
        backend = batch.backend
        assert backend is not None
        sources = chain.from_iterable(batch.walk_upload(index, files[index], lambda *_: None) for index in last_rows)
        max_side = _SMALL_PREVIEW_SIDE if batch.total >= _SMALL_PREVIEW_MIN_ROWS else _PREVIEW_SIDE
        with closing(predict_sources(filterfalse(_is_label_table, sources), backend)) as results:
            for row_index, (file_index, result) in enumerate(zip(file_indices, results, strict=False)):
                row = BatchRow(
                    result.prediction, list_tags(result.prediction, backend.decision_rule), result.input_warning
                )
                if result.prediction["status"] == "ok":
                    row.preview = create_viewer_image(result, max_side, with_maps=backend.has_class_maps)
                if last_rows[file_index] == row_index:
                    batch.get_upload_path(file_index).unlink(missing_ok=True)
                with self._lock:
                    if batch.has_ended:
                        return
                    self._append_row(batch, row)

    def _append_row(self, batch: Batch, row: BatchRow) -> None:
        """Evicts the previews of the least recently used other batches, and else that of `row`."""
        size = _estimate_bytes(row.preview) if row.preview else 0
        while sum(other.preview_bytes for other in self._batches.values()) + size > MAX_PREVIEW_BYTES:
            candidates = [other for other in self._batches.values() if other.preview_bytes and other is not batch]
            if not candidates:
                row.preview, size = None, 0
                break
            evicted = min(candidates, key=lambda other: other.last_used_time)
            evicted.preview_bytes = 0
            for other_row in evicted.rows:
                other_row.preview = None
        batch.preview_bytes += size
        batch.rows.append(row)

    def _evaluate_batch(self, batch: Batch) -> None:
        assert batch.backend is not None
        try:
            predictions = [row.prediction for row in batch.rows]
            batch.evaluation = evaluate_batch(predictions, batch.backend.decision_rule, batch.label_tables)
        except Exception as error:
            batch.evaluation = BatchEvaluation(render_error(error))
        batch.label_tables = []


def _describe_batch_limits() -> str:
    limits = f"{MAX_IMAGES:,} images and {MAX_BATCH_BYTES / 1e9:.0f} GB"
    return f"A batch holds at most {limits}. Split the files into several batches, {_CLI_ADVICE}."
