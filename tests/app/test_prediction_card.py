"""The HTML of a prediction, of its viewer and of a model's evaluation results."""

import json
import re

import numpy as np
import pytest

from cxr_hf.benchmark.reports import HEADLINE_COLUMNS, format_estimate, read_bundled_results
from cxr_hf.inference.cam import colorize_cam
from cxr_hf.inference.outputs import ModelOutput
from cxr_hf.inference.prediction import PredictionResult, create_prediction
from cxr_hf.models.labels import DEFAULT_LABELS, DecisionRule
from cxr_hf.models.localization import Box
from cxr_hf.ui.components import UNCERTAIN_BADGE
from cxr_hf.ui.model_summary import render_evaluation
from cxr_hf.ui.prediction_card import describe_scope, render_prediction
from cxr_hf.ui.viewer import create_maps, create_viewer_image, render_viewer
from cxr_hf.utils.storage import write_json
from cxr_hf.zoo.registry import ZOO_DIRECTORY, list_bundled_models

HIERARCHICAL_RULE = DecisionRule(DEFAULT_LABELS, True, 0.7, ["covid"])


def create_result(rule, probabilities, warning=None, **fields):
    """One cell of its map is strongly abnormal, whatever `probabilities` are."""
    class_maps = np.zeros((7, 7, 3))
    class_maps[3, 3, 1] = 10
    prediction = create_prediction("a.png", np.log(probabilities), rule, [], warning)
    output, image = ModelOutput(np.log(probabilities), class_maps), np.zeros((60, 40), np.float32)
    return PredictionResult(prediction, image, output, warning, rule, image=image, **fields)


@pytest.mark.parametrize(
    ("rule", "probabilities", "warning", "expected_headline"),
    [
        (HIERARCHICAL_RULE, [0.02, 0.08, 0.9], None, "Abnormal"),
        (HIERARCHICAL_RULE, [0.02, 0.5, 0.48], None, "Abnormal"),
        (HIERARCHICAL_RULE, [0.02, 0.9, 0.08], "Too small.", f"Abnormal {UNCERTAIN_BADGE}"),
        (HIERARCHICAL_RULE, [0.36, 0.34, 0.3], None, f"Abnormal {UNCERTAIN_BADGE}"),
        (
            DecisionRule(DEFAULT_LABELS, True, abnormal_threshold=0.2),
            [0.7, 0.2, 0.1],
            None,
            f"Abnormal {UNCERTAIN_BADGE}",
        ),
        (DecisionRule(DEFAULT_LABELS), [0.36, 0.34, 0.3], None, f"Normal {UNCERTAIN_BADGE}"),
        (DecisionRule(["clear", "a", "b"], True, 0.7), [0.6, 0.2, 0.2], None, f"clear {UNCERTAIN_BADGE}"),
    ],
)
def test_uncertain_prediction_has_one_badge_on_the_headline_or_the_class(
    rule, probabilities, warning, expected_headline
):
    prediction = create_result(rule, probabilities, warning).prediction
    html = render_prediction(prediction, rule, None, "compact", warning)
    assert prediction["uncertain"] and html.count(UNCERTAIN_BADGE) == 1 and "Do not rely" in html
    assert re.search("<h2.*?>(.*)</h2>", html)[1] == expected_headline


@pytest.mark.parametrize(
    ("rule", "expected_terms", "absent_terms"),
    [
        (DecisionRule(DEFAULT_LABELS), ["Pneumonia, COVID-19.", "“Normal” covers"], ["Effusion"]),
        (DecisionRule(["normal", "abnormal"], True, findings=["lung_lesion"]), ["Lung lesion"], ["Abnormal", "COVID"]),
        (DecisionRule(["left", "right"]), ["left, right"], ["covers", "COVID"]),
    ],
)
def test_scope_comes_from_the_decision_rule(rule, expected_terms, absent_terms):
    assert [term for term in expected_terms + absent_terms if term in describe_scope(rule)] == expected_terms


@pytest.mark.parametrize(("normal_probability", "expected_weight"), [(0.1, 1), (0.5, 1), (0.75, 0.5), (0.95, 0.1)])
def test_heat_map_fades_below_the_threshold(normal_probability, expected_weight):
    result = create_result(HIERARCHICAL_RULE, [normal_probability, *[(1 - normal_probability) / 2] * 2])
    (heat_map,) = create_maps(result)
    assert heat_map.weight == pytest.approx(expected_weight)
    is_opaque = colorize_cam(heat_map.log_odds, 49, heat_map.weight)[..., 3].max() > 200
    assert is_opaque == (expected_weight == 1)
    assert ("data-empty" in render_viewer(create_viewer_image(result))) == (expected_weight == 0.1)


def test_overlay_covers_only_the_region_that_the_model_saw():
    result = create_result(HIERARCHICAL_RULE, [0.1, 0.8, 0.1], region=Box(0.1, 0.2, 0.9, 0.7))
    html = render_viewer(create_viewer_image(result))
    assert "top:10.00%;left:20.00%;height:80.00%;width:50.00%" in html and "aspect-ratio:0.6667" in html


@pytest.mark.parametrize("name", list_bundled_models())
def test_headline_metrics_equal_the_stored_results(name):
    html = render_evaluation(name, ZOO_DIRECTORY / name, HIERARCHICAL_RULE, None)
    tiles = dict(re.findall(r"<dt>(?:<span.*?>)?([^<]+).*?<dd>(.*?)</dd>", html))
    by_source = read_bundled_results(name)["by_source"]
    titles = tiles.keys() & HEADLINE_COLUMNS
    assert len(titles) >= 2
    for title in titles:
        source, metric = HEADLINE_COLUMNS[title]
        assert re.sub("<.*?>", "", tiles[title]) == format_estimate(by_source[source], metric)


def render_results(directory, results):
    (directory / "config.json").write_bytes((ZOO_DIRECTORY / "compact" / "config.json").read_bytes())
    write_json(directory / "results.json", results)
    rule = DecisionRule.from_config(json.loads((directory / "config.json").read_text()))
    return render_evaluation("mine", directory, rule, None)


def test_evaluation_results_have_a_row_for_each_finding(tmp_path):
    estimate = {"value": 0.75, "low": 0.5, "high": 1, "count": 40}
    names = ("finding_prevalence_effusion", "finding_auroc_effusion", "mean_finding_auroc")
    html = render_results(tmp_path, {"overall": dict.fromkeys(names, estimate)})
    assert re.search(r"<th>effusion</th>.*>40</td>.*>0.750 <small>\(0.500 to 1.000\)", html)
    assert "any other disease" not in html and "Rank" not in html


def test_evaluation_results_hide_the_name_of_a_small_source(tmp_path):
    estimates = {name: {"value": 1, "low": 0, "high": 1, "count": 1} for name in ("accuracy", "covid_auc", "refused")}
    html = render_results(tmp_path, {"by_source": {"PACS/DOE_JANE": estimates}})
    assert "DOE_JANE" not in html and "source 1" in html
