"""`make results` never replaces complete results with those of a part of the dataset."""

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from results import list_steps, select_steps

from cxr_hf.data.rebuild import read_manifest
from cxr_hf.zoo.registry import list_bundled_models

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def held_out_rows():
    rows = read_manifest().filter(pc.field("split").isin(["test", "external"]))
    return rows.select(["id", "source", "mask_file"]).rename_columns({"mask_file": "lung_mask"})


def write_rows(directory, rows):
    (directory / "xrays").mkdir()
    pq.write_table(rows, directory / "xrays" / "test-all.parquet")
    return directory


def test_only_measuring_needs_data(tmp_path):
    assert select_steps([], tmp_path) == []
    with pytest.raises(ValueError, match="cxr data build"):
        select_steps(None, tmp_path)


def test_complete_dataset_skips_only_the_steps_that_need_dicom_files(held_out_rows, tmp_path, capsys):
    steps = select_steps(None, write_rows(tmp_path, held_out_rows))
    assert set(list_steps()) - set(steps) == {"gate", "consistency"}
    assert "dicom" in capsys.readouterr().err


def test_partial_dataset_only_rescores_the_models(held_out_rows, tmp_path, capsys):
    write_rows(tmp_path, held_out_rows.filter(pc.field("source") == "kermany"))
    assert select_steps(None, tmp_path) == [*list_bundled_models(), "speeds"]
    assert "rsna" in capsys.readouterr().err
    with pytest.raises(ValueError, match="rsna"):
        select_steps(["audit-compact"], tmp_path)
