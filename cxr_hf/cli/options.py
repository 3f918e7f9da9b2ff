"""The options that several subcommands share."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

DATA_HELP = "an image directory, a datasets directory or a Hub dataset"
LABELS_HELP = "a CSV, TSV or Excel table of file names, and labels or findings"
_COLUMN_OPTIONS = ("file_column", "label_column", "patient_column", "source_column", "split_column", "view_column")
TABLE_OPTIONS = (*_COLUMN_OPTIONS, "uncertain_labels")


def add_column_arguments(parser: ArgumentParser) -> None:
    from ..data.config import ColumnMapping

    help_texts = {field.name: field.metadata["help"] for field in fields(ColumnMapping)}
    group = parser.add_argument_group("columns", "For a label table whose headers are not recognized, or ambiguous.")
    for name in _COLUMN_OPTIONS:
        group.add_argument(
            f"--{name.replace('_', '-')}", metavar="HEADER", help=f"{help_texts[name]} (default: detected)"
        )
    group.add_argument(
        "--uncertain-labels",
        choices=("ignore", "positive", "negative"),
        help="the target for a finding that is -1, or that a minority of readers marked (default: ignore)",
    )


def get_provided_options(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Omits the options that were not provided, so that the callee's defaults apply."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def parse_rename(text: str) -> tuple[str, str]:
    old, _, new = (part.strip() for part in text.rpartition("="))
    if not (old and new):
        raise ArgumentTypeError(f"must be OLD=NEW, such as TB=tuberculosis, got {text!r}")
    return old, new
