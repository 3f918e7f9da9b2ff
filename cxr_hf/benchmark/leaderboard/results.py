"""The leaderboard's estimates and ranks, by source and overall. They are stored, so that no view runs a bootstrap."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ... import __version__
from ...data.examples import VALIDATION
from ...data.sources import SOURCES
from ...models.labels import ABNORMAL, NORMAL
from ...utils.storage import PREDICTIONS_NAME, RUN_NAME
from ...utils.tables import Quantity
from ..metrics import get_metric, list_metrics
from ..predictions import PredictionTable, relabel
from ..reports import SOURCE_METRICS
from .entries import LeaderboardEntry
from .papers import SHARED_METRICS, SHARED_SOURCE
from .ranking import RankedMetrics, pair_tables, rank_models
from .stored import StoredResults, compute_digest

BUNDLED_RESULTS_PATH = Path(__file__).with_name("rankings.json")
BOARD_RESULTS_NAME = ".rankings.json"  # in a user's board directory
MIN_COVERAGE = 0.9  # the fraction of the overall ranking's images that a model needs for a position in it

# The columns of a source's table, as far as its labels define them.
_PUBLIC_SOURCE_METRICS = ("accuracy", "abnormal_accuracy", *SOURCE_METRICS, "covid_auc", "calibration_error", "refused")
_USER_SOURCE_METRICS = ("accuracy", "balanced_accuracy", "auc", *_PUBLIC_SOURCE_METRICS[1:])


class _Question(NamedTuple):
    """A metric for the overall ranking. `is_binary` merges every label but normal into abnormal."""

    title: str
    metric: str
    is_binary: bool = False


_BINARY_QUESTION = _Question("Balanced accuracy, normal vs abnormal", "balanced_accuracy", is_binary=True)
_USER_QUESTIONS = (  # the first of those that rank the most models is used
    _Question("Balanced accuracy", "balanced_accuracy"),
    _BINARY_QUESTION,
    _Question("Mean AUROC of findings", "mean_finding_auroc"),
    _Question("Accuracy", "accuracy"),
)


@dataclass(frozen=True)
class SourceResults:
    """The counts and lists are by model.

    Attributes:
        unknown_label_counts: The images whose true label the model lacks.
        restricted_models: Those that hold out more images of the source than are scored.
        optimistic_models: Those that are scored on images of their validation split.
    """

    metrics: RankedMetrics
    image_counts: dict[str, int]
    unknown_label_counts: dict[str, int]
    restricted_models: list[str]
    optimistic_models: list[str]


@dataclass(frozen=True)
class OverallResults:
    """One metric on the pooled images of `sources`. `values` has the models that cover those, the best first."""

    title: str
    sources: list[str]
    image_count: int
    values: dict[str, Quantity]


@dataclass(frozen=True)
class Rankings:
    """The results on the public sources, or on a user's own.

    Attributes:
        overall: None if no metric is defined.
        equal_exposure: `overall` without the sources that only some bundled models trained on, if there are any.
    """

    by_source: dict[str, SourceResults]
    overall: OverallResults | None
    equal_exposure: OverallResults | None = None

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        def parse_quantities(quantities: Mapping[str, Any]) -> dict[str, Quantity]:
            return {name: Quantity(**fields) for name, fields in quantities.items()}

        by_source = {}
        for source, fields in content["by_source"].items():
            metrics = {model: parse_quantities(row) for model, row in fields["metrics"].items()}
            by_source[source] = SourceResults(**fields | {"metrics": metrics})
        overall, equal_exposure = (
            fields and OverallResults(**fields | {"values": parse_quantities(fields["values"])})
            for fields in (content["overall"], content["equal_exposure"])
        )
        return cls(by_source, overall, equal_exposure)


@dataclass(frozen=True)
class Comparison:
    """`rankings` with the entries that they cover, under the same titles."""

    entries: dict[str, LeaderboardEntry]
    rankings: Rankings
    is_public: bool


def list_source_metrics(source: str) -> Sequence[str]:
    return _PUBLIC_SOURCE_METRICS if source in SOURCES else _USER_SOURCE_METRICS


def load_comparisons(entries: Sequence[LeaderboardEntry]) -> list[Comparison]:
    """On the user's own sources, then on the public ones, as far as `entries` have predictions for them.

    Args:
        entries: The bundled models, then the entries of one board directory, where their results are stored.
    """
    bundled = [entry for entry in entries if entry.is_bundled]
    if len(bundled) == len(entries):
        content = {"public": locate_bundled_results(bundled).load()}
    else:
        path = entries[-1].directory.with_name(BOARD_RESULTS_NAME)
        digest = f"{__version__} {compute_digest([BUNDLED_RESULTS_PATH])} {_compute_entry_digest(entries)}"
        content = StoredResults(path, digest, lambda: _compute_board_results(entries)).load(update_file=True)

    comparisons = []
    for name, fields in content.items():
        rankings, is_public = Rankings.from_dict(fields), name == "public"
        titles = {model for results in rankings.by_source.values() for model in results.metrics}
        if covered := {title: entry for title, entry in _index_entries(entries, is_public).items() if title in titles}:
            comparisons.append(Comparison(covered, rankings, is_public))
    return comparisons


def locate_bundled_results(entries: Sequence[LeaderboardEntry]) -> StoredResults:
    """`entries` are the bundled models."""
    digest = _compute_entry_digest(entries)
    return StoredResults(BUNDLED_RESULTS_PATH, digest, lambda: asdict(compute_public_rankings(entries)))


def _compute_entry_digest(entries: Sequence[LeaderboardEntry]) -> str:
    paths = [entry.directory / name for entry in entries for name in (PREDICTIONS_NAME, RUN_NAME)]
    return f"{compute_digest(filter(Path.exists, paths))} {'/'.join(entry.title for entry in entries)}"


def _index_entries(entries: Sequence[LeaderboardEntry], is_public: bool) -> dict[str, LeaderboardEntry]:
    """Only the user's entries have the user's sources, so their titles need no mark there."""
    if is_public:
        return {entry.title: entry for entry in entries}
    return {entry.directory.name: entry for entry in entries if not entry.is_bundled}


def _compute_board_results(entries: Sequence[LeaderboardEntry]) -> dict[str, Any]:
    user_entries = _index_entries(entries, is_public=False)
    sources = {source for entry in user_entries.values() for source in entry.predictions.sources.tolist()}
    public = Rankings.from_dict(locate_bundled_results([entry for entry in entries if entry.is_bundled]).load())
    if sources & SOURCES.keys():
        unchanged = {source: results for source, results in public.by_source.items() if source not in sources}
        public = compute_public_rankings(entries, unchanged)
    return {"user": asdict(compute_user_rankings(user_entries)), "public": asdict(public)}


def compute_public_rankings(
    entries: Sequence[LeaderboardEntry], known_results: Mapping[str, SourceResults] | None = None
) -> Rankings:
    """The overall ranking is on the first entry's images of the sources that every bundled model has.

    Args:
        known_results: By source, results that need no recomputation.
    """
    tables = {entry.title: entry.predictions for entry in entries}
    by_source = {}
    for source in SOURCES:
        if source_tables := _select_sources(tables, [source]):
            by_source[source] = (known_results or {}).get(source) or _rank_source(source, source_tables)

    def rank_sources(sources: Sequence[str]) -> OverallResults | None:
        selected = _select_sources(tables, sources)
        return _rank_overall(selected, [_BINARY_QUESTION], list(selected)[:1])

    bundled = [entry for entry in entries if entry.is_bundled]
    shared = [name for name in by_source if all(entry.title in by_source[name].metrics for entry in bundled)]
    equal = [name for name in shared if len({name in entry.run_sources for entry in bundled}) < 2]
    return Rankings(by_source, rank_sources(shared), None if equal == shared else rank_sources(equal))


def compute_user_rankings(entries: Mapping[str, LeaderboardEntry]) -> Rankings:
    """The overall ranking is on the images of one entry: the largest of those that the most models cover."""
    tables = {title: entry.predictions for title, entry in entries.items()}
    sources = dict.fromkeys(name for table in tables.values() for name in table.sources.tolist() if name not in SOURCES)
    by_source = {source: _rank_source(source, _select_sources(tables, [source])) for source in sources}
    tables = _select_sources(tables, list(sources))
    references = {frozenset(table.ids.tolist()): title for title, table in reversed(tables.items())}
    titles = [references[ids] for ids in sorted(references, key=len, reverse=True)]
    return Rankings(by_source, _rank_overall(tables, _USER_QUESTIONS, titles))


def _select_sources(tables: Mapping[str, PredictionTable], sources: Sequence[str]) -> dict[str, PredictionTable]:
    masks = {title: np.isin(table.sources, sources) for title, table in tables.items()}
    return {title: tables[title][mask] for title, mask in masks.items() if mask.any()}


def _rank_source(source: str, all_tables: Mapping[str, PredictionTable]) -> SourceResults:
    tables = dict(all_tables)
    if source in SOURCES:
        # Models may predate a new split of a public source. The first one, the default, has the current split.
        ids = next(iter(tables.values())).ids
        for title, table in all_tables.items():
            if np.isin(ids, table.ids).all():
                tables[title] = table[np.isin(table.ids, ids)]
    metrics = dict.fromkeys([*list_source_metrics(source), *(SHARED_METRICS if source == SHARED_SOURCE else ())])
    return SourceResults(
        rank_models(tables, list(metrics)),
        image_counts={title: len(table) for title, table in tables.items()},
        unknown_label_counts={title: int((~table.labelled.has_known_label).sum()) for title, table in tables.items()},
        restricted_models=[title for title, table in tables.items() if len(table) < len(all_tables[title])],
        optimistic_models=[title for title, table in tables.items() if VALIDATION in table.metadata["split"]],
    )


def _rank_overall(
    tables: Mapping[str, PredictionTable], questions: Sequence[_Question], reference_titles: Sequence[str]
) -> OverallResults | None:
    """By the first question, and on the images of the first reference, that rank the most models."""
    candidates = []
    for question in questions:
        prepared = {title: rows for title, table in tables.items() if (rows := _prepare_table(table, question))}
        for reference in (prepared[title] for title in reference_titles if title in prepared):
            covering = {
                title: table[np.isin(table.ids, reference.ids)]
                for title, table in prepared.items()
                if table is reference or _covers_reference(table, reference, question.metric)
            }
            candidates.append((covering, reference, question))
    if not candidates:
        return None
    covering, reference, question = max(candidates, key=lambda candidate: len(candidate[0]))
    values = {title: row[question.metric] for title, row in rank_models(covering, [question.metric]).items()}
    values = dict(sorted(values.items(), key=lambda item: -item[1].value))
    return OverallResults(question.title, list(reference.group_by("source")), len(reference), values)


def _prepare_table(table: PredictionTable, question: _Question) -> PredictionTable | None:
    """The rows and targets of `question`, or None if the model cannot answer it on every one of those rows."""
    metric = get_metric(question.metric)
    if metric.needs_true_label:
        table = replace(table.labelled, findings={})
        if question.is_binary and NORMAL in table.labels:
            labels = [*table.labels, *table.true_labels]
            table = relabel(table, {label: NORMAL if label == NORMAL else ABNORMAL for label in labels})
        elif question.is_binary or not table.has_known_label.all():
            return None
    is_defined = len(table) and metric in list_metrics(table) and metric.function(table)
    return table if is_defined else None


def _covers_reference(table: PredictionTable, reference: PredictionTable, metric: str) -> bool:
    if table.finding_rankings.keys() != reference.finding_rankings.keys():  # a mean over other findings
        return False
    pairings = pair_tables(reference, table, [metric])
    return any(len(pairing.first) >= MIN_COVERAGE * len(reference) for pairing in pairings)
