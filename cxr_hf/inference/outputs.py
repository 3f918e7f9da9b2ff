"""A model's outputs, their translation to canonical or renamed labels and findings, and their heat maps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from ..data.labels import build_label_map, normalize_finding, normalize_label
from ..models.labels import NORMAL, DecisionRule
from ..zoo.registry import ModelError
from .cam import select_cam, select_finding_cam

OCCLUSION_GRID_SIZE = 8  # cells per side; a patch covers 2 x 2 cells, at each of 7 x 7 positions


class ModelOutput(NamedTuple):
    """The outputs for one image or, with a leading axis, for a batch. What a model lacks is None."""

    logits: np.ndarray  # (labels,) log-probabilities
    class_maps: np.ndarray | None = None  # (height, width, labels)
    finding_logits: np.ndarray | None = None  # (findings,)
    finding_maps: np.ndarray | None = None  # (height, width, findings)


def has_output(rule: DecisionRule, name: str) -> bool:
    """Whether `name` spells a label or a finding, in any case."""
    return _get_label_key(name) in map(_get_label_key, rule.labels) or normalize_finding(name) in rule.findings


def _get_label_key(label: str) -> str:
    return normalize_label(label).casefold()


def rename_outputs(rule: DecisionRule, renames: Mapping[str, str]) -> DecisionRule:
    """`rule` with `renames` applied, which may leave duplicates for `OutputMapping` to resolve."""
    label_renames = {_get_label_key(old): new for old, new in renames.items()}
    finding_renames = {normalize_finding(old): new for old, new in renames.items()}
    labels = {label: label_renames.get(_get_label_key(label), label) for label in rule.labels}
    has_negative_threshold = rule.abnormal_threshold is not None and rule.negative_label == rule.labels[0]
    return replace(
        rule,
        labels=list(labels.values()),
        hierarchical=rule.hierarchical or has_negative_threshold,  # the threshold then applies under any name
        uncertain_labels=[labels[label] for label in rule.uncertain_labels if label in labels],
        findings=[finding_renames.get(name, name) for name in rule.findings],
    )


class OutputMapping:
    """From a model's own names to canonical ones. Labels of one name are summed, and unnamed findings are dropped.

    Args:
        rule: Has one name for each of the model's outputs.
        derives_labels: The model has only findings, from which the two labels of `rule` are computed. The first is
            its "no finding" output, if it has one, and otherwise the complement of its most probable finding.

    Attributes:
        rule: The rule for the result of `convert`.
        derives_labels: Whether the labels depend on the findings of that result.
    """

    def __init__(self, rule: DecisionRule, derives_labels: bool) -> None:
        label_map = build_label_map(rule.labels)
        spellings = np.array([label_map[label] for label in rule.labels])
        labels = list(dict.fromkeys(spellings.tolist()))
        if len(labels) < 2:
            raise ModelError(f"a model must have two or more distinct labels, got {list(rule.labels)}")
        self._label_masks = [spellings == label for label in labels] if len(labels) < len(spellings) else None

        names = [normalize_finding(name) for name in rule.findings]
        self._is_multi_label = derives_labels
        normal_indices = [index for index, name in enumerate(names) if normalize_label(name) == NORMAL]
        self._normal_index = normal_indices[0] if derives_labels and normal_indices else None
        self._finding_indices = [index for index, name in enumerate(names) if name and index != self._normal_index]
        findings = tuple(names[index] for index in self._finding_indices)
        if len(set(findings)) < len(findings):
            raise ModelError(f"the findings of a model must have distinct names, got {list(rule.findings)}")
        self.derives_labels = derives_labels and self._normal_index is None
        if self.derives_labels and not findings:
            raise ModelError(f"a model without labels must have a named finding, got {list(rule.findings)}")
        self.rule = replace(
            rule,
            labels=labels,
            uncertain_labels=[label_map[label] for label in rule.uncertain_labels],
            findings=findings,
            finding_thresholds=tuple(rule.finding_thresholds[index] for index in self._finding_indices),
        )

    def convert(self, output: ModelOutput) -> ModelOutput:
        logits = self._derive_logits(output.finding_logits) if self._is_multi_label else output.logits
        class_maps = None if output.class_maps is None else self._merge_labels(output.class_maps)
        finding_logits, finding_maps = (
            values[..., self._finding_indices] if values is not None and self._finding_indices else None
            for values in (output.finding_logits, output.finding_maps)
        )
        return ModelOutput(self._merge_labels(logits), class_maps, finding_logits, finding_maps)

    def _derive_logits(self, finding_logits: np.ndarray | None) -> np.ndarray:
        assert finding_logits is not None
        if self._normal_index is None:
            abnormal_log_odds = finding_logits[..., self._finding_indices].max(-1)
        else:
            abnormal_log_odds = -finding_logits[..., self._normal_index]
        with np.errstate(invalid="ignore"):  # NaN becomes that image's error
            return -np.logaddexp(0, np.stack([abnormal_log_odds, -abnormal_log_odds], -1))

    def _merge_labels(self, logits: np.ndarray) -> np.ndarray:
        if self._label_masks is None:
            return logits
        return np.stack([np.logaddexp.reduce(logits[..., mask], -1) for mask in self._label_masks], -1)


@dataclass(frozen=True)
class Explanation:
    """What every heat map of one image is computed from.

    Attributes:
        occluded: For a model without class maps, its outputs with each patch occluded, of (rows, columns, outputs).
    """

    rule: DecisionRule
    output: ModelOutput
    occluded: ModelOutput | None = None

    @classmethod
    def from_occlusion(
        cls, rule: DecisionRule, image: np.ndarray, compute_outputs: Callable[[Sequence[np.ndarray]], list[ModelOutput]]
    ) -> Self:
        """Occlusion sensitivity: each patch of the square `image` is filled in turn with the image's mean."""
        edges = np.linspace(0, len(image), OCCLUSION_GRID_SIZE + 1).round().astype(int)
        spans = list(map(slice, edges[:-2], edges[2:], strict=True))
        views = np.repeat(image[None], len(spans) ** 2, 0)
        for view, patch in zip(views, product(spans, spans), strict=True):
            view[patch] = image.mean()
        output, *outputs = compute_outputs([image, *views])
        fields = (
            None if values[0] is None else np.reshape(values, (len(spans), len(spans), -1))
            for values in zip(*outputs, strict=True)
        )
        return cls(rule, output, ModelOutput(*fields))  # type: ignore[arg-type]

    def compute_cam(self, predicted_label: str, finding: str | None = None) -> np.ndarray:
        """A 2-D map of log-odds, positive where the image supports `finding` or else the target of `select_cam`."""

        def select_log_odds(label_scores: np.ndarray | None, finding_scores: np.ndarray | None) -> np.ndarray:
            if finding is None:
                assert label_scores is not None
                return select_cam(label_scores, self.rule, predicted_label)
            assert finding_scores is not None
            return select_finding_cam(finding_scores, self.rule, finding)

        output, occluded = self.output, self.occluded
        if occluded is None:
            return select_log_odds(output.class_maps, output.finding_maps)
        log_odds = select_log_odds(output.logits, output.finding_logits)
        drops = np.pad(log_odds - select_log_odds(occluded.logits, occluded.finding_logits), 1, "edge")
        cell_drops = (drops[1:, 1:] + drops[1:, :-1] + drops[:-1, 1:] + drops[:-1, :-1]) / 4
        # Divided by the patch's fraction of the image, a drop has the scale of a class activation map.
        return np.nan_to_num(cell_drops * (OCCLUSION_GRID_SIZE / 2) ** 2).astype(np.float32)
