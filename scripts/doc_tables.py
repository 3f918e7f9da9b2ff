"""Fills each `<!-- figures: NAME -->` block of the README and the docs from the stored results."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from cxr_hf.benchmark.audits import AUDIT_TITLES, AuditStatus
from cxr_hf.benchmark.audits.run import DATA_AUDITS, MODEL_AUDITS
from cxr_hf.benchmark.audits.summary import create_audit_table, create_status_table, read_audits, select_completed
from cxr_hf.benchmark.reports import (
    SOURCE_METRICS,
    create_findings_table,
    create_metric_table,
    create_models_table,
    describe_sources,
    read_bundled_results,
)
from cxr_hf.experiments.results import build_leaderboard
from cxr_hf.utils.storage import AUDIT_NAME, RESULTS_NAME, read_json
from cxr_hf.utils.tables import Cell, Quantity, Table
from cxr_hf.utils.text import escape_markdown
from cxr_hf.zoo.registry import (
    DEFAULT_MODEL,
    INPUT_FILTER_DIRECTORY,
    SEGMENTER_DIRECTORY,
    ZOO_DIRECTORY,
    list_bundled_models,
)

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGES = [REPOSITORY_ROOT / name for name in ("README.md", "docs/results.md", "docs/audits.md")]
CONSISTENCY_PATH = Path(__file__).with_name("consistency.json")
FRAMING_PATH = Path(__file__).with_name("framing.json")

_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_VARIATION_TITLES = {"formats": "File format", "sizes": "Full size or 224 pixels", "interfaces": "App, CLI or Python"}
_OUTCOME_TITLES = {
    "same": "Same label",
    "rejected": "Rejected",
    "changed_uncertain": "Other label, uncertain",
    "changed_confident": "Other label, confident",
}


def render_table(table: Table) -> str:
    return "\n\n".join(filter(None, [table.to_markdown(), escape_markdown(table.note)]))


@functools.cache
def get_leaderboard_tables() -> dict[str, Table]:
    return {table.title: table for protocol in build_leaderboard() for table in protocol.tables}


def describe_ranking() -> str:
    recommendation = escape_markdown(build_leaderboard()[0].recommendation)
    return f"**{recommendation}**\n\n{render_table(get_leaderboard_tables()['Ranking'])}"


def create_sources_table() -> Table:
    return create_metric_table(describe_sources(read_bundled_results(DEFAULT_MODEL)["by_source"]), SOURCE_METRICS)


def create_definition_table() -> Table:
    rows: list[list[Cell]] = [
        [each.name, f"{AUDIT_TITLES[each.name]}. {each.method}", each.rule] for each in (*DATA_AUDITS, *MODEL_AUDITS)
    ]
    return Table(["Name", "Method", "Rule"], rows)


def create_bundled_status_table() -> Table:
    return create_status_table({name: read_audits(ZOO_DIRECTORY / name) for name in list_bundled_models()})


def create_borders_table() -> Table:
    entries = read_json(ZOO_DIRECTORY / DEFAULT_MODEL / AUDIT_NAME)["audits"]
    entry = next(entry for entry in entries if entry["name"] == "borders")
    columns, *rows = entry["table"] or [["Status"], [entry["verdict"]]]
    return Table(columns, rows)


def describe_default_audits() -> str:
    """The count of each status, and each failure."""
    audits = select_completed(read_audits(ZOO_DIRECTORY / DEFAULT_MODEL))
    counts = Counter(audit["verdict"] for audit in audits)
    failures = [
        f"- **{audit['title']}** ({audit['sample_size']:,} images). {escape_markdown(audit['summary'])} {audit['rule']}"
        for audit in audits
        if audit["verdict"] == AuditStatus.FAIL
    ]
    sentence = (
        f"Of {len(audits)} [audits](docs/audits.md#the-bundled-models), `{DEFAULT_MODEL}` passes"
        f" {counts[AuditStatus.PASS]}, gets a warning in {counts[AuditStatus.WARN]} and fails {len(failures)}"
    )
    return "\n".join([f"{sentence}:", "", *failures]) if failures else f"{sentence}."


def create_framing_table() -> Table:
    rows: list[list[Cell]] = []
    for name, counts in read_json(FRAMING_PATH).items():
        total = sum(counts.values())
        rows.append([name, total, *(Quantity(counts.get(outcome, 0) / total, ".1%") for outcome in _OUTCOME_TITLES)])
    return Table(["Perturbation", "Images", *_OUTCOME_TITLES.values()], rows)


def create_consistency_table() -> Table:
    rows: list[list[Cell]] = [
        [_VARIATION_TITLES[name], ranges["count"], Quantity(ranges["median"], ".3f"), Quantity(ranges["max"], ".3f")]
        for name, ranges in read_json(CONSISTENCY_PATH).items()
    ]
    return Table(["Variation", "Images", "Median range", "Maximum range"], rows)


def create_input_filter_table() -> Table:
    rows: list[list[Cell]] = [
        [outcome, counts["count"], counts["of"], Quantity(counts["count"] / counts["of"], ".1%")]
        for outcome, counts in read_json(INPUT_FILTER_DIRECTORY / RESULTS_NAME).items()
    ]
    return Table(["Outcome", "Count", "Images", "Rate"], rows)


def create_segmentation_table() -> Table:
    rows: list[list[Cell]] = [
        [source, scores["count"], Quantity(scores["dice"], ".3f"), Quantity(scores["recall"], ".1%")]
        for source, scores in read_json(SEGMENTER_DIRECTORY / RESULTS_NAME).items()
    ]
    return Table(["Source", "Images", "Dice", "Pixel recall"], rows)


TABLES: dict[str, Callable[[], Table | str]] = {
    "models": create_models_table,
    "leaderboard": lambda: get_leaderboard_tables()["Overview"],
    "ranking": describe_ranking,
    "published": lambda: get_leaderboard_tables()["On the same test images"],
    "audit_rules": create_definition_table,
    "audit_statuses": create_bundled_status_table,
    "audit_summary": describe_default_audits,
    "default_audits": lambda: create_audit_table(read_audits(ZOO_DIRECTORY / DEFAULT_MODEL)),
    "borders": create_borders_table,
    "sources": create_sources_table,
    "findings": lambda: create_findings_table(read_bundled_results(DEFAULT_MODEL)["by_source"]["nih"]),
    "framing": create_framing_table,
    "consistency": create_consistency_table,
    "input_filter": create_input_filter_table,
    "segmentation": create_segmentation_table,
}


def render_page(path: Path) -> str:
    def render_block(match: re.Match[str]) -> str:
        content = TABLES[match[2]]()
        return f"{match[1]}{content if isinstance(content, str) else render_table(content)}\n{match[3]}"

    return _BLOCK.sub(render_block, path.read_text())
