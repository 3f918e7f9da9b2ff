"""Reads a table as people save it, in any supported format, as text cells below a detected header."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from ..models.labels import NORMAL
from ..reading.formats import IMAGE_SUFFIXES
from .examples import WORKBOOK_SUFFIXES
from .labels import MISSING_VALUES, normalize_cell

_HEADER_SEARCH_ROWS = 50  # non-empty rows
_END_MARKER = "\x1e"  # whitespace, so it reads as an empty row

# Which of the required columns a candidate header row has.
type HeaderMatcher = Callable[[list[str]], list[bool]]


@dataclass(frozen=True)
class TextTable:
    """`cells` has the non-empty rows below the header, indexed by spreadsheet row number and by column position.

    Attributes:
        attribute_names: The subgroup attributes to parse, where they have a column.
    """

    path: Path
    header_row: int
    header: list[str]
    cells: pd.DataFrame
    attribute_names: Sequence[str] = ()

    @property
    def location(self) -> str:
        return f"{self.path}, row {self.header_row}"

    def get_column(self, *keys: str) -> pd.Series | None:
        """The first column whose normalized header is among `keys`."""
        return next((self.cells[i] for i, name in enumerate(self.header) if normalize_header(name) in keys), None)

    def add_column(self, name: str, cells: Sequence[str]) -> Self:
        return replace(
            self,
            header=[*self.header, name],
            cells=self.cells.assign(new=cells).rename(columns={"new": len(self.header)}),
        )


class _Header(NamedTuple):
    score: tuple[int, bool]  # the count of required columns, and whether there are several columns
    row: int
    cells: list[str]


def read_table(path: Path, match_header: HeaderMatcher) -> TextTable:
    """Read CSV, a workbook, JSON Lines or Parquet. `match_header` picks the separator, worksheet and header row.

    Raises:
        ValueError: If the table is malformed, ambiguous or empty. The message names the row.
    """
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".parquet"):
        records = dict(_read_json_lines(path) if suffix == ".jsonl" else _read_parquet_records(path))
        keys = list(dict.fromkeys(key for record in records.values() for key in record))
        rows = {number: [join_list(record.get(key)) for key in keys] for number, record in records.items()}
        return _create_table(path, 1, keys, rows)
    grid = _read_workbook(path, match_header) if suffix in WORKBOOK_SUFFIXES else _read_csv(path, match_header)
    (match_count, has_several_columns), header_row, header = _find_header(grid, match_header)
    names_image = any(cell.casefold().endswith(IMAGE_SUFFIXES) for cell in header)
    if header and not match_count and (names_image or not has_several_columns):
        hint = "" if has_several_columns else " Separate the columns with commas, semicolons or tabs, not with spaces."
        raise ValueError(
            f"{path}, row {header_row}: the table has no header. Add a first row that names every column, such as"
            f" 'file,label' or 'patient,file,label,source'.{hint}"
        )
    return _create_table(path, header_row, header, dict(enumerate(grid[header_row:], header_row + 1)))


def read_text(path: Path) -> str:
    """Decode by the byte-order mark, else as UTF-8, else as Windows-1252, which Excel's "CSV" uses."""
    from bs4 import UnicodeDammit  # slow to import, and the app starts without it

    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a readable gzip file: {error}") from None
    content = content or b"\n"  # UnicodeDammit logs empty input as undecodable
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _find_header(grid: Iterable[Sequence[object]], match_header: HeaderMatcher) -> _Header:
    rows = ((number, list(map(normalize_cell, cells))) for number, cells in enumerate(grid, 1))
    headers = [
        _Header((sum(match_header(cells)), sum(map(bool, cells)) > 1), number, cells)
        for number, cells in islice((row for row in rows if any(row[1])), _HEADER_SEARCH_ROWS)
    ]
    return max(headers, key=lambda header: header.score, default=_Header((-1, False), 0, []))


def _create_table(path: Path, header_row: int, header: list[str], rows: Mapping[int, Sequence[object]]) -> TextTable:
    if not header:
        raise ValueError(f"{path} is empty")
    width = len(header)
    values: list[object] = []
    for number, row in rows.items():
        if len(row) != width:
            if any(map(normalize_cell, row[width:])):
                raise ValueError(
                    f"{path}, row {number}: the row has {len(row)} cells and the header {width}."
                    " Put quotes around a cell that contains the separator."
                )
            row = [*row[:width], *[""] * (width - len(row))]
        values += row
    texts = _normalize_cells(values)
    is_filled = texts.ne("").to_numpy().reshape(-1, width).any(1)
    is_header = np.all([texts.array[position::width] == name for position, name in enumerate(header)], 0)
    if not len(kept := np.flatnonzero(is_filled & ~is_header)):
        raise ValueError(f"{path} must have rows below its header, and has none")
    columns = {position: texts.array[kept * width + position] for position in range(width)}
    return TextTable(path, header_row, header, pd.DataFrame(columns, np.fromiter(rows, int)[kept]))


def _normalize_cells(values: list[object]) -> pd.Series:
    """`normalize_cell` for each value. Text skips the call where it cannot change, and shares it where it repeats."""
    if set(map(type, values)) != {str}:
        return pd.Series(list(map(normalize_cell, values)), dtype=str)
    cells = pd.Series(values, dtype=str)
    texts = cells[may_change := cells.str.contains(r"[^ -~]|^ | $|  |\.0+$")]
    if changes := {text: new for text in texts.unique() if (new := normalize_cell(text)) != text}:
        cells[may_change] = [changes.get(text, text) for text in texts.tolist()]
    return cells


def _read_csv(path: Path, match_header: HeaderMatcher) -> Sequence[Sequence[object]]:
    # `pandas.read_csv` pads short rows, after which an unnamed column and an unquoted separator look alike.
    text = f"{read_text(path)}\n{_END_MARKER}"

    def parse_rows(separator: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)

    try:
        best_separator = max(",;\t|", key=lambda separator: _find_header(parse_rows(separator), match_header).score)
        rows = list(parse_rows(best_separator))
    except csv.Error as error:
        raise ValueError(f"{path} is not readable as CSV: {error}. Look for a quote that is never closed.") from None
    if rows[-1] != [_END_MARKER]:
        raise ValueError(f"{path}, row {len(rows)}: a quote is opened and never closed")
    return rows


def _read_workbook(path: Path, match_header: HeaderMatcher) -> Sequence[Sequence[object]]:
    # `pandas.read_excel` does not fill merged cells. Calamine cannot read them in .ods.
    has_merges = path.suffix.lower() != ".ods"
    grids = {}
    try:
        with CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes())) as workbook:
            for name in workbook.sheet_names:
                worksheet = workbook.get_sheet_by_name(name, load_merged_cells=has_merges)
                grid = grids[name] = worksheet.to_python(skip_empty_area=False)
                for (top, left), (bottom, _) in worksheet.merged_cell_ranges if has_merges else ():
                    for row in grid[top + 1 : bottom + 1]:
                        row[left : left + 1] = grid[top][left : left + 1]
    except CalamineError as error:
        raise ValueError(f"{path} is not a readable workbook ({error}). Save it again, with no password.") from None
    headers = {name: _find_header(grid, match_header) for name, grid in grids.items()}
    complete = [repr(name) for name, header in headers.items() if all(match_header(header.cells))]
    if len(complete) > 1:
        names = " and ".join(complete)
        raise ValueError(f"{path}: the worksheets {names} each have files and labels. Keep one, or join them.")
    return grids[max(headers, key=lambda name: headers[name].score)] if grids else []


def _read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    # `pandas.read_json` does not report the line of an error.
    for number, line in enumerate(io.StringIO(read_text(path), newline=None), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, row {number}: the line is not valid JSON: {error.msg}") from None
        if not isinstance(record, dict):
            raise ValueError(f"{path}, row {number}: the line must be a JSON object, got {type(record).__name__}")
        yield number, record


def _read_parquet_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        return enumerate(pq.read_table(path).to_pylist(), 1)
    except pa.ArrowException as error:
        raise ValueError(f"{path} is not a readable table: {error}") from None


def join_list(value: object) -> object:
    """A list of findings as `A|B`. An empty list has no finding."""
    return "|".join(map(normalize_cell, value)) or NORMAL if isinstance(value, list) else value


def normalize_header(header: str) -> str:
    return "".join(filter(str.isalnum, header.casefold()))


def format_header(header: Sequence[str]) -> str:
    return ", ".join(repr(name) for name in header if name)


def is_missing(cells: pd.Series) -> pd.Series:
    return cells.str.lower().isin(MISSING_VALUES)
