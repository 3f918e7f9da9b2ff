import gzip
import json

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import create_pixels, create_png, get_by_id, has_warning, list_skipped, load_directory, write_images
from synthetic import write_dicom, write_file

from cxr_hf.data.config import ColumnMapping, SplitConfig
from cxr_hf.data.examples import Example, SkipCode
from cxr_hf.data.label_tables import create_examples, parse_label_table, read_label_table
from cxr_hf.data.labels import match_findings
from cxr_hf.data.layouts import index_dataset
from cxr_hf.data.splits import assign_splits

NIH_HEADER = (
    "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
    "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],"
)
CHEXPERT_HEADER = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pleural Effusion,Support Devices"
VINBIGDATA_HEADER = "image_id,class_name,class_id,rad_id,x_min,y_min,x_max,y_max"


def write_lines(path, *lines):
    content = "\n".join(lines).encode()
    return write_file(path, gzip.compress(content) if path.suffix == ".gz" else content)


def list_targets(examples):
    return [(example.label, example.findings) for example in examples]


def read_targets(directory, *lines, known_labels=(), **options):
    columns = ColumnMapping(**options)
    table = read_label_table(write_lines(directory / "labels.csv", *lines), columns)
    return list_targets(create_examples(parse_label_table(table, columns, known_labels)))


def write_nih(root, patient_count=16):
    cells = ["No Finding", "Effusion|Pleural_Thickening", "Effusion", "No Finding"]
    rows = {
        f"{patient:08}_{visit:03}.png": f"{cells[(patient + visit) % 4]},{visit},{patient},58,M,PA,2682,2749,0.1,0.1,"
        for patient in range(patient_count)
        for visit in range(2)
    }
    write_images(root, [f"images_00{index % 2}/images/{name}" for index, name in enumerate(rows)])
    write_lines(root / "test_list.txt", *list(rows)[:4])
    return write_lines(root / "Data_Entry_2017.csv", NIH_HEADER, *map(",".join, rows.items()))


@pytest.mark.integration
def test_nih_keeps_official_test_split_and_round_trips_through_splits_csv(tmp_path):
    labels_path = write_nih(tmp_path / "data" / "nih")
    labels_path.write_text(labels_path.read_text().replace("Effusion,1,1,", "Hernia,1,1,"))  # a test image
    dataset = load_directory(tmp_path / "data")
    assert dataset.findings == ["effusion", "pleural_thickening"] and has_warning(dataset, "dropped: hernia")
    assert sorted(dataset.splits["test"]["id"].str[-16:]) == labels_path.with_name("test_list.txt").read_text().split()
    assert dataset.rows.groupby(dataset.rows["id"].str[-16:-8])["split"].nunique().eq(1).all()
    assert dataset.summary["counts"]["test"] == {"nih": {"abnormal": 3, "normal": 1}}
    assert get_by_id(dataset, "finding_pleural_thickening")["nih/images_001/images/00000000_001.png"] == 1
    assert load_directory(tmp_path / "data", labels_path).rows.equals(dataset.rows)

    dataset.save(tmp_path / "run")
    repeated = load_directory(tmp_path / "data", tmp_path / "run/splits.csv", split_seed=3)
    assert repeated.summary["fingerprint"] == dataset.summary["fingerprint"]


@pytest.mark.parametrize("root", ["", "archive/"])
@pytest.mark.parametrize("directory", ["", "images/", "images_001/images/"])
def test_nih_table_is_found_beside_its_images(tmp_path, root, directory):
    write_images(tmp_path, [f"{root}{directory}00000001_000.png"])
    write_lines(tmp_path / root / "Data_Entry_2017_v2020.csv", NIH_HEADER, "00000001_000.png,Mass|Hernia")
    assert index_dataset(tmp_path, None, ColumnMapping()).examples[0].findings == {"hernia": 1, "mass": 1}


def test_class_directories_take_precedence_over_a_published_table(tmp_path):
    write_images(tmp_path, ["Mass/00000001_000.png", "Mass+Edema/00000002_000.png", "Edema/00000003_000.png"])
    write_lines(tmp_path / "Data_Entry_2017.csv", NIH_HEADER, "00000001_000.png,Mass|Hernia")
    examples = index_dataset(tmp_path, None, ColumnMapping()).examples
    assert sorted(list_targets(examples)) == [("Edema", {}), ("Mass", {}), ("Mass+Edema", {})]


def test_chexpert_has_patients_splits_and_no_lateral_view(tmp_path):
    rows = {
        "train/patient00001/study1/view1_frontal.jpg": "Female,68,Frontal,AP,1.0,,0.0,1.0",
        "train/patient00001/study2/view1_frontal.jpg": "Female,68,Frontal,AP,,-1.0,1.0,",
        "train/patient00001/study2/view2_lateral.jpg": "Female,68,Lateral,,,-1.0,1.0,",
        "train/patient00002/study1/view1_frontal.jpg": "Male,40,Frontal,PA,,-1.0,,1.0",
        "train/patient00003/study1/view1_frontal.jpg": "Male,40,Frontal,PA,,,,",
        "valid/patient64541/study1/view1_frontal.jpg": "Male,73,Frontal,AP,0.0,1.0,0.0,0.0",
    }
    write_images(tmp_path, rows)
    for split in ("train", "valid"):
        lines = [f"CheXpert-v1.0-small/{path},{cells}" for path, cells in rows.items() if path.startswith(split)]
        write_lines(tmp_path / f"{split}.csv", CHEXPERT_HEADER, *lines)
    index = index_dataset(tmp_path, None, ColumnMapping())
    assert list_targets(index.examples) == [
        ("normal", {"edema": 0, "pleural_effusion": 0, "support_devices": 1}),
        ("abnormal", {"pleural_effusion": 1, "support_devices": 0}),
        ("", {"pleural_effusion": 0, "support_devices": 1}),
        ("abnormal", {"edema": 1, "pleural_effusion": 0, "support_devices": 0}),
    ]
    assert [(example.patient, example.split) for example in index.examples] == [
        *[("patient00001", "train")] * 2,
        ("patient00002", "train"),
        ("patient64541", "validation"),
    ]
    assert list_skipped(index) == [(list(rows)[2], SkipCode.LATERAL), (list(rows)[4], SkipCode.NO_LABEL)]
    assert len(index_dataset(tmp_path, None, ColumnMapping(view_column="none")).examples) == 5


def test_mimic_study_labels_apply_to_its_frontal_images(tmp_path):
    write_images(tmp_path / "files/p10", ["p101/s51/a.jpg", "p101/s51/b.jpg", "p101/s51/c.jpg", "p102/s52/d.jpg"])
    header = "subject_id,study_id,Edema,No Finding"
    write_lines(tmp_path / "mimic-cxr-2.0.0-chexpert.csv.gz", header, "101,51,1.0,", "102,52,,1.0", "103,53,,1.0")
    write_lines(tmp_path / "mimic-cxr-2.0.0-metadata.csv.gz", "dicom_id,ViewPosition", "a,PA", "b,LL", "c,", "d,AP")
    write_lines(tmp_path / "mimic-cxr-2.0.0-split.csv.gz", "dicom_id,split", "a,train", "c,train", "d,validate")
    index = index_dataset(tmp_path, None, ColumnMapping())
    assert index.examples == [
        Example("files/p10/p101/s51/a.jpg", "abnormal", patient="101", split="train", findings={"edema": 1}),
        Example("files/p10/p101/s51/c.jpg", "abnormal", patient="101", split="train", findings={"edema": 1}),
        Example("files/p10/p102/s52/d.jpg", "normal", patient="102", split="validation", findings={"edema": 0}),
    ]
    assert list_skipped(index) == [("files/p10/p101/s51/b.jpg", SkipCode.LATERAL), ("s53", SkipCode.MISSING_FILE)]


@pytest.mark.parametrize(
    ("policy", "minority", "label"),
    [("ignore", None, "normal"), ("negative", 0, "normal"), ("positive", 1, "abnormal")],
)
def test_vinbigdata_takes_majority_of_radiologists(tmp_path, policy, minority, label):
    annotations = {
        "a": [("Nodule/Mass", 1), ("Nodule/Mass", 1), ("Cardiomegaly", 2), ("Cardiomegaly", 3), ("Cardiomegaly", 1)],
        "b": [("No finding", 1), ("No finding", 2), ("No finding", 3)],
        "c": [("No finding", 4), ("No finding", 5), ("Nodule/Mass", 6)],
        "d": [("Cardiomegaly", 1), ("Nodule/Mass", 2), ("No finding", 3)],
    }
    for image in annotations:
        write_dicom(tmp_path / f"train/{image}.dicom", create_pixels(image))
    lines = [f"{image},{name},0,R{reader},,,," for image, rows in annotations.items() for name, reader in rows]
    write_lines(tmp_path / "train.csv", VINBIGDATA_HEADER, *sorted(lines, key=lambda line: line[2:]))
    index = index_dataset(tmp_path, None, ColumnMapping(uncertain_labels=policy))
    actual = [
        (each.label, each.findings.get("cardiomegaly"), each.findings.get("nodule_mass")) for each in index.examples
    ]
    assert actual == [
        ("abnormal", 1, minority),
        ("normal", 0, 0),
        (label, 0, minority),
        ("abnormal", minority, minority),
    ]
    assert not index.repeated_ids and not index.skipped


def test_boxes_without_readers_are_merged(tmp_path):
    assert read_targets(tmp_path, "image_id,class_name,x_min", "a,Mass,1", "a,Edema,7", "b,Mass,3") == [
        ("abnormal", {"edema": 1, "mass": 1}),
        ("abnormal", {"edema": 0, "mass": 1}),
    ]


def test_finding_columns_of_several_readers_are_merged(tmp_path):
    lines = ["image_id,rad_id,Enlarged PA,No finding", "a,R1,1,0", "a,R2,1,0", "a,R3,0,1", "b,R1,0,1"]
    assert read_targets(tmp_path, *lines) == [("abnormal", {"enlarged_pa": 1}), ("normal", {"enlarged_pa": 0})]


LIST_FORMATS = [
    *(lambda names, text=text: text.join(names) or "No Finding" for text in ("|", " | ", ";", "; ", ",", ", ")),
    str,
    json.dumps,
]
NAMES = {"Edema": "edema", "Pleural Effusion": "pleural_effusion", "Nodule/Mass": "nodule_mass"}


@pytest.mark.integration
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.sampled_from(list(NAMES)), unique=True), max_size=5), st.sampled_from(LIST_FORMATS))
def test_lists_and_columns_give_equal_targets(tmp_path_factory, rows, format_list):
    rows = [*rows, list(NAMES), *([name] for name in NAMES)]
    expected = [
        ("abnormal" if names else "normal", {key: name in names for name, key in NAMES.items()}) for names in rows
    ]
    directory = tmp_path_factory.getbasetemp()
    lines = [f"{index}\t{format_list(names)}" for index, names in enumerate(rows)]
    assert read_targets(directory, "file\tfindings", *lines) == expected
    lines = [",".join([str(index), *("x" * (name in names) for name in NAMES)]) for index, names in enumerate(rows)]
    assert read_targets(directory, ",".join(["file", *NAMES]), *lines) == expected


def test_list_that_names_a_known_label_stays_a_class(tmp_path):
    assert read_targets(tmp_path, "file,label", "a,A|B", "b,A", known_labels=["A|B"]) == [("A|B", {}), ("A", {})]


def test_tables_of_one_dataset_share_their_findings(tmp_path):
    for split, cell in {"train": "Edema|Mass", "test": "Mass"}.items():
        write_images(tmp_path, [f"{split}/0.png"])
        write_lines(tmp_path / split / "metadata.csv", "file_name,label", f"0.png,{cell}")
    assert index_dataset(tmp_path, None, ColumnMapping()).examples[0].findings == {"edema": 0, "mass": 1}


def test_finding_cells_may_have_any_number_format(tmp_path):
    assert read_targets(tmp_path, "file;Edema;Mass;Nodule", "a;1,0;\u22121,0;0.0e+00") == [
        ("abnormal", {"edema": 1, "nodule": 0})
    ]


def test_only_finding_columns_are_read(tmp_path):
    lines = ["Name,Study 4", ",file,Sex,fold,Weight,Notes,Edema,Mass,ICU", "0,a,1,0,80,,0,0,1", "1,b,0,1,71,,-1,0,0"]
    assert [findings.keys() for _, findings in read_targets(tmp_path, *lines)] == [
        {"edema", "mass", "icu"},
        {"mass", "icu"},
    ]
    assert read_targets(tmp_path, *lines, label_column="edema, Mass") == [
        ("normal", {"edema": 0, "mass": 0}),
        ("", {"mass": 0}),
    ]
    assert read_targets(tmp_path, *lines, label_column="Edema") == [("0", {}), ("-1", {})]


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["file,Edema,Mass", "a,1,0", "b,0,1", "c,l,0"], {}, "row 4: the finding 'Edema' .* got 'l'"),
        (["file,Edema,Mass,Hernia", "a,1,0,mild"], {}, "row 2: the finding 'Hernia'"),
        (["file,Edema,edema", "a,1,0"], {}, "two columns"),
        (["file,Edema,Mass", "a,1,0"], {"label_column": "Edema,Hernia"}, "'Hernia'"),
        (["file,Edema,Mass,split", "a,1,0,later"], {}, "row 2: the split .* got 'later'"),
        (["file,Edema", "a,1"], {}, "--label-column"),
    ],
)
def test_invalid_finding_columns_are_rejected(tmp_path, lines, options, message):
    with pytest.raises(ValueError, match=message):
        read_targets(tmp_path, *lines, **options)


@pytest.mark.parametrize("has_class_labels", [True, False])
def test_list_column_of_datasets_directory_has_findings(tmp_path, has_class_labels):
    names, indices = ["Edema", "Mass"], [[0, 1], [], None, [1], [0]]
    kind = datasets.ClassLabel(names=names) if has_class_labels else datasets.Value("string")
    columns = {
        "image": [{"bytes": create_png(index), "path": None} for index in range(5)],
        "labels": indices if has_class_labels else [row and [names[index] for index in row] for row in indices],
        "view": ["PA", "AP", "PA", "PA", "lateral"],
    }
    features = datasets.Features(image=datasets.Image(), labels=datasets.Sequence(kind), view=datasets.Value("string"))
    datasets.Dataset.from_dict(columns, features).to_parquet(tmp_path / "train-0.parquet")
    index = index_dataset(tmp_path, None, ColumnMapping())
    assert list_targets(index.examples) == [
        ("abnormal", {"edema": 1, "mass": 1}),
        ("normal", {"edema": 0, "mass": 0}),
        ("abnormal", {"edema": 0, "mass": 1}),
    ]
    assert [file.read() for file in index.files] == [create_png(0), create_png(1), create_png(3)]
    assert list_skipped(index) == [("train/2", SkipCode.NO_LABEL), ("train/4", SkipCode.LATERAL)]


def test_findings_beside_labels_are_unknown_in_a_source_that_never_lists_them(tmp_path):
    findings = ["Edema|Mass", "No Finding", "Tuberculosis", None]
    write_parquet(tmp_path, label=["other", None, "other", "covid"], source=list("xxyy"), findings=findings)
    assert list_targets(index_dataset(tmp_path, None, ColumnMapping()).examples) == [
        ("other", {"edema": 1, "mass": 1}),
        ("", {"edema": 0, "mass": 0}),
        ("other", {"tuberculosis": 1}),
        ("covid", {}),
    ]


def write_parquet(directory, **columns):
    images = [{"bytes": create_png(index), "path": None} for index in range(len(columns["label"]))]
    datasets.Dataset.from_dict({"image": images, **columns}).to_parquet(directory / "train-0.parquet")
    return directory


@pytest.mark.parametrize("texts", [["clear lungs", "Mr Doe, small effusion"], ["Clear. | See prior.", "Edema|Mass"]])
def test_report_text_is_not_a_list_of_findings(tmp_path, texts):
    index = index_dataset(write_parquet(tmp_path, label=["a", None], findings=texts), None, ColumnMapping())
    assert list_targets(index.examples) == [("a", {})] and list_skipped(index) == [("train/1", SkipCode.NO_LABEL)]


def test_abnormal_column_is_a_target_from_0_to_1(tmp_path):
    index = index_dataset(write_parquet(tmp_path, label=[None] * 2, abnormal=[None, 0.85]), None, ColumnMapping())
    assert [(example.id, example.abnormal) for example in index.examples] == [("train/1", 0.85)]
    with pytest.raises(ValueError, match="'abnormal'"):
        index_dataset(write_parquet(tmp_path, label=["a"], abnormal=[85.0]), None, ColumnMapping())


@pytest.mark.parametrize("seed", range(5))
def test_rare_findings_reach_train_and_validation(seed):
    counts = {"rare": 2, "uncommon": 20, "common": 100}
    examples = [Example("", "normal", findings=dict.fromkeys(counts, 0))] * 100
    for name, count in counts.items():
        examples += [Example("", "abnormal", findings=dict.fromkeys(counts, 0) | {name: 1})] * count
    splits, _ = assign_splits(examples, range(len(examples)), SplitConfig(split_seed=seed))
    assert set(splits[100:102]) == {"train", "validation"}
    assert abs(splits[102:122].count("validation") - 3) <= 1 and abs(splits[102:122].count("test") - 3) <= 1


def test_synonym_is_matched_only_without_the_exact_name():
    assert match_findings(["pleural_effusion", "ild"], ["effusion"]) == {"pleural_effusion": "effusion", "ild": "ild"}
    assert match_findings(["effusion"], ["pleural_effusion"]) == {"effusion": "pleural_effusion"}
    names = ["effusion", "pleural_effusion"]
    assert list(match_findings(names, ["effusion"]).values()) == names
