"""The `data` subcommand, which rebuilds the training dataset."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_data_arguments(parser: ArgumentParser) -> None:
    description = "Rebuild the dataset from any of its original downloads, and list the missing ones."
    actions = parser.add_subparsers(required=True, metavar="ACTION", help="one of:")
    build = actions.add_parser("build", help=description, description=description)
    build.add_argument(
        "--sources", type=Path, required=True, metavar="DIR", help="holds the unpacked downloads, at any depth"
    )
    build.add_argument("--output", type=Path, required=True, metavar="DIR", help="a new or empty directory")


def run_data(arguments: Namespace) -> int:
    """Rebuild the dataset that the bundled models were trained and evaluated on."""
    from ..data.rebuild import PROBLEMS_NAME, XRAYS_NAME, FileStatus, build_dataset, read_manifest

    report = build_dataset(arguments.sources, arguments.output, read_manifest())
    print(report.to_table().to_text())
    problems_path = arguments.output / PROBLEMS_NAME
    if messages := report.describe_missing_downloads():
        print(f"\nMissing files (those of incomplete downloads are listed in {problems_path}):", *messages, sep="\n  ")
    print(f"\nWrote the dataset to {arguments.output / XRAYS_NAME}")
    if mismatched_count := report.get_total(FileStatus.MISMATCHED):
        print(
            f"cxr: warning: {mismatched_count:,} written images differ from the manifest's, so their labels and splits"
            f" may be wrong. The download may be another version; see {problems_path}",
            file=sys.stderr,
        )
    if unreadable_count := report.get_total(FileStatus.UNREADABLE):
        print(f"cxr: skipped {unreadable_count:,} unreadable files; see {problems_path}", file=sys.stderr)
    return int(unreadable_count > 0)
