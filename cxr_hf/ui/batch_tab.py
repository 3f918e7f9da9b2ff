"""The Batch tab's HTML: a static frame, and the regions that batch.js fills in."""

from collections.abc import Mapping, Sequence
from typing import Any

import gradio as gr

from ..data.examples import TABLE_SUFFIXES
from ..inference.prediction import predict_source
from ..reading import MAX_FILE_BYTES
from ..reading.source import create_memory_source
from .batch_jobs import MAX_IMAGES, RESULT_TTL_SECONDS, Batch, BatchState, BatchStore, describe_oversized
from .batch_table import BatchRow, BatchTable, TableQuery, format_pressed, render_button
from .components import (
    FIRST_USE_NOTE,
    escape_html,
    render_card,
    render_details,
    render_dropzone,
    render_message,
    render_paragraph,
)
from .inputs import ServedModels
from .prediction_card import render_prediction
from .viewer import create_viewer_image

_TTL = f"{RESULT_TTL_SECONDS // 60} minutes"
EXPIRED_MESSAGE = f"That batch is gone: it was deleted, {_TTL} passed without use, or the server restarted."
_RETENTION_NOTE = (
    f"Uploads are deleted once read. The results and reduced copies of the X-rays stay in the server's memory, for this"
    f" browser alone, until {_TTL} after you last use them or until you delete them."
)
_UPLOAD_HINT = (
    f"Up to {MAX_IMAGES:,} images, and {MAX_FILE_BYTES / 1e6:.0f} MB a file. For metrics, add a label table:"
    " CSV or Excel, with the columns “file” and “label”."
)
_MAX_LISTED_FILES = 3


def build_batch_tab(models: ServedModels) -> None:
    choices = "".join(
        f'<label class="cxr-batch-chip"><input type="radio" name="batch-model" value="{escape_html(name)}"'
        f"{' checked' if name == models.names[0] else ''}>{escape_html(name)}</label>"
        for name in models.names
    )
    frame = f"""
<cxr-batch data-table-suffixes="{" ".join(TABLE_SUFFIXES)}" data-expired-message="{EXPIRED_MESSAGE}">
  <div class="cxr-batch-input">
    <div id="batch-upload">
      {render_dropzone("Drop X-rays or zips, or click to choose", _UPLOAD_HINT)}
      {render_button("Choose a directory", "choose", "directory", "")}
    </div>
    <div class="cxr-card cxr-batch-stack">
      <h3 id="batch-model-title">Model for the next batch</h3>
      <div class="cxr-batch-chips" role="radiogroup" aria-labelledby="batch-model-title">{choices}</div>
      {render_paragraph(_RETENTION_NOTE, "cxr-caption")}
    </div>
  </div>
  <input id="batch-directory" type="file" webkitdirectory hidden>
  <input id="batch-labels" type="file" accept="{",".join(TABLE_SUFFIXES)}" hidden>
  <p id="batch-offline" class="cxr-batch-banner" role="status" hidden>
    No connection to the server. Retrying: a running batch goes on meanwhile.</p>
  <p id="batch-alert" class="cxr-batch-banner" role="alert" hidden></p>
  <div id="batch-history" role="group" aria-label="Your batches"></div>
  <div id="batch-summary"></div>
  <div id="batch-evaluation"></div>
  <div id="batch-results" hidden>
    <div class="cxr-batch-list">
      <div id="batch-filters" class="cxr-batch-stack"></div>
      <div id="batch-toolbar">
        <input id="batch-search" type="search" placeholder="Search file names" aria-label="Search file names">
        <select id="batch-sort" aria-label="Sort by"></select>
      </div>
      <div id="batch-table"></div>
      <nav id="batch-pages" aria-label="Pages"></nav>
    </div>
    <div class="cxr-batch-viewer">
      <nav class="cxr-batch-buttons">
        {render_button("Close", "close")}{render_button("Previous", "move", -1)}{render_button("Next", "move", 1)}
      </nav>
      <div id="batch-detail"></div>
    </div>
  </div>
</cxr-batch>"""
    gr.HTML(frame, elem_id="batch", js_on_load=None, apply_default_css=False)


def render_view(store: BatchStore, token: str, batch_id: str, query: TableQuery) -> dict[str, Any]:
    """The state that batch.js needs, and under `regions` the HTML of each element `#batch-<name>`."""
    regions = dict.fromkeys(["history", "summary", "filters", "sort", "table", "pages"], "")
    view: dict[str, Any] = {"batch_id": "", "page": 0, "evaluation_id": "", "regions": regions}
    if (batch := store.get_batch(token, batch_id)) is None:
        regions["summary"] = render_message("No files yet", "Choose a model, then drop files to start.")
        return view
    batches = store.list_batches(token)
    # Read before the rest, so that the client polls once more if a batch ends during the rendering.
    view["is_active"] = any(not other.has_ended or other.is_evaluating for other in batches.values())
    evaluation = None if batch.is_evaluating else batch.evaluation
    rows = batch.rows.copy()
    view |= {"batch_id": batch_id, "row_count": len(rows), "total": batch.total}
    view["evaluation_id"] = evaluation.id if evaluation else ""
    regions["history"] = _render_history(batches, batch_id)
    regions["summary"] = _render_summary(batch, rows, store.count_batches_ahead(batch))
    if rows and batch.backend:
        table = BatchTable(rows, batch.backend.decision_rule, evaluation.true_labels if evaluation else {})
        view["page"], view["page_count"], table_regions = table.render_page(query)
        regions |= table_regions
    return view


def _describe_state(batch: Batch) -> str:
    progress = f"{len(batch.rows):,} of {batch.total:,}"
    return {
        BatchState.UPLOADING: "Uploading",
        BatchState.WAITING: "Waiting",
        BatchState.LOADING: f"Loading {batch.model_name}",
        BatchState.RUNNING: f"Predicting: {progress}" if batch.total else "Listing the images",
        BatchState.FINISHED: "1 file" if batch.total == 1 else f"{batch.total:,} files",
        BatchState.STOPPED: f"Stopped at {progress}" if batch.rows else "Stopped",
        BatchState.FAILED: f"Failed at {progress}" if batch.rows else "Failed",
    }[batch.state]


def _render_history(batches: Mapping[str, Batch], selected_id: str) -> str:
    """A button for each batch, newest first. Empty for a single batch."""
    buttons = []
    for batch_id, batch in reversed(list(batches.items())):
        caption = escape_html(f"{batch.model_name} · {_describe_state(batch)}")
        content = f"<b>{escape_html(batch.title)}</b><small>{caption}</small>"
        buttons.append(render_button(content, "open", batch_id, "", format_pressed(batch_id == selected_id)))
    return "".join(buttons) if len(buttons) > 1 else ""


def _render_summary(batch: Batch, rows: Sequence[BatchRow], waiting_count: int) -> str:
    caption = render_paragraph(f"{batch.title} · {batch.model_name}", "cxr-caption")
    heading = f"<div>{caption}<h2>{escape_html(_describe_state(batch))}</h2></div>"
    html = (
        f'<div class="cxr-batch-heading">{heading}<div class="cxr-batch-buttons">{_render_actions(batch)}</div></div>'
    )
    if batch.state is BatchState.RUNNING and batch.total:
        html += f'<progress value="{len(rows)}" max="{batch.total}"></progress>'
    elif not batch.has_ended or batch.is_evaluating:
        html += "<progress></progress>"
    queue_position = f"{waiting_count} more will start before yours" if waiting_count else "Yours is next"
    messages = {
        BatchState.UPLOADING: "Keep this page open until the upload ends.",
        BatchState.WAITING: f"The server is running other batches. {queue_position}.",
        BatchState.LOADING: FIRST_USE_NOTE,
        BatchState.RUNNING: "The batch goes on if you reload or close this page.",
    }
    if message := "Evaluating against the label table." if batch.is_evaluating else messages.get(batch.state):
        html += render_paragraph(message, "cxr-caption")
    warnings = {
        file.name: f"{file.name}: {describe_oversized(file)}" for file in batch.oversized_files[:_MAX_LISTED_FILES]
    }
    html += "".join(render_paragraph(text, "cxr-batch-banner") for text in [batch.error, *warnings.values()] if text)
    unreadable_names = (row.prediction["file"] for row in rows if row.prediction["status"] == "error")
    if names := [name for name in unreadable_names if name not in warnings]:
        suffix = f" and {len(names) - _MAX_LISTED_FILES:,} more" if len(names) > _MAX_LISTED_FILES else ""
        html += render_paragraph(f"Unreadable: {', '.join(names[:_MAX_LISTED_FILES])}{suffix}.")
    if batch.has_ended and batch.skipped_files:
        items = [f"{name}: {reason}" for name, reason in batch.skipped_files]
        if batch.skipped_count > len(items):
            items.append(f"and {batch.skipped_count - len(items):,} more")
        list_html = "".join(f"<li>{escape_html(item)}</li>" for item in items)
        html += render_details(f"Skipped {batch.skipped_count:,} without an image", f"<ul>{list_html}</ul>")
    return render_card(html, "", "cxr-batch-stack")


def _render_actions(batch: Batch) -> str:
    if not batch.has_ended:
        return render_button("Stop and keep the predictions so far" if batch.rows else "Stop", "stop")
    buttons = []
    if batch.rows:
        title = "Download partial CSV" if len(batch.rows) < batch.total else "Download CSV"
        buttons.append(render_button(title, "download", "predictions", "cxr-button"))
    if batch.rows and not batch.is_evaluating:
        if batch.evaluation and batch.evaluation.summary:
            buttons.append(render_button("Download metrics", "download", "metrics"))
        buttons.append(render_button("Change labels" if batch.evaluation else "Add labels", "choose", "labels"))
    return "".join(buttons) + render_button("Delete", "delete")


def render_row_detail(batch: Batch, row: BatchRow) -> str:
    """The card of the Predict tab, for one row."""
    assert batch.backend is not None
    preview, note = row.preview, ""
    if preview and not batch.backend.has_class_maps:  # occlusion maps are too slow to compute for every row
        result = predict_source(create_memory_source(row.prediction["file"], preview.jpeg), batch.backend)
        if result.prediction["status"] == "ok":
            preview, note = create_viewer_image(result), "The heat map was computed from this reduced copy."
    elif not preview and row.prediction["status"] == "ok":
        note = "The server deleted this image's copy to free memory. Drop the file on Predict to see its heat map."
    card = render_prediction(row.prediction, batch.backend.decision_rule, preview, batch.model_name, row.input_warning)
    return card + (note and render_paragraph(note, "cxr-footnote"))
