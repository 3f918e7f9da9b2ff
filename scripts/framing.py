"""Measures how often a partial view, a low resolution, or the crop and filter change the default model's label."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cxr_hf.benchmark.audits.perturbations import (
    LOSSY_PERTURBATIONS,
    Outcome,
    classify_outcome,
    predict_perturbed_files,
)
from cxr_hf.data.examples import EXTERNAL, TEST
from cxr_hf.data.parquet import create_image_source, decode_image, load_split
from cxr_hf.inference.backends import Backend, load_backend
from cxr_hf.inference.prediction import predict_source
from cxr_hf.utils.parallel import map_in_threads, track_progress
from cxr_hf.zoo.registry import DEFAULT_MODEL

UNALTERED = "Unaltered"
PERTURBATION_STRIDE = 16  # one image in this many is perturbed


def _measure_image(index: int, cell: dict[str, Any], backend: Backend) -> dict[str, Outcome]:
    """The outcome of each perturbation, and of the crop and the input filter on the unaltered image."""
    outcomes = {}
    if index % PERTURBATION_STRIDE == 0:
        rng = np.random.default_rng(index)
        results = predict_perturbed_files(decode_image(cell), LOSSY_PERTURBATIONS.values(), backend, rng)
        if (reference := next(results)[1])["status"] == "ok":
            for name, (_, prediction) in zip(LOSSY_PERTURBATIONS, results, strict=True):
                outcomes[name] = classify_outcome(reference, prediction)
    reference = prediction = predict_source(create_image_source(cell), backend).prediction
    if prediction["corrections"]:
        unfiltered = replace(
            backend, chest_gate=False, preprocessing=replace(backend.preprocessing, crop_borders=False)
        )
        reference = predict_source(create_image_source(cell), unfiltered).prediction
    return outcomes | {UNALTERED: classify_outcome(reference, prediction)}


def measure_framing(data_directory: Path) -> dict[str, Counter[str]]:
    """The count of each outcome, on the `test` and `external` images."""
    backend = load_backend(DEFAULT_MODEL)
    cells: dict[str, Any] = {}
    for rows in (load_split(data_directory, split) for split in (TEST, EXTERNAL)):
        cells |= dict(zip(rows["id"][:], rows["image"][:], strict=True))
    items = enumerate(cells[image_id] for image_id in sorted(cells))
    counts: dict[str, Counter[str]] = {name: Counter() for name in (*LOSSY_PERTURBATIONS, UNALTERED)}
    for outcomes in track_progress(
        map_in_threads(lambda item: _measure_image(*item, backend), items), total=len(cells)
    ):
        for name, outcome in outcomes.items():
            counts[name][outcome] += 1
    return counts
