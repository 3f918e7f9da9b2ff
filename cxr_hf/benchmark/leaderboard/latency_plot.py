"""The plot of accuracy against latency, as text and as SVG. Neither needs matplotlib, so a view costs no import."""

import html
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...utils.tables import Quantity

_TEXT_WIDTH, _TEXT_ROWS_PER_TICK = 64, 2
_MAX_Y_INTERVALS = 6
# In CSS pixels. The SVG has a fluid width and a fixed font size, so labels are laid out for the narrowest plot area.
_MIN_WIDTH, _HEIGHT = 270, 250
_CHARACTER_WIDTH, _LABEL_HEIGHT, _MARKER_RADIUS = 6.6, 14, 6
_MAX_LABEL_LENGTH = 22

type _Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class PlotPoint:
    model: str
    position: int  # in the overall ranking
    latency: float
    accuracy: Quantity
    is_recommended: bool

    def get_bounds(self) -> tuple[float, float]:
        accuracy = self.accuracy
        return accuracy.value if accuracy.low is None else accuracy.low, accuracy.high or accuracy.value


@dataclass(frozen=True)
class LatencyPlot:
    """The x-axis is logarithmic. `points` is not empty."""

    x_title: str
    y_title: str
    points: Sequence[PlotPoint]

    @cached_property
    def _x_range(self) -> tuple[float, float]:
        """In decades. It includes 1, the unit of latency."""
        exponents = [0, *(math.log10(point.latency) for point in self.points)]
        return min(exponents) - 0.2, max(*exponents, 0.4) + 0.2

    @cached_property
    def _x_ticks(self) -> list[float]:
        low, high = self._x_range
        ticks = (factor * 10.0**exponent for exponent in range(math.floor(low), math.ceil(high)) for factor in (1, 3))
        return [tick for tick in ticks if low <= math.log10(tick) <= high]

    @cached_property
    def _y_ticks(self) -> list[float]:
        bounds = [100 * bound for point in self.points for bound in point.get_bounds()]
        for step in (1, 2, 5, 10, 20):
            high = max(math.ceil(max(bounds) / step), 1)
            low = min(math.floor(min(bounds) / step), high - 1)
            if high - low <= _MAX_Y_INTERVALS:
                break
        return [index * step / 100 for index in range(low, high + 1)]

    def _scale_x(self, latency: float) -> float:
        """From 0 at the left edge to 1 at the right."""
        low, high = self._x_range
        return (math.log10(latency) - low) / (high - low)

    def _scale_y(self, accuracy: float) -> float:
        """From 0 at the top to 1 at the bottom."""
        return (self._y_ticks[-1] - accuracy) / (self._y_ticks[-1] - self._y_ticks[0])

    def _format_y_tick(self, tick: float) -> str:
        return format(tick, ".0%" if self.points[0].accuracy.format_spec.endswith("%") else ".2f")

    def to_text(self) -> str:
        """Each model is drawn as its position in the ranking."""
        last_row = (len(self._y_ticks) - 1) * _TEXT_ROWS_PER_TICK
        rows, axis = [""] * (last_row + 1), ""

        def append_text(line: str, latency: float, text: str) -> str:
            """`text` moves to the right of what is already at its column."""
            return f"{line} ".ljust(round(self._scale_x(latency) * _TEXT_WIDTH)) + text

        for point in sorted(self.points, key=lambda point: point.latency):
            row = round(self._scale_y(point.accuracy.value) * last_row)
            rows[row] = append_text(rows[row], point.latency, str(point.position))
        for tick in self._x_ticks:
            axis = append_text(axis, tick, f"{tick:g}")
        ticks = {round(self._scale_y(tick) * last_row): self._format_y_tick(tick) for tick in self._y_ticks}
        lines = [f"{ticks.get(index, ''):>5} |{row}" for index, row in enumerate(rows)]
        footer = [f"{'+':>7}{'-' * _TEXT_WIDTH}", f"{'':7}{axis}", f"{'':7}{self.x_title.center(_TEXT_WIDTH).rstrip()}"]
        return "\n".join([f"{self.y_title}; each model is shown as its rank", *lines, *footer])

    def to_svg(self, escape: Callable[[str], str] = html.escape) -> str:
        """The plot area alone is the viewport: ticks and titles overflow it, and CSS sets the margins and colors."""
        parts = [f'<text class="title" x="-40" y="-18">{escape(self.y_title)}</text>']
        for tick in self._y_ticks:
            y = f"{self._scale_y(tick):.2%}"
            parts.append(f'<line class="grid" x2="100%" y1="{y}" y2="{y}"/>')
            parts.append(f'<text x="-8" y="{y}" text-anchor="end">{self._format_y_tick(tick)}</text>')
        for tick in self._x_ticks:
            x = f"{self._scale_x(tick):.2%}"
            parts.append(f'<line class="grid" x1="{x}" x2="{x}" y2="100%"/>')
            parts.append(f'<text x="{x}" y="100%" dy="14" text-anchor="middle">{tick:g}</text>')
        parts.append(f'<text class="title" x="50%" y="100%" dy="34" text-anchor="middle">{escape(self.x_title)}</text>')

        labels = []  # drawn last, above every marker
        for point, (label, dx, dy, anchor) in zip(self.points, self._lay_out_labels(), strict=True):
            x, css_class = f"{self._scale_x(point.latency):.2%}", "recommended" if point.is_recommended else ""
            y, low, high = (f"{self._scale_y(value):.2%}" for value in (point.accuracy.value, *point.get_bounds()))
            tooltip = escape(f"{point.model}: {point.accuracy}, latency {point.latency:.1f}")
            parts.append(
                f'<g class="point {css_class}"><title>{tooltip}</title><line x1="{x}" x2="{x}" y1="{low}" y2="{high}"/>'
                f'<circle cx="{x}" cy="{y}" r="{_MARKER_RADIUS}"/></g>'
            )
            labels.append(
                f'<text class="label {css_class}" x="{x}" y="{y}" dx="{dx}" dy="{dy}" text-anchor="{anchor}">'
                f"{escape(label)}</text>"
            )
        attributes = f'width="100%" height="{_HEIGHT}" role="img"'
        description = escape(f"{self.y_title} against {self.x_title}")
        return f'<svg {attributes} aria-label="{description}">{"".join(parts + labels)}</svg>'

    def _lay_out_labels(self) -> list[tuple[str, int, int, str]]:
        """Each point's (label, dx, dy, text anchor): the first candidate that covers the least and stays inside."""
        centers = [
            (self._scale_x(point.latency) * _MIN_WIDTH, self._scale_y(point.accuracy.value) * _HEIGHT)
            for point in self.points
        ]
        radius, gap = _MARKER_RADIUS, _MARKER_RADIUS + 4
        obstacles: list[_Box] = [(x - radius, y - radius, x + radius, y + radius) for x, y in centers]
        for point, (x, _) in zip(self.points, centers, strict=True):
            bottom, top = (self._scale_y(bound) * _HEIGHT for bound in point.get_bounds())
            obstacles.append((x - 1, top, x + 1, bottom))
        obstacles += [(-math.inf, -math.inf, 0, math.inf), (_MIN_WIDTH + gap, -math.inf, math.inf, math.inf)]
        layouts = []
        for point, (x, y) in zip(self.points, centers, strict=True):
            label = point.model if len(point.model) <= _MAX_LABEL_LENGTH else f"{point.model[: _MAX_LABEL_LENGTH - 1]}…"
            width, candidates = len(label) * _CHARACTER_WIDTH, {}
            for dy in (0, -_LABEL_HEIGHT, _LABEL_HEIGHT, -2 * _LABEL_HEIGHT, 2 * _LABEL_HEIGHT):
                for dx, anchor, left in ((gap, "start", x + gap), (-gap, "end", x - gap - width)):
                    top = y + dy - _LABEL_HEIGHT / 2
                    candidates[left, top, left + width, top + _LABEL_HEIGHT] = label, dx, dy, anchor
            box = min(candidates, key=lambda box: sum(_compute_overlap(box, other) for other in obstacles))
            obstacles.append(box)
            layouts.append(candidates[box])
        return layouts


def _compute_overlap(first: _Box, second: _Box) -> float:
    width = min(first[2], second[2]) - max(first[0], second[0])
    return max(width, 0) * max(min(first[3], second[3]) - max(first[1], second[1]), 0)
