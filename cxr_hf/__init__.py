"""Chest X-ray classifiers. Research software, not a medical device."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# X-rays are private. These libraries report usage unless told not to, and they read the variable on import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

# The Hub client connects through `selectors`, which raises OverflowError for a timeout above 2**31 - 1 milliseconds.
_MAX_HUB_TIMEOUT_SECONDS = 2_000_000


def _limit_hub_timeouts() -> None:
    """Sets the variables, and the constants of a Hub client that has already read them."""
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        if (value := os.environ.get(name, "").strip()).isdecimal() and int(value) > _MAX_HUB_TIMEOUT_SECONDS:
            os.environ[name] = str(_MAX_HUB_TIMEOUT_SECONDS)
            if constants := sys.modules.get("huggingface_hub.constants"):
                setattr(constants, name, _MAX_HUB_TIMEOUT_SECONDS)


_limit_hub_timeouts()

if TYPE_CHECKING:
    from .benchmark.audits.run import audit as audit
    from .benchmark.scoring import evaluate as evaluate
    from .inference.backends import create_backend as create_backend
    from .inference.backends import load_backend as load_backend
    from .inference.prediction import predict as predict
    from .inference.prediction import predict_table as predict_table
    from .inference.prediction import render_heatmap as render_heatmap
    from .inference.segmentation import segment_lungs as segment_lungs
    from .models.glcm import texture_maps as texture_maps
    from .reading import read_xray as read_xray
    from .zoo.weights import load as load

# Imported on first use: torch and transformers take seconds, and the default model needs neither.
_MODULE_NAMES = {
    "audit": ".benchmark.audits.run",
    "create_backend": ".inference.backends",
    "evaluate": ".benchmark.scoring",
    "load": ".zoo.weights",
    "load_backend": ".inference.backends",
    "predict": ".inference.prediction",
    "predict_table": ".inference.prediction",
    "read_xray": ".reading",
    "render_heatmap": ".inference.prediction",
    "segment_lungs": ".inference.segmentation",
    "texture_maps": ".models.glcm",
}
__all__ = list(_MODULE_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_NAMES[name], __name__), name)
