"""Time `cxr evaluate` as a whole process, intervals included, on synthetic predictions of labels and of findings.

python benchmarks/evaluation.py [--sizes 1000 100000] [--finding-sizes 6250 25000]
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from processes import CXR, ProcessResult, measure_process
from sklearn.metrics import roc_auc_score

LABELS = np.array(["normal", "pneumonia", "covid"])
SOURCE_COUNT = 5
PREVALENCES = np.geomspace(0.2, 0.002, 14)  # about the range of NIH's findings


def write_label_tables(directory: Path, size: int) -> float:
    """Two images a patient, on average. The tables differ in order, directory and extension. Returns the accuracy."""
    rng = np.random.default_rng(0)
    y_true, patients = rng.integers(len(LABELS), size=size), rng.integers(size // 2 + 1, size=size)
    scores = np.exp(rng.normal(size=(size, len(LABELS))) + 2 * np.eye(len(LABELS))[y_true])
    probabilities = (scores / scores.sum(1, keepdims=True)).round(6)
    names = pd.Index([f"x{index}" for index in range(size)], name="file")
    sources = [f"site {patient % SOURCE_COUNT}" for patient in patients]
    labels = pd.DataFrame({"label": LABELS[y_true], "patient": patients, "source": sources}, index=names)
    labels.to_csv(directory / "labels.csv")
    predictions = pd.DataFrame(probabilities, index="scans/" + names + ".png", columns=LABELS)
    predictions.sample(frac=1, random_state=rng).to_csv(directory / "predictions.csv")
    return (probabilities.argmax(1) == y_true).mean()


def write_finding_tables(directory: Path, size: int) -> float:
    """A column of targets, and one of scores and of thresholds, for each finding. Returns the mean AUROC."""
    rng = np.random.default_rng(0)
    targets = rng.random((size, len(PREVALENCES))) < PREVALENCES
    targets[0] = True  # every finding has a positive
    scores = (1 / (1 + np.exp(2 - rng.normal(1.2 * targets)))).round(6)
    names, findings = pd.Index([f"x{row}.png" for row in range(size)], name="file"), list("abcdefghijklmn")
    labels = pd.DataFrame(targets.astype(int), names, findings).assign(patient=rng.integers(size // 2 + 1, size=size))
    labels.to_csv(directory / "labels.csv")
    thresholds = {f"threshold_{finding}": 0.2 for finding in findings}
    predictions = pd.DataFrame(scores, names, findings).add_prefix("finding_").assign(**thresholds)
    predictions.sample(frac=1, random_state=rng).to_csv(directory / "predictions.csv")
    return roc_auc_score(targets, scores)


def time_evaluation(write_tables: Callable[[Path, int], float], metric: str, size: int) -> ProcessResult:
    with tempfile.TemporaryDirectory() as directory:
        expected = write_tables(Path(directory), size)
        tables = ["--predictions", f"{directory}/predictions.csv", "--labels", f"{directory}/labels.csv"]
        result = measure_process(CXR, "evaluate", *tables, "--format", "json")
    actual = json.loads(result.output)[metric]
    if abs(actual["value"] - expected) > 1e-4 or not actual["low"] < expected < actual["high"]:
        sys.exit(f"{metric} must be {expected:.4f}, got {actual}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", type=int, default=[1_000, 100_000], help="row counts, of three labels")
    parser.add_argument("--finding-sizes", nargs="*", type=int, default=[6_250, 25_000], help="the same, of findings")
    arguments = parser.parse_args()
    for title, write_tables, metric, sizes in (
        (f"{len(LABELS)} labels", write_label_tables, "accuracy", arguments.sizes),
        (f"{len(PREVALENCES)} findings", write_finding_tables, "mean_finding_auroc", arguments.finding_sizes),
    ):
        for size in sizes:
            seconds, megabytes, _ = time_evaluation(write_tables, metric, size)
            print(f"{size:,} predictions of {title}: {seconds:.1f} s, {megabytes:.0f} MB")
