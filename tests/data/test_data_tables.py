import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic import write_file

from cxr_hf.data.config import ColumnMapping
from cxr_hf.data.label_tables import parse_label_table, read_label_table


def read_rows(labels_path, **options):
    columns = ColumnMapping(**options)
    return list(
        parse_label_table(read_label_table(labels_path, columns), columns)[["id", "label"]].itertuples(name=None)
    )


CELLS = st.text("abcé€ ,;|\"'_.", min_size=1, max_size=8).map(lambda text: f"x{' '.join(text.split())}x")


@pytest.mark.integration
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    pairs=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    header=st.tuples(st.sampled_from(["file", "File Name", "IMAGE_ID"]), st.sampled_from(["Label ", "Diagnosis"])),
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    above=st.lists(st.sampled_from([[], ["", ""], ["Chest study, March; draft"], ["Labels"]]), max_size=3),
    order=st.permutations(range(3)),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_table_is_independent_of_csv_dialect_and_encoding(
    tmp_path_factory, pairs, header, separator, ending, encoding, above, order, quoting
):
    text = io.StringIO(newline="")
    table = [[row[index] for index in order] for row in [(*header, "Notes"), *((a, f"{b} ", "") for a, b in pairs)]]
    csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows([*above, *table, []])
    labels_path = write_file(tmp_path_factory.getbasetemp() / "labels.csv", text.getvalue().encode(encoding))
    cells = read_label_table(labels_path, ColumnMapping()).cells[[order.index(0), order.index(1)]]
    assert list(cells.itertuples(name=None)) == [(number, *pair) for number, pair in enumerate(pairs, len(above) + 2)]


def test_workbook_may_have_cover_sheet_title_and_merged_cells(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["Read me", "first"])
    table = workbook.create_sheet("Cases")
    for row in [[], [None, "Study"], [None, "File Name", "Class"], [None, 17, 0], [], [None, 18.0, 1], [None, 19]]:
        table.append(row)
    table.merge_cells("C6:C7")
    workbook.save(tmp_path / "labels.xlsx")
    assert read_rows(tmp_path / "labels.xlsx") == [(4, "17", "0"), (6, "18", "1"), (7, "19", "1")]
    workbook.copy_worksheet(table)
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(ValueError, match="'Cases' and 'Cases Copy' each have files and labels"):
        read_rows(tmp_path / "labels.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"file,label\n", "rows below its header"),
        (b"title\nfile,age\na,3\n", "row 2: there must be a label column.*'file', 'age'.*--label-column"),
        (b"file,label,diagnosis\na,b,c\n", "row 1: 'label' and 'diagnosis' could each be the label column"),
        (b"file,label\na,b\nc,d,e\n", "row 3: the row has 3 cells and the header 2"),
        (b'file,label\na,"b\nc,d\n', "row 2: a quote is opened and never closed"),
        (b"file,label,split\na,b,train\nc,d,later\n", "row 3: the split must be .* got 'later'"),
        (b"file,label,truth\na,b,c\n", "row 1: 'label' and 'truth' could each be the label column"),
        (b"p0 a.jpg normal\np 1 b.jpg covid\n", "row 1: the table has no header.*not with spaces"),
        (b"a.jpg,normal\nb.jpg,covid\n", "row 1: the table has no header"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_row(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows(write_file(tmp_path / "labels.csv", content))


def test_empty_column_is_absent(tmp_path):
    table = read_label_table(write_file(tmp_path / "labels.csv", b"file,label,source,split\na,b,,\n"), ColumnMapping())
    assert parse_label_table(table, ColumnMapping()).loc[2, ["source", "split"]].tolist() == ["all", ""]


def test_corrupt_workbook_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"labels\.xls"):
        read_rows(write_file(tmp_path / "labels.xls", b"file,label\n"))


def test_options_select_and_ignore_columns(tmp_path):
    labels_path = write_file(tmp_path / "labels.csv", b"Bild,label,diagnosis,split\na,b,c,fold 3\n")
    assert read_rows(labels_path, file_column="bild", label_column="Diagnosis", split_column="none") == [(2, "a", "c")]


def test_unnamed_column_and_repeated_header_are_ignored(tmp_path):
    content = b"File Name,Label,\na,b,note\nFile Name,Label,\nfile_name,label\nc,label\n"
    assert read_rows(write_file(tmp_path / "labels.csv", content)) == [(2, "a", "b"), (5, "c", "label")]
