import functools
import http.server
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import Error, expect
from serving import ROOT, find_chromium, launch_chromium, run_app

sys.path.append(str(ROOT / "tests" / "hub"))  # for its helpers that write model directories
expect.set_options(timeout=120_000)


@pytest.fixture(scope="session")
def examples_server(tmp_path_factory):
    """A mock server of the public examples. Its directory is empty at first, and it waits for `is_responding`."""
    directory, is_responding = tmp_path_factory.mktemp("examples"), threading.Event()
    is_responding.set()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            is_responding.wait()
            super().do_GET()

    handler = functools.partial(Handler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield SimpleNamespace(directory=directory, url=url, is_responding=is_responding)
        server.shutdown()


@pytest.fixture(scope="session")
def upload_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("uploads")


@pytest.fixture(scope="session")
def app_url(upload_directory, examples_server):
    environment = {"GRADIO_TEMP_DIR": str(upload_directory), "CXR_EXAMPLES_URL": examples_server.url}
    with run_app("--board", upload_directory / "no-board", **environment) as (url, _):
        yield url
    assert list(upload_directory.glob("cxr-*")) == []


@pytest.fixture(scope="module")
def browser():
    """Module scope: while Playwright runs, it holds this thread's event loop."""
    try:
        with launch_chromium() as browser:
            yield browser
    except Error:
        if find_chromium():
            raise
        pytest.skip("needs Chromium: install it, or run `playwright install chromium`")


@pytest.fixture
def open_page(browser):
    """Opens a URL in a new session, and asserts that the page requests nothing from another origin."""

    @contextmanager
    def open_url(url, **options):
        page, requested_urls = browser.new_page(**options), []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(url)
        expect(page.locator("#prediction")).to_contain_text("No X-ray yet")
        yield page
        page.close()
        assert [other for other in requested_urls if not other.startswith((url, "data:", "blob:"))] == []

    return open_url


@pytest.fixture
def page(open_page, app_url):
    with open_page(app_url) as page:
        yield page
