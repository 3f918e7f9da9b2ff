"""Uploads to the mock Hub."""

import json
import subprocess
import sys

import pytest
from mock_hub import READ_TOKEN, Repository, run_mock_hub
from synthetic import encode_image, write_file
from synthetic_runs import USER_LABELS, create_noisy_phantom, find_secrets, write_model

from cxr_hf.cli import main
from cxr_hf.hub.access import PushError
from cxr_hf.hub.push import push_model

_DOWNLOAD_SCRIPT = """
import sys
import cxr_hf.auto
from cxr_hf.cli import main
from transformers import AutoModelForImageClassification

run, image, output = sys.argv[1:]
assert AutoModelForImageClassification.from_pretrained("org/tubes").config.num_labels == 2
assert main(["predict", image, "--model", "org/tubes", "--format", "jsonl"]) == 0
assert main(["predict", image, "--model", run, "--format", "jsonl"]) == 0
assert main(["export", "org/tubes", "--output", output]) == 0
"""


@pytest.fixture
def forbid_export(monkeypatch):
    monkeypatch.setattr("cxr_hf.hub.export.export_model", lambda *args, **kwargs: pytest.fail("the export started"))


@pytest.mark.integration
def test_push_is_private_and_uploads_no_user_data(hub, user_run, exported_model, capsys):
    assert main(["push", str(user_run), "org/tubes"]) == 0
    assert f"{hub.endpoint}/org/tubes (private)" in capsys.readouterr().out
    repository = hub.models["org/tubes"]
    assert repository.private and repository.commit_count == 1
    assert set(repository.files) == {path.name for path in exported_model.iterdir()}
    assert repository.files["model.safetensors"] in hub.received
    assert find_secrets(hub.received, user_run) == []


@pytest.mark.integration
@pytest.mark.slow
def test_pushed_model_loads_predicts_and_exports_with_the_same_card(hub, tmp_path, user_run):
    run = write_model(tmp_path / "run", id2label=dict(enumerate(USER_LABELS)), chest_gate=False)
    for name in ("run.json", "results.json"):
        write_file(run / name, (user_run / name).read_bytes())
    push_model(run, "org/tubes")
    image = write_file(tmp_path / "chest.png", encode_image(create_noisy_phantom(200, 180)))
    command = [sys.executable, "-c", _DOWNLOAD_SCRIPT, run, image, tmp_path / "export"]
    result = subprocess.run(command, env=hub.environment, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    from_hub, local = map(json.loads, result.stdout.splitlines()[:2])
    assert from_hub["probabilities"] == pytest.approx(local["probabilities"], abs=1e-5)
    assert list(from_hub["probabilities"]) == USER_LABELS
    assert (tmp_path / "export" / "README.md").read_bytes() == hub.models["org/tubes"].files["README.md"]


@pytest.mark.integration
def test_public_flag_creates_a_public_repository(hub, user_run):
    assert main(["push", str(user_run), "org/tubes", "--public"]) == 0
    assert not hub.models["org/tubes"].private


@pytest.mark.parametrize("is_private", [False, True])
def test_push_rejects_a_repository_with_another_visibility(hub, user_run, forbid_export, is_private):
    hub.models["org/tubes"] = Repository(is_private)
    with pytest.raises(PushError, match="--public"):
        push_model(user_run, "org/tubes", private=not is_private)
    assert hub.models["org/tubes"] == Repository(is_private)


@pytest.mark.integration
def test_push_rejects_a_repository_made_public_during_the_export(hub, user_run, exported_model, monkeypatch):
    def export(*args, **kwargs):
        hub.models["org/tubes"] = Repository(private=False)
        return exported_model

    monkeypatch.setattr("cxr_hf.hub.export.export_model", export)
    with pytest.raises(PushError, match="--public"):
        push_model(user_run, "org/tubes")
    assert hub.models["org/tubes"].files == {}


@pytest.mark.integration
def test_push_deletes_stale_files_only(hub, tmp_path):
    existing = dict.fromkeys(("model.onnx", "results.json", "run.json", "paper.pdf"), b"old")
    hub.models["org/tubes"] = Repository(private=True, files=dict(existing))
    push_model(write_model(tmp_path / "plain"), "org/tubes")
    assert set(existing) & set(hub.models["org/tubes"].files) == {"paper.pdf"}


@pytest.mark.parametrize(("token", "message"), [("", "hf auth login"), ("expired", "401"), (READ_TOKEN, "read-only")])
def test_invalid_token_fails_before_the_export(hub, user_run, forbid_export, monkeypatch, capsys, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    assert main(["push", str(user_run), "org/tubes"]) == 2
    assert message in capsys.readouterr().err
    assert hub.models == {}


def test_unreachable_hub_fails_before_the_export(user_run, forbid_export, tmp_path, monkeypatch):
    with run_mock_hub(tmp_path) as hub:
        hub.patch_client(monkeypatch)
    with pytest.raises(PushError, match=hub.endpoint):
        push_model(user_run, "org/tubes")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(PushError, match="HF_HUB_OFFLINE"):
        push_model(user_run, "org/tubes")


@pytest.mark.parametrize("arguments", [["compact", "tubes"], ["compact", "org/two words"], ["org/tubes"]])
def test_invalid_arguments_send_no_request(hub, arguments):
    assert main(["push", *arguments]) == 2
    assert hub.received == []


def test_missing_model_creates_no_repository(hub, tmp_path):
    assert main(["push", str(tmp_path / "missing"), "org/tubes"]) == 2
    assert hub.models == {}
