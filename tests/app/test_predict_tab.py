import base64

import pytest
from playwright.sync_api import expect
from serving import list_files, read_rows, sort_column, upload_files
from synthetic import PATIENT_ID, create_phantom, encode_dicom, encode_image, write_file

from cxr_hf import predict
from cxr_hf.benchmark.leaderboard.standings import load_standing
from cxr_hf.benchmark.reports import format_estimate, read_bundled_results
from cxr_hf.reading import MAX_FILE_BYTES
from cxr_hf.ui.examples import PUBLIC_EXAMPLES
from cxr_hf.zoo.registry import ZOO_DIRECTORY

BLANK_IMAGE = encode_image(create_phantom() * 0)


def dispatch_files(page, event_type, files):
    """Paste or drop `files`, a dict of name to content, on the page's heading."""
    page.locator("h1").evaluate(
        """(element, [type, files]) => {
            const data = new DataTransfer(), options = {bubbles: true, clipboardData: data, dataTransfer: data};
            for (const [name, content] of Object.entries(files)) {
                data.items.add(new File([Uint8Array.from(atob(content), character => character.charCodeAt(0))], name));
            }
            element.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
        }""",
        [event_type, {name: base64.b64encode(content).decode() for name, content in files.items()}],
    )


@pytest.mark.browser
def test_upload_shows_prediction_viewer_and_evaluation_results(page, synthetic_chest, tmp_path, upload_directory):
    path = write_file(tmp_path / "IM0001", encode_dicom(synthetic_chest[::2, ::2].repeat(5, 0)[::4]))
    (expected,) = predict(path)
    upload_files(page, path)
    card, evaluation = page.locator("#prediction"), page.locator("#evaluation")
    expect(card.locator("h2")).to_contain_text("Normal" if expected["label"] == "normal" else "Abnormal")
    for probability in expected["probabilities"].values():
        expect(card).to_contain_text(f"{probability:.1%}")
    expect(card.get_by_alt_text("Chest X-ray")).to_be_visible()
    box = card.get_by_alt_text("Chest X-ray").bounding_box()
    assert box["height"] / box["width"] == pytest.approx(5 / 4, abs=0.05) and box["height"] > 450
    card.get_by_label("Opacity").fill("0.25")
    expect(card.get_by_alt_text("Heat map")).to_have_css("opacity", "0.25")
    expect(page.get_by_text("not a medical device")).to_be_visible()
    assert list_files(upload_directory) == []

    standing, by_source = load_standing(ZOO_DIRECTORY / "compact"), read_bundled_results("compact")["by_source"]
    expect(evaluation.locator("h2")).to_contain_text(f"Rank {standing.rank} of {standing.model_count}")
    expect(evaluation.locator("dd")).to_have_text(list(map(str, standing.metrics.values())))
    assert format_estimate(by_source["rsna"], "abnormal_auc") in evaluation.locator("dd").all_text_contents()
    expect(evaluation).to_contain_text(format_estimate(by_source["cohen"], "covid_auc"))
    evaluation.locator(".cxr-term").first.focus()
    expect(evaluation.get_by_role("tooltip").first).to_be_in_viewport(ratio=1)

    page.set_viewport_size({"width": 390, "height": 800})
    table = evaluation.locator(".cxr-table").first
    expect(table).to_be_hidden()
    evaluation.get_by_text("Performance by source").click()
    (rsna_row,) = (row for row in read_rows(table) if row[0].startswith("rsna"))
    assert format_estimate(by_source["rsna"], "abnormal_auc") in rsna_row
    sort_column(table, "Images", "descending")
    image_counts = [int(row[1].replace(",", "")) for row in read_rows(table)[1:]]
    assert image_counts == sorted(image_counts, reverse=True) != sorted(image_counts, key=str, reverse=True)
    table.evaluate("table => { table.scrollIntoView(); table.scrollLeft = table.scrollWidth; }")
    name, last_cell = (table.locator("tbody tr").first.locator("> *").nth(index).bounding_box() for index in (0, -1))
    assert 0 < name["x"] < name["x"] + name["width"] <= last_cell["x"] < last_cell["x"] + last_cell["width"] < 390
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.browser
@pytest.mark.network
@pytest.mark.slow
def test_selecting_another_model_reuses_the_image(page, synthetic_chest_file):
    upload_files(page, synthetic_chest_file)
    expect(page.locator("#prediction img")).to_have_count(2)
    page.get_by_role("radio", name="resnet50", exact=True).check()
    expect(page.locator("#evaluation h2")).to_contain_text("resnet50")
    expect(page.locator("#prediction")).to_contain_text("chest.dcm · resnet50", timeout=600_000)
    (expected,) = predict(synthetic_chest_file, "resnet50")
    expect(page.locator("#prediction")).to_contain_text(f"{expected['probabilities']['normal']:.1%}")


@pytest.mark.browser
def test_invalid_files_show_their_reason_in_place_of_the_previous_result(page, tmp_path, upload_directory):
    card = page.locator("#prediction")
    files = {
        "truncated.png": encode_image(create_phantom())[:300],
        "notes.txt": b"hello",
        "empty.dcm": b"",
        "IM0001": encode_dicom(create_phantom(), Modality="CT"),
        "<b id=bold>${1+1}{{value}}`.png": BLANK_IMAGE,
    }
    for name, content in files.items():
        upload_files(page, path := write_file(tmp_path / name, content))
        expect(card).to_contain_text(name)
        expect(card.locator("p").last).to_contain_text(predict(path)[0]["reason"])
        assert PATIENT_ID not in page.content() and page.locator("#bold").count() == 0
    with (tmp_path / "huge.dcm").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    upload_files(page, tmp_path / "huge.dcm")
    expect(card).to_contain_text("huge.dcm")
    expect(card.get_by_text(f"limit is {MAX_FILE_BYTES // 10**6} MB")).to_be_visible()
    assert list_files(upload_directory) == []

    routes = []
    page.route("**/gradio_api/upload*", lambda route: routes.append(route))
    with page.expect_request("**/gradio_api/upload*"):
        dispatch_files(page, "paste", {"pasted.png": BLANK_IMAGE})
    expect(card).to_be_hidden()  # before the server knows of the new file
    routes[0].continue_()
    expect(card.get_by_text("pasted.png")).to_be_visible()
    page.unroute_all()
    dispatch_files(page, "drop", {"dropped.png": BLANK_IMAGE})
    expect(card.get_by_text("dropped.png")).to_be_visible()
    dispatch_files(page, "drop", {"first.png": BLANK_IMAGE, "second.png": BLANK_IMAGE})
    expect(page.locator("#batch-table tbody tr")).to_contain_text(["first.png", "second.png"])


@pytest.mark.browser
def test_examples_are_downloaded_on_request_and_only_a_click_selects_one(page, examples_server, tmp_path):
    (title, first_name), *_, (_, last_name) = PUBLIC_EXAMPLES.items()
    card, examples = page.locator("#prediction"), page.locator("#examples")
    for file_name in PUBLIC_EXAMPLES.values():
        write_file(examples_server.directory / file_name, b"Not an image." if file_name == last_name else BLANK_IMAGE)
    examples_server.is_responding.clear()
    examples.get_by_role("button", name="Download examples").click()
    expect(examples).to_contain_text(f"1 of {len(PUBLIC_EXAMPLES)}")
    examples_server.is_responding.set()
    expect(examples).to_contain_text("could not be downloaded")
    write_file(examples_server.directory / last_name, BLANK_IMAGE)
    examples.get_by_role("button", name="Download examples").click()
    expect(examples.locator("img")).to_have_count(len(PUBLIC_EXAMPLES))
    examples.get_by_role("button", name=title).click()
    expect(card.get_by_text(first_name)).to_be_visible()

    upload_files(page, write_file(tmp_path / "mine.png", BLANK_IMAGE))
    expect(card.get_by_text("mine.png")).to_be_visible()
    page.locator("#upload input").focus()
    for _ in range(len(PUBLIC_EXAMPLES) + 1):
        page.keyboard.press("Tab")
    expect(page.locator("#model-picker :focus")).to_have_count(1)
    page.get_by_role("radio", name="resnet50", exact=True).check()
    expect(card).to_contain_text("mine.png · resnet50")
