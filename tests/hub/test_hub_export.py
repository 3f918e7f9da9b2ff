import json
import os
import shutil

import numpy as np
import pytest
import torch
from synthetic_runs import create_noisy_phantom, find_secrets, read_files, update_json, write_model

from cxr_hf import load
from cxr_hf.cli import main
from cxr_hf.hub.export import export_model
from cxr_hf.hub.space import export_space
from cxr_hf.inference.runtime import open_session
from cxr_hf.zoo.export import bundle_model
from cxr_hf.zoo.registry import ModelError

pytestmark = pytest.mark.integration


def test_export_contains_only_allowlisted_files(exported_model, user_run):
    assert {path.name for path in exported_model.iterdir() if path.suffix != ".py"} == {
        *("README.md", "card.json", "config.json", "model.safetensors"),
        *("preprocessor_config.json", "results.json", "run.json"),
    }
    assert find_secrets([path.read_bytes() for path in user_run.rglob("*") if path.is_file()], user_run)
    assert find_secrets(read_files(exported_model).values(), user_run) == []


@pytest.mark.parametrize(("umask", "file_mode", "directory_mode"), [(0o077, 0o600, 0o700), (0o002, 0o664, 0o775)])
def test_export_modes_follow_the_umask(user_run, tmp_path, umask, file_mode, directory_mode):
    previous_umask = os.umask(umask)
    try:
        output = export_model(user_run, tmp_path / "new" / "model")
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in output.iterdir()} == {file_mode}
    assert {path.stat().st_mode & 0o777 for path in (output, output.parent)} == {directory_mode}


@pytest.mark.parametrize("crop_borders", [False, True])
def test_export_and_space_keep_uncertain_labels_and_crop_borders(public_run, tmp_path, crop_borders):
    run = shutil.copytree(public_run, tmp_path / "zoo" / "compact")
    update_json(run / "config.json", uncertain_labels=["covid"])
    update_json(run / "preprocessor_config.json", crop_borders=crop_borders)
    space_model = export_space(tmp_path / "space", run.parent) / "cxr_hf" / "zoo" / "compact"
    for output in (export_model(run, tmp_path / "export"), space_model):
        assert json.loads((output / "config.json").read_text())["uncertain_labels"] == ["covid"]
        assert json.loads((output / "preprocessor_config.json").read_text())["crop_borders"] is crop_borders


def test_export_is_idempotent(exported_model, tmp_path):
    assert read_files(export_model(exported_model, tmp_path / "new" / "second")) == read_files(exported_model)


def test_onnx_export_matches_torch_and_contains_no_path(user_run, tmp_path, capsys):
    assert main(["export", str(user_run), "--output", str(tmp_path), "--onnx"]) == 0
    assert str(tmp_path) in capsys.readouterr().out
    assert find_secrets(read_files(tmp_path).values(), user_run) == []
    model, processor = load(user_run)
    pixel_values = processor([create_noisy_phantom(90, 80)] * 3)["pixel_values"]
    logits = open_session(tmp_path / "model.onnx").run(["logits"], {"pixel_values": pixel_values})[0]
    np.testing.assert_allclose(logits, model(torch.tensor(pixel_values)).logits.detach(), atol=1e-4)


def test_export_merges_trained_tensors_with_the_pretrained_backbone(public_run, tmp_path, monkeypatch):
    pretrained = load(public_run)[0]
    monkeypatch.setattr(
        type(pretrained),
        "load_pretrained_backbone",
        lambda self: self.backbone.load_state_dict(pretrained.backbone.state_dict()),
    )
    bundle_model(public_run, tmp_path / "bundled", whole=False)
    expected = load(tmp_path / "bundled")[0].state_dict()
    directory = export_model(tmp_path / "bundled", tmp_path / "whole")
    monkeypatch.undo()
    torch.testing.assert_close(load(directory)[0].state_dict(), expected, atol=0, rtol=0)


def test_export_without_a_run_is_marked_as_not_evaluated(tmp_path):
    card = (export_model(write_model(tmp_path / "plain"), tmp_path / "out") / "README.md").read_text()
    assert "not been evaluated" in card and "not calibrated" in card
    assert "license:" not in card and "model-index" not in card and "base_model" not in card


@pytest.mark.parametrize("output", [".", "keep.txt", "keep.txt/inside"])
def test_export_overwrites_nothing(user_run, tmp_path, capsys, output):
    (tmp_path / "keep.txt").write_text("mine")
    assert main(["export", str(user_run), "--output", str(tmp_path / output)]) == 2
    assert str(tmp_path / output) in capsys.readouterr().err
    assert read_files(tmp_path) == {"keep.txt": b"mine"}


@pytest.mark.parametrize("output", [".", "new/model"])
def test_late_failure_leaves_no_output(user_run, tmp_path, monkeypatch, output):
    def raise_disk_full(model, path):
        raise OSError("No space left on device")

    monkeypatch.setattr("cxr_hf.zoo.export.export_onnx", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        export_model(user_run, tmp_path / output, onnx=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["model.safetensors", "results.json", "run.json"])
def test_export_rejects_a_truncated_file(user_run, tmp_path, name):
    run = shutil.copytree(user_run, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:100])
    with pytest.raises(ModelError):
        export_model(run, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [run]


@pytest.mark.parametrize("arguments", [[], ["compact", "--space"], ["--space", "--onnx"]])
def test_export_command_requires_either_a_model_or_space(tmp_path, capsys, arguments):
    assert main(["export", *arguments, "--output", str(tmp_path)]) == 2
    assert "--space" in capsys.readouterr().err
