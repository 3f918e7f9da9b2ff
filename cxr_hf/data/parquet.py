"""A `datasets` directory: parquet files, or the Arrow files of `save_to_disk`.

They are read with pyarrow, since `datasets.load_dataset` would leave a copy of every X-ray in its global cache.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..models.preprocessing import MIN_DECODE_SIZE
from ..reading import ReadError, Source, read_picture
from ..reading.errors import ErrorCode
from ..reading.source import create_failed_source, create_file_source, create_memory_source
from .attributes import ATTRIBUTE_PREFIX, find_attribute_columns
from .config import ColumnMapping
from .directories import is_hidden
from .examples import (
    NO_SOURCE,
    SPLITS,
    TEST,
    TRAIN,
    DatasetIndex,
    SkipCode,
    SkippedExample,
    find_split_name,
    parse_split_name,
)
from .findings import assign_findings, encode_lists, expand_label_lists, has_target
from .label_tables import create_examples, find_columns, has_patient_ids, match_columns, normalize_rows
from .labels import normalize_cell
from .tables import join_list

if TYPE_CHECKING:  # slow to import, and not needed for a directory of image files
    import datasets

_BATCH_ROW_COUNT = 16
_MAX_DEPTH = 3
_MAX_FINDING_LENGTH = 40  # characters


def index_parquet_files(
    root: Path, columns: ColumnMapping, known_labels: Iterable[str], attribute_names: Sequence[str] = ()
) -> DatasetIndex | None:
    """Index the tables under `root`, whose images are then streamed. None if no table there has images."""
    splits = _find_files(root)
    if not splits:
        return None
    skipped = []
    if any(splits.values()):
        reason = f"The table is named after none of the splits {', '.join(SPLITS)}."
        unnamed = [path.relative_to(root).as_posix() for path, split in splits.items() if not split]
        skipped = [SkippedExample(name, reason, SkipCode.NO_SPLIT) for name in unnamed]
        splits = {path: split for path, split in splits.items() if split}
    parents = sorted({path.parent.parent if parse_split_name(path.parent.name) else path.parent for path in splits})
    if len(parents) > 1:
        raise ValueError(f"{root} must hold one dataset, and has {parents[0]} and {parents[1]}. Point --data at one.")
    if not columns.patient_column and _has_patient_groups(list(splits)):
        columns = replace(columns, patient_column="group")

    tables, image_columns, is_grouped = [], [], True
    row_counts: Counter[str] = Counter()
    for path, split in splits.items():
        image_column, names = _find_column_names(path, columns, has_split=bool(split))
        is_grouped &= names.get("patient") == "group"
        optional_columns = _read_optional_targets(path, names) | _read_attributes(path, attribute_names)
        tables.append(_read_rows(path, names, split, row_counts[split]).assign(**optional_columns))
        image_columns.append(image_column)
        row_counts[split] += len(tables[-1])
    rows = _encode_findings(pd.concat(tables, ignore_index=True), known_labels)
    is_used = (has_target(rows) | rows["abnormal"].notna()) & ~rows["is_lateral"]
    for name, is_lateral in rows.loc[~is_used, ["id", "is_lateral"]].to_numpy():
        if is_lateral:
            skipped.append(SkippedExample(name, "The row marks it as a lateral view.", SkipCode.LATERAL))
        else:
            skipped.append(SkippedExample(name, "The row has no label.", SkipCode.NO_LABEL))
    cells = (
        cell for path, name in zip(splits, image_columns, strict=True) for cell in _stream_images(root, path, name)
    )
    files = compress(cells, is_used.tolist())
    patients_from = f"the dataset's {'group' if is_grouped else 'patient'} column"
    return DatasetIndex(create_examples(rows[is_used]), files, skipped, patients_from, is_grouped)


def _find_files(root: Path) -> dict[Path, str]:
    """The split, or "", of each table that has images."""
    patterns = [f"{'*/' * depth}{name}" for depth in range(_MAX_DEPTH) for name in ("*.parquet", "data-*.arrow")]
    paths = sorted(path.relative_to(root) for pattern in patterns for path in root.glob(pattern))
    return {
        root / path: find_split_name([*re.split(r"[-_.]", path.stem), *reversed(path.parent.parts)])
        for path in paths
        if not is_hidden(path) and _list_image_columns(_read_schema(root / path))
    }


@contextmanager
def _open_table(path: Path) -> Iterator[pa.OSFile]:
    try:
        with pa.OSFile(str(path)) as stream:
            yield stream
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a readable table: {error}") from None


def _read_schema(path: Path) -> pa.Schema:
    with _open_table(path) as stream:
        return pq.read_schema(stream) if path.suffix == ".parquet" else pa.ipc.open_stream(stream).schema


def _stream_records(path: Path, names: list[str]) -> Iterator[dict[str, Any]]:
    with _open_table(path) as stream:
        if path.suffix == ".parquet":
            table = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            batches = table.iter_batches(_BATCH_ROW_COUNT, columns=names, use_threads=False)
        else:
            batches = pa.ipc.open_stream(stream)
        for batch in batches:
            for start in range(0, len(batch), _BATCH_ROW_COUNT):
                yield from batch.select(names).slice(start, _BATCH_ROW_COUNT).to_pylist()


def _list_image_columns(schema: pa.Schema) -> list[str]:
    def is_image_type(data_type: pa.DataType) -> bool:
        if pa.types.is_struct(data_type):
            return {field.name for field in data_type} == {"bytes", "path"}
        return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))

    return [field.name for field in schema if is_image_type(field.type)]


def _get_class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """{column: {index: name}} for each column of a `ClassLabel` or of a list of them."""
    from datasets import ClassLabel, Features

    kinds = {name: getattr(kind, "feature", kind) for name, kind in Features.from_arrow_schema(schema).items()}
    return {name: dict(enumerate(kind.names)) for name, kind in kinds.items() if isinstance(kind, ClassLabel)}


def _decode_classes(values: list[Any], class_names: dict[int, str]) -> list[Any]:
    """A `ClassLabel` index becomes its name, or None if it has none."""
    return [
        _decode_classes(value, class_names) if isinstance(value, list) else class_names.get(value) for value in values
    ]


def _read_column(path: Path, name: str) -> list[Any]:
    """A `ClassLabel` becomes its name, and a list `A|B`."""
    values = [record[name] for record in _stream_records(path, [name])]
    if class_names := _get_class_names(_read_schema(path)).get(name):
        values = _decode_classes(values, class_names)
    return list(map(join_list, values))


def _has_patient_groups(paths: Sequence[Path]) -> bool:
    if not all("group" in _read_schema(path).names for path in paths):
        return False
    groups = pd.Series([normalize_cell(group) for path in paths for group in _read_column(path, "group")], dtype=str)
    return has_patient_ids("group", groups, _read_schema(paths[0]).names, str(paths[0]))


def _find_column_names(path: Path, columns: ColumnMapping, has_split: bool) -> tuple[str, dict[str, str]]:
    """The image column, and {field of `Example`: column}. The conventions of `datasets` take precedence."""
    schema = _read_schema(path)
    images, classes, names = _list_image_columns(schema), list(_get_class_names(schema)), schema.names
    if not columns.file_column and (len(images) == 1 or "image" in images):
        columns = replace(columns, file_column="image" if "image" in images else images[0])
    scalar_classes = [name for name in classes if not pa.types.is_nested(schema.field(name).type)]
    if scalar_classes or match_columns(names, "label", columns):  # a list of classes is the last choice
        classes = scalar_classes
    if not columns.label_column and ("label" in names or len(classes) == 1):
        columns = replace(columns, label_column="label" if "label" in names else classes[0])
    if not columns.patient_column:  # the `group` column, if any, holds cohorts
        names = [name for name in names if name != "group"]
    image_column = images[find_columns(images, ["file"], columns, str(path))["file"]]
    roles = ["label", "patient", "source", "view", *(() if has_split else ("split",))]
    by_role = {role: names[position] for role, position in find_columns(names, roles, columns, str(path)).items()}
    label_type = schema.field(by_role["label"]).type
    if pa.types.is_nested(getattr(label_type, "value_type", label_type)):
        raise ValueError(f"{path}: the column {by_role['label']!r} must have labels or lists of them, got {label_type}")
    if "id" in names and by_role.get("patient") != "id":
        by_role["id"] = "id"
    return image_column, by_role


def _read_rows(path: Path, names: dict[str, str], split: str, first_number: int) -> pd.DataFrame:
    """The fields of `Example`, by row number."""
    values = {role: _read_column(path, name) for role, name in names.items()}
    ids = values.pop("id", [None] * len(values["label"]))
    texts = {role: list(map(normalize_cell, column)) for role, column in values.items()}
    texts["id"] = [f"{split or 'row'}/{n}" if name is None else str(name) for n, name in enumerate(ids, first_number)]
    cells = pd.DataFrame(texts, index=range(1, len(ids) + 1), dtype=str)
    rows = normalize_rows(cells, path)
    if names.get("patient") == "group":  # a public dataset's group names are stored in splits.csv
        rows["patient"] = cells["patient"]
    return rows.assign(split=split) if split else rows


def _read_optional_targets(path: Path, names: dict[str, str]) -> dict[str, Any]:
    """The columns `findings`, as a list or `A|B`, and `abnormal`, a number, if they are beside the label column."""
    types = {field.name: field.type for field in _read_schema(path) if field.name not in names.values()}
    targets: dict[str, Any] = {"findings": "", "abnormal": np.nan}
    if "findings" in types:
        targets["findings"] = list(map(normalize_cell, _read_column(path, "findings")))
    if types.get("abnormal") in (pa.float32(), pa.float64()):
        targets["abnormal"] = np.array(_read_column(path, "abnormal"), float)
        if ((targets["abnormal"] < 0) | (targets["abnormal"] > 1)).any():
            raise ValueError(f"{path}: the column 'abnormal' must be from 0 to 1, or null")
    return targets


def _read_attributes(path: Path, attribute_names: Sequence[str]) -> dict[str, list[str]]:
    schema = _read_schema(path)
    header = [name for name in schema.names if name not in _list_image_columns(schema)]
    return {
        ATTRIBUTE_PREFIX + name: list(map(normalize_cell, _read_column(path, header[position])))
        for name, position in find_attribute_columns(header, attribute_names).items()
    }


def _encode_findings(rows: pd.DataFrame, known_labels: Iterable[str]) -> pd.DataFrame:
    """Each source has its own set of `findings`: one that none of its rows lists is unknown there, and not absent."""
    lists = [cell.split("|") for cell in rows["findings"].unique()]
    # The column may be a section of the radiology report, whose text must not become names in a model card.
    has_sentences = any(len(name) > _MAX_FINDING_LENGTH or name.endswith(".") for names in lists for name in names)
    if has_sentences or all(len(names) == 1 for names in lists):
        return expand_label_lists(rows, known_labels)
    matrix = pd.concat([encode_lists(cells) for _, cells in rows.groupby("source")["findings"]])
    return assign_findings(rows, matrix.sort_index())


def _stream_images(root: Path, path: Path, name: str) -> Iterator[Source]:
    for record in _stream_records(path, [name]):
        cell = record[name] if isinstance(record[name], dict) else {"bytes": record[name], "path": None}
        if cell["bytes"] is not None:
            yield create_image_source(cell)
        elif cell["path"]:
            yield create_file_source(root / cell["path"])
        else:
            yield create_failed_source(ReadError(path.name, "The row has no image.", ErrorCode.EMPTY_FILE))


def create_image_source(cell: dict[str, Any], name: str = "an image in a table") -> Source:
    return create_memory_source(name, cell["bytes"])


def decode_image(cell: dict[str, Any]) -> np.ndarray:
    """A cell of an image column as 2-D float32 in [0, 1]."""
    return read_picture(create_image_source(cell), MIN_DECODE_SIZE).pixels


def _load_in_memory(paths: Sequence[Path]) -> datasets.Dataset:
    """Every row and column, for random access. Images stay encoded, and a `ClassLabel` becomes text."""
    from datasets import Dataset
    from datasets.fingerprint import generate_random_fingerprint

    table = pa.concat_tables(map(pq.read_table, paths))
    for name, class_names in _get_class_names(table.schema).items():
        values = pa.array(map(join_list, _decode_classes(table[name].to_pylist(), class_names)), pa.string())
        table = table.set_column(table.column_names.index(name), name, values)
    # Without a fingerprint, `datasets` would hash every image.
    return Dataset(table.replace_schema_metadata(), fingerprint=generate_random_fingerprint())


def load_split(directory: str | os.PathLike[str], split: str) -> datasets.Dataset:
    """One split as it is stored, in memory. Absent `source`, `id` and `group` columns are filled in."""
    paths = sorted(Path(directory).glob(f"{split}-*.parquet"))
    if not paths:
        raise FileNotFoundError(f"{directory} must contain {split}-*.parquet files, and has none")
    rows = _load_in_memory(paths)
    if missing := {"image", "label"} - set(rows.column_names):
        raise ValueError(f"{paths[0]} must have the columns image and label, and lacks {', '.join(sorted(missing))}")
    ids = [f"{split}/{index}" for index in range(len(rows))]
    for name, values in {"source": [NO_SOURCE] * len(rows), "id": ids, "group": ids}.items():
        if name not in rows.column_names:
            rows = rows.add_column(name, values)
    return rows


def load_masked_split(directory: str | os.PathLike[str], split: str) -> datasets.Dataset:
    """The rows of a split that have a `lung_mask`."""
    rows = load_split(directory, split)
    masks = rows["lung_mask"][:] if "lung_mask" in rows.column_names else []
    if not any(masks):
        raise ValueError(f"the {split} split of {directory} must have images with a lung_mask, and has none")
    return rows.select([index for index, mask in enumerate(masks) if mask])


def load_not_frontal(path: str | os.PathLike[str]) -> dict[str, datasets.Dataset]:
    """The input filter's negatives, with `image`, `kind` and `group`. Groups alternate between `train` and `test`."""
    rows = _load_in_memory([Path(path)])
    groups = get_column(rows, "group")
    is_train = np.isin(groups, np.unique(groups)[::2])
    return {TRAIN: rows.select(np.flatnonzero(is_train)), TEST: rows.select(np.flatnonzero(~is_train))}


def get_column(rows: datasets.Dataset, name: str) -> np.ndarray:
    """A column as text, with "" for null."""
    return np.array(["" if value is None else value for value in rows[name][:]], dtype=str)
