"""Each paper's model under that paper's evaluation protocol (the `track`), and the leaderboard that includes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..benchmark.audits import BASELINE_TITLES
from ..benchmark.bootstrap import Estimate, compute_metrics, estimate_rate, get_quantity, to_quantity
from ..benchmark.leaderboard.entries import read_entries
from ..benchmark.leaderboard.papers import FUSION, MHSA_RESNET, MLES_NET, compare_with_published
from ..benchmark.leaderboard.results import load_comparisons, locate_bundled_results
from ..benchmark.leaderboard.stored import StoredResults, compute_digest
from ..benchmark.leaderboard.tables import ProtocolResults, build_protocols
from ..benchmark.metrics import get_metric
from ..models.labels import NORMAL
from ..utils.tables import Cell, Quantity, Table
from .storage import ADULTS, BASELINE, BUDGETS, BUNDLED_DIRECTORY, FOLDS, OFFICIAL, PAPER, TEST, Run, RunStore

STORED_RESULTS_PATH = Path(__file__).with_name("results.json")
FALSE_COVID_METRIC = "normal_called_covid"
FALSE_COVID_TITLE = "COVID-19 false-positive rate, normal adults"
ADULT_COLUMNS = (FALSE_COVID_TITLE, "False-positive rate, normal adults")

_TITLE = "The papers' protocol"
_NOTE = (
    "These are not the bundled models: they have other weights, which were not kept. Each was trained on Kermany and "
    "Cohen alone, with its paper's kind of split. There, nearly all normal X-rays are of children and the COVID-19 "
    "ones of adults, so age is a shortcut."
)
_COMPARISON_NOTE = (
    "A difference is not significant if the published accuracy lies inside our 95% confidence interval, which is in "
    "parentheses. The splits differ, so the rows do not rank the models."
)
_BASELINE_NOTE = "They see no anatomy, and are fitted and evaluated on the same images as the model."
_PAPER_METRICS = ("macro_precision", "macro_recall", "macro_specificity", "macro_f1", "auc", "loss", "rmse")


class Protocol(NamedTuple):
    model_name: str  # a format string over the model's `config`
    class_count: int
    published_accuracy: float
    paper_epochs: int
    splits: tuple[str, ...]
    split_description: str


PROTOCOLS = {  # by experiment
    "track-mles": Protocol(
        "MLES-Net56-GAPFC", 3, MLES_NET.accuracy, 100, (OFFICIAL,), "Kermany's and Cohen's test splits"
    ),
    "track-mhsa": Protocol(
        "MHSA-ResNet{config.depth}", 3, MHSA_RESNET.accuracy, 45, FOLDS[:1], "a fifth of the development set"
    ),
    "track-fusion": Protocol("DenseNet-VGG fusion", 3, FUSION.accuracy, 80, FOLDS, "five folds"),
    "track-fusion-two": Protocol("DenseNet-VGG fusion, two classes", 2, 0.979, 80, FOLDS, "five folds"),
}


class Scores(TypedDict):
    metrics: dict[str, Estimate]  # on the protocol's held-out images, pooled over the folds
    test_accuracy: Estimate  # on the test split of Kermany and Cohen, which is the same for every protocol
    covid_false_positive_rate: Estimate | None  # on normal adults; None with two classes
    false_positive_rate: Estimate  # on normal adults


class PaperResult(Scores):
    model_name: str
    split: str
    published: float
    budget: str
    reduced_budget: bool
    baselines: dict[str, Scores]  # the shortcut baselines by name, fitted and scored on the same images


def compute_paper_results(directory: Path = BUNDLED_DIRECTORY) -> list[PaperResult]:
    """One result for each of `PROTOCOLS` that has finished runs."""
    store = RunStore(directory)
    return [
        PaperResult(
            model_name=runs[0].metadata["network"],
            split=protocol.split_description,
            published=protocol.published_accuracy,
            budget=describe_budget(runs),
            reduced_budget=any(
                run.id.budget != PAPER or run.metadata["epochs"] < protocol.paper_epochs for run in runs
            ),
            baselines=_score_baselines(store, protocol),
            **_score_runs(store, runs),
        )
        for name, protocol in PROTOCOLS.items()
        if (runs := find_protocol_runs(store, name))
    ]


def find_protocol_runs(store: RunStore, name: str) -> list[Run]:
    """The runs with seed 0 at the largest budget that has finished every split, regardless of their scores."""
    splits = PROTOCOLS[name].splits
    for budget in reversed(BUDGETS):
        runs = [run for run in store.find_runs(name, budget, splits) if run.id.seed == 0]
        if len(runs) == len(splits):
            return runs
    return []


def describe_budget(runs: Sequence[Run]) -> str:
    """What `runs` actually used, such as "nothing frozen, 3.2 to 3.5 epochs, batch 16, on a GPU"."""

    def format_range(key: str) -> str:
        values = [round(run.metadata[key], 1) for run in runs]
        return f"{min(values):g}" if min(values) == max(values) else f"{min(values):g} to {max(values):g}"

    trained, devices = (" or ".join(sorted({run.metadata[key] for run in runs})) for key in ("trained", "device"))
    epochs = "1 epoch" if format_range("epochs") == "1" else f"{format_range('epochs')} epochs"
    return f"{trained}, {epochs}, batch {format_range('batch_size')}, on a {devices}"


def _score_runs(store: RunStore, runs: Sequence[Run]) -> Scores:
    """With folds, every fold's model predicts the test split and the adults."""
    adults = store.pool_predictions(runs, ADULTS)
    return Scores(
        metrics=compute_metrics(store.pool_predictions(runs), ["accuracy", "balanced_accuracy", *_PAPER_METRICS]),
        test_accuracy=compute_metrics(store.pool_predictions(runs, TEST), ["accuracy"])["accuracy"],
        covid_false_positive_rate=compute_metrics(adults, [FALSE_COVID_METRIC]).get(FALSE_COVID_METRIC),
        false_positive_rate=estimate_rate(adults.y_pred != NORMAL, adults.groups),
    )


def _score_baselines(store: RunStore, protocol: Protocol) -> dict[str, Scores]:
    scores = {}
    for name, title in sorted(BASELINE_TITLES.items()):
        runs = store.find_runs(f"{name}{protocol.class_count}", BASELINE, protocol.splits)
        if len(runs) == len(protocol.splits):
            scores[title] = _score_runs(store, runs)
    return scores


def locate_paper_results() -> StoredResults:
    digest = compute_digest(sorted(BUNDLED_DIRECTORY.glob("*.npz")))
    return StoredResults(STORED_RESULTS_PATH, digest, compute_paper_results)


def write_stored_results() -> None:
    """Recompute what the leaderboard stores in the package, from the bundled predictions."""
    for stored in (locate_bundled_results(read_entries()), locate_paper_results()):
        stored.write(stored.compute())


def build_leaderboard(board_directory: Path | None = None) -> list[ProtocolResults]:
    """Every section, from stored results. The entries in `board_directory` come first if they have their own data."""
    protocols = build_protocols(load_comparisons(read_entries(board_directory)))
    return [*protocols, build_paper_protocol(locate_paper_results().load())]


def build_paper_protocol(results: Sequence[PaperResult]) -> ProtocolResults:
    if not results:
        return ProtocolResults(_TITLE, f"{_NOTE} No run has been saved yet.")
    baseline_rows: list[list[Cell]] = []
    metric_rows: list[list[Cell]] = []
    budget_rows: list[list[Cell]] = []
    for result in results:
        name, estimates = result["model_name"], result["metrics"]
        for baseline, scores in result["baselines"].items():
            baseline_rows.append([f"{baseline} (as {name})", *_list_score_cells(scores)])
        metric_rows.append([name, *(get_quantity(estimates, metric) for metric in _PAPER_METRICS)])
        test_accuracy = to_quantity(result["test_accuracy"])
        budget_rows.append([name, result["split"], estimates["accuracy"]["count"], test_accuracy, result["budget"]])

    metric_columns = ["Model", *(get_metric(metric).title for metric in _PAPER_METRICS)]
    budget_columns = ["Model", "Held out", "Images", "Accuracy on the test split", "Training"]
    budget_note = "The test split of Kermany and Cohen is the same for every row."
    detail_tables = [
        Table(["Baseline", "Accuracy", *ADULT_COLUMNS], baseline_rows, "Shortcut baselines", _BASELINE_NOTE),
        Table(metric_columns, metric_rows, "The papers' other metrics"),
        Table(budget_columns, budget_rows, "Splits and training budgets", budget_note),
    ]
    return ProtocolResults(_TITLE, _NOTE, [_create_overview(results)], [table for table in detail_tables if table.rows])


def _create_overview(results: Sequence[PaperResult]) -> Table:
    rows: list[list[Cell]] = []
    for result in results:
        name, published = result["model_name"], result["published"]
        if result["reduced_budget"]:
            name += " (reduced budget)"
        comparison = compare_with_published(to_quantity(result["metrics"]["accuracy"]), published)
        baselines = [to_quantity(scores["metrics"]["accuracy"]) for scores in result["baselines"].values()]
        best_baseline = max(baselines, key=lambda accuracy: accuracy.value, default=None)
        rows.append([name, Quantity(published, ".2%"), comparison, *_list_score_cells(result), best_baseline])
    columns = ["Model", "Published accuracy", "Ours vs published", "Accuracy", *ADULT_COLUMNS, "Best shortcut baseline"]
    return Table(columns, rows, "Comparison with the published results", _COMPARISON_NOTE)


def _list_score_cells(scores: Scores) -> list[Cell]:
    estimates = (scores["metrics"]["accuracy"], scores["covid_false_positive_rate"], scores["false_positive_rate"])
    return [to_quantity(estimate) if estimate else None for estimate in estimates]
