"""Initializes, trains, calibrates and saves one classifier on a dataset that is already split."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedModel

from ..data.cache import load_cached_image
from ..data.dataset import SplitDataset
from ..data.examples import TRAIN, VALIDATION
from ..inference.input_filter import load_input_filter
from ..models.image_processing_cxr import CxrImageProcessor
from ..models.modeling_cxr import CxrPreTrainedModel
from ..models.preprocessing import PreprocessingConfig
from ..models.registry import create_model
from ..reading import Picture
from ..utils.storage import CONFIG_NAME, PREPROCESSOR_CONFIG_NAME
from ..zoo.weights import load_start
from .accelerator import (
    create_data_loader,
    optimize_convolutions,
    run_on_main,
    should_show_progress,
    should_transform_on_device,
)
from .calibration import calibrate
from .checkpoint import Checkpoint, Teacher
from .data import (
    BatchSource,
    ImageDataset,
    InputDataset,
    ProgressiveBatchSource,
    SampleBatch,
    Split,
    get_planned_size,
    plan_progressive_resizing,
)
from .feature_cache import FeatureCache, find_frozen_stages, get_view_size, skip_stages
from .recipes import Recipe
from .report import write_report
from .run_directory import CACHE_NAME, delete_cache
from .task import ClassificationTask
from .trainer import REDUCED_SIZE_KEY, fit, freeze_parameters

SAMPLE_SIZE = 300  # about how many training images the texture PCA is fitted on, and the input filter is tested on
MIN_FILTER_PASS_RATE = 0.8  # below this fraction of unchanged, accepted images, the model is saved without the filter
MIN_CACHED_VIEWS = 2000
INFERENCE_BATCH_SIZE = 16


def initialize_model(
    accelerator: Accelerator, recipe: Recipe, labels: Sequence[str], initial: Checkpoint | None = None, **settings: Any
) -> CxrPreTrainedModel:
    """The model of `recipe` on the device, in eval mode, with its frozen parameters marked.

    Args:
        initial: Replaces the pretrained backbone. The modules that it cannot initialize are never frozen.
        settings: Of the model's config; they override `recipe.model`.
    """
    torch.manual_seed(recipe.seed)
    model = create_model(recipe.model_type, id2label=dict(enumerate(labels)), **recipe.model | settings)
    new_modules = initial.copy_into(model) if initial else []
    if recipe.pretrained and not initial:
        with accelerator.local_main_process_first():
            load_start(model)
    freeze_parameters(model, "|".join([recipe.trainable, *new_modules]))
    optimize_convolutions(model.to(accelerator.device))
    return model.eval()


@torch.no_grad()
def predict_scores(
    accelerator: Accelerator,
    model: CxrPreTrainedModel,
    dataset: InputDataset,
    mixed_precision: bool = True,
    num_workers: int | None = None,
) -> Tensor:
    """(rows, scores) before calibration. The processes share the work, and each returns all rows in order."""
    loader = create_data_loader(accelerator, dataset.load, range(len(dataset)), INFERENCE_BATCH_SIZE, num_workers)
    loader, scores = accelerator.prepare_data_loader(loader), []
    is_quiet = not should_show_progress(accelerator)
    for inputs in tqdm(loader, "scoring", leave=False, delay=2, mininterval=2, disable=is_quiet):
        with accelerator.autocast() if mixed_precision else nullcontext():
            batch_scores = model.forward_head(model.forward_features(inputs.float())).float()
        scores.append(accelerator.gather_for_metrics(batch_scores))  # drops the padding only if called per batch
    return torch.cat(scores).cpu()


def train_classifier(
    accelerator: Accelerator,
    recipe: Recipe,
    preprocessing: PreprocessingConfig,
    dataset: SplitDataset,
    directory: Path,
    teacher: Teacher | None = None,
    initial: Checkpoint | None = None,
) -> None:
    """Write a transformers checkpoint and its report to `directory`. The held-out splits are scored once, last."""
    splits = {name: Split.from_rows(rows) for name, rows in dataset.splits.items()}
    train, validation = splits.pop(TRAIN), splits.pop(VALIDATION)
    recipe = recipe.resolve_steps(len(train), accelerator.num_processes)
    task = ClassificationTask(recipe, train, validation, accelerator.device)
    sample_paths = train.image_paths[:: max(1, len(train) // SAMPLE_SIZE)]
    if not initial:  # its weights expect its own texture PCA
        preprocessing = preprocessing.fit_resized(map(load_cached_image, sample_paths))
    if teacher:
        task.set_teacher_scores(_predict_teacher_scores(accelerator, teacher, task))
    uses_filter = recipe.model.get("chest_gate", _compute_filter_pass_rate(sample_paths) >= MIN_FILTER_PASS_RATE)
    model = initialize_model(accelerator, recipe, task.labels, initial, chest_gate=uses_filter, **task.head_settings)
    if train.findings and not (initial and initial.model.config.head_signature == task.head):
        _initialize_finding_biases(model, train)

    on_device = should_transform_on_device(accelerator)
    train_inputs = ImageDataset(train.image_paths, preprocessing, task.create_transform(), on_device=on_device)
    sample_batch: SampleBatch = BatchSource(train_inputs, task.create_sampler())
    validation_images = ImageDataset(validation.image_paths, preprocessing, on_device=on_device)
    validation_inputs: InputDataset = validation_images
    size_plan = {preprocessing.image_size: recipe.steps}
    frozen_stages = find_frozen_stages(model) if recipe.cached_epochs else []
    if frozen_stages:
        cache_directory = directory / CACHE_NAME / f"features-{dataset.summary['fingerprint']}"
        view_count = _count_cached_views(
            recipe, len(train), accelerator.num_processes, get_view_size(model, frozen_stages)
        )
        train_cache = FeatureCache(cache_directory / TRAIN, view_count)
        train_cache.fill(accelerator, frozen_stages, sample_batch, recipe.seed)
        validation_cache = FeatureCache(cache_directory / VALIDATION, len(validation))
        validation_cache.fill(accelerator, frozen_stages, BatchSource(validation_inputs))
        sample_batch, validation_inputs = train_cache.sample_batch, validation_cache
    elif recipe.min_image_size and model.supports_progressive_resizing:
        size_plan = plan_progressive_resizing(recipe.min_image_size, preprocessing.image_size, recipe.steps)
        samples_per_step = recipe.batch_size * accelerator.num_processes
        sample_batch = ProgressiveBatchSource(train_inputs, task.create_sampler(), size_plan, samples_per_step)

    def evaluate(completed_steps: int) -> dict[str, float]:
        """At the current training size, since a CNN's accuracy collapses at a much larger one."""
        size = get_planned_size(size_plan, completed_steps - 1)
        is_reduced = size < preprocessing.image_size
        scores = predict_scores(
            accelerator, model, replace(validation_images, size=size) if is_reduced else validation_inputs
        )
        metrics = task.compute_validation_metrics(model.compute_logits(scores), model.compute_finding_logits(scores))
        return metrics | {REDUCED_SIZE_KEY: size} if is_reduced else metrics

    config = replace(recipe, trainable=".*")  # `initialize_model` has frozen the parameters
    with skip_stages(model, len(frozen_stages)):
        state = fit(accelerator, model, sample_batch, task.compute_loss, config, directory, evaluate)
        scores = {VALIDATION: predict_scores(accelerator, model, validation_inputs)}
    calibrate(model.config, scores[VALIDATION], validation, task.class_prior, recipe.sensitivity)
    for name, split in splits.items():  # in float32 and with NumPy's preprocessing, as `cxr predict` runs
        inputs = ImageDataset(split.image_paths, preprocessing)
        scores[name] = predict_scores(accelerator, model, inputs, mixed_precision=False)

    run_on_main(accelerator, delete_cache, directory)  # first, so that a run with results never holds images
    run_on_main(accelerator, _save_model, model, preprocessing, directory)
    run_on_main(accelerator, write_report, accelerator, model, state, dataset, scores, directory)
    accelerator.free_memory()


def _count_cached_views(recipe: Recipe, image_count: int, process_count: int, bytes_per_view: int) -> int:
    requested_count = max(recipe.cached_epochs * image_count, MIN_CACHED_VIEWS)
    sampled_count = recipe.steps * recipe.batch_size * process_count
    max_count = recipe.max_cache_gigabytes * 1e9 / bytes_per_view or math.inf
    return math.ceil(min(requested_count, sampled_count, max_count))


def _predict_teacher_scores(accelerator: Accelerator, teacher: Teacher, task: ClassificationTask) -> Tensor:
    """The teacher's raw scores for the training images, without augmentation. An untrained score is NaN."""
    optimize_convolutions(teacher.model.to(accelerator.device))
    on_device = should_transform_on_device(accelerator)
    inputs = ImageDataset(task.train.image_paths, teacher.preprocessing, on_device=on_device)
    scores = predict_scores(accelerator, teacher.model, inputs)
    teacher.model.cpu()
    scores[:, list(teacher.untrained_scores)] = math.nan
    return scores


@torch.no_grad()
def _initialize_finding_biases(model: CxrPreTrainedModel, train: Split) -> None:
    """Start at each finding's prevalence, so that the first steps do not distort the backbone to learn it."""
    prevalences = torch.tensor([np.nanmean(targets) for targets in train.findings.values()])
    model.get_parameter(f"{model.head_name}.bias")[-len(prevalences) :] = prevalences.logit()


def _compute_filter_pass_rate(image_paths: Sequence[str]) -> float:
    results = [load_input_filter().validate_image(Picture(load_cached_image(path))) for path in image_paths]
    return sum(not result.reason and not result.corrections for result in results) / len(results)


def _save_model(model: CxrPreTrainedModel, preprocessing: PreprocessingConfig, directory: Path) -> None:
    """Without remote code, which `cxr export` adds."""
    PreTrainedModel.save_pretrained(model.to(memory_format=torch.contiguous_format), directory)
    CxrImageProcessor(**asdict(preprocessing)).to_json_file(directory / PREPROCESSOR_CONFIG_NAME)
    for path in directory.glob("model*.safetensors"):  # safetensors ignores the umask
        path.chmod((directory / CONFIG_NAME).stat().st_mode)
