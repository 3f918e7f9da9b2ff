"""Named hyperparameters for training a classifier: one recipe for each bundled model, and one for each paper."""

# ruff: noqa: RUF009  (`option` returns a dataclass field)

import math
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal, Self

from huggingface_hub.dataclasses import strict
from transformers.utils.type_validators import interval

from ..data.config import SplitConfig
from .optimization import FRACTION, NON_NEGATIVE, POSITIVE, OptimizationConfig, option


@strict
@dataclass(kw_only=True)
class Recipe(OptimizationConfig):
    model_type: str = option("cxr-timm", "the architecture")
    model: dict[str, Any] = option({}, "settings of the architecture's config, merged into the recipe's")
    preparation: dict[str, Any] = option({}, "preprocessing settings, such as crop_margin, merged into the recipe's")
    crop_borders: bool = option(True, "crop each image to the radiograph, in training and in the saved model")
    pretrained: bool = option(True, "initialize the backbone with pretrained weights")
    epochs: float | int = option(1, "number of epochs", POSITIVE)
    least_steps: int = option(0, "minimum number of steps, for small datasets; --epochs resets it to 0", NON_NEGATIVE)
    cached_epochs: float | int = option(
        0, "epochs of augmented views whose frozen-layer features are cached on disk; 0 disables it", NON_NEGATIVE
    )
    max_cache_gigabytes: float | int = option(0, "limit on those features, in GB; 0 is no limit", NON_NEGATIVE)
    augmentation: Literal["acquisition", "hospitals", "mles", "fusion", "none"] = option(
        "hospitals",
        "hospitals varies geometry, intensity, sharpness, markers and noise; acquisition adds wide margins, blur and "
        "low resolution; the others are the papers'",
    )
    min_image_size: int = option(
        0, "progressive resizing: a long run of a timm CNN starts at this image size; 0 disables it", NON_NEGATIVE
    )
    sampling: Literal["balanced", "shuffled"] = option("balanced", "class-balanced, or each image once per epoch")
    class_weights: bool = option(False, "weight the loss by inverse class frequency")
    label_smoothing: float | int = option(0.04, "at least 0 and below 1", interval(0, 1, exclude_max=True))
    two_questions: bool = option(True, "use the hierarchical head if the data supports it, instead of a softmax")
    covid_weight: float | int = option(0.3, "loss weight of the hierarchical head's COVID-19 score", NON_NEGATIVE)
    pneumonia_weight: float | int = option(0.5, "loss weight of its score for pneumonia against other", NON_NEGATIVE)
    finding_weight: float | int = option(0.4, "loss weight of each finding", NON_NEGATIVE)
    teacher_weight: float | int = option(0.0, "the teacher's fraction of a target whose label is known", FRACTION)
    default_teacher: str = option("", "the model to distil without --teacher, if it has the data's labels and findings")
    covid_negative_sources: str = option("", "comma-separated sources whose other images are negatives for COVID-19")
    source_shares: dict[str, float | int] = option(
        {"kermany": 2, "rsna": 3.5, "cohen": 0.6}, "weight of each source in balanced sampling; 1 if omitted"
    )
    source_offsets: dict[str, float | int] = option(
        {"kermany": 2}, "added to a source's abnormal logit in the loss only, so that the model needs more evidence"
    )
    class_mix: dict[str, float | int] = option({}, "class prior that calibration assumes, as a weight for each label")
    sensitivity: float | int = option(
        0, "store the thresholds, for abnormal and each finding, that reach this on validation; 0 disables it", FRACTION
    )
    split: SplitConfig = field(default_factory=SplitConfig)

    def validate_weights(self) -> None:
        if not all(weight >= 0 for weight in self.source_shares.values()):
            raise ValueError(f"source_shares must be 0 or more, got {self.source_shares}")
        if not all(weight > 0 for weight in self.class_mix.values()):
            raise ValueError(f"class_mix must be above 0, got {self.class_mix}")

    def resolve_steps(self, image_count: int, process_count: int = 1) -> Self:
        """A copy whose `steps`, if 0, is derived from `epochs` and `least_steps`."""
        steps = math.ceil(self.epochs * image_count / (self.batch_size * process_count))
        return replace(self, steps=self.steps or max(steps, self.least_steps))

    @classmethod
    def from_dict(cls, settings: dict[str, Any]) -> Self:
        """The inverse of `to_dict`. Other keys are ignored, and a missing one has its default."""

        def select_settings(config_class: Any) -> dict[str, Any]:
            return {each.name: settings[each.name] for each in fields(config_class) if each.name in settings}

        return cls(**select_settings(cls), split=SplitConfig(**select_settings(SplitConfig)))

    def to_dict(self) -> dict[str, Any]:
        """The keys of `run.json`, where the fields of `split` are at the top level."""
        settings = asdict(self)
        split_settings = settings.pop("split")
        return settings | split_settings


_BAND_NORMALIZATION = {"band_contrasts": [0.05, 0.07, 0.11, 0.18, 0.45]}
_BICUBIC = {"resizing": "bicubic"}
_DATA_MIX: dict[str, Any] = {
    "augmentation": "acquisition",
    # In percent, divided by 5 so that another source's default of 1 is comparable. rsna is only in validation.
    "source_shares": {
        "nih": 14.4,
        "kermany": 2.8,
        "bimcv": 1,
        "shenzhen": 0.8,
        "cohen": 0.5,
        "tbx11k": 0.5,
        "rsna": 3.5,
    },
    "covid_negative_sources": "tbx11k,shenzhen",  # tuberculosis, which is otherwise mistaken for COVID-19
    "teacher_weight": 0.7,
    "patience": 5,
}
_BUNDLED: dict[str, Any] = {**_DATA_MIX, "least_steps": 400, "max_cache_gigabytes": 20, "default_teacher": "compact"}
_PAPER = Recipe(
    crop_borders=False,
    optimizer="adam",
    weight_decay=0.0,
    clip_norm=0.0,
    warm_up=0.0,
    last_rate=1.0,
    sampling="shuffled",
    label_smoothing=0.0,
    two_questions=False,
)

RECIPES = {
    "compact": Recipe(
        model={"backbone": "mobilenetv4_conv_small.e2400_r224_in1k"},
        preparation={**_BAND_NORMALIZATION, "quick_decoding": True},
        epochs=20,
        least_steps=240,
        batch_size=64,
        learning_rate=1.5e-3,
        min_image_size=96,
        **_DATA_MIX,
    ),
    "resnet50": Recipe(
        model={"backbone": "resnet50.a1_in1k"},
        preparation=_BAND_NORMALIZATION,
        trainable=r"backbone\.layer4\.2\.|classifier",
        epochs=7,
        cached_epochs=2.5,
        **_BUNDLED,
    ),
    "mles-net56": Recipe(
        model_type="cxr-mles-net",
        model={"depth": 56, "head": "gapfc"},
        preparation=_BAND_NORMALIZATION,
        trainable=r"backbone\.layer4\.(2\.|\d\.(gate|bn))|classifier",
        epochs=2.25,
        cached_epochs=1,
        evaluations=3,
        **_BUNDLED,
    ),
    "mhsa-resnet50": Recipe(
        model_type="cxr-mhsa-resnet",
        model={"depth": 50},
        preparation=_BICUBIC,
        trainable=r"backbone\.layer[34]\.\d+\.(conv2|bn)|hidden|classifier",
        batch_size=16,
        learning_rate=2e-4,  # at 1e-3, the query-key term soon overwhelms the attention's local initialization
        epochs=2.25,
        cached_epochs=1,
        evaluations=3,
        **_BUNDLED,
    ),
    "densenet-vgg-fusion": Recipe(
        model_type="cxr-densenet-vgg-fusion",
        trainable="reduction|global_attention|category_attention|classifier",
        learning_rate=3e-4,
        epochs=8,
        cached_epochs=0.55,
        **_BUNDLED,
    ),
    "teacher": Recipe(
        model={"backbone": "vit_small_patch14_dinov2.lvd142m", "backbone_arguments": {"img_size": 224}},
        trainable=r"backbone\.model\.blocks\.(8|9|10|11)\.|classifier",
        steps=900,
        batch_size=16,
        learning_rate=1.5e-4,
        evaluations=1,
        **_DATA_MIX,
    ),
    "mhsa-paper": replace(
        _PAPER,
        model_type="cxr-mhsa-resnet",
        model={"depth": 152},
        preparation=_BICUBIC,
        epochs=45,
        evaluations=45,
        batch_size=16,
        augmentation="none",
        class_weights=True,
    ),
    "mles-paper": replace(
        _PAPER,
        model_type="cxr-mles-net",
        model={"depth": 56, "head": "gapfc"},
        epochs=100,
        evaluations=100,
        batch_size=12,
        learning_rate=2e-4,
        augmentation="mles",
        warm_up=0.4,
        first_rate=4e-6 / 2e-4,
        last_rate=8.7e-5 / 2e-4,
    ),
    "fusion-paper": replace(
        _PAPER,
        model_type="cxr-densenet-vgg-fusion",
        epochs=80,
        evaluations=80,
        batch_size=16,
        learning_rate=1e-4,
        augmentation="fusion",
        class_weights=True,
        label_smoothing=0.1,  # the paper gives no value
        split=SplitConfig(folds=5),
    ),
}


def _unfreeze(name: str, **model: Any) -> Recipe:
    recipe = replace(RECIPES[name], trainable=".*", cached_epochs=0, epochs=30, evaluations=10, learning_rate=2e-4)
    return replace(recipe, model=recipe.model | model, default_teacher="")


# Full fine-tuning, for a GPU.
FULL_RECIPES = {
    **{f"{name}-full": _unfreeze(name) for name in ("resnet50", "mles-net56", "mhsa-resnet50", "densenet-vgg-fusion")},
    "mhsa-resnet152-full": _unfreeze("mhsa-resnet50", depth=152),
}
RECIPES |= FULL_RECIPES
RECIPES["teacher-full"] = Recipe(
    model={"backbone": "convnext_tiny.fb_in22k_ft_in1k", "backbone_arguments": {"drop_path_rate": 0.1}},
    epochs=8,
    least_steps=400,
    batch_size=64,
    learning_rate=2e-4,
    **_DATA_MIX,
)
