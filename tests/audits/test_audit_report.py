"""The `cxr audit` command, and the files that it writes."""

import errno
from pathlib import Path

import pytest
from audit_fixtures import (
    LUNG_MASK,
    create_chest,
    create_clean_rows,
    create_marked_image,
    create_rows,
    get_entry,
    get_statuses,
    write_dataset,
)
from playwright.sync_api import Error
from serving import find_chromium, launch_chromium
from synthetic import PATIENT_ID, PATIENT_NAME, write_dicom, write_file
from third_party_models import save_vit

from cxr_hf.benchmark.audits import model_context
from cxr_hf.benchmark.audits.report import write_report
from cxr_hf.cli import main
from cxr_hf.data.parquet import load_split
from cxr_hf.utils.storage import read_json

LABEL, SOURCE, FILE_STEM = "<b>{{ 7*7 }}", "</td><script>alert(1)</script>", '"><img src=x onerror=alert(1)>'


def run_command(dataset, output_directory, *options):
    return main(["audit", "--data", str(dataset), "--output", str(output_directory), *options])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """It has a marker, a shared patient, a duplicate DICOM file and an unreadable file, and markup in every name."""
    rows = create_rows(12, "train", labels=["normal", LABEL]) + create_rows(12, "test", "south", ["normal", LABEL])
    rows[0] |= {"file": f"{FILE_STEM}.dcm", "patient": "mrn-secret"}
    rows[24] |= {"file": "copy.dcm", "patient": "mrn-secret"}
    rows[1] |= {"file": f"{FILE_STEM}.png"}
    for row in rows[24:]:
        row["source"] = SOURCE
    directory = write_dataset(tmp_path_factory.mktemp("data"), rows, create_marked_image)
    for row in (rows[0], rows[24]):
        write_dicom(directory / row["file"], create_chest("copied", False))
    write_file(directory / rows[1]["file"], b"\x89PNG\r\n\x1a\n")
    return directory


@pytest.fixture(scope="module")
def report_directory(dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    assert run_command(dataset, directory) == 1  # a file was unreadable
    return directory


@pytest.mark.integration
def test_report_omits_patient_ids_and_local_paths(report_directory, dataset):
    assert get_statuses(read_json(report_directory / "audit.json"))["shared_patients"] == "fail"
    for path in report_directory.iterdir():
        text = path.read_text()
        assert "copy.dcm" in text
        assert [secret for secret in (PATIENT_ID, PATIENT_NAME, "mrn-secret", str(dataset)) if secret in text] == []


@pytest.mark.browser
def test_page_escapes_names_and_makes_no_request(report_directory):
    report, url = read_json(report_directory / "audit.json"), (report_directory / "audit.html").as_uri()
    assert report["format_version"] == 1
    try:
        with launch_chromium() as browser:
            page, requests = browser.new_page(viewport={"width": 390, "height": 800}), []
            page.on("request", lambda request: requests.append(request.url))
            page.goto(url)
            text, statuses = page.text_content("body"), page.locator("section .status").all_text_contents()
            image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            script_count = page.locator("script").count()
            page_width = page.evaluate("document.documentElement.scrollWidth")
    except Error:
        if find_chromium():
            raise
        pytest.skip("needs Chromium: install it, or run `playwright install chromium`")
    assert [name for name in (LABEL, SOURCE, f"{FILE_STEM}.dcm", f"{FILE_STEM}.png") if name not in text] == []
    assert all(entry["rule"] in text for entry in report["audits"] if entry["verdict"] != "not run")
    assert statuses == list(get_statuses(report).values())
    assert len(image_widths) == sum(len(entry["pictures"]) for entry in report["audits"]) > 0
    assert all(image_widths)
    assert (script_count, page_width, requests) == (0, 390, [url])


@pytest.mark.integration
def test_no_pictures_keeps_statuses_and_omits_files(report_directory, dataset, tmp_path):
    run_command(dataset, tmp_path, "--no-pictures")
    assert get_statuses(read_json(tmp_path / "audit.json")) == get_statuses(read_json(report_directory / "audit.json"))
    for path in tmp_path.iterdir():
        assert [fragment for fragment in ("base64", ".dcm", ".png") if fragment in path.read_text()] == []


@pytest.mark.parametrize(
    ("options", "expected_fragment"),
    [
        (["--sample", "3"], "got 3"),
        (["--only", "model"], "got 'model'"),
        (["--model", "no such model"], "no such model"),
        (["--before-2020", "nowhere"], "nowhere"),
        (["--data", "no such directory"], "no such directory"),
    ],
)
@pytest.mark.integration
def test_invalid_option_is_named_and_writes_nothing(dataset, tmp_path, capsys, options, expected_fragment):
    assert run_command(dataset, tmp_path / "new", *options) == 2
    assert expected_fragment in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_existing_report_is_not_overwritten(dataset, tmp_path, capsys):
    write_file(tmp_path / "audit.html", b"existing")
    assert run_command(dataset, tmp_path) == 2
    assert "audit.html" in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"existing"]


def test_write_report_can_be_retried_after_full_disk(report_directory, tmp_path, monkeypatch):
    report, write_text = read_json(report_directory / "audit.json"), Path.write_text

    def fail_on_html(path, content, **options):
        write_text(path, content[:10], **options)
        if path.suffix == ".html":
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fail_on_html)
        with pytest.raises(OSError) as raised:
            write_report(report, tmp_path)
    assert raised.value.errno == errno.ENOSPC
    assert list(tmp_path.iterdir()) == []
    assert write_report(report, tmp_path).read_bytes() == (report_directory / "audit.html").read_bytes()


@pytest.mark.integration
def test_rejected_images_are_counted_and_pass_no_audit(tmp_path):
    run_command(
        write_dataset(tmp_path / "data", create_clean_rows()), tmp_path, "--model", "compact", "--only", "model"
    )
    report = read_json(tmp_path / "audit.json")
    assert report["sample"]["refused"] == 80
    assert get_statuses(report) == dict.fromkeys(get_statuses(report), "not run") | {"held_out_source": "fail"}


@pytest.mark.integration
def test_third_party_classifier_is_audited_with_renamed_labels(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(model_context, "compute_lung_mask", lambda image: LUNG_MASK)
    dataset = write_dataset(tmp_path / "data", create_rows(10, "test"), dropped_columns=["split"])
    model = save_vit(tmp_path / "vit", ["LABEL_0", "LABEL_1"], chest_gate=False)
    renames = ["--rename", "LABEL_0=normal", "--rename", "LABEL_1=covid"]
    assert run_command(dataset, tmp_path, "--model", str(model), "--only", "model", *renames) == 0
    report, output = read_json(tmp_path / "audit.json"), capsys.readouterr().out
    assert report["model"] == "vit"
    for entry in (get_entry(report, name) for name in ("calibration", "harmless_changes", "borders")):
        assert f"20 images. {entry['rule']}" in output


@pytest.mark.network
@pytest.mark.slow
def test_every_model_audit_runs_on_real_xrays(shared_data, tmp_path):
    validation = load_split(shared_data / "xrays", "validation")
    keys = list(zip(validation["source"][:], validation["label"][:], strict=True))
    for label, count in (("normal", 10), ("pneumonia", 36)):
        for index in [index for index, key in enumerate(keys) if key == ("kermany", label)][:count]:
            write_file(tmp_path / "data" / label / f"{index}.jpg", validation[index]["image"]["bytes"])
    options = ["--model", "compact", "--only", "model", "--unseen", "--before-2020", "all"]
    assert run_command(tmp_path / "data", tmp_path, *options) == 0
    report = read_json(tmp_path / "audit.json")
    skipped = [name for name, status in get_statuses(report).items() if status == "not run"]
    assert skipped == ["finding_shift", "finding_calibration", "finding_gain"]  # the dataset has no findings
    assert get_entry(report, "lungs_removed")["figures"]["views"]["whole"]["auc"]["value"] > 0.8
