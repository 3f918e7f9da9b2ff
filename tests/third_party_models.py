"""Tiny transformers classifiers that know nothing of this package."""

import torch
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor


def save_vit(directory, labels=("NORMAL", "PNEUMONIA"), **config):
    """Its random weights are large enough for the probabilities to depend on the image."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    settings = {"image_size": 32, "patch_size": 8, "initializer_range": 0.3, "id2label": dict(enumerate(labels))}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        ViTForImageClassification(ViTConfig(**sizes | settings | config)).save_pretrained(directory)
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(directory)
    return directory
