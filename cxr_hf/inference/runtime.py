"""Runs this package's networks: in ONNX Runtime, or in PyTorch if they cannot or should not be converted."""

import functools
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import numpy as np
import onnxruntime

from ..utils.parallel import limit_transformers_progress
from ..utils.storage import ONNX_NAME
from ..zoo.registry import SEGMENTER_DIRECTORY, ZOO_DIRECTORY, ModelError
from .onnx_cache import CacheEntry

logger = logging.getLogger(__name__)

MAX_CPU_PARAMETER_COUNT = 10_000_000  # a user's larger model stays in PyTorch if only that can use the GPU
CUDA_BATCH_SIZE = 32

_CUDA_PROVIDER, _CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"  # the first needs onnxruntime-gpu
_export_lock = Lock()  # the ONNX exporter traces through global state


class Runner(NamedTuple):
    """`run` is thread-safe. It maps `pixel_values` of at most `batch_size` images to the network's outputs."""

    run: Callable[[np.ndarray], Sequence[np.ndarray]]
    batch_size: int


def load_runner(directory: Path) -> Runner:
    """`directory` holds a classifier or the segmenter. Raises ModelError.

    A user's own ONNX file is never run, since nothing proves that it has these weights and calibration.
    """
    if directory.parent == ZOO_DIRECTORY and (directory / ONNX_NAME).exists():
        return create_onnx_runner(directory / ONNX_NAME)
    entry = CacheEntry(directory)
    with suppress(OSError):  # an unreadable cache is a cache miss
        if path := entry.find_file():
            return create_onnx_runner(path)
    return _convert_model(directory, entry)


def _convert_model(directory: Path, entry: CacheEntry) -> Runner:
    """Load and validate the model in PyTorch. Only a conversion that reproduces it is cached, for later processes."""
    if is_bundled := directory.parent == ZOO_DIRECTORY:
        logger.warning("Preparing %s for its first use.", directory.name)
    from ..zoo.weights import load, load_segmenter
    from .tracing import run_torch_model, trace_model, validate_outputs

    with limit_transformers_progress():
        model = load_segmenter() if directory == SEGMENTER_DIRECTORY else load(directory)[0]
    device, has_cuda_provider = get_torch_device(), _CUDA_PROVIDER in _load_providers()

    def create_torch_runner() -> Runner:
        model.to(device)
        return Runner(functools.partial(run_torch_model, model), CUDA_BATCH_SIZE if device == "cuda" else 1)

    is_large = sum(parameter.numel() for parameter in model.parameters()) > MAX_CPU_PARAMETER_COUNT
    if is_large and not is_bundled and device == "cuda" and not has_cuda_provider:
        return create_torch_runner()
    try:
        with _export_lock:
            content = trace_model(model, has_batch_axis=has_cuda_provider)
        runner = create_onnx_runner(content)
        validate_outputs(runner.run, model, min(runner.batch_size, 2))
    except Exception as error:  # the exporter's exceptions have no narrower base class
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        logger.warning("%s runs in PyTorch, since its conversion to ONNX failed with %s", directory, cause)
        return create_torch_runner()

    def write_private_file(path: Path) -> None:
        path.touch(mode=0o600)
        path.write_bytes(content)

    try:
        entry.write_file(write_private_file)
    except OSError as error:
        logger.warning("Cannot cache the ONNX model of %s in %s: %s", directory, entry.directory, error)
    return runner


def get_torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def create_onnx_runner(onnx_model: Path | bytes) -> Runner:
    session = open_session(onnx_model)
    is_batched = isinstance(session.get_inputs()[0].shape[0], str) and _CUDA_PROVIDER in session.get_providers()
    return Runner(lambda batch: session.run(None, {"pixel_values": batch}), CUDA_BATCH_SIZE if is_batched else 1)


@functools.cache
def _load_providers() -> list[str]:
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return [_CPU_PROVIDER]
    # Without torch imported, the loader does not find the CUDA libraries that pip installs. Failures are printed.
    with redirect_stdout(sys.stderr):
        onnxruntime.preload_dlls()
    return [_CUDA_PROVIDER, _CPU_PROVIDER]


def open_session(onnx_model: Path | bytes) -> onnxruntime.InferenceSession:
    """The session is single-threaded: one image per thread is faster than several threads per image."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        return onnxruntime.InferenceSession(onnx_model, options, providers=_load_providers())
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class
        name = onnx_model if isinstance(onnx_model, Path) else "the export"
        raise ModelError(f"{name} is not a usable ONNX model: {error}") from error
