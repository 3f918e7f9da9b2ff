"""The leaderboard's sections: a user's own data, the audited protocol, and the papers' published figures."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...data.examples import NO_SOURCE
from ...data.sources import SOURCES
from ...utils.tables import Cell, Quantity, Table
from ...utils.text import escape_control_characters, escape_markdown
from ...zoo.registry import DEFAULT_MODEL
from ..audits.summary import create_rule_table, create_status_table, select_completed
from ..metrics import get_metric
from ..reports import BINARY_METRICS, describe_patient_leakage
from .entries import LeaderboardEntry
from .latency_plot import LatencyPlot, PlotPoint
from .papers import (
    MLES_NET,
    PAPERS,
    SHARED_IMAGE_COUNT,
    SHARED_METRICS,
    SHARED_MODEL_TITLE,
    SHARED_SOURCE,
    Paper,
    compare_with_published,
)
from .ranking import BEHIND, TIED, TOP, UNPAIRED
from .results import Comparison, OverallResults, list_source_metrics
from .standings import choose_model, describe_basis, format_recommendation, list_positions

RANK_LEGEND = (
    f'"{TOP}" is the best value of its column. In a paired test on the images that both models share, the difference '
    f'from it is not statistically significant for "{TIED}", and is for "{BEHIND}". "{UNPAIRED}" shares too few images '
    "with any other model, or has other true labels. Parentheses hold 95% confidence intervals."
)

# The overview's metric columns, as (metric, source, population).
OVERVIEW_COLUMNS = (
    ("abnormal_auc", "rsna", "adults"),
    ("mean_finding_auroc", "nih", "adults"),
    ("abnormal_accuracy", "kermany", "children"),
    ("normal_called_covid", "rsna", "adults"),
    ("sensitivity", "hannover", "external"),
    ("recall_covid", "hannover", "external"),  # without it, a model that never predicts covid would lead
    ("sensitivity", "tbx11k", "tuberculosis"),
    ("others_called_covid", "tbx11k", "tuberculosis"),
    ("calibration_error", "rsna", "adults"),
)
# On a source that lacks a label, a key can be identical to its value, and is then omitted.
_REDUNDANT_METRICS = {
    "abnormal_accuracy": "sensitivity",
    "others_called_covid": "normal_called_covid",
    "accuracy": "recall_covid",
}
_LINE_WIDTH = 120
_LATENCY_TITLE = f"Latency ({DEFAULT_MODEL} = 1)"
_SIZE_COLUMNS = ("Parameters (millions)", _LATENCY_TITLE)


@dataclass(frozen=True)
class ProtocolResults:
    """A section of the leaderboard. The app collapses `detail_tables`.

    Attributes:
        recommendation: One sentence on which model to use.
        plot: It shows the first of `tables`.
    """

    title: str
    note: str
    tables: Sequence[Table] = ()
    detail_tables: Sequence[Table] = ()
    recommendation: str = ""
    plot: LatencyPlot | None = None
    references: Sequence[Paper] = ()

    def to_markdown(self) -> str:
        paragraphs = [f"## {self.title}", _format_bold(self.recommendation), escape_markdown(self.note)]
        paragraphs.append(f"```\n{self.plot.to_text()}\n```" if self.plot else "")
        for table in (*self.tables, *self.detail_tables):
            paragraphs += [f"### {escape_markdown(table.title)}", table.to_markdown(), escape_markdown(table.note)]
        paragraphs.append("\n".join(f"- {paper.citation} <{paper.url}>" for paper in self.references))
        return "\n\n".join(filter(None, paragraphs))

    def to_text(self) -> str:
        paragraphs = [f"{self.title}\n{'=' * len(self.title)}", _wrap_text(self.recommendation), _wrap_text(self.note)]
        paragraphs.append(self.plot.to_text() if self.plot else "")
        for table in (*self.tables, *self.detail_tables):
            lines = [_wrap_text(table.title), table.to_text(compact=True), _wrap_text(table.note)]
            paragraphs.append("\n".join(filter(None, lines)))
        paragraphs.append("\n".join(_wrap_text(f"{paper.citation} {paper.url}") for paper in self.references))
        return "\n\n".join(filter(None, paragraphs))


def format_leaderboard(protocols: Sequence[ProtocolResults], is_markdown: bool) -> str:
    """The first protocol's recommendation opens the output, above that protocol's title."""
    opening, protocols = protocols[0].recommendation, [replace(protocols[0], recommendation=""), *protocols[1:]]
    sections = [protocol.to_markdown() if is_markdown else protocol.to_text() for protocol in protocols]
    return "\n\n".join(filter(None, [_format_bold(opening) if is_markdown else _wrap_text(opening), *sections]))


def _format_bold(text: str) -> str:
    return text and f"**{escape_markdown(text)}**"


def _wrap_text(text: str) -> str:
    return textwrap.fill(escape_control_characters(text), _LINE_WIDTH, break_on_hyphens=False)


def build_protocols(comparisons: Sequence[Comparison]) -> list[ProtocolResults]:
    """A section for each of `comparisons`, then that of the papers' published figures."""
    protocols = [_build_protocol(comparison) for comparison in comparisons]
    return protocols + [_build_published_protocol(comparison) for comparison in comparisons if comparison.is_public]


def _build_protocol(comparison: Comparison) -> ProtocolResults:
    overall = comparison.rankings.overall
    tables = [_create_ranking_table(comparison, overall)] if overall else []
    source_tables = [_create_source_table(comparison, source) for source in comparison.rankings.by_source]
    sentences = ["An image that the input filter rejects is an error in every rate."]
    if comparison.is_public:
        title, sentences = "Audited protocol", ["On held-out X-rays.", *sentences, *_describe_leakage(comparison)]
        tables, detail_tables = [*tables, _create_overview(comparison)], source_tables
    else:
        title, sentences = "Your data", ["Nothing checks that these images were held out in training.", *sentences]
        last_table = replace(source_tables[-1], note=f"{source_tables[-1].note} {RANK_LEGEND}".strip())
        tables, detail_tables = [*tables, *source_tables[:-1], last_table], []
    if audits := {title: entry.audits for title, entry in comparison.entries.items() if entry.audits}:
        note = "" if comparison.is_public else "From each model's audit.json, which may be of other data."
        tables.append(replace(create_status_table(audits), note=note))
        rule_table = create_rule_table(audit for model_audits in audits.values() for audit in model_audits)
        detail_tables = [rule_table, *detail_tables] if rule_table.rows else detail_tables
    plot = _create_plot(comparison, overall) if overall else None
    return ProtocolResults(title, " ".join(sentences), tables, detail_tables, format_recommendation(comparison), plot)


def _create_plot(comparison: Comparison, overall: OverallResults) -> LatencyPlot | None:
    recommended = choose_model(comparison)
    points = [
        PlotPoint(title, position, latency, replace(overall.values[title], rank=""), title == recommended)
        for title, position in list_positions(overall).items()
        if (latency := comparison.entries[title].relative_latency)
    ]
    return LatencyPlot(f"{_LATENCY_TITLE}, log scale", overall.title, points) if points else None


def _create_ranking_table(comparison: Comparison, overall: OverallResults) -> Table:
    rows: list[list[Cell]] = [
        [title, position, overall.values[title], *reversed(_list_size_cells(comparison.entries[title]))]
        for title, position in list_positions(overall).items()
    ]
    sentences = [f"Ranked by {describe_basis(overall)}."]
    if len(overall.sources) > 1:
        sentences.append("Pooled figures are optimistic, so also check the source most like yours.")
    if recommended := choose_model(comparison):
        sentences.append("The recommended model is the fastest that is not significantly behind the best.")
        cells = _get_overview_cells(comparison, recommended)
        if behind := [column for column, cell in cells.items() if cell and cell.rank == BEHIND]:
            sentences.append(f"In the overview, {recommended} is behind in: {'; '.join(behind)}.")
    if equal_exposure := comparison.rankings.equal_exposure:
        excluded = " and ".join(source for source in overall.sources if source not in equal_exposure.sources)
        values = [f"{title} {each.format_value()} ({each.rank})" for title, each in equal_exposure.values.items()]
        sentences.append(f"Only some models trained on {excluded}; the other sources give {', '.join(values)}.")
    if untimed := [title for title in overall.values if not comparison.entries[title].relative_latency]:
        sentences.append(f"Not plotted, since only --add with --data measures latency: {', '.join(untimed)}.")
    if unranked := [title for title in comparison.entries if title not in overall.values]:
        sentences.append(f"Not ranked, for lack of these images or labels: {', '.join(unranked)}.")
    return Table(["Model", "Rank", overall.title, *reversed(_SIZE_COLUMNS)], rows, "Ranking", " ".join(sentences))


def _list_size_cells(entry: LeaderboardEntry) -> list[Cell]:
    size = Quantity(entry.parameter_count / 1e6, ".1f") if entry.parameter_count else None
    return [size, Quantity(entry.relative_latency, ".1f") if entry.relative_latency else None]


def _describe_leakage(comparison: Comparison) -> list[str]:
    models_by_caveat = defaultdict(list)
    for title, entry in comparison.entries.items():
        sources = [source for source, results in comparison.rankings.by_source.items() if title in results.metrics]
        if caveat := describe_patient_leakage(entry.run, sources):
            models_by_caveat[caveat].append(title)
    return [f"{caveat} That applies to {', '.join(models)}." for caveat, models in models_by_caveat.items()]


def _describe_differences(comparison: Comparison, source: str) -> list[str]:
    """Sentences on how the models' exposure to `source` and their held-out images differ."""
    results, sentences = comparison.rankings.by_source[source], []
    run_sources = {title: sources for title in results.metrics if (sources := comparison.entries[title].run_sources)}
    if 0 < len(in_domain := [title for title in run_sources if source in run_sources[title]]) < len(run_sources):
        subject = "This data" if source == NO_SOURCE else source
        sentences.append(f"{subject} is in-domain only for {', '.join(in_domain)}.")
    if results.restricted_models:
        first_model, image_count = next(iter(results.image_counts.items()))
        sentences.append(
            f"On {source}, only the {image_count:,} images that {first_model} holds out are scored for"
            f" {', '.join(results.restricted_models)}."
        )
    return sentences


def _list_overview_columns(comparison: Comparison) -> dict[str, tuple[str, str]]:
    """The (source, metric) by title, of the `OVERVIEW_COLUMNS` that any model defines."""
    by_source = comparison.rankings.by_source
    return {
        f"{get_metric(metric).title} ({source}: {population})": (source, metric)
        for metric, source, population in OVERVIEW_COLUMNS
        if source in by_source and any(metric in row for row in by_source[source].metrics.values())
    }


def _get_overview_cells(comparison: Comparison, title: str) -> dict[str, Quantity | None]:
    return {
        column: comparison.rankings.by_source[source].metrics.get(title, {}).get(metric)
        for column, (source, metric) in _list_overview_columns(comparison).items()
    }


def _create_overview(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = []
    for title, entry in comparison.entries.items():
        counts = Counter(audit["verdict"] for audit in select_completed(entry.audits))
        passed = Quantity(counts["pass"], "d", note=f"of {counts.total()}; {counts['fail']} failed") if counts else None
        rows.append([title, *_get_overview_cells(comparison, title).values(), *_list_size_cells(entry), passed])
    columns = _list_overview_columns(comparison)
    sources = dict.fromkeys(source for source, _ in columns.values())
    sentences = [
        RANK_LEGEND,
        *(sentence for source in sources for sentence in _describe_differences(comparison, source)),
    ]
    return Table(["Model", *columns, *_SIZE_COLUMNS, "Audits passed"], rows, "Overview", " ".join(sentences))


def _create_source_table(comparison: Comparison, source: str) -> Table:
    results = comparison.rankings.by_source[source]
    ranked = results.metrics
    metrics = [metric for metric in list_source_metrics(source) if any(metric in row for row in ranked.values())]
    for metric, equivalent in _REDUNDANT_METRICS.items():
        if metric in metrics and all(row.get(metric) == row.get(equivalent) for row in ranked.values()):
            metrics.remove(metric)

    notes = _describe_differences(comparison, source)
    if any(results.unknown_label_counts.values()) and "accuracy" in metrics:
        metrics = [metric for metric in dict.fromkeys([*BINARY_METRICS, *metrics]) if metric in metrics]
        counts = ", ".join(f"{count:,} for {model}" for model, count in results.unknown_label_counts.items() if count)
        notes.append(f"Images whose label a model lacks are errors in its accuracy: {counts}.")
    for model in results.optimistic_models:
        notes.append(f"These images also selected and calibrated {model}, so its metrics are optimistic.")
    if "sensitivity" in metrics and "specificity" not in metrics:
        notes.append("This source has no negatives, so a model gains by always predicting abnormal.")

    columns = ["Model", "Images", *(get_metric(metric).title for metric in metrics)]
    rows: list[list[Cell]] = [
        [model, results.image_counts[model], *map(ranked[model].get, metrics)] for model in ranked
    ]
    titles = {NO_SOURCE: "All metrics"} | {name: f"{name}: {each.description}" for name, each in SOURCES.items()}
    return Table(columns, rows, titles.get(source, source), " ".join(notes))


def _build_published_protocol(comparison: Comparison) -> ProtocolResults:
    rows: list[list[Cell]] = [
        [paper.name, paper.short_citation, Quantity(paper.accuracy, ".2%"), paper.test_set] for paper in PAPERS.values()
    ]
    note = "The test sets differ from ours and from each other, so these figures rank nothing."
    tables = [Table(["Architecture", "Paper", "Published accuracy", "Test images"], rows, "On other test images", note)]
    if (shared_table := _create_shared_table(comparison)).rows[1:]:
        tables.insert(0, shared_table)
    note = (
        "A published figure is from the authors' own weights. A bundled model of the same architecture has other"
        " weights, trained on more hospitals and mostly frozen."
    )
    return ProtocolResults("The papers' published figures", note, tables, references=list(PAPERS.values()))


def _create_shared_table(comparison: Comparison) -> Table:
    rows: list[list[Cell]] = [
        [SHARED_MODEL_TITLE, *(Quantity(value, ".1%") for value in SHARED_METRICS.values()), None]
    ]
    results = comparison.rankings.by_source.get(SHARED_SOURCE)
    for title, entry in comparison.entries.items():
        if entry.is_bundled and results and results.image_counts.get(title) == SHARED_IMAGE_COUNT:
            cells = {metric: replace(results.metrics[title][metric], rank="") for metric in SHARED_METRICS}
            rows.append([title, *cells.values(), compare_with_published(cells["accuracy"], SHARED_METRICS["accuracy"])])
    note = (
        f"Kermany's official test split: {SHARED_IMAGE_COUNT} X-rays of children, normal or pneumonia. {MLES_NET.name}"
        " is the only paper with figures for it. The paper lists no files, but names this dataset and has exactly the"
        " split's class sizes. Its accuracy here follows from the recalls in its Table 5, and is for the best of nine"
        " variants on these images. A difference is not significant if our 95% confidence interval holds that value."
    )
    columns = ["Model", *(get_metric(metric).title for metric in SHARED_METRICS), "Accuracy vs published"]
    return Table(columns, rows, "On the same test images", note)
