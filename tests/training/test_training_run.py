"""Whole runs of `train/run.py` on a toy task."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from serving import ROOT, find_free_port
from tiny_models import TINY
from toy_task import OPTIONS, RECIPE, SHORT_RECIPE, TINY_MODEL, read_predictions, write_toy_task

from cxr_hf import cli, predict
from cxr_hf.benchmark.leaderboard.entries import add_entry, read_entry
from cxr_hf.data.config import SplitConfig
from cxr_hf.training import accelerator, trainer
from cxr_hf.training.recipes import RECIPES
from cxr_hf.training.run import main, train
from cxr_hf.training.task import ClassificationTask
from cxr_hf.utils.storage import read_json

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_toy_task(tmp_path_factory.mktemp("toy"), {"train": 30, "val": 21, "test": 11})


def assert_same_weights(first, second):
    torch.testing.assert_close(
        *(load_file(directory / "model.safetensors") for directory in (first, second)), rtol=0, atol=0
    )
    assert read_json(first / "config.json") == read_json(second / "config.json")


def test_training_on_an_image_directory_gives_a_model_that_predicts(data, tmp_path):
    main(["--data", str(data), "--output", str(tmp_path), *OPTIONS, "--steps", "60", "--evaluations", "3"])
    predictions = predict(data / "test", tmp_path)
    assert [prediction["label"] for prediction in predictions] == [
        Path(prediction["file"]).parent.name for prediction in predictions
    ]
    saved = [float(row["p_left"]) for row in read_predictions(tmp_path)]
    assert sorted(saved) == pytest.approx(
        sorted(prediction["probabilities"]["left"] for prediction in predictions), abs=0.01
    )
    assert read_json(tmp_path / "results.json")["by_split"]["test"]["accuracy"]["count"] == 22
    assert {file.name for file in (tmp_path / "curves").glob("*.png")} == {"loss.png", "accuracy.png", "recall.png"}
    assert not (tmp_path / "cache").exists()
    assert read_json(tmp_path / "preprocessor_config.json")["crop_borders"]
    with pytest.raises(FileExistsError, match="--output"):
        train("compact", RECIPE, data, tmp_path)


def test_new_run_can_be_added_to_the_leaderboard(data, tmp_path):
    run_directory = tmp_path / "run"
    options = [*OPTIONS, "--steps", "2", "--evaluations", "1"]
    assert cli.main(["train", "--data", str(data), "--output", str(run_directory), *options]) == 0
    entry = read_entry(add_entry(str(run_directory), tmp_path / "board"))
    assert entry.parameter_count and len(entry.predictions) == 22


@pytest.mark.usefixtures("without_slow_steps")
def test_start_fine_tunes_a_trained_model(data, tmp_path):
    def load_weights(name):
        return load_file(tmp_path / name / "model.safetensors")

    train("compact", replace(RECIPE, preparation={"crop_margin": 0.1}), data, tmp_path / "first")
    start = ["--start", str(tmp_path / "first"), "--steps", "2", "--evaluations", "1"]
    head_only = [*start, *OPTIONS, "--trainable", "classifier", "--learning-rate", "1e-6"]
    main(["--data", str(data), "--output", str(tmp_path / "same"), *head_only])
    torch.testing.assert_close(load_weights("same"), load_weights("first"), rtol=0, atol=1e-4)
    assert read_json(tmp_path / "same" / "preprocessor_config.json")["crop_margin"] == 0.1
    assert [run["recipe"] for run in read_json(tmp_path / "same" / "run.json")["start_runs"]] == ["compact"]

    three_labels = write_toy_task(tmp_path / "toy", {"train": 8, "val": 4}, ("left", "right", "top"))
    main(["--data", str(three_labels), "--output", str(tmp_path / "three"), *head_only])
    changed = [
        name for name, tensor in load_weights("three").items() if not torch.equal(tensor, load_weights("first")[name])
    ]
    assert sorted(changed) == ["classifier.bias", "classifier.weight"]
    assert str(tmp_path) not in (tmp_path / "three" / "run.json").read_text()

    with pytest.raises(SystemExit, match="--start"):
        main(["--data", str(data), "--output", str(tmp_path / "other"), *start])
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("platform", ["linux", "darwin"])  # fork, or spawn
@pytest.mark.usefixtures("without_slow_steps")
@pytest.mark.slow
def test_loader_workers_do_not_change_the_weights(platform, data, tmp_path, monkeypatch):
    recipe = replace(RECIPE, steps=4, evaluations=1)
    train("compact", recipe, data, tmp_path / "no-workers")
    monkeypatch.setenv("CXR_NUM_WORKERS", "1")
    monkeypatch.setattr(accelerator, "sys", SimpleNamespace(platform=platform))
    train("compact", recipe, data, tmp_path / "workers")
    assert_same_weights(tmp_path / "no-workers", tmp_path / "workers")


@pytest.mark.parametrize("files", [{"notes.txt": "mine"}, {"run.json": '{"by": "another program"}'}])
@pytest.mark.usefixtures("without_slow_steps")
def test_unrelated_directory_is_not_modified(files, data, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(FileExistsError, match="--output"):
        train("compact", RECIPE, data, tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == files


@pytest.mark.usefixtures("without_slow_steps")
def test_invalid_input_is_one_line_and_leaves_the_directory_usable(data, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*dropuot"):
        main(["--data", str(data), "--output", str(tmp_path), "--model", '{"dropuot": 0.1}'])
    with pytest.raises(SystemExit, match=r"error: .*typo"):
        main(["--data", str(data / "typo"), "--output", str(tmp_path)])
    train("compact", replace(RECIPE, steps=1), data, tmp_path)
    assert read_json(tmp_path / "run.json")["outcome"]["steps"] == 1


@pytest.mark.parametrize("overrides", [{}, {"trainable": r"backbone\.layer4|classifier", "cached_epochs": 1}])
@pytest.mark.usefixtures("without_slow_steps")
def test_run_interrupted_mid_epoch_resumes_to_the_same_weights(overrides, data, tmp_path, monkeypatch):
    recipe = replace(RECIPE, model=TINY_MODEL | {"dropout": 0.3}, save_every=5, **overrides)
    train("compact", recipe, data, tmp_path / "uninterrupted")
    save_state = trainer.save_state

    def interrupt_at_step_10(directory, state, *rest):
        if state.step == 10:
            raise KeyboardInterrupt
        save_state(directory, state, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "save_state", interrupt_at_step_10)
        train("compact", recipe, data, tmp_path / "resumed")
    with pytest.raises(FileExistsError, match="learning_rate"):
        train("compact", replace(recipe, learning_rate=0.5), data, tmp_path / "resumed")
    train("compact", recipe, data, tmp_path / "resumed")
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.slow
@pytest.mark.usefixtures("without_slow_steps")
def test_killed_process_resumes_to_the_same_weights(data, tmp_path):
    options = ["--data", str(data), *OPTIONS, "--steps", "60", "--save-every", "1", "--evaluations", "2", "--output"]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    with subprocess.Popen(
        [sys.executable, ROOT / "train/run.py", *options, tmp_path / "killed"], env=environment
    ) as run:
        while run.poll() is None and not (tmp_path / "killed" / "state.safetensors").exists():
            time.sleep(0.01)
        run.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(SystemExit, match="locked"):
                main([*options, str(tmp_path / "killed")])
        finally:
            run.kill()
    assert (tmp_path / "killed" / "state.safetensors").exists()
    for name in ("killed", "uninterrupted"):
        main([*options, str(tmp_path / name)])
    assert_same_weights(tmp_path / "uninterrupted", tmp_path / "killed")


@pytest.mark.usefixtures("without_slow_steps")
def test_early_stopping_keeps_the_best_weights(data, tmp_path, monkeypatch, capsys):
    def train_with_losses(name, losses, **overrides):
        compute, scripted = ClassificationTask.compute_validation_metrics, iter(losses)

        def compute_with_scripted_loss(*arguments):
            return compute(*arguments) | {"validation_loss": next(scripted)}

        with monkeypatch.context() as patch:
            patch.setattr(ClassificationTask, "compute_validation_metrics", compute_with_scripted_loss)
            train("compact", replace(RECIPE, warm_up=0, last_rate=1, **overrides), data, tmp_path / name)

    train_with_losses("stopped", [3, 1, 2, 2], steps=20, evaluations=10, patience=2)
    log = capsys.readouterr().err
    assert "Step 2 of 20" in log and "Early stopping at step 8 of 20" in log and "of step 4." in log
    assert "training:" not in log  # the progress bar
    train_with_losses("short", [1], steps=4, evaluations=1, patience=0)
    assert "Early stopping" not in capsys.readouterr().err
    outcome = read_json(tmp_path / "stopped" / "run.json")["outcome"]
    assert (outcome["steps"], outcome["kept_step"]) == (8, 4)
    assert_same_weights(tmp_path / "stopped", tmp_path / "short")


@pytest.mark.slow
def test_two_processes_count_each_image_once(data, tmp_path):
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", str(find_free_port()), ROOT / "train/run.py"]
    options = ["--data", data, "--output", tmp_path, *OPTIONS, "--steps", "6", "--evaluations", "2"]
    subprocess.run(
        [*launch, *options], env=os.environ | {"ACCELERATE_USE_CPU": "true", "OMP_NUM_THREADS": "1"}, check=True
    )
    assert read_json(tmp_path / "run.json")["outcome"]["processes"] == 2
    assert read_json(tmp_path / "validation.json")["accuracy"]["count"] == 42
    expected = {
        Path(prediction["file"]).name: prediction["probabilities"]["left"]
        for prediction in predict(data / "test", tmp_path)
    }
    actual = {Path(row["id"]).name: float(row["p_left"]) for row in read_predictions(tmp_path)}
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.usefixtures("without_slow_steps")
def test_folds_hold_each_image_out_once(tmp_path):
    data = write_toy_task(tmp_path / "data", {"": 15}, ("left", "right", "top"))
    train("compact", replace(SHORT_RECIPE, split=SplitConfig(folds=3)), data, tmp_path / "run")
    held_out = [row["id"] for fold in (1, 2, 3) for row in read_predictions(tmp_path / "run" / f"fold-{fold}")]
    assert len(held_out) == len(set(held_out)) == 45
    assert read_json(tmp_path / "run" / "results.json")["overall"]["accuracy"]["count"] == 45


@pytest.mark.parametrize(
    "name", [name for name in RECIPES if RECIPES[name].model_type != "cxr-timm" and "full" not in name]
)
@pytest.mark.usefixtures("without_slow_steps")
@pytest.mark.slow
def test_each_recipe_of_a_paper_model_trains_the_expected_modules(name, data, tmp_path):
    model = TINY[RECIPES[name].model_type] | {"image_size": 64}
    recipe = replace(RECIPES[name], model=model, pretrained=False, steps=2, batch_size=4, evaluations=1)
    train(name, replace(recipe, split=SplitConfig()), data, tmp_path, skip_test=True)
    outcome = read_json(tmp_path / "run.json")["outcome"]
    assert bool(set(outcome["frozen_modules"]) - {"segmenter"}) == (not name.endswith("-paper"))
    assert list(read_json(tmp_path / "results.json")["by_split"]) == ["validation"]
    assert predict(data / "test" / "left" / "testleft0.png", tmp_path)[0]["status"] == "ok"


@pytest.mark.usefixtures("without_slow_steps")
def test_tracker_receives_the_metrics(data, tmp_path):
    train("compact", RECIPE, data, tmp_path, tracker="tensorboard")
    assert any(b"validation_loss" in log.read_bytes() for log in (tmp_path / "logs").rglob("events.*"))
    with pytest.raises(ValueError, match="--tracker"):
        train("compact", RECIPE, data, tmp_path / "other", tracker="notebook")


@pytest.mark.usefixtures("without_slow_steps")
def test_each_fold_logs_to_its_own_tracker(tmp_path):
    data = write_toy_task(tmp_path / "data", {"": 10})
    train("compact", replace(SHORT_RECIPE, split=SplitConfig(folds=2)), data, tmp_path / "run", tracker="tensorboard")
    for fold in ("fold-1", "fold-2"):
        events = b"".join(path.read_bytes() for path in (tmp_path / "run/logs" / fold).glob("events.*"))
        assert events.count(b"validation_loss") == SHORT_RECIPE.evaluations
