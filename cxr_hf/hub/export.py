"""Export to a standard transformers directory. It is written from the loaded model, so no file of a run is copied."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from safetensors import SafetensorError

from ..models.image_processing_cxr import CxrImageProcessor
from ..models.remote_code import REMOTE_CODE_KEYS
from ..utils.directories import create_output_directory
from ..utils.parallel import limit_transformers_progress
from ..utils.storage import CONFIG_NAME, ONNX_NAME, read_json, write_json
from ..zoo.registry import ModelNameOrPath, resolve_model_directory
from ..zoo.weights import load
from .metadata import read_metadata, sanitize_config, write_metadata
from .model_card import create_model_card


def export_model(
    model: ModelNameOrPath, output: str | os.PathLike[str], onnx: bool = False, *, repository: str | None = None
) -> Path:
    """Write all the weights, the remote code and the model card to `output`, which must be new or empty.

    Args:
        onnx: Also write `model.onnx`.
        repository: The Hub id that the card's example loads.
    """
    with create_output_directory(output) as directory, limit_transformers_progress():
        model_directory = resolve_model_directory(model)
        classifier, processor = load(model_directory)
        metadata = read_metadata(model_directory)
        if repository:
            metadata = replace(metadata, name=repository.rpartition("/")[2], repository=repository)
        try:
            classifier.save_pretrained(directory)
        except SafetensorError as error:  # its I/O errors do not derive from OSError
            raise OSError(f"the weights could not be written to {output}: {error}") from error
        CxrImageProcessor(**asdict(processor.preprocessing)).save_pretrained(directory)
        config = read_json(directory / CONFIG_NAME)
        write_json(directory / CONFIG_NAME, sanitize_config(config) | {key: config[key] for key in REMOTE_CODE_KEYS})
        write_metadata(metadata, directory)
        (directory / "README.md").write_text(create_model_card(metadata), encoding="utf-8")
        if onnx:
            from ..zoo.export import export_onnx

            export_onnx(classifier, directory / ONNX_NAME)
    return Path(output).expanduser()
