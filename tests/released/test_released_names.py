"""The imports, arguments, commands, flags and keys that the docs and `--help` showed at release 0c24ae1."""

import importlib
import inspect
import json
import re
import runpy
import shlex
import subprocess
import sys
from annotationlib import Format
from pathlib import Path

import pytest
import torch

from cxr_hf import predict
from cxr_hf.benchmark.evaluate_module import ClassificationMetrics
from cxr_hf.cli import main
from cxr_hf.models.image_processing_cxr import CxrImageProcessor
from cxr_hf.models.registry import create_model
from cxr_hf.reading import NoPictureError, ReadError, read_picture, walk

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]

# Import path: the number of positional arguments, and the keyword arguments that the docs name.
CALLS = {
    "cxr_hf.load": (1, ""),
    "cxr_hf.predict": (1, "model"),
    "cxr_hf.read_xray": (1, ""),
    "cxr_hf.segment_lungs": (1, ""),
    "cxr_hf.texture_maps": (1, "levels window"),
    "cxr_hf.reading.read_picture": (1, "min_side"),
    "cxr_hf.reading.read_xray": (1, ""),
    "cxr_hf.reading.walk": (1, "on_skip"),
    "cxr_hf.models.registry.create_model": (1, ""),
    "cxr_hf.zoo.weights.load_start": (1, ""),
    "cxr_hf.hub.export.export_model": (2, ""),
    "cxr_hf.hub.space.export_space": (1, "zoo"),
    "cxr_hf.hub.push.push_model": (2, ""),
    "cxr_hf.hub.push.push_space": (1, "zoo"),
    "cxr_hf.benchmark.paired.compare": (2, ""),
    "cxr_hf.benchmark.records.read_records": (1, ""),
    "cxr_hf.benchmark.audits.run.audit": (2, "only unseen sample pictures"),
    "cxr_hf.benchmark.audits.report.write_report": (2, ""),
    "cxr_hf.benchmark.audits.blind.blind_features": (1, ""),
    "cxr_hf.benchmark.audits.blind.blind_probabilities": (4, ""),
}

COLUMN_FLAGS = "--file-column --label-column --patient-column --source-column --split-column"
SPLIT_FLAGS = f"--validation-share --test-share --split-seed --copy-similarity {COLUMN_FLAGS}"
SCHEDULE_FLAGS = (
    "--steps --batch-size --optimizer --learning-rate --warm-up --first-rate --last-rate --weight-decay --clip-norm "
    "--trainable --evaluations --patience --save-every --seed"
)
RECIPE_NAMES = (
    "compact resnet50 mles-net56 mhsa-resnet50 densenet-vgg-fusion teacher mhsa-paper mles-paper fusion-paper "
    "resnet50-full mles-net56-full mhsa-resnet50-full densenet-vgg-fusion-full mhsa-resnet152-full"
)
TRAINING_FLAGS = (
    "--recipe --data --labels --output --start --teacher --skip-test --tracker --folds --fold --model-type --model "
    "--preparation --pretrained --no-pretrained --epochs --least-steps --cached-epochs --augmentation --sampling "
    "--class-weights --no-class-weights --label-smoothing --two-questions --no-two-questions --covid-weight "
    f"--source-shares --source-offsets --class-mix {SPLIT_FLAGS} {SCHEDULE_FLAGS}"
)
DEMO_FLAGS = "--model --examples --board --host --port"

# Command: its flags, each followed by its choices. For `make`, they are those of the script that receives ARGS.
COMMANDS = {
    "cxr predict": "--model --heatmaps --format table jsonl csv",
    "cxr evaluate": (
        "--predictions --data --labels --model --split --rename --skip-missing --output --answer-column "
        f"{COLUMN_FLAGS} --format table json"
    ),
    "cxr audit": (
        "--data --labels --model --output --unseen --before-2020 --no-pictures --sample --sample-per-source --seed "
        f"{SPLIT_FLAGS} --only data model"
    ),
    "cxr leaderboard": "--add --data --name --board --format table markdown json",
    "cxr models": "",
    "cxr convert": "--output",
    "cxr texture": "--output --size --crop --levels --window --maps sheet separate none",
    "cxr export": "--space --onnx --output",
    "cxr push": "--space --onnx --public",
    "cxr demo": DEMO_FLAGS,
    "python app.py": DEMO_FLAGS,
    "python train/run.py": f"{TRAINING_FLAGS} --recipe {RECIPE_NAMES}",
    "python -m cxr_hf.training": TRAINING_FLAGS,
    "python train/gate.py": f"--data --output --not-frontal {SCHEDULE_FLAGS}",
    "python train/segmenter.py": f"--data --output {SCHEDULE_FLAGS}",
    "python train/pack.py": "--whole",
    "python train/release.py": "--org --data --output --public --plan",
    "python train/study.py": (
        "--list --data --output --seeds --skip --epochs --minutes --pictures --no-tables --publish "
        "--budget cached short paper"
    ),
    "python benchmarks/evaluation.py": "",
    "python benchmarks/features.py": "--data",
    "python benchmarks/load.py": "--data",
    "python benchmarks/near_copies.py": "--scale",
    "python benchmarks/texture.py": "",
    "python benchmarks/throughput.py": "",
    "python benchmarks/training.py": "",
    "make demo": DEMO_FLAGS,
    "make results": "--data --only compact gate",
    "make bench": "--data --repeats",
    "make release ORG=name": "--org --data --public --plan",
}
TRAINING_CHOICES = [
    "--optimizer adamw --augmentation hospitals --sampling balanced",
    "--optimizer adam --augmentation mles --sampling shuffled",
    "--optimizer momentum --augmentation fusion",
    "--optimizer rmsprop --augmentation none",
]
MODEL_NAMES = "compact densenet-vgg-fusion mhsa-resnet50 mles-net56 resnet50"
STUDY_NAMES = (
    "track mles107-fc mles107-gap mles107-gapfc mles-googlenet mles-vgg19 mhsa-modules mhsa-covid-net "
    "fusion-densenet169 fusion-xception41"
)

COMMON_SETTINGS = "image_size id2label two_questions"
ARCHITECTURE_SETTINGS = {
    "cxr-mhsa-resnet": "depth attention texture activation num_heads head_sizes dropout l2_penalty",
    "cxr-mles-net": "depth head gate groups stage_gates",
    "cxr-densenet-vgg-fusion": (
        "branches global_attention category_attention fused_size global_reduction maps_per_class category_dropout "
        "segmenter_size lung_threshold densenet_backbone vgg_backbone segmenter_backbone segmenter_decoder_sizes"
    ),
    "cxr-covid-net": "stem_size hidden_sizes depths",
    "cxr-lstm-attention": "backbone hidden_size",
    "cxr-siamese-attention": "backbone embedding_size margin prototype_momentum",
    "cxr-googlenet": "dropout",
    "cxr-timm": "backbone backbone_arguments dropout",
}
PROCESSOR_SETTINGS = {
    "crop_margin": 0.1,
    "resizing": "bicubic",
    "texture": "pca",
    "texture_levels": 8,
    "texture_window": 3,
    "quick_decoding": True,
}

PREDICTION_KEYS = "file status label uncertain reason probabilities corrections"
PREDICTION_COLUMNS = "file status label uncertain normal pneumonia covid reason corrections"
EVALUATION_KEYS = "by_source by_split counts confusion notes format_version"
ESTIMATE_KEYS = "value low high count"
METRIC_NAMES = [
    *("accuracy", "balanced_accuracy", "auc", "loss", "brier_score", "rmse", "calibration_error", "refused"),
    *("uncertain", "accuracy_when_confident", "accuracy_when_uncertain"),
    *("sensitivity", "specificity", "abnormal_accuracy", "abnormal_auc"),
    *("covid_called_abnormal", "normal_called_covid", "others_called_covid", "covid_auc"),
    *(
        template.format(metric)
        for template in ("{}_normal", "{}_pneumonia", "{}_covid", "macro_{}", "micro_{}", "weighted_{}")
        for metric in ("precision", "recall", "specificity", "f1")
    ),
]
AUDIT_KEYS = "name title subject verdict summary method figures table bars pictures files"
AUDIT_NAMES = {
    "data": "class_by_source near_copies shared_patients blind_baselines",
    "model": "lungs_removed held_out_source false_covid harmless_changes heat_in_lungs calibration",
}


def find_missing(expected_names, actual_names):
    return [name for name in expected_names.split() if name not in actual_names]


def split_words(text):
    return re.findall(r"[\w-]+", text)


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Runs a key of `COMMANDS` in-process with additional arguments, and returns stdout."""

    def run(command, *arguments):
        program, *words = command.split()
        if program == "make":
            make_command = ["make", "--dry-run", "--no-print-directory", *words, "ARGS="]
            recipe = subprocess.check_output(make_command, cwd=REPOSITORY_ROOT, text=True)
            words = shlex.split(recipe.splitlines()[-1])[1:]
        monkeypatch.setattr(sys, "argv", [*words[words[0] == "-m" :], *arguments])
        if program == "cxr":
            main([*words, *arguments])
        elif words[0] == "-m":
            runpy.run_module(words[1], run_name="__main__")
        else:
            script_path = REPOSITORY_ROOT / words[0]
            monkeypatch.setattr(sys, "path", [str(script_path.parent), *sys.path])
            runpy.run_path(str(script_path), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("import_path", CALLS)
def test_function_accepts_documented_arguments(import_path):
    module_name, _, function_name = import_path.rpartition(".")
    signature = inspect.signature(
        getattr(importlib.import_module(module_name), function_name), annotation_format=Format.STRING
    )
    positional_count, keywords = CALLS[import_path]
    assert find_missing(keywords, signature.parameters) == []
    signature.bind(*[None] * positional_count, **dict.fromkeys(keywords.split()))


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_released_flags_and_choices(command, run_command, capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    with pytest.raises(SystemExit) as exit_info:
        run_command(command, "--help")
    assert exit_info.value.code == 0
    # An option's definition starts at column 2, and ends at the two spaces before its description.
    definitions = re.findall(r"^  (-\S+(?: \S+)*)", capsys.readouterr().out, re.MULTILINE)
    assert find_missing(f"--help {COMMANDS[command]}", split_words(" ".join(definitions))) == []


@pytest.mark.usefixtures("use_float32")
@pytest.mark.parametrize("options", TRAINING_CHOICES)
def test_training_accepts_documented_choices(options, run_command, tmp_path):
    """Settings are validated before the data is read, so an error that names `--data` shows that they are valid."""
    (data_directory := tmp_path / "no-images").mkdir()
    arguments = ["--data", str(data_directory), "--output", str(tmp_path / "run"), "--no-pretrained"]
    with pytest.raises(SystemExit, match="no-images"):
        run_command("python train/run.py", *arguments, *options.split())


def test_architecture_benchmark_exists():
    assert (REPOSITORY_ROOT / "benchmarks" / "architectures.py").is_file()  # it has no --help


@pytest.mark.parametrize("target", ["install", "test"])
def test_make_target_exists(target):
    subprocess.run(["make", "--dry-run", target], cwd=REPOSITORY_ROOT, check=True)


def test_models_command_lists_released_models(run_cli):
    assert find_missing(MODEL_NAMES, split_words(run_cli("models"))) == []


def test_study_lists_documented_experiments(run_command):
    assert find_missing(STUDY_NAMES, split_words(run_command("python train/study.py", "--list"))) == []


@pytest.mark.parametrize("model_type", ARCHITECTURE_SETTINGS)
def test_architecture_keeps_settings_and_tensor_names(model_type, expected):
    with torch.device("meta"):
        model = create_model(model_type)
    assert find_missing(f"{COMMON_SETTINGS} {ARCHITECTURE_SETTINGS[model_type]}", model.config.to_dict()) == []
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    assert shapes == expected["tensor_shapes"][model_type]
    assert callable(model.load_pretrained_backbone)


def test_model_has_documented_methods_and_outputs():
    model = create_model("cxr-siamese-attention", backbone="test_resnet", image_size=64).eval()
    pixel_values, labels = torch.randn(3, 1, 64, 64), torch.arange(3)
    model.fit_prototypes([(pixel_values, labels)])

    output = model(pixel_values, labels=labels, output_attentions=True)
    assert (output.logits.shape, output.loss.shape, output.attentions[0].shape) == ((3, 3), (), (3, 1, 2, 2))
    logits, evidence = model.explain(pixel_values)
    assert (logits.shape, evidence.shape) == ((3, 3), (3, 2, 2, 3))


def test_image_processor_fits_and_saves_documented_settings(tmp_path):
    CxrImageProcessor(**PROCESSOR_SETTINGS).fit([read_picture("inputs/00.png").pixels]).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "preprocessor_config.json").read_text())
    assert {name: saved[name] for name in PROCESSOR_SETTINGS} == PROCESSOR_SETTINGS
    assert saved["texture_pca"]


def test_reader_has_documented_fields_and_errors(tmp_path):
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("text")
    skipped_names = []
    valid_source, empty_source = walk(["inputs/00.png", tmp_path], on_skip=lambda name, _: skipped_names.append(name))
    assert skipped_names == [str(tmp_path / "notes.txt")]

    image = read_picture(valid_source, min_side=448)
    assert (type(image).__name__, image.pixels.shape, image.objection, image.colour) == ("Picture", (40, 40), None, 0)
    with pytest.raises(ReadError) as error_info:
        read_picture(empty_source)
    assert error_info.value.file == str(tmp_path / "empty.png")
    assert error_info.value.reason
    assert issubclass(NoPictureError, ReadError)


def test_prediction_has_documented_keys():
    (prediction,) = predict("inputs/00.png", model="compact")
    assert find_missing(PREDICTION_KEYS, prediction) == []


def test_prediction_csv_has_released_columns(run_cli):
    header = run_cli("predict", "inputs/00.png", "--model", "run", "--format", "csv").splitlines()[0]
    assert find_missing(PREDICTION_COLUMNS, header.split(",")) == []


def test_evaluation_json_has_documented_keys(run_cli, tmp_path):
    (table_path := tmp_path / "table.csv").write_text(
        "file,diagnosis,uncertain,normal,pneumonia,covid\n"
        "1.png,normal,false,0.9,0.07,0.03\n"
        "2.png,pneumonia,false,0.1,0.8,0.1\n"
        "3.png,covid,true,0.2,0.3,0.5\n"
    )
    results = json.loads(run_cli("evaluate", "--predictions", table_path, "--labels", table_path, "--format", "json"))
    assert find_missing(EVALUATION_KEYS, results) == []
    for name in METRIC_NAMES:
        assert find_missing(ESTIMATE_KEYS, results[name]) == []


def test_classification_metrics_computes_documented_example(tmp_path):
    metrics = ClassificationMetrics(cache_dir=str(tmp_path)).compute(
        predictions=[[0.9, 0.1], [0.3, 0.7], [0.6, 0.4]],
        references=["normal", "covid", "covid"],
        labels=["normal", "covid"],
        groups=["patient 1", "patient 2", "patient 2"],
    )
    assert metrics["accuracy"]["value"] == pytest.approx(2 / 3)


def test_audit_has_documented_names_and_keys(run_cli, tmp_path):
    """Without --model, the audits of the model are listed with the verdict `not run`."""
    run_cli("audit", "--data", "images", "--labels", "labels.csv", "--no-pictures", "--output", tmp_path)
    report = json.loads((tmp_path / "audit.json").read_text())

    assert (tmp_path / "audit.html").is_file()
    assert "format_version" in report
    for subject, names in AUDIT_NAMES.items():
        assert find_missing(names, [entry["name"] for entry in report["audits"] if entry["subject"] == subject]) == []
    for entry in report["audits"]:
        assert find_missing(AUDIT_KEYS, entry) == []
        assert entry["verdict"] in ("pass", "warn", "fail", "not run")
