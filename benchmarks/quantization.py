"""How far static int8 quantization moves a model's probabilities, and how much faster it runs."""

import argparse
import logging
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

from cxr_hf.data.parquet import decode_image, load_split
from cxr_hf.inference.runtime import open_session
from cxr_hf.inference.tracing import trace_model
from cxr_hf.zoo.weights import load

MAX_CHANGE = 0.02
CALIBRATION_SIZE = 24
# The fractions of the convolutions, in order, between which int8 is used. The first one always stays in float32.
INT8_RANGES = [(0, 1), (0, 0.45), (0.45, 1)]


class InputReader(CalibrationDataReader):
    def __init__(self, inputs: Sequence[np.ndarray]) -> None:
        self.inputs = iter(inputs)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"pixel_values": pixel_values} for pixel_values in self.inputs), None)


def measure_model(path: Path, inputs: Sequence[np.ndarray]) -> tuple[np.ndarray, float]:
    """The probabilities, and the CPU seconds."""
    session, start = open_session(path), time.process_time()
    logits = [session.run(None, {"pixel_values": pixel_values})[0][0] for pixel_values in inputs]
    return np.exp(logits), time.process_time() - start


def quantize_range(path: Path, output_path: Path, inputs: Sequence[np.ndarray], start: float, end: float) -> None:
    nodes = list(onnx.load(path).graph.node)
    indices = [index for index, node in enumerate(nodes) if node.op_type == "Conv"][1:]
    selected = nodes[indices[int(start * len(indices))] : indices[int(end * len(indices)) - 1] + 1]
    quantize_static(
        path,
        output_path,
        InputReader(inputs),
        nodes_to_quantize=[node.name for node in selected],
        per_channel=True,
        activation_type=QuantType.QUInt8,
        weight_type=QuantType.QUInt8,  # signed weights saturate on a CPU without VNNI
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds xrays/")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--images", type=int, default=100, help="the number of validation images")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)  # the quantizer warns about each large bias
    model, processor = load(arguments.model)

    def load_inputs(split: str, count: int) -> list[np.ndarray]:
        rows = load_split(arguments.data / "xrays", split).shuffle(seed=0)[:count]
        return [processor.preprocessing(decode_image(cell))[None] for cell in rows["image"]]

    calibration_inputs, inputs = load_inputs("train", CALIBRATION_SIZE), load_inputs("validation", arguments.images)
    with tempfile.TemporaryDirectory() as directory:
        path, quantized_path = Path(directory, "float32.onnx"), Path(directory, "int8.onnx")
        path.write_bytes(trace_model(model))
        expected, baseline_seconds = measure_model(path, inputs)
        print(f"| Convolutions in int8 | Images within {MAX_CHANGE} | Maximum change | Speedup |\n|---|---|---|---|")
        for start, end in INT8_RANGES:
            quantize_range(path, quantized_path, calibration_inputs, start, end)
            actual, seconds = measure_model(quantized_path, inputs)
            changes = np.abs(actual - expected).max(1)
            cells = f"{np.mean(changes <= MAX_CHANGE):.0%} | {changes.max():.2f} | {baseline_seconds / seconds:.1f}x"
            print(f"| {start:.0%} to {end:.0%} | {cells} |", flush=True)
