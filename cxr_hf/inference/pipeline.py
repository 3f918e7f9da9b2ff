"""The transformers pipelines with the reader, crop, input filter and decision rule of `predict`."""

from typing import Any

import numpy as np
from transformers import BatchFeature, ImageClassificationPipeline, ImageFeatureExtractionPipeline

from ..models.image_processing_cxr import CxrImageProcessor
from ..models.pipeline_cxr import CxrFeatureExtractionPipeline, CxrImagePipeline, fetch_content
from ..models.preprocessing import PreprocessingConfig
from ..reading import ReadError
from ..reading.inputs import create_source
from ..reading.source import create_memory_source
from .backends import get_inference_preprocessing
from .prediction import ModelInput, ReadResult, create_prediction, filter_input, read_source


class CxrPipeline(CxrImagePipeline):
    """Behaves as the stock pipeline for a model without a `CxrImageProcessor`.

    The predicted label comes first, with `uncertain`, `corrections` and, if the model has any, `findings`. A rejected
    or unreadable image gives one entry, whose `label` and `score` are None, with `status` and `reason`.
    """

    def preprocess(self, image: Any, timeout: float | None = None) -> Any:  # type: ignore[override]
        if not isinstance(self.image_processor, CxrImageProcessor):
            return ImageClassificationPipeline.preprocess(self, image, timeout)
        config = self.model.config
        if not config.is_single_label:  # the decision rule does not apply
            return _read_pixel_values(self, image, timeout)
        preprocessing = get_inference_preprocessing(self.image_processor.preprocessing, config.chest_gate)
        result = filter_input(_read_input(image, preprocessing, timeout), preprocessing, config.chest_gate)
        if isinstance(result, ModelInput):
            pixel_values = result.encoded
        else:  # a placeholder keeps the batch rectangular; its scores are discarded
            pixel_values = np.zeros((config.num_channels, config.image_size, config.image_size), np.float32)
        tensors = BatchFeature({"pixel_values": pixel_values[None]}, tensor_type="pt").to(self.dtype)
        return {**tensors, "filter_result": result}

    def _forward(self, model_inputs: Any) -> Any:  # type: ignore[override]
        if "filter_result" not in model_inputs:
            return super()._forward(model_inputs)
        return {**self.model(model_inputs["pixel_values"]), "filter_result": model_inputs["filter_result"]}

    def postprocess(self, model_outputs: Any, function_to_apply: Any = None, top_k: int = 5) -> Any:  # type: ignore[override]
        if "filter_result" not in model_outputs:
            return super().postprocess(model_outputs, function_to_apply, top_k)
        result, config = model_outputs["filter_result"], self.model.config
        if isinstance(result, ModelInput):
            logits = model_outputs["logits"][0].float().numpy()
            finding_logits = model_outputs["finding_logits"][0].float().numpy() if config.findings else None
            prediction = create_prediction(
                "", logits, config.decision_rule, result.corrections, result.warning, finding_logits
            )
        else:
            prediction = result.prediction
        if prediction["status"] != "ok":
            return [{"label": None, "score": None, "status": prediction["status"], "reason": prediction["reason"]}]
        entries = super().postprocess(model_outputs, function_to_apply, config.num_labels)
        entries[0].pop("findings", None)  # they belong to the entry that is first after the sort
        entries.sort(key=lambda entry: entry["label"] != prediction["label"])
        entries[0] |= {"uncertain": prediction["uncertain"], "corrections": prediction["corrections"]}
        if prediction["findings"]:
            entries[0]["findings"] = prediction["findings"]
        return entries[:top_k]


class CxrEmbeddingPipeline(CxrFeatureExtractionPipeline):
    """Feature extraction with the reader and the crop of `predict`, but without the input filter."""

    def preprocess(self, image: Any, timeout: float | None = None, **processor_arguments: Any) -> Any:  # type: ignore[override]
        if not isinstance(self.image_processor, CxrImageProcessor):
            return ImageFeatureExtractionPipeline.preprocess(self, image, timeout, **processor_arguments)
        return _read_pixel_values(self, image, timeout, **processor_arguments)


def _read_pixel_values(pipeline: Any, image: Any, timeout: float | None, **processor_arguments: Any) -> Any:
    preprocessing = get_inference_preprocessing(
        pipeline.image_processor.preprocessing, pipeline.model.config.chest_gate
    )
    _, radiograph = _read_input(image, preprocessing, timeout)
    if isinstance(radiograph, ReadError):
        raise radiograph
    arguments = processor_arguments | {"crop_borders": False}  # the reader has cropped it
    return pipeline.image_processor(radiograph.pixels, return_tensors="pt", **arguments).to(pipeline.dtype)


def _read_input(image: Any, preprocessing: PreprocessingConfig, timeout: float | None) -> ReadResult:
    content = fetch_content(image, timeout)
    return read_source(create_memory_source(*content) if content else create_source(image), preprocessing)
