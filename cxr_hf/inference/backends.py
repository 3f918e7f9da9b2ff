"""One interface to every kind of model: this package's, any transformers image classifier, and a Python callable."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np

from ..models.labels import ABNORMAL, NORMAL, DecisionRule
from ..models.preprocessing import PreprocessingConfig
from ..utils.hub import find_local_directory
from ..utils.parallel import limit_transformers_progress
from ..utils.storage import CONFIG_NAME, PREPROCESSOR_CONFIG_NAME
from ..zoo.registry import (
    ZOO_DIRECTORY,
    ModelNameOrPath,
    read_model_json,
    resolve_model_directory,
)
from .onnx_cache import compute_fingerprint
from .outputs import Explanation, ModelOutput, OutputMapping, rename_outputs
from .runtime import CUDA_BATCH_SIZE, Runner, get_torch_device, load_runner
from .third_party import ThirdPartyPreprocessing, convert_probabilities

TORCH_CPU_BATCH_SIZE = 8

_MODEL_TYPE_PREFIX = "cxr-"  # of this package's architectures, whose registry imports torch
_load_locks: dict[Path, Lock] = {}
_backends: dict[Path, tuple[object, Backend]] = {}  # model directory: (cache key, backend)


@dataclass(frozen=True)
class Backend:
    """A loaded classifier of any kind. Its methods are thread-safe.

    Attributes:
        chest_gate: Whether images must pass the input filter, as in the model's config.
        run: Maps a batch from `collate` to the fields of `ModelOutput`, each with a batch axis.
        name: A title for users, which shows no local path.
        directory: None for a callable.
        parameter_count: Only of a third-party transformers model. A run of this package has it in `run.json`.
        batch_size: The most images per call of `run`. At 1, several threads call it at once.
        collate: Combines results of `preprocessing.encode`.
        has_class_maps: Whether the model computes its own heat maps. Otherwise they cost 50 forward passes.
        derives_labels: See `OutputMapping`.
    """

    decision_rule: DecisionRule
    chest_gate: bool
    preprocessing: PreprocessingConfig
    run: Callable[[Any], Sequence[Any]]
    name: str = "model"
    directory: Path | None = None
    parameter_count: int | None = None
    batch_size: int = 1
    collate: Callable[[Sequence[Any]], Any] = np.stack
    has_class_maps: bool = True
    derives_labels: bool = False

    @property
    def labels(self) -> list[str]:
        return list(self.decision_rule.labels)

    def compute_output(self, resized_image: np.ndarray) -> ModelOutput:
        """`resized_image` is a result of `preprocessing.crop_and_resize`."""
        return self.compute_outputs([resized_image])[0]

    def compute_outputs(self, resized_images: Iterable[np.ndarray]) -> list[ModelOutput]:
        return self.run_batches(map(self.preprocessing.encode, resized_images))

    def run_batches(self, encoded_images: Iterable[Any]) -> list[ModelOutput]:
        """One output for each result of `preprocessing.encode`."""
        outputs = []
        for batch in batched(encoded_images, self.batch_size, strict=False):
            fields = ModelOutput(*self.run(self.collate(batch)))
            for index in range(len(batch)):
                outputs.append(ModelOutput._make(None if values is None else values[index] for values in fields))
        return outputs

    def explain(self, resized_image: np.ndarray) -> Explanation:
        if self.has_class_maps:
            return Explanation(self.decision_rule, self.compute_output(resized_image))
        return Explanation.from_occlusion(self.decision_rule, resized_image, self.compute_outputs)

    def rename(self, renames: Mapping[str, str]) -> Self:
        """A copy with other names for labels and findings. Labels that get the same name are summed.

        Args:
            renames: Old names, in any case, to new names. A name that the model lacks is ignored.
        """
        return self._map_outputs(rename_outputs(self.decision_rule, renames)) if renames else self

    def _map_outputs(self, rule: DecisionRule) -> Self:
        mapping = OutputMapping(rule, self.derives_labels)

        def run(batch: Any) -> ModelOutput:
            return mapping.convert(ModelOutput(*self.run(batch)))

        return replace(self, decision_rule=mapping.rule, run=run, derives_labels=mapping.derives_labels)


type ModelLike = ModelNameOrPath | Backend


def load_backend(model: ModelLike, trust_remote_code: bool = False) -> Backend:
    """Load a model for `predict`, `evaluate` or `audit`. It is cached until its files change.

    Args:
        model: A bundled model's name, or the directory or Hub repository of any transformers image classifier. A
            `Backend` is returned as is.
        trust_remote_code: Run the model's own Python files, if it needs them.

    Raises:
        ModelError: If the model is missing or unusable.
    """
    if isinstance(model, Backend):
        return model
    if callable(model):
        raise TypeError("a callable needs the names of its outputs: pass create_backend(model, labels=, findings=)")
    directory = resolve_model_directory(model, download_code=trust_remote_code)
    is_bundled = directory.parent == ZOO_DIRECTORY
    name = directory.name if is_bundled or find_local_directory(model) else str(model)
    with _load_locks.setdefault(directory, Lock()):
        key = compute_fingerprint(directory), name, trust_remote_code and not is_bundled
        if directory not in _backends or _backends[directory][0] != key:
            backend = _load_directory(directory, trust_remote_code)
            _backends[directory] = key, replace(backend, name=name, directory=directory)
        return _backends[directory][1]


def _load_directory(directory: Path, trust_remote_code: bool) -> Backend:
    config = read_model_json(directory, CONFIG_NAME)
    is_own_architecture = str(config.get("model_type")).startswith(_MODEL_TYPE_PREFIX)
    if is_own_architecture and config.get("problem_type") in (None, "single_label_classification"):
        return create_own_backend(directory, load_runner(directory))
    with limit_transformers_progress():
        if is_own_architecture:  # with raw scores, so it has neither a decision rule nor class maps
            from ..zoo.weights import load

            return _create_transformers_backend(*load(directory), str(directory))
        from .transformers_model import load_classifier

        return _create_transformers_backend(*load_classifier(directory, trust_remote_code), str(directory))


def create_own_backend(directory: Path, runner: Runner) -> Backend:
    config, preprocessing = read_model_json(directory, CONFIG_NAME), read_inference_preprocessing(directory)
    rule = DecisionRule.from_config(config)
    return Backend(rule, config["chest_gate"], preprocessing, runner.run, batch_size=runner.batch_size)


def create_backend(
    function: Callable[[np.ndarray], Any],
    labels: Sequence[str] = (),
    findings: Sequence[str] = (),
    *,
    image_size: int = 224,
    preprocess: Callable[[np.ndarray], Any] | None = None,
    finding_thresholds: Sequence[float] | None = None,
    batch_size: int = 32,
    chest_gate: bool = True,
    name: str | None = None,
) -> Backend:
    """Make a model of a Python callable, for the `model` argument of `predict`, `evaluate` or `audit`.

    Args:
        function: Maps a float32 batch of (images, image_size, image_size), in [0, 1] with bright bones, to an array
            or tensor of probabilities, (images, labels + findings). One thread calls it at a time.
        labels: The names of the mutually exclusive classes, whose probabilities sum to 1.
        findings: The names of the independent outputs. An output with an empty name is ignored.
        preprocess: Replaces the resize. It maps one result of `read_xray` to one array of the batch, in any thread.
        finding_thresholds: The probability from which each finding is positive. The default is 0.5.
        batch_size: The most images per call.
        chest_gate: Whether the input filter rejects what is not a frontal chest X-ray.
        name: For reports. The default is the function's.

    Raises:
        ValueError: For invalid names, thresholds or sizes.
    """
    if isinstance(labels, str) or isinstance(findings, str) or not len(labels) + len(findings):
        raise ValueError(f"labels or findings must list the function's outputs, got {labels!r} and {findings!r}")
    thresholds = [0.5] * len(findings) if finding_thresholds is None else list(map(float, finding_thresholds))
    if len(thresholds) != len(findings) or not all(0 <= threshold <= 1 for threshold in thresholds):
        raise ValueError(f"finding_thresholds must be {len(findings)} probabilities, got {thresholds}")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    transform = preprocess or PreprocessingConfig(image_size).crop_and_resize
    preprocessing = ThirdPartyPreprocessing(image_size, transform=transform)

    def run(batch: np.ndarray) -> ModelOutput:
        return convert_probabilities(function(batch), len(batch), len(labels), len(findings))

    rule = DecisionRule(list(map(str, labels)), findings=list(map(str, findings)), finding_thresholds=thresholds)
    name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
    return _adapt_third_party_backend(Backend(rule, chest_gate, preprocessing, run, name, batch_size=batch_size))


def _create_transformers_backend(model: Any, processor: Any, name: str) -> Backend:
    from .transformers_model import TransformersClassifier

    device = get_torch_device()
    classifier = TransformersClassifier(model.to(device), processor, name)
    names = classifier.output_names
    if classifier.is_multi_label:
        rule = DecisionRule([], findings=names, finding_thresholds=[0.5] * len(names))
    else:
        rule = DecisionRule(names)
    backend = Backend(
        rule,
        getattr(model.config, "chest_gate", True),
        classifier.preprocessing,
        classifier.run,
        parameter_count=model.num_parameters(),
        batch_size=CUDA_BATCH_SIZE if device == "cuda" else TORCH_CPU_BATCH_SIZE,
        collate=list,
    )
    return _adapt_third_party_backend(backend)


def _adapt_third_party_backend(backend: Backend) -> Backend:
    """`backend` has the model's own names, possibly no labels, and a `run` that need not be thread-safe."""
    lock, rule = Lock(), backend.decision_rule

    def run(batch: Any) -> Sequence[Any]:
        with lock:
            return backend.run(batch)

    adapted = replace(backend, run=run, has_class_maps=False, derives_labels=not rule.labels)
    return adapted._map_outputs(replace(rule, labels=rule.labels or [NORMAL, ABNORMAL]))


def get_inference_preprocessing(preprocessing: PreprocessingConfig, chest_gate: bool) -> PreprocessingConfig:
    """`chest_gate` turns `crop_borders` on: borders bias a chest model, even one that was trained without the crop."""
    return replace(preprocessing, crop_borders=preprocessing.crop_borders or chest_gate)


def read_inference_preprocessing(model_directory: Path) -> PreprocessingConfig:
    preprocessing = PreprocessingConfig.from_settings(read_model_json(model_directory, PREPROCESSOR_CONFIG_NAME))
    chest_gate = read_model_json(model_directory, CONFIG_NAME).get("chest_gate", True)
    return get_inference_preprocessing(preprocessing, chest_gate)
