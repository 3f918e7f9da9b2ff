"""What follows from the overall ranking: each model's position, the model to use, and one model's key figures."""

from dataclasses import dataclass, replace
from pathlib import Path

from ...data.sources import SOURCES
from ...utils.tables import Quantity
from ...zoo.registry import ZOO_DIRECTORY
from ..metrics import get_metric
from ..reports import HEADLINE_COLUMNS
from .entries import compute_model_digest, read_entries
from .ranking import BEHIND
from .results import Comparison, OverallResults, load_comparisons

_MAX_METRIC_COUNT = 4
_FALLBACK_METRICS = ("accuracy", "auc", "sensitivity", "specificity", "mean_finding_auroc")


@dataclass(frozen=True)
class Standing:
    """A model's key figures.

    Attributes:
        metrics: By title, that of the overall ranking first.
        rank: Its position among `model_count` models, from 1. None if it is outside the overall ranking, or alone.
        rank_basis: A phrase that names the metric and the images of `rank`.
        relative_latency: A multiple of the default model's.
    """

    metrics: dict[str, Quantity]
    rank: int | None
    model_count: int
    rank_basis: str
    relative_latency: float | None
    is_recommended: bool


def load_standing(model_directory: Path, board_directory: Path | None = None) -> Standing | None:
    """From the stored results. A user's model needs an entry that was added with the same weights and configs."""
    entries = read_entries(board_directory)
    if model_directory.parent == ZOO_DIRECTORY:
        directories = [model_directory]
    else:
        digest = compute_model_digest(model_directory) if any(entry.model_digest for entry in entries) else None
        directories = [entry.directory for entry in entries if digest and entry.model_digest == digest]
    for comparison in load_comparisons(entries) if directories else ():
        for title, entry in comparison.entries.items():
            if entry.directory in directories:
                return _create_standing(comparison, title)
    return None


def _create_standing(comparison: Comparison, title: str) -> Standing:
    overall, by_source = comparison.rankings.overall, comparison.rankings.by_source
    rows = {source: results.metrics[title] for source, results in by_source.items() if title in results.metrics}
    metrics = {overall.title: overall.values[title]} if overall and title in overall.values else {}
    columns = {name: column for name, column in HEADLINE_COLUMNS.items() if column[1] in rows.get(column[0], {})}
    if not columns:
        source = max(rows, key=lambda source: by_source[source].image_counts[title])
        suffix = f" ({source})" if len(rows) > 1 or source in SOURCES else ""
        columns = {
            get_metric(name).title + suffix: (source, name) for name in _FALLBACK_METRICS if name in rows[source]
        }
    metrics |= {name: rows[source][metric] for name, (source, metric) in columns.items() if name not in metrics}
    return Standing(
        {name: replace(quantity, rank="") for name, quantity in list(metrics.items())[:_MAX_METRIC_COUNT]},
        rank=list_positions(overall).get(title) if overall and len(overall.values) > 1 else None,
        model_count=len(overall.values) if overall else 0,
        rank_basis=describe_basis(overall) if overall else "",
        relative_latency=comparison.entries[title].relative_latency,
        is_recommended=choose_model(comparison) == title,
    )


def list_positions(overall: OverallResults) -> dict[str, int]:
    """From 1. Equal values share a position."""
    values = [quantity.value for quantity in overall.values.values()]
    return {title: values.index(quantity.value) + 1 for title, quantity in overall.values.items()}


def describe_basis(overall: OverallResults) -> str:
    sources = f" from {len(overall.sources)} sources" if len(overall.sources) > 1 else ""
    return f"{_format_title(overall)} on {overall.image_count:,} X-rays{sources}"


def _format_title(overall: OverallResults) -> str:
    """For use inside a sentence, such as "balanced accuracy (normal vs abnormal)"."""
    name, _, qualifier = overall.title.partition(", ")
    return name[0].lower() + name[1:] + (qualifier and f" ({qualifier})")


def choose_model(comparison: Comparison) -> str | None:
    """The fastest model that is not significantly behind or, if one of those is untimed, the best. None without two."""
    overall = comparison.rankings.overall
    if overall is None or len(overall.values) < 2:
        return None
    titles = [title for title, quantity in overall.values.items() if quantity.rank != BEHIND] or list(overall.values)
    latencies = {title: comparison.entries[title].relative_latency or 0 for title in titles}
    return min(titles, key=latencies.__getitem__) if all(latencies.values()) else titles[0]


def format_recommendation(comparison: Comparison) -> str:
    """One sentence on which model to use, and why."""
    if (overall := comparison.rankings.overall) is None:
        return ""
    (best_title, best), metric = next(iter(overall.values.items())), _format_title(overall)
    if (title := choose_model(comparison)) is None:
        return (
            f"The {metric} of {best_title} is {best.format_value()}; to compare it, add another model on the same"
            f" {overall.image_count:,} X-rays."
        )
    opening = f"Use {title}:" if comparison.is_public else f"On your data, use {title}:"
    value = overall.values[title]
    latencies = {name: comparison.entries[name].relative_latency or 0 for name in overall.values}
    if value.value < best.value:
        return (
            f"{opening} its {metric} of {value.format_value()} is not significantly below the {best.format_value()} of"
            f" {best_title}, which takes {latencies[best_title] / latencies[title]:.1f} times as long."
        )
    sentence = f"{opening} it has the highest {metric} of the {len(latencies)} models, {value.format_value()}"
    if not all(latencies.values()):
        return f"{sentence}."
    if latencies[title] == min(latencies.values()):
        return f"{sentence}, and the lowest latency."
    return f"{sentence}, and every faster model is significantly behind."
