"""The Batch tab in Chromium. The app runs in this process, so that a test can pause its model."""

import os
import socket
import socketserver
import time
from contextlib import contextmanager, suppress
from threading import Thread
from types import SimpleNamespace

import pytest
from batch_model import BLOCKING_LEVEL, LevelModel, encode_level
from playwright.sync_api import expect
from serving import find_free_port, list_files, open_tab, upload_files
from synthetic import encode_image, encode_zip, write_file

from cxr_hf.cli import main
from cxr_hf.reading import MAX_FILE_BYTES
from cxr_hf.ui import privacy
from cxr_hf.ui.server import launch_app

pytestmark = pytest.mark.browser


class TcpProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to `target_port` on loopback, except while `is_cut`."""

    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.target_port, self.is_cut, self.connections = target_port, False, set()

    def finish_request(self, client, _):
        if not self.is_cut:
            with socket.create_connection(("127.0.0.1", self.target_port)) as upstream:
                self.connections |= {client, upstream}
                Thread(target=forward_bytes, args=(client, upstream), daemon=True).start()
                forward_bytes(upstream, client)

    @contextmanager
    def cut_connections(self):
        self.is_cut = True
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        yield
        self.is_cut = False


def forward_bytes(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    model, port, upload_directory = LevelModel(), find_free_port(), tmp_path_factory.mktemp("uploads")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(os, "environ", os.environ | {"GRADIO_TEMP_DIR": str(upload_directory)})
        for owner, name, _ in privacy.PATCHES:
            monkeypatch.setattr(owner, name, getattr(owner, name))
        with launch_app([model.backend], port=port), TcpProxy(port) as proxy:
            Thread(target=proxy.serve_forever, daemon=True).start()
            url = f"http://127.0.0.1:{proxy.server_address[1]}"
            yield SimpleNamespace(url=url, proxy=proxy, model=model, uploads=upload_directory)
            proxy.shutdown()


@pytest.fixture(scope="module")
def shared_page(app, browser):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(app.url)
    yield page
    page.close()


@pytest.fixture
def page(app, shared_page):
    """On the Batch tab. No test may leave an upload or raise a JavaScript error."""
    errors = []
    shared_page.on("pageerror", lambda error: errors.append(error))
    shared_page.set_viewport_size({"width": 1280, "height": 900})
    open_tab(shared_page, "Batch")
    shared_page.locator("#batch").get_by_role("radio", name="level").check()
    yield shared_page
    assert errors == list_files(app.uploads) == []


def drop_files(page, directory, files):
    upload_files(page, [write_file(directory / name, content) for name, content in files.items()], "batch-upload")


def locate_file_cells(page):
    return page.locator("#batch-table tbody td:first-child")


def download_file(page, title):
    with page.expect_download() as download:
        page.get_by_role("button", name=title).click()
    return download.value


def test_batch_matches_cli_and_shows_the_clicked_row(page, synthetic_chest, tmp_path, capsys, monkeypatch):
    image, markup_name = encode_image(synthetic_chest[::4, ::4]), "<b id=bold>${1+1} *x* (x).png"
    members = {"a/b.png": encode_image(synthetic_chest[40::4, ::4]), markup_name: b"", "notes.txt": b"Hello"}
    files = {"=1+1 (new)!.png": image, "truncated.png": image[:300], "ward.zip": encode_zip(members)}
    page.locator("#batch").get_by_role("radio", name="compact").check()
    drop_files(page, tmp_path, files)
    expect(page.locator("#batch-summary h2")).to_have_text("4 files")
    expect(locate_file_cells(page)).to_have_text([*list(files)[:2], f"ward.zip/{markup_name}", "ward.zip/a/b.png"])
    download = download_file(page, "Download CSV")
    monkeypatch.chdir(tmp_path)
    main(["predict", *files, "--format", "csv"])
    assert download.suggested_filename == "predictions-compact.csv"
    assert download.path().read_text() == capsys.readouterr().out

    detail = page.locator("#batch-detail")
    expect(detail).to_contain_text("=1+1 (new)!.png")
    first_image_url = detail.locator("img").first.get_attribute("src")
    locate_file_cells(page).last.click()
    expect(detail).to_contain_text("ward.zip/a/b.png")
    assert detail.locator("img").first.get_attribute("src") != first_image_url
    page.keyboard.press("ArrowUp")
    expect(detail).to_contain_text(markup_name)
    expect(detail.locator("img")).to_have_count(0)


def test_batch_survives_connection_cuts_a_reload_and_the_next_upload(app, page, tmp_path):
    heading, offline_banner = page.locator("#batch-summary h2"), page.locator("#batch-offline")
    members = {f"{index:02}.png": encode_level(60 + index) for index in range(70)}
    page.evaluate("window.wasNotReloaded = true")
    with app.proxy.cut_connections():  # before the upload
        drop_files(page, tmp_path, {"ward.zip": encode_zip(members | {"z.png": encode_level(BLOCKING_LEVEL)})})
        expect(offline_banner).to_be_visible()
    expect(page.locator("#batch-summary")).to_contain_text("ward.zip · level")
    expect(locate_file_cells(page).first).to_have_text("ward.zip/00.png")
    expect(heading).to_contain_text("Predicting")
    with app.proxy.cut_connections():
        expect(offline_banner).to_be_visible()
        app.model.resume.set()
        time.sleep(3)
    expect(heading).to_have_text("71 files")
    expect(offline_banner).to_be_hidden()
    assert page.evaluate("window.wasNotReloaded")

    app.model.resume.clear()
    drop_files(page, tmp_path, {"stopped.zip": (tmp_path / "ward.zip").read_bytes()})
    expect(locate_file_cells(page).first).to_have_text("stopped.zip/00.png")
    page.reload()
    page.get_by_role("button", name="Stop and keep").click()
    expect(heading).to_contain_text("Stopped at")
    app.model.resume.set()
    drop_files(page, tmp_path, {"next.png": encode_level(9)})
    expect(heading).to_have_text("1 file")
    page.locator("#batch-history").get_by_text("stopped.zip").click()
    assert download_file(page, "Download partial CSV").suggested_filename.endswith("-of-71.csv")
    page.get_by_role("button", name="Delete").click()
    expect(page.locator("#batch-history")).not_to_contain_text("stopped.zip")


def test_directory_is_sorted_filtered_evaluated_and_readable_on_a_phone(page, tmp_path):
    names = [f"ward/{'long-name-' * 6}{index:02}.png" for index in range(30)]
    for index, name in enumerate(names):
        write_file(tmp_path / name, encode_level(3 + 8 * index + 4 * (index == 6)))
    write_file(tmp_path / "ward" / "README", b"Not an image.")
    page.locator("#batch-directory").set_input_files(tmp_path / "ward")
    expect(page.locator("#batch-summary h2")).to_have_text("30 files")
    page.locator("#batch-table").get_by_role("button", name="Abnormal").click()
    expect(locate_file_cells(page).first).to_have_text(names[-1])
    page.get_by_role("button", name="Next page").click()
    expect(locate_file_cells(page)).to_have_text(names[4::-1])
    page.get_by_role("button", name="Effusion 3").click()
    expect(locate_file_cells(page)).to_have_text(names[:-4:-1])
    page.get_by_role("searchbox").fill("28.png")
    expect(locate_file_cells(page)).to_have_text([names[28]])
    labels = f"file,label\n{names[0]},normal\n{names[28]},covid"
    drop_files(page, tmp_path, {"labels.csv": labels.encode()})
    expect(page.get_by_alt_text("ROC curve", exact=True)).to_be_visible()

    page.set_viewport_size({"width": 390, "height": 800})
    page.get_by_role("button", name="Close").click()
    page.get_by_label("Sort by").select_option("finding:effusion")
    expect(page.locator("#batch-table tbody td")).to_have_count(5)
    is_cut = "cell => cell.getBoundingClientRect().right > 390 || cell.scrollWidth > cell.clientWidth"
    assert not any(cell.evaluate(is_cut) for cell in page.locator("#batch-table :is(th, td)").all())
    locate_file_cells(page).click()
    expect(page.locator("#batch-detail img").first).to_be_in_viewport()
    expect(page.locator("#batch-detail option:checked")).to_have_text("Effusion")
    page.get_by_role("button", name="Close").click()


def test_oversized_file_replaces_the_result_with_the_limit(page, tmp_path):
    with (path := tmp_path / "huge.zip").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    upload_files(page, path, "batch-upload")
    expect(locate_file_cells(page)).to_have_text(["huge.zip"])
    expect(page.locator("#batch-summary")).to_contain_text("the limit is 256 MB")
