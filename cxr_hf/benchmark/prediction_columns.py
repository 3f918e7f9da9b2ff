"""Finds and parses the columns of anyone's prediction table: true and predicted labels, and probabilities.

A column's role follows from its header and its kind of values, never from the accuracy that it would give.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ..data import label_tables, tables
from ..data.config import NO_COLUMN, ColumnMapping
from ..data.examples import FINDING_PREFIX
from ..data.findings import is_finding_column
from ..data.label_tables import TRUTH_HEADERS, match_columns
from ..data.labels import MISSING_VALUES, build_label_map, match_findings, normalize_finding
from ..data.tables import TextTable, is_missing, normalize_header
from ..utils.text import unescape_formula
from .records import FINDING_COLUMN_PREFIXES, THRESHOLD_PREFIX

_DETECTED_COLUMNS = ColumnMapping()
_PREDICTION_HEADERS = (
    *("prediction", "predictions", "predicted", "pred", "preds", "predictedlabel", "predictedclass", "predlabel"),
    *("predclass", "labelpred", "ypred", "predicteddiagnosis", "modelprediction", "answer", "called"),
)
_NON_PREDICTION_HEADERS = {*TRUTH_HEADERS, "target"}
_AFFIX = r"(?:probabilities|probability|probas?|probs?|confidence|conf|score|softmax|pred|pr|p)"
_PROBABILITY_HEADER = re.compile(
    rf"{_AFFIX} ?[(\[](.+)[)\]]|{_AFFIX}(?: of |[ _.:-]+)(.+)|(.+?)[ _.:(-]+(?:{_AFFIX}|%)\)?", re.IGNORECASE
)
_ROUNDING_TOLERANCE = 0.0051  # for each probability, when written with two decimals
_MAX_OUTLIER_FRACTION = 0.01  # of the rows
_MAX_DISTINCT_VALUES = 1000  # two columns with more hold names or measurements
_STATUSES = {"refused": "refused", "error": "error", "unreadable": "error", "missing": "missing"}
_EMPTY_VALUES = {"-", "none", *MISSING_VALUES}
# Excel saves booleans in the language of its interface.
_TRUE_VALUES = {"true", "t", "yes", "y", "1", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"}
_FALSE_VALUES = {"false", "f", "no", "n", "0", "falsch", "faux", "falso", "onwaar", *_EMPTY_VALUES}


@dataclass(frozen=True)
class PredictionColumns:
    """A parsed prediction table. The frames are indexed by row number.

    Attributes:
        rows: `id`, `patient`, `source`, `y_pred`, `uncertain`, and `status`, which is "" unless the row is a failure.
        probabilities: A column for each label, or none. NaN in a row that has none.
        findings: The probability of each true finding that has a column, or NaN.
        thresholds: The same columns as `findings`. NaN for a finding that has no threshold.
        prediction_header: The header of `y_pred`, or "" if the table has no such column.
        may_be_truth: Whether that header, such as `label`, is also usual for the true label.
        is_own_format: Whether this package wrote the table.
    """

    path: Path
    rows: pd.DataFrame
    probabilities: pd.DataFrame
    findings: pd.DataFrame
    thresholds: pd.DataFrame
    prediction_header: str
    may_be_truth: bool
    is_own_format: bool


def find_truth_header(table: TextTable, columns: ColumnMapping, prediction_column: str) -> str:
    """The header of the true labels. `prediction_column` is a header that is known to hold predictions, or "".

    Raises:
        ValueError: If no column matches, or two do.
    """
    header, prediction_key = table.header, normalize_header(prediction_column)
    if not columns.label_column:
        header = ["" if normalize_header(name) == prediction_key else name for name in header]
    position = label_tables.find_columns(header, ["label"], columns, table.location)["label"]
    if not columns.label_column and normalize_header(header[position]) not in TRUTH_HEADERS:
        excluded_keys = {key for key in map(normalize_header, header) if re.search("pred|model", key)}
        excluded_keys |= {*_PREDICTION_HEADERS, prediction_key}
        if label_tables.is_predict_output(table.header):
            excluded_keys.add("label")
        _validate_only_label_column(table, position, excluded_keys, "true", "--label-column")
    return header[position]


def read_prediction_columns(
    path: Path,
    labels: Collection[str],
    true_findings: Collection[str],
    columns: ColumnMapping,
    prediction_column: str = "",
    truth_header: str | None = None,
) -> PredictionColumns:
    """Read a table with a file column, and any of predicted labels, their probabilities and those of findings.

    Args:
        labels: The labels that a probability column may be named after, besides the predicted ones. They are also
            the findings if there is no true finding, and the table has no label's prediction or probability.
        prediction_column: The value of `--answer-column`.
        truth_header: None unless the targets are read from this same table. Then the header of the true labels, or ""
            if there is a column for each finding.
    """
    has_targets, truth_header = truth_header is not None, truth_header or ""

    def match_role(header: list[str], role: str) -> list[int]:
        return match_columns(header, role, columns) or match_columns(header, role, _DETECTED_COLUMNS)

    def match_header(header: list[str]) -> list[bool]:
        predictions, _ = _match_predictions(header, prediction_column, "")
        has_labels = bool(predictions or match_columns(header, "label", _DETECTED_COLUMNS))
        has_probabilities = any(has_label(labels, _parse_label(name, labels)) for name in header)
        return [bool(match_role(header, "file")), has_labels or has_probabilities]

    table = tables.read_table(path, match_header)
    header, location, names = table.header, table.location, tables.format_header(table.header)
    keys, files = list(map(normalize_header, header)), match_role(header, "file")
    predictions, may_be_truth = _match_predictions(header, prediction_column, truth_header)
    if len(files) != 1:
        raise ValueError(f"{location}: there must be one file column, headed for example 'file', among {names}")
    if truth_header and normalize_header(prediction_column) == normalize_header(truth_header):
        raise ValueError(f"{location}: {truth_header!r} cannot hold both the predicted and the true labels")
    if len(predictions) > 1 or (not predictions and prediction_column.casefold() not in ("", NO_COLUMN)):
        raise ValueError(f"{location}: there must be one prediction column among {names}. Use --answer-column.")

    positions = {"id": files[0]}
    if predictions:
        positions["label"] = predictions[0]
    for role in ("patient", "source"):
        if columns.get_header(role).casefold() != NO_COLUMN and len(matches := match_role(header, role)) == 1:
            positions[role] = matches[0]
    cells = pd.DataFrame({role: table.cells[position].map(unescape_formula) for role, position in positions.items()})
    is_detected = "patient" in cells and not columns.patient_column
    if is_detected and not label_tables.has_patient_ids(
        header[positions["patient"]], cells["patient"], header, location
    ):
        cells = cells.drop(columns="patient")
    rows = (
        label_tables.normalize_rows(cells, path).rename(columns={"label": "y_pred"}).assign(status="", uncertain=False)
    )

    # The first `status` and `uncertain` columns only: a second one holds the probability of a label with that name.
    if "status" in keys:
        positions["status"] = keys.index("status")
        rows["status"] = table.cells[positions["status"]].str.lower().map(_STATUSES).fillna("")
    if keys.count("uncertain") > has_label(labels, "uncertain"):
        positions["uncertain"] = keys.index("uncertain")
        rows["uncertain"] = _parse_booleans(table, positions["uncertain"])

    is_own_format = label_tables.is_predict_output(header) or label_tables.is_stored_table(header)
    used = {position for role, position in positions.items() if role not in ("patient", "source")}
    for role in ("patient", "source", "split") if is_own_format else ("patient", "source", "split", "label"):
        used.update(match_columns(header, role, _DETECTED_COLUMNS))
    truth_keys = {*TRUTH_HEADERS, normalize_header(truth_header)}
    used.update(i for i, key in enumerate(keys) if key in truth_keys and not has_label(labels, header[i]))
    unused = [position for position in range(len(header)) if position not in used]
    labels = {*labels, *rows["y_pred"].unique()} - {""}
    if has_targets and true_findings and not is_own_format:
        unused = [position for position in unused if not is_finding_column(header[position], table.cells[position])]
    finding_positions = _match_findings(header, unused, true_findings, is_own_format)
    if not (true_findings or predictions or any(has_label(labels, _parse_label(header[i], labels)) for i in unused)):
        finding_positions = _match_findings(header, unused, list(map(normalize_finding, labels)), requires_prefix=True)
    findings, thresholds = _parse_findings(table, finding_positions)
    unused = [
        position
        for position in unused
        if position not in finding_positions.values()
        and (has_label(labels, header[position]) or not header[position].casefold().startswith(FINDING_COLUMN_PREFIXES))
    ]
    probabilities = _parse_probabilities(table, unused, labels)
    if not predictions and not probabilities and findings.empty:
        examples = sorted(labels)[:1] + [FINDING_PREFIX + name for name in sorted(true_findings)[:1]]
        raise ValueError(
            f"{location}: there must be a prediction column, headed for example 'prediction', or a probability column"
            f" for each label or finding, headed for example {' or '.join(map(repr, examples))}."
            f" The columns are {names}."
        )
    if may_be_truth and not probabilities:
        excluded_keys = {*_NON_PREDICTION_HEADERS, normalize_header(truth_header)} - {""}
        _validate_only_label_column(table, predictions[0], excluded_keys, "predicted", "--answer-column")
    prediction_header = header[predictions[0]] if predictions else ""
    return PredictionColumns(
        path,
        rows,
        pd.DataFrame(probabilities, rows.index),
        findings,
        thresholds,
        prediction_header,
        may_be_truth,
        is_own_format,
    )


def has_label(labels: Collection[str], name: str) -> bool:
    """Whether `name` is one of `labels` in any spelling."""
    label_map = build_label_map([name, *labels])
    return any(label_map[name] == label_map[label] for label in labels)


def _match_predictions(header: list[str], requested: str, truth_header: str) -> tuple[list[int], bool]:
    """The columns that could hold the predicted label, and whether their header is also usual for the true label."""
    keys, truth_key = list(map(normalize_header, header)), normalize_header(truth_header)

    def find_positions(names: Collection[str]) -> list[int]:
        return [position for position, key in enumerate(keys) if key and key in names and key != truth_key]

    if requested:
        return find_positions([normalize_header(requested)]), False
    if (positions := find_positions(_PREDICTION_HEADERS)) or label_tables.is_stored_table(header):
        return positions, False
    if label_tables.is_predict_output(header):
        return find_positions(["label"])[:1], False
    label_keys = {keys[position] for position in match_columns(header, "label", _DETECTED_COLUMNS)}
    positions = find_positions(label_keys - _NON_PREDICTION_HEADERS)
    return positions, bool(positions)


def _match_findings(
    header: list[str], positions: list[int], true_findings: Collection[str], requires_prefix: bool
) -> dict[str, int]:
    """The position of the probabilities of each of `true_findings` that has a column among `positions`.

    Without the prefix, two columns must match, because one such as `pneumonia` may belong to a label.
    """
    names = {i: header[i][len(FINDING_PREFIX) :] for i in positions if header[i].casefold().startswith(FINDING_PREFIX)}
    min_count = 1 if names or requires_prefix else 2
    if min_count == 2:
        names = {position: _parse_label(header[position], true_findings) for position in positions}
    names = {position: normalize_finding(name) for position, name in names.items()}
    true_names = match_findings(names.values(), true_findings)
    matches: dict[str, int] = {}
    for position, name in names.items():
        if true_names[name] in true_findings and matches.setdefault(name, position) != position:
            raise ValueError(f"{header[position]!r} is a second probability column for the finding {name!r}")
    return matches if len(matches) >= min_count else {}


def _parse_findings(table: TextTable, positions: Mapping[str, int]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The scores and the thresholds by finding. Scores from 0 to 100 that regularly exceed 1 are percentages.

    An empty column is a finding that the model does not predict, unless every column is empty.
    """

    def is_regular(mask: pd.DataFrame) -> bool:
        """An outlier, such as a row of totals, must not change the scale of the other rows."""
        return bool(mask.any(axis=1).sum() > max(1, _MAX_OUTLIER_FRACTION * len(mask)))

    keys = list(map(normalize_finding, table.header))
    threshold_positions = {name: keys.index(key) for name in positions if (key := THRESHOLD_PREFIX + name) in keys}
    probabilities, thresholds = (
        pd.DataFrame({name: _parse_scores(table, position) for name, position in each.items()}, table.cells.index)
        for each in (positions, threshold_positions)
    )
    if probabilities.notna().any(axis=None):
        probabilities = probabilities.dropna(axis=1, how="all")
    is_unbounded = probabilities.lt(0).any(axis=None) or is_regular(probabilities.gt(100))  # such as logits
    scale = 100 if is_regular(probabilities.gt(1)) and not is_unbounded else 1
    return probabilities / scale, thresholds.reindex(columns=probabilities.columns) / scale


def _validate_only_label_column(
    table: TextTable, position: int, excluded_keys: Collection[str], kind: str, option: str
) -> None:
    """Raise ValueError if another column holds the labels of the column at `position`, and differs in some row."""
    for other_position, name in enumerate(table.header):
        if other_position == position or normalize_header(name) in excluded_keys:
            continue
        cells, other_cells = table.cells[position], table.cells[other_position]
        is_filled = ~is_missing(cells) & ~is_missing(other_cells)
        cells, other_cells = cells[is_filled], other_cells[is_filled]
        values = pd.concat([cells, other_cells]).unique()
        if not 0 < len(values) <= _MAX_DISTINCT_VALUES:
            continue
        label_map = build_label_map(values)
        labels, other_labels = cells.map(label_map), other_cells.map(label_map)
        is_label = other_labels.isin(labels.unique())
        if normalize_header(name) in label_tables.LABEL_HEADERS:
            holds_labels = is_label.any()
        else:  # any column may hold 0 and 1
            holds_labels = (is_label & ~other_cells.str.lstrip("-").str.isdigit()).mean() > 0.5
        if holds_labels and labels.ne(other_labels).any():
            raise ValueError(
                f"{table.location}: {table.header[position]!r} and {name!r} could each hold the {kind} labels."
                f" Name one with {option}."
            )


def _parse_booleans(table: TextTable, position: int) -> pd.Series:
    cells = table.cells[position]
    is_valid = cells.str.lower().isin(_TRUE_VALUES | _FALSE_VALUES)
    if not is_valid.all():
        number, name = is_valid.idxmin(), table.header[position]
        raise ValueError(f"{table.path}, row {number}: {name!r} must be true or false, got {cells[number]!r}")
    return cells.str.lower().isin(_TRUE_VALUES)


def _parse_label(header: str, labels: Collection[str]) -> str:
    """The label in a header such as `covid`, `p_covid`, `P(covid)` or `covid probability`."""
    match = _PROBABILITY_HEADER.fullmatch(header)
    return header if not match or has_label(labels, header) else next(filter(None, match.groups()))


def _parse_number(cell: str) -> float:
    """NaN for an empty cell, and infinity for one that is not a number. No probability has a thousands separator."""
    if cell.casefold() in _EMPTY_VALUES:
        return np.nan
    try:
        return float(cell.replace(",", ".").removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return np.inf


def _parse_numbers(table: TextTable, position: int) -> np.ndarray:
    """A column of probabilities or percentages. Raises ValueError for any other cell that is not empty."""
    values = _convert_cells(table.cells[position])
    _validate_cells(table, position, (values < 0) | (values > 100), "a probability from 0 to 1")
    return values


def _parse_scores(table: TextTable, position: int) -> np.ndarray:
    """A column of finite numbers. Raises ValueError for any other cell that is not empty."""
    values = _convert_cells(table.cells[position])
    _validate_cells(table, position, np.isinf(values), "a number")
    return values


def _convert_cells(cells: pd.Series) -> np.ndarray:
    try:
        return np.array(list(map(float, cells.tolist())))  # the usual case, and twice as fast
    except ValueError:
        return np.array(list(map(_parse_number, cells.tolist())))


def _validate_cells(table: TextTable, position: int, is_invalid: np.ndarray, expected: str) -> None:
    if is_invalid.any():
        number, header = table.cells.index[is_invalid.argmax()], table.header[position]
        raise ValueError(
            f"{table.path}, row {number}: {header!r} must be {expected}, got {table.cells[position][number]!r}"
        )


def _parse_probabilities(table: TextTable, positions: list[int], labels: Collection[str]) -> dict[str, np.ndarray]:
    """The probabilities by label. Empty if no column at `positions` is named after one of `labels`.

    Other numeric columns are labels too where they complete the sum: a model's label may never be the true one.
    """
    named: dict[str, np.ndarray] = {}
    others: dict[str, np.ndarray] = {}
    column_order = []
    for position in positions:
        header = unescape_formula(table.header[position])
        label = _parse_label(header, labels)
        column_order.append(label)
        if not has_label(labels, label):
            with suppress(ValueError):  # any other column may hold text
                if header and ((values := _parse_numbers(table, position)) > 0).any():
                    others[label] = values
        elif has_label(named, label):
            raise ValueError(f"{table.location}: {header!r} is a second probability column for {label!r}")
        else:
            named[label] = _parse_numbers(table, position)
    if all(np.isnan(values).all() for values in named.values()):
        return {}
    for total in (1, 100):
        extras = {label: values for label, values in others.items() if np.nanmax(values) <= total}
        candidates = [named, named | extras, *(named | {label: values} for label, values in extras.items())]
        candidates = [columns for columns in candidates if len(columns) > 1 and _sums_to(columns, total).all()]
        if candidates:
            errors = [np.nansum(np.abs(np.sum(list(columns.values()), 0) - total)) for columns in candidates]
            best = candidates[np.argmin(errors)]
            return {label: best[label] / total for label in column_order if label in best}
    if len(named) == 1 and np.nanmax(list(named.values())) <= 1:
        return named
    row = _sums_to(named, 1).argmin()
    actual = {label: "empty" if np.isnan(values[row]) else f"{values[row]:g}" for label, values in named.items()}
    raise ValueError(
        f"{table.path}, row {table.cells.index[row]}: the probabilities must add up to 1, got"
        f" {', '.join(map(' '.join, actual.items()))}. Give one for each of the model's labels (a softmax, not"
        f" logits), or remove those columns. Independent scores go under {FINDING_PREFIX}NAME."
    )


def _sums_to(columns: Mapping[str, np.ndarray], total: int) -> np.ndarray:
    """Whether each row sums to `total`, or is empty."""
    values = np.array(list(columns.values())) / total
    return (np.abs(values.sum(0) - 1) <= min(_ROUNDING_TOLERANCE * len(values), 0.1)) | np.isnan(values).all(0)
