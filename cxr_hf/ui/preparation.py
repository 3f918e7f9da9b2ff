"""Prepares a bundled large model for its first use, without stalling the server."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Lock, Thread

from ..inference.backends import Backend, load_backend
from ..inference.onnx_cache import CacheEntry
from ..inference.runtime import load_runner
from ..utils.storage import ONNX_NAME
from ..zoo.registry import ModelError

_export_lock = Lock()  # one export at a time bounds the memory


def start_daemon_task[Result](function: Callable[[], Result]) -> Future[Result]:
    """Not a `ThreadPoolExecutor`, whose running task would delay the server's exit. The future cannot be cancelled."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    Thread(target=run_function, daemon=True).start()
    return future


def prepare_backend(directory: Path) -> Backend:
    export_in_subprocess(directory)
    return load_backend(directory)


def export_in_subprocess(directory: Path) -> None:
    """Put a bundled model's ONNX export in the cache, unless it has one. Raises ModelError.

    In a thread, the export would hold the GIL for seconds at a time, and leave torch in the server's memory.
    """
    with suppress(OSError):  # an unreadable cache is a cache miss
        if (directory / ONNX_NAME).exists() or CacheEntry(directory).find_file():
            return
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_export, args=(directory, sender), daemon=True)  # terminated at the server's exit
    with _export_lock, receiver:
        with sender:
            process.start()
        try:
            error, cause = receiver.recv()
        except EOFError:
            error, cause = None, None
        process.join()
    if error:
        raise error from cause
    if process.exitcode:
        raise ModelError(f"the ONNX export of {directory} ended with the exit code {process.exitcode}")


def _export(directory: Path, sender: Connection) -> None:
    """Sends a ModelError with the errno of its cause, which pickling would drop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the server too
    try:
        load_runner(directory)
    except ModelError as error:
        errno = getattr(error.__cause__, "errno", None)
        sender.send((error, OSError(errno, os.strerror(errno)) if errno else None))
