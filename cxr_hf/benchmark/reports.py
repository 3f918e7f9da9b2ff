"""Evaluation results as typed tables. Titles and formats come from the metric registry."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..data.examples import FINDING_PREFIX, TRAIN
from ..data.labels import match_spellings
from ..data.sources import SOURCES
from ..utils.storage import ONNX_NAME, RESULTS_NAME
from ..utils.tables import Cell, Quantity, Table, format_cell
from ..zoo.registry import DEFAULT_MODEL, ZOO_DIRECTORY, list_bundled_models, read_model_json
from .bootstrap import Estimate, get_quantity, to_quantity
from .metrics import AVERAGES, FINDING_METRICS, LABEL_METRICS, METRICS, get_metric
from .operating_points import RATE_TITLES
from .subgroups import MIN_CLASS_PATIENT_COUNT, Gap, SubgroupResults

type Estimates = Mapping[str, Estimate]

# The columns of the per-source tables in the app, the model cards, the leaderboard and the docs.
SOURCE_METRICS = (
    *("abnormal_auc", "sensitivity", "specificity"),
    *("normal_called_covid", "others_called_covid", "recall_covid", "mean_finding_auroc"),
)
RELIABILITY_METRICS = (
    *("accuracy", "uncertain", "accuracy_when_confident", "accuracy_when_uncertain"),
    *("calibration_error", "refused"),
)
# These come first if the model lacks some true labels, because no other metric credits it for those images.
BINARY_METRICS = ("abnormal_accuracy", "sensitivity", "specificity", "abnormal_auc")
# The columns of `cxr models`. Title: (source, metric).
HEADLINE_COLUMNS = {
    "AUROC, adults": ("rsna", "abnormal_auc"),
    "Accuracy, children": ("kermany", "abnormal_accuracy"),
    "COVID-19 false-positive rate, normal adults": ("rsna", "normal_called_covid"),
    "Mean AUROC of findings": ("nih", "mean_finding_auroc"),
}
# The titles of `counts` in results.json.
_COUNT_TITLES = {
    "pictures": "Images",
    "patients": "Patients",
    "answered": "Predicted",
    "refused": "Rejected",
    "unreadable": "Unreadable",
    "missing": "Without a prediction",
    "left_out": "Skipped",
    "label_unknown": "With findings and no label",
    "label_not_in_model": "With a label that the model lacks",
}


def read_bundled_results(name: str) -> dict[str, Any]:
    return read_model_json(ZOO_DIRECTORY / name, RESULTS_NAME)


def get_recall(estimates: Estimates, label: str) -> Estimate | None:
    """The recall of `label`, under whichever spelling `estimates` has it."""
    recalls = {name.removeprefix("recall_"): estimates[name] for name in estimates if name.startswith("recall_")}
    return recalls.get(label) or recalls.get(match_spellings([label], recalls)[label])


def format_estimate(estimates: Estimates, name: str) -> str:
    """A metric with its confidence interval, for use in a sentence. Tables take `get_quantity`."""
    return format_cell(get_quantity(estimates, name))


def format_counts(counts: Mapping[str, int]) -> str:
    """The non-zero `counts` of `results.json`, in one line."""
    return " ".join(f"{title}: {counts[name]:,}." for name, title in _COUNT_TITLES.items() if counts.get(name))


def create_metric_table(subsets: Mapping[str, Estimates], names: Sequence[str], header: str = "Source") -> Table:
    """A row for each of `subsets`, with its image count and those metrics in `names` that any subset defines."""
    names = [name for name in names if any(name in estimates for estimates in subsets.values())]
    rows: list[list[Cell]] = []
    for subset, estimates in subsets.items():
        image_count = max(estimate["count"] for estimate in estimates.values())
        rows.append([subset, image_count, *(get_quantity(estimates, name) for name in names)])
    return Table([header, "Images", *(get_metric(name).title for name in names)], rows)


def describe_sources(by_source: Mapping[str, Estimates]) -> dict[str, Estimates]:
    """Put the public datasets first, in the order of `SOURCES`, and add each one's description to its name."""
    described = {f"{name} ({SOURCES[name].description})": by_source[name] for name in SOURCES if name in by_source}
    return described | {name: estimates for name, estimates in by_source.items() if name not in SOURCES}


def describe_patient_leakage(run: Mapping[str, Any], sources: Collection[str]) -> str:
    """A warning if the model of `run.json` trained on one of the evaluated `sources` that may leak patients, or ""."""
    train_sources = run.get("data", {}).get("counts", {}).get(TRAIN, {})
    leaking_sources = [name for name in SOURCES if SOURCES[name].may_leak_patients]
    if not (names := " or ".join(name for name in leaking_sources if name in sources and name in train_sources)):
        return ""
    return f"A patient of {names} may be in both the training and the test images, which would favour the model."


def create_findings_table(estimates: Estimates) -> Table:
    """A row for each finding with a known target, then their means. The `note` names those excluded from the means."""
    prefix = "finding_prevalence_"  # defined for every finding with a known target
    findings = {name.removeprefix(prefix): estimates[name]["count"] for name in estimates if name.startswith(prefix)}
    names = [name for name in FINDING_METRICS if any(f"{name}_{finding}" in estimates for finding in findings)]
    rows: list[list[Cell]] = [
        [finding, image_count, *(get_quantity(estimates, f"{name}_{finding}") for name in names)]
        for finding, image_count in findings.items()
    ]
    excluded = [finding for finding in findings if f"finding_auroc_{finding}" not in estimates]
    if mean_count := len(findings) - len(excluded):
        means = {name: estimates[name] for name in estimates if name.startswith("mean_finding_")}  # no coverage note
        cells = [get_quantity(means, f"mean_{name}") for name in names]
        rows.append([f"mean of {mean_count}", means["mean_finding_auroc"]["count"], *cells])
    note = f"Findings without both positive and negative images are excluded from the means: {', '.join(excluded)}."
    columns = ["Finding", "Images", *(FINDING_METRICS[name].title for name in names)]
    return Table(columns, rows, "Findings", note if excluded else "")


def create_models_table() -> Table:
    """The bundled models, with those `HEADLINE_COLUMNS` that any of them defines."""
    results = {name: read_bundled_results(name)["by_source"] for name in list_bundled_models()}
    columns = {
        title: (source, metric)
        for title, (source, metric) in HEADLINE_COLUMNS.items()
        if any(metric in by_source.get(source, {}) for by_source in results.values())
    }
    rows: list[list[Cell]] = []
    for name, by_source in results.items():
        download = "none" if (ZOO_DIRECTORY / name / ONNX_NAME).exists() else "on first use"
        cells = [get_quantity(by_source.get(source, {}), metric) for source, metric in columns.values()]
        rows.append([f"{name} (default)" if name == DEFAULT_MODEL else name, download, *cells])
    return Table(["Model", "Download", *columns], rows)


def list_headline_metrics(results: Mapping[str, Any]) -> Sequence[str]:
    """The metrics that come first in the output of `cxr evaluate`."""
    label_metrics = BINARY_METRICS if results["counts"]["label_not_in_model"] else ("accuracy",)
    return ("mean_finding_auroc", "mean_finding_auprc", *label_metrics)


def create_evaluation_tables(results: Mapping[str, Any]) -> list[Table]:
    """The non-empty tables of `cxr evaluate`, from the content of its `results.json`."""
    confusion = results["confusion"]
    tables = [
        _create_overall_table(results["overall"], list_headline_metrics(results)),
        create_findings_table(results["overall"]),
        _create_label_table(results["overall"], list(dict.fromkeys([*confusion["called"], *confusion["truth"]]))),
        create_confusion_table(confusion["truth"], confusion["called"], confusion["counts"]),
    ]
    pooled, binary = ("accuracy", "auc"), ("sensitivity", "specificity")
    names = (*binary, *pooled) if results["counts"]["label_not_in_model"] else (*pooled, *binary)
    for column in ("source", "split"):
        if len(subsets := dict(sorted(results[f"by_{column}"].items()))) > 1:
            table = create_metric_table(subsets, (*names, "mean_finding_auroc"), column.capitalize())
            tables.append(replace(table, title=f"By {column}"))
    if "operating_points" in results:
        tables += create_operating_point_tables(results["operating_points"])
    tables += create_subgroup_tables(results.get("subgroups", {}))
    return [table for table in tables if table.rows]


def create_operating_point_tables(results: Mapping[str, Any]) -> list[Table]:
    """A table for each split, from the `operating_points` of `results.json`."""
    columns, tables = ["Target", "Threshold", "Validation positives", *RATE_TITLES.values()], []
    for split, targets in results["by_split"].items():
        rows: list[list[Cell]] = []
        for name, rates in targets.items():
            threshold = results["thresholds"][name]
            cells = [to_quantity(rates[rate]) if rate in rates else None for rate in RATE_TITLES]
            title = name.removeprefix(FINDING_PREFIX)  # no finding is named `abnormal`
            rows.append([title, Quantity(threshold["value"], ".4g"), threshold["validation_positives"], *cells])
        title = f"Operating points on {split}, for {results['sensitivity'] * 100:g}% sensitivity on validation"
        tables.append(Table(columns, rows, title, "PPV and NPV hold only at the prevalence of these images."))
    return tables


def create_subgroup_tables(results: Mapping[str, SubgroupResults], per_finding: bool = True) -> list[Table]:
    """A table for each attribute that has subgroups, from the `subgroups` of `results.json`.

    Args:
        per_finding: Show each finding's rows. Otherwise only those with a significant gap are shown.
    """
    return [_create_subgroup_table(name, each, per_finding) for name, each in results.items() if each["groups"]]


def _create_subgroup_table(attribute: str, results: SubgroupResults, per_finding: bool) -> Table:
    groups, gaps = results["groups"].values(), results["gaps"]
    rows: list[list[Cell]] = [
        ["Images", *(group["images"] for group in groups), "", "", ""],
        ["Patients", *(group["patients"] for group in groups), "", "", ""],
    ]
    metrics = map(get_metric, dict.fromkeys(name for group in groups for name in group["metrics"]))
    for metric in sorted(metrics, key=lambda metric: (bool(metric.finding), metric.finding and metric.name)):
        gap = gaps.get(metric.name)
        if metric.finding and not (per_finding or (gap and gap["significant"])):
            continue
        title = metric.title.replace("of findings", f"of {len(results['mean_findings'])} findings")
        estimates = [group["metrics"].get(metric.name) for group in groups]
        cells = [to_quantity(estimate, metric.format_spec) if estimate else None for estimate in estimates]
        rows.append([title, *cells, *(_create_gap_cells(gap, metric.format_spec) if gap else [None] * 3)])
    note = (
        "The gaps' intervals and p-values are adjusted for every pair of subgroups and every metric, in two families:"
        " the summary metrics, and those of single findings. A dash is undefined, or suppressed so that no class of"
        f" under {MIN_CLASS_PATIENT_COUNT} patients can be derived."
    )
    return Table(["Metric", *results["groups"], "Largest gap", "Between", "p"], rows, f"By {attribute}", note)


def _create_gap_cells(gap: Gap, format_spec: str) -> list[Cell]:
    return [
        Quantity(gap["value"], format_spec, gap["low"], gap["high"]),
        f"{gap['higher']} > {gap['lower']}" if gap["value"] else None,
        Quantity(gap["p_value"], ".2g", rank="significant" if gap["significant"] else ""),
    ]


def create_confusion_table(y_true: Sequence[str], y_pred: Sequence[str], counts: Sequence[Sequence[int]]) -> Table:
    """The arguments are the fields of a `ConfusionMatrix`."""
    rows: list[list[Cell]] = [[label, *row] for label, row in zip(y_true, counts, strict=True)]
    return Table(["True \\ predicted", *y_pred], rows, "Confusion matrix")


def _create_overall_table(estimates: Estimates, headline: Sequence[str]) -> Table:
    has_uncertain_rows = "uncertain" in estimates and estimates["uncertain"]["value"] > 0
    metrics = [METRICS[name] for name in dict.fromkeys([*headline, *METRICS]) if name in estimates]
    rows: list[list[Cell]] = [
        [metric.title, get_quantity(estimates, metric.name), estimates[metric.name]["count"]]
        for metric in metrics
        if not metric.average and (has_uncertain_rows or metric.uses != "uncertain")
    ]
    return Table(["Metric", "Value (95% confidence interval)", "Images"], rows, "Overall")


def _create_label_table(estimates: Estimates, labels: Sequence[str]) -> Table:
    named_rows = [(label, [f"{name}_{label}" for name in LABEL_METRICS]) for label in labels]
    named_rows += [(f"{average} average", [f"{average}_{name}" for name in LABEL_METRICS]) for average in AVERAGES]
    rows: list[list[Cell]] = [
        [title, *(get_quantity(estimates, name) for name in names)]
        for title, names in named_rows
        if estimates.keys() & names
    ]
    return Table(["Label", *(metric.title for metric in LABEL_METRICS.values())], rows, "Labels")
