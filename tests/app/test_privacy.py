"""Privacy and load, on a monitored app that only ever runs `compact`; and the guards on the patches of Gradio."""

import asyncio
import base64
import io
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import gradio as gr
import httpx
import psutil
import pytest
from gradio import route_utils
from gradio.routes import App
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from load import create_cases, run_clients
from PIL import Image
from playwright.sync_api import expect
from serving import list_files, open_tab, run_app, upload_files, wait_until
from synthetic import PATIENT_ID, PATIENT_NAME, create_phantom, encode_dicom, encode_image, encode_zip, write_file

from cxr_hf import predict
from cxr_hf.ui import privacy
from cxr_hf.ui.server import launch_app

PATIENT_TAGS = (PATIENT_ID, PATIENT_NAME.split("^")[0])
BLANK_IMAGE = encode_image(create_phantom() * 0)


@pytest.fixture(scope="module")
def monitored_app(tmp_path_factory):
    log_directory, temporary_directory = tmp_path_factory.mktemp("logs"), tmp_path_factory.mktemp("temporary")
    wrapper = (Path(__file__).with_name("monitor_app.py"), log_directory)
    environment = dict.fromkeys(("GRADIO_TEMP_DIR", "TMPDIR"), str(temporary_directory))
    with run_app(wrapper=wrapper, **environment) as (url, process):
        yield SimpleNamespace(url=url, process=process, logs=log_directory, temporary_directory=temporary_directory)
    assert list_files(temporary_directory) == []


@pytest.fixture
def app(monitored_app):
    """Asserts that nothing was sent or logged. Gradio's check of its own port shows that the monitor works."""
    yield monitored_app
    own_address = monitored_app.url.removeprefix("http://").replace(":", " ")
    assert set((monitored_app.logs / "calls").read_text().splitlines()) == {own_address}
    log = (monitored_app.logs / "log").read_text()
    assert [word for word in (*PATIENT_TAGS, "Traceback") if word in log] == [], log


def count_retained_objects(app):
    (count_path := app.logs / "count").unlink(missing_ok=True)
    app.process.send_signal(signal.SIGUSR1)
    wait_until(count_path.exists)
    return int(count_path.read_text())


@pytest.mark.browser
def test_session_leaves_no_file_image_or_tag(app, open_page, synthetic_chest, tmp_path):
    dicom = encode_dicom(synthetic_chest[::2, ::2])
    assert all(tag.encode() in dicom for tag in PATIENT_TAGS)
    with open_page(app.url) as page:
        upload_files(page, write_file(tmp_path / "IM0001", dicom))
        expect(page.locator("#prediction img")).to_have_count(2)
        open_tab(page, "Batch")
        members = {"chest": dicom, "ct": encode_dicom(create_phantom(), Modality="CT"), "report": encode_dicom()}
        archive = encode_zip(members | {"truncated.dcm": dicom[:900]})
        upload_files(page, write_file(tmp_path / "disc.zip", archive), "batch-upload")
        expect(page.locator("#batch-summary h2")).to_have_text("4 files")
        expect(page.locator("#batch-detail img")).to_have_count(2)
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        html = "".join(page.locator(selector).inner_html() for selector in ("#prediction", "#batch"))
        images = [base64.b64decode(data) for data in re.findall(r"data:image/\w+;base64,([\w+/=]+)", html)]
        assert len(images) >= 4  # each tab's X-ray, and heat maps
        for content in (html.encode(), download.value.path().read_bytes(), *images):
            assert not any(tag.encode() in content for tag in PATIENT_TAGS)
        for content in images:
            assert all(key.startswith("jfif") for key in Image.open(io.BytesIO(content)).info)  # JPEG's fixed header
        assert list_files(app.temporary_directory) == []
        with open_page(app.url) as other_page:
            open_tab(other_page, "Texture")
            expect(other_page.locator("#texture")).to_contain_text("No X-ray yet")
            open_tab(other_page, "Batch")
            expect(other_page.locator("#batch-summary")).to_contain_text("No files yet")
            assert "IM0001" not in other_page.content() and "disc.zip" not in other_page.content()
        assert count_retained_objects(app) >= 4  # the batch's rows
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_role("button", name="Delete").click()
        wait_until(lambda: count_retained_objects(app) == 2, timeout=30)  # Predict's fast and exact decodings
    wait_until(lambda: count_retained_objects(app) == 0, timeout=30)


@pytest.mark.integration
def test_pending_upload_cannot_be_listed_or_downloaded(app):
    files = {"files": ("mrs-jones.png", b"pixels")}
    with httpx.Client(base_url=app.url, trust_env=False, timeout=60) as client:
        (path,) = client.post("/gradio_api/upload", files=files).json()
        assert Path(path).read_bytes() == b"pixels"
        for target in (path, Path(path).parent, Path(path).parents[1]):
            for route in ("file=", "file/"):
                response = client.get(f"/gradio_api/{route}{target}")
                assert (response.status_code, response.text) == (403, "This app serves no files.")
        for route in ("/", "/config", "/gradio_api/info", "/gradio_api/queue/status", "/monitoring/summary"):
            assert "mrs-jones" not in client.get(route).text
        assert client.get("/gradio_api/deep_link", params={"session_hash": "any"}).status_code == 403
        (second_path,) = client.post("/gradio_api/upload", files=files).json()
    assert second_path != path  # so that having the same file does not reveal the path
    Path(path).unlink()
    Path(second_path).unlink()


@pytest.mark.integration
def test_endpoint_rejects_unserved_model_and_url(app, examples_server, tmp_path):
    path, client = write_file(tmp_path / "blank.png", BLANK_IMAGE), Client(app.url, verbose=False)
    assert client.predict(handle_file(path), "compact", api_name="/predict") == predict(path)[0] | {"file": path.name}
    with pytest.raises(AppError, match="one of compact"):
        client.predict(file=handle_file(path), model=str(tmp_path), api_name="/predict")
    with pytest.raises(AppError, match="from a URL"):
        client.predict(handle_file(f"{examples_server.url}/blank.png"), "compact", api_name="/predict")
    client.close()
    assert list_files(app.temporary_directory) == []


@pytest.mark.integration
def test_concurrent_clients_get_their_own_predictions_in_constant_memory(app, synthetic_chest):
    chests = [encode_image(synthetic_chest[crop:, crop:], compress_level=1) for crop in range(0, 60, 10)]
    cases = create_cases([*chests, chests[0][:5000], b"", b"Not an image.", BLANK_IMAGE])
    assert len({str(prediction["probabilities"]) for _, prediction in cases}) == len(chests) + 1
    run_clients(app.url, cases, 2)
    get_memory_info = psutil.Process(app.process.pid).memory_info
    initial_rss = get_memory_info().rss
    assert len(run_clients(app.url, cases, 4)) == 80
    assert get_memory_info().rss - initial_rss < 40e6  # the decoded images total over 100 MB
    assert count_retained_objects(app) == 0
    assert list_files(app.temporary_directory) == []
    with pytest.raises(AssertionError):
        run_clients(app.url, [(b"", cases[0][1])], 1)


def test_state_after_a_lost_connection_keeps_its_own_time_to_live():
    with gr.Blocks(analytics_enabled=False) as blocks:
        state = gr.State(time_to_live=1e-9)
        privacy.delete_state_on_unload(blocks)
    blocks.app = App.create_app(blocks)
    session = blocks.state_holder["session"]
    session.is_closed = True  # as Gradio does when the heartbeat ends, before it runs the listener
    (listener,) = blocks.fns.values()
    with ThreadPoolExecutor(1) as pool:  # Playwright may be running an event loop in this thread
        pool.submit(asyncio.run, listener.fn(SimpleNamespace(session_hash="session"))).result()
    session[state._id] = "a later image"
    wait_until(lambda: blocks.state_holder.delete_all_expired_state() or state._id not in session, timeout=5)


@pytest.fixture
def restore_gradio(monkeypatch):
    """Undoes `patch_gradio` after the test."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    for owner, name, _ in privacy.PATCHES:
        monkeypatch.setattr(owner, name, getattr(owner, name))


@pytest.mark.usefixtures("restore_gradio")
@pytest.mark.parametrize(("owner", "name"), [patch[:2] for patch in privacy.PATCHES])
def test_start_up_fails_without_patch_target(owner, name, monkeypatch):
    monkeypatch.delattr(owner, name)
    with pytest.raises(privacy.GradioCompatibilityError, match=name), launch_app():
        pass


@pytest.mark.usefixtures("restore_gradio")
@pytest.mark.parametrize(
    ("class_name", "attribute"), [("GradioUploadFile", "sha"), ("GradioMultiPartParser", "_files_to_close_on_error")]
)
def test_start_up_fails_without_inherited_attribute(class_name, attribute, monkeypatch):
    monkeypatch.setattr(getattr(route_utils, class_name), "__init__", lambda *args, **kwargs: None)
    with pytest.raises(privacy.GradioCompatibilityError, match=attribute), launch_app():
        pass


@pytest.mark.integration
@pytest.mark.usefixtures("restore_gradio")
def test_start_up_fails_without_blocked_route(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(privacy, "BLOCKED_ROUTES", (*privacy.BLOCKED_ROUTES, "/gradio_api/renamed"))
    with pytest.raises(privacy.GradioCompatibilityError, match="/gradio_api/renamed"), launch_app():
        pass


@pytest.mark.integration
@pytest.mark.parametrize("name", ["session_data", "time_last_used"])
def test_validation_fails_without_session_attribute(name):
    blocks = gr.Blocks(analytics_enabled=False)
    blocks.app = App.create_app(blocks)
    privacy.validate_launched_app(blocks)
    delattr(blocks.state_holder, name)
    with pytest.raises(privacy.GradioCompatibilityError, match=name):
        privacy.validate_launched_app(blocks)
