"""The configuration that every architecture shares, and validators for their own fields."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, Self

import timm
from huggingface_hub.dataclasses import as_validated_field, strict
from transformers import PreTrainedConfig
from transformers.utils.type_validators import interval

from .labels import DEFAULT_LABELS, DecisionRule, get_labels

# What transformers itself passes to a config, beside the declared fields.
_LIBRARY_KEYS = {
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "experts_implementation",
    "model_type",
    "name_or_path",
    "num_labels",
    "output_attentions",
    "torch_dtype",
}
_SINGLE_LABEL = "single_label_classification"
# Fitted to one head, and invalid for another.
CALIBRATION_KEYS = (
    "score_scale",
    "score_shift",
    "class_mix",
    "confidence_threshold",
    "uncertain_labels",
    "finding_thresholds",
    "abnormal_threshold",
)


positive = interval(0, float("inf"), exclude_min=True, exclude_max=True)
fraction = interval(0, 1, exclude_max=True)


@as_validated_field
def positive_sizes(sizes: Sequence[int]) -> None:
    if not sizes or min(sizes) < 1:
        raise ValueError(f"Value must be one or more positive integers, got {sizes}.")


@as_validated_field
def timm_model_name(name: str) -> None:
    if not timm.is_model(name):
        raise ValueError(f"Value must be the name of a timm model, got {name!r}.")


class HeadSignature(NamedTuple):
    """What the outputs of a head mean. Its weights are valid only for an equal signature."""

    labels: list[str]
    hierarchy: list[str]  # the labels in the order in which a hierarchical head splits them off; empty for a softmax
    findings: list[str]

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """`config` is the content of `config.json`, or the attributes of a `CxrConfig`."""
        labels = get_labels(config)
        hierarchy = (config.get("label_hierarchy") or labels) if config.get("two_questions") else []
        return cls(labels, hierarchy, config.get("findings") or [])

    @property
    def num_label_scores(self) -> int:
        """The head's outputs are these scores, then one for each finding."""
        return len(self.labels) - 1 if self.hierarchy else len(self.labels)

    @property
    def hierarchy_indices(self) -> list[int]:
        return [self.labels.index(label) for label in self.hierarchy]


@strict
class CxrConfig(PreTrainedConfig):
    """Labels, input shape and calibration.

    Args:
        image_size: Side of the square input.
        two_questions: Whether the head is hierarchical: a chain of binary scores, each of which splits one label from
            the remaining ones. For the default labels, they are the logits of P(abnormal) and P(covid | abnormal).
        label_hierarchy: The order of that chain, which starts with the first label. None is the order of the labels.
        findings: The names of additional outputs that are independent of each other, each with a sigmoid.
        finding_thresholds: The probability from which each finding is reported. None is 0.5.
        abnormal_threshold: The value of 1 - P(normal) from which the predicted label is not normal. See `DecisionRule`.
        score_scale, score_shift: Platt scaling, one value per score. None leaves the scores unchanged.
        class_mix: The class prior that the calibration assumes.
        confidence_threshold: A prediction whose label has a lower probability is `uncertain`.
        uncertain_labels: Labels that are `uncertain` at any probability.
        chest_gate: Whether `predict` applies the input filter. False for a model trained on other images.
    """

    # So that `Trainer` predicts one array. It must be a list.
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["auxiliary_loss", "finding_logits"]

    image_size: int = positive(default=224)
    two_questions: bool = False
    label_hierarchy: list[str] | None = None
    findings: list[str] | None = None
    finding_thresholds: list[float | int] | None = None
    abnormal_threshold: float | int | None = None
    score_scale: list[float | int] | None = None
    score_shift: list[float | int] | None = None
    class_mix: dict[str, float | int] | None = None
    confidence_threshold: float | int = interval(0.5, 1)(default=0.5)
    uncertain_labels: list[str] | None = None
    chest_gate: bool = True

    def __post_init__(self, **kwargs: Any) -> None:
        if unknown := sorted(key for key in kwargs if key not in _LIBRARY_KEYS and not key.startswith("_")):
            raise ValueError(f"{type(self).__name__} has no setting {', '.join(map(repr, unknown))}")
        if self.id2label is None and kwargs.get("num_labels", len(DEFAULT_LABELS)) == len(DEFAULT_LABELS):
            self.id2label = dict(enumerate(DEFAULT_LABELS))
        super().__post_init__(**kwargs)
        self.label2id = {label: index for index, label in enumerate(self.labels)}

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Another `HeadSignature` or `problem_type` means a new head, so the stored head's settings are dropped."""
        config_dict = cls._drop_unknown_keys(config_dict)
        stored, requested = HeadSignature.from_config(config_dict), HeadSignature.from_config(config_dict | kwargs)
        has_other_count = kwargs.get("num_labels", len(stored.labels)) != len(stored.labels)
        problem_type = kwargs.get("problem_type")
        has_other_problem = problem_type not in (None, _SINGLE_LABEL, config_dict.get("problem_type"))
        if requested != stored or has_other_count or has_other_problem:
            head_keys = {*CALIBRATION_KEYS, "two_questions", "label_hierarchy", "findings", "label2id"}
            config_dict = {key: value for key, value in config_dict.items() if key not in head_keys}
            config_dict["id2label"] = kwargs.pop("id2label", None if has_other_count else config_dict.get("id2label"))
            config_dict["problem_type"] = problem_type or config_dict.get("problem_type")
        return super().from_dict(config_dict, **kwargs)

    @classmethod
    def from_json_file(cls, json_file: Any) -> Any:
        return cls.from_dict(cls._dict_from_json_file(json_file))

    @classmethod
    def _drop_unknown_keys(cls, config_dict: dict[str, Any]) -> dict[str, Any]:
        """`Trainer` and other versions of transformers add keys to a stored config. Only a typed one is an error."""
        known_keys = _LIBRARY_KEYS | {field.name for field in fields(cls)}
        return {key: value for key, value in config_dict.items() if key in known_keys or key.startswith("_")}

    def reset_calibration(self) -> None:
        """`uncertain_labels` stays, since further training is no evidence that those labels are reliable."""
        for key in CALIBRATION_KEYS:
            if key != "uncertain_labels" and getattr(self, key) != getattr(CxrConfig, key):
                setattr(self, key, getattr(CxrConfig, key))

    def to_diff_dict(self) -> dict[str, Any]:
        """transformers omits `id2label` if it is the library's two default labels, which would reload as `LABELS`."""
        return super().to_diff_dict() | {"id2label": self.id2label}

    @property
    def labels(self) -> list[str]:
        return get_labels(vars(self))

    @property
    def is_single_label(self) -> bool:
        return self.problem_type in (None, _SINGLE_LABEL)

    @property
    def head_signature(self) -> HeadSignature:
        return HeadSignature.from_config(vars(self))

    @property
    def decision_rule(self) -> DecisionRule:
        return DecisionRule.from_config(vars(self))

    @property
    def num_scores(self) -> int:
        """The number of outputs of the head."""
        return self.head_signature.num_label_scores + len(self.findings or ())

    @property
    def num_channels(self) -> int:
        return 1

    @property
    def backbone_names(self) -> list[str]:
        """The timm models whose pretrained weights the architecture uses."""
        return []

    def validate_head(self) -> None:
        if self.is_single_label and len(self.labels) < 2:
            raise ValueError(f"labels must be two or more, got {self.labels}")
        labels, hierarchy, findings = self.head_signature
        if hierarchy and not self.is_single_label:
            raise ValueError(f"a hierarchical head needs one integer label per image, got {self.problem_type!r}")
        if hierarchy and (hierarchy[0] != labels[0] or sorted(hierarchy) != sorted(labels)):
            raise ValueError(f"label_hierarchy must list {labels}, starting with the first, got {hierarchy}")
        if not 0 <= (self.abnormal_threshold or 0) <= 1:
            raise ValueError(f"abnormal_threshold must be from 0 to 1, got {self.abnormal_threshold}")
        if len(set(findings)) < len(findings):
            raise ValueError(f"findings must be distinct, got {findings}")
        counts = {"score_scale": self.num_scores, "score_shift": self.num_scores, "finding_thresholds": len(findings)}
        for name, count in counts.items():
            values = getattr(self, name)
            if values is not None and len(values) != count:
                raise ValueError(f"{name} must have {count} values, got {values}")
