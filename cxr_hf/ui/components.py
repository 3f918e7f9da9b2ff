"""Output components that several tabs share. The `render_*` functions take plain text and return HTML."""

import base64
import html
import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..inference.files import encode_png
from ..inference.prediction import Prediction, rank_positive_findings
from ..models.labels import DecisionRule
from ..utils.tables import Cell, Quantity, Table, format_cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Arguments of an event listener that is no API endpoint, and whose output shows its own progress.
INTERNAL_EVENT: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
FIRST_USE_NOTE = "A large model is downloaded and prepared on first use, which can take a few minutes."
UNCERTAIN_BADGE = '<span class="cxr-badge">Uncertain</span>'
STATUS_TITLES = {"refused": "Rejected", "error": "Unreadable"}
_MAX_SHORT_TEXT_LENGTH = 30  # a table gives a longer text a wide column
_ICON_PATHS = {
    "upload": "M12 15V4M7.5 8.5 12 4l4.5 4.5M4 15v3a2 2 0 0 0 2 2h12a2 2 0 0 0 2-2v-3",
    "lungs": (
        "M12 3v7l-2.5 2M12 10l2.5 2M9.5 8C9.5 4 3 9 3 18c0 2.5 2.5 2 4.5 1s2-1.5 2-3.5z"
        "M14.5 8c0-4 6.5 1 6.5 10 0 2.5-2.5 2-4.5 1s-2-1.5-2-3.5z"
    ),
    "alert": "M12 21a9 9 0 1 0 0-18 9 9 0 0 0 0 18zM12 7.5v5.5M12 16.5v.01",
}
_TEMPLATE_ESCAPES = str.maketrans({character: f"&#{ord(character)};" for character in "${}`\\@"})


def escape_html(value: object) -> str:
    """Also escapes the syntax of the templates that `gr.HTML` evaluates."""
    return html.escape(str(value)).translate(_TEMPLATE_ESCAPES)


def create_data_url(content: bytes, media_type: str) -> str:
    """Images and downloads are inlined, since `gr.Image` and `gr.DownloadButton` write them to the server's disk."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_figure(image: np.ndarray, caption: str) -> str:
    url, caption = create_data_url(encode_png(image), "image/png"), escape_html(caption)
    return f'<figure><img src="{url}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'


def render_plot(figure: Figure, description: str, size_inches: tuple[float, float]) -> str:
    figure.set_size_inches(size_inches)
    figure.savefig(file := io.BytesIO(), format="png", dpi=140)
    return f'<img src="{create_data_url(file.getvalue(), "image/png")}" alt="{escape_html(description)}">'


def render_paragraph(text: object, css_class: str = "") -> str:
    return f'<p class="{css_class}">{escape_html(text)}</p>'


def render_card(body_html: str, caption: str = "", css_class: str = "") -> str:
    caption_html = render_paragraph(caption, "cxr-caption") if caption else ""
    return f'<div class="cxr-card {css_class}">{caption_html}{body_html}</div>'


def render_notice(title: str, message: object, caption: str = "") -> str:
    return render_card(f"<h2>{escape_html(title)}</h2>{render_paragraph(message)}", caption)


def render_message(title: str, message: str, caption: str = "", icon: str = "lungs") -> str:
    """A centered message in the place of a result."""
    body = f"{render_icon(icon)}<h2>{escape_html(title)}</h2>{render_paragraph(message)}"
    return render_card(body, caption, f"cxr-message cxr-message-{icon}")


def render_progress(title: str, count: int | None = None, total: int | None = None, message: str = "") -> str:
    """The bar is indeterminate without a `count`."""
    attributes = "" if count is None else f' value="{count}" max="{total}"'
    message_html = render_paragraph(message, "cxr-caption") if message else ""
    body = f"<h2>{escape_html(title)}</h2><progress{attributes}></progress>{message_html}"
    return render_card(body, css_class="cxr-progress")


def render_details(summary: str, body_html: str) -> str:
    return f'<details class="cxr-details"><summary>{escape_html(summary)}</summary><div>{body_html}</div></details>'


def render_term(text: str, definition: str) -> str:
    """`definition` appears on hover, on focus and on a tap."""
    tooltip = f'<span role="tooltip">{escape_html(definition)}</span>'
    return f'<span class="cxr-term" tabindex="0">{escape_html(text)}{tooltip}</span>'


def render_icon(name: str) -> str:
    return f'<svg class="cxr-icon" viewBox="0 0 24 24" aria-hidden="true"><path d="{_ICON_PATHS[name]}"/></svg>'


def render_dropzone(title: str, hint: str) -> str:
    """The input has no `accept`, since DICOM files have names such as IM0001."""
    text = f"<span><b>{escape_html(title)}</b><small>{escape_html(hint)}</small></span>"
    return f'<label class="cxr-dropzone"><input type="file" multiple>{render_icon("upload")}{text}</label>'


def render_stats(items: Mapping[str, Cell], definitions: Mapping[str, str] | None = None) -> str:
    """A tile for each title in `items`. A title that has an entry in `definitions` is a `render_term`."""
    tiles = []
    for title, cell in items.items():
        definition = (definitions or {}).get(title)
        title_html = render_term(title, definition) if definition else escape_html(title)
        tiles.append(f"<div><dt>{title_html}</dt><dd>{_render_cell(cell)}</dd></div>")
    return f'<dl class="cxr-stats">{"".join(tiles)}</dl>'


def render_table(table: Table, tones: Mapping[str, str] | None = None) -> str:
    """A table with a sticky first column and header, which app.js sorts. Empty if `table` has no rows.

    Args:
        tones: "good", "fair", "warn" or "bad", by the text of a cell or by the rank of its `Quantity`.
    """
    if not table.rows:
        return ""

    def render_table_cell(cell: Cell, tag: str) -> str:
        value = cell.value if isinstance(cell, Quantity) else cell
        tone = (tones or {}).get(cell.rank if isinstance(cell, Quantity) else str(cell))
        attributes = f' data-tone="{tone}"' if tone else ""
        if not isinstance(value, str):
            attributes += f' data-value="{"" if value is None else value}"'
        elif len(value) > _MAX_SHORT_TEXT_LENGTH:
            attributes += ' class="cxr-long"'
        return f"<{tag}{attributes}>{_render_cell(cell)}</{tag}>"

    def render_header_cell(title: str) -> str:
        css_class = ' class="cxr-long"' if len(title) > _MAX_SHORT_TEXT_LENGTH else ""
        return f'<th scope="col"{css_class}><button>{escape_html(title)}</button></th>'

    header = "".join(map(render_header_cell, table.columns))
    rows = (
        f"<tr>{render_table_cell(name, 'th')}{''.join(render_table_cell(cell, 'td') for cell in cells)}</tr>"
        for name, *cells in table.rows
    )
    content = f"<thead><tr>{header}</tr></thead><tbody>{''.join(rows)}</tbody>"
    return f'<div class="cxr-table"><table>{content}</table></div>'


def _render_cell(cell: Cell) -> str:
    """Its text content equals `format_cell(cell)`."""
    if not isinstance(cell, Quantity):
        return escape_html(format_cell(cell))
    rank = f" <em>{escape_html(cell.rank)}</em>" if cell.rank else ""
    details = "; <br>".join(map(escape_html, cell.format_details().split("; ")))
    return f"{escape_html(cell.format_value())}{rank}{details and f' <small>{details}</small>'}"


def format_finding(finding: str) -> str:
    return finding.replace("_", " ").capitalize()


def format_positive_findings(prediction: Prediction, rule: DecisionRule) -> list[str]:
    """Each finding that reaches its threshold, with its probability, furthest first."""
    return [f"{format_finding(name)} {value:.1%}" for name, value in rank_positive_findings(prediction, rule).items()]


def render_bar(title: str, probability: float, css_class: str = "", threshold: float | None = None) -> str:
    marker = "" if threshold is None else f'<u style="left:{threshold:.1%}" title="Threshold: {threshold:.1%}"></u>'
    return (
        f'<div class="cxr-bar {css_class}"><span>{escape_html(title)}</span>'
        f'<div><i style="width:{probability:.1%}"></i>{marker}</div><b>{probability:.1%}</b></div>'
    )
