"""Audits of each finding of a multi-label task: shortcut baselines, domain shift and calibration."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...data.examples import TRAIN
from ...data.sources import MIN_CLASS_SIZE
from ...utils.tables import Cell, Quantity, Table
from ..bootstrap import Estimate, compute_metrics, remove_float_noise, to_quantity
from ..functional import create_auroc, create_calibration_error
from ..paired import compare
from ..predictions import FindingColumns, PredictionTable
from . import AuditStatus
from .context import AuditDataset, CannotRunError, correct_for_chance, define_audit
from .data_audits import BASELINE_FAIL, BASELINE_WARN
from .generalization import ECE_FAIL, ECE_WARN, format_source, grade_drop, group_by_source, simulate_null_ece
from .model_context import ModelContext, PredictionContext
from .report import AuditResult, grade_value, select_status, select_worst

AUROC_DROP_WARN, AUROC_DROP_FAIL = 0.05, 0.1
PREVALENCE_RATIO_WARN, PREVALENCE_RATIO_FAIL = 1.5, 3  # mean probability over prevalence, or the inverse
_AUROC_PREFIX, _PREVALENCE_PREFIX = "finding_auroc_", "finding_prevalence_"
_TOO_FEW_IMAGES = f"No finding has {MIN_CLASS_SIZE} positive and {MIN_CLASS_SIZE} negative held-out images"


def _drop_rare_findings(table: PredictionTable) -> PredictionTable:
    findings = {
        name: columns
        for name, columns in table.findings.items()
        if min((columns.targets == target).sum() for target in (0, 1)) >= MIN_CLASS_SIZE
    }
    return replace(table, findings=findings)


def _estimate_aurocs(table: PredictionTable) -> dict[str, Estimate]:
    """By finding, without the rare ones."""
    table = _drop_rare_findings(table)
    estimates = compute_metrics(table, [_AUROC_PREFIX + name for name in table.findings])
    return {name: estimates[_AUROC_PREFIX + name] for name in table.findings}


def _create_findings_table(findings: Mapping[str, FindingColumns], groups: np.ndarray) -> PredictionTable:
    """A table without labels, whose ids are its row numbers."""
    no_labels, ids = np.full(len(groups), ""), {"id": np.arange(len(groups))}
    probabilities, uncertain = np.empty((len(groups), 0)), np.zeros(len(groups), bool)
    return PredictionTable([], no_labels, probabilities, groups, uncertain, no_labels, ids, findings)


def _predict_best_baselines(dataset: AuditDataset, positions: np.ndarray, groups: np.ndarray) -> PredictionTable:
    """Each finding's shortcut baseline with the highest AUROC on the rows at `positions`, without rare findings."""
    findings = {}
    for name, baselines in dataset.finding_baselines.items():
        targets, thresholds = dataset.findings.loc[positions, name].to_numpy(), np.full(len(positions), np.nan)
        candidates = [FindingColumns(scores, targets, thresholds) for scores in baselines.loc[positions].to_numpy().T]
        findings[name] = max(candidates, key=_compute_auroc)
    table = _drop_rare_findings(_create_findings_table(findings, groups))
    if not table.findings:
        raise CannotRunError(f"{_TOO_FEW_IMAGES}, and as many in the train split.")
    return table


def _compute_auroc(columns: FindingColumns) -> float:
    return create_auroc(columns.is_positive, columns.scores, columns.is_known).compute_unweighted()


def _get_finding_predictions(context: PredictionContext) -> PredictionTable:
    if not (findings := context.predictions.findings):
        raise CannotRunError("The model has no findings.")
    if not context.predictions.has_true_finding.any():
        raise CannotRunError(f"The held-out images have none of the model's findings ({', '.join(findings)}).")
    return context.predictions


def _describe_omitted(context: PredictionContext, audited: Collection[str]) -> str:
    omitted = [name for name in context.predictions.findings if name not in audited]
    return f" Too few images to audit: {', '.join(omitted)}." if omitted else ""


@define_audit(
    "finding_shortcuts",
    "The AUROC of the better of two logistic regressions for each finding, on a thumbnail and on the intensity"
    " histogram, fitted on train. As many findings are tested, the lower confidence bound is graded.",
    f"Warns at a chance-corrected score of {BASELINE_WARN:.0%}, and fails at {BASELINE_FAIL:.0%}.",
)
def audit_finding_shortcuts(dataset: AuditDataset) -> AuditResult:
    if dataset.findings.empty:
        raise CannotRunError("The dataset has no findings.")
    rows = dataset.rows[dataset.rows["split"] == dataset.test_split]
    table = _predict_best_baselines(dataset, rows.index.to_numpy(), rows["group"].to_numpy(str))
    aurocs = _estimate_aurocs(table)
    worst = max(aurocs, key=lambda name: aurocs[name]["low"])
    cells: list[list[Cell]] = [
        [name, auroc["count"], int(table.findings[name].is_positive.sum()), to_quantity(auroc, ".3f")]
        for name, auroc in aurocs.items()
    ]
    return AuditResult(
        grade_value(correct_for_chance(aurocs[worst]["low"], 0.5), BASELINE_WARN, BASELINE_FAIL),
        f"A shortcut baseline has an AUROC of {to_quantity(aurocs[worst], '.3f')} for {worst} in the"
        f" {dataset.test_split} split; chance is 0.5. Findings tested: {len(aurocs)} of {dataset.findings.shape[1]}.",
        aurocs[worst]["count"],
        {"split": dataset.test_split, "by_finding": aurocs},
        Table(["Finding", "Images", "Positives", "Shortcut baseline AUROC"], cells),
    )


@define_audit(
    "finding_gain",
    "Each finding's AUROC minus that of its best shortcut baseline, in a paired test on the images outside the"
    " dataset's train split. A rejected image gets the worst rank.",
    "Warns if a finding's AUROC is not significantly above its baseline's. Fails if one is significantly below, or if"
    " the mean gain is 0 or less.",
)
def audit_finding_gain(context: ModelContext) -> AuditResult:
    predictions = _get_finding_predictions(context)
    mask = predictions.has_true_finding & (context.dataset.rows.loc[context.positions, "split"] != TRAIN).to_numpy()
    baselines = _predict_best_baselines(context.dataset, context.positions[mask], predictions.groups[mask])
    findings = {name: columns for name, columns in predictions[mask].findings.items() if name in baselines.findings}
    if not findings:
        raise CannotRunError(f"{_TOO_FEW_IMAGES}, and as many in the train split.")
    model = replace(baselines, findings=findings)
    differences = compare(model, baselines, [_AUROC_PREFIX + name for name in findings])
    gains = {name: differences[_AUROC_PREFIX + name] for name in findings}
    aurocs, baseline_aurocs = _estimate_aurocs(model), _estimate_aurocs(baselines)

    mean_gain = remove_float_noise(np.mean([gain["value"] for gain in gains.values()]))
    not_above = [name for name, gain in gains.items() if gain["within_noise"] or gain["value"] < 0]
    image_count = int(model.has_true_finding.sum())
    summary = f"The mean gain in AUROC over the shortcut baselines is {mean_gain:+.3f}."
    if not_above:
        summary += f" Not significantly above its baseline: {', '.join(not_above)}."
    by_finding = {
        name: {"model": aurocs[name], "baseline": baseline_aurocs[name], "gain": gains[name]} for name in findings
    }
    cells: list[list[Cell]] = [
        [name, int(findings[name].is_positive.sum()), *(to_quantity(each, ".3f") for each in estimates.values())]
        for name, estimates in by_finding.items()
    ]
    return AuditResult(
        select_status(mean_gain <= 0 or any(not gains[name]["within_noise"] for name in not_above), bool(not_above)),
        summary + _describe_omitted(context, findings),
        image_count,
        {"mean_gain": mean_gain, "by_finding": by_finding},
        Table(["Finding", "Positives", "AUROC", "Shortcut baseline AUROC", "Gain"], cells),
    )


class AurocShift(NamedTuple):
    """The field names are keys in audit.json."""

    source: str
    finding: str
    auroc: Estimate
    reference: Estimate

    def grade(self) -> tuple[AuditStatus, float]:
        return grade_drop(self.reference, self.auroc, AUROC_DROP_WARN, AUROC_DROP_FAIL)


@define_audit(
    "finding_shift",
    "Each finding's AUROC at each source, against its AUROC at the other in-domain sources. Without those, a source"
    " that is new to the model is compared with the model's own results. A rejected image gets the worst rank.",
    f"Warns when an AUROC is {AUROC_DROP_WARN} lower at a source, and fails at {AUROC_DROP_FAIL} if that is"
    " statistically significant.",
)
def audit_finding_shift(context: PredictionContext) -> AuditResult:
    predictions, is_out_of_domain = _get_finding_predictions(context), context.is_out_of_domain
    stored = {
        name: estimate
        for name in predictions.findings
        if (estimate := context.stored_estimates.get(_AUROC_PREFIX + name))
    }
    labelled_sources = predictions.sources[predictions.has_true_finding]
    is_reference, shifts = ~is_out_of_domain & np.isin(predictions.sources, labelled_sources), []
    for source, is_new in sorted(set(zip(predictions.sources.tolist(), is_out_of_domain.tolist(), strict=True))):
        mask = (predictions.sources == source) & (is_out_of_domain == is_new)
        if aurocs := _estimate_aurocs(predictions[mask]):
            references = (stored if is_new else {}) | _estimate_aurocs(predictions[~mask & is_reference])
            shifts += [
                AurocShift(source, name, aurocs[name], references[name]) for name in aurocs if name in references
            ]
    if not shifts:
        raise CannotRunError(f"{_TOO_FEW_IMAGES} at two sources, or at a source that is new to the model.")

    status, worst = select_worst(shifts, AurocShift.grade)
    cells: list[list[Cell]] = [
        [source, name, to_quantity(auroc, ".3f"), to_quantity(reference, ".3f")]
        for source, name, auroc, reference in shifts
    ]
    return AuditResult(
        status,
        f"At worst, the AUROC of {worst.finding} is {to_quantity(worst.auroc, '.3f')} in {format_source(worst.source)},"
        f" against {to_quantity(worst.reference, '.3f')} in-domain."
        + _describe_omitted(context, {shift.finding for shift in shifts}),
        worst.auroc["count"],
        {"aurocs": [shift._asdict() for shift in shifts]},
        Table(["Source", "Finding", "AUROC", "In-domain AUROC elsewhere"], cells),
    )


class FindingCalibration(NamedTuple):
    """The field names are keys in audit.json."""

    source: str
    finding: str
    prevalence: Estimate
    mean_probability: float
    ece: float
    null_ece: float

    def grade(self) -> tuple[AuditStatus, float]:
        """The status, and the factor between `mean_probability` and `prevalence`."""
        ratio = max(self.mean_probability, np.finfo(float).eps) / self.prevalence["value"]
        factor = max(ratio, 1 / ratio)
        is_biased = not self.prevalence["low"] <= self.mean_probability <= self.prevalence["high"]
        significant_factor, significant_ece = factor * is_biased, self.ece * (self.ece > self.null_ece)
        is_failure = significant_factor >= PREVALENCE_RATIO_FAIL or significant_ece >= ECE_FAIL
        is_warning = significant_factor >= PREVALENCE_RATIO_WARN or significant_ece >= ECE_WARN or self.ece >= ECE_FAIL
        return select_status(is_failure, is_warning), factor


@define_audit(
    "finding_calibration",
    "Each finding's expected calibration error (ECE) at each source, with significance as for the labels. A rare"
    " finding has a small ECE anyway, so the mean probability is also compared with the prevalence and its confidence"
    " interval.",
    f"Warns at a significant ECE of {ECE_WARN}, or factor of {PREVALENCE_RATIO_WARN} between the mean probability and"
    f" the prevalence. Fails at {ECE_FAIL} or {PREVALENCE_RATIO_FAIL}. An ECE that is not significant warns at"
    f" {ECE_FAIL}.",
)
def audit_finding_calibration(context: PredictionContext) -> AuditResult:
    results = []
    for source, table in group_by_source(_get_finding_predictions(context)).items():
        findings = _drop_rare_findings(table[table.has_prediction]).findings
        prevalences = compute_metrics(table, [_PREVALENCE_PREFIX + name for name in findings])
        for name, columns in findings.items():
            mask, prevalence = columns.is_known, prevalences[_PREVALENCE_PREFIX + name]
            is_positive, probabilities = columns.is_positive[mask], columns.probabilities[mask]
            ece = create_calibration_error(mask[mask], is_positive, probabilities).compute_unweighted()
            null_ece = simulate_null_ece(probabilities)
            results.append(FindingCalibration(source, name, prevalence, float(probabilities.mean()), ece, null_ece))
    if not results:
        raise CannotRunError(f"{_TOO_FEW_IMAGES} that the model accepts at one source.")

    status, worst = select_worst(results, FindingCalibration.grade)
    cells: list[list[Cell]] = [
        [source, name, to_quantity(prevalence), Quantity(mean, ".1%"), Quantity(ece, ".3f"), Quantity(null_ece, ".3f")]
        for source, name, prevalence, mean, ece, null_ece in results
    ]
    return AuditResult(
        status,
        f"At worst, {worst.finding} in {format_source(worst.source)} has a mean probability of"
        f" {worst.mean_probability:.1%} and a prevalence of {to_quantity(worst.prevalence)}, a factor of"
        f" {worst.grade()[1]:.1f} apart. Its expected calibration error is {worst.ece:.3f}."
        + _describe_omitted(context, {result.finding for result in results}),
        worst.prevalence["count"],
        {"calibrations": [result._asdict() for result in results]},
        Table(["Source", "Finding", "Prevalence", "Mean probability", "ECE", "Null ECE"], cells),
    )
