"""The result of an audit, its schema in `audit.json`, and the self-contained HTML report."""

import base64
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from ...models.preprocessing import to_uint8
from ...utils.directories import create_temporary_directory
from ...utils.storage import AUDIT_NAME
from ...utils.tables import Table
from . import AuditStatus

REPORT_NAME = "audit.html"
MAX_THUMBNAILS = 4  # X-rays per audit
THUMBNAIL_SIZE = 160


def select_status(is_failure: bool, is_warning: bool) -> AuditStatus:
    if is_failure:
        return AuditStatus.FAIL
    return AuditStatus.WARN if is_warning else AuditStatus.PASS


def grade_value(value: float, warn_threshold: float, fail_threshold: float, is_significant: bool = True) -> AuditStatus:
    """A failing `value` that is not statistically significant warns: a small sample is no reason to pass."""
    return select_status(value >= fail_threshold and is_significant, value >= warn_threshold)


def select_worst[T](items: Iterable[T], grade: Callable[[T], tuple[AuditStatus, float]]) -> tuple[AuditStatus, T]:
    """The item with the worst status, and that status. `grade` also returns a severity, which breaks ties."""

    def get_sort_key(item: T) -> tuple[bool, bool, float]:
        status, severity = grade(item)
        return status is AuditStatus.FAIL, status is AuditStatus.WARN, severity

    worst = max(items, key=get_sort_key)
    return grade(worst)[0], worst


@dataclass(frozen=True)
class AuditResult:
    """Only `images` and `files` may show an X-ray or name a file, because a public report omits just those.

    Attributes:
        sample_size: The number of images behind the value that decided `status`.
        metrics: The numbers behind `table`.
        bars: A bar chart, with values from 0 to 1.
        images: Results of `embed_image`.
    """

    status: AuditStatus
    summary: str
    sample_size: int | None
    metrics: dict[str, Any] = field(default_factory=dict)
    table: Table | None = None
    bars: dict[str, float] = field(default_factory=dict)
    images: list[dict[str, str]] = field(default_factory=list)
    files: Table | None = None

    def to_dict(self) -> dict[str, Any]:
        """With the keys of `audit.json`, which stores a table as rows of text."""
        return {
            "verdict": self.status.value,
            "summary": self.summary,
            "sample_size": self.sample_size and int(self.sample_size),
            "figures": self.metrics,
            "table": self.table.format_rows() if self.table else [],
            "bars": self.bars,
            "pictures": self.images,
            "files": self.files.format_rows() if self.files else [],
        }


def embed_image(caption: str, content: bytes, media_type: str) -> dict[str, str]:
    return {"caption": caption, "source": f"data:{media_type};base64,{base64.b64encode(content).decode()}"}


def create_thumbnail(caption: str, *panels: np.ndarray) -> dict[str, str]:
    """Embed `panels` side by side, without metadata. Each is grayscale in [0, 1] or 8-bit RGB."""
    rgb_panels = [panel if panel.ndim == 3 else cv2.cvtColor(to_uint8(panel), cv2.COLOR_GRAY2RGB) for panel in panels]
    tiles = [cv2.resize(panel, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA) for panel in rgb_panels]
    return embed_image(caption, cv2.imencode(".jpg", np.hstack(tiles)[..., ::-1])[1].tobytes(), "image/jpeg")


def render_report(report: dict[str, Any]) -> str:
    """Every value is escaped, and the page's content security policy allows no script and no request."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(report, status_counts=Counter(entry["verdict"] for entry in report["audits"]))


def validate_output_directory(directory: Path) -> None:
    """Raise what `write_report` would, so that a caller can fail before it runs the audits."""
    for name in (AUDIT_NAME, REPORT_NAME):
        if (directory / name).exists():
            raise FileExistsError(f"{directory / name} exists, and nothing is overwritten: choose another --output")
    ancestor = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise PermissionError(f"{directory} cannot be written, as {ancestor} is not a writable directory")


def write_report(report: dict[str, Any], directory: Path) -> Path:
    """Write the result of `run.audit` as `audit.json` and `audit.html`, and return the path of the latter."""
    validate_output_directory(directory)
    contents = {AUDIT_NAME: json.dumps(report, indent=1, allow_nan=False) + "\n", REPORT_NAME: render_report(report)}
    directory.mkdir(parents=True, exist_ok=True)
    # Both files are staged, so that a failed write leaves nothing to block a retry.
    with create_temporary_directory(directory, ".cxr-partial-") as staging_directory:
        for name, content in contents.items():
            (staging_directory / name).write_text(content, encoding="utf-8", errors="backslashreplace")
        for name in contents:
            (staging_directory / name).rename(directory / name)
    return directory / REPORT_NAME
