"""Options for reading and splitting a dataset. The field names are command-line flags and keys of `run.json`."""

# ruff: noqa: RUF009  (`_create_option` returns a dataclass field)

from dataclasses import dataclass, field
from typing import Any, Literal

from huggingface_hub.dataclasses import strict

DUPLICATE_SIMILARITY = 0.92  # between the scores of duplicate and non-duplicate pairs: see benchmarks/near_copies.py
NO_COLUMN = "none"
UncertainLabels = Literal["ignore", "positive", "negative"]


def _create_option(default: object, help_text: str) -> Any:
    return field(default=default, metadata={"help": help_text})


@dataclass(kw_only=True)
class ColumnMapping:
    """How a label table is read. A column whose header is empty here is detected among the usual headers."""

    file_column: str = _create_option("", "header of the column of file names")
    label_column: str = _create_option("", "header of the column of true labels, or of each finding's, as A,B")
    patient_column: str = _create_option("", f"header of the column of patient ids, or {NO_COLUMN}")
    source_column: str = _create_option("", f"header of the column of sources, such as hospitals, or {NO_COLUMN}")
    split_column: str = _create_option("", f"header of the column of splits, or {NO_COLUMN}")
    view_column: str = _create_option("", f"header of the column that marks lateral views to skip, or {NO_COLUMN}")
    uncertain_labels: UncertainLabels = _create_option(
        "ignore", "the target for a finding that is -1, or that only a minority of readers marked"
    )

    def get_header(self, role: str) -> str:
        return getattr(self, f"{role}_column")


@strict
@dataclass(kw_only=True)
class SplitConfig(ColumnMapping):
    validation_share: float | int = _create_option(0.15, "fraction of the unassigned images for validation")
    test_share: float | int = _create_option(0.15, "fraction of the unassigned images for test")
    folds: int = _create_option(0, "number of cross-validation folds, or 0 for none")
    fold: int = _create_option(0, "the one fold to train, from 1, or 0 for each in turn")
    split_seed: int = _create_option(0, "seed of the stratified group split")
    hold_out_source: str = _create_option("", "a source whose images all become the external split")
    copy_similarity: float | int = _create_option(
        DUPLICATE_SIMILARITY, "similarity from which two images are near-duplicates; 1 groups only identical images"
    )

    def validate_ranges(self) -> None:
        if not 0 < self.validation_share < 1:
            raise ValueError(f"validation_share must be above 0 and below 1, got {self.validation_share}")
        if not 0 <= self.test_share < 1:
            raise ValueError(f"test_share must be at least 0 and below 1, got {self.test_share}")
        if not self.folds and self.validation_share + self.test_share >= 1:
            fractions = f"{self.validation_share} and {self.test_share}"
            raise ValueError(f"validation_share and test_share must add up to less than 1, got {fractions}")
        if self.folds < 0 or self.folds == 1:
            raise ValueError(f"folds must be 0, or 2 or more, got {self.folds}")
        if not 0 <= self.fold <= self.folds:
            raise ValueError(f"fold must be from 0 to folds, which is {self.folds}, got {self.fold}")
        if self.folds and self.hold_out_source:
            raise ValueError(f"folds must be 0 with hold_out_source, as they have no external split, got {self.folds}")
        if self.split_seed < 0:
            raise ValueError(f"split_seed must be 0 or more, got {self.split_seed}")
        if not 0.5 <= self.copy_similarity <= 1:
            raise ValueError(f"copy_similarity must be from 0.5 to 1, got {self.copy_similarity}")
