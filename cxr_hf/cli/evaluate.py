"""The `evaluate` subcommand."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ..utils.text import escape_control_characters
from ..zoo.registry import DEFAULT_MODEL
from .inference import MODEL_HELP, add_format_argument, add_model_arguments
from .options import DATA_HELP, LABELS_HELP, TABLE_OPTIONS, add_column_arguments, get_provided_options

if TYPE_CHECKING:
    from ..benchmark.evaluation import Evaluation


def add_input_arguments(parser: ArgumentParser, required: bool = True) -> None:
    """The options that `compute_evaluation` reads, except `--model`."""
    inputs = parser.add_mutually_exclusive_group(required=required)
    inputs.add_argument("--predictions", type=Path, metavar="TABLE", help="predicted labels or probabilities, by file")
    inputs.add_argument("--data", metavar="DIR", help=DATA_HELP)
    parser.add_argument("--labels", type=Path, metavar="TABLE", help=LABELS_HELP)
    split_help = "train, validation, test, external or all (default: test and external, if the data has them)"
    parser.add_argument("--split", nargs="+", action="extend", default=[], type=str.lower, help=split_help)
    source_help = "make this source the external split (default: none)"
    parser.add_argument("--hold-out-source", default="", metavar="NAME", help=source_help)
    add_model_arguments(parser)
    parser.add_argument("--skip-missing", action="store_true", help="exclude labelled files that have no prediction")
    column_help = "the column of predicted labels in --predictions, or none for the most probable label"
    parser.add_argument("--answer-column", default="", metavar="HEADER", help=column_help)
    add_column_arguments(parser)


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    model_help = (
        f"{MODEL_HELP} (default with --data: {DEFAULT_MODEL}); with --predictions, for its findings' thresholds"
    )
    parser.add_argument("--model", help=model_help)
    add_input_arguments(parser)
    by_help = "report subgroups of a column or DICOM attribute, such as sex, age:40,65 or view; repeatable"
    parser.add_argument("--by", action="append", default=[], metavar="COLUMN[:EDGES]", help=by_help)
    sensitivity_help = "choose thresholds with this sensitivity on validation, and report specificity, PPV and NPV"
    parser.add_argument("--sensitivity", type=float, metavar="RATE", help=sensitivity_help)
    add_format_argument(parser, "json")
    parser.add_argument("--output", type=Path, metavar="DIR", help="a new directory for results, predictions and plots")


def run_evaluate(arguments: Namespace) -> int:
    """Evaluate a model on labelled X-rays, or a table of predictions against a table of labels."""
    from ..benchmark.reports import create_evaluation_tables, format_counts
    from ..utils.directories import create_output_directory

    with create_output_directory(arguments.output) if arguments.output else nullcontext() as output_directory:
        evaluation = compute_evaluation(arguments, arguments.by, arguments.sensitivity)
        if output_directory:
            evaluation.save(output_directory)
    counts = evaluation.results["counts"]
    if arguments.format == "json":
        print(json.dumps(evaluation.summary, indent=1))
    else:
        print(format_counts(counts))
        for table in create_evaluation_tables(evaluation.results):
            lines = escape_control_characters(table.title), table.to_text(), escape_control_characters(table.note)
            print("", *filter(None, lines), sep="\n")
    for note in evaluation.notes:
        print(f"note: {escape_control_characters(note)}", file=sys.stderr)
    return 1 if arguments.data and counts["unreadable"] else 0


def compute_evaluation(arguments: Namespace, by: Sequence[str] = (), sensitivity: float | None = None) -> Evaluation:
    from ..benchmark.evaluation import EvaluationConfig
    from ..data.attributes import Attribute
    from ..data.config import ColumnMapping

    config = EvaluationConfig(
        columns=ColumnMapping(**get_provided_options(arguments, TABLE_OPTIONS)),
        splits=[name for names in arguments.split for name in names.split(",") if name],
        renames=dict(arguments.rename),
        hold_out_source=arguments.hold_out_source,
        attributes=list(map(Attribute.parse, by)),
        sensitivity=sensitivity,
    )
    if arguments.predictions:
        if not arguments.labels:
            raise ValueError("--predictions requires --labels")
        from ..benchmark.table_evaluation import evaluate_tables

        return evaluate_tables(
            arguments.predictions,
            arguments.labels,
            config,
            arguments.answer_column,
            arguments.skip_missing,
            arguments.model,
        )
    if arguments.answer_column or arguments.skip_missing:
        raise ValueError("--answer-column and --skip-missing require --predictions, and cannot be used with --data")
    from ..benchmark.scoring import evaluate_model
    from ..inference.backends import load_backend

    backend = load_backend(arguments.model or DEFAULT_MODEL, arguments.trust_remote_code)
    return evaluate_model(backend, arguments.data, arguments.labels, config)
