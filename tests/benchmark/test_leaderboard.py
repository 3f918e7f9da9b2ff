import json
import shutil
from dataclasses import asdict, replace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import encode_image, write_file

from cxr_hf.benchmark.bootstrap import compute_metrics, get_quantity
from cxr_hf.benchmark.leaderboard.entries import SMALL_SOURCES, add_entry, read_entries, read_entry
from cxr_hf.benchmark.leaderboard.latency_plot import LatencyPlot, PlotPoint
from cxr_hf.benchmark.leaderboard.ranking import BEHIND, TIED, TOP, UNPAIRED, rank_models
from cxr_hf.benchmark.leaderboard.results import (
    BOARD_RESULTS_NAME,
    Comparison,
    compute_public_rankings,
    compute_user_rankings,
    locate_bundled_results,
)
from cxr_hf.benchmark.leaderboard.standings import choose_model, format_recommendation, load_standing
from cxr_hf.benchmark.leaderboard.stored import StoredResults
from cxr_hf.benchmark.leaderboard.tables import build_protocols
from cxr_hf.benchmark.predictions import FindingColumns, PredictionTable, concatenate_tables, relabel
from cxr_hf.benchmark.records import read_records, write_records
from cxr_hf.benchmark.reports import read_bundled_results
from cxr_hf.cli import main
from cxr_hf.experiments.results import build_leaderboard, build_paper_protocol, locate_paper_results
from cxr_hf.hub.metadata import read_metadata
from cxr_hf.models.labels import DEFAULT_LABELS, DecisionRule
from cxr_hf.utils.storage import write_json
from cxr_hf.utils.tables import Quantity
from cxr_hf.zoo.registry import DEFAULT_MODEL, ZOO_DIRECTORY, list_bundled_models

TO_BINARY = {"normal": "normal", "pneumonia": "abnormal", "covid": "abnormal"}


def create_predictions(error_indices, row_count=200, sources="ward"):
    """Half the rows are normal and half pneumonia. An error is a prediction of covid."""
    indices = np.arange(row_count)
    ids = np.strings.add(sources if isinstance(sources, str) else "p", indices.astype(str))
    probabilities = (np.eye(3) * 0.7 + 0.1)[np.where(np.isin(indices, list(error_indices)), 2, indices % 2)]
    metadata = {"id": ids, "split": np.full(row_count, "test"), "source": np.broadcast_to(sources, row_count)}
    y_true = np.array(DEFAULT_LABELS)[indices % 2]
    return PredictionTable.from_probabilities(DecisionRule(DEFAULT_LABELS), y_true, probabilities, ids, metadata)


def get_ranks(tables, metric):
    return {model: (row[metric].value, row[metric].rank) for model, row in rank_models(tables, [metric]).items()}


def get_cells(table, column):
    return {row[0]: row[table.columns.index(column)] for row in table.rows}


def get_table(protocols, title):
    return next(table for each in protocols for table in (*each.tables, *each.detail_tables) if table.title == title)


@pytest.fixture
def write_entry(tmp_path):
    def write(name, table, latency=None, train_sources=()):
        (directory := tmp_path / "board" / name).mkdir(parents=True)
        write_records(directory, table)
        write_json(directory / "speed.json", {"relative_time": latency})
        write_json(directory / "run.json", {"data": {"counts": {"train": {source: {} for source in train_sources}}}})
        return read_entry(directory)

    return write


def compare_on_user_data(*entries):
    entries = {entry.directory.name: entry for entry in entries}
    return Comparison(entries, compute_user_rankings(entries), is_public=False)


@pytest.fixture
def build_public_protocols(tmp_path, monkeypatch):
    """The entries of `write_entry` stand for the bundled models."""
    monkeypatch.setattr("cxr_hf.benchmark.leaderboard.entries.ZOO_DIRECTORY", tmp_path / "board")
    return lambda *entries: build_protocols(
        [Comparison({entry.title: entry for entry in entries}, compute_public_rankings(entries), is_public=True)]
    )


@pytest.fixture
def forbid_bootstrap(monkeypatch):
    """Once called, a bootstrap raises, and results must come from a file."""

    def forbid():
        monkeypatch.setattr("cxr_hf.benchmark.bootstrap._bootstrap_rows", None)
        monkeypatch.setattr("cxr_hf.benchmark.leaderboard.stored._loaded", {})

    return forbid


def test_model_is_behind_only_if_paired_test_is_significant():
    tables = {
        "close": create_predictions(range(60, 104)),  # 4 more errors, on other images
        "best": create_predictions(range(40)),
        "worse": create_predictions(range(52)),  # its interval overlaps the best's, but it is never better on an image
    }
    assert get_ranks(tables, "accuracy") == {"close": (0.78, TIED), "best": (0.8, TOP), "worse": (0.74, BEHIND)}
    assert compute_metrics(tables["worse"])["accuracy"]["high"] > compute_metrics(tables["best"])["accuracy"]["low"]
    assert get_ranks(tables, "others_called_covid")["best"] == (0.2, TOP)  # lower is better
    assert get_ranks({"single": tables["best"]}, "accuracy") == {"single": (0.8, "")}


def test_first_model_with_other_images_does_not_unpair_the_others():
    tables = {
        "elsewhere": create_predictions([], sources="clinic"),
        "best": create_predictions(range(20)),
        "worse": create_predictions(range(40)),
    }
    assert get_ranks(tables, "accuracy") == {"elsewhere": (1, UNPAIRED), "best": (0.9, TOP), "worse": (0.8, BEHIND)}


@pytest.mark.parametrize("row_count", [10, 200])
def test_image_without_a_label_leaves_its_model_paired(row_count):
    best, worse = create_predictions([], row_count), create_predictions(range(1, 10), row_count)
    best = replace(best, y_true=np.where(np.arange(row_count) == 0, "", best.y_true))
    assert [rank for _, rank in get_ranks({"best": best, "worse": worse}, "accuracy").values()] == [TOP, BEHIND]


def test_models_are_ranked_on_shared_images_and_show_their_own_values():
    tables = {"all": create_predictions(range(100, 200)), "easy half": create_predictions(range(20), row_count=100)}
    assert get_ranks(tables, "accuracy") == {"all": (0.5, TOP), "easy half": (0.8, BEHIND)}
    tables["easy half"] = create_predictions([], row_count=19)
    assert get_ranks(tables, "accuracy")["all"] == (0.5, UNPAIRED)


def test_small_test_set_does_not_hide_a_significant_difference():
    tables = {
        "best": create_predictions(range(4)),
        "worse": create_predictions([*range(4), *range(100, 120)]),
        "small": create_predictions([], row_count=20),  # the largest margin over `worse`, on four images
    }
    assert get_ranks(tables, "accuracy")["worse"] == (0.88, BEHIND)


def test_binary_model_is_paired_only_on_normal_vs_abnormal():
    tables = {"binary": relabel(create_predictions(range(40)), TO_BINARY), "three": create_predictions([])}
    assert get_ranks(tables, "specificity") == {"binary": (0.8, BEHIND), "three": (1, TOP)}
    assert get_ranks(tables, "accuracy") == {"binary": (0.9, UNPAIRED), "three": (1, UNPAIRED)}


def test_datasets_with_equal_ids_and_other_labels_are_unpaired():
    table = create_predictions([])
    ranks = get_ranks({"a": table, "b": replace(table, y_true=np.roll(table.y_true, 1))}, "sensitivity")
    assert ranks == {"a": (1, UNPAIRED), "b": (0, UNPAIRED)}


@settings(derandomize=True, deadline=None, database=None, max_examples=10)
@given(st.sets(st.integers(0, 39)), st.permutations(range(40)))
def test_model_ties_with_a_permutation_of_its_rows(error_indices, order):
    table = create_predictions(error_indices, 40)
    ranked = rank_models({"a": table, "b": table[np.array(order)]}, ["accuracy", "specificity"])
    assert ranked["a"] == ranked["b"] and {quantity.rank for quantity in ranked["a"].values()} == {TIED}


def test_metric_that_skips_unknown_labels_is_paired_on_the_known_ones():
    table = replace(create_predictions([], 40), y_true=np.array(["normal", "pneumonia", "normal", "other"] * 10))
    four = relabel(table, {label: label for label in table.true_labels} | {"covid": "other"})
    ranks = get_ranks({"four": four, "three": table}, "loss")
    assert ranks["four"][0] > ranks["three"][0] and ranks["four"][1] == ranks["three"][1] == TIED


def test_mean_auroc_is_paired_on_shared_findings():
    table = replace(create_predictions([], 60), y_true=np.array(["normal", "pneumonia", "", ""] * 15))
    targets = np.arange(60) % 3 // 2 * 1.0

    def add_findings(**probabilities):
        findings = {name: FindingColumns(each, targets, np.full(60, 0.5)) for name, each in probabilities.items()}
        return replace(table, findings=findings)

    tables = {
        "best": add_findings(mass=targets, edema=targets),
        "worse": add_findings(mass=targets, edema=1 - targets),
        "fewer": add_findings(mass=1 - targets),
        "disjoint": add_findings(hernia=targets),
    }
    expected = {"best": (1, TOP), "worse": (0.5, BEHIND), "fewer": (0, BEHIND), "disjoint": (1, UNPAIRED)}
    assert get_ranks(tables, "mean_finding_auroc") == expected


@pytest.mark.parametrize(
    ("latencies", "expected"),
    [
        ({"best": 1, "close": 2, "worse": 3}, "best"),
        ({"best": 2, "close": 3, "worse": 1}, "best"),
        ({"best": 9, "close": 3, "worse": 1}, "close"),
        ({"best": None, "close": 3, "worse": 1}, "best"),
    ],
)
def test_fastest_model_that_is_not_behind_is_recommended(write_entry, latencies, expected):
    errors = {"worse": range(52), "close": range(60, 104), "best": range(40)}
    comparison = compare_on_user_data(
        *(write_entry(name, create_predictions(errors[name]), latencies[name]) for name in errors)
    )
    sentence = format_recommendation(comparison)
    assert choose_model(comparison) == expected
    assert f"use {expected}:" in sentence and "80.0%" in sentence
    assert ("lowest latency" in sentence) == (latencies[expected] == 1)
    assert ("3.0 times" in sentence) == (expected == "close")


def test_overall_ranking_asks_the_question_that_most_models_share(write_entry):
    entries = [
        write_entry("elsewhere", create_predictions([], 300, "clinic")),
        write_entry("three", create_predictions(range(40))),
        write_entry("binary", relabel(create_predictions([]), TO_BINARY)),
    ]
    overall = compare_on_user_data(*entries).rankings.overall
    assert (overall.title, overall.image_count) == ("Balanced accuracy, normal vs abnormal", 200)
    assert [(name, each.value) for name, each in overall.values.items()] == [("binary", 1), ("three", 0.9)]
    alone = compare_on_user_data(entries[1])
    assert (alone.rankings.overall.title, choose_model(alone)) == ("Balanced accuracy", None)


def test_ranking_is_repeated_without_a_source_that_only_some_models_trained_on(write_entry, build_public_protocols):
    def create_table(rsna_errors, nih_errors):
        return concatenate_tables(
            [create_predictions(rsna_errors, 100, "rsna"), create_predictions(nih_errors, 100, "nih")]
        )

    exposed = write_entry("exposed", create_table(range(20), []), train_sources=["rsna", "nih"])
    protocols = build_public_protocols(exposed, write_entry("other", create_table([], range(100)), 1, ["rsna"]))
    ranking = get_table(protocols, "Ranking")
    assert get_cells(ranking, "Rank") == {"exposed": 1, "other": 2}
    assert "nih" in ranking.note and "other 100.0% (top), exposed 90.0% (behind)" in ranking.note


def test_older_model_is_ranked_on_the_images_that_the_first_model_holds_out(write_entry, build_public_protocols):
    def create_table(labels, y_true, predicted_indices):
        ids = np.arange(len(predicted_indices)).astype(str)
        metadata = {"id": ids, "split": np.full(len(ids), "test"), "source": np.full(len(ids), "tbx11k")}
        probabilities = np.eye(len(labels))[predicted_indices]
        return PredictionTable.from_probabilities(
            DecisionRule(labels), np.full(len(ids), y_true), probabilities, ids, metadata
        )

    new = create_table([*DEFAULT_LABELS, "other"], "other", [3] * 40)
    old = create_table(DEFAULT_LABELS, "tuberculosis", [0, 1] * 20 + [1] * 60)  # 80% sensitive on all 100 images
    protocols = build_public_protocols(write_entry("new", new, 1, ["tbx11k"]), write_entry("old", old, 1, ["rsna"]))
    overview = get_table(protocols, "Overview")
    cells = get_cells(overview, "Sensitivity (tbx11k: tuberculosis)")
    assert [(cell.value, cell.rank) for cell in cells.values()] == [(1, TOP), (0.5, BEHIND)]
    assert "in-domain only for new" in overview.note and "40 images" in overview.note


def test_leakage_warning_names_only_the_models_trained_on_that_source(write_entry, build_public_protocols):
    table = create_predictions([], 20, "rsna")
    protocols = build_public_protocols(write_entry("new", table, 1, ["nih"]), write_entry("old", table, 1, ["rsna"]))
    assert protocols[0].note.endswith("applies to old.")


def test_overview_has_size_latency_and_audits(write_entry, build_public_protocols):
    directory = write_entry("model", create_predictions([], 20, "rsna"), 2.5).directory
    audits = [{"name": name, "title": name.title(), "verdict": name, "summary": ""} for name in ("pass", "fail")]
    write_json(directory / "audit.json", {"audits": audits})
    protocols = build_public_protocols(replace(read_entry(directory), parameter_count=1_260_000))
    assert get_table(protocols, "Overview").format_rows()[1][-3:] == ["1.3", "2.5", "1 (of 2; 1 failed)"]
    assert get_table(protocols, "Audits").format_rows() == [["Model", "Pass", "Fail"], ["model", "pass", "fail"]]


def test_binary_metrics_come_first_if_model_lacks_a_true_label(write_entry):
    table = replace(create_predictions([], row_count=20), y_true=np.array(["normal", "tuberculosis"] * 10))
    protocols = build_protocols([compare_on_user_data(write_entry("model", table))])
    source_table = get_table(protocols, "ward")
    cells = dict(zip(source_table.columns, source_table.rows[0], strict=True))
    assert source_table.rows[0][2].value == 1 and cells["Accuracy"].value == 0.5
    assert cells["Expected calibration error"].note == "10 of 20 images"
    assert get_table(protocols, "Ranking").rows[0][2].value == 1


def test_label_spellings_do_not_affect_ranking(write_entry):
    table = create_predictions(range(4), row_count=20)
    respelled = relabel(table, {"normal": "Healthy", "pneumonia": "pneumonia", "covid": "COVID-19"})
    comparison = compare_on_user_data(write_entry("canonical", table), write_entry("respelled", respelled))
    first, second = get_table(build_protocols([comparison]), "ward").rows
    assert first[1:] == second[1:] and first[2].rank == TIED


def test_small_sources_are_pooled(write_entry, tmp_path):
    sources = ["ward"] * 170 + [f"PACS/DOE_JANE_{index}" for index in range(30)]
    entry = write_entry("model", create_predictions([], sources=sources))
    assert entry.predictions.sources.tolist() == ["ward"] * 170 + [SMALL_SOURCES] * 30
    assert "DOE" not in repr(build_leaderboard(tmp_path / "board"))
    assert "DOE" not in (tmp_path / "board" / BOARD_RESULTS_NAME).read_text()


def create_plot(*points):
    """`points` are (name, latency, accuracy), the best first."""
    points = [
        PlotPoint(name, index + 1, latency, Quantity(value, ".1%", max(value - 0.02, 0), min(value + 0.02, 1)), False)
        for index, (name, latency, value) in enumerate(points)
    ]
    return LatencyPlot("Latency", "Accuracy", points)


def test_text_plot_puts_each_rank_at_its_ticks():
    _, *rows, _, x_ticks, _ = create_plot(("a", 10, 0.9), ("b", 1, 0.8)).to_text().splitlines()
    columns = {row[:5].strip(): len(row) - 1 for row in rows if not row.endswith("|")}
    assert columns == {"90%": x_ticks.index("10"), "80%": x_ticks.index("1 ")}


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.tuples(st.just("<a>"), st.floats(0.01, 1000), st.floats(0, 1)), min_size=1, max_size=8))
def test_svg_plot_keeps_every_point_inside_and_names_as_text(points):
    svg = ElementTree.fromstring(create_plot(*points).to_svg())
    centers = [float(circle.get(name).rstrip("%")) for circle in svg.iter("circle") for name in ("cx", "cy")]
    assert len(centers) == 2 * len(points) and all(0 <= center <= 100 for center in centers)
    assert [text.text for text in svg.iter("text")].count("<a>") == len(points)


def test_svg_plot_separates_the_labels_of_coincident_points():
    svg = ElementTree.fromstring(create_plot(*[("model", 3, 0.8)] * 4).to_svg())
    assert len({(text.get("dx"), text.get("dy")) for text in svg.iter("text") if text.text == "model"}) == 4


def list_leaves(content, path=()):
    if not isinstance(content, dict | list):
        return {path: content}
    items = content.items() if isinstance(content, dict) else enumerate(content)
    return {name: leaf for key, value in items for name, leaf in list_leaves(value, (*path, key)).items()}


@pytest.mark.integration
@pytest.mark.parametrize(
    "locate", [lambda: locate_bundled_results(read_entries()), locate_paper_results], ids=["bundled", "papers"]
)
def test_stored_results_follow_from_the_predictions(locate):
    """`make results ARGS=--only` rewrites them."""
    stored = locate()
    assert list_leaves(stored.read()) == pytest.approx(list_leaves(stored.compute()), abs=2e-4)


def test_bundled_figures_need_no_bootstrap_and_equal_those_of_the_model_cards(forbid_bootstrap):
    forbid_bootstrap()
    protocols = build_leaderboard()
    ranking, published = get_table(protocols, "Ranking"), get_table(protocols, "On the same test images")
    aurocs = get_cells(get_table(protocols, "Overview"), "AUROC, normal vs abnormal (rsna: adults)")
    assert published.format_rows()[1][1:4] == ["94.2%", "85.5%", "99.5%"]
    for name in list_bundled_models():
        by_source, standing = read_bundled_results(name)["by_source"], load_standing(ZOO_DIRECTORY / name)
        assert str(replace(aurocs[name], rank="")) == str(get_quantity(by_source["rsna"], "abnormal_auc"))
        assert str(get_cells(published, "Accuracy")[name]) == str(get_quantity(by_source["kermany"], "accuracy"))
        assert replace(aurocs[name], rank="") in standing.metrics.values()
        assert (standing.rank, standing.model_count) == (get_cells(ranking, "Rank")[name], len(aurocs))
        assert standing.is_recommended == protocols[0].recommendation.startswith(f"Use {name}:")


def test_stored_results_are_recomputed_if_outdated_or_corrupt(tmp_path):
    path = tmp_path / "results.json"
    assert StoredResults(path, "a", lambda: [1]).load(update_file=True) == [1]
    assert StoredResults(path, "b", lambda: [2]).load() == [2]
    assert StoredResults(path, "a", lambda: [3]).load() == [1]
    path.write_text("[")
    assert StoredResults(path, "c", lambda: [4]).load() == [4]
    assert StoredResults(tmp_path / "missing" / "results.json", "a", lambda: [5]).load(update_file=True) == [5]


def test_user_data_comes_first_and_is_ranked_again_only_after_a_change(write_entry, forbid_bootstrap, tmp_path):
    write_entry("worse", create_predictions(range(40)))
    best = write_entry("best", create_predictions([]))
    assert get_cells(build_leaderboard(tmp_path / "board")[0].tables[0], "Rank") == {"best": 1, "worse": 2}
    shutil.rmtree(best.directory)
    user_protocol, *other_protocols = build_leaderboard(tmp_path / "board")
    assert get_cells(user_protocol.tables[0], "Rank") == {"worse": 1} and other_protocols == build_leaderboard()
    forbid_bootstrap()
    assert build_leaderboard(tmp_path / "board")[0] == user_protocol


def test_entry_on_a_public_source_is_paired_with_the_bundled_models(write_entry, tmp_path):
    write_entry("copy", read_records(ZOO_DIRECTORY / DEFAULT_MODEL).group_by("source")["hannover"])
    protocols = build_leaderboard(tmp_path / "board")
    cells = get_cells(get_table(protocols, "Overview"), "Sensitivity (hannover: external)")
    assert cells["copy (yours)"] == cells[DEFAULT_MODEL] and cells[DEFAULT_MODEL].rank != UNPAIRED
    assert protocols[0].tables[0].rows == build_leaderboard()[0].tables[0].rows  # too few images for the ranking


def test_paper_protocol_compares_accuracy_with_published_value():
    def compute_scores(error_count):
        metrics = compute_metrics(create_predictions(range(error_count)))
        rates = {
            "covid_false_positive_rate": metrics["normal_called_covid"],
            "false_positive_rate": metrics["others_called_covid"],
        }
        return {"metrics": metrics, "test_accuracy": metrics["accuracy"], **rates}

    result = compute_scores(20) | {"model_name": "Net", "split": "folds", "budget": "2 epochs"}
    result["baselines"] = {"a": compute_scores(90), "b": compute_scores(40)}
    cases = ((0.91, True), (0.97, False), (0.8, False))
    results = [result | {"published": published, "reduced_budget": is_reduced} for published, is_reduced in cases]
    rows = build_paper_protocol(results).tables[0].rows
    assert [row[2] for row in rows] == ["not significant", "lower", "higher"]
    assert [row[0] for row in rows] == ["Net (reduced budget)", "Net", "Net"]
    assert [rows[0][index].value for index in (1, 3, 4, -1)] == [0.91, 0.9, 0.1, 0.8]


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "mine").mkdir()
    write_records(directory, create_predictions(range(40), sources="a | <b>\x1b[2J"))
    return directory


def test_added_run_appears_in_every_format(run_directory, capsys):
    accuracy = get_quantity(compute_metrics(read_records(run_directory)), "accuracy")
    assert main(["leaderboard", "--add", "mine", "--format", "json"]) == 0
    content = json.loads(capsys.readouterr().out)
    (row,) = content["protocols"][0]["tables"][1]["rows"]
    assert row[:3] == ["mine", 200, asdict(accuracy)] and row[2]["value"] == 0.8
    assert "mine" in content["recommendation"] and content["protocols"][1]["plot"]["points"]
    shutil.rmtree(run_directory)
    assert main(["leaderboard", "--format", "markdown"]) == 0
    output = capsys.readouterr().out
    assert output.startswith(f"**{content['recommendation']}**")
    assert f"| mine | 200 | {accuracy} |" in output and r"a \| \<b\>" in output
    assert main(["leaderboard"]) == 0
    output = capsys.readouterr().out
    assert " ".join(output.split()).startswith(content["recommendation"]) and "doi.org" in output
    assert accuracy.format_value() in output and accuracy.format_details() in output and "\x1b" not in output


def test_standing_of_a_user_model_is_found_by_its_weights(run_directory, tmp_path):
    write_file(run_directory / "model.safetensors", b"first")
    assert load_standing(run_directory, tmp_path / "board") is None
    add_entry("mine", tmp_path / "board", "renamed")
    standing = load_standing(run_directory.rename(tmp_path / "moved"), tmp_path / "board")
    assert (standing.metrics["Accuracy"].value, standing.rank) == (0.8, None)
    write_file(tmp_path / "moved" / "model.safetensors", b"second")
    assert load_standing(tmp_path / "moved", tmp_path / "board") is None


def test_table_of_predictions_is_added_with_the_options_of_evaluate(run_directory, tmp_path):
    (tmp_path / "scores.csv").write_text("file,label\na.png,normal\nb.png,pneumonia\nc.png,normal\n")
    (tmp_path / "labels.csv").write_text("file,label\na.png,normal\nb.png,PNA\nc.png,PNA\n")
    options = ["--predictions", "scores.csv", "--labels", "labels.csv", "--rename", "PNA=pneumonia"]
    assert main(["leaderboard", *options, "--board", "board"]) == 0
    (row,) = build_leaderboard(tmp_path / "board")[0].tables[0].rows
    assert (row[0], row[2].value) == ("scores", 0.75)


def test_invalid_addition_names_its_cause_and_changes_nothing(run_directory, tmp_path, capsys):
    board_directory = tmp_path / "runs" / "leaderboard"
    initial_predictions = (add_entry("mine", board_directory) / "predictions.csv").read_bytes()
    invalid_files = {
        "malformed/predictions.csv": "a,b\n1,2\n",
        "newer/speed.json": '{"format_version": 2}',
        "incomplete/audit.json": '{"audits": [{"name": "leaks"}]}',
    }
    for name, content in invalid_files.items():
        shutil.copytree(run_directory, (tmp_path / name).parent)
        (tmp_path / name).write_text(content)
    (tmp_path / "empty").mkdir()
    for options, expected in (
        (["--add", "mine"], "'mine'"),
        (["--add", "mine", "--name", "compact"], "'compact'"),
        (["--add", "mine", "--name", "../out"], "'../out'"),
        (["--add", "empty"], "--data"),
        (["--add", "malformed"], "predictions.csv"),
        (["--add", "newer"], "format_version"),
        (["--add", "incomplete"], "audit.json"),
        (["--name", "x"], "--add"),
        (["--add", "mine", "--name", "x", "--split", "test"], "--split"),
        (["--add", "compact", "--data", "empty"], "empty"),
    ):
        assert main(["leaderboard", *options]) == 2
        assert expected in capsys.readouterr().err
    assert [path.name for path in board_directory.iterdir()] == ["mine"]
    assert (board_directory / "mine" / "predictions.csv").read_bytes() == initial_predictions


@pytest.mark.integration
def test_any_model_is_evaluated_timed_and_ranked_on_user_data(run_directory, synthetic_chest, tmp_path):
    from third_party_models import save_vit

    chest = synthetic_chest[::4, ::4]
    for name, image in (("a.png", chest), ("b.png", chest * 0), ("c.png", chest // 2)):
        write_file(tmp_path / "xrays" / name, encode_image(image))
    (tmp_path / "labels.csv").write_text("file,label\na.png,normal\nb.png,PNA\nc.png,PNA\n")
    initial_files = sorted(save_vit(tmp_path / "vit").iterdir())
    for model in ("vit", "compact"):
        options = ["--data", "xrays", "--labels", "labels.csv", "--rename", "PNA=pneumonia", "--board", "board"]
        assert main(["leaderboard", "--add", model, *options]) == 0
    entry, protocol = read_entry(tmp_path / "board" / "vit"), build_leaderboard(tmp_path / "board")[0]
    assert entry.predictions.metadata["status"].tolist() == ["ok", "refused", "ok"]
    assert entry.parameter_count and not list(entry.directory.glob("*.safetensors"))
    assert sorted((tmp_path / "vit").iterdir()) == initial_files
    assert {point.model: point.latency for point in protocol.plot.points} == {
        "vit": entry.relative_latency,
        "compact": 1,
    }
    assert load_standing(tmp_path / "vit", tmp_path / "board").model_count == 2


def test_entry_metadata_names_no_source_with_few_patients(run_directory, tmp_path):
    table = create_predictions([], 60, np.repeat(["ward", "Jane Doe"], 30))
    write_records(run_directory, replace(table, groups=np.minimum(np.arange(60), 30)))
    write_json(run_directory / "config.json", {"model_type": "cxr-compact"})
    write_json(run_directory / "run.json", {"data": {"counts": {"train": {"John Roe": {"normal": 30}}}}})
    rows = [f"{index}.png,normal,John Roe,1,train" for index in range(30)]
    (run_directory / "splits.csv").write_text("\n".join(["id,label,source,group,split", *rows]))
    metadata = read_metadata(add_entry("mine", tmp_path / "board"))
    assert metadata.sources == ["source 1", "ward", "source 2"]
