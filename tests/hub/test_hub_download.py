"""Downloads from the mock Hub into an empty cache."""

import shutil
import subprocess
import sys

import pytest
import timm
from mock_hub import Repository
from safetensors.torch import save, save_file
from synthetic_runs import write_model

from cxr_hf.models.backbones import PINNED_REVISIONS
from cxr_hf.models.lung_segmenter import LungSegmenter
from cxr_hf.models.registry import ARCHITECTURES, create_model
from cxr_hf.zoo.export import bundle_model
from cxr_hf.zoo.registry import (
    ZOO_DIRECTORY,
    DownloadError,
    ModelError,
    list_bundled_models,
    read_model_json,
    resolve_model_directory,
)
from cxr_hf.zoo.weights import load, load_start, load_trained_weights

pytestmark = pytest.mark.integration

OVERFLOWING_TIMEOUT = "1500000000"
BACKBONE = "test_resnet.r160_in1k"


def run_script(hub, script, **variables):
    """Run with the package's telemetry setting instead of the mock's."""
    environment = {name: value for name, value in hub.environment.items() if "TELEMETRY" not in name} | variables
    assert not hub.home.exists()
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def create_backbone_files(bias):
    weights = timm.create_model(BACKBONE).state_dict()
    weights["bn1.bias"].fill_(bias)
    return {"model.safetensors": save(weights)}


def test_every_bundled_backbone_is_pinned():
    names = {LungSegmenter().backbone_name}
    for model in list_bundled_models():
        config = read_model_json(ZOO_DIRECTORY / model, "config.json")
        names.update(ARCHITECTURES[config["model_type"]].config_class.from_dict(config).backbone_names)
    assert {timm.models.get_pretrained_cfg(name).hf_hub_id for name in names} <= PINNED_REVISIONS.keys()


@pytest.mark.parametrize(("metadata", "expected"), [({}, 1), ({f"revision:timm/{BACKBONE}": "b" * 40}, 2)])
def test_stored_revision_overrides_the_pin_which_overrides_main(hub, tmp_path, monkeypatch, metadata, expected):
    revisions = {"a" * 40: create_backbone_files(1), "b" * 40: create_backbone_files(2)}
    hub.models[f"timm/{BACKBONE}"] = Repository(False, create_backbone_files(3), revisions=revisions)
    monkeypatch.setitem(PINNED_REVISIONS, f"timm/{BACKBONE}", "a" * 40)
    model, path = create_model("cxr-timm", backbone=BACKBONE), tmp_path / "trained.safetensors"
    save_file({"classifier.bias": model.classifier.bias}, path, {"format": "pt"} | metadata)
    assert load_trained_weights(model, path).backbone.bn1.bias[0] == expected
    hub.received.clear()
    load_trained_weights(model, path)
    assert hub.received == []
    assert load_start(model) == {f"timm/{BACKBONE}": "a" * 40}


@pytest.mark.parametrize(("revision", "error"), [("main", ModelError), ("c" * 40, DownloadError)])
def test_unusable_stored_revision_never_falls_back_to_main(hub, tmp_path, revision, error):
    hub.models[f"timm/{BACKBONE}"] = Repository(False, create_backbone_files(3))
    model, path = create_model("cxr-timm", backbone=BACKBONE), tmp_path / "trained.safetensors"
    save_file({"classifier.bias": model.classifier.bias}, path, {f"revision:timm/{BACKBONE}": revision})
    with pytest.raises(error):
        load_trained_weights(model, path)


def test_bundled_difference_keeps_its_backbone_after_main_changes(hub, tmp_path):
    files, run = create_backbone_files(1), write_model(tmp_path / "run")
    hub.models[f"timm/{BACKBONE}"] = Repository(False, files)
    model = load(run)[0]
    load_start(model)
    model.save_pretrained(run)
    (run / "run.json").write_text("{}")
    bundle_model(run, tmp_path / "bundled", whole=False)
    hub.models[f"timm/{BACKBONE}"] = Repository(False, create_backbone_files(2), revisions={"v1": files})
    shutil.rmtree(hub.home)
    assert load(tmp_path / "bundled")[0].backbone.bn1.bias[0] == 1


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/1", "a" * 40])
def test_model_is_downloaded_at_its_revision(hub, revision):
    hub.models["org/model"] = Repository(False, {"config.json": b"new"}, revisions={revision: {"config.json": b"old"}})
    assert (resolve_model_directory("org/model") / "config.json").read_text() == "new"
    assert (resolve_model_directory(f"org/model@{revision}") / "config.json").read_text() == "old"
    with pytest.raises(ModelError, match="typo"):
        resolve_model_directory("org/model@typo")


def test_local_or_malformed_model_sends_no_request(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs" / "model@v1").mkdir(parents=True)
    assert resolve_model_directory("runs/model@v1") == tmp_path / "runs" / "model@v1"
    for name in ("runs/typo@refs/pr/1", "org/model@", "org/model:small", "compact@v1"):
        with pytest.raises(ModelError):
            resolve_model_directory(name)
    assert hub.received == []


@pytest.mark.slow
def test_backbone_downloads_with_a_large_timeout_and_again_if_truncated(hub):
    hub.models[f"timm/{BACKBONE}"] = Repository(private=False, files=create_backbone_files(7))
    script = (
        "import os, pathlib\n"
        "from cxr_hf.models.backbones import create_backbone\n"
        "for _ in range(2):\n"
        f"    print(create_backbone({BACKBONE!r}, pretrained=True).bn1.bias[0].item())\n"
        "    os.truncate(next(pathlib.Path(os.environ['HF_HOME']).rglob('snapshots/*/model.safetensors')), 500)"
    )
    assert run_script(hub, script, HF_HUB_ETAG_TIMEOUT=OVERFLOWING_TIMEOUT) == "7.0\n7.0\n"
    assert hub.received
    # No request is telemetry, and no user agent names the torch version.
    assert all(f"/timm/{BACKBONE}/".encode() in request and b"torch/" not in request for request in hub.received)


@pytest.mark.parametrize("first_import", ["cxr_hf", "huggingface_hub.constants"])
def test_repository_downloads_with_large_timeouts_in_either_import_order(hub, first_import):
    hub.models["org/model"] = Repository(private=False, files={"config.json": b"{}"})
    script = (
        f"import {first_import}\n"
        "from cxr_hf.zoo.registry import resolve_model_directory\n"
        "print((resolve_model_directory('org/model') / 'config.json').read_text())"
    )
    timeouts = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), OVERFLOWING_TIMEOUT)
    assert run_script(hub, script, **timeouts) == "{}\n"
