"""The ways to install the committed package, each in a new environment outside the checkout."""

import json
import site
import subprocess
import sys
import venv
from pathlib import Path

import httpx
import numpy as np
import pytest
from serving import find_free_port, is_listening, wait_until
from synthetic import encode_image, write_file

REPOSITORY = Path(__file__).parents[1]
MAX_PREDICT_ONLY_BYTES = 600e6

pytestmark = [pytest.mark.integration, pytest.mark.slow]


def run_command(*command, check=True):
    return subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=check).stdout


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create(tmp_path / "venv", symlinks=True, with_pip=True)
    return tmp_path / "venv"


@pytest.fixture
def clone(tmp_path):
    # pip makes a partial clone, which a hosting service allows.
    run_command("git", "clone", "--quiet", "--config", "uploadpack.allowFilter=true", REPOSITORY, tmp_path / "clone")
    return tmp_path / "clone"


def test_predict_only_install_is_small_and_names_what_other_commands_need(environment, clone, synthetic_chest_file):
    pip, cxr = environment / "bin" / "pip", environment / "bin" / "cxr"
    run_command(pip, "install", "--requirement", clone / "requirements-predict.txt")
    run_command(pip, "install", "--no-deps", clone)
    assert sum(path.lstat().st_size for path in environment.rglob("*")) < MAX_PREDICT_ONLY_BYTES
    output = run_command(cxr, "predict", synthetic_chest_file, "--format", "jsonl", "--heatmaps", "maps")
    assert json.loads(output)["status"] == "ok" and list(Path("maps").rglob("*.png"))
    assert "normal" in run_command(cxr, "predict", synthetic_chest_file)
    for arguments in (
        ["demo"],
        ["train", "--data", ".", "--output", "run"],
        ["evaluate", "--data", "."],
        ["export", "compact", "--output", "exported"],
        ["predict", synthetic_chest_file, "--model", "resnet50"],
    ):
        result = subprocess.run([cxr, *arguments], capture_output=True, text=True)
        assert result.returncode == 2 and "not installed" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_predicts_serves_and_trains(origin, environment, clone, synthetic_chest_file, tmp_path):
    pip, cxr = environment / "bin" / "pip", environment / "bin" / "cxr"
    requirement = f"git+{clone.as_uri()}"
    if origin == "wheel":
        run_command(sys.executable, "-m", "pip", "wheel", "--no-deps", clone)
        (requirement,) = tmp_path.glob("*.whl")
    run_command(pip, "install", "--no-deps", requirement)
    # The dependencies are this environment's. Its editable install is not, since a .pth file's are not processed.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    module_path = run_command(environment / "bin" / "python", "-c", "import cxr_hf; print(cxr_hf.__file__)")
    assert module_path.startswith(str(environment))
    assert json.loads(run_command(cxr, "predict", synthetic_chest_file, "--format", "jsonl"))["status"] == "ok"

    port = find_free_port()
    with subprocess.Popen([cxr, "demo", "--port", str(port)]) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port))
            assert "not a medical device" in httpx.get(f"http://127.0.0.1:{port}", timeout=60).text
        finally:
            process.terminate()

    for index, image in enumerate(np.random.default_rng(0).integers(256, size=(16, 64, 64), dtype=np.uint8)):
        write_file(tmp_path / "data" / "ab"[index % 2] / f"{index}.png", encode_image(image))
    run_command(
        cxr, "train", "--data", "data", "--output", "run", "--start", "compact", "--steps", 2, "--batch-size", 4
    )
    assert (tmp_path / "run" / "results.json").exists()
