import csv
import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from synthetic import PATIENT_ID, create_phantom, encode_image, write_dicom, write_file

from cxr_hf import __version__, predict
from cxr_hf.cli import create_parser, main
from cxr_hf.zoo.registry import list_bundled_models


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main(list(map(str, arguments))), *capsys.readouterr())


def test_predict_jsonl_matches_python_api(run_cli, synthetic_chest_file):
    status, output, _ = run_cli("predict", synthetic_chest_file, "--format", "JSONL")
    assert status == 0
    assert [json.loads(output)] == predict(synthetic_chest_file)


def test_predict_exits_1_for_unreadable_file_and_0_for_rejected_image(run_cli):
    write_file("blank.png", encode_image(create_phantom() * 0))
    write_file("empty.png", b"")
    assert run_cli("predict", "blank.png")[0] == 0
    status, output, _ = run_cli("predict", "empty.png", "blank.png")
    assert status == 1
    _, error_row, rejected_row = output.splitlines()
    assert error_row.startswith("error") and f"empty.png: {predict('empty.png')[0]['reason']}" in error_row
    assert rejected_row.startswith("refused") and f"blank.png: {predict('blank.png')[0]['reason']}" in rejected_row


@pytest.mark.integration
def test_predict_streams_complete_rows_until_interrupted(tmp_path):
    file = str(write_file(tmp_path / "a.png", encode_image(create_phantom())))
    set_handler = "signal.signal(signal.SIGINT, signal.default_int_handler)"  # a shell's background job ignores SIGINT
    code = f"import signal, sys; {set_handler}; from cxr_hf.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "predict"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--format", "jsonl", *[file] * 3000], **pipes) as process:
        lines = [process.stdout.readline()]
        process.send_signal(signal.SIGINT)
        lines += process.stdout.readlines()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert len(lines) < 3000
    assert {json.loads(line)["file"] for line in lines} == {file}


@pytest.mark.parametrize("command", [["predict"], ["convert", "--output", "out"]])
@pytest.mark.parametrize("terminals", [[], ["stdout"], ["stderr"], ["stdout", "stderr"]])
def test_progress_bar_is_shown_if_only_stderr_is_a_terminal(run_cli, monkeypatch, command, terminals):
    monkeypatch.setattr("cxr_hf.utils.parallel.PROGRESS_DELAY_SECONDS", -1)
    for name in terminals:
        monkeypatch.setattr(getattr(sys, name), "isatty", lambda: True)
    assert ("files/s" in run_cli(*command, "a.png", "b.png")[2]) == (terminals == ["stderr"])


def test_version_option_prints_package_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"cxr {__version__}\n"


def get_subparsers():
    (action,) = create_parser()._subparsers._group_actions
    return action.choices


@pytest.mark.parametrize("command", get_subparsers())
def test_every_option_has_help_and_shows_its_default(command):
    parser = get_subparsers()[command]
    with pytest.raises(SystemExit, match="0"):
        parser.parse_args(["--help"])
    assert [action.dest for action in parser._actions if not action.help] == []
    with_default = [action for action in parser._actions if action.default and action.dest != "help"]
    assert [action.dest for action in with_default if "%(default)s" not in action.help] == []


def test_train_help_shows_the_defaults_of_the_default_recipe():
    from cxr_hf.training.recipes import RECIPES

    parser = get_subparsers()["train"]
    parser.parse_args(["--data", "images", "--output", "run"])
    help_texts = {action.dest: action.help for action in parser._actions}
    assert help_texts["batch_size"].endswith(f"(default: {RECIPES['compact'].batch_size}, or that of another --recipe)")
    assert help_texts["seed"].endswith("(default: 0)")


def test_train_exits_2_with_one_line_for_invalid_option(run_cli):
    status, _, errors = run_cli("train", "--data", ".", "--output", "out", "--batch-size", "0")
    assert status == 2 and len(errors.splitlines()) == 1 and "batch_size" in errors


def test_predict_exits_2_for_unknown_model(run_cli):
    status, output, errors = run_cli("predict", "any.png", "--model", "compcat")
    assert (status, output) == (2, "")
    assert "'compcat'" in errors


def test_predict_escapes_file_names(run_cli):
    names = ["=HYPERLINK(1).png", "two\nlines\x1b[2J.png"]
    for name in names:
        write_file(name, b"")
    rows = list(csv.DictReader(io.StringIO(run_cli("predict", *names, "--format", "csv")[1])))
    assert [row["file"] for row in rows] == ["'" + names[0], names[1]]
    table = run_cli("predict", *names)[1]
    assert len(table.splitlines()) == 3
    assert "\x1b" not in table


def test_heat_maps_neither_overwrite_nor_become_input(run_cli, synthetic_chest, tmp_path):
    original = write_file(tmp_path / "in" / "a.png", encode_image(synthetic_chest)).read_bytes()
    _, output, _ = run_cli("predict", "in", "--heatmaps", "in", "--format", "jsonl")
    assert json.loads(output)["heatmap"] == "in/a-2.png"
    assert (tmp_path / "in" / "a.png").read_bytes() == original
    assert Image.open("in/a-2.png").size == (448, 448)


def test_convert_writes_each_image_without_tags(run_cli, tmp_path):
    write_dicom("in/a/IM0001", create_phantom())
    write_dicom("in/b/IM0001", 255 - create_phantom())
    write_file("in/broken.png", b"\x89PNG")
    status, _, errors = run_cli("convert", "in", "--output", "out")
    assert status == 1
    assert "broken.png" in errors
    assert np.array_equal(Image.open("out/a/IM0001.png"), create_phantom())
    assert np.array_equal(Image.open("out/b/IM0001.png"), 255 - create_phantom())
    assert PATIENT_ID.encode() not in (tmp_path / "out" / "a" / "IM0001.png").read_bytes()


def test_heat_maps_mirror_the_input_directories(run_cli, synthetic_chest):
    files = [write_file(f"in/{patient}/study/IM0001", encode_image(synthetic_chest[::4, ::4])) for patient in "ab"]
    for output_directory, arguments in (("from-directory", ["in"]), ("from-files", files)):
        output = run_cli("predict", *arguments, "--heatmaps", output_directory, "--format", "jsonl")[1]
        paths = [json.loads(line)["heatmap"] for line in output.splitlines()]
        assert paths == [f"{output_directory}/{patient}/study/IM0001.png" for patient in "ab"]


def test_csv_is_utf_8_in_any_locale(tmp_path, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", stdout)
    main(["predict", str(write_file(tmp_path / "Łódź é.png", b"")), "--format", "csv"])
    assert "Łódź é.png" in stdout.buffer.getvalue().decode()


def test_convert_crops_to_the_shutter(run_cli):
    edges = {"UpperHorizontal": 11, "LowerHorizontal": 90, "LeftVertical": 6, "RightVertical": 70}
    write_dicom(
        "a.dcm", create_phantom(), ShutterShape="RECTANGULAR", **{f"Shutter{name}Edge": edges[name] for name in edges}
    )
    run_cli("convert", "a.dcm", "--output", "out")
    assert np.array_equal(Image.open("out/a.png"), create_phantom()[10:90, 5:70])


def test_convert_reads_real_dicom(run_cli, chest_file, chest):
    shutil.copy(chest_file, "scan.dcm")
    assert run_cli("convert", "scan.dcm", "--output", "out")[0] == 0
    assert np.array_equal(Image.open("out/scan.png"), chest)


def test_models_lists_every_bundled_model(run_cli):
    lines = run_cli("models")[1].splitlines()
    assert [line.split()[0] for line in lines[1 : 1 + len(list_bundled_models())]] == list_bundled_models()
    assert lines[1].startswith("compact (default)")


@pytest.mark.integration
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_stdout_gives_one_line_and_status_2():
    command = [sys.executable, "-c", "import sys; from cxr_hf.cli import main; sys.exit(main(['models']))"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run(command, env=environment, stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, f"cxr: [Errno 28] {os.strerror(errno.ENOSPC)}\n")


def test_unexpected_exception_gives_one_line_and_status_2(run_cli, monkeypatch):
    monkeypatch.setattr("cxr_hf.cli.leaderboard.run_models", lambda arguments: 1 / 0)
    status, _, errors = run_cli("models")
    assert status == 2 and len(errors.splitlines()) == 1 and "ZeroDivisionError" in errors


@pytest.mark.integration
def test_invalid_split_option_gives_one_line_that_names_it(run_cli):
    status, _, errors = run_cli("audit", "--data", ".", "--output", "out", "--test-share", "2")
    assert status == 2 and len(errors.splitlines()) == 1 and errors.startswith("cxr: test_share")


def test_missing_dependency_is_named(run_cli, monkeypatch):
    monkeypatch.setattr("cxr_hf.cli.leaderboard.run_models", lambda arguments: __import__("absent_library"))
    status, _, errors = run_cli("models")
    assert status == 2 and "absent_library" in errors and "--no-deps" in errors
