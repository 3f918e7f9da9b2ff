"""Whole-process time and memory of each feature, on a small and a large input."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from processes import CXR, measure_process
from speed import write_png_files

from cxr_hf.zoo.registry import list_bundled_models
from cxr_hf.zoo.weights import load

LIST_FILES_CODE = "import sys, pathlib; files = sorted(map(str, pathlib.Path(sys.argv[1]).iterdir())); "
PYTHON_SNIPPETS = {
    "`predict`": "from cxr_hf import predict; predict(files)",
    "`segment_lungs`": "from cxr_hf import segment_lungs; [segment_lungs(file) for file in files]",
    "`pipeline`": "import cxr_hf.auto, transformers; transformers.pipeline('image-classification', sys.argv[2])(files)",
}


def link_files(source: Path, count: int, directory: Path) -> Path:
    directory.mkdir()
    files = sorted(source.iterdir())
    for index in range(count):
        (directory / f"{index}.png").hardlink_to(files[index % len(files)])
    return directory


def create_commands(directory: Path, output_directory: Path, exported: Path) -> dict[str, list[object]]:
    return {
        "`cxr predict`": [CXR, "predict", directory],
        "`cxr predict --heatmaps`": [CXR, "predict", directory, "--heatmaps", output_directory],
        "`cxr predict`, an exported `compact`": [CXR, "predict", directory, "--model", exported],
        "`cxr convert`": [CXR, "convert", directory, "--output", output_directory],
        "`cxr texture`": [CXR, "texture", directory, "--output", output_directory],
        **{
            name: [sys.executable, "-c", LIST_FILES_CODE + code, directory, exported]
            for name, code in PYTHON_SNIPPETS.items()
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds xrays/")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        images, output_directory, exported = root / "images", root / "output", root / "exported"
        write_png_files(data / "xrays", images)
        measure_process(CXR, "export", "compact", "--output", exported)
        single_commands, hundred_commands = (
            create_commands(link_files(images, count, root / str(count)), output_directory, exported)
            for count in (1, 100)
        )
        for name in ("`segment_lungs`", "`cxr predict`, an exported `compact`"):  # their first use exports to ONNX
            measure_process(*single_commands[name])
        print("| Feature | One image | 100 images | Peak memory |\n|---|---|---|---|")
        for name in single_commands:
            single, hundred = measure_process(*single_commands[name]), measure_process(*hundred_commands[name])
            shutil.rmtree(output_directory, ignore_errors=True)
            cells = f"{single.seconds:.2f} s | {hundred.seconds:.1f} s | {hundred.megabytes:,.0f} MB"
            print(f"| {name} | {cells} |", flush=True)
        os.environ |= {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(root / "cache")}  # without any ONNX export
        for name in list_bundled_models()[1:]:
            load(name)  # downloads its backbone
            result = measure_process(CXR, "predict", root / "1", "--model", name)
            print(f"The first prediction of `{name}`: {result.seconds:.1f} s", flush=True)
        for count in (1_000, 10_000):
            result = measure_process(CXR, "predict", link_files(images, count, root / str(count)))
            print(f"`cxr predict`, {count:,} images: {result.seconds:.0f} s, {result.megabytes:,.0f} MB", flush=True)
        audit_command = [CXR, "audit", "--data", data / "xrays", "--model", "compact", "--output", output_directory]
        result = measure_process(*audit_command, max_exit_status=1)  # status 1 reports the rows without a label
        print(f"`cxr audit`, the dataset and `compact`: {result.seconds:.0f} s, {result.megabytes:,.0f} MB")
