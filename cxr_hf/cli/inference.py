"""The subcommands that process image files: `predict`, `convert` and `texture`."""

import io
import json
import shutil
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..utils.text import escape_control_characters
from ..zoo.registry import DEFAULT_MODEL
from .options import parse_rename

if TYPE_CHECKING:
    from ..inference.backends import Backend
    from ..inference.prediction import Prediction
    from ..models.labels import DecisionRule

MODEL_HELP = "a name from `cxr models`, or an image classifier's directory or Hub repository, owner/name[@revision]"
_PATH_HELP = "an image file, a directory or a zip archive"
_UNCERTAIN_SUFFIX = " (uncertain)"
_FINDINGS_PREFIX = "  findings: "


def add_predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=_PATH_HELP)
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"{MODEL_HELP} (default: %(default)s)")
    add_model_arguments(parser)
    add_format_argument(parser, "jsonl", "csv")
    parser.add_argument("--heatmaps", type=Path, metavar="DIR", help="write each image's heat map here")
    parser.add_argument(
        "--heatmap-finding",
        action="append",
        default=[],
        metavar="NAME",
        help="with --heatmaps, also write this finding's map; repeatable. `positive` selects the findings that reach "
        "their thresholds, and `all` every one",
    )


def add_model_arguments(parser: ArgumentParser) -> None:
    rename_help = "map a label or finding, in any case, to another name; repeatable"
    parser.add_argument("--rename", action="append", default=[], type=parse_rename, metavar="OLD=NEW", help=rename_help)
    trust_help = "run the model's own Python code, if it needs it; read that code first"
    parser.add_argument("--trust-remote-code", action="store_true", help=trust_help)


def load_renamed_backends(models: Sequence[str], arguments: Namespace) -> list[Backend]:
    """For a command without labelled data, where each `--rename` must apply to one of `models`."""
    from ..inference.backends import load_backend
    from ..inference.outputs import has_output

    backends = [load_backend(model, arguments.trust_remote_code) for model in models]
    rules = [backend.decision_rule for backend in backends]
    for old_name, _ in arguments.rename:
        if not any(has_output(rule, old_name) for rule in rules):
            names = ", ".join(dict.fromkeys(name for rule in rules for name in (*rule.labels, *rule.findings)))
            raise ValueError(f"--rename must name a label or finding of the model ({names}), got {old_name!r}")
    return [backend.rename(dict(arguments.rename)) for backend in backends]


def add_format_argument(parser: ArgumentParser, *other_formats: str) -> None:
    choices = ("table", *other_formats)
    format_help = "the output format (default: %(default)s)"
    parser.add_argument("--format", choices=choices, default="table", type=str.lower, help=format_help)


def run_predict(arguments: Namespace) -> int:
    """Classify chest X-rays."""
    from ..inference.prediction import stream_predictions, validate_heatmap_findings

    if arguments.heatmap_finding and not arguments.heatmaps:
        raise ValueError("--heatmap-finding requires --heatmaps DIR")
    (backend,) = load_renamed_backends([arguments.model], arguments)
    validate_heatmap_findings(arguments.heatmap_finding, backend.decision_rule)
    print_prediction = _create_printer(arguments.format, backend.decision_rule)
    has_error = False
    predictions = stream_predictions(
        arguments.paths, backend, arguments.heatmaps, arguments.heatmap_finding, _should_show_progress()
    )
    for prediction in predictions:
        print_prediction(prediction)
        has_error |= prediction["status"] == "error"
    return int(has_error)


def _should_show_progress() -> bool:
    """Rows that stream to a terminal are their own progress, and a bar would be printed into them."""
    return not sys.stdout.isatty()


def _create_printer(output_format: str, rule: DecisionRule) -> Callable[[Prediction], None]:
    """Print the header, if the format has one, and return the function that prints a row."""
    from ..inference.prediction import create_csv_writer

    if output_format == "table":
        return _create_table_printer(rule)
    if output_format == "jsonl":
        return lambda prediction: print(json.dumps(prediction))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    return create_csv_writer(sys.stdout, rule)


def _create_table_printer(rule: DecisionRule) -> Callable[[Prediction], None]:
    from ..inference.prediction import rank_positive_findings

    # Not `Table.to_text`: rich needs every row before it prints one, and its import would slow the start-up.
    headers = [escape_control_characters(label) for label in rule.labels]
    label_width = max(map(len, headers)) + len(_UNCERTAIN_SUFFIX)
    widths = [max(len(header), len("100.0%")) for header in headers]

    def print_row(label: str, cells: list[str], file: str) -> None:
        aligned_cells = map(str.rjust, cells, widths, strict=True)
        padded_label = escape_control_characters(label).ljust(label_width)
        print(padded_label, *aligned_cells, escape_control_characters(file), sep="  ")

    def print_prediction(prediction: Prediction) -> None:
        label, probabilities, file = prediction["label"], prediction["probabilities"], prediction["file"]
        if label is None or probabilities is None:
            print_row(prediction["status"], ["-"] * len(headers), f"{file}: {prediction['reason']}")
            return
        if prediction["uncertain"]:
            label += _UNCERTAIN_SUFFIX
        if prediction["corrections"]:
            file += f" (corrected: {', '.join(prediction['corrections'])})"
        print_row(label, [f"{probabilities[name]:.1%}" for name in rule.labels], file)
        if findings := rank_positive_findings(prediction, rule):
            print(_format_findings(findings))

    print_row("prediction", headers, "file")
    return print_prediction


def _format_findings(findings: dict[str, float]) -> str:
    """Indented lines that fit the terminal. A NUL stands for each space at which no line may break."""
    items = [f"{escape_control_characters(name)}\0{probability:.1%}" for name, probability in findings.items()]
    width, indent = shutil.get_terminal_size().columns, " " * len(_FINDINGS_PREFIX)
    text = textwrap.fill(
        ", ".join(items), width, initial_indent=_FINDINGS_PREFIX, subsequent_indent=indent, break_long_words=False
    )
    return text.replace("\0", " ")


def add_convert_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=_PATH_HELP)
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="the directory for the PNG files; none is overwritten"
    )


def run_convert(arguments: Namespace) -> int:
    """Convert images of any body part to 8-bit PNG files without metadata."""
    from ..inference.files import convert_images

    has_error = False
    for result in convert_images(arguments.paths, arguments.output, _should_show_progress()):
        if isinstance(result, Exception):
            print(f"error: {escape_control_characters(result)}", file=sys.stderr)
            has_error = True
        else:
            print(*map(escape_control_characters, result), sep=" -> ")
    return int(has_error)


def add_texture_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help=f"{_PATH_HELP}; each subdirectory is a class")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="the directory for the maps and plots"
    )
    parser.add_argument(
        "--maps",
        choices=("sheet", "separate", "none"),
        default="sheet",
        help="per image: a contact sheet of its 24 maps, that and 24 files, or nothing (default: %(default)s)",
    )
    parser.add_argument("--size", type=int, default=224, help="image size after resizing (default: %(default)s)")
    parser.add_argument("--crop", type=float, default=0.0, help="fraction cropped per edge (default: %(default)s)")
    parser.add_argument("--levels", type=int, default=16, help="number of gray levels (default: %(default)s)")
    parser.add_argument("--window", type=int, default=5, help="window size in pixels (default: %(default)s)")


def run_texture(arguments: Namespace) -> int:
    """Write GLCM texture maps and, for a directory of classes, per-class plots."""
    from ..benchmark.texture import write_texture_report
    from ..models.preprocessing import PreprocessingConfig

    preprocessing = PreprocessingConfig(
        image_size=arguments.size,
        crop_margin=arguments.crop,
        crop_borders=True,
        resizing="bicubic",
        texture_levels=arguments.levels,
        texture_window=arguments.window,
    )
    report = write_texture_report(arguments.paths, arguments.output, preprocessing, arguments.maps)
    for plot_path in report.plot_paths:
        print(plot_path)
    print(f"{report.read_count} read, {report.failure_count} unreadable")
    return int(report.failure_count > 0)
