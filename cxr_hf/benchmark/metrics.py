"""The metric registry.

A registered metric appears in `results.json`, in the table of `cxr evaluate` and in the paired test. A row without a
prediction is an error in every rate, so a model cannot improve one by rejecting images.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from ..models.labels import COVID, DEFAULT_LABELS, NORMAL, PNEUMONIA, get_display_name
from . import functional as F
from .functional import Statistic
from .predictions import FindingColumns, PredictionTable

AVERAGES = ("macro", "micro", "weighted")

type MetricFunction = Callable[..., Statistic | None]
type MetricInput = Literal["y_pred", "uncertain", "probabilities", "findings", "thresholds"]


@dataclass(frozen=True)
class Metric:
    """An entry of the registry.

    Attributes:
        name: Its key in `results.json`.
        function: Takes a `PredictionTable`, and also `label` or `finding` if the metric is computed for each.
            Returns None, or a statistic whose value is NaN, where the table does not define the metric.
        uses: The most detailed model output that `function` reads, each of "y_pred", "uncertain" and "probabilities"
            including those before it. For speed, the first two get one row for each distinct (y_true, y_pred,
            uncertain), so they must read no other column. "findings" is their probabilities, and "thresholds" the
            decisions that follow from them.
        needs_true_label: `function` gets only the rows that have a true label.
        required_labels: It is computed only for a model that has all of these.
        reports_coverage: Readers expect it to cover every image, so tables say when it covers fewer.
        average: One of `AVERAGES`, if it averages a per-label metric.
        finding: The finding that it is bound to, if any.
    """

    name: str
    title: str
    function: MetricFunction
    uses: MetricInput
    format_spec: str = ".1%"
    greater_is_better: bool = True
    required_labels: Sequence[str] = ()
    reports_coverage: bool = False
    average: str | None = None
    needs_true_label: bool = True
    finding: str = ""

    def bind_label(self, label: str) -> Metric:
        """The instance of a per-label metric for `label`, such as `recall_covid`."""
        name, title = f"{self.name}_{label}", f"{self.title}, {get_display_name(label)}"
        return replace(self, name=name, title=title, function=partial(self.function, label=label))

    def bind_finding(self, finding: str) -> Metric:
        """The instance of a per-finding metric for `finding`, such as `finding_auroc_effusion`."""
        name, title = f"{self.name}_{finding}", f"{self.title}, finding {finding}"
        return replace(self, name=name, title=title, function=partial(self.function, finding=finding), finding=finding)


METRICS: dict[str, Metric] = {}  # in the order of the printed table
LABEL_METRICS: dict[str, Metric] = {}  # computed for each label, as `<name>_<label>`
FINDING_METRICS: dict[str, Metric] = {}  # computed for each finding, as `<name>_<finding>`


def register_metric[Function: MetricFunction](
    name: str, title: str, uses: MetricInput, *, per_label: bool = False, per_finding: bool = False, **options: Any
) -> Callable[[Function], Function]:
    """Decorate a metric's function. `options` are the other fields of `Metric`."""

    def register(function: Function) -> Function:
        registry = LABEL_METRICS if per_label else FINDING_METRICS if per_finding else METRICS
        if name in registry:
            raise ValueError(f"name must be unique, and {name!r} is already registered")
        registry[name] = Metric(name, title, function, uses, **options)
        return function

    return register


def get_metric(name: str) -> Metric:
    """Look up a key of `results.json`, such as `auc` or `recall_covid`. Raises KeyError for an unknown name."""
    if name not in METRICS:
        for registry, bind in ((FINDING_METRICS, Metric.bind_finding), (LABEL_METRICS, Metric.bind_label)):
            for prefix in sorted(registry, key=len, reverse=True):
                if name.startswith(f"{prefix}_"):
                    return bind(registry[prefix], name.removeprefix(f"{prefix}_"))
    return METRICS[name]


def list_metrics(table: PredictionTable) -> list[Metric]:
    """The metrics whose required labels and inputs `table` has."""
    labels = table.labelled.observed_labels
    findings = [name for name, columns in table.findings.items() if columns.is_known.any()]
    per_label = [metric.bind_label(label) for metric in LABEL_METRICS.values() for label in labels]
    per_finding = [metric.bind_finding(finding) for metric in FINDING_METRICS.values() for finding in findings]
    return [
        metric
        for metric in (*METRICS.values(), *per_label, *per_finding)
        if set(metric.required_labels) <= set(table.labels)
        and (metric.uses != "probabilities" or table.has_probabilities)
        and (labels or not metric.needs_true_label)
    ]


_AREA: dict[str, Any] = {"uses": "probabilities", "format_spec": ".3f"}
_LOSS: dict[str, Any] = _AREA | {"greater_is_better": False, "reports_coverage": True}
_FALSE_COVID: dict[str, Any] = {"uses": "y_pred", "greater_is_better": False}


@register_metric("accuracy", "Accuracy", "y_pred", reports_coverage=True)
def _create_accuracy(table: PredictionTable, mask: np.ndarray | None = None) -> Statistic | None:
    """A true label that the model lacks is an error."""
    return F.create_rate(table.is_correct, mask) if table.present_labels else None


@register_metric("accuracy_known_labels", "Accuracy, known labels only", "y_pred", reports_coverage=True)
def _create_known_label_accuracy(table: PredictionTable) -> Statistic | None:
    return None if table.has_known_label.all() else _create_accuracy(table, table.has_known_label)


@register_metric("balanced_accuracy", "Balanced accuracy", "y_pred", reports_coverage=True)
def _create_balanced_accuracy(table: PredictionTable) -> Statistic | None:
    if not table.has_both_classes:
        return None
    return F.average_rates([F.create_rate(table.is_correct, table.y_true == label) for label in table.true_labels])


@register_metric("auc", "AUROC", **_AREA, reports_coverage=True)
def _create_macro_auroc(table: PredictionTable) -> Statistic | None:
    rankings = table.label_rankings.values()
    return F.average_rates([ranking.create_auroc() for ranking in rankings]) if rankings else None


@register_metric("auprc", "AUPRC", **_AREA, reports_coverage=True)
def _create_macro_auprc(table: PredictionTable) -> Statistic | None:
    rankings = table.label_rankings.values()
    return F.average_rates([ranking.create_average_precision() for ranking in rankings]) if rankings else None


@register_metric("loss", "Log loss", **_LOSS)
def _create_log_loss(table: PredictionTable) -> Statistic:
    true_probabilities = np.where(table.targets, table.probabilities, 0).sum(1)
    return F.create_mean(-np.log(np.maximum(true_probabilities, np.finfo(float).eps)), table.is_scorable)


@register_metric("rmse", "RMSE", **_LOSS)
def _create_rmse(table: PredictionTable) -> Statistic:
    mse = F.create_mean(((table.probabilities - table.targets) ** 2).mean(1), table.is_scorable)
    return Statistic(lambda weights: np.sqrt(mse.compute(weights)), mse.mask)


@register_metric("brier_score", "Brier score", **_LOSS)
def _create_brier_score(table: PredictionTable) -> Statistic:
    """Halved for two labels, as in scikit-learn."""
    squared_errors = ((table.probabilities - table.targets) ** 2).sum(1)
    return F.create_mean(squared_errors / 2 if len(table.labels) == 2 else squared_errors, table.is_scorable)


@register_metric("calibration_error", "Expected calibration error", **_LOSS)
def _create_calibration_error(table: PredictionTable) -> Statistic:
    return F.create_calibration_error(table.is_scorable, table.is_correct, table.confidence)


@register_metric("abnormal_accuracy", "Accuracy, normal vs abnormal", "y_pred", required_labels=[NORMAL])
def _create_binary_accuracy(table: PredictionTable, mask: np.ndarray | None = None) -> Statistic:
    return F.create_rate(table.has_prediction & ((table.y_true == NORMAL) == (table.y_pred == NORMAL)), mask)


@register_metric("abnormal_auc", "AUROC, normal vs abnormal", **_AREA, required_labels=[NORMAL], reports_coverage=True)
def _create_binary_auroc(table: PredictionTable) -> Statistic:
    return table.abnormal_ranking.create_auroc()


@register_metric(
    "abnormal_auprc", "AUPRC, normal vs abnormal", **_AREA, required_labels=[NORMAL], reports_coverage=True
)
def _create_binary_auprc(table: PredictionTable) -> Statistic | None:
    """Abnormal is the positive class. Without a normal image it would be 1 for any model."""
    return table.abnormal_ranking.create_average_precision() if NORMAL in table.present_labels else None


@register_metric("sensitivity", "Sensitivity", "y_pred", required_labels=[NORMAL])
def _create_sensitivity(table: PredictionTable) -> Statistic:
    return _create_binary_accuracy(table, table.y_true != NORMAL)


@register_metric("specificity", "Specificity", "y_pred", required_labels=[NORMAL])
def _create_specificity(table: PredictionTable) -> Statistic:
    return _create_binary_accuracy(table, table.y_true == NORMAL)


@register_metric("covid_called_abnormal", "Sensitivity, COVID-19 images", "y_pred", required_labels=DEFAULT_LABELS)
def _create_covid_sensitivity(table: PredictionTable) -> Statistic:
    """Any label but normal is a hit, unlike in `recall_covid`."""
    return _create_binary_accuracy(table, table.y_true == COVID)


@register_metric("covid_auc", "AUROC, COVID-19 vs pneumonia", **_AREA, required_labels=DEFAULT_LABELS)
def _create_covid_auroc(table: PredictionTable) -> Statistic:
    odds = table.get_probabilities(COVID) / (table.get_probabilities(PNEUMONIA) + 1e-12)
    is_covid = table.y_true == COVID
    return F.create_auroc(is_covid, table.fill_worst_scores(is_covid, odds), is_covid | (table.y_true == PNEUMONIA))


@register_metric(
    "normal_called_covid", "COVID-19 false-positive rate, normal images", **_FALSE_COVID, required_labels=DEFAULT_LABELS
)
def _create_normal_false_covid_rate(table: PredictionTable) -> Statistic:
    return F.create_rate((table.y_pred == COVID) | ~table.has_prediction, table.y_true == NORMAL)


@register_metric("others_called_covid", "COVID-19 false-positive rate", **_FALSE_COVID, required_labels=[COVID])
def _create_false_covid_rate(table: PredictionTable) -> Statistic:
    return F.create_rate((table.y_pred == COVID) | ~table.has_prediction, table.y_true != COVID)


@register_metric("refused", "Rejection rate", "y_pred", greater_is_better=False, needs_true_label=False)
def _create_rejection_rate(table: PredictionTable) -> Statistic:
    return F.create_rate(~table.has_prediction)


@register_metric("uncertain", "Uncertain prediction rate", "uncertain", greater_is_better=False)
def _create_uncertain_rate(table: PredictionTable) -> Statistic:
    return F.create_rate(table.uncertain, table.has_prediction)


@register_metric("accuracy_when_confident", "Accuracy when confident", "uncertain")
def _create_confident_accuracy(table: PredictionTable) -> Statistic | None:
    return _create_accuracy(table, table.has_prediction & ~table.uncertain)


@register_metric("accuracy_when_uncertain", "Accuracy when uncertain", "uncertain")
def _create_uncertain_accuracy(table: PredictionTable) -> Statistic | None:
    return _create_accuracy(table, table.has_prediction & table.uncertain)


def _register_label_rate(
    name: str, title: str, get_terms: Callable[..., tuple[np.ndarray, np.ndarray]], needs_negatives: bool = False
) -> None:
    """Register a one-vs-rest rate for each label, and its `AVERAGES`.

    Args:
        get_terms: The masks (is_true, is_predicted, has_prediction) to each row's numerator and denominator.
        needs_negatives: Omit it where all rows have one true label, whose precision is 100% for any model.
    """

    @register_metric(name, title, "y_pred", per_label=True)
    def create_label_rate(table: PredictionTable, label: str) -> Statistic | None:
        if not (table.has_both_classes if needs_negatives else table.present_labels):
            return None
        return F.create_ratio(*get_terms(table.y_true == label, table.y_pred == label, table.has_prediction))

    def create_average(table: PredictionTable, average: str) -> Statistic | None:
        if not table.has_both_classes:
            return None
        return F.create_label_average(*get_terms(*table.indicators, table.has_prediction), *table.indicators, average)

    for average in AVERAGES:
        register = register_metric(f"{average}_{name}", f"{title}, {average} average", "y_pred", average=average)
        register(partial(create_average, average=average))


_register_label_rate("precision", "Precision", lambda true, pred, _: (true & pred, pred), needs_negatives=True)
_register_label_rate("recall", "Recall", lambda true, pred, _: (true & pred, true))
_register_label_rate("specificity", "Specificity", lambda true, pred, accepted: (~true & ~pred & accepted, ~true))
_register_label_rate("f1", "F1", lambda true, pred, _: (2 * (true & pred), 1 * true + pred), needs_negatives=True)


@register_metric("auprc", "AUPRC", **_AREA, per_label=True)
def _create_label_auprc(table: PredictionTable, label: str) -> Statistic | None:
    return ranking.create_average_precision() if (ranking := table.label_rankings.get(label)) else None


_FINDING_AREA: dict[str, Any] = {"uses": "findings", "format_spec": ".3f", "needs_true_label": False}
_FINDING_RATE: dict[str, Any] = {"per_finding": True, "needs_true_label": False}


@register_metric("finding_prevalence", "Prevalence", "findings", **_FINDING_RATE)
def _create_finding_prevalence(table: PredictionTable, finding: str) -> Statistic:
    """The AUPRC of a random ranking."""
    columns = table.findings[finding]
    return F.create_rate(columns.is_positive, columns.is_known)


@register_metric("finding_auroc", "AUROC", **_FINDING_AREA, per_finding=True)
def _create_finding_auroc(table: PredictionTable, finding: str) -> Statistic | None:
    return ranking.create_auroc() if (ranking := table.finding_rankings.get(finding)) else None


@register_metric("finding_auprc", "AUPRC", **_FINDING_AREA, per_finding=True)
def _create_finding_auprc(table: PredictionTable, finding: str) -> Statistic | None:
    return ranking.create_average_precision() if (ranking := table.finding_rankings.get(finding)) else None


@register_metric("finding_sensitivity", "Sensitivity", "thresholds", **_FINDING_RATE)
def _create_finding_sensitivity(table: PredictionTable, finding: str) -> Statistic | None:
    return _create_threshold_accuracy(table.findings[finding], target=1)


@register_metric("finding_specificity", "Specificity", "thresholds", **_FINDING_RATE)
def _create_finding_specificity(table: PredictionTable, finding: str) -> Statistic | None:
    return _create_threshold_accuracy(table.findings[finding], target=0)


def _create_threshold_accuracy(columns: FindingColumns, target: int) -> Statistic | None:
    return None if np.isnan(columns.thresholds).all() else F.create_rate(columns.is_correct, columns.targets == target)


def _register_finding_mean(name: str) -> None:
    """Register the unweighted mean of a per-finding metric, over the findings that define it."""
    metric = FINDING_METRICS[name]

    @register_metric(f"mean_{name}", f"Mean {metric.title} of findings", **_FINDING_AREA, reports_coverage=True)
    def create_mean(table: PredictionTable) -> Statistic | None:
        statistics = [statistic for finding in table.findings if (statistic := metric.function(table, finding))]
        return F.average_rates(statistics) if statistics else None


_register_finding_mean("finding_auroc")
_register_finding_mean("finding_auprc")
