"""Audits of a model's predictions at each source: domain shift, COVID-19 false positives and calibration.

Each estimate is a registered metric on all of a source's rows, so it equals the one in `results.json`.
"""

import io
import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...data.examples import NO_SOURCE
from ...data.sources import MIN_CLASS_SIZE, SOURCES
from ...models.labels import COVID, NORMAL
from ...utils.tables import Cell, Quantity, Table
from ..bootstrap import Estimate, compute_metrics, get_quantity, remove_float_noise, to_quantity
from ..functional import create_calibration_error
from ..plots import plot_reliability
from ..predictions import PredictionTable
from ..reports import get_recall
from . import AuditStatus
from .context import MIN_SAMPLE_SIZE, CannotRunError, define_audit
from .model_context import PredictionContext
from .report import MAX_THUMBNAILS, AuditResult, create_thumbnail, embed_image, grade_value, select_worst

RECALL_DROP_WARN, RECALL_DROP_FAIL = 0.1, 0.2
FALSE_POSITIVE_WARN, FALSE_POSITIVE_FAIL = 0.02, 0.1
ECE_WARN, ECE_FAIL = 0.05, 0.15
ANY_ABNORMAL = "abnormal (any label)"  # its recall is the sensitivity, which covers the labels that the model lacks
SIMULATION_COUNT = 200
MAX_PLOTS = 6
_FALSE_COVID_METRIC = "others_called_covid"


def format_source(source: str) -> str:
    return "this dataset" if source == NO_SOURCE else source


def group_by_source(table: PredictionTable) -> dict[str, PredictionTable]:
    return dict(sorted(table.group_by("source").items()))


def grade_drop(
    reference: Estimate, estimate: Estimate, warn_threshold: float, fail_threshold: float
) -> tuple[AuditStatus, float]:
    """The status and the size of a drop between independent samples. Its margin is that of Newcombe's interval."""
    drop = remove_float_noise(reference["value"] - estimate["value"])
    margin = math.hypot(reference["value"] - reference["low"], estimate["high"] - estimate["value"])
    return grade_value(drop, warn_threshold, fail_threshold, is_significant=drop > margin), drop


class RecallShift(NamedTuple):
    """A label's in-domain (`familiar`) and out-of-domain (`new`) recall. The field names are keys in audit.json."""

    source: str
    label: str
    familiar: Estimate
    new: Estimate

    def grade(self) -> tuple[AuditStatus, float]:
        return grade_drop(self.familiar, self.new, RECALL_DROP_WARN, RECALL_DROP_FAIL)


def _estimate_recall(table: PredictionTable, label: str) -> Estimate | None:
    """Over the sources that have `label`, or None for fewer than `MIN_CLASS_SIZE` images."""
    mask = table.has_true_label & (table.y_true != NORMAL) if label == ANY_ABNORMAL else table.y_true == label
    if mask.sum() < MIN_CLASS_SIZE:
        return None
    name = "sensitivity" if label == ANY_ABNORMAL else f"recall_{label}"
    return compute_metrics(table[np.isin(table.sources, table.sources[mask])], [name]).get(name)


@define_audit(
    "held_out_source",
    "Each label's recall at each source that the model was not trained on, against its in-domain recall in this dataset"
    " or else in the model's own results. A rejection is a false negative. A source with labels that the model lacks is"
    " also graded on sensitivity.",
    f"Warns when a recall is {100 * RECALL_DROP_WARN:.0f} points lower at a new source, and fails at"
    f" {100 * RECALL_DROP_FAIL:.0f} if that is statistically significant.",
)
def audit_domain_shift(context: PredictionContext) -> AuditResult:
    predictions, is_out_of_domain, stored = context.predictions, context.is_out_of_domain, context.stored_estimates
    if not (is_out_of_domain & predictions.has_true_label).any():
        raise CannotRunError(
            "No labelled held-out image is known to come from a source that the model was not trained on. Add"
            " --hold-out-source or an external split, or --unseen if the whole dataset is new to the model."
        )

    @cache
    def get_reference(label: str) -> Estimate | None:
        stored_recall = stored.get("sensitivity") if label == ANY_ABNORMAL else get_recall(stored, label)
        return _estimate_recall(predictions[~is_out_of_domain], label) or stored_recall

    shifts = [
        RecallShift(source, label, reference, recall)
        for source, table in group_by_source(predictions[is_out_of_domain]).items()
        for label in (*table.labels, *([] if table.labelled.has_known_label.all() else [ANY_ABNORMAL]))
        if (recall := _estimate_recall(table, label)) and (reference := get_reference(label))
    ]
    if not shifts:
        raise CannotRunError(f"No label has {MIN_CLASS_SIZE} held-out images both in-domain and at a new source.")

    status, worst = select_worst(shifts, RecallShift.grade)
    bars = {}
    for shift in sorted(shifts, key=lambda shift: shift.label):
        bars[f"{shift.label}, in-domain"] = shift.familiar["value"]
        bars[f"{shift.label}, {format_source(shift.source)}"] = shift.new["value"]
    return AuditResult(
        status,
        f"At worst, the recall of {worst.label} is {to_quantity(worst.new)} in {format_source(worst.source)},"
        f" against {to_quantity(worst.familiar)} in-domain.",
        worst.new["count"],
        {"recalls": [shift._asdict() for shift in shifts]},
        Table(
            ["New source", "Label", "Images", "Out-of-domain recall", "In-domain recall"],
            [[source, label, new["count"], to_quantity(new), to_quantity(old)] for source, label, old, new in shifts],
        ),
        bars,
    )


@define_audit(
    "false_covid",
    "The fraction of the labelled images of adults from before 2020 that are predicted as COVID-19. A rejection counts"
    " as an error.",
    f"Warns when the rate at a source reaches {FALSE_POSITIVE_WARN:.0%}, and fails at {FALSE_POSITIVE_FAIL:.0%}.",
)
def audit_covid_false_positives(context: PredictionContext) -> AuditResult:
    predictions = context.predictions
    if COVID not in predictions.labels:
        raise CannotRunError(f"The model has no {COVID} label.")
    sources = [*context.sources_before_2020, *(name for name in SOURCES if SOURCES[name].is_adult_before_2020)]
    mask = np.isin(predictions.sources, sources) & predictions.has_true_label
    if not mask.any():
        raise CannotRunError("No source is known to hold adults imaged before 2020. Name them with --before-2020.")
    if covid_sources := predictions.sources[mask & (predictions.y_true == COVID)].tolist():
        raise CannotRunError(f"The source {covid_sources[0]} has images labelled {COVID}, so it cannot predate 2020.")

    rates = {
        source: compute_metrics(table, [_FALSE_COVID_METRIC])[_FALSE_COVID_METRIC]
        for source, table in group_by_source(predictions[mask]).items()
        if table.has_prediction.sum() >= MIN_SAMPLE_SIZE
    }
    if not rates:
        raise CannotRunError(f"No source from before 2020 has {MIN_SAMPLE_SIZE} accepted held-out images.")
    worst = max(rates, key=lambda source: rates[source]["value"])

    probabilities, thumbnails = predictions.get_probabilities(COVID), []
    false_positives = sorted(np.flatnonzero(mask & (predictions.y_pred == COVID)).tolist(), key=probabilities.item)
    for index, pixels in context.read_thumbnails(false_positives[::-1][:MAX_THUMBNAILS]).items():
        caption = f"{predictions.ids[index]} ({predictions.y_true[index]}): {COVID} {probabilities[index]:.0%}"
        thumbnails.append(create_thumbnail(caption, pixels))
    cells: list[list[Cell]] = [[source, rate["count"], to_quantity(rate)] for source, rate in rates.items()]
    return AuditResult(
        grade_value(rates[worst]["value"], FALSE_POSITIVE_WARN, FALSE_POSITIVE_FAIL),
        f"Among adults imaged before 2020, the highest COVID-19 false-positive rate is {to_quantity(rates[worst])}, in"
        f" {format_source(worst)}.",
        rates[worst]["count"],
        {"by_source": rates},
        Table(["Source", "Images", "COVID-19 false-positive rate"], cells),
        {source: rate["value"] for source, rate in rates.items()},
        thumbnails,
    )


def simulate_null_ece(confidence: np.ndarray) -> float:
    """The 95th percentile of the expected calibration error of a perfectly calibrated model with this `confidence`."""
    mask = np.ones(len(confidence), bool)
    outcomes = np.random.default_rng(0).random((SIMULATION_COUNT, len(confidence))) < confidence
    errors = [create_calibration_error(mask, is_correct, confidence).compute_unweighted() for is_correct in outcomes]
    return float(np.percentile(errors, 95))


@define_audit(
    "calibration",
    "The expected calibration error (ECE) over ten bins, on the accepted images with one of the model's labels. It is"
    " statistically significant above the null ECE, the 95th percentile for a perfectly calibrated model. A class prior"
    " far from the one used for calibration also raises the ECE.",
    f"A significant ECE at a source warns at {ECE_WARN} and fails at {ECE_FAIL}; any other warns at {ECE_FAIL}.",
)
def audit_calibration(context: PredictionContext) -> AuditResult:
    tables: dict[str, PredictionTable] = {}
    metrics: dict[str, dict[str, Any]] = {}
    cells: list[list[Cell]] = []
    for source, table in group_by_source(context.label_predictions).items():
        if len(scorable := table[table.is_scorable]) < MIN_SAMPLE_SIZE:
            continue
        estimates = compute_metrics(table, ["accuracy", "accuracy_known_labels", "calibration_error"])
        estimates["accuracy"] = estimates.pop("accuracy_known_labels", estimates["accuracy"])
        confidence, null_ece = float(scorable.confidence.mean()), simulate_null_ece(scorable.confidence)
        tables[source] = scorable
        metrics[source] = {"confidence": confidence, **estimates, "noise": null_ece, "scored": len(table)}
        accuracy, ece = get_quantity(estimates, "accuracy"), get_quantity(estimates, "calibration_error")
        count = f"{len(scorable):,} of {len(table):,}"
        cells.append([source, count, Quantity(confidence, ".1%"), accuracy, ece, Quantity(null_ece, ".3f")])
    if not tables:
        raise CannotRunError(
            f"No source has {MIN_SAMPLE_SIZE} accepted held-out images with one of the model's labels."
        )

    errors = {source: metrics[source]["calibration_error"]["value"] for source in tables}
    ranked_sources = sorted(errors, key=lambda source: -errors[source])
    significant_sources = [source for source in ranked_sources if errors[source] > metrics[source]["noise"]]
    worst = (significant_sources or ranked_sources)[0]
    status = grade_value(errors[worst], ECE_WARN, ECE_FAIL) if significant_sources else AuditStatus.PASS
    if status is AuditStatus.PASS and max(errors.values()) >= ECE_FAIL:
        status, worst = AuditStatus.WARN, ranked_sources[0]
    is_significant = worst in significant_sources
    summary = (
        f"The largest {'significant ' if is_significant else ''}expected calibration error is {errors[worst]:.3f},"
        f" in {format_source(worst)}: the mean confidence is {metrics[worst]['confidence']:.1%}, and the accuracy is"
        f" {metrics[worst]['accuracy']['value']:.1%}."
    )
    if not is_significant:
        summary += " That is not statistically significant."

    plots = []
    for source in ranked_sources[: MAX_PLOTS if context.pictures else 0]:
        buffer = io.BytesIO()
        plot_reliability(tables[source], source).savefig(buffer, format="png", dpi=75)
        plots.append(embed_image(f"Reliability diagram for {format_source(source)}", buffer.getvalue(), "image/png"))
    return AuditResult(
        status,
        summary,
        len(tables[worst]),
        {"by_source": metrics},
        Table(["Source", "Images", "Mean confidence", "Accuracy", "ECE", "Null ECE"], cells),
        images=plots,
    )
