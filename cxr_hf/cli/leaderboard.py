"""The `leaderboard` and `models` subcommands."""

import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import cache
from pathlib import Path

from ..utils.text import escape_control_characters
from .evaluate import add_input_arguments, compute_evaluation
from .inference import add_format_argument

_LEADERBOARD_FORMAT_VERSION = 2


def add_board_argument(parser: ArgumentParser) -> None:
    board_help = "the directory of your own leaderboard entries (default: %(default)s)"
    parser.add_argument("--board", type=Path, default=Path("runs", "leaderboard"), metavar="DIR", help=board_help)


def add_leaderboard_arguments(parser: ArgumentParser) -> None:
    add_format_argument(parser, "markdown", "json")
    add_help = "a run or the output of `cxr evaluate`; with --data, any model, which is evaluated and timed"
    parser.add_argument("--add", dest="model", metavar="MODEL", help=add_help)
    parser.add_argument("--name", help="the new entry's name (default: that of MODEL, or of --predictions)")
    add_board_argument(parser)
    add_input_arguments(parser, required=False)


def run_leaderboard(arguments: Namespace) -> int:
    """Show which model to use, or add a model to your local copy of the leaderboard."""
    from ..benchmark.leaderboard.tables import format_leaderboard
    from ..experiments.results import build_leaderboard

    board_directory, exit_status = arguments.board.expanduser(), 0
    _validate_options(arguments)
    if arguments.model or arguments.predictions:
        exit_status = _add_entry(arguments, board_directory)
    protocols = build_leaderboard(board_directory)
    if arguments.format == "json":
        content = {"recommendation": protocols[0].recommendation, "protocols": list(map(asdict, protocols))}
        print(json.dumps({"format_version": _LEADERBOARD_FORMAT_VERSION, **content}, indent=1))
    else:
        print(format_leaderboard(protocols, is_markdown=arguments.format == "markdown"))
    return exit_status


def _validate_options(arguments: Namespace) -> None:
    """Raise ValueError for an option that would be ignored."""
    if (arguments.data or arguments.name) and not (arguments.model or arguments.predictions):
        raise ValueError("--data and --name require --add MODEL")
    if not (arguments.data or arguments.predictions):
        add_input_arguments(parser := ArgumentParser(), required=False)
        for name, default in vars(parser.parse_args([])).items():
            if getattr(arguments, name) != default:
                raise ValueError(f"--{name.replace('_', '-')} requires --data or --predictions")


def _add_entry(arguments: Namespace, board_directory: Path) -> int:
    """Return the exit status that `cxr evaluate` would."""
    from ..benchmark.leaderboard.entries import add_entry, add_evaluated_entry, get_default_name
    from ..inference.backends import load_backend

    exit_status = 0
    if arguments.data or arguments.predictions:
        backend = load_backend(arguments.model, arguments.trust_remote_code) if arguments.data else None
        name = arguments.name or (get_default_name(arguments.model) if backend else arguments.predictions.stem)
        evaluate = cache(lambda: compute_evaluation(arguments))
        directory = add_evaluated_entry(lambda: evaluate().table, backend, board_directory, name)
        for note in evaluate().notes:
            print(f"note: {escape_control_characters(note)}", file=sys.stderr)
        exit_status = int(bool(backend) and "error" in evaluate().table.metadata["status"])
    else:
        directory = add_entry(arguments.model, board_directory, arguments.name)
    print(f"Added {directory}. Delete that directory to remove the entry.", file=sys.stderr)
    return exit_status


def run_models(arguments: Namespace) -> int:
    """List the bundled models and their headline metrics."""
    from ..benchmark.reports import create_models_table

    print(create_models_table().to_text())
    print("\nParentheses hold 95% confidence intervals. docs/results.md has the method and every source.")
    return 0
