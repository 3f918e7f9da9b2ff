"""The inputs of the model audits: a model's predictions for every held-out image, and a sample of those images."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...data.examples import EXTERNAL, NO_SOURCE, TEST, TRAIN, VALIDATION, Example
from ...data.labels import match_spellings, normalize_label
from ...data.sources import list_run_sources
from ...inference.backends import Backend
from ...inference.prediction import PredictionResult, predict_image
from ...inference.segmentation import compute_lung_mask
from ...models.labels import DecisionRule
from ...reading import Picture, Source
from ...reading.reader import read_radiograph
from ...utils.parallel import map_in_threads, track_progress
from ...utils.storage import PREDICTIONS_NAME, RESULTS_NAME, RUN_NAME
from ...zoo.registry import read_model_json
from ..bootstrap import Estimate
from ..evaluation import apply_run_splits, find_scorable_examples, resolve_label_names
from ..predictions import PredictionTable, concatenate_tables, get_finding_targets, relabel
from ..records import read_records
from ..scoring import score_examples
from .context import AuditDataset, CannotRunError, require_sample_size

MIN_LUNG_FRACTION, MAX_LUNG_FRACTION = 0.05, 0.7  # of the image; outside this range, the segmentation has failed
# Saved predictions are used for a source if the model reproduces this many, to this median difference in probability.
VERIFICATION_SIZE, VERIFICATION_TOLERANCE = 8, 0.02


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The options of `run.audit`.

    Attributes:
        source_aliases: The sources that were renamed in the dataset, by their names in the model's files.
    """

    sample: int
    sample_per_source: int | None
    seed: int
    unseen: bool
    saved_only: bool
    pictures: bool
    sources_before_2020: Collection[str]
    source_aliases: Mapping[str, str]
    renames: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class PredictionContext:
    """The input of the audits that need no image. Every `index` is a row of `predictions`.

    Attributes:
        merged_label_map: The labels' names in `cxr evaluate`, which merges diseases if either side has only normal
            and abnormal.
        known_sources: Those that the model was trained or selected on.
        stored_estimates: The model's own results on its test split, or else its validation split, or empty.
        saved_count: How many of `predictions` were read from the model's `predictions.csv`.
    """

    predictions: PredictionTable
    merged_label_map: Mapping[str, str]
    known_sources: Collection[str]
    stored_estimates: Mapping[str, Estimate]
    saved_count: int
    sources_before_2020: Collection[str] = ()
    unseen: bool = False
    pictures: bool = False

    @cached_property
    def label_predictions(self) -> PredictionTable:
        """`predictions` under `merged_label_map`, for the audits that need the probability of the true label."""
        return relabel(self.predictions, self.merged_label_map)

    @cached_property
    def is_out_of_domain(self) -> np.ndarray:
        """The mask of the images whose source the model was neither trained nor selected on."""
        sources, is_external = self.predictions.sources, self.unseen | (self.predictions.metadata["split"] == EXTERNAL)
        return np.where(sources == NO_SOURCE, is_external, ~np.isin(sources, list(self.known_sources)))

    def read_thumbnails(self, indices: Sequence[int]) -> dict[int, np.ndarray]:
        """The pixels of those `indices` that the report can show."""
        return {}


@dataclass(frozen=True, kw_only=True)
class ModelContext(PredictionContext):
    """The input of the audits that alter images. Each stage runs on first use.

    Attributes:
        positions: The row of `dataset` for each of `predictions`.
        label_map: Each of the model's labels to its name in `predictions`.
        held_out_count: More than the rows of `predictions` only with `sample_per_source`.
    """

    dataset: AuditDataset
    backend: Backend
    positions: np.ndarray
    label_map: Mapping[str, str]
    held_out_count: int
    sample_size: int
    seed: int

    @cached_property
    def decision_rule(self) -> DecisionRule:
        """The model's rule, with its labels spelled as in `predictions`."""
        return replace(self.backend.decision_rule, labels=[self.label_map[label] for label in self.backend.labels])

    @cached_property
    def sample(self) -> dict[int, tuple[Picture, PredictionResult]]:
        """Up to `sample_size` accepted images by index, balanced over the labels, with a new prediction for each."""

        def predict_file(file: Source) -> tuple[Picture, PredictionResult]:
            image = read_radiograph(file, self.backend.preprocessing)
            return image, predict_image((file.name, image), self.backend)

        description = f"accepted images with a model label ({', '.join(self.backend.labels)})"
        candidates = np.flatnonzero(self.label_predictions.is_scorable)
        require_sample_size(len(candidates), description)
        shuffled = np.random.default_rng(self.seed).permutation(candidates)
        labels = pd.Series(self.predictions.y_true[shuffled])
        order = np.argsort(labels.groupby(labels).cumcount().to_numpy(), kind="stable")
        files = self._get_files(shuffled[order[: self.sample_size]].tolist())
        results = zip(files, map_in_threads(predict_file, files.values()), strict=True)
        # The input filter may reject an image that has a prediction, since a training run's predictions bypass it.
        sample = {index: (image, result) for index, (image, result) in results if result.prediction["status"] == "ok"}
        require_sample_size(len(sample), description)
        return sample

    @cached_property
    def lung_masks(self) -> dict[int, np.ndarray]:
        """The plausible masks of `sample` by index, aligned with the model's input."""

        def segment_image(index: int) -> np.ndarray:
            image = self.sample[index][1].image
            assert image is not None
            mask = compute_lung_mask(Picture(image))
            return self.backend.preprocessing.crop_and_resize(mask.astype(np.float32)) > 0.5

        indices = list(self.sample)
        try:
            segment_image(indices[0])  # loads the segmenter once, before the worker threads start
        except (OSError, ValueError) as error:
            logging.getLogger(__name__).warning("%s", error)  # it may hold a local path, so the report omits it
            raise CannotRunError("The lung segmenter could not be loaded. Its first use needs the network.") from None
        masks = zip(indices, map_indices(segment_image, indices, "segmenting"), strict=True)
        return {index: mask for index, mask in masks if MIN_LUNG_FRACTION <= mask.mean() <= MAX_LUNG_FRACTION}

    def read_thumbnails(self, indices: Sequence[int]) -> dict[int, np.ndarray]:
        files = self._get_files(indices if self.pictures else [])
        return {index: read_radiograph(file, self.backend.preprocessing).pixels for index, file in files.items()}

    def _get_files(self, indices: Sequence[int]) -> dict[int, Source]:
        files = dict(self.dataset.stream_files(self.positions[index] for index in indices))
        return {index: files[self.positions[index]] for index in indices}


def map_indices[T](function: Callable[[int], T], indices: Sequence[int], description: str) -> list[T]:
    return list(track_progress(map_in_threads(function, indices), description, len(indices)))


def read_prediction_context(model_directory: Path) -> PredictionContext:
    """From the model's `predictions.csv`, without its weights or any image."""
    predictions = read_records(model_directory)
    return PredictionContext(
        predictions=predictions,
        merged_label_map={label: label for label in (*predictions.labels, *predictions.true_labels)},
        known_sources=_read_run_sources(model_directory),
        stored_estimates=_read_stored_estimates(model_directory),
        saved_count=len(predictions),
    )


def create_model_context(dataset: AuditDataset, backend: Backend, options: AuditOptions) -> ModelContext:
    """Take the model's saved predictions for the sources that they cover, and score the other held-out images.

    Raises:
        CannotRunError: No held-out image has a target.
    """
    saved = read_saved_predictions(backend, options.source_aliases)
    if options.saved_only:
        if saved is None:
            raise ValueError(f"saved_only needs a {PREDICTIONS_NAME} with the labels of {backend.name}")
        rows = dataset.rows[dataset.rows["id"].isin(saved.ids)]
    else:
        rows = _select_held_out(dataset, backend, options.unseen)
    tables, held_out_count = [], len(rows)
    if saved is not None:
        if not options.saved_only:
            saved = saved[np.isin(saved.sources, _select_verified(saved, dataset, rows, backend))]
        saved = _match_rows(saved, rows)
        tables, rows = [saved], rows.drop(saved.metadata["position"])
    if options.sample_per_source:
        shuffled = rows.iloc[np.random.default_rng(options.seed).permutation(len(rows))]
        rows = shuffled.groupby("source").head(options.sample_per_source).sort_index()
    if not rows.empty:
        tables.append(_score_rows(dataset, rows, backend))
    table, label_map = _unify_labels(concatenate_tables(tables), options.renames)

    run_sources = {options.source_aliases.get(source, source) for source in _read_run_sources(backend.directory)}
    train_sources = set() if options.unseen else set(dataset.rows.loc[dataset.rows["split"] == TRAIN, "source"])
    return ModelContext(
        predictions=table,
        merged_label_map=_merge_labels(table),
        known_sources=run_sources or train_sources,
        stored_estimates=_read_stored_estimates(backend.directory),
        saved_count=0 if saved is None else len(saved),
        sources_before_2020=options.sources_before_2020,
        unseen=options.unseen,
        pictures=options.pictures,
        dataset=dataset,
        backend=backend,
        positions=table.metadata["position"],
        label_map=label_map,
        held_out_count=held_out_count,
        sample_size=options.sample,
        seed=options.seed,
    )


def _select_held_out(dataset: AuditDataset, backend: Backend, unseen: bool) -> pd.DataFrame:
    """The rows that the model was not trained on, and that have a label or a target for one of its findings."""
    rows = dataset.rows
    if not unseen:
        is_own_run = bool(_read_model_file(backend.directory, RUN_NAME))
        if not is_own_run:  # training's random split says nothing about another model
            rows = rows.assign(split=rows["provided_split"].replace("", TEST))
        splits = [example.split for example in apply_run_splits(dataset.create_examples(rows), backend.directory, [])]
        masks = [mask for names in ([TEST, EXTERNAL], [VALIDATION]) if (mask := np.isin(splits, names)).any()]
        if not masks:
            raise CannotRunError("The dataset has no held-out split. If the model was not trained on it, add --unseen.")
        rows = dataset.rows[masks[0]]
    try:
        return rows[find_scorable_examples(dataset.create_examples(rows), backend.decision_rule.findings, [])]
    except ValueError:
        raise CannotRunError("No held-out image has a label, or a target for one of the model's findings.") from None


def _score_rows(dataset: AuditDataset, rows: pd.DataFrame, backend: Backend) -> PredictionTable:
    """`rows` must be in the dataset's order. Their groups are distinct from those of any saved predictions."""
    files = (file for _, file in dataset.stream_files(rows.index))
    groups = np.strings.add("scored ", rows["bootstrap_group"].to_numpy(str))
    examples = dataset.create_examples(
        rows.assign(split=rows["split"].mask(rows["provided_split"] == EXTERNAL, EXTERNAL))
    )
    return _set_positions(score_examples(backend, examples, files, groups), rows.index.to_numpy())


def _set_positions(table: PredictionTable, positions: np.ndarray) -> PredictionTable:
    metadata = {name: table.metadata[name] for name in ("id", "split", "source", "status")}
    return replace(table, metadata=metadata | {"position": positions})


def read_saved_predictions(backend: Backend, source_aliases: Mapping[str, str]) -> PredictionTable | None:
    """The model's `predictions.csv`, if it has one with its present labels and findings."""
    if not (backend.directory and (backend.directory / PREDICTIONS_NAME).exists()):
        return None
    try:
        table = read_records(backend.directory)
    except ValueError:  # a third-party directory may use the name for another format
        return None
    if list(table.labels) != backend.labels or list(table.findings) != list(backend.decision_rule.findings):
        return None
    sources = np.array([source_aliases.get(source, source) for source in table.sources.tolist()], str)
    return replace(table, metadata={**table.metadata, "source": sources})


def _match_rows(saved: PredictionTable, rows: pd.DataFrame) -> PredictionTable:
    """The part of `saved` whose source and id identify one of `rows`, with the position of that row."""
    keys = ["source", "id"]
    saved_rows = pd.DataFrame({key: saved.metadata[key] for key in keys}, dtype=object).reset_index(names="index")
    matches = saved_rows.drop_duplicates(keys, keep=False).merge(
        rows[keys].astype(object).drop_duplicates(keep=False).reset_index(names="position"), on=keys
    )
    return _set_positions(saved[matches["index"].to_numpy()], matches["position"].to_numpy())


def _select_verified(saved: PredictionTable, dataset: AuditDataset, rows: pd.DataFrame, backend: Backend) -> list[str]:
    """The sources for which `saved` has exactly `rows`, with their targets, and is reproduced by the model.

    Equal names do not prove equal images, nor that the model is still the one that made the predictions.
    """
    rule, samples = backend.decision_rule, []
    for source, table in _match_rows(saved, rows).group_by("source").items():
        examples = dataset.create_examples(rows.loc[table.metadata["position"]])
        accepted = table[table.has_prediction]
        if (
            len(table) == (saved.sources == source).sum() == (rows["source"] == source).sum()
            and table.y_true.tolist() == [example.label for example in examples]
            and np.array_equal(_stack_findings(table, "targets"), get_finding_targets(examples, rule.findings), True)
            and len(accepted)
            and (np.array(rule.labels)[rule.predict_indices(accepted.probabilities)] == accepted.y_pred).all()
        ):
            samples.append(accepted[np.random.default_rng(0).permutation(len(accepted))[:VERIFICATION_SIZE]])
    if not samples:
        return []
    expected = concatenate_tables(samples)
    expected = expected[np.argsort(expected.metadata["position"])]
    actual = _score_rows(dataset, rows.loc[expected.metadata["position"]], backend)
    first, second = (np.c_[each.probabilities, _stack_findings(each, "probabilities")] for each in (expected, actual))
    differences = pd.Series(np.abs(first - second).max(1)).fillna(1).groupby(expected.sources).median()
    return differences.index[differences <= VERIFICATION_TOLERANCE].tolist()


def _stack_findings(table: PredictionTable, field: str) -> np.ndarray:
    """(rows, findings), for a field of `FindingColumns`."""
    columns = [getattr(columns, field) for columns in table.findings.values()]
    return np.array(columns, float).reshape(len(columns), len(table)).T


def _unify_labels(table: PredictionTable, renames: Mapping[str, str]) -> tuple[PredictionTable, dict[str, str]]:
    """Rename the true labels, and spell the model's labels as they are. Also returns the model's label map."""
    old_names = match_spellings(renames, table.true_labels)
    new_names = {old_names[old]: normalize_label(new) for old, new in renames.items()}
    y_true = [new_names.get(label, label) for label in table.y_true.tolist()]
    label_map = match_spellings(table.labels, sorted(set(y_true) - {""}))
    return relabel(replace(table, y_true=np.array(y_true, str)), label_map), label_map


def _merge_labels(table: PredictionTable) -> dict[str, str]:
    try:
        return resolve_label_names(table.labels, [Example("", label) for label in table.true_labels], {}, [])
    except ValueError:  # no label in common, which each audit reports
        return {label: label for label in (*table.labels, *table.true_labels)}


def _read_model_file(model_directory: Path | None, name: str) -> dict[str, Any]:
    """An optional JSON file of the model."""
    return read_model_json(model_directory, name) if model_directory and (model_directory / name).exists() else {}


def _read_run_sources(model_directory: Path | None) -> set[str]:
    return list_run_sources(_read_model_file(model_directory, RUN_NAME)) - {NO_SOURCE}


def _read_stored_estimates(model_directory: Path | None) -> dict[str, Estimate]:
    by_split = _read_model_file(model_directory, RESULTS_NAME).get("by_split", {})
    return by_split.get(TEST) or by_split.get(VALIDATION) or {}
