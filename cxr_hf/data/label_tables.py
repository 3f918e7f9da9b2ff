"""Finds the columns of a label table by header, and parses its rows into examples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from . import findings
from .attributes import ATTRIBUTE_PREFIX, find_attribute_columns
from .config import NO_COLUMN, ColumnMapping, UncertainLabels
from .examples import FINDING_PREFIX, NO_SOURCE, NO_SPLIT, SPLITS, TEXT_FIELDS, Example, parse_split_name
from .labels import MISSING_VALUES, normalize_label
from .tables import TextTable, format_header, is_missing, normalize_header, read_table

_MISSING_PATIENTS = {*MISSING_VALUES, "-", "none", "unknown"}
_MAX_NAMED_COHORTS = 10  # distinct values of a `group` column, such as "case" and "control"
_MAX_NUMBERED_COHORTS = 3  # the same, such as 0 and 1

TRUTH_HEADERS = (
    *("truth", "groundtruth", "groundtruthlabel", "gt", "gtlabel", "true", "truelabel", "trueclass", "truediagnosis"),
    *("labeltrue", "ytrue", "actual", "actuallabel", "actualclass", "goldstandard", "referencestandard"),
)
# The normalized headers of each role, in tiers. A tier applies only if no earlier one matches.
_HEADER_TIERS = {
    "file": (
        "file files filename filenames filepath path image images imagename imagefile imagefilename imagepath"
        " img imgname imgpath picture dicompath",
        "imageid imgid imageindex fileid xray dicom dicomid",
        "id name",
    ),
    "label": (
        "label labels class classname classlabel diagnosis finding findings findinglabel findinglabels "
        + " ".join(TRUTH_HEADERS),
        "category target condition disease pathology dx",
    ),
    "patient": (
        "patientid patientno patientnumber patientcode subjectid personid participantid pid mrn",
        "patient subject person participant",
        "caseid patientname",
    ),
    "source": ("source", "site hospital institution centre center"),
    "split": ("split", "subset partition"),
    "view": ("frontallateral", "viewposition", "view", "projection"),
}
# A table with one of these columns has a row for each annotation, and so several rows for an image.
_READER_HEADERS = ("radid", "radiologist", "radiologistid", "reader", "readerid", "annotator", "annotatorid", "rater")
_BOX_HEADERS = ("xmin", "bbox", "bboxx", "x1")
_LATERAL_VIEW = r"(?i)^(?:l|ll|rl|lat)$|lateral"
_CHEXPERT_PATIENT = r"(patient\d+)[/\\]study\d+[/\\]"
LABEL_HEADERS = " ".join(_HEADER_TIERS["label"]).split()
_REQUIRED_ROLES = ("file", "label")


def is_stored_table(header: Sequence[str]) -> bool:
    """Whether the table has the columns of splits.csv, in which `label` is the true label and `group` a patient."""
    return {"id", "label", "source", "group"} <= set(map(normalize_header, header))


def is_predict_output(header: Sequence[str]) -> bool:
    """Whether `cxr predict` wrote the table, so that its `label` is the prediction. Columns may have been added."""
    keys = set(map(normalize_header, header))
    return {"file", "status", "label", "uncertain"} <= keys and not is_stored_table(header)


def match_columns(header: Sequence[str], role: str, columns: ColumnMapping) -> list[int]:
    """The positions of the columns that match `role` equally well."""
    keys = list(map(normalize_header, header))
    if requested := normalize_header(columns.get_header(role)):
        tiers = [requested]
    else:
        tiers = list(_HEADER_TIERS[role])
        if role == "patient" and "split" in keys:  # as in splits.csv; without a split, it may be "control"
            tiers.append("group")
        if role == "label" and is_predict_output(header):
            keys[keys.index("label")] = ""
    for tier in tiers:
        if positions := [position for position, key in enumerate(keys) if key in tier.split()]:
            return positions
    return []


def find_columns(header: Sequence[str], roles: Iterable[str], columns: ColumnMapping, location: str) -> dict[str, int]:
    """The position of each of `roles` that has a column.

    Raises:
        ValueError: If several columns match a role, or none matches a required or requested one.
    """
    positions = {}
    for role in roles:
        matches, requested = match_columns(header, role, columns), columns.get_header(role)
        if len(matches) > 1:
            names = " and ".join(repr(header[position]) for position in matches)
            raise ValueError(f"{location}: {names} could each be the {role} column. Name one with --{role}-column.")
        if matches:
            positions[role] = matches[0]
        elif role == "label" and not requested and is_predict_output(header):
            raise ValueError(
                f"{location}: `cxr predict` wrote this table, so 'label' holds predictions. Add the true labels in a"
                f" column headed 'truth', or name one of {format_header(header)} with --label-column."
            )
        elif role in _REQUIRED_ROLES or requested.casefold() not in ("", NO_COLUMN):
            raise ValueError(
                f"{location}: there must be a {role} column, headed for example {requested or role!r}, and the columns"
                f" are {format_header(header)}. Name it with --{role}-column."
            )
    return positions


def has_patient_ids(name: str, cells: pd.Series, header: Sequence[str], location: str) -> bool:
    """Whether the detected patient column `name` identifies patients, and not cohorts.

    Raises:
        ValueError: If a `group` column could be either.
    """
    if normalize_header(name) != "group":
        return True
    values = cells.str.casefold()
    values = values[~values.isin(_MISSING_PATIENTS)]
    if values.is_unique:
        return True
    if not values.str.contains(r"\d").any():
        return values.nunique() > _MAX_NAMED_COHORTS
    if values.nunique() <= _MAX_NUMBERED_COHORTS and not is_stored_table(header):
        raise ValueError(
            f"{location}: {name!r} has {values.nunique()} distinct value(s), which could be patients or cohorts."
            f" Pass --patient-column {name} or --patient-column none."
        )
    return True


def read_label_table(path: Path, columns: ColumnMapping, attribute_names: Sequence[str] = ()) -> TextTable:
    def match_header(header: list[str]) -> list[bool]:
        has_findings = sum(map(findings.is_common_finding, header)) > 1
        has_labels = has_findings or bool(match_columns(header, "label", columns))
        return [
            match or is_predict_output(header) for match in (bool(match_columns(header, "file", columns)), has_labels)
        ]

    return replace(read_table(path, match_header), attribute_names=attribute_names)


def find_finding_columns(table: TextTable, columns: ColumnMapping) -> list[int]:
    """The position of each finding's column, if the table has two or more of them in place of a label column.

    Raises:
        ValueError: If `columns.label_column` lists a header that the table lacks, or a subgroup attribute's column
            could also be a finding.
    """
    if match_columns(table.header, "label", columns) or is_predict_output(table.header):
        return []
    if columns.label_column:
        mappings = [
            ColumnMapping(label_column=name.strip()) for name in columns.label_column.split(",") if name.strip()
        ]
        return [find_columns(table.header, ["label"], mapping, table.location)["label"] for mapping in mappings]
    used = {position for role in _HEADER_TIERS for position in match_columns(table.header, role, columns)}
    positions = [
        position
        for position, name in enumerate(table.header)
        if position not in used
        and normalize_header(name) not in (*_READER_HEADERS, *_BOX_HEADERS)
        and findings.is_finding_column(name, table.cells[position])
    ]
    common = [position for position, name in enumerate(table.header) if findings.is_common_finding(name)]
    positions = sorted({*positions, *common} - used) if len(positions) > 1 else []
    for position in find_attribute_columns(table.header, table.attribute_names).values():
        if position in positions and not findings.is_finding_header(name := table.header[position]):
            raise ValueError(
                f"{table.location}: --by names {name!r}, whose values could also be a finding's, which makes an image"
                " abnormal. List the columns that are findings: --label-column 'A,B'."
            )
    return positions


def parse_label_table(table: TextTable, columns: ColumnMapping, known_labels: Iterable[str] = ()) -> pd.DataFrame:
    """The text fields of `Example`, `is_lateral`, and any `finding_<name>` and `attribute_<name>`, by row number.

    `id` is the file as the table names it. For `known_labels`, see `findings.expand_label_lists`.
    """
    return parse_label_tables([table], columns, known_labels)[0]


def parse_label_tables(
    tables: Sequence[TextTable], columns: ColumnMapping, known_labels: Iterable[str] = ()
) -> list[pd.DataFrame]:
    """`parse_label_table` for the tables of one dataset, whose lists share one set of findings."""
    rows = pd.concat([_parse_rows(table, columns) for table in tables], keys=range(len(tables)))
    if findings.select_findings(rows).empty:
        rows = findings.expand_label_lists(rows, known_labels)
    return [rows.loc[key] for key in range(len(tables))]


def _parse_rows(table: TextTable, columns: ColumnMapping) -> pd.DataFrame:
    table = _drop_repeated_headers(table, columns)
    finding_positions = find_finding_columns(table, columns)
    roles = [role for role in _HEADER_TIERS if role != "label" or not finding_positions]
    positions = find_columns(table.header, roles, columns, table.location)
    cells = pd.DataFrame({role: table.cells[position] for role, position in positions.items()})
    cells = cells[[role for role in positions if role in _REQUIRED_ROLES or cells[role].ne("").any()]]
    is_detected = "patient" in cells and not columns.patient_column
    if is_detected and not has_patient_ids(
        table.header[positions["patient"]], cells["patient"], table.header, table.location
    ):
        cells = cells.drop(columns="patient")
    if "patient" not in cells and not columns.patient_column:
        cells["patient"] = cells["file"].str.extract(_CHEXPERT_PATIENT, expand=False).fillna("")
    rows = normalize_rows(cells.rename(columns={"file": "id"}), table.path)
    for name, position in find_attribute_columns(table.header, table.attribute_names).items():
        rows[ATTRIBUTE_PREFIX + name] = table.cells[position].array
    return _add_findings(rows, table, finding_positions, columns.uncertain_labels)


def _add_findings(
    rows: pd.DataFrame, table: TextTable, finding_positions: list[int], uncertain: UncertainLabels
) -> pd.DataFrame:
    """Add the findings that are in columns of their own or in annotation rows, which are merged by image."""
    readers, boxes = table.get_column(*_READER_HEADERS), table.get_column(*_BOX_HEADERS)
    has_annotations = readers is not None or boxes is not None
    if finding_positions:
        matrix = _encode_columns(table, finding_positions)
    elif has_annotations and rows[rows["label"].ne("")].groupby("id")["label"].nunique().gt(1).any():
        matrix = findings.encode_lists(rows["label"])
    elif positions := _find_prefixed_columns(table):
        return findings.assign_findings(rows, _encode_columns(table, positions))
    else:
        return rows
    if not has_annotations:
        return findings.assign_targets(rows, matrix, uncertain)
    matrix = findings.merge_readers(matrix, rows["id"], rows["id"] if readers is None else readers)
    return findings.assign_targets(rows, matrix, uncertain).drop_duplicates()


def _drop_repeated_headers(table: TextTable, columns: ColumnMapping) -> TextTable:
    """Concatenated tables may repeat the header in another spelling."""
    rows = table.cells
    positions = [position for role in _REQUIRED_ROLES for position in match_columns(table.header, role, columns)]
    for position in reversed(positions):
        key = normalize_header(table.header[position])
        rows = rows[rows[position].isin([cell for cell in rows[position].unique() if normalize_header(cell) == key])]
    if positions and len(rows) == len(table.cells):
        raise ValueError(f"{table.path} must have rows below its header, and has none")
    return replace(table, cells=table.cells.drop(rows.index)) if positions else table


def _find_prefixed_columns(table: TextTable) -> list[int]:
    """The `finding_<name>` columns beside a label column, as in splits.csv, unless they hold probabilities."""
    positions = [position for position, name in enumerate(table.header) if name.startswith(FINDING_PREFIX)]
    is_binary = table.cells[positions].isin(["1", "0", ""]).all(axis=None)
    return positions if is_binary and not is_predict_output(table.header) else []


def _encode_columns(table: TextTable, positions: list[int]) -> pd.DataFrame:
    headers = [table.header[position] for position in positions]
    return findings.encode_columns(table.cells[positions].set_axis(headers, axis=1), table.path)


def normalize_rows(cells: pd.DataFrame, path: Path) -> pd.DataFrame:
    """The text fields of `Example` and `is_lateral`, from some of them and `view`. A missing label becomes ""."""
    rows = cells.reindex(columns=TEXT_FIELDS, fill_value="")
    labels, splits = rows["label"].mask(is_missing(rows["label"]), ""), rows["split"].map(parse_split_name)
    is_invalid = splits.eq("") & rows["split"].ne(NO_SPLIT) & (labels.ne("") | ("label" not in cells))
    if "split" in cells and is_invalid.any():
        number = is_invalid.idxmax()
        raise ValueError(
            f"{path}, row {number}: the split must be one of {', '.join(SPLITS)}, got {rows['split'][number]!r}."
            " Correct it, or ignore the column with --split-column none."
        )
    sources = rows["source"].replace("", "unknown" if "source" in cells else NO_SOURCE)
    patients = rows["patient"].map(_normalize_patient)
    is_lateral = cells["view"].str.contains(_LATERAL_VIEW) if "view" in cells else False
    return rows.assign(label=labels, source=sources, patient=patients, split=splits, is_lateral=is_lateral)


def _normalize_patient(cell: str) -> str:
    """A spreadsheet drops leading zeros from some cells and keeps them in others."""
    return "" if cell.casefold() in _MISSING_PATIENTS else cell.casefold().lstrip("0") or "0"


def create_examples(rows: pd.DataFrame) -> list[Example]:
    """`rows` has the text fields of `Example`, and may have `abnormal`, `finding_<name>` and `attribute_<name>`."""
    matrix = findings.select_findings(rows).fillna(-1)
    patterns, names = list(map(tuple, matrix.to_numpy(int).tolist())), matrix.columns.tolist()
    # Equal rows share one mapping.
    targets = {row: {name: float(x) for name, x in zip(names, row, strict=True) if x >= 0} for row in set(patterns)}
    abnormal = rows["abnormal"].tolist() if "abnormal" in rows else [math.nan] * len(rows)
    texts = (rows[name].tolist() for name in TEXT_FIELDS)
    cells = rows.filter(regex=f"^{ATTRIBUTE_PREFIX}").rename(columns=lambda name: name.removeprefix(ATTRIBUTE_PREFIX))
    attributes = cells.fillna("").to_dict("records") or [{}] * len(rows)
    return list(map(Example, *texts, map(targets.get, patterns), abnormal, attributes, strict=True))


def validate_repeated_rows(files: pd.Series, values: pd.DataFrame, path: Path) -> None:
    """Raise ValueError if two rows have equal `files` and different `values`."""
    is_conflict = files.duplicated() & ~pd.concat([files, values], axis=1, ignore_index=True).duplicated()
    if is_conflict.any():
        second = is_conflict.idxmax()
        first = files.eq(files[second]).idxmax()
        column = values.loc[first].ne(values.loc[second]).idxmax()
        raise ValueError(
            f"{path}, rows {first} and {second}: {files[second]!r} is repeated with a different {column}. Keep one."
        )


def drop_repeated_labels(rows: pd.DataFrame, path: Path) -> tuple[pd.DataFrame, list[str]]:
    """The first row for each `id`, and the `id` of each later row. Raises ValueError if they disagree."""
    repeats = rows[rows["id"].duplicated(keep=False)]
    values = repeats.drop(columns="id").assign(label=repeats["label"].map(normalize_label))
    values = values.map(lambda value: str(value).casefold()).rename(columns={"is_lateral": "view"})
    validate_repeated_rows(repeats["id"], values, path)
    return rows.drop_duplicates("id"), rows.loc[rows["id"].duplicated(), "id"].tolist()
