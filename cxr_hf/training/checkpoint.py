"""The trained models that a run uses: its initial checkpoint, and its teacher."""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import safetensors.torch

from ..data.labels import normalize_label
from ..models.modeling_cxr import CxrPreTrainedModel
from ..models.preprocessing import PreprocessingConfig
from ..zoo.registry import ModelNameOrPath, resolve_model_directory
from ..zoo.weights import load
from .run_directory import read_metadata


@dataclass(frozen=True)
class Checkpoint:
    model: CxrPreTrainedModel
    preprocessing: PreprocessingConfig

    @classmethod
    def from_pretrained(cls, name_or_path: ModelNameOrPath) -> Self:
        model, processor = load(name_or_path)
        return cls(model, processor.preprocessing)

    def hash_weights(self) -> str:
        weights = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        return hashlib.sha256(safetensors.torch.save(weights)).hexdigest()[:16]

    def copy_into(self, model: CxrPreTrainedModel) -> list[str]:
        """Copy every tensor that is valid for `model`'s head. Returns the names of the modules that stay untrained."""
        stored = self.model.config.head_signature
        stored_labels, labels = (list(map(normalize_label, each)) for each in (stored.labels, model.config.labels))
        # A softmax head has one row per label, so it also serves the same labels in another spelling or order.
        is_permutation = sorted(stored_labels) == sorted(set(labels)) and not stored.hierarchy
        if is_permutation:
            stored = stored._replace(labels=model.config.labels)
        new_modules = model.find_incompatible_modules(stored)
        actual, expected = (
            {name: tensor for name, tensor in each.state_dict().items() if name.partition(".")[0] not in new_modules}
            for each in (self.model, model)
        )
        shapes = [{name: tensor.shape for name, tensor in weights.items()} for weights in (actual, expected)]
        if shapes[0] != shapes[1] or model.config.image_size != self.model.config.image_size:
            raise ValueError("--start must have the recipe's architecture; pass the --recipe and --model of its run")
        if is_permutation and not new_modules:
            row_indices = [stored_labels.index(label) for label in labels]
            row_indices += range(len(labels), model.config.num_scores)  # the findings
            actual |= {name: actual[name][row_indices] for name in actual if name.startswith(f"{model.head_name}.")}
        model.load_state_dict(actual, strict=False)
        return new_modules


@dataclass(frozen=True)
class Teacher(Checkpoint):
    untrained_scores: tuple[int, ...] = ()  # indices of the scores that had no loss, and are not distilled

    @classmethod
    def from_pretrained(cls, name_or_path: ModelNameOrPath) -> Self:
        directory = resolve_model_directory(name_or_path)
        teacher = super().from_pretrained(directory)
        head = teacher.model.config.head_signature
        is_untrained = head.hierarchy and read_metadata(directory).get("covid_weight") == 0
        return replace(teacher, untrained_scores=(head.num_label_scores - 1,) if is_untrained else ())
