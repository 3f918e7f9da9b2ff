"""The Leaderboard tab, with each model's plots, audits and model card. Nothing is read until a user opens it."""

import functools
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from ..benchmark.audits.summary import AuditSummary, format_status, get_status
from ..benchmark.leaderboard.entries import LeaderboardEntry, read_entries, read_entry
from ..benchmark.leaderboard.ranking import TIED, TOP
from ..benchmark.leaderboard.results import load_comparisons
from ..benchmark.leaderboard.tables import ProtocolResults
from ..experiments.results import build_leaderboard
from ..utils.storage import CONFIG_NAME, PREDICTIONS_NAME
from ..utils.tables import Table
from .components import (
    INTERNAL_EVENT,
    escape_html,
    render_card,
    render_details,
    render_notice,
    render_paragraph,
    render_plot,
    render_progress,
    render_table,
)
from .errors import render_error

ALL_SOURCES = "All sources"
_TONES = {TOP: "good", TIED: "fair", "pass": "good", "warn": "warn", "fail": "bad"}  # by rank or audit status


def build_leaderboard_tab(tab: gr.Tab, board_directory: Path | None) -> None:
    was_opened, is_card_open = gr.State(False), gr.State(False)
    leaderboard = gr.HTML(render_progress("Loading the leaderboard"), elem_id="leaderboard", padding=False)
    with gr.Column(elem_id="model-details"):
        gr.HTML("<h2>Model details</h2>", padding=False)
        with gr.Row():
            model = gr.Dropdown([], label="Model to plot", min_width=260, filterable=False, interactive=True)
            source = gr.Dropdown([], label="Source", min_width=260, filterable=False, interactive=True)
        details = gr.HTML(elem_id="details", padding=False)
        with gr.Accordion("Model card", open=False) as accordion:
            card = gr.Markdown(elem_id="card", latex_delimiters=[])

    def open_leaderboard(is_shown: bool) -> tuple[Any, bool]:
        return gr.skip() if is_shown else _render_board(board_directory), True

    def fill_dropdowns() -> tuple[Any, Any]:
        try:
            comparisons = load_comparisons(read_entries(board_directory))
        except Exception:  # `_render_board` has reported it
            return gr.skip(), gr.skip()
        titles = list(dict.fromkeys(entry.title for each in comparisons for entry in each.entries.values()))
        sources = [*(name for each in comparisons for name in each.rankings.by_source), ALL_SOURCES]
        return gr.update(choices=titles, value=titles[0]), gr.update(choices=sources, value=sources[0])

    def find_entry(title: str) -> LeaderboardEntry:
        return {entry.title: entry for entry in read_entries(board_directory)}[title]

    def show_details(title: str | None, source_name: str) -> str:
        try:
            return _render_details(find_entry(title), source_name) if title else ""
        except Exception as error:  # the previous model's plots must not stay under this model's name
            return render_error(error)

    def show_card(title: str | None, is_open: bool) -> str:
        try:
            return create_card_markdown(find_entry(title).directory) if title and is_open else ""
        except Exception as error:
            return render_error(error)

    tab.select(open_leaderboard, was_opened, [leaderboard, was_opened], **INTERNAL_EVENT)
    # Only this event writes to the dropdowns, once per session, so that no late response can undo a user's choice.
    was_opened.change(fill_dropdowns, None, [model, source], **INTERNAL_EVENT)
    accordion.expand(lambda: True, None, is_card_open, **INTERNAL_EVENT)
    # No `preprocess`: an evicted session no longer has the choices to validate against.
    options = INTERNAL_EVENT | {"trigger_mode": "always_last", "show_progress": "minimal", "preprocess": False}
    gr.on([model.change, source.input], show_details, [model, source], details, **options)
    gr.on([is_card_open.change, model.change], show_card, [model, is_card_open], card, **options)


def _render_board(board_directory: Path | None) -> str:
    try:
        protocols = build_leaderboard(board_directory)
    except (OSError, ValueError) as error:
        logging.getLogger(__name__).error("%s", error)  # it names paths, which users must not see
        return render_notice("The leaderboard could not be read", "The server's log names the corrupt file.")
    except Exception as error:
        return render_error(error)
    return "".join(render_card(_render_protocol(protocol), css_class="cxr-protocol") for protocol in protocols)


def _render_protocol(protocol: ProtocolResults) -> str:
    """The recommendation, if there is one, opens the section, and the plot stands beside the first table."""
    parts = [f"<h2>{escape_html(protocol.title)}</h2>"]
    note, tables = render_paragraph(protocol.note, "cxr-footnote"), list(protocol.tables)
    if protocol.recommendation:
        parts.append(render_paragraph(protocol.recommendation, "cxr-recommendation"))
    if protocol.plot:
        ranking, figure = tables.pop(0), f"<figure>{protocol.plot.to_svg(escape_html)}</figure>"
        ranking_note = render_paragraph(f"Bars are 95% confidence intervals. {ranking.note}", "cxr-footnote")
        parts.append(f'<div class="cxr-ranking">{figure}{render_table(ranking, _TONES)}</div>')
        note = f'<div class="cxr-ranking-notes">{ranking_note}{note}</div>'
    parts.append(note)
    parts += [f"<h3>{escape_html(table.title)}</h3>{_render_table(table)}" for table in tables]
    parts += ["<h3>More tables</h3>"] if protocol.detail_tables else []
    parts += [render_details(table.title, _render_table(table)) for table in protocol.detail_tables]
    references = [
        f'<li>{escape_html(paper.citation)} <a href="{paper.url}" target="_blank" rel="noreferrer">{paper.url}</a></li>'
        for paper in protocol.references
    ]
    return "".join(parts) + (f'<ul class="cxr-footnote">{"".join(references)}</ul>' if references else "")


def _render_table(table: Table) -> str:
    texts = [cell for row in table.rows for cell in row[1:] if isinstance(cell, str)]
    status_tones = {text: _TONES[get_status(text)] for text in texts if get_status(text) in _TONES}
    return render_table(table, _TONES | status_tones) + render_paragraph(table.note, "cxr-footnote")


def _render_audit(audit: AuditSummary) -> str:
    status = f'<b data-tone="{_TONES.get(audit["verdict"], "")}">{escape_html(format_status(audit))}</b>'
    rule = render_paragraph(f"Rule: {audit['rule']}", "cxr-footnote") if audit["rule"] else ""
    return f"<li><h4>{escape_html(audit['title'])} {status}</h4>{render_paragraph(audit['summary'])}{rule}</li>"


def _render_details(entry: LeaderboardEntry, source: str) -> str:
    modified_time = (entry.directory / PREDICTIONS_NAME).stat().st_mtime_ns
    audits = f'<h3>Audits</h3><ul class="cxr-audits">{"".join(map(_render_audit, entry.audits))}</ul>'
    return _render_plots(entry.directory, source, modified_time) + (audits if entry.audits else "")


@functools.lru_cache(64)
def _render_plots(directory: Path, source: str, modified_time: int) -> str:
    """A model without `source` is shown on its first one. `modified_time` expires the cache of a replaced entry."""
    from ..benchmark.plots import create_plots  # matplotlib would slow the app's start-up

    entry = read_entry(directory)
    tables = entry.predictions.group_by("source") | {ALL_SOURCES: entry.predictions}
    shown_source = source if source in tables else next(iter(tables))
    table = tables[shown_source]
    images = [render_plot(figure, f"{name} of {entry.title}", (4.4, 4)) for name, figure in create_plots(table).items()]
    note = f"{entry.title} on {len(table):,} images of {shown_source}."
    if shown_source != source:
        note += f" It has no predictions for {source}."
    if len(set(table.sources)) > 1:
        note += " Pooled metrics are optimistically biased, because the source predicts the label."
    return f'{render_paragraph(note)}<div class="cxr-plots">{"".join(images)}</div>'


def create_card_markdown(directory: Path) -> str:
    """The model card, without its YAML metadata."""
    if not (directory / CONFIG_NAME).exists():
        return "This entry has only predictions, or a third-party model, so it has no model card."
    from huggingface_hub import ModelCard

    from ..hub.metadata import read_metadata  # imports datasets
    from ..hub.model_card import create_model_card  # imports torch

    return ModelCard(create_model_card(replace(read_metadata(directory), name=directory.name))).text
