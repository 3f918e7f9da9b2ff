"""Detects the layout of `--data`, including those of public datasets, and indexes it."""

import io
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path, PurePosixPath

import pandas as pd

from ..models.labels import COVID, NORMAL, PNEUMONIA
from ..utils.text import escape_control_characters
from .attributes import find_attribute_columns
from .config import ColumnMapping
from .directories import (
    ImageFiles,
    find_image_files,
    index_class_directories,
    index_label_tables,
    parse_kermany_patient,
)
from .downloads import is_cohen_table
from .examples import NO_SPLIT, TEST, TRAIN, DatasetIndex, Example, SkipCode, SkippedExample, parse_split_name
from .hub import resolve_dataset_directory
from .label_tables import match_columns, read_label_table
from .labels import build_label_map, find_unknown_labels, unify_spelling
from .parquet import index_parquet_files
from .tables import TextTable, read_text

# An importer yields each path of its dataset with an example, a reason to exclude it, or None to ignore it.
type ImportedPaths = Iterator[tuple[str, Example | str | None]]

_METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
# The image paths of a dataset that is published with label tables, and those tables' paths below its root.
_TABLE_LAYOUTS = {
    r"(?P<root>|.*?/)(images[^/]*/)*\d{8}_\d{3}\.\w+": ["Data_Entry_2017*.csv"],  # NIH ChestX-ray14
    r"(?P<root>.*/|)(train|valid)/patient\d+/study\d+/[^/]+": ["train.csv", "valid.csv"],  # CheXpert
    r"(?P<root>.*/|)files/p\d+/p\d+/s\d+/[^/]+": ["mimic-cxr-*-chexpert.csv*"],  # MIMIC-CXR
    # VinDr-CXR, on Kaggle (VinBigData) and on PhysioNet
    r"(?P<root>.*/|)(train|test)/[^/]+": ["train.csv", "*/image_labels_train.csv", "*/image_labels_test.csv"],
}
# The table, the column, and its value for an image without a row.
_MIMIC_IMAGE_COLUMNS = [
    ("mimic-cxr-*-metadata.csv*", "ViewPosition", ""),
    ("mimic-cxr-*-split.csv*", "split", NO_SPLIT),
]
_KERMANY_PATH = re.compile(r"(?P<root>.*/|)(?P<split>train|val|test)/(?P<label>[^/]+)/[^/]+")
_COHEN_FRONTAL_VIEWS = ("PA", "AP", "AP Supine")
_COHEN_LABELS = {"covid-19": COVID, "no finding": NORMAL, "pneumonia": PNEUMONIA}  # the first substring of `finding`
_RADIOGRAPHY_PATH = re.compile(
    r"(?P<root>.*/|)(?P<kind>COVID|Normal|Lung_Opacity|Viral Pneumonia)/(?P<part>images/|masks/|)"
    r"(?P=kind)-(?P<number>\d+)\.png"
)
_NORMAL_NUMBERS_FROM_KERMANY = range(63, 1404)
_FIRST_BIMCV_NUMBER = 1900
_BIMCV_GROUP_SIZE = 25  # one patient's images have close file numbers


def index_dataset(
    data: str | os.PathLike[str],
    labels_path: Path | None,
    columns: ColumnMapping,
    known_labels: Iterable[str] = (),
    attribute_names: Sequence[str] = (),
) -> DatasetIndex:
    """List every labelled file, with normalized labels. No image is decoded.

    Args:
        data: A directory, or a Hub dataset as `owner/name[:configuration][@revision]`.
        known_labels: Values that are classes even if they usually mean "unknown", or list several findings.
        attribute_names: The keys of `Example.attributes`.
    """
    if labels_path and not labels_path.is_file():
        raise ValueError(f"--labels must be a CSV, TSV or Excel file, and there is no file {labels_path}")
    root = resolve_dataset_directory(data)
    known_labels = list(known_labels)
    index = None if labels_path else index_parquet_files(root, columns, known_labels, attribute_names)
    index = index or _index_image_files(root, labels_path, columns, known_labels, attribute_names)

    labels = [escape_control_characters(example.label) for example in index.examples]
    label_map = build_label_map(labels)
    sources = unify_spelling([example.source for example in index.examples])
    examples = [
        replace(example, id=escape_control_characters(example.id), label=label_map[label], source=source)
        for example, label, source in zip(index.examples, labels, sources, strict=True)
    ]
    return _skip_labels(replace(index, examples=examples), find_unknown_labels(label_map, known_labels))


def _skip_labels(index: DatasetIndex, unknown_labels: set[str]) -> DatasetIndex:
    if not unknown_labels:
        return index
    is_kept = [example.label not in unknown_labels for example in index.examples]
    skipped = [
        SkippedExample(example.id, f"The label {example.label} means unknown.", SkipCode.UNKNOWN_LABEL)
        for example in index.examples
        if example.label in unknown_labels
    ]
    examples, files = list(compress(index.examples, is_kept)), compress(index.files, is_kept)
    return replace(index, examples=examples, files=files, skipped=index.skipped + skipped)


def _index_image_files(
    root: Path,
    labels_path: Path | None,
    columns: ColumnMapping,
    known_labels: list[str],
    attribute_names: Sequence[str],
) -> DatasetIndex:
    files = find_image_files(root)
    if not files:
        raise ValueError(f"{root} must contain image files{'' if labels_path else ' or parquet files'}, and has none")
    may_be_public = not labels_path or (labels_path.resolve() == root / "metadata.csv" and is_cohen_table(labels_path))
    if may_be_public and not columns.label_column and (index := _index_public_datasets(root, files, attribute_names)):
        return index
    if labels_path:
        paths = [("", labels_path)]
    elif not (paths := _find_metadata_tables(root, files) or _find_published_tables(root, files)):
        return index_class_directories(root, files)
    tables = [
        (directory, _complete_table(read_label_table(path, columns, attribute_names), files, columns))
        for directory, path in paths
    ]
    return index_label_tables(files, tables, columns, known_labels)


def _find_metadata_tables(root: Path, files: ImageFiles) -> list[tuple[str, Path]]:
    """As in an `imagefolder` dataset: a metadata file at the top, or one in each split's directory."""
    directories = {path[: slash.end()] for path in files for slash in re.finditer("/", path)}
    tables = []
    for directory in sorted({"", *directories}):
        paths = [root / directory / name for name in _METADATA_NAMES if (root / directory / name).is_file()]
        if len(paths) > 1:
            raise ValueError(f"{paths[0]} and {paths[1]} could each hold the labels. Name one with --labels.")
        tables += [(directory, path) for path in paths]
    return tables


def _find_published_tables(root: Path, files: ImageFiles) -> list[tuple[str, Path]]:
    """The tables of the first of `_TABLE_LAYOUTS` that most of `files` have. Of a table's versions, the last."""
    for path_pattern, table_patterns in _TABLE_LAYOUTS.items():
        counts = Counter(match["root"] for match in map(re.compile(path_pattern).fullmatch, files) if match)
        for directory, count in counts.most_common(1):
            versions = [sorted((root / directory).glob(pattern)) for pattern in table_patterns]
            if count > len(files) / 2 and any(versions):
                return [(directory, paths[-1]) for paths in versions if paths]
    return []


def _complete_table(table: TextTable, files: ImageFiles, columns: ColumnMapping) -> TextTable:
    """Add the columns that NIH and MIMIC-CXR publish in other files."""
    studies, names = table.get_column("studyid"), table.get_column("imageindex")
    if studies is not None and not columns.file_column and not match_columns(table.header, "file", columns):
        return _complete_mimic_table(table, studies, files)
    if names is not None and table.path.match("Data_Entry_2017*"):
        return _complete_nih_table(table, names)
    return table


def _complete_nih_table(table: TextTable, names: pd.Series) -> TextTable:
    if not match_columns(table.header, "source", ColumnMapping()):
        table = table.add_column("source", ["nih"] * len(names))
    list_path = table.path.with_name("test_list.txt")
    if list_path.is_file() and not match_columns(table.header, "split", ColumnMapping()):
        test_stems = {name.partition(".")[0] for name in read_text(list_path).split()}
        table = table.add_column(
            "split", [TEST if name.partition(".")[0] in test_stems else TRAIN for name in names.tolist()]
        )
    return table


def _complete_mimic_table(table: TextTable, studies: pd.Series, files: ImageFiles) -> TextTable:
    """Repeat each study's row for each image in its directory, `s<study_id>`."""
    paths_by_directory = defaultdict(list)
    for path in files:
        paths_by_directory[PurePosixPath(path).parent.name].append(path)
    paths = studies.map(lambda study: paths_by_directory.get(f"s{study}", [f"s{study}"])).explode()
    table = replace(table, cells=table.cells.loc[paths.index]).add_column("file", paths.tolist())
    for pattern, name, default in _MIMIC_IMAGE_COLUMNS:
        for table_path in sorted(table.path.parent.glob(pattern))[-1:]:
            values = dict(
                pd.read_csv(table_path, dtype=str, na_filter=False, usecols=["dicom_id", name])[
                    ["dicom_id", name]
                ].to_numpy()
            )
            table = table.add_column(name, [values.get(PurePosixPath(path).stem, default) for path in paths])
    return table


def _index_public_datasets(root: Path, files: ImageFiles, attribute_names: Sequence[str] = ()) -> DatasetIndex | None:
    """The public datasets under `root`, in the layouts of their downloads, or None if there is none."""
    imported = dict(
        [*_import_kermany(files), *_import_cohen(root, files, attribute_names), *_import_radiography(files)]
    )
    if not imported:
        return None
    results = {**dict.fromkeys(files, "The image is in no recognized dataset."), **imported}
    examples = [result for result in results.values() if isinstance(result, Example)]
    skipped = [SkippedExample(path, text, SkipCode.EXCLUDED) for path, text in results.items() if isinstance(text, str)]
    patients_from = "the public datasets' file names and metadata"
    if any(example.source == "bimcv" for example in examples):
        patients_from += f" (for bimcv, only by runs of {_BIMCV_GROUP_SIZE} file numbers)"
    return DatasetIndex(examples, [files[example.id] for example in examples], skipped, patients_from)


def _import_kermany(files: ImageFiles) -> ImportedPaths:
    matches_by_root = defaultdict(list)
    for match in filter(None, map(_KERMANY_PATH.fullmatch, files)):
        matches_by_root[match["root"]].append(match)
    seen_paths = set()  # Kaggle's archive contains the whole tree twice
    for root, matches in sorted(matches_by_root.items()):
        named_count = sum(bool(parse_kermany_patient(match[0])) for match in matches)
        if named_count <= len(matches) / 2 or {match["label"] for match in matches} != {"NORMAL", "PNEUMONIA"}:
            continue
        for match in matches:
            path, split, patient = match[0], parse_split_name(match["split"]), parse_kermany_patient(match[0])
            if split == TEST and patient.startswith("person"):
                patient = f"test/{patient}"  # the numbering restarts there
            example = Example(path, match["label"].lower(), "kermany", patient and f"kermany/{patient}", split)
            yield path, None if path.removeprefix(root) in seen_paths else example
            seen_paths.add(path.removeprefix(root))


def _import_cohen(root: Path, files: ImageFiles, attribute_names: Sequence[str] = ()) -> ImportedPaths:
    for directory in sorted({match[1] for path in files if (match := re.fullmatch(r"(.*/|)images/[^/]+", path))}):
        table_path = root / directory / "metadata.csv"
        if not is_cohen_table(table_path):
            continue
        for path in files:
            if path.startswith(f"{directory}images/"):
                yield path, "The image has no row in Cohen's metadata.csv."
            elif path.startswith((f"{directory}docs/", f"{directory}annotations/")):
                yield path, None
        table = pd.read_csv(io.StringIO(read_text(table_path)), dtype=str, na_filter=False, index_col=False)
        positions = find_attribute_columns(table.columns.tolist(), attribute_names)
        for row in table.map(str.strip).to_dict("records"):
            path = f"{directory}images/{row['filename']}"
            label = next((label for text, label in _COHEN_LABELS.items() if text in row["finding"].casefold()), None)
            if row["modality"] != "X-ray" or row["view"] not in _COHEN_FRONTAL_VIEWS:
                yield path, "Cohen's metadata.csv says that it is not a frontal X-ray."
            elif re.search(r"\bND\b", row.get("license", ""), re.IGNORECASE):
                yield path, "Its licence forbids derivatives."
            elif label is None:
                yield path, "Its finding is none of normal, pneumonia and COVID-19."
            elif path not in files:
                yield path, "Cohen's metadata.csv names it, and the file is missing."
            else:
                attributes = {name: row[table.columns[position]] for name, position in positions.items()}
                yield path, Example(path, label, "cohen", f"cohen/{row['patientid']}", attributes=attributes)


def _import_radiography(files: ImageFiles) -> ImportedPaths:
    matches = list(filter(None, map(_RADIOGRAPHY_PATH.fullmatch, files)))
    # Other datasets also have a Normal/Normal-1.png, so one of the two rarer directories must be present.
    roots = {match["root"] for match in matches if match["kind"] in ("Lung_Opacity", "Viral Pneumonia")}
    for match in matches:
        if match["root"] not in roots:
            continue
        path, kind, number = match[0], match["kind"], int(match["number"])
        if match["part"] == "masks/":
            yield path, None
        elif kind == "Viral Pneumonia" or (kind == "Normal" and number in _NORMAL_NUMBERS_FROM_KERMANY):
            yield path, "The Radiography Database took it from Kermany's dataset."
        elif kind != "COVID":
            yield path, Example(path, NORMAL if kind == "Normal" else PNEUMONIA, "rsna")
        elif number < _FIRST_BIMCV_NUMBER:
            yield path, f"COVID 1 to {_FIRST_BIMCV_NUMBER - 1} duplicate much of Cohen's and Hannover's datasets."
        else:
            yield path, Example(path, COVID, "bimcv", f"bimcv/{number // _BIMCV_GROUP_SIZE}")
