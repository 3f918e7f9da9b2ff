"""Audits of what a model's prediction depends on: lung occlusion, CAM localization, small changes and borders."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from ...inference.cam import render_cam
from ...inference.prediction import Prediction, predict_image
from ...models.preprocessing import resize
from ...utils.tables import Cell, Quantity, Table
from ..bootstrap import compute_metrics, estimate_rate, to_quantity
from ..predictions import PredictionTable, relabel
from ..reports import create_metric_table
from . import AuditStatus
from .context import CannotRunError, correct_for_chance, define_audit, require_sample_size
from .model_context import ModelContext, map_indices
from .perturbations import BORDER_PERTURBATIONS, SMALL_PERTURBATIONS, Outcome, classify_outcome, predict_perturbed_files
from .report import MAX_THUMBNAILS, AuditResult, create_thumbnail, grade_value, select_status

# An index of the sample to its reference image and then each perturbed image, with their predictions.
type VariantPredictor = Callable[[int], Iterator[tuple[np.ndarray, Prediction]]]

# Fractions of the chance-corrected AUROC that is retained without the lungs, and with the lungs only.
RETAINED_WARN, RETAINED_FAIL, MIN_RETAINED_BY_LUNGS = 0.4, 0.75, 0.5
CAM_RATIO_WARN, CAM_RATIO_FAIL = 1.5, 1.1  # the lungs' fraction of the CAM, over their fraction of the image
FLIP_RATE_WARN, FLIP_RATE_FAIL = 0.05, 0.15
VIEWS = {"whole": "Whole image", "lungs_removed": "Lungs removed", "lungs_only": "Lungs only"}
CONTOUR_COLOR = (45, 212, 191)
_FLIP_DEFINITION = "A prediction flips if its label changes or the image is rejected."
_FLIP_RULE = (
    f"Warns when a perturbation flips {FLIP_RATE_WARN:.0%} of the predictions, and fails at {FLIP_RATE_FAIL:.0%}."
)


def _get_segmented_indices(context: ModelContext) -> list[int]:
    require_sample_size(len(context.lung_masks), "images with a plausible lung mask")
    return list(context.lung_masks)


def _create_views(context: ModelContext, index: int) -> list[np.ndarray]:
    """The model's input in each of `VIEWS`. The fill is the mean of the visible pixels, so it adds no information."""
    pixels, mask = context.sample[index][1].resized_image, context.lung_masks[index]
    assert pixels is not None
    return [pixels, np.where(mask, pixels[~mask].mean(), pixels), np.where(mask, pixels, pixels[mask].mean())]


@define_audit(
    "lungs_removed",
    "The macro one-vs-rest AUROC with the lungs, or everything else, filled with gray. The lungs' contour is visible in"
    " both views.",
    f"Warns when {RETAINED_WARN:.0%} of the chance-corrected AUROC remains without the lungs, or under"
    f" {MIN_RETAINED_BY_LUNGS:.0%} with the lungs only. Fails when {RETAINED_FAIL:.0%} remains without them,"
    " significantly above chance.",
)
def audit_lung_occlusion(context: ModelContext) -> AuditResult:
    def predict_views(index: int) -> list[np.ndarray]:
        outputs = context.backend.compute_outputs(_create_views(context, index))
        return [np.exp(output.logits).astype(float) for output in outputs]

    indices = _get_segmented_indices(context)
    if not context.label_predictions[np.array(indices)].has_both_classes:
        raise CannotRunError("The held-out images have only one of the model's labels, so the AUROC is undefined.")
    sample, tables = context.predictions[np.array(indices)], []
    for probabilities in np.stack(map_indices(predict_views, indices, "occluding"), axis=1):
        table = PredictionTable.from_probabilities(context.decision_rule, sample.y_true, probabilities, sample.groups)
        tables.append(relabel(table, context.merged_label_map))
    metrics = ["auc", "balanced_accuracy"]
    scores = {view: compute_metrics(table, metrics) for view, table in zip(VIEWS, tables, strict=True)}
    whole, removed, only = (estimates["auc"] for estimates in scores.values())
    if whole["low"] <= 0.5:
        raise CannotRunError(f"The model's AUROC of {whole['value']:.2f} is not significantly above chance.")

    unoccluded = correct_for_chance(whole["value"], 0.5)
    retained, retained_by_lungs = (correct_for_chance(auroc["value"], 0.5) / unoccluded for auroc in (removed, only))
    status = grade_value(retained, RETAINED_WARN, RETAINED_FAIL, is_significant=removed["low"] > 0.5)
    if status is AuditStatus.PASS and retained_by_lungs < MIN_RETAINED_BY_LUNGS:
        status = AuditStatus.WARN
    thumbnails = []
    for row in np.unique(sample.y_true, return_index=True)[1][:MAX_THUMBNAILS]:  # the first of each label
        caption = f"{sample.ids[row]} ({sample.y_true[row]})"
        thumbnails.append(create_thumbnail(caption, *_create_views(context, indices[row])))
    return AuditResult(
        status,
        f"In the sample, the AUROC is {whole['value']:.2f} unoccluded, {removed['value']:.2f} with the"
        f" lungs removed and {only['value']:.2f} with the lungs only. Without the lungs, the model retains"
        f" {max(retained, 0):.0%} of its chance-corrected AUROC.",
        len(indices),
        {"kept_without_lungs": retained, "kept_by_lungs": retained_by_lungs, "views": scores},
        create_metric_table({VIEWS[view]: estimates for view, estimates in scores.items()}, metrics, "Input"),
        {f"AUROC, {VIEWS[view].lower()}": estimates["auc"]["value"] for view, estimates in scores.items()},
        thumbnails,
    )


@define_audit(
    "heat_in_lungs",
    "The lungs' fraction of the class activation map (CAM), and of the image, as means over the images with a positive"
    " prediction. A model without a CAM of its own gets an occlusion map. The examples range from the lowest"
    " fraction to the highest.",
    f"Warns when the lungs' fraction of the map is under {CAM_RATIO_WARN} times their fraction of the image, and fails"
    f" at {CAM_RATIO_FAIL} times or less.",
)
def audit_cam_localization(context: ModelContext) -> AuditResult:
    def compute_cam(index: int) -> np.ndarray:
        return context.sample[index][1].compute_cam().astype(np.float32)

    def compute_fraction_in_lungs(index: int) -> float:
        mask = context.lung_masks[index]
        activation = resize(compute_cam(index), *mask.shape).clip(0)
        return float(activation[mask].sum() / activation.sum()) if activation.any() else np.nan

    negative_label = context.backend.decision_rule.negative_label
    labels = {index: context.sample[index][1].prediction["label"] for index in _get_segmented_indices(context)}
    positives = [index for index, label in labels.items() if label != negative_label]
    fractions = np.array(map_indices(compute_fraction_in_lungs, positives, "computing CAMs"))
    indices, fractions = np.array(positives)[~np.isnan(fractions)], fractions[~np.isnan(fractions)]
    require_sample_size(len(indices), "sampled images with a positive prediction")
    cam_fraction, area = (
        float(fractions.mean()),
        float(np.mean([context.lung_masks[i].mean() for i in indices.tolist()])),
    )
    ratio = cam_fraction / area

    thumbnails = []
    for position in np.argsort(fractions)[np.linspace(0, len(indices) - 1, MAX_THUMBNAILS).astype(int)]:
        index = indices[position]
        overlay = render_cam(_create_views(context, index)[0], compute_cam(index))
        mask = resize(context.lung_masks[index].astype(np.float32), *overlay.shape[:2]) > 0.5
        contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        caption = f"{context.predictions.ids[index]}: {fractions[position]:.0%} in the lungs"
        thumbnails.append(create_thumbnail(caption, cv2.drawContours(overlay, contours, -1, CONTOUR_COLOR, 3)))
    return AuditResult(
        select_status(ratio <= CAM_RATIO_FAIL, ratio < CAM_RATIO_WARN),
        f"In the class activation maps, {cam_fraction:.1%} of the activation is in the lungs, which cover"
        f" {area:.1%} of the image: {ratio:.2f} times that of a uniform map.",
        len(indices),
        {"heat_in_lungs": cam_fraction, "lung_share": area, "count": len(indices)},
        bars={"Lungs' fraction of the CAM": cam_fraction, "Lungs' fraction of the image": area},
        images=thumbnails,
    )


def _audit_flips(context: ModelContext, names: Sequence[str], predict_variants: VariantPredictor) -> AuditResult:
    """Grade the perturbation in `names` that changes the most predictions."""

    def compare_variants(index: int) -> list[tuple[Outcome, dict[str, str] | None]]:
        """Each perturbation's outcome, and a thumbnail of a flip. Empty if the reference image is rejected."""
        variants = predict_variants(index)
        reference_image, reference = next(variants)
        results: list[tuple[Outcome, dict[str, str] | None]] = []
        for name, (image, prediction) in zip(names, variants, strict=True) if reference["status"] == "ok" else []:
            outcome, thumbnail = classify_outcome(reference, prediction), None
            if outcome != "same" and context.pictures:
                labels = f"from {reference['label']} to {prediction['label'] or 'rejected'}"
                caption = f"{name}: {context.predictions.ids[index]} flips {labels}"
                thumbnail = create_thumbnail(caption, reference_image, image)
            results.append((outcome, thumbnail))
        return results

    indices = list(context.sample)
    results = zip(indices, map_indices(compare_variants, indices, "perturbing"), strict=True)
    by_image = {index: result for index, result in results if result}
    require_sample_size(len(by_image), "accepted images")
    by_name = dict(zip(names, zip(*by_image.values(), strict=True), strict=True))
    outcomes = {name: np.array([outcome for outcome, _ in results]) for name, results in by_name.items()}
    groups = context.predictions.groups[list(by_image)]
    rates = {name: estimate_rate(outcomes[name] != "same", groups) for name in names}
    ranked_names = sorted(rates, key=lambda name: -rates[name]["value"])

    worst = rates[ranked_names[0]]
    summary = f"The highest flip rate is {to_quantity(worst)}, for {ranked_names[0]!r}."
    parts = {"rejected": "Rejected", "changed_confident": "Another label, confident"}
    cells: list[list[Cell]] = [
        [name, to_quantity(rate), *(Quantity(float(np.mean(outcomes[name] == part)), ".1%") for part in parts)]
        for name, rate in rates.items()
    ]
    examples = (next((thumbnail for _, thumbnail in by_name[name] if thumbnail), None) for name in ranked_names)
    return AuditResult(
        grade_value(worst["value"], FLIP_RATE_WARN, FLIP_RATE_FAIL),
        summary if worst["value"] else "No perturbation flips any prediction.",
        len(by_image),
        {"flips": rates, "outcomes": {name: dict(Counter(outcomes[name].tolist())) for name in names}},
        Table(["Perturbation", "Flip rate", *parts.values()], cells),
        {name: rate["value"] for name, rate in rates.items()},
        list(filter(None, examples))[:MAX_THUMBNAILS],
    )


@define_audit(
    "harmless_changes", f"Label-preserving perturbations are applied one at a time. {_FLIP_DEFINITION}", _FLIP_RULE
)
def audit_perturbation_robustness(context: ModelContext) -> AuditResult:
    def predict_variants(index: int) -> Iterator[tuple[np.ndarray, Prediction]]:
        image, result = context.sample[index]
        yield image.pixels, result.prediction
        for perturb in SMALL_PERTURBATIONS.values():
            variant = replace(image, pixels=perturb(image.pixels))
            yield variant.pixels, predict_image(("", variant), context.backend).prediction

    return _audit_flips(context, list(SMALL_PERTURBATIONS), predict_variants)


@define_audit(
    "borders",
    "Each image is saved as a JPEG file with a border, with a letterbox, or inside a synthetic screenshot, and is"
    f" predicted as by `cxr predict`. {_FLIP_DEFINITION}",
    _FLIP_RULE,
)
def audit_borders(context: ModelContext) -> AuditResult:
    def predict_variants(index: int) -> Iterator[tuple[np.ndarray, Prediction]]:
        pixels, rng = context.sample[index][0].pixels, np.random.default_rng([context.seed, index])
        for image, prediction in predict_perturbed_files(pixels, BORDER_PERTURBATIONS.values(), context.backend, rng):
            yield cv2.cvtColor(image, cv2.COLOR_BGR2RGB if image.ndim == 3 else cv2.COLOR_GRAY2RGB), prediction

    return _audit_flips(context, list(BORDER_PERTURBATIONS), predict_variants)
