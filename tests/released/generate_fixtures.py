"""Generate the fixtures with release 0c24ae1: python tests/released/generate_fixtures.py CHECKOUT

The release's requirements must be installed, and its model audit downloads the lung segmenter's encoder. The tests
treat the output as files that users already hold: never regenerate it with newer code.
"""

import argparse
import contextlib
import csv
import io
import json
import os
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

ARCHIVE_PATH = Path(__file__).resolve().parent / "fixtures" / "0c24ae1.tar.xz"
IMAGE_COUNTS = {
    "kermany": {"normal": 20, "pneumonia": 20},
    "rsna": {"normal": 20, "pneumonia": 20},
    "clinic": {"covid": 24, "pneumonia": 8},
}
MODEL_SETTINGS = {
    "backbone": "test_resnet",
    "backbone_arguments": {"channels": [8, 8, 4, 16], "stem_width": 8},
    "image_size": 32,
}
COMMON_ARGUMENTS = [
    *("--recipe", "compact", "--data", "images", "--labels", "labels.csv", "--no-pretrained"),
    *("--model", json.dumps(MODEL_SETTINGS), "--steps", "40", "--batch-size", "16", "--learning-rate", "0.01"),
    *("--evaluations", "10", "--validation-share", "0.2"),
]
HIERARCHICAL_ARGUMENTS = [
    *COMMON_ARGUMENTS,
    *("--test-share", "0.2", "--preparation", json.dumps({"crop_margin": 0.05, "resizing": "bicubic"})),
]
FOLD_ARGUMENTS = [*COMMON_ARGUMENTS, "--folds", "2", "--no-two-questions"]
# Patience 0 keeps the last weights, so the result depends on the steps after the interruption.
UNFINISHED_ARGUMENTS = [*HIERARCHICAL_ARGUMENTS, "--patience", "0"]
INTERRUPTED_STEP = 36
MODEL_DIRECTORIES = ("run", "folds/fold-2", "export")
MODEL_TYPES = (
    *("cxr-mhsa-resnet", "cxr-mles-net", "cxr-densenet-vgg-fusion", "cxr-covid-net", "cxr-lstm-attention"),
    *("cxr-siamese-attention", "cxr-googlenet", "cxr-timm"),
)


def create_image(rng: np.random.Generator, label: str, size: int = 40) -> Image.Image:
    """Noise over a gradient whose direction depends on `label`. The classes overlap."""
    angle = {"normal": 0.0, "pneumonia": 1.2, "covid": 2.4}[label] + rng.normal(0, 0.5)
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    noise = Image.fromarray(rng.normal(0, 25, (20, 20)).astype(np.float32)).resize((size, size))
    pixels = 128 + 50 * (np.cos(angle) * y + np.sin(angle) * x) + np.asarray(noise)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_images() -> None:
    """Write the dataset (`images/`, `labels.csv`) and the images for inference (`inputs/`)."""
    rng = np.random.default_rng(0)
    Path("images").mkdir()
    rows = []
    for source, label_counts in IMAGE_COUNTS.items():
        for label, image_count in label_counts.items():
            for _ in range(image_count):
                name = f"{len(rows):03}.png"
                create_image(rng, label).save(Path("images", name))
                rows.append([name, label, source, f"patient-{len(rows) // 2}"])
    with Path("labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file", "label", "source", "patient"], *rows])

    Path("inputs").mkdir()
    for index, label in enumerate(["normal", "pneumonia", "covid"] * 8):
        create_image(rng, label).save(f"inputs/{index:02}.png")
    Image.fromarray(np.pad(create_image(rng, "normal", 96), 32)).save("inputs/bordered.png")
    create_image(rng, "covid", 1000).save("inputs/large.jpg", quality=30)


def run_cli(*arguments: str) -> str:
    from cxr_hf.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        if exit_code := main(arguments):
            raise RuntimeError(f"cxr {' '.join(arguments)} exited with code {exit_code}")
    return stdout.getvalue()


def run_training(arguments: list[str], output_directory: str) -> None:
    with mock.patch.object(sys, "argv", ["train", *arguments, "--output", output_directory]):
        runpy.run_module("cxr_hf.training", run_name="__main__")


def write_unfinished_run() -> None:
    """Write `unfinished/`, and `resumed/`, which is a copy that the release trained to the end."""
    from cxr_hf.training import loop

    save_state = loop.save_state

    def save_and_interrupt(directory, progress, *arguments):
        save_state(directory, progress, *arguments)
        if progress.step == INTERRUPTED_STEP:
            raise KeyboardInterrupt

    with mock.patch.object(loop, "save_state", save_and_interrupt), contextlib.suppress(SystemExit):
        run_training(UNFINISHED_ARGUMENTS, "unfinished")
    shutil.rmtree("unfinished/cache")  # keyed by absolute path and ctime, so no entry could match after extraction
    shutil.copytree("unfinished", "resumed")
    run_training(UNFINISHED_ARGUMENTS, "resumed")
    shutil.rmtree("resumed/curves")


def compute_model_outputs(directory: str) -> dict:
    from cxr_hf import load, read_xray

    model, processor = load(directory)
    images = [read_xray(path) for path in sorted(Path("inputs").iterdir())]
    lines = run_cli("predict", "inputs", "--model", directory, "--format", "jsonl").splitlines()
    return {
        "predictions": [json.loads(line) for line in lines],
        "logits": model(**processor(images, return_tensors="pt")).logits.tolist(),
    }


def write_texture_processor() -> None:
    from cxr_hf import read_xray
    from cxr_hf.models.image_processing_cxr import CxrImageProcessor

    images = [read_xray(path) for path in sorted(Path("images").iterdir())[:8]]
    processor = CxrImageProcessor(image_size=16, resizing="bicubic", texture="pca", texture_levels=8, texture_window=3)
    processor.fit(images).save_pretrained("texture-processor")
    np.save("texture-pixel-values.npy", processor(read_xray("inputs/00.png"))["pixel_values"])


def get_tensor_shapes(model_type: str) -> dict[str, list[int]]:
    import torch

    from cxr_hf.models.registry import create_model

    with torch.device("meta"):
        return {name: list(tensor.shape) for name, tensor in create_model(model_type).state_dict().items()}


def write_fixtures() -> None:
    from cxr_hf.benchmark.paired import compare
    from cxr_hf.benchmark.records import read_records

    write_images()
    run_training(HIERARCHICAL_ARGUMENTS, "run")
    run_training(FOLD_ARGUMENTS, "folds")
    write_unfinished_run()
    write_texture_processor()
    run_cli("export", "run", "--output", "export", "--onnx")
    data_arguments = ("--data", "images", "--labels", "labels.csv")
    run_cli("evaluate", *data_arguments, "--model", "run", "--output", "report")
    run_cli("audit", *data_arguments, "--model", "run", "--sample", "24", "--no-pictures", "--output", "audit")
    shutil.copy("audit/audit.json", "run")
    Path("predictions.csv").write_text(run_cli("predict", "images", "--model", "run", "--format", "csv"))
    leaderboard = run_cli("leaderboard", "--add", "run", "--name", "stored", "--board", "board", "--format", "markdown")
    expected = {
        "resume_arguments": UNFINISHED_ARGUMENTS,
        "models": {directory: compute_model_outputs(directory) for directory in MODEL_DIRECTORIES},
        "evaluations": {
            path: json.loads(run_cli("evaluate", "--predictions", path, "--labels", labels_path, "--format", "json"))
            for path, labels_path in (("predictions.csv", "labels.csv"), ("report/predictions.csv",) * 2)
        },
        "comparison": compare(read_records(Path("report")), read_records(Path("resumed"))),
        "leaderboard_rows": [line for line in leaderboard.splitlines() if line.startswith("| stored")],
        "tensor_shapes": {model_type: get_tensor_shapes(model_type) for model_type in MODEL_TYPES},
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1))


def write_archive(local_paths: list[Path]) -> None:
    """Archive the working directory without owners or timestamps. No file may contain one of `local_paths`."""
    contents = {path.as_posix(): path.read_bytes() for path in sorted(Path().rglob("*")) if path.is_file()}
    for name, content in contents.items():
        for local_path in local_paths:
            if os.fsencode(local_path) in content:
                raise ValueError(f"{name} contains the local path {local_path}")
    with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="the directory of a checkout of 0c24ae1")
    checkout = parser.parse_args().checkout.resolve()
    sys.path.insert(0, str(checkout))
    os.environ["CXR_FLOAT32"] = "1"
    import cxr_hf

    if not Path(cxr_hf.__file__).is_relative_to(checkout):
        raise ImportError(f"cxr_hf must be imported from {checkout}, got {cxr_hf.__file__}")
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        write_fixtures()
        write_archive([checkout, Path(temporary_directory), Path(sys.prefix)])


if __name__ == "__main__":
    main()
