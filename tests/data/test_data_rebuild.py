"""`cxr data build` on synthetic downloads in the published layouts, and the committed manifest."""

import csv
import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from synthetic import encode_image, write_file

from cxr_hf.cli import main
from cxr_hf.data import rebuild
from cxr_hf.data.config import ColumnMapping
from cxr_hf.data.downloads import DOWNLOADS, MASK_DOWNLOAD
from cxr_hf.data.layouts import index_dataset
from cxr_hf.data.parquet import load_masked_split, load_not_frontal
from cxr_hf.data.rebuild import FileStatus, build_dataset, compute_perceptual_hash, read_manifest
from cxr_hf.data.sources import SOURCES

RADIOGRAPHY = "COVID-19_Radiography_Dataset"
ACTUALMED_NAME = "CR.1.2.840.113564.1722810170.20200319202613984410.1003000225002.png"
# Ids of the committed manifest, and their paths in the published downloads.
PATHS = {
    "nih/00000001_001": "nih/images_001/images/00000001_001.png",
    "nih/00000013_000": "nih/images/00000013_000.png",
    "rsna/Normal-4607": f"{RADIOGRAPHY}/Normal/images/Normal-4607.png",
    "rsna/Lung_Opacity-419": f"{RADIOGRAPHY}/Lung_Opacity/images/Lung_Opacity-419.png",
    "bimcv/COVID-3268": f"{RADIOGRAPHY}/COVID/COVID-3268.png",
    "kermany/person16_virus_47": "archive/chest_xray/test/PNEUMONIA/person16_virus_47.jpeg",
    "cohen/000001": "covid-chestxray-dataset-master/images/000001.jpg",
    "cohen/000002-3": "covid-chestxray-dataset-master/images/000002-3.png",  # a lateral view
    "tbx11k/tb0660": "TBX11K/imgs/tb/tb0660.png",
    "shenzhen/CHNCXR_0542_1": "ChinaSet_AllFiles/CXR_png/CHNCXR_0542_1.png",
    "hannover/0a7faa2a": "a/b/c/covid-19-image-repository/png/0a7faa2a.png",
    "actualmed/23119": f"Actualmed-COVID-chestxray-dataset/images/{ACTUALMED_NAME}",
}
XRAY_IDS = set(PATHS) - {"cohen/000002-3"}
COHEN_HEADER = b"patientid,offset,finding,view,modality,folder,filename,license\n"


def create_texture(name, size=(300, 260)):
    """A smooth random image that depends on `name`."""
    samples = np.random.default_rng(list(name.encode())).integers(30, 220, (32, 32), np.uint8)
    return Image.fromarray(samples).resize(size, Image.Resampling.BICUBIC)


def write_texture(path, name, size=(300, 260)):
    image_format = "PNG" if path.suffix == ".png" else "JPEG"
    return write_file(path, encode_image(create_texture(name, size).convert("RGB"), image_format))


def read_xrays(directory):
    """{id: row}, with the name of its file as `file`."""
    paths = (directory / "xrays").iterdir()
    return {row["id"]: {**row, "file": path.name} for path in paths for row in pq.read_table(path).to_pylist()}


def decode_cell(cell):
    return np.asarray(Image.open(io.BytesIO(cell["bytes"])))


def is_texture(cell, name):
    return np.abs(decode_cell(cell) - np.asarray(create_texture(name, (224, 224)), float)).mean() < 3


def read_problems(directory):
    with (directory / "problems.csv").open(encoding="utf-8") as file:
        return {(row["id"], row["source"]): row["status"] for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def full_manifest():
    return read_manifest()


@pytest.fixture(scope="module")
def manifest(full_manifest):
    """The committed rows of `PATHS`, with the hashes of their synthetic images."""
    rows = full_manifest.filter([name in PATHS for name in full_manifest["id"].to_pylist()])
    hashes = [compute_perceptual_hash(np.asarray(create_texture(name))) for name in rows["id"].to_pylist()]
    return rows.drop_columns("hash").append_column("hash", pa.array(hashes))


@pytest.fixture
def sources(tmp_path):
    directory = tmp_path / "sources"
    for name, path in PATHS.items():
        write_texture(directory / path, name)
    write_file(directory / "covid-chestxray-dataset-master/metadata.csv", COHEN_HEADER)
    return directory


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def run_build(manifest, output, monkeypatch, capsys):
    monkeypatch.setattr(rebuild, "read_manifest", lambda: manifest)
    return lambda sources: (
        main(["data", "build", "--sources", str(sources), "--output", str(output)]),
        *capsys.readouterr(),
    )


def test_every_source_is_built_from_its_published_layout(manifest, sources, output):
    report = build_dataset(sources, output, manifest)
    rows = read_xrays(output)
    assert set(rows) == XRAY_IDS and {row["source"] for row in rows.values()} == set(SOURCES)
    assert all(is_texture(row["image"], name) for name, row in rows.items())
    assert report.get_total(FileStatus.OK) == len(PATHS)
    assert {**rows["nih/00000013_000"], "image": None} == {
        **dict.fromkeys(["image", "label", "abnormal", "lung_mask"]),
        **{"id": "nih/00000013_000", "source": "nih", "group": "nih/13", "findings": "No Finding", "age": 61},
        **{"sex": "M", "view": "PA", "licence": "unrestricted, with credit", "file": "test-nih.parquet"},
    }
    (lateral,) = load_not_frontal(output / "not-frontal.parquet")["train"].to_list()
    assert lateral["kind"] == "lateral chest" and is_texture(lateral["image"], "cohen/000002-3")


def test_output_is_indexed_with_the_splits_and_groups_of_the_manifest(manifest, sources, output):
    build_dataset(sources, output, manifest)
    examples = index_dataset(output / "xrays", None, ColumnMapping()).examples
    expected = {(row["id"], row["split"], row["group"]) for row in manifest.to_pylist() if row["split"]}
    assert {(example.id, example.split, example.patient) for example in examples} == expected


def test_subset_is_built_and_absent_downloads_are_named_with_their_addresses(run_build, sources, output):
    exit_code, stdout, stderr = run_build(sources / "TBX11K/imgs/tb")
    assert (exit_code, stderr) == (0, "")
    assert set(read_xrays(output)) == {"tbx11k/tb0660"} and not (output / "not-frontal.parquet").exists()
    assert {name for name, download in DOWNLOADS.items() if download.url not in stdout} == {"tbx11k"}


@pytest.mark.parametrize(
    ("name", "other_path"),
    [
        ("rsna/Normal-4607", f"{RADIOGRAPHY}/Normal/masks/Normal-4607.png"),
        ("rsna/Normal-4607", "TB_Chest_Radiography_Database/Normal/Normal-4607.png"),
        ("shenzhen/CHNCXR_0542_1", "ChinaSet_AllFiles/masks/CHNCXR_0542_1.png"),
        ("hannover/0a7faa2a", "covid-chestxray-dataset-master/images/0a7faa2a.png"),
        ("cohen/000001", "covid-chestxray-dataset-master/images/000001.png"),  # another patient
        ("cohen/000001", "other/images/000001.jpg"),
        ("tbx11k/tb0660", ".Trash/TBX11K/imgs/tb/tb0660.png"),
    ],
)
def test_masks_and_same_named_files_do_not_replace_a_missing_image(manifest, sources, output, name, other_path):
    (sources / PATHS[name]).unlink()
    write_texture(sources / other_path, name)
    write_file(sources / "other/metadata.csv", b"file_name,label\n")
    build_dataset(sources, output, manifest)
    assert set(read_xrays(output)) == XRAY_IDS - {name}


def test_largest_matching_copy_is_chosen(manifest, sources, output):
    name = "tbx11k/tb0660"
    write_texture(sources / "0-other/imgs/tb/tb0660.png", "another image", (600, 600))
    write_file(sources / "1-corrupt/imgs/tb/tb0660.png", bytes(1_000_000))
    write_file(sources / "2-darker/imgs/tb/tb0660.png", encode_image(np.asarray(create_texture(name, (64, 64))) // 2))
    report = build_dataset(sources, output, manifest)
    assert report.counts["tbx11k"] == {FileStatus.OK: 1} and is_texture(read_xrays(output)[name]["image"], name)


def test_different_image_is_written_with_a_warning(run_build, sources, output):
    write_texture(sources / PATHS["tbx11k/tb0660"], "another image")
    exit_code, _, stderr = run_build(sources)
    assert exit_code == 0 and "problems.csv" in stderr
    assert read_problems(output)["tbx11k/tb0660", "tbx11k"] == "mismatched"
    assert is_texture(read_xrays(output)["tbx11k/tb0660"]["image"], "another image")


def test_unreadable_and_missing_images_are_listed_and_skipped(run_build, sources, output):
    truncated, link, deleted = "tbx11k/tb0660", "rsna/Lung_Opacity-419", "nih/00000001_001"
    os.truncate(sources / PATHS[truncated], 500)
    (sources / PATHS[link]).unlink()
    (sources / PATHS[link]).symlink_to("absent")
    (sources / PATHS[deleted]).unlink()
    assert run_build(sources)[0] == 1
    assert {key[0]: status for key, status in read_problems(output).items() if key[1] != "lung masks"} == {
        truncated: "unreadable",
        link: "unreadable",
        deleted: "missing",
    }
    assert set(read_xrays(output)) == XRAY_IDS - {truncated, link, deleted}
    assert not list(output.glob("xrays/*-tbx11k.parquet"))


def test_lung_mask_holds_only_the_lung_class(manifest, sources, output):
    (row,) = (row for row in manifest.to_pylist() if row["source"] == "kermany")
    classes = np.zeros((448, 672), np.uint8)
    classes[100:300, 90:300], classes[100:200, 90:150] = 255, 127
    write_file(sources / "v7/annotations/all-images-semantic-masks" / row["mask_file"], encode_image(classes))
    build_dataset(sources, output, manifest)
    expected = np.zeros((224, 224), bool)
    expected[50:150, 30:100], expected[50:100, 30:50] = True, False
    (masked,) = load_masked_split(output / "xrays", "test").to_list()
    assert masked["id"] == row["id"] and np.array_equal(decode_cell(masked["lung_mask"]), expected)


def test_absent_masks_are_null_and_reported(run_build, sources, output):
    assert MASK_DOWNLOAD.url in run_build(sources)[1]
    assert not any(row["lung_mask"] for row in read_xrays(output).values())


def test_links_are_followed_under_any_name_and_cycles_end(manifest, sources, output, tmp_path):
    links = tmp_path / "links"
    links.mkdir()
    (links / "cycle").symlink_to(links)
    (links / "renamed").symlink_to(sources / "ChinaSet_AllFiles/CXR_png")
    (links / "images").symlink_to((sources / "nih/images").rename(tmp_path / "disk"))
    build_dataset(links, output, manifest)
    assert set(read_xrays(output)) == {"shenzhen/CHNCXR_0542_1", "nih/00000013_000"}


def test_rows_keep_their_order_across_row_groups(manifest, sources, output, monkeypatch):
    monkeypatch.setattr(rebuild, "_ROW_GROUP_SIZE", 2)
    (row,) = (row for row in manifest.to_pylist() if row["source"] == "tbx11k")
    ids = [f"tbx11k/{number}" for number in (4, 1, 3, 0, 2)]
    rows = [{**row, "id": name, "file": "tb0660.png"} for name in ids]
    build_dataset(sources, output, pa.Table.from_pylist(rows, manifest.schema))
    (file,) = map(pq.ParquetFile, output.glob("xrays/*"))
    assert file.num_row_groups == 3 and file.read()["id"].to_pylist() == ids


def test_existing_output_is_kept(manifest, sources, output):
    path = write_file(output / "xrays/train-nih.parquet", b"content")
    with pytest.raises(FileExistsError):
        build_dataset(sources, output, manifest)
    assert set(output.rglob("*")) == {path.parent, path} and path.read_bytes() == b"content"


def test_interrupted_build_leaves_nothing(manifest, sources, output, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    write_file(sources / "all-images-semantic-masks" / manifest["mask_file"].drop_null()[0].as_py(), b"")
    monkeypatch.setattr(rebuild, "_convert_mask", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        build_dataset(sources, output, manifest)
    assert list(output.parent.iterdir()) == [sources]


def test_sources_without_images_give_every_address_and_no_output(run_build, output, tmp_path):
    write_file(tmp_path / "sources/archive.zip", b"")
    exit_code, _, stderr = run_build(tmp_path / "sources")
    assert exit_code == 2 and all(download.url in stderr for download in DOWNLOADS.values()) and not output.exists()


def test_sources_with_only_unreadable_images_name_one(manifest, output, tmp_path):
    write_file(tmp_path / "sources" / PATHS["tbx11k/tb0660"], b"a Git LFS pointer")
    with pytest.raises(FileNotFoundError, match=r"tb0660\.png"):
        build_dataset(tmp_path / "sources", output, manifest)


def test_sources_must_be_a_directory(manifest, output, tmp_path):
    with pytest.raises(NotADirectoryError):
        build_dataset(tmp_path / "absent", output, manifest)


def test_manifest_has_unique_ids_and_no_group_in_two_splits(full_manifest):
    rows = full_manifest.to_pandas().dropna(subset="split")
    assert set(rows["source"]) == set(DOWNLOADS) == set(SOURCES)
    assert rows["id"].is_unique and rows["mask_file"].dropna().is_unique
    assert rows.groupby("group")["split"].nunique().max() == 1


def test_manifest_agrees_with_the_stored_dataset(full_manifest, shared_data, manifest, sources, output):
    build_dataset(sources, output, manifest)
    stored_not_frontal = pq.read_schema(shared_data / "not-frontal.parquet")
    assert pq.read_schema(output / "not-frontal.parquet").equals(stored_not_frontal)
    schema, all_rows = pq.read_schema(output / "xrays/test-nih.parquet"), full_manifest.to_pandas()
    columns = [name for name in schema.names if name in all_rows]
    for path in [*shared_data.glob("xrays/test-*"), *shared_data.glob("xrays/external-*")]:
        split, source = path.stem.split("-")
        rows = all_rows[(all_rows["split"] == split) & (all_rows["source"] == source)]
        stored = pq.read_table(path)
        assert stored.schema.equals(schema)
        assert full_manifest.take(rows.index.to_numpy()).select(columns).equals(stored.select(columns))
        for expected_hash, cell in zip(rows["hash"], stored["image"][:10].to_pylist(), strict=False):
            actual_hash = compute_perceptual_hash(np.asarray(Image.open(io.BytesIO(cell["bytes"])).convert("L")))
            assert (int(actual_hash, 16) ^ int(expected_hash, 16)).bit_count() <= 8
