"""The stored runs as Markdown: a study's `tables.md`, and the `<!-- study: NAME -->` blocks of docs/papers.md."""

import re
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ..benchmark.bootstrap import compute_metrics, get_quantity, to_quantity
from ..benchmark.metrics import AVERAGES, LABEL_METRICS, get_metric
from ..benchmark.reports import create_confusion_table
from ..utils.tables import Cell, Quantity, Table
from .definitions import COMPARISONS, Row
from .results import (
    ADULT_COLUMNS,
    FALSE_COVID_METRIC,
    FALSE_COVID_TITLE,
    PROTOCOLS,
    Scores,
    compute_paper_results,
    describe_budget,
    find_protocol_runs,
)
from .storage import ADULTS, BUDGETS, BUNDLED_DIRECTORY, CACHED, INDEX_NAME, PAPER, Run, RunStore

BLOCK_PATTERN = re.compile(r"(<!-- study: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_LABEL_RATES = ("precision", "recall", "specificity", "f1")
_FOLD_METRICS = ("accuracy", "loss", "rmse", "macro_precision", "macro_recall", "macro_f1", "auc")


def _join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _describe_missing(names: Sequence[str], budget: str) -> str:
    command = f"python train/study.py {' '.join(names)} --budget {budget} --data DATASET --output runs/papers"
    return f"Not run{' (needs a GPU)' if budget == PAPER else ''}: `{command}`" if names else ""


def _to_published_quantity(accuracy: float) -> Quantity:
    """With as many decimals as the paper gives."""
    return Quantity(accuracy, ".1%" if round(accuracy, 3) == round(accuracy, 4) else ".2%")


def _list_score_cells(scores: Scores) -> list[Cell]:
    held_out = [scores["metrics"].get(name) for name in ("accuracy", "balanced_accuracy")]
    estimates = [*held_out, scores["test_accuracy"], scores["covid_false_positive_rate"], scores["false_positive_rate"]]
    return [to_quantity(estimate) if estimate else None for estimate in estimates]


def render_track(store: RunStore) -> str:
    """Each paper's model under its own protocol, followed by the shortcut baselines on the same splits."""
    results = compute_paper_results(store.directory)
    rows: list[list[Cell]] = []
    budgets = []
    for result in results:
        reached = "yes" if result["metrics"]["accuracy"]["value"] >= result["published"] else "no"
        published = _to_published_quantity(result["published"])
        rows.append([result["model_name"], published, reached, *_list_score_cells(result)])
        for name, scores in result["baselines"].items():
            rows.append([f"baseline: {name.lower()}", None, None, *_list_score_cells(scores)])
        note = "reduced budget; " if result["reduced_budget"] else ""
        budgets.append(f"- {result['model_name']}: {note}{result['budget']}.")
    columns = ["Model", "Published", "Reached", *(get_metric(name).title for name in ("accuracy", "balanced_accuracy"))]
    columns += ["Test accuracy", *ADULT_COLUMNS]
    missing = [name for name in PROTOCOLS if not find_protocol_runs(store, name)]
    table = Table(columns, rows).to_markdown() if rows else ""
    return _join_paragraphs(table, "\n".join(budgets), _describe_missing(missing, CACHED))


def render_protocol(store: RunStore, name: str) -> str:
    """The paper's own metrics, by fold if there are several and else by label, and the confusion matrix."""
    runs = find_protocol_runs(store, name)
    if not runs:
        return _describe_missing([name], CACHED)
    pooled = store.pool_predictions(runs)
    rows: list[list[Cell]] = []
    if len(runs) > 1:
        columns = ["Held out", *(get_metric(metric).title for metric in _FOLD_METRICS)]
        folds = {f"Fold {number}": store.pool_predictions([run]) for number, run in enumerate(runs, 1)}
        for title, predictions in (folds | {"Pooled": pooled}).items():
            estimates = compute_metrics(predictions, _FOLD_METRICS)
            rows.append([title, *(get_quantity(estimates, metric) for metric in _FOLD_METRICS)])
    else:
        columns, estimates = ["Label", *(LABEL_METRICS[name].title for name in _LABEL_RATES)], compute_metrics(pooled)
        for label in pooled.labels:
            rows.append([label, *(get_quantity(estimates, f"{metric}_{label}") for metric in _LABEL_RATES)])
        for average in AVERAGES:
            cells = [get_quantity(estimates, f"{average}_{metric}") for metric in _LABEL_RATES]
            rows.append([f"{average} average", *cells])
    confusion_table = create_confusion_table(*pooled.compute_confusion_matrix())
    return _join_paragraphs(Table(columns, rows).to_markdown(), confusion_table.to_markdown())


def describe_ranking(rows: Sequence[Row], accuracies: dict[str, np.ndarray]) -> str:
    """Compare the paper's best row with the best of the others. `accuracies` has each seed's, by row title."""
    paper_best = max(rows, key=lambda row: row.published_percent).title
    others = {title: values for title, values in accuracies.items() if title != paper_best}
    if paper_best not in accuracies or not others:
        return ""
    best_other = max(others, key=lambda title: others[title].mean())
    values, other_values = accuracies[paper_best], others[best_other]
    if min(len(values), len(other_values)) < 2:
        conclusion = "One seed cannot tell whether that is noise."
    elif values.min() > other_values.max():
        conclusion = "It leads with every seed, as in the paper."
    elif values.max() < other_values.min():
        conclusion = "It trails with every seed, so the paper's ranking does not hold at this budget."
    else:
        conclusion = "The ranges over seeds overlap, so this budget shows no advantage."
    gap = round(100 * (values.mean() - other_values.mean()), 1)
    relation = f"{abs(gap):.1f} points {'ahead of' if gap > 0 else 'behind'}" if gap else "level with"
    comparison = f'Here it is {relation} "{best_other}", the best other row.'
    return f'The paper\'s best row is "{paper_best}". {comparison} {conclusion}'


def _compute_seed_values(store: RunStore, runs: Sequence[Run], name: str) -> np.ndarray:
    """Each run's value of a metric, without a bootstrap: on the adults for `FALSE_COVID_METRIC`, else held out."""
    part = ADULTS if name == FALSE_COVID_METRIC else None
    statistics = (get_metric(name).function(store.pool_predictions([run], part)) for run in runs)
    return np.array([statistic.compute_unweighted() for statistic in statistics if statistic])


def _summarize_seeds(name: str, values: np.ndarray) -> Quantity:
    """The mean, and for the two headline metrics the range over several seeds."""
    has_range = name in ("accuracy", FALSE_COVID_METRIC) and len(values) > 1
    low, high = (values.min(), values.max()) if has_range else (None, None)
    return Quantity(values.mean(), get_metric(name).format_spec, low, high)


def _render_comparison_at(store: RunStore, name: str, budget: str) -> str:
    comparison = COMPARISONS[name]
    metrics = ["accuracy", *comparison.metrics]
    columns = ["Row", "Published", *(get_metric(metric).title for metric in metrics), FALSE_COVID_TITLE, "Seeds"]
    rows, accuracies, all_runs, missing = [], {}, [], []
    for title, published_percent, experiment in comparison.rows:
        cells: list[Cell] = [title, _to_published_quantity(published_percent / 100)]
        if runs := store.find_runs(experiment.name, budget, experiment.setup.splits):
            values = {metric: _compute_seed_values(store, runs, metric) for metric in (*metrics, FALSE_COVID_METRIC)}
            cells += [*(_summarize_seeds(metric, values[metric]) for metric in values), len(runs)]
            accuracies[title] = values["accuracy"]
            all_runs += runs
        else:
            cells += ["not run", *[None] * (len(metrics) + 1)]
            missing.append(experiment.name)
        rows.append(cells)
    return _join_paragraphs(
        f"Budget: {describe_budget(all_runs)}." if all_runs else "",
        Table(columns, rows).to_markdown(),
        describe_ranking(comparison.rows, accuracies),
        _describe_missing(missing if all_runs else [name], PAPER),
    )


def render_comparison(store: RunStore, name: str) -> str:
    """One table for each budget that has runs, so that no table mixes budgets."""
    experiments = {row.experiment.name for row in COMPARISONS[name].rows}
    used = {run.id.budget for run in store.runs if run.id.row in experiments} or {CACHED}
    return _join_paragraphs(*(_render_comparison_at(store, name, budget) for budget in BUDGETS if budget in used))


BLOCKS: dict[str, Callable[[RunStore], str]] = {
    "track": render_track,
    **{name: partial(render_protocol, name=name) for name in PROTOCOLS},
    **{name: partial(render_comparison, name=name) for name in COMPARISONS},
}


def write_tables(store: RunStore) -> Path:
    sections = [f"## {name}\n\n{render(store)}" for name, render in BLOCKS.items()]
    path = store.directory / "tables.md"
    path.write_text(_join_paragraphs("# The papers' tables", "docs/papers.md gives the method.", *sections) + "\n")
    return path


def fill_blocks(text: str, store: RunStore) -> str:
    return BLOCK_PATTERN.sub(lambda match: f"{match[1]}{BLOCKS[match[2]](store)}\n{match[3]}", text)


def publish_study(store: RunStore, page: Path, destination: Path = BUNDLED_DIRECTORY) -> None:
    """Copy the runs to `destination`, replacing any of the same name, and fill `page` from all the runs there."""
    if not BLOCK_PATTERN.search(page.read_text()):
        raise ValueError(f"{page} must have <!-- study: NAME --> blocks, as docs/papers.md has")
    if (destination / INDEX_NAME).exists() and not RunStore(destination).index.has_same_images(store.index):
        raise ValueError(f"{store.directory} must be a study of the same images as {destination}; empty that first")
    if store.directory.resolve() != destination.resolve():
        destination.mkdir(exist_ok=True)
        for path in (store.directory / INDEX_NAME, *(run.id.get_path(store.directory) for run in store.runs)):
            shutil.copyfile(path, destination / path.name)
    page.write_text(fill_blocks(page.read_text(), RunStore(destination)))
