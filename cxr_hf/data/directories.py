"""Indexes image files, labelled by their directories or by a label table, and matches file names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import pandas as pd

from ..reading import ReadError, Source, walk
from ..reading.formats import HEADER_BYTES, IMAGE_SUFFIXES, UNSUPPORTED_FORMAT_MESSAGES, identify_format
from .config import ColumnMapping
from .examples import TABLE_SUFFIXES, DatasetIndex, Example, SkipCode, SkippedExample, find_split_name, parse_split_name
from .findings import has_target
from .label_tables import create_examples, drop_repeated_labels, parse_label_tables
from .labels import normalize_cell
from .tables import TextTable

type ImageFiles = Mapping[str, Source]  # by relative path, with forward slashes
type PathParts = tuple[str, ...]

_WRAPPER_DIRECTORIES = ("data", "images")
_PATIENTS_FROM_NAMES = "Kermany's file names"
_KERMANY_NAME = re.compile(r"(person\d+)_(?:bacteria|virus)(?:_\d+)+|((?:NORMAL2-)?IM-\d{4})(?:-\d{4})+")
_KERMANY_SUFFIXES = (".jpeg", ".jpg", ".png")


def find_image_files(root: Path) -> ImageFiles:
    """Hidden files and directories are ignored: notebooks and version control keep copies there."""
    files = {Path(source.name).relative_to(root): source for source in walk([root])}
    return {path.as_posix(): source for path, source in files.items() if path.parts and not is_hidden(path)}


def is_hidden(path: Path) -> bool:
    return any(part.startswith(".") for part in path.parts)


def index_class_directories(root: Path, files: ImageFiles) -> DatasetIndex:
    """Index `label/...`, `split/label/...` or `label/split/...`."""
    sidecars = _find_sidecar_files(files)
    if len(sidecars) == len(files):
        path, reason = next(iter(sidecars.items()))
        raise ValueError(f"{root} contains no readable image. {path}: {reason}")
    paths = [path for path in files if path not in sidecars]
    examples, skipped, patients = [], [], find_patients_in_names(paths)
    depth = _count_wrapper_directories(paths)
    for path in paths:
        names = path.split("/")[:-1][depth : depth + 2]
        if label := next((normalize_cell(name) for name in names if not parse_split_name(name)), ""):
            examples.append(Example(path, label, patient=patients[path], split=find_split_name(names)))
        else:
            skipped.append(SkippedExample(path, "The image is in no class directory.", SkipCode.NO_LABEL))
    if (label_count := len({example.label.casefold() for example in examples})) < 2:
        table = min((str(path) for path in root.iterdir() if path.suffix.lower() in TABLE_SUFFIXES), default="TABLE")
        raise ValueError(
            f"{root} must contain a directory of images for each of two or more labels, and has {label_count}."
            f" Point --data at the directory that contains them, or pass a label table: --labels {table}"
        )
    unassigned = [example.id for example in examples if not example.split]
    if 0 < len(unassigned) < len(examples):
        raise ValueError(
            f"{root} has split directories, so every class directory must be in one (train, validation or test),"
            f" and {unassigned[0]} is not"
        )
    skipped += [SkippedExample(path, reason, SkipCode.UNREADABLE) for path, reason in sidecars.items()]
    return DatasetIndex(examples, [files[example.id] for example in examples], skipped, _PATIENTS_FROM_NAMES)


def _find_sidecar_files(files: ImageFiles) -> dict[str, str]:
    """{path: reason} in the directories that contain only unsupported formats, such as NIfTI masks."""

    def get_reason(path: str) -> str:
        try:
            image_format = identify_format(files[path].read(HEADER_BYTES))
        except ReadError:
            return ""
        return UNSUPPORTED_FORMAT_MESSAGES.get(image_format, "") if image_format else ""

    directories = defaultdict(list)
    for path in files:
        directories[path.rpartition("/")[0]].append(path)
    return {path: get_reason(path) for paths in directories.values() if all(map(get_reason, paths)) for path in paths}


def _count_wrapper_directories(paths: Iterable[str]) -> int:
    """How many outer directories an archive or a Hub repository put around the splits or the classes."""
    directories = [path.split("/")[:-1] for path in paths if "/" in path]
    depth = 0
    for names in zip(*directories, strict=False):
        if len(set(names)) > 1:
            break
        if parse_split_name(names[0]):
            return depth
        depth += 1
    if depth == 0 or directories[0][depth - 1].casefold() in _WRAPPER_DIRECTORIES:
        return depth
    # Without splits inside, it may be a single class, whose patients' directories must not become labels.
    return depth if any(find_split_name(names[depth : depth + 1]) for names in directories) else 0


def index_label_tables(
    files: ImageFiles, tables: Sequence[tuple[str, TextTable]], columns: ColumnMapping, known_labels: Iterable[str]
) -> DatasetIndex:
    """Each of `tables` is paired with the directory that it describes: "", or a path that ends in a slash."""
    examples_by_path: dict[str, Example] = {}
    skipped: list[SkippedExample] = []
    repeated_ids = []
    matchers = {
        directory: FileNameMatcher(path.removeprefix(directory) for path in files if path.startswith(directory))
        for directory in dict(tables)
    }
    frames = parse_label_tables([table for _, table in tables], columns, known_labels)
    for (directory, table), frame in zip(tables, frames, strict=True):
        rows = _resolve_files(frame, matchers[directory], directory, table.path, skipped)
        rows, repeats = drop_repeated_labels(rows, table.path)
        repeated_ids += repeats
        examples_by_path |= {example.id: example for example in create_examples(rows)}
    if not examples_by_path:
        path, (number, name, label) = tables[0][1].path, next(frames[0][["id", "label"]].itertuples())
        raise ValueError(
            f"{path} must label frontal images in the data directory, and no row does: row {number} has the file"
            f" {name!r} and the label {label!r}"
        )
    listed_paths = examples_by_path.keys() | {item.id for item in skipped}
    reason = "The image has no row in the label table."
    skipped += [SkippedExample(path, reason, SkipCode.NO_ROW) for path in files if path not in listed_paths]

    # In file order, so that the order of the rows cannot change the split.
    examples = [examples_by_path[path] for path in files if path in examples_by_path]
    patients_from = "the label table"
    if not any(example.patient for example in examples):
        patients, patients_from = find_patients_in_names(files), _PATIENTS_FROM_NAMES
        examples = [replace(example, patient=patients[example.id]) for example in examples]
    directory_splits = [find_split_name(example.id.split("/")[:-1]) for example in examples]
    if all(directory_splits) and not columns.split_column and not any(example.split for example in examples):
        examples = [replace(example, split=split) for example, split in zip(examples, directory_splits, strict=True)]
    sources = [files[example.id] for example in examples]
    return DatasetIndex(examples, sources, skipped, patients_from, repeated_ids=repeated_ids)


def _resolve_files(
    rows: pd.DataFrame, matcher: FileNameMatcher, directory: str, table_path: Path, skipped: list[SkippedExample]
) -> pd.DataFrame:
    """The rows that label an image, with its path as `id`. The others are appended to `skipped`."""
    paths = {}
    cells = zip(rows.index, rows["id"].tolist(), rows["is_lateral"], has_target(rows), strict=True)
    for position, (number, name, is_lateral, is_labelled) in enumerate(cells):
        matches, location = [directory + path for path in matcher.find(name)], f"Row {number} of {table_path.name}"
        if not name:
            skipped.append(SkippedExample(f"row {number}", f"{location} names no file.", SkipCode.NO_FILE_NAME))
        elif not matches:
            reason = f"{location} names a file that is missing or is not an image."
            skipped.append(SkippedExample(name, reason, SkipCode.MISSING_FILE))
        elif len(matches) > 1:
            raise ValueError(
                f"{table_path}, row {number}: {name!r} could be {matches[0]} or {matches[1]}."
                " Give its directory and extension, or point --data at one of the directories."
            )
        elif is_lateral:
            skipped.append(SkippedExample(matches[0], f"{location} marks it as a lateral view.", SkipCode.LATERAL))
        elif not is_labelled:
            skipped.append(SkippedExample(matches[0], f"{location} has no label.", SkipCode.NO_LABEL))
        else:
            paths[position] = matches[0]
    rows = rows.iloc[list(paths)]
    # Object dtype, as a path need not be valid Unicode.
    return rows.assign(id=pd.Series(list(paths.values()), rows.index, dtype=object))


def parse_kermany_patient(path: str) -> str:
    """The patient in a file name of Kermany's dataset, or ""."""
    stem, _, suffix = path.replace("\\", "/").rpartition("/")[2].partition(".")
    match = _KERMANY_NAME.fullmatch(stem)
    if not match or "." in suffix:
        return ""
    # Horos and OsiriX name every exported file IM-<series>-<instance>, and Kermany published no DICOM.
    return match[1] or (match[2] if f".{suffix.lower()}" in _KERMANY_SUFFIXES else "")


def find_patients_in_names(paths: Iterable[str]) -> dict[str, str]:
    """`parse_kermany_patient` for each path, but "" for an `IM-` name that recurs: viewers number exports from 1."""
    patients = {path: parse_kermany_patient(path) for path in paths}
    exports = {path: PurePosixPath(path.replace("\\", "/")) for path in patients if patients[path].startswith("IM-")}
    directories = defaultdict(set)
    for file in exports.values():
        directories[file.stem].add(file.parent)
    recurring = {patients[path] for path, file in exports.items() if len(directories[file.stem]) > 1}
    return {path: "" if patient in recurring else patient for path, patient in patients.items()}


def _split_path(name: str) -> PathParts:
    return tuple([normalize_cell(part) for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")])


def _split_ignoring_case(name: str) -> PathParts:
    return _split_path(name.casefold())


def _split_ignoring_extension(name: str) -> PathParts:
    return _split_ignoring_case(name.rpartition(".")[0] if name.casefold().endswith(IMAGE_SUFFIXES) else name)


def _split_ignoring_zeros(name: str) -> PathParts:
    return tuple(part.lstrip("0") if part.isdigit() else part for part in _split_ignoring_extension(name))


class FileNameMatcher:
    """Finds paths by names that may lack their directories or extension, or have another machine's directories."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self._lookups: dict[object, tuple[dict[PathParts, list[str]], dict[PathParts, list[str]]]] = {}

    def find(self, name: str) -> list[str]:
        """The paths that match under the strictest normalization under which any does."""
        for split in (_split_path, _split_ignoring_case, _split_ignoring_extension, _split_ignoring_zeros):
            if split not in self._lookups:
                self._lookups[split] = self._build_lookups(split)
            by_path, by_suffix = self._lookups[split]
            parts = split(name)
            if matches := by_path.get(parts) or by_suffix.get(parts):
                return matches
            # One path must end in all of the other: `normal/1.png` is never `covid/1.png`.
            for start in range(1, len(parts)):
                if matches := by_path.get(parts[start:]):
                    return matches
        return []

    def _build_lookups(
        self, split: Callable[[str], PathParts]
    ) -> tuple[dict[PathParts, list[str]], dict[PathParts, list[str]]]:
        by_path, by_suffix = defaultdict(list), defaultdict(list)
        for path in self._paths:
            parts = split(path)
            by_path[parts].append(path)
            for start in range(1, len(parts)):
                by_suffix[parts[start:]].append(path)
        return by_path, by_suffix
