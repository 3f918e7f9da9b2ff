"""The result of indexing any layout: labelled examples, their files, and the examples that were skipped."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

from ..reading import Source

TRAIN, VALIDATION, TEST, EXTERNAL = SPLITS = ("train", "validation", "test", "external")
NO_SOURCE = "all"
NO_SPLIT = "all"  # in results and stored predictions

TEXT_FIELDS = ("id", "label", "source", "patient", "split")  # of `Example`
FINDING_PREFIX = "finding_"  # of a finding's column in a table
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", *WORKBOOK_SUFFIXES)  # of a label table

_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "val", "valid", "validate", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    "external": EXTERNAL,
}


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled image.

    Attributes:
        label: Empty if unknown, which needs `findings` or `abnormal`.
        patient: Never written to a file. It and `split` are empty when unknown.
        findings: 1 or 0 for each finding that is known to be present or absent.
        abnormal: The dataset's own target for normal against abnormal, from 0 to 1. NaN if it gives none.
        attributes: The cell of each requested subgroup attribute that has a column. Never written to a file.
    """

    id: str
    label: str
    source: str = NO_SOURCE
    patient: str = ""
    split: str = ""
    findings: Mapping[str, float] = field(default_factory=dict, hash=False)
    abnormal: float = field(default=math.nan, compare=False)
    attributes: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)


class SkipCode(StrEnum):
    """Why an example is not used."""

    NO_LABEL = "No label"
    UNKNOWN_LABEL = "The label means unknown"
    NO_FILE_NAME = "No file name"
    MISSING_FILE = "The file is missing or is not an image"
    NO_ROW = "No row in the label table"
    NO_SPLIT = "Not named after a split"
    EXCLUDED = "Excluded from its public dataset"
    LATERAL = "Marked as a lateral view"
    UNREADABLE = "Unreadable"
    NOT_FRONTAL_CHEST = "Not a frontal chest X-ray"
    LABEL_CONFLICT = "Identical to an image with another label"
    LEAKAGE = "Shares a patient or a near-duplicate with a held-out split"

    @property
    def description(self) -> str:
        return self.value


class SkippedExample(NamedTuple):
    id: str
    reason: str
    code: SkipCode


@dataclass(frozen=True)
class DatasetIndex:
    """The contents of `--data`, before any image is decoded.

    Attributes:
        files: One for each example, in order. It may be an iterator.
        patients_from: The origin of the examples' patients, as a noun phrase.
        is_grouped: Whether `patient` is a dataset's own `group` column.
        repeated_ids: The file of each label row that repeats an earlier row.
    """

    examples: list[Example]
    files: Iterable[Source]
    skipped: list[SkippedExample] = field(default_factory=list)
    patients_from: str = ""
    is_grouped: bool = False
    repeated_ids: list[str] = field(default_factory=list)

    @cached_property
    def has_only_train(self) -> bool:
        """`datasets` puts data without splits in `train`."""
        return {example.split for example in self.examples} == {TRAIN}

    @cached_property
    def is_presplit(self) -> bool:
        """Whether every example has its own group and split, and no group spans two splits."""
        pairs = {(example.patient, example.split) for example in self.examples}
        is_complete = all(group and split for group, split in pairs)
        return self.is_grouped and not self.has_only_train and is_complete and len(pairs) == len(dict(pairs))


@lru_cache
def parse_split_name(name: str) -> str:
    """The split that a directory or a cell names, or ""."""
    return _SPLIT_NAMES.get(re.sub(r"[ _-]?set$", "", name.strip().casefold()), "")


def find_split_name(names: Iterable[str]) -> str:
    """The first split that one of `names` names, or ""."""
    return next(filter(None, map(parse_split_name, names)), "")
