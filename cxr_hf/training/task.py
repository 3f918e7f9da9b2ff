"""The task that applies a recipe to a dataset: head, sampling, augmentation, targets and validation metrics."""

from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..benchmark.functional import create_auroc
from ..data.labels import normalize_label
from ..data.sources import find_mixed_label_sources
from ..models.configuration_cxr import HeadSignature
from ..models.labels import ABNORMAL, COVID, DEFAULT_LABELS, NORMAL, OTHER, PNEUMONIA, DecisionRule
from .data import Sampler, ShuffledSampler, Split, StratifiedSampler, compute_sampling_weights
from .losses import ClassificationLoss, HierarchicalLoss, MaskedBinaryLoss, SoftmaxLoss
from .recipes import Recipe
from .trainer import Batch
from .transforms import (
    AcquisitionAugmentation,
    DomainAugmentation,
    Transform,
    apply_fusion_augmentation,
    apply_mles_augmentation,
)

# The label sets that get a hierarchical head. Each lists its labels in the order of the hierarchy, with the class
# prior that calibration assumes by default. The prior sets the operating point.
HIERARCHIES = {
    DEFAULT_LABELS: {NORMAL: 0.5, PNEUMONIA: 0.4, COVID: 0.1},
    (*DEFAULT_LABELS, OTHER): {NORMAL: 0.5, OTHER: 0.25, PNEUMONIA: 0.2, COVID: 0.05},
}
# Labels and findings that a mirror image also has. Any other may depend on laterality.
MIRROR_INVARIANT_NAMES = {
    *(*DEFAULT_LABELS, OTHER, ABNORMAL),
    *("atelectasis", "cardiomegaly", "consolidation", "edema", "effusion", "emphysema", "fibrosis", "hernia"),
    *("infiltration", "mass", "nodule", "pleural_thickening", "pneumothorax"),
    *("enlarged_cardiomediastinum", "fracture", "lung_lesion", "lung_opacity", "pleural_effusion", "pleural_other"),
    *("support_devices", "aortic_enlargement", "calcification", "ild", "nodule_mass", "other_lesion"),
    *("pulmonary_fibrosis", "tuberculosis"),
}
UNKNOWN_INDEX = -100  # the label index that PyTorch's losses ignore
MIN_LEVEL_WEIGHT = 0.05  # in distillation, so that the lower levels stay defined on normal images


def get_ordered_labels(labels: np.ndarray) -> tuple[str, ...]:
    """The distinct known labels, in the order of the model's outputs."""
    names = set(labels.tolist()) - {""}
    return next((ordered for ordered in HIERARCHIES if set(ordered) == names), tuple(sorted(names)))


def supports_hierarchical_head(sources: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the data has labels in `HIERARCHIES` and several sources, one with both normal and abnormal images."""
    mixed_sources = find_mixed_label_sources(sources, labels)
    return get_ordered_labels(labels) in HIERARCHIES and len(set(sources)) > 1 and bool(mixed_sources)


def select_head(recipe: Recipe, train: Split) -> HeadSignature:
    labels = get_ordered_labels(train.labels)
    is_hierarchical = recipe.two_questions and supports_hierarchical_head(train.sources, train.labels)
    return HeadSignature(list(labels), list(HIERARCHIES[labels]) if is_hierarchical else [], list(train.findings))


class ClassificationTask:
    """The head, batches, loss and validation metrics that `recipe` gives for a dataset.

    The training targets are kept on `device`, so that no step waits for a transfer.
    """

    def __init__(self, recipe: Recipe, train: Split, validation: Split, device: torch.device | str = "cpu") -> None:
        self.recipe, self.train, self.validation, self.device = recipe, train, validation, device
        self.head = select_head(recipe, train)
        self.labels, validation_labels = self.head.labels, list(get_ordered_labels(validation.labels))
        if validation_labels != self.labels:
            raise ValueError(f"validation must have the labels of train, {self.labels}, got {validation_labels}")
        self.decision_rule = DecisionRule(self.labels, bool(self.head.hierarchy))
        if recipe.sensitivity and not (self.decision_rule.negative_label or self.head.findings):
            raise ValueError(f"sensitivity needs findings or the label {NORMAL!r}, got the labels {self.labels}")
        self.class_prior = self._resolve_class_prior()

        self.targets = torch.tensor(self._encode_labels(train), device=device)
        _, label_indices, counts = np.unique(train.labels, return_inverse=True, return_counts=True)
        self.loss_weights = 1 / counts[label_indices] if recipe.class_weights else np.ones(len(train))
        self.training_loss = self._create_loss(train, self.loss_weights).to(device)
        self.validation_loss = self._create_loss(validation, self._compute_balanced_weights(validation))

    @property
    def head_settings(self) -> dict[str, Any]:
        """The settings of a model's config, beside its labels, that give it this task's head."""
        labels, hierarchy, findings = self.head
        return {
            "two_questions": bool(hierarchy),
            "label_hierarchy": hierarchy if hierarchy and hierarchy != labels else None,
            "findings": findings or None,
        }

    def set_teacher_scores(self, scores: Tensor) -> None:
        """Knowledge distillation from the raw (training rows, scores) of a model with the same head."""
        self.training_loss = self._create_loss(self.train, self.loss_weights, scores).to(self.device)

    def create_transform(self, mirror_invariant_names: Collection[str] = MIRROR_INVARIANT_NAMES) -> Transform | None:
        """Mirrors images only if every label and finding is in `mirror_invariant_names`."""
        flips = {*self.labels, *self.head.findings} <= set(mirror_invariant_names)
        transforms: dict[str, Transform | None] = {
            "acquisition": AcquisitionAugmentation(flips),
            "hospitals": DomainAugmentation(flips),
            "mles": apply_mles_augmentation,
            "fusion": partial(apply_fusion_augmentation, flips=flips),
            "none": None,
        }
        return transforms[self.recipe.augmentation]

    def create_sampler(self) -> Sampler:
        if self.recipe.sampling == "shuffled":
            return ShuffledSampler(len(self.train), self.recipe.seed)
        return StratifiedSampler(self.train, self._compute_balanced_weights(self.train))

    def compute_loss(self, model: nn.Module, batch: Batch) -> Tensor:
        output = model(batch["pixel_values"].float(), self.targets[batch["indices"]])
        loss = self.training_loss(output.logits, batch["indices"], output.finding_logits)
        return loss if output.auxiliary_loss is None else loss + output.auxiliary_loss

    def compute_validation_metrics(self, logits: Tensor, finding_logits: Tensor | None = None) -> dict[str, float]:
        """For the curves and for early stopping, from the logits of the whole validation split."""
        labels = self.validation.labels
        is_correct = self.decision_rule.predict_indices(logits.exp().numpy()) == self._encode_labels(self.validation)
        recalls = {f"recall_{name}": float(is_correct[labels == name].mean()) for name in self.labels}
        metrics = {
            "validation_loss": self.validation_loss(logits, torch.arange(len(logits)), finding_logits).item(),
            "accuracy": float(is_correct[labels != ""].mean()),
            "balanced_accuracy": float(np.mean(list(recalls.values()))),
            **recalls,
        }
        if finding_logits is not None and (aurocs := self._compute_finding_aurocs(finding_logits.numpy())):
            metrics["finding_auroc"] = float(np.mean(aurocs))
        return metrics

    def _compute_finding_aurocs(self, finding_logits: np.ndarray) -> list[float]:
        aurocs = []
        for targets, logits in zip(self.validation.findings.values(), finding_logits.T, strict=True):
            if (targets == 0).any() and (targets == 1).any():
                aurocs.append(create_auroc(targets == 1, logits, ~np.isnan(targets)).compute_unweighted())
        return aurocs

    def _encode_labels(self, split: Split) -> np.ndarray:
        return np.array([self.labels.index(label) if label else UNKNOWN_INDEX for label in split.labels])

    def _resolve_class_prior(self) -> dict[str, float]:
        """The keys of `class_mix` may be other spellings of the labels."""
        if not self.recipe.class_mix:
            prior = HIERARCHIES[tuple(self.labels)] if self.head.hierarchy else {}
            return {label: prior.get(label, 1.0) for label in self.labels}
        spellings = {normalize_label(label): label for label in self.labels}
        class_prior = {
            name if name in self.labels else spellings.get(normalize_label(name), name): weight
            for name, weight in self.recipe.class_mix.items()
        }
        if class_prior.keys() != set(self.labels):
            raise ValueError(f"class_mix must have the keys {', '.join(self.labels)}, got {self.recipe.class_mix}")
        return class_prior

    def _compute_balanced_weights(self, split: Split) -> np.ndarray:
        """A softmax head balances labels across sources, unless `source_shares` applies to its sampling."""
        has_source_weight = not self.recipe.source_shares.keys().isdisjoint(self.train.sources.tolist())
        if self.decision_rule.hierarchical or (has_source_weight and self.recipe.sampling == "balanced"):
            return compute_sampling_weights(split.sources, split.labels, self.recipe.source_shares)
        return compute_sampling_weights(np.zeros(len(split)), split.labels, {})

    def _create_loss(
        self, split: Split, weights: np.ndarray, teacher_scores: Tensor | None = None
    ) -> ClassificationLoss:
        weights, count = weights / weights.mean(), self.head.num_label_scores
        label_scores = None if teacher_scores is None else teacher_scores[:, :count]
        create_label_loss = self._create_hierarchical_loss if self.head.hierarchy else self._create_softmax_loss
        label_loss = create_label_loss(split, weights, label_scores)
        if not self.head.findings:
            return ClassificationLoss(label_loss, None)
        targets = np.column_stack(list(split.findings.values()))
        # A finding on a normal image is a contradiction, as when a radiologist overrules a text-mined label.
        targets[(split.labels == self.decision_rule.negative_label)[:, None] & (targets == 1)] = np.nan
        if teacher_scores is not None:
            targets = self._mix_targets(targets, teacher_scores[:, count:].sigmoid())
        finding_loss = MaskedBinaryLoss(targets, weights[:, None], np.array(self.recipe.finding_weight))
        return ClassificationLoss(label_loss, finding_loss)

    def _create_softmax_loss(self, split: Split, weights: np.ndarray, teacher_scores: Tensor | None) -> nn.Module:
        targets = (split.labels[:, None] == np.array(self.labels)).astype(float)
        targets[split.labels == ""] = np.nan
        if teacher_scores is not None:
            targets = self._mix_targets(targets, teacher_scores.softmax(1))
        return SoftmaxLoss(targets, weights, self.recipe.label_smoothing)

    def _create_hierarchical_loss(self, split: Split, weights: np.ndarray, teacher_scores: Tensor | None) -> nn.Module:
        recipe, targets = self.recipe, self._compute_level_targets(split)
        targets += recipe.label_smoothing * (0.5 - targets)
        offsets = np.zeros_like(targets)
        offsets[:, 0] = [recipe.source_offsets.get(source, 0) for source in split.sources]
        weights = np.repeat(weights[:, None], targets.shape[1], axis=1)
        if teacher_scores is not None:
            targets = self._mix_targets(targets, (teacher_scores + torch.tensor(offsets)).sigmoid())
            # A level counts as far as the levels above it hold.
            weights[:, 1:] *= targets.cumprod(1)[:, :-1].clip(min=MIN_LEVEL_WEIGHT)
        score_weights = np.array([1, *[recipe.pneumonia_weight] * (targets.shape[1] - 2), recipe.covid_weight])
        return HierarchicalLoss(self.head, MaskedBinaryLoss(targets, weights, score_weights), offsets)

    def _compute_level_targets(self, split: Split) -> np.ndarray:
        """(rows, levels): 0 at the level that splits a row's label off, 1 above it, and NaN below it."""
        hierarchy = self.head.hierarchy
        depths = np.array([hierarchy.index(label) if label else -1 for label in split.labels])[:, None]
        levels = np.arange(len(hierarchy) - 1)
        targets = np.where(levels <= depths, levels < depths, np.nan)
        is_negative = np.isin(split.sources, self.recipe.covid_negative_sources.split(",")) & (depths[:, 0] > 0)
        targets[is_negative & np.isnan(targets[:, -1]), -1] = 0
        if split.abnormal is not None and self.train.abnormal is not None:
            targets[:, 0] = split.abnormal
        else:  # in a source with one kind of patient, the source alone would predict the label
            mixed_sources = find_mixed_label_sources(self.train.sources, self.train.labels)
            targets[~np.isin(split.sources, mixed_sources), 0] = np.nan
        return targets

    def _mix_targets(self, targets: np.ndarray, teacher_probabilities: Tensor) -> np.ndarray:
        soft_targets = np.where(teacher_probabilities.isnan(), targets, teacher_probabilities)
        mixed = targets + self.recipe.teacher_weight * (soft_targets - targets)
        return np.where(np.isnan(targets), soft_targets, mixed)
