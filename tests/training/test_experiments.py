import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from filelock import FileLock
from synthetic import encode_image, write_file
from tiny_models import SMALL_RESNET, TINY
from toy_task import create_toy_image

from cxr_hf.benchmark.audits import BASELINE_TITLES
from cxr_hf.data.cache import load_cached_image
from cxr_hf.experiments.cli import main
from cxr_hf.experiments.definitions import COMPARISONS, EXPERIMENTS, GROUPS, PAPERS, plan_runs
from cxr_hf.experiments.results import PROTOCOLS, compute_paper_results
from cxr_hf.experiments.runner import Runner, fit_shortcut_baselines, load_study_dataset
from cxr_hf.experiments.storage import ADULTS, BUNDLED_DIRECTORY, DEVELOPMENT, FOLDS, OFFICIAL, Run, RunId, RunStore
from cxr_hf.experiments.tables import (
    BLOCK_PATTERN,
    BLOCKS,
    describe_ranking,
    fill_blocks,
    publish_study,
    render_comparison,
)
from cxr_hf.models.modeling_mles_net import BACKBONES
from cxr_hf.training.accelerator import create_accelerator
from cxr_hf.training.feature_cache import FeatureCache
from cxr_hf.training.run_directory import acquire_run_directory
from cxr_hf.training.task import ClassificationTask

PAGE = Path(__file__).parents[2] / "docs" / "papers.md"
IMAGE_SIZE = 32
# The patch position for each (source, label). The normal adults of rsna look like covid.
PATCHES = {
    ("kermany", "normal"): "left",
    ("kermany", "pneumonia"): "right",
    ("cohen", "covid"): "top",
    ("rsna", "normal"): "top",
    ("bimcv", "covid"): "top",
    ("cohen", "other"): "left",
    ("cohen", None): "right",
}


def shrink_recipe(recipe, steps=2):
    model = {**recipe.model, **TINY[recipe.model_type], "image_size": IMAGE_SIZE}
    if recipe.model.get("backbone") in BACKBONES.values():  # whose features a frozen MLES-Net shares
        model |= {"backbone": recipe.model["backbone"], "backbone_arguments": SMALL_RESNET}
    return replace(recipe, model=model, pretrained=False, steps=steps, batch_size=6)


def run_experiments(dataset, run_ids, edit_recipe=shrink_recipe):
    """Returns the runs that failed."""
    runner = Runner(dataset, edit_recipe=edit_recipe)
    runner.run_all(run_ids)
    return runner.failures


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each patient has two images."""
    directory, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for split, count in {"train": 10, "validation": 2, "test": 4}.items():
        rows = [
            {
                "id": f"{split}-{source}-{label}-{index}",
                "group": f"{split}-{source}-{label}-{index // 2}",
                "source": source,
                "label": label,
                "image": {"bytes": encode_image(create_toy_image(patch, rng)), "path": None},
            }
            for (source, label), patch in PATCHES.items()
            for index in range(count)
        ]
        datasets.Dataset.from_list(rows).to_parquet(directory / f"{split}-0.parquet")
    return directory


@pytest.fixture
def dataset(data, tmp_path):
    return load_study_dataset(data, tmp_path / "study", IMAGE_SIZE)


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    monkeypatch.setattr("accelerate.Accelerator.free_memory", lambda self: None)  # it costs more than a tiny run


@pytest.mark.integration
@pytest.mark.slow
def test_every_experiment_runs_and_fills_its_table(dataset, monkeypatch):
    filled_directories, fill = [], FeatureCache.fill

    def record_fill(cache, *arguments, **options):
        filled_directories.append(cache.directory)
        fill(cache, *arguments, **options)

    monkeypatch.setattr(FeatureCache, "fill", record_fill)
    run_ids = plan_runs(list(PAPERS), "cached", [0])
    run_ids += plan_runs([name for name, experiment in EXPERIMENTS.items() if not experiment.features], "short", [0])
    run_ids += [RunId(name, "paper", protocol.splits[0], 0) for name, protocol in PROTOCOLS.items()]
    assert run_experiments(dataset, run_ids) == {}

    store = RunStore(dataset.directory)
    assert {run.id.row for run in store.runs} == set(EXPERIMENTS)
    assert len(filled_directories) == len(set(filled_directories)) > 0
    assert "not run" not in render_comparison(store, "fusion-parts")
    assert render_comparison(store, "mles-comparators").count("Budget: ") == 2
    budgets = [result["budget"].split(",")[0] for result in compute_paper_results(dataset.directory)]
    assert budgets == ["nothing frozen"] * 2 + ["layers after the backbones"] * 2  # one fold of five is not enough


@pytest.mark.parametrize("budget", ["cached", "short", "paper"])
def test_experiments_of_a_table_share_a_budget_and_differ(budget):
    for name in COMPARISONS:
        recipes = [experiment.create_recipe(budget) for experiment in GROUPS[name]]
        assert len({repr(recipe) for recipe in recipes}) == len(recipes)
        assert len({(recipe.batch_size, name == "mhsa-epochs" or recipe.epochs) for recipe in recipes}) == 1
        assert all(EXPERIMENTS[experiment.name] == experiment for experiment in GROUPS[name])


@pytest.mark.integration
def test_study_keeps_the_published_folds_if_the_rows_are_reordered(data, dataset, tmp_path, monkeypatch):
    for path in data.iterdir():
        pq.write_table(pq.read_table(path)[::-1], write_file(tmp_path / "reversed" / path.name, b""))
    monkeypatch.setattr("cxr_hf.experiments.runner.BUNDLED_DIRECTORY", dataset.directory)
    reordered = load_study_dataset(tmp_path / "reversed", tmp_path / "new", IMAGE_SIZE)
    assert reordered.index.has_same_images(dataset.index)
    np.testing.assert_array_equal(*(list(map(load_cached_image, each.image_paths)) for each in (reordered, dataset)))


@pytest.mark.parametrize("budget", ["cached", "short", "paper"])
def test_experiments_use_none_of_the_bundled_recipes_methods(budget):
    for experiment in EXPERIMENTS.values():
        recipe = experiment.create_recipe(budget)
        assert recipe.augmentation in ("mles", "fusion", "none")
        assert (recipe.sampling, recipe.two_questions, recipe.min_image_size) == ("shuffled", False, 0)


def test_index_with_other_patient_groups_has_the_same_images():
    index = RunStore().index
    assert index.has_same_images(replace(index, group=index.id))
    assert not index.has_same_images(replace(index, fold=index.fold[::-1]))


def test_names_are_unambiguous():
    names = [*PAPERS, *GROUPS, *EXPERIMENTS]
    assert len(names) == len(set(names))


@pytest.mark.integration
def test_binary_fusion_mirrors_images_as_its_paper_does(dataset, monkeypatch):
    transforms, create = [], ClassificationTask.create_transform
    monkeypatch.setattr(
        ClassificationTask, "create_transform", lambda *arguments: transforms.append(create(*arguments))
    )
    run_experiments(dataset, [RunId("track-fusion-two", "paper", FOLDS[0], 0)])
    assert [transform.keywords for transform in transforms] == [{"flips": True}]


def test_study_rejects_the_directory_of_a_running_classifier(data, tmp_path):
    with acquire_run_directory(create_accelerator(), tmp_path, {}, "results.json"), pytest.raises(FileExistsError):
        load_study_dataset(data, tmp_path, IMAGE_SIZE)


def test_folds_are_grouped_by_patient_and_train_only_on_the_papers_sources(dataset):
    index = dataset.index
    assert np.array_equal(sum(index.get_held_out_mask(fold) for fold in FOLDS), index.part == DEVELOPMENT)
    for split in (OFFICIAL, *FOLDS):
        is_training = index.get_training_mask(split)
        assert set(index.source[is_training]) == {"kermany", "cohen"}
        assert not any(image_id.startswith("test") for image_id in index.id[is_training])
        assert not set(index.group[is_training]) & set(index.group[~is_training])
    assert set(index.label) == {"normal", "pneumonia", "covid"}
    assert set(index.id[index.part == ADULTS]) == {f"test-rsna-normal-{number}" for number in range(4)}


@pytest.mark.integration
@pytest.mark.parametrize("budget", ["cached", pytest.param("short", marks=pytest.mark.slow)])
def test_track_learns_and_reveals_a_planted_shortcut(data, tmp_path, budget, monkeypatch):
    dataset, sampled_paths, compute_loss = (
        load_study_dataset(data, tmp_path, 64),
        set(),
        ClassificationTask.compute_loss,
    )

    def record_batch(task, model, batch):
        sampled_paths.update(task.train.image_paths[index] for index in batch["indices"])
        return compute_loss(task, model, batch)

    def edit_recipe(recipe):  # random frozen layers are uninformative, so the cached run starts from the pixels
        recipe = shrink_recipe(recipe, 50)
        model = recipe.model | {"gate": "none", "head": "fc", "image_size": 64}  # a position-sensitive head
        return replace(recipe, learning_rate=5e-3, batch_size=18, trainable=".*", model=model)

    monkeypatch.setattr(ClassificationTask, "compute_loss", record_batch)
    run_experiments(dataset, plan_runs(["track-mles"], budget, [0]), edit_recipe)
    fit_shortcut_baselines(dataset)
    [result] = json.loads(json.dumps(compute_paper_results(dataset.directory)))
    thumbnail, majority = (result["baselines"][BASELINE_TITLES[name]] for name in ("thumbnail", "majority"))
    assert sampled_paths == set(dataset.image_paths[dataset.index.part == DEVELOPMENT])
    assert result["reduced_budget"]
    assert (result["metrics"]["accuracy"]["value"], result["metrics"]["accuracy"]["count"]) == (1, 12)
    assert result["covid_false_positive_rate"]["value"] == thumbnail["false_positive_rate"]["value"] == 1
    assert majority["metrics"]["accuracy"]["value"] == pytest.approx(1 / 3, abs=1e-3)


@pytest.mark.integration
def test_runner_skips_finished_and_locked_runs_and_continues_after_a_failure(dataset):
    first, locked, last = run_ids = plan_runs(["mhsa"], "cached", [0], skip=["track"])[:3]
    run_experiments(dataset, [first])
    modification_time = first.get_path(dataset.directory).stat().st_mtime_ns
    with FileLock(dataset.cache_directory / f"{locked}.lock"):
        run_experiments(dataset, run_ids)
    assert [run_id.get_path(dataset.directory).exists() for run_id in run_ids] == [True, False, True]
    assert first.get_path(dataset.directory).stat().st_mtime_ns == modification_time

    def break_sigmoid_recipe(recipe):
        trainable = "absent" if recipe.model.get("activation") == "sigmoid" else recipe.trainable
        return replace(shrink_recipe(recipe), trainable=trainable)

    last.get_path(dataset.directory).unlink()
    assert list(run_experiments(dataset, run_ids, break_sigmoid_recipe)) == [locked]
    assert last.get_path(dataset.directory).exists()


def test_quantized_logits_keep_the_argmax_and_close_probabilities(tmp_path):
    logits = np.random.default_rng(0).normal(size=(3000, 3)) * np.geomspace(1e-4, 30, 3000)[:, None]
    run_id = RunId("mhsa-rate0.1", "cached", "fold1", 0)
    Run.from_logits(run_id, {}, np.ones(3000, bool), logits).write(tmp_path)
    probabilities = Run.read(run_id.get_path(tmp_path)).probabilities
    assert np.array_equal(probabilities.argmax(1), logits.argmax(1))
    np.testing.assert_allclose(probabilities, torch.tensor(logits).softmax(1), rtol=0.06, atol=1e-6)
    with pytest.raises(ValueError, match=str(run_id)):
        Run.from_logits(run_id, {}, np.ones(1, bool), np.array([[0, np.nan, 0]]))


@pytest.mark.parametrize(
    ("mles_accuracies", "expected"),
    [
        ([0.95, 0.96], "leads with every"),
        ([0.8, 0.85], "does not hold"),
        ([0.9, 0.96], "overlap"),
        ([0.99], "One seed"),
        ([0.93, 0.94], '2.0 points ahead of "SE"'),
        ([0.9, 0.91], '1.0 points behind "SE"'),
        ([0.9, 0.9302], 'level with "SE"'),
    ],
)
def test_ranking_description_follows_the_seeds(mles_accuracies, expected):
    accuracies = {"MLES": np.array(mles_accuracies), "SE": np.array([0.91, 0.92]), "SK": np.array([0.5, 0.6])}
    assert expected in describe_ranking(COMPARISONS["mles-gates"].rows, accuracies)


def test_study_rejects_other_directories_images_names_and_corrupt_files(data, dataset, tmp_path):
    with pytest.raises(FileExistsError):
        load_study_dataset(data, tmp_path, IMAGE_SIZE)
    with pytest.raises(FileExistsError):
        load_study_dataset(data, dataset.directory, IMAGE_SIZE, max_per_label=8)
    with pytest.raises(SystemExit, match="mlse"):
        main(["mlse", "--data", str(data), "--output", str(dataset.directory)])
    (dataset.directory / "truncated.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(SystemExit, match=r"truncated\.npz"):
        main(["--output", str(dataset.directory)])


@pytest.mark.integration
def test_publishing_fills_the_page_from_the_copied_runs(dataset, tmp_path):
    page, destination = tmp_path / "page.md", tmp_path / "package"
    assert compute_paper_results(destination) == []
    page.write_text("Before\n<!-- study: mhsa-activations -->\nstale\n<!-- end -->\n")
    run_experiments(dataset, plan_runs(["mhsa-tanh"], "cached", [0, 1]))
    publish_study(RunStore(dataset.directory), page, destination)
    assert len(RunStore(destination).runs) == 2
    assert page.read_text().count("| not run |") == 2
    assert "stale" not in page.read_text()


@pytest.mark.integration
def test_docs_match_the_bundled_predictions():
    """To update the page:

    python train/study.py --output cxr_hf/experiments/predictions --no-tables --publish docs/papers.md
    """
    text = PAGE.read_text()
    assert {match[2] for match in BLOCK_PATTERN.finditer(text)} == set(BLOCKS)
    assert text == fill_blocks(text, RunStore())
    assert sum(path.stat().st_size for path in BUNDLED_DIRECTORY.glob("*")) < 1_500_000


@pytest.mark.integration
def test_results_import_no_torch():
    """The app reads them at start-up."""
    code = "import sys, cxr_hf.experiments.results; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
