"""Converts a loaded classifier or the segmenter to ONNX, quickly enough to do so before its first prediction."""

import io
import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from ..models.modeling_cxr import CxrPreTrainedModel
from ..models.preprocessing import PreprocessingConfig
from ..zoo.export import Explainer

TOLERANCE = 1e-2  # absolute and relative, on logits; it allows for TensorFloat-32 on a GPU


@torch.inference_mode()
def run_torch_model(model: nn.Module, pixel_values: np.ndarray) -> list[np.ndarray]:
    """The outputs of a classifier's `explain`, or the segmenter's logits."""
    inputs = torch.tensor(pixel_values, device=next(model.parameters()).device)
    outputs = model.explain(inputs) if isinstance(model, CxrPreTrainedModel) else [model(inputs)]
    return [output.cpu().numpy() for output in outputs]


def trace_model(model: nn.Module, has_batch_axis: bool = False) -> bytes:
    """Return an ONNX model with the outputs of `run_torch_model`, for a batch of one unless `has_batch_axis`.

    `zoo.export` uses torch.export, which takes longer than the rest of a first prediction. The TorchScript exporter
    takes a tenth of that time, but it is deprecated and can trace incorrectly, so call `validate_outputs` afterwards.
    """
    file = io.BytesIO()
    torch._C._jit_set_onnx_log_output_stream("stderr")  # a failed export prints its graph, by default to stdout
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            (Explainer(model) if isinstance(model, CxrPreTrainedModel) else model).eval(),
            (torch.zeros(1, *_get_image_shape(model)),),
            file,  # type: ignore[arg-type]
            input_names=["pixel_values"],
            dynamic_axes={"pixel_values": {0: "batch"}} if has_batch_axis else None,
            dynamo=False,
        )
    return file.getvalue()


def validate_outputs(run: Callable[[np.ndarray], Sequence[np.ndarray]], model: nn.Module, batch_size: int) -> None:
    """Raise ValueError unless `run` reproduces every output of `model`, for an input other than the traced one."""
    pixel_values = np.random.default_rng(0).standard_normal((batch_size, *_get_image_shape(model)), np.float32)
    for actual, expected in zip(run(pixel_values), run_torch_model(model, pixel_values), strict=True):
        if actual.shape != expected.shape or not np.allclose(actual, expected, TOLERANCE, TOLERANCE, equal_nan=True):
            raise ValueError(f"its ONNX outputs differ from PyTorch's by more than {TOLERANCE}")


def _get_image_shape(model: nn.Module) -> tuple[int, ...]:
    if isinstance(model, CxrPreTrainedModel):
        return model.config.num_channels, model.config.image_size, model.config.image_size
    return 1, PreprocessingConfig.image_size, PreprocessingConfig.image_size
