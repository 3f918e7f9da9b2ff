"""Loads any transformers image classifier, and runs it as its pipeline would, in batches."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification, BatchFeature

from ..utils.storage import CONFIG_NAME
from ..zoo.registry import ModelError, RemoteCodeError, read_model_json
from .outputs import ModelOutput
from .third_party import ThirdPartyPreprocessing

MIN_VIEW_SIZE = 256  # of the resized image; many processors resize to 256 pixels before they crop 224


def load_classifier(directory: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    """The model, in float32, and its image processor. Raises ModelError."""
    _validate_weight_files(directory)
    arguments: dict[str, Any] = {"trust_remote_code": bool(trust_remote_code)}  # None would prompt
    try:
        config = AutoConfig.from_pretrained(directory, **arguments)
        processor = AutoImageProcessor.from_pretrained(directory, **arguments)
        model, loading_info = AutoModelForImageClassification.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            attn_implementation=None,  # a config may name a kernel on the Hub, which is remote code too
            output_loading_info=True,
            **arguments,
        )
    except Exception as error:  # each architecture raises its own types
        configs = (read_model_json(directory, path.name) for path in directory.glob("*config.json"))
        has_remote_code = any("auto_map" in settings for settings in configs)
        if has_remote_code and not trust_remote_code and isinstance(error, ValueError):
            raise RemoteCodeError(
                f"{directory} needs its own Python code. If you have read it and trust it, pass --trust-remote-code, "
                "or trust_remote_code=True in Python"
            ) from error
        raise ModelError(f"{directory} is not a usable image classifier: {_describe_error(error)}") from error
    if missing_keys := sorted(loading_info["missing_keys"]):  # as in a backbone without a classifier
        raise ModelError(f"the weights of {directory} lack {len(missing_keys)} tensors, such as {missing_keys[0]}")
    return model, processor


def _validate_weight_files(directory: Path) -> None:
    """`use_safetensors=True` still unpickles a file that the config or a shard index names."""
    if not any(directory.glob("*.safetensors")):
        raise ModelError(
            f"{directory} has no .safetensors file, and pickled weights such as pytorch_model.bin are never loaded. "
            "If you trust them, load the model in transformers and call save_pretrained"
        )
    index_names = [path.name for path in directory.glob("*.safetensors.index.json")]
    names = [name for index in index_names for name in read_model_json(directory, index).get("weight_map", {}).values()]
    if (name := read_model_json(directory, CONFIG_NAME).get("transformers_weights")) not in (None, *index_names):
        names.append(name)
    if invalid_names := [name for name in names if not str(name).endswith(".safetensors")]:
        raise ModelError(f"the weights of {directory} must be .safetensors files, got {invalid_names[0]!r}")


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


class TransformersClassifier:
    """Raises ModelError for a regression model, or if `model` fails on a blank image from `processor`.

    Attributes:
        is_multi_label: Whether the pipeline would apply a sigmoid to each logit, rather than a softmax.
    """

    def __init__(self, model: Any, processor: Any, name: str) -> None:
        self.model, self.processor, config = model, processor, model.config
        if config.problem_type == "regression":
            raise ModelError(f"{name} must be a classifier, got the problem_type {config.problem_type!r}")
        self.is_multi_label = config.problem_type == "multi_label_classification" or config.num_labels == 1
        try:
            self.output_names = [str(config.id2label[index]) for index in range(config.num_labels)]
            inputs = self.encode_image(Image.new("L", (MIN_VIEW_SIZE, MIN_VIEW_SIZE)))
            self.run([inputs])
        except Exception as error:  # each architecture raises its own types
            raise ModelError(f"{name} cannot classify an image: {_describe_error(error)}") from error
        pixel_values = inputs["pixel_values"]
        image_size = max(MIN_VIEW_SIZE, pixel_values.shape[-1] if pixel_values.ndim == 4 else 0)
        self.preprocessing = ThirdPartyPreprocessing(image_size, transform=self.encode_image, takes_pil_images=True)

    def encode_image(self, image: Image.Image) -> BatchFeature:
        mode = "L" if getattr(self.model.config, "num_channels", None) == 1 else "RGB"
        return self.processor(images=image.convert(mode), return_tensors="pt").to(torch.float32)

    @torch.inference_mode()
    def run(self, inputs: Sequence[BatchFeature]) -> ModelOutput:
        """Adjacent inputs of one shape form a batch: a processor may keep each image's aspect ratio."""
        batch_logits = []
        for _, group in groupby(inputs, lambda features: [value.shape for value in features.values()]):
            batch = list(group)
            tensors = {key: torch.cat([features[key] for features in batch]).to(self.model.device) for key in batch[0]}
            batch_logits.append(self.model(**tensors)["logits"].cpu().double())
        logits = torch.cat(batch_logits).reshape(len(inputs), len(self.output_names))
        if self.is_multi_label:
            return ModelOutput(np.empty((len(inputs), 0)), finding_logits=logits.numpy())
        return ModelOutput(logits.log_softmax(-1).numpy())
