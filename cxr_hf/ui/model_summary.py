"""A served model in the Predict tab: its entry in the picker, and its evaluation results beside a prediction."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..benchmark.leaderboard.entries import read_relative_latency
from ..benchmark.leaderboard.papers import PAPERS
from ..benchmark.leaderboard.standings import Standing, load_standing
from ..benchmark.reports import (
    RELIABILITY_METRICS,
    SOURCE_METRICS,
    create_findings_table,
    create_metric_table,
    describe_patient_leakage,
    describe_sources,
    format_estimate,
)
from ..hub.metadata import ModelMetadata, read_metadata
from ..models.labels import ABNORMAL, COVID, NORMAL, OTHER, PNEUMONIA, DecisionRule
from ..utils.tables import Table
from ..zoo.registry import DEFAULT_MODEL
from .components import (
    escape_html,
    render_card,
    render_details,
    render_paragraph,
    render_stats,
    render_table,
    render_term,
)
from .inputs import ServedModels

# By the start of a timm model's name: (architecture, its paper).
_BACKBONES = {
    "mobilenetv4": ("MobileNetV4", "https://arxiv.org/abs/2404.10518"),
    "resnet": ("ResNet", "https://arxiv.org/abs/1512.03385"),
}
# By a phrase in the title of a metric. The first match applies.
_DEFINITIONS = {
    "auroc": "Area under the ROC curve: the chance that a positive image scores above a negative one. 0.5 is chance.",
    "balanced accuracy": "The mean of the accuracies on each class, so that a common class does not dominate it.",
    "false-positive rate": "How often it is predicted for images that do not have it. Lower is better.",
    "sensitivity": "The fraction of abnormal images that are predicted abnormal.",
    "specificity": "The fraction of normal images that are predicted normal.",
    "accuracy": "The fraction of images that are predicted correctly.",
}
_LATENCY_DEFINITION = f"The time for one X-ray on a CPU, as a multiple of the time that {DEFAULT_MODEL} takes."


def render_model_picker(models: ServedModels) -> str:
    """A radio button for each model, with what it is, its paper and its latency. The first is checked."""
    options = []
    for name, directory in models.directories.items():
        latency = read_relative_latency(directory) if directory else None
        latency_html = f"{latency:.{1 if latency < 10 else 0}f}&times;" if latency else ""
        name_html, checked = escape_html(name), " checked" if name == models.names[0] else ""
        options.append(
            f'<label><input type="radio" name="cxr-model" value="{name_html}" aria-label="{name_html}"{checked}>'
            f"<b>{name_html}</b><span>{latency_html}</span><small>{_describe_model(models, name)}</small></label>"
        )
    heading = f'<p class="cxr-label"><span>Model</span>{render_term("Latency", _LATENCY_DEFINITION)}</p>'
    return f'{heading}<div class="cxr-picker" role="radiogroup" aria-label="Model">{"".join(options)}</div>'


def _describe_model(models: ServedModels, name: str) -> str:
    """As HTML: the architecture, linked to its paper if that is known, and the outputs."""
    rule, config = models.get_decision_rule(name), models.read_config(name)
    architecture, url = _identify_architecture(config)
    outputs = f"{len(rule.labels)} classes" + (f", {len(rule.findings)} findings" if rule.findings else "")
    link = [f'<a href="{escape_html(url)}" target="_blank" rel="noreferrer">Paper</a>'] if url else []
    return " · ".join([escape_html(architecture), outputs, *link])


def _identify_architecture(config: Mapping[str, Any]) -> tuple[str, str | None]:
    """Its name, and the URL of its paper."""
    model_type = config.get("model_type", "Python function")
    if paper := PAPERS.get(model_type):
        return paper.name, paper.url
    backbone = config.get("backbone", "").partition(".")[0] if model_type == "cxr-timm" else ""
    matches = (entry for prefix, entry in _BACKBONES.items() if backbone.startswith(prefix))
    return next(matches, (backbone or model_type, None))


def render_evaluation(name: str, directory: Path | None, rule: DecisionRule, board_directory: Path | None) -> str:
    """The model's rank and headline metrics, with its caveats and its full tables folded."""
    metadata = read_metadata(directory) if directory else ModelMetadata(name, None, {}, {}, {})
    standing = load_standing(directory, board_directory) if directory else None
    tables = _create_tables(metadata)
    heading = f"How {escape_html(name)} performs"
    if standing and standing.rank:
        heading += f' <span class="cxr-badge cxr-badge-info">Rank {standing.rank} of {standing.model_count}</span>'
    sections = [f"<h2>{heading}</h2>", _render_standing(standing, bool(tables))]
    sections.append(render_details("How to read the probabilities", _render_caveats(metadata, rule)))
    for title, (table, note) in tables.items():
        sections.append(render_details(title, render_paragraph(note, "cxr-footnote") + render_table(table)))
    return render_card("".join(sections))


def _render_standing(standing: Standing | None, has_results: bool) -> str:
    if standing is None:
        message = "This model has no evaluation results, so its accuracy is unknown."
        if has_results:
            message = "This model is not on the leaderboard. The command cxr leaderboard --add ranks it."
        return render_paragraph(message, "cxr-caption cxr-standing")
    definitions = {
        title: next((text for phrase, text in _DEFINITIONS.items() if phrase in title.lower()), "")
        for title in standing.metrics
    }
    basis = f"Ranked by {standing.rank_basis}. " if standing.rank else ""
    caption = render_paragraph(f"{basis}Parentheses hold 95% confidence intervals.", "cxr-caption")
    return caption + render_stats(standing.metrics, definitions)


def _create_tables(metadata: ModelMetadata) -> dict[str, tuple[Table, str]]:
    """Each table that has a metric, with its note, by title."""
    by_source = describe_sources(metadata.by_source)
    notes = ["On held-out X-rays, with 95% confidence intervals. A rejected image counts as an error."]
    if "validation" in metadata.results.get("by_split", {}):
        notes.append("The same images selected and calibrated the model, so these metrics are optimistic.")
    note = " ".join([*notes, describe_patient_leakage(metadata.run, metadata.by_source)]).strip()
    findings = create_findings_table(metadata.results.get("overall", {}))
    tables = {
        "Performance by source": (create_metric_table(by_source, SOURCE_METRICS), note),
        "Performance by finding": (findings, findings.note),
        "Reliability by source": (create_metric_table(by_source, RELIABILITY_METRICS), note),
    }
    return {title: entry for title, entry in tables.items() if len(entry[0].columns) > 2}  # 2: the name and the count


def _render_caveats(metadata: ModelMetadata, rule: DecisionRule) -> str:
    labels = set(rule.labels)
    calibration = "They are not calibrated."
    if prior := metadata.config.get("class_mix"):
        fractions = ", ".join(f"{prior[label]:.0%} {label}" for label in sorted(prior, key=prior.get, reverse=True))
        calibration = f"They are calibrated for a class prior of {escape_html(fractions)}."
    items = [f"{calibration} They are not a patient's risk of disease."]
    if {COVID, PNEUMONIA} <= labels:
        item = "<b>COVID-19 vs other pneumonia is far less reliable.</b>"
        for source, estimates in metadata.by_source.items():
            if "covid_auc" in estimates:
                auroc = format_estimate(estimates, "covid_auc")
                item += escape_html(f" Within {source}, which has both, the AUROC is {auroc}; chance is 0.5.")
        items.append(item)
    if {COVID, NORMAL} <= labels:
        items.append("<b>Normal does not rule out infection.</b> Many people with COVID-19 have a clear X-ray.")
    if labels.isdisjoint({OTHER, ABNORMAL}):
        items.append(f"The model has {len(labels)} classes, and assigns any other disease to one of them.")
    if rule.findings:
        items.append("Each finding is scored on its own: several can be present, even if the class is normal.")
    return f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"
