import html
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from synthetic_runs import USER_LABELS, USER_SOURCES, WARNING, read_files

from cxr_hf.benchmark.bootstrap import compute_metrics, to_quantity
from cxr_hf.benchmark.predictions import PredictionTable, create_findings
from cxr_hf.benchmark.reports import SOURCE_METRICS, describe_sources, format_estimate
from cxr_hf.data.sources import LUNG_MASKS, SOURCES, get_credits
from cxr_hf.hub.metadata import ModelMetadata, describe_lineage, read_metadata, write_metadata
from cxr_hf.hub.model_card import create_model_card, write_model_cards
from cxr_hf.models.labels import DecisionRule
from cxr_hf.utils.storage import write_json
from cxr_hf.zoo.registry import DEFAULT_MODEL, ZOO_DIRECTORY, ModelError

MODEL_CARDS = Path(__file__).parents[2] / "model_cards"


def render_html(card):
    return MarkdownIt().enable("table").render(ModelCard(card).text)


def parse_table_rows(card):
    rows = re.findall(r"<tr>(.*?)</tr>", render_html(card), re.DOTALL)
    return [list(map(html.unescape, re.findall(r"<t[dh]>(.*?)</t[dh]>", row))) for row in rows]


@pytest.fixture
def user_metadata(user_run):
    return read_metadata(user_run)


@pytest.fixture
def public_metadata(public_run):
    return read_metadata(public_run)


@pytest.mark.integration
def test_committed_cards_are_up_to_date(tmp_path):
    write_model_cards(tmp_path)
    assert read_files(MODEL_CARDS) == read_files(tmp_path), "run `make results`"


def test_write_model_cards_writes_each_model_of_a_zoo(public_run, public_metadata, tmp_path):
    write_model_cards(tmp_path / "cards", public_run.parent)
    assert read_files(tmp_path / "cards") == {"compact.md": create_model_card(public_metadata).encode()}


def test_public_card_has_every_source_with_its_results_and_credit(public_metadata):
    rows = parse_table_rows(create_model_card(public_metadata))
    assert public_metadata.by_source.keys() == SOURCES.keys()
    for title, estimates in describe_sources(public_metadata.by_source).items():
        cells = [format_estimate(estimates, name) for name in SOURCE_METRICS if name != "mean_finding_auroc"]
        assert [title, str(estimates["refused"]["count"]), *cells] in rows
    for credit in get_credits(SOURCES):
        assert [credit["name"], credit["authors"], credit["terms"]] in rows
    assert ["rsna", "10 normal, 10 pneumonia"] in rows


def test_public_card_states_limitations_and_training(public_metadata):
    card = create_model_card(public_metadata)
    headings = re.findall(r"<h2>(.*)</h2>", render_html(card))
    assert headings == ["Uses", "Limitations", "Evaluation", "Training data", "Training procedure"]
    for expected in (
        "not a medical device",
        "does not rule out infection",
        "has no input filter",
        "Rejection rate",
        r"Architecture: test\_resnet from timm",
        "rsna or bimcv",
        f"{format_estimate(public_metadata.by_source['cohen'], 'covid_auc')} within cohen",
        "50% normal, 40% pneumonia, 10% covid",
        "a rejected image counts as an error",
        "**Trained:** 4,321 parameters (classifier)",
        "**Frozen:** 87,654 parameters (backbone)",
        "1,200 steps on the CPU; the weights are those of step 1,100",
    ):
        assert expected in card


def test_public_card_has_hub_metadata(public_metadata):
    data = ModelCard(create_model_card(public_metadata)).data
    assert (data.license, data.library_name) == ("cc-by-nc-4.0", "transformers")
    assert (data.pipeline_tag, data.base_model) == ("image-classification", ["timm/test_resnet.r160_in1k"])
    values = {(result.dataset_name, result.metric_type): result.metric_value for result in data.eval_results}
    assert values["rsna", "abnormal_auc"] == public_metadata.by_source["rsna"]["abnormal_auc"]["value"]


def test_model_index_names_the_split_of_each_source(public_metadata, user_metadata):
    def get_splits(metadata):
        results = ModelCard(create_model_card(metadata)).data.eval_results
        return {result.dataset_name: result.dataset_split for result in results}

    assert get_splits(public_metadata).items() >= {"rsna": "test", "hannover": "external"}.items()
    assert get_splits(user_metadata) == dict.fromkeys(USER_SOURCES, "test")
    splits = get_splits(replace(public_metadata, source_splits={"rsna": ["test", "external"]}))
    assert (splits["rsna"], splits["hannover"]) == ("test+external", None)


@pytest.mark.parametrize(("steps", "expected"), [(0, "epochs 12"), (50, "steps 50")])
def test_card_lists_only_the_schedule_that_applied(user_metadata, steps, expected):
    run = {"steps": steps, "epochs": 12, "least_steps": 0, "cached_epochs": 0, "teacher_weight": 0.7, "seed": 0}
    assert f"Hyperparameters: {expected}; seed 0." in create_model_card(replace(user_metadata, run=run, results={}))


def test_card_states_hierarchy_findings_and_their_results(public_metadata):
    labels, hierarchy = ["normal", "pneumonia", "covid", "other"], ["normal", "other", "pneumonia", "covid"]
    rule = DecisionRule(labels, True, findings=["effusion", "pneumonia"], finding_thresholds=[0.25, 0.0123])
    targets = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], float)
    findings = create_findings(rule, np.array([[0.1, 0.1], [0.3, 0.8], [0.2, 0.2], [0.4, 0.9]]), targets)
    table = PredictionTable.from_probabilities(rule, np.array(labels), np.eye(4), np.arange(4), findings=findings)
    config = {"id2label": dict(enumerate(labels)), "label_hierarchy": hierarchy, "findings": rule.findings}
    config |= {"model_type": "cxr-timm", "two_questions": True, "finding_thresholds": rule.finding_thresholds}
    outcome = {"steps": 10, "device": "cuda", "trained_parameters": 5, "frozen_parameters": 0}
    run = {"data": {"counts": {"train": {"nih": {"normal": 9}}}}, "outcome": outcome}
    card = create_model_card(ModelMetadata("new", None, config, run, {"by_source": {"nih": compute_metrics(table)}}))

    assert "normal vs other or pneumonia or covid; then other vs pneumonia or covid; then pneumonia vs covid." in card
    for expected in ("text-mined", "radiologists read as normal", "No layer was frozen", "10 steps on a GPU"):
        assert expected in card
    rows = parse_table_rows(card)
    assert "effusion 0.25, pneumonia 0.0123." in card
    assert [cell.split()[0] for cell in next(row for row in rows if row[:2] == ["effusion", "4"])[3:5]] == [
        "0.750",
        "0.833",
    ]
    data = ModelCard(card).data
    assert (data.labels, data.label_hierarchy) == (labels, hierarchy)
    assert data.finding_thresholds == {"effusion": 0.25, "pneumonia": 0.0123}
    values = {result.metric_type: result.metric_value for result in data.eval_results}
    assert values["mean_finding_auroc"] == 0.875
    assert not any(text in create_model_card(public_metadata) for text in ("text-mined", "findings"))


def test_user_card_claims_no_license_and_starts_with_its_warning(user_metadata):
    card = create_model_card(user_metadata)
    assert ModelCard(card).data.license is None
    assert f"<strong>Warning:</strong> {html.escape(WARNING)}" in render_html(card).partition("<h2>")[0]
    assert "grouped by the patient column" in card
    assert not any(text in card for text in ("COVID", "rsna", "CC BY", "Rejection rate"))


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("uncertain_labels", [None, ["covid"]])
def test_card_states_the_decision_rule(public_metadata, hierarchical, uncertain_labels):
    changes = {"two_questions": hierarchical, "uncertain_labels": uncertain_labels, "confidence_threshold": 0.7}
    card = create_model_card(replace(public_metadata, config=public_metadata.config | changes, results={}))
    assert ("normal only above 50%" in card) == hierarchical
    assert ("covid is always uncertain" in card) == bool(uncertain_labels)
    assert "below 70%" in card


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"start": "abc", "pretrained": True}, ["Fine-tuning"]),
        ({"pretrained": False, "teacher": True}, ["random weights", "model-labelled"]),
        ({"pretrained": True, "teacher": False}, ["pretrained weights"]),
        ({}, ["procedure was not recorded"]),
    ],
)
def test_card_states_initialization_and_distillation(user_metadata, run, expected):
    card = create_model_card(replace(user_metadata, run=run, results={}))
    phrases = ["Fine-tuning", "random weights", "pretrained weights", "model-labelled", "procedure was not recorded"]
    assert [phrase for phrase in phrases if phrase in card] == expected


def test_card_describes_the_runs_behind_its_initial_checkpoint(public_run, user_run, public_metadata):
    def create_card(start_runs):
        run = public_metadata.run | {"start": "abc", "start_runs": start_runs}
        return create_model_card(replace(public_metadata, run=run))

    same_data, user_data, unrecorded = map(create_card, (describe_lineage(public_run), describe_lineage(user_run), []))
    assert "recipe compact, 1,100 steps, from pretrained weights, on rsna, kermany, cohen, bimcv." in same_data
    assert "on other data." in user_data and "north" not in user_data
    cards = same_data, user_data, unrecorded
    assert ["may have been trained on some of those images" in card for card in cards] == [False, True, True]
    assert [bool(ModelCard(card).data.base_model) for card in cards] == [True, True, False]
    assert ModelCard(user_data).data.license is None


def test_card_states_a_stored_operating_point(public_metadata):
    changes = {"config": public_metadata.config | {"abnormal_threshold": 0.3125}, "run": {"sensitivity": 0.9}}
    card = create_model_card(replace(public_metadata, **changes))
    assert "below 0.312" in card and "sensitivity of 90%" in card and "above 50%" not in card


@pytest.mark.parametrize("publishable", [False, True])
def test_card_has_audits_and_only_publishable_summaries(tmp_path, publishable):
    audit = {"name": "calibration", "title": "", "verdict": "fail", "summary": "In <b>DOE", "rule": "Fails at 0.15."}
    audits = [audit | {"sample_size": 1200, "files": ["DOE.png"]}, audit | {"name": "borders", "verdict": "not run"}]
    (export := tmp_path / "export").mkdir()
    write_json(tmp_path / "audit.json", {"publishable": publishable, "audits": audits})
    for directory in (tmp_path, export):
        write_json(directory / "config.json", {"model_type": "cxr-timm"})
    write_metadata(read_metadata(tmp_path), export)

    card, summary = create_model_card(read_metadata(export)), "In <b>DOE" if publishable else "-"
    assert ["Calibration per source", "fail", "1,200", summary, "Fails at 0.15."] in parse_table_rows(card)
    assert "Not run: Borders and screenshots." in card
    assert ("DOE" in (export / "card.json").read_text()) == publishable


@pytest.mark.integration
def test_default_card_has_nih_subgroups_also_after_export(tmp_path):
    metadata = read_metadata(ZOO_DIRECTORY / DEFAULT_MODEL)
    write_metadata(metadata, tmp_path)
    write_json(tmp_path / "config.json", metadata.config)
    rows = parse_table_rows(create_model_card(read_metadata(tmp_path)))
    assert metadata.subgroups["nih"].keys() == {"sex", "age", "view"}
    for results in metadata.subgroups["nih"].values():
        expected = [format_estimate(group["metrics"], "abnormal_auc") for group in results["groups"].values()]
        assert any(row[1 : len(expected) + 1] == expected for row in rows)


def test_user_labels_and_sources_are_rendered_as_text(user_metadata):
    card = create_model_card(user_metadata)
    assert not re.search(r"<(a|b|em|hr|north)\b", render_html(card))
    rows = parse_table_rows(card)
    for source in USER_SOURCES:
        recalls = [user_metadata.by_source[source][f"recall_{label}"] for label in USER_LABELS]
        assert [" ".join(source.split()), *(str(to_quantity(each, note="10 images")) for each in recalls)] in rows
    assert ["Source", *USER_LABELS] in rows
    assert {result.dataset_name for result in ModelCard(card).data.eval_results} == set(USER_SOURCES)


def test_user_text_is_evaluated_neither_as_a_template_nor_as_markdown(public_metadata):
    text = "{{ 6 * 7 }} {% if %} <b>[link](x)"
    labels = {"id2label": {0: text, 1: "other"}, "class_mix": {text: 0.5, "other": 0.5}, "uncertain_labels": [text]}
    data = {"counts": {text: {text: {text: 1}}}, "warnings": [text], "grouping": text}
    run = {"recipe": text, "data": data, "outcome": {"trained_parameters": 1, "trained_modules": [text]}}
    results = {"by_split": {text: {}}, "by_source": {text: public_metadata.by_source["rsna"]}}
    card = create_model_card(ModelMetadata(text, None, {"model_type": "cxr-timm", **labels}, run, results))
    rendered = render_html(card)
    assert rendered.count(html.escape(text)) == rendered.count("6 * 7") >= 12
    assert ModelCard(card).data.model_name == text


def test_public_data_mixed_with_user_data_is_credited_without_a_license(public_metadata):
    public_metadata.counts["train"]["my clinic"] = {"normal": 5}
    card = create_model_card(public_metadata)
    assert ModelCard(card).data.license is None and SOURCES["kermany"].authors in card


def test_validation_results_are_marked_as_biased(user_metadata):
    results = user_metadata.results | {"by_split": {"validation": user_metadata.results["overall"]}}
    assert "optimistically biased" in create_model_card(replace(user_metadata, results=results))
    assert "optimistically biased" not in create_model_card(user_metadata)


def test_card_states_how_unknown_labels_are_scored(user_metadata):
    assert "label the model lacks" not in create_model_card(user_metadata)
    estimates = user_metadata.by_source[USER_SOURCES[0]]
    estimates["accuracy_known_labels"] = estimates["accuracy"]
    assert "label the model lacks" in create_model_card(user_metadata)


def test_card_states_the_coverage_of_a_partial_estimate(user_metadata):
    estimates = user_metadata.by_source[USER_SOURCES[0]]
    estimates["accuracy"] |= {"count": 10}
    card = create_model_card(user_metadata)
    assert "; 10 of 20 images) |" in card
    assert "Accuracy (10 of 20 images)" in [result.metric_name for result in ModelCard(card).data.eval_results]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("config", "expected", "has_segmenter"),
    [
        ({"model_type": "cxr-mhsa-resnet", "depth": 50}, ["resnet50.a1_in1k"], False),
        ({"model_type": "cxr-mles-net", "depth": 40}, ["resnet34.a1_in1k"], False),
        ({"model_type": "cxr-densenet-vgg-fusion"}, ["densenet201.tv_in1k", "vgg16.tv_in1k", "resnet34.a1_in1k"], True),
        ({"model_type": "cxr-densenet-vgg-fusion", "branches": "densenet"}, ["densenet201.tv_in1k"], False),
        ({"model_type": "cxr-covid-net"}, [], False),
    ],
)
def test_card_credits_only_the_backbones_and_masks_in_use(public_metadata, config, expected, has_segmenter):
    card = create_model_card(replace(public_metadata, config=config, results={}))
    assert (ModelCard(card).data.base_model or []) == [f"timm/{name}" for name in expected]
    assert (LUNG_MASKS.authors in card) == has_segmenter


def test_card_rejects_an_unknown_model_type(user_metadata):
    with pytest.raises(ModelError, match="resnet"):
        create_model_card(replace(user_metadata, config={"model_type": "resnet"}))
