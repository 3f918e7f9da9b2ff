"""Findings in `predict`, `cxr predict`, heat maps and the pipeline."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from constant_models import FINDING_PROBABILITIES, LABEL_PROBABILITIES, write_findings_model
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from synthetic import create_phantom, encode_image, write_file

from cxr_hf import load, predict, render_heatmap
from cxr_hf.cli import main
from cxr_hf.inference import backends, runtime
from cxr_hf.inference.input_filter import RejectionCode
from cxr_hf.inference.pipeline import CxrPipeline
from cxr_hf.inference.prediction import predict_source, rank_positive_findings
from cxr_hf.models.labels import DEFAULT_LABELS, DecisionRule
from cxr_hf.reading import ReadError
from cxr_hf.reading.errors import ErrorCode
from cxr_hf.reading.source import create_file_source
from cxr_hf.zoo.export import export_onnx


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_findings_model(tmp_path_factory.mktemp("model"), chest_gate=False)


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("a.png", encode_image(create_phantom()))
    write_file("empty.png", b"")


@pytest.fixture
def run_predict(model, capsys):
    return lambda *arguments: (main(["predict", "--model", str(model), *arguments]), *capsys.readouterr())


def test_findings_are_apart_from_labels_and_null_for_unscored_image(model):
    scored, unreadable = predict(["a.png", "empty.png"], model)
    assert scored["probabilities"] == pytest.approx(LABEL_PROBABILITIES, abs=1e-5)
    assert scored["findings"] == pytest.approx(FINDING_PROBABILITIES, abs=1e-5)
    assert unreadable["findings"] is None


@pytest.mark.integration
def test_exported_onnx_file_gives_the_findings_and_maps_of_the_model_directory(model, tmp_path):
    directory = write_findings_model(tmp_path / "model", chest_gate=False)
    export_onnx(load(directory)[0], directory / "model.onnx")
    backend = backends.create_own_backend(directory, runtime.create_onnx_runner(directory / "model.onnx"))
    actual = predict_source(create_file_source("a.png"), backend)
    assert actual.prediction["findings"] == pytest.approx(FINDING_PROBABILITIES, abs=1e-5)
    np.testing.assert_allclose(actual.render_heatmap("effusion"), render_heatmap("a.png", model, "effusion"), atol=1)


def test_non_finite_finding_gives_error_status(model):
    outputs = [np.log([[0.25] * 4]), np.zeros((1, 1, 1, 4)), np.array([[0, np.nan, 0, 0]]), np.zeros((1, 1, 1, 4))]
    result = predict_source(create_file_source("a.png"), replace(backends.load_backend(model), run=lambda _: outputs))
    assert (result.code, result.prediction["findings"]) == (RejectionCode.NON_FINITE_LOGITS, None)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=6))
def test_ranking_keeps_the_findings_at_or_over_their_thresholds_furthest_first(eighths):
    probabilities = {str(index): probability / 8 for index, (probability, _) in enumerate(eighths)}
    rule = DecisionRule(DEFAULT_LABELS, findings=list(probabilities), finding_thresholds=[t / 8 for _, t in eighths])
    margins = [probability - threshold for probability, threshold in eighths]
    actual = [margins[int(name)] for name in rank_positive_findings({"findings": probabilities}, rule)]
    assert actual == sorted((margin for margin in margins if margin >= 0), reverse=True)


def test_csv_has_a_column_for_each_finding(run_predict):
    scored, unreadable = csv.DictReader(io.StringIO(run_predict("a.png", "empty.png", "--format", "csv")[1]))
    actual = {name: float(scored[f"finding_{name}"]) for name in FINDING_PROBABILITIES}
    assert actual == pytest.approx(FINDING_PROBABILITIES, abs=1e-5)
    assert float(scored["pneumonia"]) == pytest.approx(LABEL_PROBABILITIES["pneumonia"], abs=1e-5)
    assert {unreadable[f"finding_{name}"] for name in FINDING_PROBABILITIES} == {""}


def test_table_names_positive_findings_within_the_terminal_width(run_predict, monkeypatch):
    monkeypatch.setenv("COLUMNS", "64")
    _, row, *finding_lines, error_row = run_predict("a.png", "empty.png")[1].splitlines()
    assert row.endswith("a.png") and error_row.startswith("error")
    assert finding_lines == ["  findings: pleural_thickening 40.0%, effusion 70.0%,", "            pneumonia 10.0%"]


@pytest.mark.parametrize(
    ("selectors", "expected_names"),
    [
        ([], []),
        (["mass"], ["mass"]),
        (["positive", "effusion"], ["pneumonia", "effusion", "pleural_thickening"]),
        (["all"], list(FINDING_PROBABILITIES)),
    ],
)
def test_heatmap_finding_writes_the_selected_maps(run_predict, model, tmp_path, selectors, expected_names):
    options = [f"--heatmap-finding={selector}" for selector in selectors]
    prediction = json.loads(run_predict("a.png", "--heatmaps", "out", "--format", "jsonl", *options)[1])
    assert prediction.get("finding_heatmaps", {}) == {name: f"out/a-{name}.png" for name in expected_names}
    assert len(list((tmp_path / "out").iterdir())) == 1 + len(expected_names)
    for name in expected_names:
        assert np.array_equal(Image.open(f"out/a-{name}.png"), render_heatmap("a.png", model, name))


@pytest.mark.parametrize("options", [["--heatmap-finding=mass"], ["--heatmap-finding=efusion", "--heatmaps=out"]])
def test_invalid_heatmap_finding_exits_2_before_any_output(run_predict, options):
    assert run_predict("a.png", *options)[:2] == (2, "")


def test_finding_name_is_sanitized_in_the_file_name(tmp_path):
    names = ["pleural/other", "é" * 200, "mass", "nodule"]
    model = write_findings_model(tmp_path / "model", chest_gate=False, findings=names)
    assert main(["predict", "a.png", f"--model={model}", "--heatmaps=out", "--heatmap-finding=all"]) == 0
    assert len(list((tmp_path / "out").glob("*.png"))) == 5


def test_heatmap_is_colored_only_for_finding_over_its_threshold(model):
    """`pleural_thickening` is under 0.5 and `mass` over it."""
    positive, negative = (render_heatmap("a.png", model, name).astype(int) for name in ("pleural_thickening", "mass"))
    assert np.ptp(positive, axis=2).all() and not np.ptp(negative, axis=2).any()


def test_render_heatmap_raises_for_unknown_finding_and_unscored_image(model):
    with pytest.raises(ValueError, match="effusion"):
        render_heatmap("a.png", model, "efusion")
    write_file("blank.png", encode_image(create_phantom() * 0))
    for path, expected_code in {"empty.png": ErrorCode.EMPTY_FILE, "blank.png": ErrorCode.NOT_FRONTAL_CHEST}.items():
        with pytest.raises(ReadError) as error:
            render_heatmap(path)
        assert error.value.code is expected_code


@pytest.mark.parametrize("batch_size", [1, 2])
def test_pipeline_gives_findings_in_its_first_entry(model, batch_size):
    classifier, processor = load(model)
    classify = CxrPipeline(model=classifier, image_processor=processor, device="cpu")
    unreadable, (first, second) = classify(["empty.png", "a.png"], batch_size=batch_size, top_k=2)
    assert (first["label"], first["findings"]) == ("other", pytest.approx(FINDING_PROBABILITIES, abs=1e-5))
    assert "findings" not in second and "findings" not in unreadable[0]
