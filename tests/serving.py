"""Runs the app in its own process, and drives it with a browser."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[1]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.1)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_app(*options, wrapper=(), **environment):
    """Yield the URL and the process of `python app.py`. `wrapper` is a script that runs it, with its arguments."""
    port = find_free_port()
    environment = os.environ | {"GRADIO_SERVER_PORT": str(port), **environment}
    with subprocess.Popen([sys.executable, *wrapper, ROOT / "app.py", *options], env=environment) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_listening(port), timeout=600)
            assert process.poll() is None, "the app did not start"
            yield f"http://127.0.0.1:{port}", process
        finally:
            process.terminate()


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def launch_chromium():
    """The system's Chromium, else the one from `playwright install chromium`."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        yield browser
        browser.close()


def upload_files(page, files, element_id="upload"):
    page.locator(f"#{element_id} input[type=file]").set_input_files(files)


def open_tab(page, name):
    page.get_by_role("tab", name=name).click()


def list_files(directory):
    """Without the empty lock file of a running app's upload directory."""
    return [path for path in directory.rglob("*") if path.is_file() and not path.match("cxr-uploads-*.lock")]


def read_rows(table):
    """The header and the rows of a `render_table`, as `Table.format_rows` gives them."""
    expect(table.locator("tbody tr").first).to_be_attached()
    return table.locator("tr").evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def sort_column(table, title, order):
    """`order` is "ascending" or "descending"."""
    header = table.get_by_role("columnheader").filter(has_text=title).first
    header.get_by_role("button").click()
    if header.get_attribute("aria-sort") != order:
        header.get_by_role("button").click()
    expect(header).to_have_attribute("aria-sort", order)
