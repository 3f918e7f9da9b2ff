"""Model cards. This module computes the tables and the Hub metadata; the text is in `templates/`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import EvalResult, ModelCard, ModelCardData

from ..benchmark import reports
from ..benchmark.audits.summary import create_audit_table, select_completed
from ..benchmark.bootstrap import get_quantity, to_quantity
from ..benchmark.metrics import get_metric
from ..data.examples import TRAIN
from ..data.sources import LUNG_MASKS, SOURCES, get_credits
from ..models.configuration_cxr import CxrConfig
from ..models.labels import DEFAULT_LABELS, OTHER
from ..models.lung_segmenter import LungSegmenter
from ..models.registry import ARCHITECTURES
from ..utils.tables import Cell, Table
from ..utils.text import escape_markdown
from ..zoo.registry import ZOO_DIRECTORY, ModelError, list_bundled_models
from .metadata import HYPERPARAMETERS, LICENSE, TEMPLATE_DIRECTORY, ModelMetadata, create_credit_table, read_metadata

MULTICLASS_METRICS = ("accuracy", "balanced_accuracy", "auc")
# The Hub's `model-index` takes three lines for each value, so it has each source's headline metrics only.
_INDEX_METRICS = ("accuracy", "abnormal_auc", "mean_finding_auroc")
_DISABLED_AT_ZERO = ("steps", "least_steps", "min_image_size", "cached_epochs", "sensitivity")


def create_model_card(metadata: ModelMetadata) -> str:
    """The content of `README.md`. Raises ModelError for an unknown `model_type`."""
    if (model_type := metadata.config.get("model_type")) not in ARCHITECTURES:
        raise ModelError(f"model_type must be one of {', '.join(ARCHITECTURES)}, got {model_type!r}")
    model_class = ARCHITECTURES[model_type]
    config = model_class.config_class.from_dict(dict(metadata.config))
    credits = list(metadata.data.get("credits") or [])
    public_sources = [name for name in SOURCES if metadata.has_only_public_data and name in metadata.sources]
    inherited_sources = [source for run in metadata.start_runs for source in run["public_sources"]]
    credits += get_credits([*public_sources, *inherited_sources])  # includes those used only for evaluation
    with torch.device("meta"):
        if any(isinstance(module, LungSegmenter) for module in model_class(config).modules()):
            credits.append(LUNG_MASKS.credit)

    subsets = _get_subsets(metadata)
    has_rejections = any(estimates["refused"]["value"] > 0 for estimates in subsets.values() if "refused" in estimates)
    card = ModelCard.from_template(
        _create_card_data(metadata, config),
        template_path=str(TEMPLATE_DIRECTORY / "model_card.md.jinja"),
        escape=escape_markdown,
        format_estimate=reports.format_estimate,
        metadata=metadata,
        config=config,
        description=model_class.description.format_map(vars(config)),
        has_default_labels=set(config.labels) >= set(DEFAULT_LABELS),
        has_other_label=OTHER in config.labels,
        has_rejections=has_rejections,
        has_unknown_labels=any("accuracy_known_labels" in estimates for estimates in subsets.values()),
        train_sources=metadata.counts.get(TRAIN, {}),
        leakage_warning=reports.describe_patient_leakage(metadata.run, metadata.by_source),
        inherited_sources=inherited_sources,
        may_inherit_leakage=_may_inherit_leakage(metadata),
        thresholds=_get_thresholds(config),
        subgroup_tables={
            source: reports.create_subgroup_tables(results, per_finding=False)
            for source, results in metadata.subgroups.items()
        },
        audit_table=create_audit_table(select_completed(metadata.audits)),
        evaluation_tables=_create_evaluation_tables(subsets, config.labels, has_rejections),
        count_table=_create_count_table(metadata),
        credit_table=create_credit_table(credits),
        hyperparameters=_list_hyperparameters(metadata.run),
    )
    return card.content


def write_model_cards(output_directory: Path, zoo: Path = ZOO_DIRECTORY) -> None:
    """Write `<name>.md` for every model in `zoo`."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in list_bundled_models(zoo):
        card = create_model_card(replace(read_metadata(zoo / name), name=name))
        (output_directory / f"{name}.md").write_text(card, encoding="utf-8")


def _get_thresholds(config: CxrConfig) -> dict[str, float]:
    return dict(zip(config.decision_rule.findings, config.decision_rule.finding_thresholds, strict=True))


def _may_inherit_leakage(metadata: ModelMetadata) -> bool:
    """Whether a teacher or an initial checkpoint may have been trained on this run's held-out images.

    The public sources have fixed splits, so an earlier run on the same ones held out the same images.
    """
    runs = [*metadata.start_runs, metadata.run]
    run_sources = {source for split in metadata.counts.values() for source in split}
    return bool(runs[0].get("start") or any(run.get("teacher") for run in runs)) or any(
        run["has_other_data"] or set(run["public_sources"]) != run_sources for run in metadata.start_runs
    )


def _create_card_data(metadata: ModelMetadata, config: CxrConfig) -> ModelCardData:
    thresholds = _get_thresholds(config)
    eval_results = [
        EvalResult(
            task_type="image-classification",
            dataset_type="chest-x-rays",
            dataset_name=source,
            dataset_config=source,
            dataset_split="+".join(metadata.get_evaluated_splits(source)) or None,
            metric_type=name,
            metric_name=get_metric(name).title + (f" ({quantity.note})" if quantity.note else ""),
            metric_value=float(quantity.value),
        )
        for source, estimates in metadata.by_source.items()
        for name in (*_INDEX_METRICS, *([] if "abnormal_auc" in estimates else ["auc"]))
        if (quantity := get_quantity(estimates, name))
    ]
    first_run = [*metadata.start_runs, metadata.run][0]
    is_pretrained = first_run.get("pretrained") and not first_run.get("start")
    timm_configs = map(timm.models.get_pretrained_cfg, config.backbone_names if is_pretrained else [])
    is_public = metadata.has_only_public_data and not any(run["has_other_data"] for run in metadata.start_runs)
    base_models = [each.hf_hub_id for each in timm_configs if each and each.hf_hub_id]
    return ModelCardData(
        license=LICENSE if is_public else None,
        library_name="transformers",
        pipeline_tag="image-classification",
        tags=["chest-x-ray", "medical", "cxr-hf", *(["multi-label"] if thresholds else [])],
        base_model=base_models or None,
        base_model_relation="finetune" if base_models else None,  # the Hub infers a merge from several base models
        model_name=metadata.name if eval_results else None,
        eval_results=eval_results or None,
        labels=config.labels,
        label_hierarchy=list(config.head_signature.hierarchy) or None,
        finding_thresholds=thresholds or None,
    )


def _get_subsets(metadata: ModelMetadata) -> dict[str, reports.Estimates]:
    """The rows of the evaluation tables, by title."""
    if metadata.has_only_public_data:  # not pooled, because a pooled estimate would mostly measure the mix of sources
        return reports.describe_sources(metadata.by_source)
    if len(metadata.by_source) != 1 and "overall" in metadata.results:
        return metadata.by_source | {"All sources": metadata.results["overall"]}
    return metadata.by_source


def _create_evaluation_tables(
    subsets: dict[str, reports.Estimates], labels: list[str], has_rejections: bool
) -> dict[str, Table]:
    def create_table(*names: str) -> Table:
        defined = {title: estimates for title, estimates in subsets.items() if estimates.keys() & names}
        return reports.create_metric_table(defined, names)

    recalls = {title: [reports.get_recall(each, label) for label in labels] for title, each in subsets.items()}
    recall_rows: list[list[Cell]] = [
        [title, *(to_quantity(recall, note=f"{recall['count']:,} images") if recall else None for recall in row)]
        for title, row in recalls.items()
        if any(row)
    ]
    finding_tables = {
        f"Findings: {title}": reports.create_findings_table(estimates)
        for title, estimates in subsets.items()
        if "mean_finding_auroc" in estimates
    }
    label_metrics = [name for name in reports.SOURCE_METRICS if get_metric(name).uses != "findings"]
    omitted = {"accuracy"} if has_rejections else {"accuracy", "refused"}
    return {
        "Normal vs abnormal, and COVID-19": create_table(*label_metrics),
        **finding_tables,
        "All labels": create_table(*MULTICLASS_METRICS),
        "Recall of each label": Table(["Source", *labels], recall_rows),
        "Uncertainty and calibration": create_table(
            *(name for name in reports.RELIABILITY_METRICS if name not in omitted)
        ),
    }


def _create_count_table(metadata: ModelMetadata) -> Table:
    """A row for each source, whose cells list the images of each label in a split."""

    def format_counts(counts: dict[str, int]) -> str | None:
        return ", ".join(f"{count:,} {label}" for label, count in counts.items()) or None

    splits = metadata.counts.values()
    rows: list[list[Cell]] = [
        [source, *(format_counts(split.get(source, {})) for split in splits)]
        for source in sorted({source for split in splits for source in split})
    ]
    return Table(["Source", *metadata.counts], rows)


def _list_hyperparameters(run: dict[str, Any]) -> list[str]:
    """Omits those that had no effect, or that the card states in words. `steps` overrides the schedule unless 0."""
    omitted = {"pretrained", "teacher", *(name for name in _DISABLED_AT_ZERO if not run.get(name))}
    if not run.get("teacher"):
        omitted.add("teacher_weight")
    if run.get("steps"):
        omitted |= {"epochs", "least_steps"}
    return [f"{name} {_format_value(run[name])}" for name in HYPERPARAMETERS if name in run and name not in omitted]


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ", ".join(f"{key} {_format_value(item)}" for key, item in value.items())
    return "none" if value is None else str(value)
