"""`cxr train` and `train/run.py`: from the options to a finished run, with one model or one for each fold."""

import argparse
import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from ..benchmark.metrics import get_metric
from ..benchmark.records import write_fold_results
from ..benchmark.reports import format_estimate
from ..data.cache import ImageCache
from ..data.config import NO_COLUMN, SplitConfig
from ..data.dataset import SplitDataset, load_dataset
from ..data.examples import TRAIN
from ..data.layouts import index_dataset
from ..data.splits import MAX_LISTED_SOURCES
from ..hub.metadata import describe_lineage
from ..models.labels import DEFAULT_LABELS
from ..models.preprocessing import PreprocessingConfig
from ..models.registry import create_config, create_model
from ..utils.parallel import limit_transformers_progress
from ..utils.storage import CONFIG_NAME, RESULTS_NAME, SPLITS_NAME, read_json
from ..zoo.registry import ModelNameOrPath, resolve_model_directory
from . import run_directory
from .accelerator import create_accelerator, run_on_main, synchronize_errors
from .arguments import add_config_arguments, override_config, run_with_error_handling
from .checkpoint import Checkpoint, Teacher
from .classifier import train_classifier
from .data import Split
from .recipes import RECIPES, Recipe
from .run_directory import acquire_run_directory
from .task import select_head

_DEFAULT_RECIPE = "compact"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a classifier. Repeat the command to resume it.")
    add_arguments(parser)
    run_with_error_handling(partial(train_from_arguments, parser.parse_args(argv)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    recipe_help = "the architecture and hyperparameters, which other options override (default: %(default)s)"
    add("--recipe", choices=RECIPES, default=_DEFAULT_RECIPE, type=str.lower, help=recipe_help)
    add("--data", required=True, help="a directory of images, a `datasets` directory or a Hub dataset")
    add("--labels", type=Path, metavar="FILE", help="a CSV, TSV or Excel table of files and labels")
    add("--output", type=Path, required=True, help="a new directory, or an unfinished run to resume")
    add("--start", metavar="MODEL", help="the initial checkpoint to fine-tune, of the recipe's architecture")
    add("--teacher", metavar="MODEL", help="a model with the data's labels and findings, for distillation")
    add("--skip-test", action="store_true", help="report on the validation split, and do not score the test split")
    add("--tracker", help="also log to one of accelerate's trackers, such as tensorboard")
    add_config_arguments(parser, [RECIPES[_DEFAULT_RECIPE], *RECIPES.values()], "recipe")


def train_from_arguments(arguments: argparse.Namespace) -> None:
    recipe = run_directory.read_saved_recipe(arguments.output, arguments.recipe) or RECIPES[arguments.recipe]
    if arguments.epochs is not None:
        recipe = replace(recipe, steps=0, least_steps=0)
    options = {name: getattr(arguments, name) for name in ("labels", "teacher", "start", "skip_test", "tracker")}
    with limit_transformers_progress():
        train(arguments.recipe, override_config(recipe, arguments), arguments.data, arguments.output, **options)


def train(
    recipe_name: str,
    recipe: Recipe,
    data: str | Path,
    output: Path,
    *,
    labels: Path | None = None,
    teacher: ModelNameOrPath | None = None,
    start: ModelNameOrPath | None = None,
    skip_test: bool = False,
    tracker: str | None = None,
) -> None:
    """Train, or resume an unfinished run with the same arguments. They are the options of `add_arguments`."""
    is_version_1 = run_directory.is_version_1_run(output)
    if is_version_1:
        recipe = replace(recipe, crop_borders=False)

    # Invalid settings fail here, before any image is decoded.
    preprocessing = _create_preprocessing(recipe)
    if tracker and tracker not in (installed := [str(name) for name in get_available_trackers()]):
        raise ValueError(f"--tracker must be installed ({', '.join(installed) or 'none is'}), got {tracker!r}")
    initial = Checkpoint.from_pretrained(start) if start else None
    if initial:
        preprocessing = replace(initial.preprocessing, crop_borders=recipe.crop_borders)
        initial.copy_into(create_model(recipe.model_type, **recipe.model))
    teacher_model = teacher or recipe.default_teacher
    teacher_checkpoint = Teacher.from_pretrained(teacher_model) if teacher_model else None

    accelerator = create_accelerator(tracker, output)
    settings = {
        "recipe": recipe_name,
        **recipe.to_dict(),
        "start": initial and initial.hash_weights(),
        "start_fingerprint": initial and _hash_checkpoint(initial),
        "processes": accelerator.num_processes,
    }
    if not is_version_1:  # a version-1 run would record a wrong flag before its data is compared
        settings["skip_test"] = skip_test

    def load(directory: Path, split_config: SplitConfig) -> SplitDataset:
        (output / run_directory.CACHE_NAME).mkdir(mode=0o700, exist_ok=True)
        cache_directory, transform = output / run_directory.IMAGE_CACHE_PATH, preprocessing.crop_and_resize
        if is_version_1:  # it kept the rows that are marked lateral
            index = index_dataset(data, labels, replace(split_config, view_column=NO_COLUMN))
            cache = ImageCache(cache_directory, transform, preprocessing)
            if dataset := run_directory.load_version_1_dataset(directory, index, split_config, cache, not skip_test):
                return dataset
        return load_dataset(data, labels, split_config, transform, cache_directory, not skip_test, preprocessing)

    def select_teacher(dataset: SplitDataset) -> Teacher | None:
        if not teacher_checkpoint:
            return None
        config, head = teacher_checkpoint.model.config, select_head(recipe, Split.from_rows(dataset.splits[TRAIN]))
        actual, expected = (config.head_signature, config.image_size), (head, preprocessing.image_size)
        if teacher and actual != expected:
            raise ValueError(f"--teacher must have this run's head and image size, {expected}, got {actual}")
        return teacher_checkpoint if actual == expected else None

    def record(directory: Path, dataset: SplitDataset) -> None:
        if not is_version_1:
            _validate_source_settings(recipe, RECIPES.get(recipe_name, Recipe()), dataset)
            if directory != output:  # the folds are pooled, so all must have the same rows
                run_directory.record_settings(output, {"rows_fingerprint": _hash_rows(dataset)})
        used_teacher = select_teacher(dataset)
        fingerprint = used_teacher and _hash_checkpoint(used_teacher)
        for each in dict.fromkeys([output, directory]):
            run_directory.record_settings(each, {"teacher": bool(used_teacher), "teacher_fingerprint": fingerprint})
        if start:
            run_directory.update_metadata(directory, {"start_runs": describe_lineage(resolve_model_directory(start))})
        run_directory.record_dataset(directory, dataset.summary)
        if not (is_version_1 and (directory / SPLITS_NAME).exists()):  # the next resume reads it again
            dataset.save(directory)
        _print_dataset_summary(dataset)

    def train_fold(directory: Path, fold: int) -> None:
        split_config, fold_recipe = replace(recipe.split, fold=fold), recipe
        with synchronize_errors():
            if accelerator.is_main_process:
                dataset = load(directory, split_config)
                record(directory, dataset)
        if not accelerator.is_main_process:  # after the main process has filled the image cache
            dataset = load(directory, split_config)
        if is_version_1 and _select_hierarchy(recipe, dataset) != list(DEFAULT_LABELS):
            fold_recipe = replace(recipe, two_questions=False, source_shares={})
        with _open_trackers(accelerator, directory.resolve().name, settings | {"fold": fold}):
            fold_teacher = select_teacher(dataset)
            train_classifier(accelerator, fold_recipe, preprocessing, dataset, directory, fold_teacher, initial)
        run_on_main(accelerator, _finish_run, directory)

    with acquire_run_directory(accelerator, output, settings, RESULTS_NAME):
        if recipe.split.fold or not recipe.split.folds:
            train_fold(output, recipe.split.fold)
        else:
            directories = [output / f"fold-{fold}" for fold in range(1, recipe.split.folds + 1)]
            for fold, directory in enumerate(directories, 1):
                if not (directory / RESULTS_NAME).exists():
                    with acquire_run_directory(accelerator, directory, settings | {"fold": fold}, RESULTS_NAME):
                        train_fold(directory, fold)
            run_on_main(accelerator, run_directory.delete_cache, output)  # a run with results never holds images
            run_on_main(accelerator, write_fold_results, directories, output)
            run_on_main(accelerator, _finish_run, output)
    accelerator.end_training()


def _create_preprocessing(recipe: Recipe) -> PreprocessingConfig:
    config = create_config(recipe.model_type, **recipe.model)
    allowed = {field.name for field in fields(PreprocessingConfig)} - {"image_size", "crop_borders"}
    if not recipe.preparation.keys() <= allowed:
        raise ValueError(f"preparation must have keys among {', '.join(sorted(allowed))}, got {recipe.preparation}")
    texture = getattr(config, "texture", "none")
    if recipe.preparation.get("texture", texture) != texture:
        raise ValueError(f"preparation must have the model's texture, {texture!r}, got {recipe.preparation}")
    settings: dict[str, Any] = recipe.preparation | {"texture": texture}
    return PreprocessingConfig(image_size=config.image_size, crop_borders=recipe.crop_borders, **settings)


def _select_hierarchy(recipe: Recipe, dataset: SplitDataset) -> list[str]:
    return select_head(recipe, Split.from_rows(dataset.splits[TRAIN])).hierarchy


def _validate_source_settings(recipe: Recipe, bundled_recipe: Recipe, dataset: SplitDataset) -> None:
    """Reject values that would have no effect. Those of `bundled_recipe` name public sources, and are exempt."""
    sources = set(dataset.rows.query("split != ''")["source"])
    requirements = {
        "source_shares": (recipe.sampling == "balanced", "unless sampling is 'balanced'"),
        "source_offsets": (bool(_select_hierarchy(recipe, dataset)), "for a softmax"),
    }
    for name, (has_effect, condition) in requirements.items():
        values = getattr(recipe, name)
        if not values or values == getattr(bundled_recipe, name):
            continue
        if not values.keys() <= sources:
            listed_sources = ", ".join(sorted(sources)[:MAX_LISTED_SOURCES])
            raise ValueError(f"{name} must be keyed by sources of the data ({listed_sources}), got {values}")
        if not has_effect:
            raise ValueError(f"{name} must be empty {condition}, got {values}")


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def _hash_rows(dataset: SplitDataset) -> str:
    """Does not depend on the fold."""
    rows = dataset.rows.query("split != ''")[["id", "label", "source", "group"]]
    return _hash_json(sorted(rows.to_numpy().tolist()))


def _hash_checkpoint(checkpoint: Checkpoint) -> str:
    labels, hierarchy, findings = checkpoint.model.config.head_signature
    return _hash_json(
        [checkpoint.hash_weights(), [labels, bool(hierarchy), *findings], asdict(checkpoint.preprocessing)]
    )


@contextmanager
def _open_trackers(accelerator: Accelerator, run_name: str, settings: dict[str, Any]) -> Iterator[None]:
    """`init_trackers` appends to the open trackers, and `end_training` would also destroy the process group."""
    accelerator.init_trackers(run_name, {key: str(value) for key, value in settings.items()})
    try:
        yield
    finally:
        while accelerator.trackers:
            accelerator.trackers.pop().finish()


def _print_dataset_summary(dataset: SplitDataset) -> None:
    sizes = ", ".join(f"{len(rows):,} {split}" for split, rows in dataset.splits.items())
    print(f"Images: {sizes}. {dataset.summary['grouping']}", file=sys.stderr)
    for warning in dataset.summary["warnings"]:
        print(f"Warning: {warning}", file=sys.stderr)


def _finish_run(directory: Path) -> None:
    run_directory.delete_intermediate_files(directory)
    for split, estimates in read_json(directory / RESULTS_NAME)["by_split"].items():
        names = [name for name in ("accuracy", "auc", "mean_finding_auroc") if name in estimates]
        metrics = (f"{get_metric(name).title} {format_estimate(estimates, name)}" for name in names)
        print(f"{split}: {', '.join(metrics)}")
    if (directory / CONFIG_NAME).exists() and not read_json(directory / CONFIG_NAME)["chest_gate"]:
        print("Many training images are not upright frontal chest X-rays, so this model has no input filter.")
    print(f"Saved to {directory}.")
