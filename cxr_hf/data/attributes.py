"""The patient and acquisition attributes that define subgroups: their columns, DICOM tags and spellings."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import Self

import numpy as np

from ..reading import Source
from ..reading.reader import read_tags
from .labels import MISSING_VALUES, unify_spelling
from .tables import normalize_header

SEX, AGE, VIEW = "sex", "age", "view"
ATTRIBUTE_PREFIX = "attribute_"  # of an attribute's column among parsed rows
DEFAULT_AGE_EDGES = (40.0, 65.0)
MAX_AGE = 120  # NIH's table has ages from 148 to 414
# Only these tags are read, so that no name or id can become the name of a subgroup.
DICOM_KEYWORDS = {
    SEX: "PatientSex",
    AGE: "PatientAge",
    VIEW: "ViewPosition",
    "manufacturer": "Manufacturer",
    "modality": "Modality",
}

# Normalized headers, in order of preference.
_HEADERS = {
    SEX: ("sex", "patientsex", "gender", "patientgender", "patientsexdicom"),
    AGE: ("age", "patientage", "ageyears", "ageinyears", "anchorage"),
    VIEW: ("viewposition", "appa", "view", "projection", "viewpositiondicom"),
}
_UNKNOWN_VALUES = {*MISSING_VALUES, "-", "unknown", "unk"}
_SEX_NAMES = {
    **dict.fromkeys(("f", "female", "woman", "w"), "female"),
    **dict.fromkeys(("m", "male", "man"), "male"),
    **dict.fromkeys(("o", "other"), "other"),
    "u": "",
}
_VIEW_PATTERNS = {"AP": r"(?<![a-z])ap(?![a-z])|antero.?posterior", "PA": r"(?<![a-z])pa(?![a-z])|postero.?anterior"}
# `58`, `58.5 years`, DICOM's `058Y` and `018M`, and the `90+` or `>89` of de-identified data.
_AGE_PATTERN = re.compile(
    r"[>≥]?=? ?(\d+(?:[.,]\d+)?)\+? ?(?:(y)(?:ears?|rs?|/?o)?|(m)(?:onths?|o)?|(w)(?:eeks?)?|(d)(?:ays?)?)?"
)
_DAYS_PER_YEAR = 365.25
_UNITS_PER_YEAR = {"y": 1, "m": 12, "w": _DAYS_PER_YEAR / 7, "d": _DAYS_PER_YEAR}


@dataclass(frozen=True)
class Attribute:
    """One value of `--by`.

    Attributes:
        name: A column's header, or a key of `DICOM_KEYWORDS`.
        edges: The ascending lower bounds of every bin but the first. Empty if the values are categories.
    """

    name: str
    edges: tuple[float, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """`text` is `COLUMN[:EDGES]`. Raises ValueError."""
        name, has_edges, edge_text = (part.strip() for part in text.partition(":"))
        edges = tuple(map(_parse_number, edge_text.split(","))) if has_edges else ()
        if not normalize_header(name) or np.isnan(edges).any() or any(low >= high for low, high in pairwise(edges)):
            raise ValueError(f"--by must be COLUMN or COLUMN:EDGES with ascending edges, as in age:40,65, got {text!r}")
        return cls(name, edges or (DEFAULT_AGE_EDGES if get_kind(name) == AGE else ()))

    def assign_subgroups(self, cells: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Each cell's subgroup, or "" if it is missing or invalid, and all subgroups in display order."""
        kind, distinct_cells = get_kind(self.name), set(cells)
        if not self.edges:
            categories = {cell: _normalize_category(cell, kind) for cell in distinct_cells}
            subgroups = unify_spelling([categories[cell] for cell in cells])
            return np.array(subgroups, str), sorted(set(subgroups) - {""})
        inner_bins = (f"{low:g} to under {high:g}" for low, high in pairwise(self.edges))
        bins = [f"under {self.edges[0]:g}", *inner_bins, f"{self.edges[-1]:g} and over"]
        numbers = {cell: parse_age(cell) if kind == AGE else _parse_number(cell) for cell in distinct_cells}
        values = np.array([numbers[cell] for cell in cells])
        return np.where(np.isnan(values), "", np.array(bins)[np.digitize(values, self.edges)]), bins


def get_kind(name: str) -> str:
    """`SEX`, `AGE` or `VIEW` if `name` is one of their usual headers, else the normalized `name`."""
    key = normalize_header(name)
    return next((kind for kind, headers in _HEADERS.items() if key in headers), key)


def find_attribute_columns(header: Sequence[str], names: Iterable[str]) -> dict[str, int]:
    """The position of each of `names` that has a column. Its own spelling takes precedence over the usual ones."""
    keys, positions = list(map(normalize_header, header)), {}
    for name in names:
        candidates = normalize_header(name), *_HEADERS.get(get_kind(name), ())
        if matches := [keys.index(key) for key in candidates if key in keys]:
            positions[name] = matches[0]
    return positions


def read_dicom_attributes(source: Source, names: Iterable[str]) -> dict[str, str]:
    """The text of each of `names` that is in `DICOM_KEYWORDS`. Empty for another format. Raises ReadError."""
    if not (tags := read_tags(source, [*DICOM_KEYWORDS.values(), "PatientBirthDate", "StudyDate"])):
        return {}
    if not tags["PatientAge"]:
        with suppress(ValueError):  # either date is absent or malformed
            study, birth = (date.fromisoformat(tags[keyword]) for keyword in ("StudyDate", "PatientBirthDate"))
            if birth != study:  # de-identification may give every date one placeholder
                is_before_birthday = (study.month, study.day) < (birth.month, birth.day)
                tags["PatientAge"] = str(study.year - birth.year - is_before_birthday)
    return {name: tags[keyword] for name in names if (keyword := DICOM_KEYWORDS.get(get_kind(name)))}


def parse_age(cell: str) -> float:
    """In years. NaN for text that is no age, or is above `MAX_AGE`."""
    if match := _AGE_PATTERN.fullmatch(cell.casefold()):
        age = _parse_number(match[1]) / _UNITS_PER_YEAR[next(filter(None, match.groups()[1:]), "y")]
    else:
        age = _parse_number(cell)  # such as the `5.8e+01` of `numpy.savetxt`
    return age if 0 <= age <= MAX_AGE else math.nan


def _parse_number(text: str) -> float:
    """NaN unless `text` is a finite number."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _normalize_category(cell: str, kind: str) -> str:
    key = cell.casefold()
    if key in _UNKNOWN_VALUES:
        return ""
    if kind == VIEW:
        views = [view for view, pattern in _VIEW_PATTERNS.items() if re.search(pattern, key)]
        return views[0] if len(views) == 1 else cell
    return _SEX_NAMES.get(key, cell) if kind == SEX else cell
