"""Leaderboard entries: directories of stored predictions, with a model's parameter count, latency and audits."""

import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data.sources import choose_aliases_from_rows, list_run_sources
from ...inference.backends import Backend, load_backend
from ...models.preprocessing import MIN_DECODE_SIZE
from ...utils import storage
from ...utils.directories import create_temporary_directory
from ...utils.storage import AUDIT_NAME, PREDICTIONS_NAME, RESULTS_NAME, RUN_NAME, SPEED_NAME, write_json
from ...zoo.registry import DEFAULT_MODEL, ZOO_DIRECTORY, list_bundled_models, read_model_json, resolve_model_directory
from ..audits.summary import AuditSummary, read_audits
from ..predictions import PredictionTable, normalize_labels
from ..records import compute_results, read_records, write_results
from .stored import compute_digest

FORMAT_VERSION = 1  # of speed.json and model.json
MODEL_NAME = "model.json"  # the digest and the parameter count of an added model
SMALL_SOURCES = "small sources"
_ROUND_COUNT = 20
_NAME_PATTERN = re.compile(r"\w[\w .+-]{0,59}")


@dataclass(frozen=True)
class LeaderboardEntry:
    """What was never measured or recorded is None or empty.

    Attributes:
        relative_latency: A multiple of the default model's.
        run: The content of `run.json`.
        model_digest: `compute_model_digest` of the model that was added.
    """

    directory: Path
    parameter_count: int | None
    relative_latency: float | None
    audits: list[AuditSummary]
    run: dict[str, Any]
    model_digest: str | None = None

    @cached_property
    def predictions(self) -> PredictionTable:
        """Small sources are pooled as `SMALL_SOURCES`: the app shows source names, and one may be a patient's."""
        table = normalize_labels(read_records(self.directory))
        small_sources = list(choose_aliases_from_rows(table.sources.tolist(), table.groups.tolist()))
        sources = np.where(np.isin(table.sources, small_sources), SMALL_SOURCES, table.sources)
        return replace(table, metadata={**table.metadata, "source": sources})

    @property
    def run_sources(self) -> set[str]:
        return list_run_sources(self.run)

    @property
    def is_bundled(self) -> bool:
        return self.directory.parent == ZOO_DIRECTORY

    @property
    def title(self) -> str:
        return self.directory.name if self.is_bundled else f"{self.directory.name} (yours)"


def read_entries(board_directory: Path | None = None) -> list[LeaderboardEntry]:
    """The bundled models, then the entries in `board_directory`, which need not exist."""
    directories = [ZOO_DIRECTORY / name for name in list_bundled_models()]
    directories += sorted(board_directory.glob("[!.]*")) if board_directory else []
    return [read_entry(directory) for directory in directories if (directory / PREDICTIONS_NAME).exists()]


def read_entry(directory: Path) -> LeaderboardEntry:
    """Read the optional metadata files. The predictions are read on first use."""
    run = _read_optional_json(directory, RUN_NAME, storage.RUN_FORMAT_VERSIONS)
    outcome, model = run.get("outcome", {}), _read_optional_json(directory, MODEL_NAME)
    parameter_count = outcome.get("trained_parameters", 0) + outcome.get("frozen_parameters", 0)
    return LeaderboardEntry(
        directory,
        parameter_count=parameter_count or model.get("parameter_count"),
        relative_latency=read_relative_latency(directory),
        audits=read_audits(directory, public=directory.parent != ZOO_DIRECTORY),
        run=run,
        model_digest=model.get("digest"),
    )


def read_relative_latency(directory: Path) -> float | None:
    return _read_optional_json(directory, SPEED_NAME).get("relative_time")


def compute_model_digest(directory: Path) -> str | None:
    """Of the weights and configs, wherever they are stored. None if `directory` has no weights."""
    weights = sorted(directory.glob("*.safetensors"))
    return compute_digest([*weights, *sorted(directory.glob("*config.json"))]) if weights else None


def _read_optional_json(directory: Path, name: str, versions: Sequence[int] = (FORMAT_VERSION,)) -> dict[str, Any]:
    content = read_model_json(directory, name) if (directory / name).exists() else {}
    if (version := content.get("format_version", FORMAT_VERSION)) not in versions:
        expected = " or ".join(map(str, versions))
        raise ValueError(f"the format_version of {directory / name} must be {expected}, got {version!r}")
    return content


def add_entry(model: str, board_directory: Path, name: str | None = None) -> Path:
    """Copy a run's predictions and metadata, but not its weights, to a new subdirectory of `board_directory`."""
    directory = resolve_model_directory(model)
    if not (directory / PREDICTIONS_NAME).exists():
        raise ValueError(f"{model} has no {PREDICTIONS_NAME}: pass --data with the dataset to evaluate it on")
    if (name := name or get_default_name(model)) in list_bundled_models():
        raise FileExistsError(f"the leaderboard already has {name!r}: choose another --name, or pass --data")
    with _stage_entry(board_directory, name) as staged:
        _copy_model_metadata(directory, staged)
        shutil.copyfile(directory / PREDICTIONS_NAME, staged / PREDICTIONS_NAME)
        write_json(staged / RESULTS_NAME, compute_results([directory]))
    return board_directory / name


def add_evaluated_entry(
    evaluate: Callable[[], PredictionTable], backend: Backend | None, board_directory: Path, name: str
) -> Path:
    """Store the result of `evaluate`, which is called only once `name` is known to be valid and free.

    Args:
        backend: The model that is evaluated, to be timed. None for a table of predictions.
    """
    with _stage_entry(board_directory, name) as staged:
        if backend and backend.directory:
            _copy_model_metadata(backend.directory, staged, backend.parameter_count)
        write_results(staged, evaluate())
        if backend and not (staged / SPEED_NAME).exists():
            _write_latency(staged, *_measure_relative_latencies([backend]))
    return board_directory / name


def get_default_name(model: str) -> str:
    """The last component of a directory or of a Hub repository."""
    directory = Path(model).expanduser()
    return directory.resolve().name if directory.is_dir() else Path(model.partition("@")[0]).name


@contextmanager
def _stage_entry(board_directory: Path, name: str) -> Iterator[Path]:
    """Yield a directory that becomes the entry `name` if the block raises nothing."""
    if not _NAME_PATTERN.fullmatch(name):
        raise ValueError(f"--name must be up to 60 letters, digits, spaces and ._+-, got {name!r}")
    if (target := board_directory / name).exists():
        raise FileExistsError(f"the leaderboard already has {name!r}: choose another --name, or delete {target} first")
    board_directory.mkdir(parents=True, exist_ok=True)
    with create_temporary_directory(board_directory, ".cxr-partial-") as temporary_directory:
        (staged := temporary_directory / name).mkdir()
        yield staged
        staged.rename(target)


def _copy_model_metadata(directory: Path, staged: Path, parameter_count: int | None = None) -> None:
    """`parameter_count` is that of a third-party model, which has no `run.json`, and no config for a model card."""
    read_entry(directory)  # an unreadable entry would break the whole leaderboard
    # The card anonymizes a source that has few patients in `splits.csv`.
    card_files = [] if parameter_count else [storage.CONFIG_NAME, storage.SPLITS_NAME]
    for name in (RUN_NAME, AUDIT_NAME, SPEED_NAME, *card_files):
        if (directory / name).exists():
            shutil.copyfile(directory / name, staged / name)
    model = {"digest": compute_model_digest(directory), "parameter_count": parameter_count}
    write_json(staged / MODEL_NAME, {"format_version": FORMAT_VERSION, **model})


def write_relative_latencies(directories: Sequence[Path]) -> None:
    """Write each model's `speed.json`."""
    latencies = _measure_relative_latencies([load_backend(directory) for directory in directories])
    for directory, latency in zip(directories, latencies, strict=True):
        _write_latency(directory, latency)


def _write_latency(directory: Path, relative_latency: float) -> None:
    write_json(directory / SPEED_NAME, {"format_version": FORMAT_VERSION, "relative_time": relative_latency})


def _measure_relative_latencies(backends: Sequence[Backend]) -> list[float]:
    """Each latency as a multiple of the default model's, which depends on the machine less than a time does.

    Latency is from a decoded image to its logits, on the backend of `cxr predict`. Decoding and the input filter cost
    every model the same, and are excluded. The models are interleaved, and each one's fastest round counts.
    """
    reference = load_backend(DEFAULT_MODEL)
    distinct = {id(backend): backend for backend in (reference, *backends)}
    image = np.random.default_rng(0).random((MIN_DECODE_SIZE, MIN_DECODE_SIZE), np.float32)
    rounds = [[_measure_latency(backend, image) for backend in distinct.values()] for _ in range(_ROUND_COUNT)]
    latencies = dict(zip(distinct, np.min(rounds, 0).tolist(), strict=True))
    return [latencies[id(backend)] / latencies[id(reference)] for backend in backends]


def _measure_latency(backend: Backend, image: np.ndarray) -> float:
    """The seconds of a second call. The first warms the CPU cache, which the previous model has overwritten."""
    for _ in range(2):
        start_time = time.perf_counter()
        backend.compute_output(backend.preprocessing.crop_and_resize(image))
    return time.perf_counter() - start_time
