"""Lists the bundled models, and resolves a MODEL argument. Imports no deep-learning library."""

import os
from pathlib import Path
from typing import Any

from ..utils.hub import download_snapshot, find_local_directory, parse_hub_reference
from ..utils.storage import PREPROCESSOR_CONFIG_NAME, read_json

ZOO_DIRECTORY = Path(__file__).parent
INPUT_FILTER_DIRECTORY = ZOO_DIRECTORY / "gate"
SEGMENTER_DIRECTORY = ZOO_DIRECTORY / "lung-segmenter"
DEFAULT_MODEL = "compact"

ModelNameOrPath = str | os.PathLike[str]


class ModelError(ValueError):
    """A model that cannot be found or loaded."""


class DownloadError(ModelError):
    """A pretrained backbone that cannot be downloaded."""


class RemoteCodeError(ModelError):
    """A model that needs its own code, without `trust_remote_code`."""


def list_bundled_models(zoo: Path = ZOO_DIRECTORY) -> list[str]:
    """The default comes first."""
    names = (file.parent.name for file in zoo.glob(f"*/{PREPROCESSOR_CONFIG_NAME}"))
    return sorted(names, key=lambda name: (name != DEFAULT_MODEL, name))


def resolve_model_directory(model: ModelNameOrPath, download_code: bool = False) -> Path:
    """The directory of a bundled model, a local directory or `owner/name[@revision]`, tried in that order.

    Args:
        download_code: Download a repository's Python files too.
    """
    if model in (bundled_names := list_bundled_models()):
        return ZOO_DIRECTORY / model
    if directory := find_local_directory(model):
        return directory
    if not (reference := parse_hub_reference(model)) or reference.config_name:
        choices = f"{', '.join(bundled_names)}, a directory or a Hub repository, owner/name[@revision]"
        raise ModelError(f"model must be {choices}, got {str(model)!r}")
    patterns = ["*.json", "*.safetensors", *(["*.py"] if download_code else [])]
    try:
        return download_snapshot(reference, allow_patterns=patterns)
    except ValueError as error:
        raise ModelError(str(error)) from error


def read_model_json(directory: Path, name: str) -> dict[str, Any]:
    try:
        return read_json(directory / name)
    except (OSError, ValueError) as error:
        raise ModelError(f"{directory} is not a usable model: {name} is missing or corrupt") from error
