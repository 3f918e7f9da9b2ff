import re

import numpy as np
import pytest
from playwright.sync_api import expect
from serving import open_tab, read_rows, run_app, sort_column
from synthetic_runs import USER_LABELS, write_user_run

from cxr_hf.benchmark.leaderboard.entries import add_entry
from cxr_hf.experiments.results import build_leaderboard

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def board_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaderboard")
    write_user_run(directory / "tubes")
    add_entry(str(directory / "tubes"), directory / "board")
    return directory / "board"


@pytest.fixture(scope="module")
def page(browser, board_directory):
    """One phone-sized session for the whole module."""
    with run_app("--board", board_directory) as (url, _):
        page = browser.new_page()
        page.set_default_timeout(120_000)  # as for `expect`
        page.goto(url)
        open_tab(page, "Leaderboard")  # at 390 pixels, Gradio may move it to a menu while the font loads
        page.set_viewport_size({"width": 390, "height": 800})
        expect(page.locator("#leaderboard svg")).to_be_visible()
        yield page
        page.close()


def select_option(page, label, name):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=name).click()


def test_tab_shows_the_recommendations_and_tables_of_the_command(page, board_directory):
    protocols = build_leaderboard(board_directory)
    assert protocols[0].title == "Your data"
    expect(page.locator("#leaderboard h2")).to_have_text([protocol.title for protocol in protocols])
    expect(page.locator(".cxr-recommendation")).to_have_text([protocol.recommendation for protocol in protocols[:2]])
    page.locator("#leaderboard details").evaluate_all("elements => elements.forEach(element => element.open = true)")
    tables = [table for protocol in protocols for table in (*protocol.tables, *protocol.detail_tables)]
    actual_rows = [read_rows(table) for table in page.locator("#leaderboard .cxr-table").all()]
    assert actual_rows == [table.format_rows() for table in tables]


def test_ranking_sorts_by_value(page):
    ranking = page.locator(".cxr-ranking .cxr-table")
    sort_column(ranking, "Latency", "descending")
    latencies = [float(row[3]) for row in read_rows(ranking)[1:]]
    assert latencies == sorted(latencies, reverse=True) and len(latencies) > 1


def test_plot_labels_fit_a_phone_and_do_not_overlap(page):
    boxes = [text.bounding_box() for text in page.locator("#leaderboard svg text").all()]
    corners = np.array([[box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]] for box in boxes])
    overlaps = np.minimum(corners[:, None, 2:], corners[:, 2:]) - np.maximum(corners[:, None, :2], corners[:, :2])
    assert (overlaps > 4).all(2).sum() == len(boxes) > 0  # each box overlaps only itself
    assert corners[:, 0].min() >= 0 and corners[:, 2].max() <= 390
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_source_that_is_chosen_right_after_a_model_stays(page):
    expect(page.locator("#details")).to_contain_text("tubes (yours) on 20 images of north")
    select_option(page, "Model to plot", "mles-net56")
    select_option(page, "Source", "hannover")
    expect(page.locator("#details")).to_contain_text("mles-net56 on 243 images of hannover")
    expect(page.locator("#details .cxr-plots img")).to_have_count(2)  # a single true label defines no curve
    expect(page.locator("#details .cxr-audits li").first).to_be_visible()
    open_tab(page, "Predict")
    open_tab(page, "Leaderboard")
    expect(page.get_by_label("Source", exact=True)).to_have_value("hannover")


def test_user_entry_without_the_source_shows_its_own_and_its_card(page):
    select_option(page, "Source", "hannover")
    select_option(page, "Model to plot", "tubes")
    expect(page.locator("#details")).to_contain_text(re.compile(r"of north.*no predictions for hannover", re.DOTALL))
    page.get_by_role("button", name="Model card").click()
    expect(page.locator("#card h1")).to_contain_text("tubes")
    expect(page.locator("#card")).to_contain_text(USER_LABELS[1])
