"""What an audit is, and the input of the dataset audits: the dataset as provided."""

import math
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...data.cache import ImageCache, load_cached_image
from ...data.config import SplitConfig
from ...data.dataset import decode_dataset, split_dataset
from ...data.duplicates import find_duplicate_clusters, find_patients
from ...data.examples import TEST, TRAIN, VALIDATION, DatasetIndex, Example, SkippedExample
from ...data.layouts import index_dataset
from ...data.sources import MIN_CLASS_SIZE
from ...data.splits import hold_out_source
from ...reading import Source
from ...utils.directories import create_temporary_directory
from ..evaluation import format_group_names, get_patient_sort_key
from ..predictions import PredictionTable
from .blind import FEATURE_SLICES, blind_features, blind_probabilities
from .report import AuditResult

MIN_SAMPLE_SIZE = 20  # an audit does not run on fewer images
MAX_BASELINE_SIZE = 10_000


class CannotRunError(Exception):
    """The dataset or the model lacks what an audit needs. The message becomes the audit's summary."""


@dataclass(frozen=True)
class Audit[Input]:
    """`name` is a key of `AUDIT_TITLES`. `method` says what is measured, and `rule` how that gives the status."""

    name: str
    method: str
    rule: str
    run: Callable[[Input], AuditResult]


def define_audit(name: str, method: str, rule: str) -> Callable[[Callable[[Any], AuditResult]], Audit[Any]]:
    return partial(Audit, name, method, rule)


def require_sample_size(count: int, description: str) -> None:
    if count < MIN_SAMPLE_SIZE:
        raise CannotRunError(f"It needs at least {MIN_SAMPLE_SIZE} {description}, and there are {count}.")


def correct_for_chance(score: float, chance: float) -> float:
    """Rescale `score` to 0 at `chance`, and 1 for a perfect score."""
    return (score - chance) / (1 - chance)


@dataclass(frozen=True)
class AuditDataset:
    """The input of the dataset audits: every readable image, including those that training would drop.

    Attributes:
        rows: Indexed by position in the `DatasetIndex`. The columns are `id`, `label`, `source`, `provided_split`,
            `patient` (a serial number, or NaN), `cluster` (equal for near-duplicates), the `bootstrap_group` of
            `cxr evaluate`, and training's `split` (empty for a dropped row) and `group`. `label` is empty where it is
            unknown.
        findings: A column for each finding, with the index of `rows`: 1, 0, or NaN where it is unknown.
        features: The `blind_features` of each row.
        is_splittable: Whether training accepts the dataset. If not, `split` is as provided, and a group is a patient.
    """

    rows: pd.DataFrame
    findings: pd.DataFrame
    features: np.ndarray
    is_splittable: bool
    patient_description: str
    skipped: list[SkippedExample]
    create_index: Callable[[], DatasetIndex]

    @property
    def test_split(self) -> str:
        """The split on which shortcut baselines are evaluated."""
        return TEST if (self.rows["split"] == TEST).any() else VALIDATION

    @cached_property
    def finding_baselines(self) -> dict[str, pd.DataFrame]:
        """For each finding with enough train images of both classes, every row's probability under each baseline."""
        baselines = {}
        for name, targets in self.findings.items():
            is_train = ((self.rows["split"] == TRAIN) & targets.notna()).to_numpy()
            y_true = np.where(targets[is_train], "present", "absent")
            if min((y_true == "present").sum(), (y_true == "absent").sum()) >= MIN_CLASS_SIZE:
                outputs = blind_probabilities(self.features[is_train], y_true, self.features, ["absent", "present"])
                baselines[name] = pd.DataFrame({key: outputs[key][:, 1] for key in FEATURE_SLICES}, self.rows.index)
        return baselines

    def create_examples(self, rows: pd.DataFrame) -> list[Example]:
        """`rows` are some of `self.rows`."""
        findings = self.findings.loc[rows.index].to_dict("index")
        return [
            Example(row.id, row.label, row.source, split=row.split, findings=_drop_unknown(findings[row.Index]))
            for row in rows.itertuples()
        ]

    def stream_files(self, positions: Iterable[int]) -> Iterator[tuple[int, Source]]:
        """In the dataset's order. It is indexed again, because the files of a Parquet table are a one-pass stream."""
        requested = set(positions)
        files = islice(self.create_index().files, max(requested) + 1) if requested else []
        return ((position, file) for position, file in enumerate(files) if position in requested)


def load_audit_dataset(
    data: str | os.PathLike[str],
    labels_path: Path | None,
    config: SplitConfig,
    predictions: PredictionTable | None = None,
) -> AuditDataset:
    """With `predictions`, only their images are decoded, and a sample for the shortcut baselines of their findings."""
    create_index = partial(index_dataset, data, labels_path, config)
    index = create_index()
    ids = {example.id for example in index.examples}
    if predictions is not None:
        ids = set(predictions.ids.tolist())
        others = [each.id for each in index.examples if predictions.findings and each.findings and each.id not in ids]
        ids.update(others[:: len(others) // MAX_BASELINE_SIZE + 1])
    with create_temporary_directory(Path(tempfile.gettempdir()), "cxr-audit-") as cache_directory:
        decoded = decode_dataset(index, ImageCache(cache_directory, blind_features), lambda example: example.id in ids)
        features = np.array([load_cached_image(path) for path in decoded.paths])
    if not decoded.examples:
        cause = f" {decoded.skipped[0].id}: {decoded.skipped[0].reason}" if decoded.skipped else ""
        raise ValueError(f"{os.fspath(data)} must hold readable images with labels, and has none.{cause}")

    examples, digests = hold_out_source(decoded.examples, config.hold_out_source), decoded.fingerprints["patient"]
    patients = find_patients(examples, digests.tolist(), decoded.index.patients_from)
    cells = [(example.id, example.label, example.source, example.split) for example in examples]
    rows = pd.DataFrame(cells, decoded.positions, ["id", "label", "source", "provided_split"], dtype=object)
    rows["patient"] = np.where(patients.is_known, patients.groups, np.nan)
    order = sorted(range(len(examples)), key=lambda row: get_patient_sort_key(examples[row]))
    sorted_groups = find_patients([examples[row] for row in order], digests[order].tolist()).groups
    rows["bootstrap_group"] = format_group_names(sorted_groups, [])[np.argsort(order)]
    rows["cluster"] = find_duplicate_clusters(decoded.fingerprints, config.copy_similarity)
    try:
        assigned = split_dataset(decoded, config).rows
    except ValueError:
        is_splittable, rows["split"] = False, rows["provided_split"]
        rows["group"] = np.where(patients.is_known, patients.groups, -1 - np.arange(len(rows)))
    else:
        is_splittable, rows["split"] = True, assigned["split"].tolist()
        rows["group"] = [group or f"alone {index}" for index, group in enumerate(assigned["group"])]
    findings = pd.DataFrame([example.findings for example in decoded.examples], rows.index, dtype=float)
    return AuditDataset(
        rows, findings, features, is_splittable, patients.description, list(decoded.skipped), create_index
    )


def _drop_unknown(findings: dict[str, float]) -> dict[str, float]:
    return {name: target for name, target in findings.items() if not math.isnan(target)}
