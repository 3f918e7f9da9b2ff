"""The dataset loader: index, decode, group, split. It owns `splits.csv` and `skipped.csv`."""

import hashlib
import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..models.preprocessing import PreprocessingConfig
from ..reading import ReadError, Source
from ..reading.errors import ErrorCode
from ..utils.parallel import map_in_threads, track_progress
from ..utils.storage import SPLITS_NAME
from ..utils.text import escape_control_characters, escape_formula, unescape_formula
from .cache import DEFAULT_PREPROCESSING, ImageCache
from .config import SplitConfig
from .duplicates import FINGERPRINT_DTYPE, find_groups, find_label_conflicts, find_patients
from .examples import (
    EXTERNAL,
    FINDING_PREFIX,
    SPLITS,
    TEST,
    TRAIN,
    VALIDATION,
    DatasetIndex,
    Example,
    SkipCode,
    SkippedExample,
)
from .findings import select_findings
from .label_tables import create_examples
from .layouts import index_dataset
from .sources import SOURCES, describe_source_confounding, get_credits
from .splits import assign_splits, hold_out_source

SKIPPED_NAME = "skipped.csv"
_SPLITS_COLUMNS = ["id", "label", "source", "group", "split"]
_HELD_OUT_SPLITS = (TEST, EXTERNAL)
_MAX_REPORTED_PER_CODE = 20


@dataclass(frozen=True)
class DecodedDataset:
    """The readable examples of `index`, as provided: with their own splits, duplicates and label conflicts.

    Attributes:
        positions: The position of each in `index.examples`.
        paths: The cache entry of each, for `load_cached_image`.
        fingerprints: A `FINGERPRINT_DTYPE` record for each.
    """

    index: DatasetIndex
    positions: list[int]
    paths: list[str]
    fingerprints: np.ndarray
    skipped: list[SkippedExample]

    @cached_property
    def examples(self) -> list[Example]:
        return [self.index.examples[position] for position in self.positions]


@dataclass(frozen=True)
class SplitDataset:
    """A dataset that is ready for training.

    Attributes:
        rows: `id`, `label`, `source`, `group`, `split` and `path` of each decoded example. `group` and `split` are ""
            where the example is not used. Then the targets `abnormal` and `finding_<name>`, NaN where unknown.
        summary: Counts, warnings, credits and a fingerprint of `splits`. It names no file and no patient.
        held_out: Whether `splits` includes `test` and `external`. If not, their `path` may be "".
    """

    rows: pd.DataFrame
    summary: dict[str, Any]
    skipped: Sequence[SkippedExample] = ()
    held_out: bool = True

    @cached_property
    def splits(self) -> dict[str, pd.DataFrame]:
        """The rows of each non-empty split, indexed from 0."""
        return {name: rows.reset_index(drop=True) for name, rows in _select_splits(self.rows, self.held_out).items()}

    @property
    def findings(self) -> list[str]:
        """The findings that have both positives and negatives in train."""
        return select_findings(self.rows).columns.tolist()

    def save(self, directory: Path) -> None:
        """Write `splits.csv` and `skipped.csv`. Both name files, so they are private."""
        directory.mkdir(parents=True, exist_ok=True)
        rows = pd.concat(_select_splits(self.rows, True).values())
        findings = select_findings(rows).map({1.0: "1", 0.0: "0"}.get).fillna("").add_prefix(FINDING_PREFIX)
        _write_csv(directory / SPLITS_NAME, rows[_SPLITS_COLUMNS].join(findings))
        if self.skipped:
            _write_csv(directory / SKIPPED_NAME, pd.DataFrame(self.skipped, dtype=object)[["id", "reason"]])
        else:
            (directory / SKIPPED_NAME).unlink(missing_ok=True)


def load_dataset(
    data: str | os.PathLike[str],
    labels_path: Path | None,
    config: SplitConfig,
    transform: Callable[[np.ndarray], np.ndarray],
    cache_directory: Path,
    held_out: bool = True,
    preprocessing: PreprocessingConfig = DEFAULT_PREPROCESSING,
) -> SplitDataset:
    """`index_dataset`, `decode_dataset` and `split_dataset` in turn. Skipped examples are listed on stderr.

    Args:
        transform, preprocessing: See `ImageCache`.
        held_out: See `SplitDataset`. Train and validation are the same either way.
    """
    if config.folds and not config.fold:
        raise ValueError(f"data is loaded one fold at a time, so fold must be from 1 to {config.folds}, got 0")
    index = index_dataset(data, labels_path, config)
    hold_out_source(index.examples, config.hold_out_source)  # a wrong name fails before any image is decoded
    # Unless the groups are provided, held-out images are needed to find their near-duplicates in train.
    undecoded_splits = _HELD_OUT_SPLITS if index.is_presplit and not held_out else ()
    cache = ImageCache(cache_directory, transform, preprocessing)
    decoded = decode_dataset(index, cache, lambda example: _is_used(example, config), undecoded_splits)
    skipped = list(decoded.skipped)
    try:
        return split_dataset(decoded, config, held_out, skipped)
    finally:  # the skipped examples often explain an error
        _report_skipped(skipped)


def decode_dataset(
    index: DatasetIndex,
    cache: ImageCache,
    is_selected: Callable[[Example], bool] = lambda example: True,
    undecoded_splits: Collection[str] = (),
) -> DecodedDataset:
    """Decode the selected examples into `cache`. One in `undecoded_splits` gets an empty path and fingerprint."""

    def fetch_entry(item: tuple[int, Source]) -> tuple[int, str, bytes] | SkippedExample:
        position, source = item
        example = index.examples[position]
        if example.split in undecoded_splits:
            return position, "", bytes(FINGERPRINT_DTYPE.itemsize)
        try:
            return position, *cache.fetch(source)
        except ReadError as error:
            code = SkipCode.NOT_FRONTAL_CHEST if error.code is ErrorCode.NOT_FRONTAL_CHEST else SkipCode.UNREADABLE
            return SkippedExample(example.id, error.reason, code)

    selection = list(map(is_selected, index.examples))
    items = ((position, source) for position, source in enumerate(index.files) if selection[position])
    positions, paths, fingerprints, skipped = [], [], bytearray(), list(index.skipped)
    for result in track_progress(map_in_threads(fetch_entry, items), "decoding", sum(selection)):
        if isinstance(result, SkippedExample):
            skipped.append(result)
        else:
            position, path, fingerprint = result
            positions.append(position)
            paths.append(path)
            fingerprints += fingerprint
    return DecodedDataset(index, positions, paths, np.frombuffer(fingerprints, FINGERPRINT_DTYPE), skipped)


def split_dataset(
    decoded: DecodedDataset, config: SplitConfig, held_out: bool = True, skipped: list[SkippedExample] | None = None
) -> SplitDataset:
    """Drop label conflicts, group by patient and by near-duplicate, and assign the groups to splits.

    Args:
        skipped: Is extended by each dropped example, also before an error. By default a copy of `decoded.skipped`.

    Raises:
        ValueError: If the dataset cannot be trained on.
    """
    index, skipped = decoded.index, list(decoded.skipped) if skipped is None else skipped
    rows = [row for row, example in enumerate(decoded.examples) if _is_used(example, config)]
    rows, warnings = _drop_label_conflicts(decoded, rows, skipped)
    if not rows:
        raise ValueError("--data must contain readable images with labels, and every one was skipped")
    examples = [decoded.examples[row] for row in rows]
    if index.has_only_train:
        examples = [replace(example, split="") for example in examples]
    examples = hold_out_source(examples, config.hold_out_source)
    if index.is_presplit:
        description = f"Images were grouped by {index.patients_from}, as provided."
        grouping = replace(find_patients(examples), description=description)
    else:
        grouping = find_groups(examples, decoded.fingerprints[rows], index.patients_from, config.copy_similarity)
    splits, split_warnings = assign_splits(examples, grouping.groups.tolist(), config, index.is_presplit)
    warnings += grouping.warnings + split_warnings

    assigned, groups = [replace(example, split="") for example in decoded.examples], [""] * len(decoded.examples)
    for row, example, group, split in zip(rows, examples, grouping.groups.tolist(), splits, strict=True):
        if split:
            assigned[row] = replace(example, split=split)
            # Only a public dataset's own group names are safe to store.
            groups[row] = example.patient if index.is_presplit and example.source in SOURCES else str(group + 1)
        else:
            reason = "The image shares a patient or a near-duplicate with a held-out split."
            skipped.append(SkippedExample(example.id, reason, SkipCode.LEAKAGE))
    if held_out and not config.folds and TEST not in splits:
        origin = "the external split" if EXTERNAL in splits else "validation, which also selected the model"
        warnings.append(f"There is no test split, so the metrics come from {origin}.")
    if skipped:
        warnings.append(f"In all, {len(skipped):,} files or rows were skipped. The run's {SKIPPED_NAME} says why.")
    dataset = create_split_dataset(decoded, assigned, groups, held_out, grouping.description, warnings)
    return replace(dataset, skipped=skipped)


def _is_used(example: Example, config: SplitConfig) -> bool:
    """Cross-validation ignores the provided held-out splits."""
    return not (config.folds and example.split in _HELD_OUT_SPLITS)


def _drop_label_conflicts(
    decoded: DecodedDataset, rows: list[int], skipped: list[SkippedExample]
) -> tuple[list[int], list[str]]:
    """The `rows` whose pixels have only one label, and warnings. A presplit dataset keeps every row."""
    examples, digests = [decoded.examples[row] for row in rows], decoded.fingerprints["pixels"].tolist()
    conflicts = find_label_conflicts(examples, [digests[row] or row for row in rows])
    if not conflicts:
        return rows, []
    warning = f"{len(conflicts):,} images are identical to one with another label"
    if decoded.index.is_presplit:
        return rows, [f"{warning}, and were kept as provided."]
    for position, other in conflicts.items():
        reason = f"The identical image {examples[other].id} has the label {examples[other].label}."
        skipped.append(SkippedExample(examples[position].id, reason, SkipCode.LABEL_CONFLICT))
    return [row for position, row in enumerate(rows) if position not in conflicts], [f"{warning}, and were skipped."]


def create_split_dataset(
    decoded: DecodedDataset,
    examples: Sequence[Example],
    groups: Sequence[str],
    held_out: bool = True,
    grouping: str = "",
    warnings: Sequence[str] = (),
) -> SplitDataset:
    """Give each row of `decoded` the label, source and split of one of `examples`, and one of `groups`."""
    columns = {name: [getattr(example, name) for example in examples] for name in ("id", "label", "source", "split")}
    rows = pd.DataFrame(columns).assign(group=groups)[_SPLITS_COLUMNS].assign(path=decoded.paths)
    targets, finding_warnings = _create_target_columns(examples)
    warnings = [*warnings, *finding_warnings]
    counts: dict[str, dict[str, dict[str, int]]] = {}
    fingerprint, digests = hashlib.sha256(), decoded.fingerprints["file"].tolist()
    for split, split_rows in _select_splits(rows, held_out).items():
        for (source, label), count in split_rows.query("label != ''").groupby(["source", "label"]).size().items():
            counts.setdefault(split, {}).setdefault(source, {})[label] = count
        for row, label, source in split_rows[["label", "source"]].itertuples():
            fingerprint.update(json.dumps([split, label, source, digests[row].hex()]).encode())
        if targets.notna().any(axis=None):
            fingerprint.update(targets.loc[split_rows.index].to_json(orient="split", index=False).encode())
    summary = {
        "fingerprint": fingerprint.hexdigest()[:16],
        "counts": counts,
        "warnings": [*describe_source_confounding(counts.get(TRAIN, {})), *warnings],  # hub relies on this order
        "grouping": grouping,
        "credits": get_credits(source for sources in counts.values() for source in sources),
    }
    return SplitDataset(rows.join(targets), summary, held_out=held_out)


def _create_target_columns(examples: Sequence[Example]) -> tuple[pd.DataFrame, list[str]]:
    """`abnormal` and the findings that can be trained, and warnings."""
    findings = pd.DataFrame([example.findings for example in examples], dtype=float).sort_index(axis=1)

    def has_both_targets(split: str) -> pd.Series:
        targets = findings[[example.split == split for example in examples]]
        return targets.eq(0).any() & targets.eq(1).any()

    is_trainable, warnings = has_both_targets(TRAIN), []
    if names := ", ".join(findings.columns[~is_trainable]):
        warnings.append(f"Findings that lack positives or negatives in train were dropped: {names}.")
    if names := ", ".join(findings.columns[is_trainable & ~has_both_targets(VALIDATION)]):
        warnings.append(f"Findings that lack positives or negatives in validation cannot be calibrated: {names}.")
    targets = findings.loc[:, is_trainable].add_prefix(FINDING_PREFIX)
    return targets.assign(abnormal=[example.abnormal for example in examples]), warnings


def _select_splits(rows: pd.DataFrame, held_out: bool) -> dict[str, pd.DataFrame]:
    splits = {name: rows[rows["split"] == name] for name in (SPLITS if held_out else (TRAIN, VALIDATION))}
    return {name: split_rows for name, split_rows in splits.items() if not split_rows.empty}


def read_splits(directory: Path) -> list[Example]:
    """The rows of the `splits.csv` in `directory`, with `group` as the patient. Empty if there is no such file."""
    if not (path := directory / SPLITS_NAME).is_file():
        return []
    rows = pd.read_csv(path, dtype=str, na_filter=False, usecols=_SPLITS_COLUMNS).map(unescape_formula)
    return create_examples(rows.rename(columns={"group": "patient"}))


def _write_csv(path: Path, rows: pd.DataFrame) -> None:
    rows.map(escape_control_characters).map(escape_formula).to_csv(path, index=False, lineterminator="\n")


def _report_skipped(skipped: Sequence[SkippedExample]) -> None:
    counts: Counter[SkipCode] = Counter()
    for name, reason, code in skipped:
        counts[code] += 1
        if counts[code] <= _MAX_REPORTED_PER_CODE:
            print(escape_control_characters(f"skipped: {name}: {reason}"), file=sys.stderr)
    if hidden_count := sum(max(count - _MAX_REPORTED_PER_CODE, 0) for count in counts.values()):
        print(f"skipped: {hidden_count:,} more for the same reasons, listed in {SKIPPED_NAME}.", file=sys.stderr)
