"""The `audit` subcommand."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from ..utils.text import escape_control_characters
from .inference import MODEL_HELP, add_model_arguments
from .options import DATA_HELP, LABELS_HELP, TABLE_OPTIONS, add_column_arguments, get_provided_options

_SPLIT_OPTIONS = ("validation_share", "test_share", "split_seed", "copy_similarity", "hold_out_source")


def add_audit_arguments(parser: ArgumentParser) -> None:
    from ..data.config import SplitConfig

    parser.add_argument("--data", required=True, help=DATA_HELP)
    parser.add_argument("--labels", type=Path, metavar="TABLE", help=LABELS_HELP)
    parser.add_argument("--model", help=MODEL_HELP)
    add_model_arguments(parser)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="for audit.html and audit.json")
    parser.add_argument("--only", choices=("data", "model"), help="run only the dataset audits or the model audits")
    parser.add_argument("--unseen", action="store_true", help="the model was not trained on this data: use every split")
    parser.add_argument(
        "--before-2020", nargs="+", default=[], metavar="SOURCE", help="sources of adults imaged before 2020"
    )
    parser.add_argument("--no-pictures", action="store_true", help="omit images and file names, for publication")
    parser.add_argument("--sample", type=int, metavar="N", help="images to mask and perturb (default: 200)")
    parser.add_argument("--sample-per-source", type=int, metavar="N", help="images to predict (default: all)")
    parser.add_argument("--seed", type=int, help="random seed for sampling (default: 0)")
    splits = parser.add_argument_group("splits", "As for training; see docs/data.md.")
    for field in fields(SplitConfig):
        if field.name in _SPLIT_OPTIONS:
            help_text = f"{field.metadata['help']} (default: {field.default if field.default != '' else 'none'})"
            splits.add_argument(f"--{field.name.replace('_', '-')}", type=type(field.default), help=help_text)
    add_column_arguments(parser)


def run_audit(arguments: Namespace) -> int:
    """Audit a dataset, or a model with its data, for shortcuts and data leakage."""
    from ..benchmark.audits.report import validate_output_directory, write_report
    from ..benchmark.audits.run import audit
    from ..data.config import SplitConfig

    validate_output_directory(arguments.output)
    report = audit(
        arguments.data,
        arguments.model,
        arguments.labels,
        rename=dict(arguments.rename),
        trust_remote_code=arguments.trust_remote_code,
        pictures=not arguments.no_pictures,
        split_config=SplitConfig(**get_provided_options(arguments, _SPLIT_OPTIONS + TABLE_OPTIONS)),
        **get_provided_options(arguments, ("only", "unseen", "before_2020", "sample", "sample_per_source", "seed")),
    )
    report_path = write_report(report, arguments.output)
    for result in report["audits"]:
        print(escape_control_characters(f"{result['verdict']:<8} {result['title']}. {result['summary']}"))
        if result["sample_size"]:
            print(f"{'':<8} {result['sample_size']:,} images. {result['rule']}")
    sample, skipped_count = report["sample"], report["data"]["left_out"]
    if sample and not arguments.unseen:
        print(f"{sample['held_out']:,} images are held out. If the model was not trained on this data, add --unseen.")
    if sample and sample["saved"]:
        print(f"{sample['saved']:,} predictions are the model's saved ones.")
    if sample and sample["labels_unknown_to_model"]:
        labels = escape_control_characters(", ".join(sample["labels_unknown_to_model"]))
        usage = "COVID-19 false positives and out-of-domain sensitivity"
        print(f"Labels that the model lacks, which count only towards {usage}: {labels}")
    if skipped_count:
        print(f"Files or rows skipped: {skipped_count:,}.")
    print(f"Report: {report_path}")
    return 1 if skipped_count else 0
