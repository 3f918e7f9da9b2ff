"""A batch's table. The server sorts and filters every row, and renders one page of them."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..inference.prediction import Prediction, rank_positive_findings
from ..models.labels import ABNORMAL, DecisionRule, get_display_name
from ..utils.tables import MISSING
from .components import STATUS_TITLES, escape_html, format_finding, format_positive_findings, render_paragraph
from .prediction_card import get_accent_class
from .viewer import ViewerImage

PAGE_SIZE = 25
_MAX_LISTED_FINDINGS = 3
_UNCERTAIN, _MISCLASSIFIED = "uncertain", "misclassified"  # tags


class TableQuery(BaseModel):
    """`sort` is a key of `BatchTable.columns`, and `tag` one of `list_tags`. The defaults keep every row, in order."""

    sort: str = ""
    descending: bool = False
    tag: str = ""
    search: str = ""
    page: int = 0


@dataclass(slots=True)
class BatchRow:
    """`preview` is None for a rejected or unreadable image, and after its eviction."""

    prediction: Prediction
    tags: tuple[str, ...]
    input_warning: str | None = None
    preview: ViewerImage | None = None


class TrueLabel(NamedTuple):
    label: str
    is_correct: bool  # whether it was predicted


class _Column(NamedTuple):
    title: str
    get_value: Callable[[Prediction], Any]  # None sorts last in both directions


def list_tags(prediction: Prediction, rule: DecisionRule) -> tuple[str, ...]:
    """The filters that keep a row: its status if it has no label, else its label, its findings and its flags."""
    if (label := prediction["label"]) is None:
        return (prediction["status"],)
    tags = [f"label:{label}", *(f"finding:{name}" for name in rank_positive_findings(prediction, rule))]
    if rule.negative_label not in (None, label):
        tags.append(ABNORMAL)
    if prediction["uncertain"]:
        tags.append(_UNCERTAIN)
    return tuple(map(sys.intern, tags))


def render_button(
    content_html: str,
    action: str,
    value: object = "",
    css_class: str = "cxr-button cxr-button-secondary",
    attributes: str = "",
) -> str:
    """`action` is a key of `ACTIONS` in batch.js."""
    data = f'data-action="{action}" data-value="{escape_html(value)}"'
    return f'<button type="button" class="{css_class}" {data} {attributes}>{content_html}</button>'


def format_pressed(is_pressed: bool) -> str:
    return f'aria-pressed="{str(is_pressed).lower()}"'


def _format_outcome(prediction: Prediction) -> str:
    return get_display_name(prediction["label"]) if prediction["label"] else STATUS_TITLES[prediction["status"]]


def _get_probability(field: str, name: str, prediction: Any) -> float | None:
    return prediction[field][name] if prediction[field] else None


class BatchTable:
    """`true_labels` is by file name, and empty without a label table.

    Attributes:
        columns: What the rows can be sorted by. A label's or a finding's column is shown while it sorts them.
    """

    def __init__(self, rows: Sequence[BatchRow], rule: DecisionRule, true_labels: Mapping[str, TrueLabel]) -> None:
        self._rows, self._rule, self._true_labels = rows, rule, true_labels
        self._tags = [
            (*row.tags, _MISCLASSIFIED) if self._is_misclassified(row.prediction) else row.tags for row in rows
        ]
        self.columns = {
            "file": _Column("File", lambda prediction: prediction["file"].casefold()),
            "prediction": _Column("Prediction", _format_outcome),
        }
        if rule.negative_label:
            self.columns[ABNORMAL] = _Column(get_display_name(ABNORMAL), self._get_abnormal_probability)
        else:
            self.columns["confidence"] = _Column("Probability", self._get_confidence)
        if rule.findings:
            self.columns["findings"] = _Column("Findings", self._count_findings)
        self._fixed_keys = list(self.columns)
        for label in rule.labels:
            get_value = partial(_get_probability, "probabilities", label)
            self.columns[f"label:{label}"] = _Column(get_display_name(label), get_value)
        for name in rule.findings:
            self.columns[f"finding:{name}"] = _Column(format_finding(name), partial(_get_probability, "findings", name))

    def _is_misclassified(self, prediction: Prediction) -> bool:
        true_label = self._true_labels.get(prediction["file"])
        return true_label is not None and not true_label.is_correct

    def _get_abnormal_probability(self, prediction: Prediction) -> float | None:
        probabilities = prediction["probabilities"]
        return 1 - probabilities[self._rule.negative_label or ""] if probabilities else None

    def _get_confidence(self, prediction: Prediction) -> float | None:
        return _get_probability("probabilities", prediction["label"] or "", prediction)

    def _count_findings(self, prediction: Prediction) -> int | None:
        return len(rank_positive_findings(prediction, self._rule)) if prediction["findings"] else None

    def select_rows(self, query: TableQuery) -> list[int]:
        """The indices of the rows that pass the filters of `query`, in its order. Ties keep the upload order."""
        search = query.search.strip().casefold()
        indices = [
            index
            for index, (row, tags) in enumerate(zip(self._rows, self._tags, strict=True))
            if (not query.tag or query.tag in tags) and search in row.prediction["file"].casefold()
        ]
        if (column := self.columns.get(query.sort)) is None:
            return indices
        values = {index: column.get_value(self._rows[index].prediction) for index in indices}
        known = [index for index in indices if values[index] is not None]
        known.sort(key=values.__getitem__, reverse=query.descending)
        return known + [index for index in indices if values[index] is None]

    def render_page(self, query: TableQuery) -> tuple[int, int, dict[str, str]]:
        """The existing page that is nearest to `query.page`, the page count, and the HTML of each region."""
        indices = self.select_rows(query)
        page_count = max(math.ceil(len(indices) / PAGE_SIZE), 1)
        page = min(max(query.page, 0), page_count - 1)
        regions = {
            "filters": self._render_filters(query.tag),
            "sort": self._render_sort_options(),
            "table": self._render_rows(indices[page * PAGE_SIZE : (page + 1) * PAGE_SIZE], query),
            "pages": _render_page_buttons(page, page_count, len(indices)),
        }
        return page, page_count, regions

    def _render_filters(self, selected_tag: str) -> str:
        """A button, with its count, for each tag that a row has."""
        rule, counts = self._rule, Counter(chain.from_iterable(self._tags))
        counts[""] = len(self._rows)
        titles = {"": "All"}
        if rule.negative_label:
            titles[f"label:{rule.negative_label}"] = get_display_name(rule.negative_label)
        if len(rule.labels) > 2:
            titles[ABNORMAL] = get_display_name(ABNORMAL)
        titles |= {f"label:{label}": get_display_name(label) for label in rule.labels}
        titles |= {_UNCERTAIN: "Uncertain", **STATUS_TITLES, _MISCLASSIFIED: "Misclassified"}
        findings = sorted(rule.findings, key=lambda name: -counts[f"finding:{name}"])

        def render_group(heading: str, titles: Mapping[str, str]) -> str:
            buttons = "".join(
                render_button(
                    f"{escape_html(title)} <b>{counts[tag]:,}</b>",
                    "filter",
                    tag,
                    "cxr-batch-chip",
                    format_pressed(tag == selected_tag),
                )
                for tag, title in titles.items()
                if counts[tag] or tag == selected_tag
            )
            return buttons and f'<div class="cxr-batch-chips"><small>{heading}</small>{buttons}</div>'

        finding_titles = {f"finding:{name}": format_finding(name) for name in findings}
        return render_group("Show", titles) + render_group("Findings", finding_titles)

    def _render_sort_options(self) -> str:
        def render_options(keys: Sequence[str]) -> str:
            return "".join(
                f'<option value="{escape_html(key)}">Sort: {escape_html(self.columns[key].title)}</option>'
                for key in keys
            )

        html = f'<option value="">Sort: upload order</option>{render_options(self._fixed_keys)}'
        for prefix, title in (("label:", "Probability of a class"), ("finding:", "Probability of a finding")):
            if options := render_options([key for key in self.columns if key.startswith(prefix)]):
                html += f'<optgroup label="{title}">{options}</optgroup>'
        return html

    def _render_rows(self, indices: Sequence[int], query: TableQuery) -> str:
        if not indices:
            return render_paragraph("No row matches.")
        number_keys = [self._fixed_keys[2]]
        if query.sort in self.columns.keys() - self._fixed_keys:
            number_keys.append(query.sort)

        def render_header(key: str, css_class: str = "") -> str:
            order = f' aria-sort="{"de" if query.descending else "a"}scending"' if key == query.sort else ""
            button = render_button(escape_html(self.columns[key].title), "sort", key, "")
            return f'<th class="{css_class}"{order}>{button}</th>'

        headers = [
            render_header("file"),
            render_header("prediction", "cxr-batch-outcome"),
            *(render_header(key, "cxr-batch-number") for key in number_keys),
            render_header("findings") if self._rule.findings else "<th>Note</th>",
        ]
        body = "".join(self._render_row(index, number_keys) for index in indices)
        return f"<table><thead><tr>{''.join(headers)}</tr></thead><tbody>{body}</tbody></table>"

    def _render_row(self, index: int, number_keys: Sequence[str]) -> str:
        prediction, rule = self._rows[index].prediction, self._rule
        label, true_label = prediction["label"], self._true_labels.get(prediction["file"])
        flags = [_UNCERTAIN] if label and prediction["uncertain"] else []
        if true_label:
            flags.append("correct" if true_label.is_correct else f"true: {get_display_name(true_label.label)}")
        accent_class = get_accent_class(prediction, rule) if label else ""
        outcome = escape_html(_format_outcome(prediction)) + f"<small>{escape_html(' · '.join(flags))}</small>"
        directory, separator, file_name = prediction["file"].rpartition("/")
        cells = [
            f"<td><span>{escape_html(directory + separator)}</span><wbr>{escape_html(file_name)}</td>",
            f'<td class="cxr-batch-outcome {accent_class}">{outcome}</td>',
        ]
        for title, get_value in (self.columns[key] for key in number_keys):
            text = MISSING if (value := get_value(prediction)) is None else f"{value:.1%}"
            cells.append(f'<td class="cxr-batch-number" data-title="{escape_html(title)}">{text}</td>')
        findings = format_positive_findings(prediction, rule)
        listed = ", ".join(findings[:_MAX_LISTED_FINDINGS])
        if len(findings) > _MAX_LISTED_FINDINGS:
            listed += f" and {len(findings) - _MAX_LISTED_FINDINGS} more"
        notes = [prediction["reason"], listed, ", ".join(prediction["corrections"]).capitalize()]
        cells.append(f'<td class="cxr-batch-note">{"<br>".join(escape_html(note) for note in notes if note)}</td>')
        return f'<tr tabindex="0" data-action="select" data-value="{index}">{"".join(cells)}</tr>'


def _render_page_buttons(page: int, page_count: int, row_count: int) -> str:
    if not row_count:
        return ""
    html = (
        f"<small>Rows {page * PAGE_SIZE + 1:,} to {min((page + 1) * PAGE_SIZE, row_count):,} of {row_count:,}</small>"
    )
    if page_count == 1:
        return html
    targets = {"First": ("&laquo;", 0), "Previous": ("&lsaquo;", page - 1)}
    targets |= {"Next": ("&rsaquo;", page + 1), "Last": ("&raquo;", page_count - 1)}
    for name, (symbol, target) in targets.items():
        state = "" if target != page and 0 <= target < page_count else " disabled"
        html += render_button(symbol, "page", target, "", f'aria-label="{name} page"{state}')
    return html
