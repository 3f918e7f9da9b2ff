"""`predict` and its stages: read the image, apply the input filter, run the model, apply the decision rule."""

import csv
import json
import math
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NotRequired, TextIO, TypedDict

import numpy as np

from ..data.examples import FINDING_PREFIX
from ..models.labels import DecisionRule
from ..models.localization import Box
from ..models.preprocessing import PreprocessingConfig
from ..reading import NoPictureError, Picture, ReadError, Source
from ..reading.errors import ErrorCode
from ..reading.inputs import ImageInput, ImageInputs, create_source, create_sources
from ..reading.reader import locate_in_region, read_radiograph
from ..utils.parallel import map_in_threads, track_progress
from ..utils.text import escape_formula
from ..zoo.registry import DEFAULT_MODEL
from .backends import Backend, ModelLike, load_backend
from .cam import compute_cam_weight, render_cam
from .files import ImageWriter, walk_inputs
from .input_filter import FilterResult, RejectionCode, load_input_filter
from .outputs import Explanation, ModelOutput
from .third_party import EncodedImage, ThirdPartyPreprocessing

if TYPE_CHECKING:
    import pandas as pd

MIN_CONFIDENT_SIDE = 160  # pixels; capped at the model's own input size
ALL_FINDINGS, POSITIVE_FINDINGS = "all", "positive"  # selectors for `heatmap_findings`

type ReadResult = tuple[str, Picture | ReadError]  # the file name, and the image or the error


class Prediction(TypedDict):
    """One object of `cxr predict --format jsonl`."""

    file: str
    status: Literal["ok", "refused", "error"]
    label: str | None
    uncertain: bool
    reason: str | None
    probabilities: dict[str, float] | None
    findings: dict[str, float] | None
    corrections: list[str]
    heatmap: NotRequired[str]
    finding_heatmaps: NotRequired[dict[str, str]]


@dataclass(frozen=True)
class ModelInput:
    """An accepted image. `warning` says why any prediction for it is uncertain."""

    name: str
    image: np.ndarray
    resized_image: np.ndarray
    encoded: Any  # a result of `preprocessing.encode`
    corrections: tuple[str, ...]
    warning: str | None


@dataclass(frozen=True)
class PredictionResult:
    """A prediction with its context if its status is `ok`, and otherwise with the `code` of its `reason`.

    Attributes:
        image: The corrected image, before `crop_and_resize`.
        region: The part of `image` that `resized_image` and the heat maps cover.
    """

    prediction: Prediction
    resized_image: np.ndarray | None = None
    output: ModelOutput | None = None
    input_warning: str | None = None
    decision_rule: DecisionRule | None = None
    code: RejectionCode | ErrorCode | None = None
    image: np.ndarray | None = None
    region: Box = Box()  # noqa: RUF009  (immutable)
    backend: Backend | None = field(default=None, repr=False)

    def compute_cam(self, finding: str | None = None) -> np.ndarray:
        """The 2-D log-odds of `finding`, or else of the target of `select_cam`. The status must be `ok`."""
        assert self.prediction["label"] is not None
        return self._explanation.compute_cam(self.prediction["label"], finding)

    def render_heatmap(self, finding: str | None = None) -> np.ndarray:
        """`compute_cam`, over the model's input."""
        label, probabilities = (
            self.prediction["label"],
            self.prediction["findings"] if finding else self.prediction["probabilities"],
        )
        assert self.resized_image is not None and self.decision_rule and label and probabilities
        log_odds = self.compute_cam(finding)
        return render_cam(
            self.resized_image, log_odds, compute_cam_weight(self.decision_rule, label, probabilities, finding)
        )

    @cached_property
    def _explanation(self) -> Explanation:
        assert self.resized_image is not None and self.output is not None and self.decision_rule is not None
        if self.backend and not self.backend.has_class_maps:
            return self.backend.explain(self.resized_image)
        return Explanation(self.decision_rule, self.output)


def predict(inputs: ImageInputs, model: ModelLike = DEFAULT_MODEL, trust_remote_code: bool = False) -> list[Prediction]:
    """Classify images.

    Args:
        inputs: A file, directory or zip archive, anything else that `read_xray` takes, or an iterable of those.
        model, trust_remote_code: See `load_backend`.

    Returns:
        One prediction per image, in order. An unreadable or rejected image has a `reason`, and its `label`,
        `probabilities` and `findings` are None. So are the `findings` of a model without any.
    """
    return list(stream_predictions(inputs, load_backend(model, trust_remote_code)))


def predict_table(
    inputs: ImageInputs, model: ModelLike = DEFAULT_MODEL, trust_remote_code: bool = False
) -> pd.DataFrame:
    """As `predict`, with the columns of `cxr predict --format csv`. A missing probability is NaN."""
    import pandas as pd

    backend = load_backend(model, trust_remote_code)
    rule = backend.decision_rule
    rows = [_create_row(prediction, rule) for prediction in stream_predictions(inputs, backend)]
    return pd.DataFrame(rows, columns=_list_columns(rule))


def render_heatmap(
    image: ImageInput, model: ModelLike = DEFAULT_MODEL, finding: str | None = None, trust_remote_code: bool = False
) -> np.ndarray:
    """Return a heat map over the model's input, as 8-bit RGB of shape (448, 448, 3).

    Args:
        finding: One of the model's findings. By default the map is for "abnormal" or, if the model has no negative
            label, for the predicted label.

    Raises:
        ValueError: If the model has no such `finding`.
        ReadError: If the image is unreadable, or the input filter rejects it.
    """
    backend = load_backend(model, trust_remote_code)
    if finding is not None:
        _validate_finding(finding, backend.decision_rule.findings)
    result = predict_source(create_source(image), backend)
    if reason := result.prediction["reason"]:
        rejection_code = ErrorCode.NOT_FRONTAL_CHEST if result.prediction["status"] == "refused" else None
        code = result.code if isinstance(result.code, ErrorCode) else rejection_code
        raise ReadError(result.prediction["file"], reason, code or ErrorCode.INVALID_INPUT)
    return result.render_heatmap(finding)


def stream_predictions(
    inputs: ImageInputs,
    backend: Backend,
    heatmap_directory: Path | None = None,
    heatmap_findings: Sequence[str] = (),
    show_progress: bool = True,
) -> Iterator[Prediction]:
    """As `predict`, lazily.

    Args:
        heatmap_directory: If given, each image's CAM overlay is written there, and named under `heatmap`.
        heatmap_findings: The findings whose overlays are written too, and named under `finding_heatmaps`. Each is a
            name, `ALL_FINDINGS`, or `POSITIVE_FINDINGS` for those that reach their threshold in the image.
    """
    rule, writer = backend.decision_rule, None
    if heatmap_directory:
        inputs = sources = list(create_sources(inputs))
        writer = ImageWriter(heatmap_directory, [source.name for source in sources])

    def render_heatmaps(result: PredictionResult) -> tuple[Prediction, np.ndarray | None, dict[str, np.ndarray]]:
        if writer is None or result.output is None:
            return result.prediction, None, {}
        findings = _select_findings(heatmap_findings, result.prediction, rule)
        return result.prediction, result.render_heatmap(), {name: result.render_heatmap(name) for name in findings}

    results = predict_sources(walk_inputs(inputs, writer.written_paths if writer else ()), backend)
    rows = map_in_threads(render_heatmaps, results) if writer else map(render_heatmaps, results)
    for prediction, heatmap, by_finding in track_progress(rows, unit=" files") if show_progress else rows:
        if writer and heatmap is not None:
            path = writer.write_image(prediction["file"], heatmap)
            prediction["heatmap"] = str(path)
            if heatmap_findings:
                prediction["finding_heatmaps"] = {
                    name: str(writer.write_variant(path, name, image)) for name, image in by_finding.items()
                }
        yield prediction


def validate_heatmap_findings(selectors: Sequence[str], rule: DecisionRule) -> None:
    """Raise ValueError unless `selectors` is a valid `heatmap_findings` for the model."""
    for selector in selectors:
        _validate_finding(selector, rule.findings and [*rule.findings, POSITIVE_FINDINGS, ALL_FINDINGS])


def _validate_finding(finding: str, choices: Sequence[str]) -> None:
    if not choices:
        raise ValueError(f"the model has no findings, so it has no heat map for {finding!r}")
    if finding not in choices:
        raise ValueError(f"finding must be one of {', '.join(choices)}, got {finding!r}")


def _select_findings(selectors: Sequence[str], prediction: Prediction, rule: DecisionRule) -> list[str]:
    positive_findings = rank_positive_findings(prediction, rule) if POSITIVE_FINDINGS in selectors else {}
    return [name for name in rule.findings if ALL_FINDINGS in selectors or name in (*selectors, *positive_findings)]


def rank_positive_findings(prediction: Prediction, rule: DecisionRule) -> dict[str, float]:
    """The probabilities of the findings that reach their thresholds, by decreasing probability minus threshold."""
    probabilities, thresholds = (
        prediction["findings"] or {},
        dict(zip(rule.findings, rule.finding_thresholds, strict=True)),
    )
    names = sorted(probabilities, key=lambda name: thresholds[name] - probabilities[name])
    return {name: probabilities[name] for name in names if probabilities[name] >= thresholds[name]}


def predict_sources(sources: Iterable[Source], backend: Backend) -> Generator[PredictionResult]:
    """One result per source, lazily and in order. Threads read the images, and also run a model without batches."""
    if backend.chest_gate:
        load_input_filter()  # once, before the worker threads start
    if backend.batch_size == 1:
        yield from map_in_threads(lambda source: predict_source(source, backend), sources)
        return

    def read_input(source: Source) -> ModelInput | PredictionResult:
        return filter_input(read_source(source, backend.preprocessing), backend.preprocessing, backend.chest_gate)

    with closing(map_in_threads(read_input, sources)) as model_inputs:  # type: ignore[type-var]
        for batch in batched(model_inputs, backend.batch_size, strict=False):
            yield from _predict_batch(batch, backend)


def predict_source(source: Source, backend: Backend) -> PredictionResult:
    return predict_image(read_source(source, backend.preprocessing), backend)


def read_source(source: Source, preprocessing: PreprocessingConfig) -> ReadResult:
    try:
        if isinstance(preprocessing, ThirdPartyPreprocessing):
            return source.name, preprocessing.read_image(source)
        return source.name, read_radiograph(source, preprocessing)
    except ReadError as error:
        return source.name, error


def get_decoding_key(preprocessing: PreprocessingConfig) -> Hashable:
    """What the result of `read_source` depends on. Models with equal keys can share that result."""
    transform = preprocessing.transform if isinstance(preprocessing, ThirdPartyPreprocessing) else None
    return preprocessing.exact, preprocessing.crop_borders, preprocessing.image_size, id(transform)


def predict_image(read_result: ReadResult, backend: Backend) -> PredictionResult:
    return _predict_batch([filter_input(read_result, backend.preprocessing, backend.chest_gate)], backend)[0]


def _predict_batch(items: Sequence[ModelInput | PredictionResult], backend: Backend) -> list[PredictionResult]:
    outputs = iter(backend.run_batches(item.encoded for item in items if isinstance(item, ModelInput)))
    return [_create_result(item, next(outputs), backend) if isinstance(item, ModelInput) else item for item in items]


def _create_result(model_input: ModelInput, output: ModelOutput, backend: Backend) -> PredictionResult:
    rule, warning, margin = backend.decision_rule, model_input.warning, backend.preprocessing.crop_margin
    prediction = create_prediction(
        model_input.name, output.logits, rule, model_input.corrections, warning, output.finding_logits
    )
    if prediction["status"] != "ok":
        return PredictionResult(prediction, code=RejectionCode.NON_FINITE_LOGITS)
    region = Box(margin, margin, 1 - margin, 1 - margin)
    return PredictionResult(
        prediction, model_input.resized_image, output, warning, rule, None, model_input.image, region, backend
    )


def filter_input(
    read_result: ReadResult, preprocessing: PreprocessingConfig, chest_gate: bool
) -> ModelInput | PredictionResult:
    """The corrected and encoded image or, if it is unreadable or the input filter rejects it, its final result."""
    name, image = read_result
    if isinstance(image, ReadError):
        status: Literal["refused", "error"] = "refused" if isinstance(image, NoPictureError) else "error"
        return PredictionResult(_create_rejection(name, status, image.reason), code=image.code)
    is_third_party = isinstance(preprocessing, ThirdPartyPreprocessing)
    if chest_gate:
        result = _validate_without_correction(image) if is_third_party else load_input_filter().validate_image(image)
    else:
        result = FilterResult(image.pixels)
    if result.reason:
        return PredictionResult(_create_rejection(name, "refused", result.reason), code=result.code)
    warning, (height, width) = result.warning, result.pixels.shape
    if min(height, width) < (min_side := min(MIN_CONFIDENT_SIDE, preprocessing.image_size)):
        warning = f"The radiograph has only {width} x {height} pixels, and each side needs {min_side}."
    resized_image = preprocessing.crop_and_resize(result.pixels)
    if isinstance(image, EncodedImage):
        encoded = image.encoded
    else:
        encoded = preprocessing.encode(image.pixels.copy() if is_third_party else resized_image)
    return ModelInput(name, result.pixels, resized_image, encoded, (*image.corrections, *result.corrections), warning)


def _validate_without_correction(image: Picture) -> FilterResult:
    """The filter sees the cropped radiograph, as for any model, but the result has the unchanged `image.pixels`."""
    box = locate_in_region(image)
    thumbnail = None if image.rgb_thumbnail is None else box.crop(image.rgb_thumbnail)
    result = load_input_filter().validate_image(Picture(box.crop(image.pixels), image.objection, thumbnail))
    if result.corrections:
        result = replace(result, warning="The image looks rotated or inverted, and this model receives it unchanged.")
    return replace(result, pixels=image.pixels, turns=0, inverted=False)


def create_prediction(
    name: str,
    logits: np.ndarray,
    rule: DecisionRule,
    corrections: Sequence[str],
    warning: str | None,
    finding_logits: np.ndarray | None = None,
) -> Prediction:
    """`logits` are one image's log-probabilities. A `warning` makes the prediction uncertain."""
    if not all(np.isfinite(values).all() for values in (logits, finding_logits) if values is not None):
        return _create_rejection(name, "error", "The model's output is not finite; its weights may be damaged.")
    probabilities = np.exp(logits).astype(float).round(6)
    findings = None
    if finding_logits is not None:
        sigmoids = np.exp(-np.logaddexp(0, -finding_logits.astype(float)))  # does not overflow
        findings = dict(zip(rule.findings, sigmoids.round(6).tolist(), strict=True))
    return Prediction(
        file=name,
        status="ok",
        label=rule.labels[int(rule.predict_indices(probabilities))],
        uncertain=bool(warning or rule.is_uncertain(probabilities)),
        reason=None,
        probabilities=dict(zip(rule.labels, probabilities.tolist(), strict=True)),
        findings=findings,
        corrections=list(corrections),
    )


def _create_rejection(name: str, status: Literal["refused", "error"], reason: str) -> Prediction:
    return Prediction(
        file=name,
        status=status,
        label=None,
        uncertain=True,
        reason=reason,
        probabilities=None,
        findings=None,
        corrections=[],
    )


def create_csv_writer(file: TextIO, rule: DecisionRule) -> Callable[[Prediction], None]:
    """Write the header, and return a function that writes one row. pandas would delay start-up, and cannot stream."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_format_cell, _list_columns(rule)))

    def write_row(prediction: Prediction) -> None:
        writer.writerow(map(_format_cell, _create_row(prediction, rule)))

    return write_row


def _list_columns(rule: DecisionRule) -> list[str]:
    finding_columns = [FINDING_PREFIX + name for name in rule.findings]
    return ["file", "status", "label", "uncertain", *rule.labels, "reason", "corrections", *finding_columns]


def _create_row(prediction: Prediction, rule: DecisionRule) -> list[object]:
    """The values of `_list_columns`."""
    probabilities, findings = prediction["probabilities"] or {}, prediction["findings"] or {}
    return [
        prediction["file"],
        prediction["status"],
        prediction["label"],
        prediction["uncertain"],
        *(probabilities.get(label, math.nan) for label in rule.labels),
        prediction["reason"],
        ", ".join(prediction["corrections"]),
        *(findings.get(name, math.nan) for name in rule.findings),
    ]


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    if isinstance(value, bool):
        return json.dumps(value)
    return None if isinstance(value, float) and math.isnan(value) else value
