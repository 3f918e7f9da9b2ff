"""The bundled models as test cases."""

import pytest

from cxr_hf.zoo.registry import DEFAULT_MODEL, list_bundled_models

# Exporting a large model takes up to minutes. Every architecture's export is also tested at a tiny size.
BUNDLED_MODELS = [
    pytest.param(name, marks=() if name == DEFAULT_MODEL else pytest.mark.slow) for name in list_bundled_models()
]
