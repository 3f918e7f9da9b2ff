import shutil

import cv2
import pytest
from samples import (
    create_pixels,
    create_png,
    get_by_id,
    has_warning,
    list_skipped,
    load_directory,
    shrink_image,
    write_class_directories,
    write_images,
)
from synthetic import PATIENT_ID, encode_image, write_dicom, write_file

from cxr_hf.data.cache import ImageCache
from cxr_hf.data.config import ColumnMapping, SplitConfig
from cxr_hf.data.dataset import decode_dataset, read_splits, split_dataset
from cxr_hf.data.examples import SkipCode
from cxr_hf.data.layouts import index_dataset

pytestmark = pytest.mark.integration


def test_class_directories_are_split_by_label(tmp_path):
    root = write_class_directories(tmp_path / "data", ("Effusion", "NORMAL", "肺炎"), 20)
    write_images(root, [".ipynb_checkpoints/0.png", "loose.png"])
    write_file(root / "Effusion/Thumbs.db", b"junk")
    dataset = load_directory(root)
    sizes = {"train": 14, "validation": 3, "test": 3}
    labels = ("Effusion", "normal", "肺炎")
    assert dataset.summary["counts"] == {split: {"all": dict.fromkeys(labels, size)} for split, size in sizes.items()}
    assert dataset.splits["train"].columns.tolist() == ["id", "label", "source", "group", "split", "path", "abnormal"]
    assert list_skipped(dataset) == [("loose.png", SkipCode.NO_LABEL)]
    assert "could not be identified" in dataset.summary["grouping"] and dataset.summary["credits"] == []
    assert get_by_id(load_directory(root, split_seed=1)) != get_by_id(dataset)
    assert get_by_id(load_directory(root, held_out=False)) == {
        name: split for name, split in get_by_id(dataset).items() if split != "test"
    }


@pytest.mark.parametrize(("validation_count", "cause"), [(0, "was missing"), (1, "had only 2 images")])
def test_missing_or_small_validation_is_filled_from_train(tmp_path, validation_count, cause):
    for split, count in {"train": 20 - validation_count, "val": validation_count, "test": 2}.items():
        write_images(tmp_path / "data", [f"{split}/{label}/{index}.png" for label in "ab" for index in range(count)])
    dataset = load_directory(tmp_path / "data")
    assert dataset.summary["counts"]["validation"] == {"all": {"a": 3, "b": 3}} and has_warning(dataset, cause)
    assert all((split == "test") == name.startswith("test") for name, split in get_by_id(dataset).items())


def test_near_duplicate_of_held_out_image_is_skipped(tmp_path):
    root = tmp_path / "data"
    write_images(root, [f"{split}/{label}/{i}.png" for split in ("train", "test") for label in "ab" for i in range(6)])
    gamma_corrected = (255 * (cv2.resize(create_pixels("test/a/0.png"), (150, 120)) / 255) ** 0.8).astype("uint8")
    write_file(root / "train/a/copy.jpg", encode_image(gamma_corrected, "JPEG", quality=60))
    for held_out in (True, False):
        dataset = load_directory(root, held_out=held_out)
        assert list_skipped(dataset) == [("train/a/copy.jpg", SkipCode.LEAKAGE)] and has_warning(dataset, "leak")
    assert get_by_id(load_directory(root))["test/a/0.png"] == "test"
    assert "train/a/copy.jpg" in get_by_id(load_directory(root, copy_similarity=1))


def test_identical_images_with_two_labels_are_skipped(tmp_path, capsys):
    root = write_class_directories(tmp_path / "data")
    write_file(root / "dog/same.bmp", encode_image(create_pixels("cat/0.png"), "BMP"))
    write_file(root / "cat/again.png", create_png("cat/1.png"))
    dataset = load_directory(root)
    assert list_skipped(dataset) == [("cat/0.png", SkipCode.LABEL_CONFLICT), ("dog/same.bmp", SkipCode.LABEL_CONFLICT)]
    assert has_warning(dataset, "2 images are identical")
    assert any("cat/0.png" in line and "dog/same.bmp" in line for line in capsys.readouterr().err.splitlines())
    assert get_by_id(dataset, "group")["cat/again.png"] == get_by_id(dataset, "group")["cat/1.png"]


def test_dicom_is_grouped_by_patient_id_without_storing_it(tmp_path):
    root = tmp_path / "data"
    for index in range(24):
        write_dicom(root / "ab"[index % 2] / f"IM{index}", create_pixels(index), PatientID=f"{PATIENT_ID}-{index // 4}")
    write_dicom(root / "a/side", create_pixels("side"), ViewPosition="LL")
    dataset = load_directory(root)
    dataset.save(tmp_path / "run")
    groups = get_by_id(dataset, "group")
    assert len({(index // 4, groups[f"{'ab'[index % 2]}/IM{index}"]) for index in range(24)}) == 6
    assert sorted(set(groups.values())) == list("123456")
    assert "PatientID" in dataset.summary["grouping"]
    assert list_skipped(dataset) == [("a/side", SkipCode.NOT_FRONTAL_CHEST)]
    written = [*(tmp_path / "run").iterdir(), *(tmp_path / "cache").rglob("*.npy")]
    assert not any(PATIENT_ID.encode() in file.read_bytes() for file in written)


def test_patient_id_on_every_file_is_a_placeholder(tmp_path):
    for index in range(12):
        write_dicom(tmp_path / "data" / "ab"[index % 2] / f"{index}.dcm", create_pixels(index))
    dataset = load_directory(tmp_path / "data")
    assert len(set(get_by_id(dataset, "group").values())) == 12 and has_warning(dataset, "placeholder")


def test_folds_test_each_image_once_and_ignore_provided_test(tmp_path):
    root = tmp_path / "data"
    names = [f"train/{label}/{index}.png" for label in "ab" for index in range(9)]
    write_images(root, [*names, "test/a/0.png"])
    folds = [load_directory(root, folds=3, fold=fold) for fold in (1, 2, 3)]
    assert sorted(name for dataset in folds for name in dataset.splits["test"]["id"]) == names
    assert all(sorted(get_by_id(dataset)) == names for dataset in folds)
    assert all(dataset.summary["counts"]["test"] == {"all": {"a": 3, "b": 3}} for dataset in folds)
    with pytest.raises(ValueError, match="fold must be from 1 to 3, got 0"):
        load_directory(root, folds=3)


def test_fingerprint_depends_on_content_and_not_on_location(tmp_path):
    root = write_class_directories(tmp_path / "data")
    fingerprints = [
        load_directory(root).summary["fingerprint"],
        load_directory(root, split_seed=1).summary["fingerprint"],
    ]
    assert load_directory(shutil.copytree(root, tmp_path / "far/away")).summary["fingerprint"] == fingerprints[0]
    write_file(root / "cat/0.png", create_png("another"))
    fingerprints.append(load_directory(root).summary["fingerprint"])
    (root / "dog").rename(root / "fox")
    assert len({*fingerprints, load_directory(root).summary["fingerprint"]}) == 4


def test_image_and_its_flip_share_a_group(tmp_path):
    root = write_class_directories(tmp_path / "data")
    for index in range(10):
        write_file(root / f"cat/mirror{index}.png", encode_image(create_pixels(f"cat/{index}.png")[:, ::-1].copy()))
    groups = get_by_id(load_directory(root), "group")
    assert all(groups[f"cat/mirror{index}.png"] == groups[f"cat/{index}.png"] for index in range(10))
    assert len(set(groups.values())) == 20


def test_decoded_dataset_keeps_rows_that_the_split_drops(tmp_path):
    root = write_class_directories(tmp_path / "data")
    write_file(root / "cat/00.png", b"\x89PNG truncated")
    write_file(root / "dog/same.png", create_png("cat/0.png"))
    index = index_dataset(root, None, ColumnMapping())
    decoded = decode_dataset(index, ImageCache(tmp_path / "cache", shrink_image))
    rows = split_dataset(decoded, SplitConfig()).rows
    assert list_skipped(decoded) == [("cat/00.png", SkipCode.UNREADABLE)]
    assert rows["id"].tolist() == [example.id for example in index.examples if example.id != "cat/00.png"]
    assert rows.loc[rows["split"] == "", "id"].tolist() == ["cat/0.png", "dog/same.png"]
    assert rows.equals(load_directory(root).rows)


def test_splits_csv_round_trips_formulas_and_missing_value_markers(tmp_path):
    dataset = load_directory(write_class_directories(tmp_path / "data", ("=SUM(1,2)", "NA"), 4))
    dataset.save(tmp_path / "run")
    actual = [
        (example.id, example.label, example.source, example.patient, example.split)
        for example in read_splits(tmp_path / "run")
    ]
    assert sorted(actual) == sorted(dataset.rows.drop(columns=["path", "abnormal"]).itertuples(index=False, name=None))
    assert '"=' not in (tmp_path / "run/splits.csv").read_text()
    assert read_splits(tmp_path) == []


def test_report_limits_each_skip_code_separately(tmp_path, capsys):
    root = write_images(write_class_directories(tmp_path / "data", count=4), [f"{index}.png" for index in range(25)])
    write_file(root / "dog/corrupt.png", b"\x89PNG truncated")
    load_directory(root)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 22 and "dog/corrupt.png" in lines[20] and " 5 " in lines[21]


def test_held_out_source_becomes_the_external_split(tmp_path):
    names = [f"{source}/{index}.png" for source in ("North", "South") for index in range(12)]
    root = write_images(tmp_path / "data", names)
    rows = [f"{name},{'ab'[index % 2]},{name[:5]},{index % 23}" for index, name in enumerate(names)]
    labels = write_file(tmp_path / "labels.csv", "\n".join(["file,label,source,patient", *rows]).encode())
    dataset = load_directory(root, labels, hold_out_source="south")
    assert set(dataset.splits["external"]["id"]) == set(names[12:])
    assert list_skipped(dataset) == [("North/0.png", SkipCode.LEAKAGE)]  # its patient is also in South
    with pytest.raises(ValueError, match="North, South"):
        load_directory(root, labels, hold_out_source="East")
