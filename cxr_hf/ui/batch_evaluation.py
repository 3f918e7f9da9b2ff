"""Evaluates a batch against a label table, by running `cxr evaluate --predictions` on the batch's CSV file."""

import io
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ..inference.prediction import Prediction, create_csv_writer
from ..models.labels import DecisionRule
from ..reading import ReadError, Source
from .batch_table import TrueLabel
from .components import (
    escape_html,
    render_card,
    render_details,
    render_paragraph,
    render_plot,
    render_stats,
    render_table,
)
from .uploads import create_acquired_directory

if TYPE_CHECKING:
    from ..benchmark.evaluation import Evaluation

MAX_TABLE_BYTES = 32_000_000
TABLE_TOO_LARGE_MESSAGE = f"A label table has at most {MAX_TABLE_BYTES / 1e6:.0f} MB. Keep only this batch's rows."
_OPTIONS_NOTE = (
    "Options that start with -- are not available on this page. To use one, download the CSV file and run:"
    " cxr evaluate --predictions CSV --labels TABLE --skip-missing"
)
_HEADLINE_METRICS = ("abnormal_auc", "sensitivity", "specificity", "accuracy", "mean_finding_auroc")
_PLOT_TITLES = {"confusion-matrix": "Confusion matrix", "roc": "ROC curve", "finding-roc": "ROC curves of the findings"}


@dataclass(frozen=True)
class BatchEvaluation:
    """Only `html` is set if no table could be evaluated.

    Attributes:
        summary: What `cxr evaluate --format json` prints.
        true_labels: By the file name of the prediction.
        id: Tells the client whether it has `html` already.
    """

    html: str
    summary: Mapping[str, Any] = field(default_factory=dict)
    true_labels: Mapping[str, TrueLabel] = field(default_factory=dict)
    id: str = field(default_factory=secrets.token_hex)


def format_predictions_csv(predictions: Sequence[Prediction], rule: DecisionRule) -> str:
    """As `cxr predict --format csv`."""
    file = io.StringIO()
    write_row = create_csv_writer(file, rule)
    for prediction in predictions:
        write_row(prediction)
    return file.getvalue()


def evaluate_batch(predictions: Sequence[Prediction], rule: DecisionRule, tables: Sequence[Source]) -> BatchEvaluation:
    """Use the one of `tables` that labels the most images. A labelled file that is not in the batch is skipped."""
    evaluations, errors = {}, []
    for table in tables:
        try:
            evaluations[table.name] = _evaluate_table(predictions, rule, table)
        except ValueError as error:
            errors.append(str(error))
    if not evaluations:
        advice = (
            f"A table with only the columns “file” and “label” needs no option. This model's labels are"
            f" {', '.join(rule.labels)}. Correct the table and drop it alone: the images need not be uploaded again."
        )
        paragraphs = "".join(map(render_paragraph, [*errors, advice])) + render_paragraph(_OPTIONS_NOTE, "cxr-caption")
        return BatchEvaluation(
            render_card(f"<h3>The label table could not be used</h3>{paragraphs}", "", "cxr-batch-stack")
        )
    name = max(evaluations, key=lambda name: len(evaluations[name].table))
    evaluation = evaluations.pop(name)
    notes = [*evaluation.notes, *(f"Not used: {error}" for error in errors)]
    notes += [f"Not used: {other} labels no more images than {name}." for other in evaluations]
    html = _render_evaluation(evaluation, name, notes)
    return BatchEvaluation(html, evaluation.summary, _match_true_labels(evaluation, predictions))


def _evaluate_table(predictions: Sequence[Prediction], rule: DecisionRule, table: Source) -> Evaluation:
    """Raises ValueError, whose message has the user's file names and no server path."""
    from ..benchmark.evaluation import EvaluationConfig
    from ..benchmark.table_evaluation import evaluate_tables  # pandas would slow the app's start-up

    if len(content := table.read()) > MAX_TABLE_BYTES:
        raise ReadError(table.name, TABLE_TOO_LARGE_MESSAGE)
    with create_acquired_directory() as directory:
        predictions_path = Path(directory, "predictions.csv")
        labels_path = Path(directory, f"labels{PurePosixPath(table.name).suffix}")
        predictions_path.write_text(format_predictions_csv(predictions, rule), "utf-8", newline="")
        labels_path.write_bytes(content)
        try:
            return evaluate_tables(predictions_path, labels_path, EvaluationConfig(), skip_missing=True, model=rule)
        except ValueError as error:
            message = str(error).replace(str(predictions_path), "The batch").replace(str(labels_path), table.name)
            raise ValueError(message) from None


def _match_true_labels(evaluation: Evaluation, predictions: Sequence[Prediction]) -> dict[str, TrueLabel]:
    """The evaluation names each file as the label table does. Empty unless every labelled file is found."""
    from ..data.directories import FileNameMatcher

    table, matcher = evaluation.table.labelled, FileNameMatcher(prediction["file"] for prediction in predictions)
    matches = [matcher.find(name) for name in table.ids.tolist()]
    if any(len(names) != 1 for names in matches):
        return {}
    true_labels = map(TrueLabel, table.y_true.tolist(), table.is_correct.tolist(), strict=True)
    return {names[0]: true_label for names, true_label in zip(matches, true_labels, strict=True)}


def _render_evaluation(evaluation: Evaluation, table_name: str, notes: Sequence[str]) -> str:
    from ..benchmark.bootstrap import get_quantity
    from ..benchmark.metrics import get_metric
    from ..benchmark.plots import create_plots
    from ..benchmark.reports import create_evaluation_tables, format_counts

    results, overall = evaluation.results, evaluation.results["overall"]
    headline = {get_metric(name).title: get_quantity(overall, name) for name in _HEADLINE_METRICS if name in overall}
    figures = create_plots(evaluation.table)
    images = [render_plot(figures[name], _PLOT_TITLES[name], (4.8, 4.2)) for name in figures if name in _PLOT_TITLES]
    tables = "".join(
        f"<h4>{escape_html(table.title)}</h4>{render_table(table)}{render_paragraph(table.note, 'cxr-footnote')}"
        for table in create_evaluation_tables(results)
    )
    items = "".join(f"<li>{escape_html(note)}</li>" for note in notes)
    caption = f"{format_counts(results['counts'])} In parentheses: the 95% confidence interval."
    sections = [
        f"<div><h3>Evaluation against {escape_html(table_name)}</h3>{render_paragraph(caption, 'cxr-caption')}</div>",
        render_stats(headline),
        f'<div class="cxr-plots">{"".join(images)}</div>',
        items and f'<ul class="cxr-batch-notes">{items}</ul>{render_paragraph(_OPTIONS_NOTE, "cxr-footnote")}',
        render_details("All metrics", tables),
    ]
    return render_card("".join(sections), "", "cxr-batch-stack")
