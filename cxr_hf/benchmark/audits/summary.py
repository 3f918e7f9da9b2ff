"""Reads the results in `audit.json`, and tabulates them for the leaderboard, the model cards and the docs."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from ...utils.storage import AUDIT_NAME
from ...utils.tables import Cell, Table
from ...zoo.registry import read_model_json
from . import AUDIT_TITLES, FORMAT_VERSION, AuditStatus

_REQUIRED_KEYS = ("name", "title", "verdict", "summary")


class AuditSummary(TypedDict):
    """One entry of `audit.json`, without its details. An older file has no `rule` ("") and no `sample_size`."""

    name: str
    title: str
    verdict: str
    summary: str
    rule: str
    sample_size: int | None


def read_audits(directory: Path, public: bool = False) -> list[AuditSummary]:
    """The entries of the `audit.json` in `directory`, or none without that file.

    Args:
        public: Leave `summary` empty unless the file was written for publication, since it may name a small source.

    Raises:
        ValueError: The file has another `format_version`, or an entry lacks a key.
    """
    path = directory / AUDIT_NAME
    report = read_model_json(directory, AUDIT_NAME) if path.exists() else {}
    if (version := report.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise ValueError(f"the format_version of {path} must be {FORMAT_VERSION}, got {version!r}")
    entries = report.get("audits", [])
    if not all(isinstance(entry, dict) and set(entry) >= set(_REQUIRED_KEYS) for entry in entries):
        raise ValueError(f"each audit in {path} must have {', '.join(_REQUIRED_KEYS)}")
    return [
        AuditSummary(
            name=entry["name"],
            title=AUDIT_TITLES.get(entry["name"], entry["title"]),  # a stored title may be from an earlier release
            verdict=entry["verdict"],
            summary=entry["summary"] if report.get("publishable") or not public else "",
            rule=entry.get("rule", ""),
            sample_size=entry.get("sample_size"),
        )
        for entry in entries
    ]


def format_status(audit: Mapping[str, Any]) -> str:
    """The status with its sample size, as in "warn (60 images)"."""
    sample_size = audit.get("sample_size")
    return f"{audit['verdict']} ({sample_size:,} images)" if sample_size else audit["verdict"]


def get_status(text: str) -> str:
    """The status in a result of `format_status`."""
    return text.partition(" (")[0]


def select_completed(audits: Iterable[AuditSummary]) -> list[AuditSummary]:
    return [audit for audit in audits if audit["verdict"] != AuditStatus.NOT_RUN]


def create_audit_table(audits: Sequence[AuditSummary]) -> Table:
    """One model's results. An audit that did not run has its reason as the result."""
    rows: list[list[Cell]] = [
        [audit["title"], audit["verdict"], audit["sample_size"], audit["summary"] or None, audit["rule"] or None]
        for audit in audits
    ]
    return Table(["Audit", "Status", "Images", "Result", "Rule"], rows, "Audits")


def create_status_table(audits_by_model: Mapping[str, Sequence[AuditSummary]]) -> Table:
    """A row for each model, and a column for each audit that any of them ran. Show `create_rule_table` with it."""
    entries = [audit for audits in audits_by_model.values() for audit in audits]
    completed = {audit["name"] for audit in select_completed(entries)}
    titles = {audit["name"]: audit["title"] for audit in entries if audit["name"] in completed}
    rows: list[list[Cell]] = []
    for model, audits in audits_by_model.items():
        statuses = {audit["name"]: format_status(audit) for audit in audits}
        rows.append([model, *map(statuses.get, titles)])
    return Table(["Model", *titles.values()], rows, "Audits")


def create_rule_table(audits: Iterable[AuditSummary]) -> Table:
    """The distinct rules of those `audits` that ran. They may be of several models."""
    rows = dict.fromkeys((audit["title"], audit["rule"]) for audit in select_completed(audits) if audit["rule"])
    return Table(["Audit", "Rule"], list(rows), "Audit rules")
