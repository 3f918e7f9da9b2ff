"""An app that is started with a user's runs, a Hub model, examples and leaderboard entries."""

import json
import shutil

import pytest
from constant_models import write_findings_model
from mock_hub import Repository, run_mock_hub
from playwright.sync_api import expect
from serving import open_tab, run_app, upload_files
from synthetic import create_phantom, encode_image, write_file
from synthetic_runs import USER_LABELS, update_json, write_public_run, write_user_run
from third_party_models import save_vit

from cxr_hf import predict
from cxr_hf.benchmark.leaderboard.entries import add_entry
from cxr_hf.cli import main
from cxr_hf.models.labels import ABNORMAL, get_display_name
from cxr_hf.zoo.registry import list_bundled_models


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """`tubes` has a user's labels. `compact` always predicts pneumonia, and `negative` always normal."""
    directory = tmp_path_factory.mktemp("models")
    write_user_run(directory / "tubes")
    write_findings_model(directory / "findings")
    save_vit(directory / "vit")
    shutil.copytree(write_public_run(directory / "compact"), directory / "negative")
    update_json(directory / "compact" / "config.json", score_shift=[50, -50])
    update_json(directory / "negative" / "config.json", score_shift=[-50, 0])
    write_file(directory / "examples" / "ward" / "blank.png", encode_image(create_phantom() * 0))
    add_entry(str(directory / "tubes"), directory / "board")
    add_entry(str(directory / "compact"), directory / "board", "second")
    return directory


@pytest.fixture(scope="module")
def app_url(directory):
    shutil.copytree(directory / "compact", directory / "copy")
    models = [directory / "tubes", directory / "compact", directory / "copy", directory / "findings", "org/negative"]
    models.append(directory / "vit")
    options = [f"--model={model}" for model in models]
    options += ["--examples", directory / "examples", "--board", directory / "board"]
    with run_mock_hub(directory) as hub:
        names = ("config.json", "preprocessor_config.json", "model.safetensors")
        files = {name: (directory / "negative" / name).read_bytes() for name in names}
        hub.models["org/negative"] = Repository(False, files)
        with run_app(*options, **hub.variables) as (url, _):
            yield url
    assert (directory / "examples" / "ward" / "blank.png").exists()


@pytest.mark.browser
@pytest.mark.slow
def test_user_model_shows_its_own_labels_and_no_server_path(page, directory, synthetic_chest_file):
    (expected,) = predict(synthetic_chest_file, directory / "tubes")
    upload_files(page, synthetic_chest_file)
    card, evaluation = page.locator("#prediction"), page.locator("#evaluation")
    expect(card.locator("h2")).to_contain_text(expected["label"])
    probabilities = dict(sorted(expected["probabilities"].items(), key=lambda item: -item[1]))
    assert probabilities.keys() == set(USER_LABELS)
    expect(card.locator(".cxr-classes .cxr-bar span")).to_have_text(list(probabilities))
    expect(card.locator(".cxr-classes .cxr-bar b")).to_have_text([f"{value:.1%}" for value in probabilities.values()])
    expect(evaluation).to_contain_text("süd `wing`")
    assert "COVID" not in evaluation.text_content()
    page.get_by_label("org/negative").check()
    expect(card.locator("h2")).to_have_text("Normal")
    expect(evaluation).to_contain_text("no evaluation results")
    expect(evaluation.locator(".cxr-table")).to_have_count(0)
    page.get_by_role("radio", name="vit").check()
    expect(card).to_contain_text("Heat map by occlusion")
    expect(card).to_contain_text(
        f"{predict(synthetic_chest_file, directory / 'vit')[0]['probabilities']['normal']:.1%}"
    )
    expect(card.locator(".cxr-overlay")).to_be_visible()
    page.get_by_role("button", name="ward/blank.png").click()
    expect(card.locator("h2")).to_have_text("Rejected")
    assert str(directory) not in page.content() + json.dumps(page.request.get(f"{page.url}config").json())


@pytest.mark.browser
@pytest.mark.slow
def test_compare_marks_the_model_that_disagrees(page, synthetic_chest_file):
    open_tab(page, "Compare")
    for name in [*list_bundled_models(), "vit"]:
        page.get_by_role("checkbox", name=name, exact=True).uncheck()
    upload_files(page, synthetic_chest_file, "compare-upload")
    expect(page.locator("#comparison h2")).to_have_text("The models disagree")
    expect(page.locator("#comparison p").nth(1)).to_have_text(f"3 for {get_display_name(ABNORMAL)}, 1 for Normal.")
    headers = page.locator("#comparison header")
    expect(headers).to_have_text(["tubesOther labels", "my-compact", "copy", "findings", "org/negativeDisagrees"])
    boxes = [image.bounding_box() for image in page.locator("#comparison .cxr-overlay").all()]
    assert len({box["x"] for box in boxes}) == 5 and len({round(box["y"]) for box in boxes}) == 1
    page.get_by_role("checkbox", name="org/negative").uncheck()
    expect(page.locator("#comparison h2")).to_have_text(f"3 models agree: {get_display_name(ABNORMAL)}")
    expect(page.locator("#comparison p").nth(1)).to_contain_text("2 for Pneumonia, 1 for Other abnormality")
    expect(page.locator("#comparison .cxr-card").last).to_contain_text("Pleural thickening 40.0%, Effusion 70.0%")


@pytest.mark.browser
@pytest.mark.slow
def test_findings_are_ranked_and_select_their_heat_maps(page, synthetic_chest_file, tmp_path):
    card = page.locator("#prediction")
    page.get_by_role("radio", name="findings").check()
    upload_files(page, synthetic_chest_file)
    expect(card.locator("h2")).to_have_text("Abnormal")
    expect(card.locator(".cxr-findings .cxr-bar span:visible")).to_have_text(
        ["Pleural thickening", "Effusion", "Pneumonia"]
    )
    heat_map, selector = card.get_by_alt_text("Heat map"), card.get_by_role("combobox")
    urls = set()
    for title in ("Effusion", get_display_name(ABNORMAL), "Pleural thickening"):
        selector.select_option(label=title)
        urls.add(heat_map.get_attribute("src"))
    assert len(urls) == 3
    card.get_by_role("button", name="Effusion").click()
    expect(selector.locator("option:checked")).to_have_text("Effusion")
    assert heat_map.get_attribute("src") == selector.input_value()
    upload_files(page, write_file(tmp_path / "next.dcm", synthetic_chest_file.read_bytes()))
    expect(card).to_contain_text("next.dcm")
    expect(selector.locator("option:checked")).to_have_text(get_display_name(ABNORMAL))
    assert heat_map.get_attribute("src") == selector.input_value()


@pytest.mark.integration
def test_invalid_model_fails_at_start_up(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr("cxr_hf.ui.privacy.patch_gradio", lambda: None)  # it would outlive the test
    assert main(["demo", "--model", str(tmp_path)]) == 2
    assert "config.json" in capsys.readouterr().err
