"""Unexpected errors, a full disk and signals. No message shows a server path or a file's content."""

import errno
import itertools
import os
import resource
import signal
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from playwright.sync_api import expect
from serving import list_files, open_tab, run_app, upload_files, wait_until
from synthetic import create_phantom, encode_image, write_file

from cxr_hf.ui.errors import report_error
from cxr_hf.zoo.registry import DownloadError, ModelError

ERROR_NAME = "OverflowError"
BLANK_IMAGE = encode_image(create_phantom() * 0)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """An app in which the functions named in the file `faults` raise."""
    directory = tmp_path_factory.mktemp("faults")
    faults, uploads = write_file(directory / "faults", b""), directory / "uploads"
    wrapper = (Path(__file__).with_name("inject_faults.py"), faults)
    with run_app("--board", directory / "board", wrapper=wrapper, GRADIO_TEMP_DIR=str(uploads)) as (url, process):
        yield SimpleNamespace(url=url, process=process, faults=faults, uploads=uploads)
    assert list_files(uploads) == []  # after SIGTERM


@pytest.mark.browser
def test_every_tab_shows_an_unexpected_error_and_recovers(app, open_page, synthetic_chest_file, tmp_path):
    image_path = write_file(tmp_path / f"{'n' * 251}.dcm", synthetic_chest_file.read_bytes())
    with open_page(app.url) as page:

        def expect_error(selector):
            expect(page.locator(selector)).to_contain_text(ERROR_NAME)
            assert str(app.faults) not in page.content() and "private-content" not in page.content()

        app.faults.write_text("get_backend prepare_backend render_maps render_evaluation")
        upload_files(page, image_path)
        expect_error("#prediction")
        page.get_by_role("radio", name="resnet50", exact=True).check()
        expect_error("#evaluation")
        page.get_by_role("radio", name="compact", exact=True).check()
        open_tab(page, "Compare")
        expect(page.locator("#comparison h2")).to_have_text("Nothing to compare")
        expect_error("#comparison")
        open_tab(page, "Texture")
        expect_error("#texture")
        app.faults.write_text("build_leaderboard read_entry create_card_markdown")
        open_tab(page, "Leaderboard")
        page.get_by_role("button", name="Model card").click()
        for selector in ("#leaderboard", "#details", "#card"):
            expect_error(selector)

        app.faults.write_text("")
        open_tab(page, "Predict")
        expect(page.locator("#prediction")).to_contain_text(image_path.name)
        assert list_files(app.uploads) == []
        app.faults.write_text("read_upload")
        upload_files(page, image_path)
        expect_error("#prediction")


@pytest.mark.browser
def test_preparation_blocks_no_other_model_and_an_image_expires(app, open_page, synthetic_chest_file, tmp_path):
    app.faults.write_text("slow_preparation")
    client, file = Client(app.url, verbose=False, httpx_kwargs={"timeout": 120}), handle_file(synthetic_chest_file)
    jobs = [client.submit(file, "mles-net56", api_name="/predict") for _ in range(3)]
    with open_page(app.url) as page:
        card = page.locator("#prediction")

        def select_model(name):
            page.get_by_role("radio", name=name, exact=True).check()

        upload_files(page, synthetic_chest_file)
        expect(card).to_contain_text("chest.dcm · compact")
        select_model("mles-net56")
        expect(card.locator("h2")).to_have_text("Preparing mles-net56")
        select_model("compact")
        upload_files(page, write_file(tmp_path / "next.dcm", synthetic_chest_file.read_bytes()))
        expect(card).to_contain_text("next.dcm · compact")
        assert client.predict(file, "compact", api_name="/predict")["status"] == "ok"
        open_tab(page, "Compare")
        expect(page.locator("#comparison")).to_contain_text("Preparing the model")
        expect(page.locator("#comparison .cxr-models .cxr-card").first.locator(".cxr-overlay")).to_be_visible()
        assert not any(job.done() for job in jobs)

        app.faults.write_text("")
        expect(page.locator("#comparison h2")).to_contain_text("5 models agree")
        assert [job.result()["status"] for job in jobs] == ["ok"] * 3
        open_tab(page, "Predict")
        app.faults.write_text("zero_ttl")  # it takes effect only if a use restarts the TTL of the stored image
        names = itertools.cycle(["resnet50", "compact"])
        wait_until(lambda: select_model(next(names)) or "has expired" in card.inner_text())
    app.faults.write_text("")
    client.close()


@pytest.mark.integration
def test_endpoint_reports_an_unexpected_error(app, tmp_path):
    app.faults.write_text("start_preparation")
    client = Client(app.url, verbose=False)
    with pytest.raises(AppError, match=ERROR_NAME) as raised:
        client.predict(handle_file(write_file(tmp_path / "a.png", BLANK_IMAGE)), "compact", api_name="/predict")
    client.close()
    assert "private-content" not in str(raised.value)


@pytest.mark.integration
@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_upload_that_cannot_be_written_is_reported_and_deleted(app):
    def post_upload():
        files = {"files": ("a.png", bytes(200_000))}
        return httpx.post(f"{app.url}/gradio_api/upload", files=files, trust_env=False, timeout=60)

    files_before = list_files(app.uploads)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(app.process.pid, resource.RLIMIT_FSIZE, (100_000, limits[1]))
    response = post_upload()
    resource.prlimit(app.process.pid, resource.RLIMIT_FSIZE, limits)
    assert response.status_code == 400 and os.strerror(errno.EFBIG) in response.text
    assert list_files(app.uploads) == files_before
    assert post_upload().status_code == 200


@pytest.mark.integration
def test_sighup_leaves_no_unread_upload(tmp_path):
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    try:
        with run_app(GRADIO_TEMP_DIR=str(tmp_path)) as (url, process):
            files = {"files": ("a.png", b"pixels")}
            (path,) = httpx.post(f"{url}/gradio_api/upload", files=files, trust_env=False, timeout=60).json()
            assert Path(path).is_relative_to(tmp_path) and Path(path).exists()
            process.send_signal(signal.SIGHUP)
            assert process.wait() == 0
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert list_files(tmp_path) == list(tmp_path.glob("cxr-*")) == []


@pytest.mark.parametrize("error_class", [ModelError, DownloadError])
def test_model_error_shows_its_cause_and_logs_its_path(error_class, caplog):
    error = error_class("/srv/private/model is not writable")
    error.__cause__ = OSError(errno.ENOSPC, "/srv/private", "/srv/private/model")
    message = report_error(error)
    assert os.strerror(errno.ENOSPC) in message and "/srv/private" not in message
    assert "/srv/private/model" in caplog.text


def test_log_omits_the_message_of_an_unexpected_error(caplog):
    report_error(KeyError("private-content"))
    assert "KeyError" in caplog.text and "private-content" not in caplog.text
