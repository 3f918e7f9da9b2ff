"""Multi-label targets from lists of findings, from a column for each finding, or from several readers' annotations.

A matrix has a row for each table row and a column for each finding: 1, 0, -1 for uncertain, and NaN for unknown.
Its columns `normal` and `abnormal`, if any, are statements about the whole image, and only decide the label.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from ..models.labels import ABNORMAL, NORMAL
from .config import UncertainLabels
from .examples import FINDING_PREFIX
from .labels import MISSING_VALUES, UNKNOWN_LABEL_CODE, normalize_finding, normalize_label

_UNCERTAIN = -1.0
_UNCERTAIN_TARGETS = {"ignore": np.nan, "positive": 1.0, "negative": 0.0}
_CELL_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "y", "x", "present", "positive"), 1.0),
    **dict.fromkeys(("0", "false", "no", "n", "-", "absent", "negative"), 0.0),
    **dict.fromkeys(MISSING_VALUES, np.nan),
    **dict.fromkeys(("-1", "?", "uncertain"), _UNCERTAIN),
}
_COMMON_FINDINGS = {
    *(NORMAL, "atelectasis", "cardiomegaly", "consolidation", "edema", "effusion", "emphysema", "fibrosis", "fracture"),
    *("hernia", "infiltration", "lung_opacity", "mass", "nodule", "pleural_effusion", "pleural_thickening"),
    *("pneumonia", "pneumothorax", "tuberculosis"),
}
_NON_DISEASE_FINDINGS = ("support_devices", "support_device")
# A header with one of these words describes the patient, the acquisition or the dataset, even if its cells are 0 and 1.
_METADATA_WORDS = {
    *("id", "index", "unnamed", "sex", "gender", "male", "female", "age", "smoker", "follow", "followup", "view"),
    *("frontal", "lateral", "portable", "fold", "split", "train", "val", "valid", "validation", "test"),
    *("reviewed", "checked", "verified", "include", "included", "exclude", "excluded", "quality"),
}
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,'"]+)""")  # of a Python, NumPy or JSON list


def is_common_finding(name: str) -> bool:
    return _normalize_name(name) in _COMMON_FINDINGS


def is_finding_header(header: str) -> bool:
    """Whether `header` names a finding, whatever its column holds."""
    name = normalize_finding(header)
    return is_common_finding(header) or name in _NON_DISEASE_FINDINGS or name.startswith(FINDING_PREFIX)


def is_finding_column(header: str, cells: pd.Series) -> bool:
    """Whether most of the filled `cells` say present, absent or uncertain. Any other is then a typing error."""
    words = normalize_finding(header).split("_")
    if words in ([""], ["ap"], ["pa"], ["ap", "pa"]) or _METADATA_WORDS.intersection(words):
        return False
    counts = cells.value_counts().rename(_normalize_value).drop(list(MISSING_VALUES), errors="ignore")
    return bool(counts[counts.index.isin(_CELL_VALUES)].sum() > counts.sum() / 2)


def _normalize_value(cell: str) -> str:
    """A number in its shortest form, so that `1,0` and `1.0e+00` are `1`. Other text in lower case."""
    try:
        return f"{float(cell.replace(',', '.').replace('\u2212', '-')):g}"
    except ValueError:
        return cell.lower()


def encode_columns(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The matrix of `cells`, whose columns are headed by findings.

    An empty cell means not mentioned, and so absent, as in CheXpert. Under `finding_<name>`, it means unknown.

    Raises:
        ValueError: If a cell has another value, or two headers name one finding.
    """
    columns = {}
    for header, column in cells.items():
        name = _normalize_name(normalize_finding(header).removeprefix(FINDING_PREFIX))
        texts = column.map({cell: _normalize_value(cell) for cell in column.unique()})
        if name in columns:
            raise ValueError(f"{path}: two columns have the finding {header!r}. Keep one.")
        for number, text in column[~texts.isin(_CELL_VALUES)].head(1).items():
            raise ValueError(
                f"{path}, row {number}: the finding {header!r} must be 1, 0, -1 or empty, got {text!r}. If that column"
                " is not a finding, list those that are: --label-column 'A,B'."
            )
        columns[name] = texts.map(_CELL_VALUES).astype(float)
    matrix = pd.DataFrame(columns)
    if all(header.startswith(FINDING_PREFIX) for header in cells):
        return matrix
    # An empty row is unlabelled, unless the table has no other way to mark a normal image.
    is_unlabelled = matrix.isna().all(axis=1) & (NORMAL in matrix or matrix.eq(0).any(axis=None))
    return matrix.fillna(0).mask(is_unlabelled, axis=0)


def split_lists(labels: Collection[str]) -> dict[str, list[str]]:
    """The items of each of `labels`: `A|B`, `['A', 'B']`, or `A, B` and `A;B` of labels or of common findings."""
    texts = {label: _join_literal(label) for label in labels}
    single_names = {*map(normalize_finding, labels), *_COMMON_FINDINGS}
    for separator in "|;,":
        items = {label: list(filter(normalize_finding, text.split(separator))) for label, text in texts.items()}
        lists = [set(map(normalize_finding, names)) for names in items.values() if len(names) > 1]
        if any(separator == "|" or names <= single_names for names in lists):
            return items
    return {label: [text] if text else [] for label, text in texts.items()}


def _join_literal(label: str) -> str:
    """`['A', 'B']` as `A|B`."""
    if not (label.startswith("[") and label.endswith("]")):
        return label
    return "|".join(filter(None, ("".join(match).strip() for match in _LIST_ITEM.findall(label[1:-1]))))


def encode_lists(cells: pd.Series) -> pd.DataFrame:
    """The matrix of `cells`. A finding is absent from a row that does not list it. An empty cell is unknown."""
    items = split_lists(set(cells.unique()) - {"", UNKNOWN_LABEL_CODE})
    rows = [dict.fromkeys(map(_normalize_name, names), 1.0) for names in items.values()]
    matrix = pd.DataFrame(rows, index=list(items), dtype=float).fillna(0).drop(columns=NORMAL, errors="ignore")
    return matrix.reindex(cells).set_axis(cells.index)


def _normalize_name(name: str) -> str:
    name = normalize_finding(name)
    return NORMAL if name == "none" or normalize_label(name) == NORMAL else name


def expand_label_lists(rows: pd.DataFrame, known_labels: Iterable[str] = ()) -> pd.DataFrame:
    """`assign_targets` if `label` lists findings. A list among `known_labels` makes each list a class of its own."""
    items = split_lists(set(rows["label"].unique()) - {"", UNKNOWN_LABEL_CODE})
    lists = {label for label, names in items.items() if len(names) > 1}
    if not lists or not lists.isdisjoint(known_labels):
        return rows
    return assign_targets(rows, encode_lists(rows["label"]))


def merge_readers(matrix: pd.DataFrame, images: pd.Series, readers: pd.Series) -> pd.DataFrame:
    """Give each row its image's majority vote. A finding that only half of the readers or fewer mark is uncertain."""
    is_abnormal = matrix[_list_diseases(matrix)].max(axis=1)  # readers may agree on this and on no finding
    matrix = matrix.drop(columns=NORMAL, errors="ignore").assign(**{ABNORMAL: is_abnormal})
    marks = matrix.replace(_UNCERTAIN, 0.5).groupby([images.to_numpy(), readers.to_numpy()]).max()
    fractions = marks.groupby(level=0).mean()
    votes = fractions.mask(fractions > 0, _UNCERTAIN).mask(fractions > 0.5, 1.0)
    votes[NORMAL] = (fractions[ABNORMAL] < 0.5).astype(float).where(fractions[ABNORMAL].notna())
    return votes.reindex(images).set_axis(matrix.index)


def assign_targets(rows: pd.DataFrame, matrix: pd.DataFrame, uncertain: UncertainLabels = "ignore") -> pd.DataFrame:
    """`rows` with the columns `finding_<name>`, and with `label` as normal, abnormal, or "" if that is unknown."""
    matrix = matrix.replace(_UNCERTAIN, _UNCERTAIN_TARGETS[uncertain])
    diseases = matrix[_list_diseases(matrix)]
    # CheXpert's `No Finding` also excludes the diseases that have no column.
    is_normal = matrix[NORMAL].eq(1) if NORMAL in matrix else diseases.eq(0).all(axis=1) & matrix.notna().any(axis=1)
    labels = np.select([diseases.eq(1).any(axis=1), is_normal], [ABNORMAL, NORMAL], "")
    return assign_findings(rows, matrix).assign(label=labels)


def assign_findings(rows: pd.DataFrame, matrix: pd.DataFrame) -> pd.DataFrame:
    """`rows` with the columns `finding_<name>`."""
    findings = matrix.drop(columns=[NORMAL, ABNORMAL], errors="ignore").sort_index(axis=1)
    return pd.concat([rows, findings.add_prefix(FINDING_PREFIX)], axis=1)


def _list_diseases(matrix: pd.DataFrame) -> list[str]:
    return [name for name in matrix if name not in (NORMAL, *_NON_DISEASE_FINDINGS)]


def select_findings(rows: pd.DataFrame) -> pd.DataFrame:
    """The columns `finding_<name>`, by name."""
    return rows.filter(regex=f"^{FINDING_PREFIX}").rename(columns=lambda name: name.removeprefix(FINDING_PREFIX))


def has_target(rows: pd.DataFrame) -> pd.Series:
    """Whether each row has a label or a known finding."""
    return rows["label"].ne("") | select_findings(rows).notna().any(axis=1)
