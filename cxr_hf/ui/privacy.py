"""Disables the parts of Gradio that would keep, serve or download a file. Every patch of its internals is here."""

import io
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, NoReturn

import gradio as gr
from gradio import processing_utils, route_utils
from gradio.context import LocalContext
from gradio.route_utils import GradioMultiPartParser, GradioUploadFile
from gradio.state_holder import SessionState
from starlette.datastructures import FormData, Headers
from starlette.formparsers import MultiPartException
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import report_error
from .uploads import remove_expired_uploads

# The first two serve uploads and proxy any URL. The third writes a user's page to disk.
BLOCKED_ROUTES = ("/gradio_api/file=", "/gradio_api/file/", "/gradio_api/deep_link")
_CLEANUP_INTERVAL_SECONDS = 30


class GradioCompatibilityError(RuntimeError):
    def __init__(self, target: str) -> None:
        super().__init__(f"Gradio {gr.__version__} has no {target}, on which the privacy of uploads depends")


class _SaltedUploadFile(GradioUploadFile):
    """Gradio names an upload's directory by its content hash, so deleting one user's file could delete another's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sha.update(secrets.token_bytes(16))


class _CleanupParser(GradioMultiPartParser):
    """Gradio leaves a partial upload on disk when the disk is full or the client disconnects."""

    async def parse(self) -> FormData:
        try:
            return await super().parse()
        except BaseException as error:
            for file in self._files_to_close_on_error:
                with suppress(OSError):  # closing flushes, which fails on a full disk
                    file.close()
                Path(file.name).unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise MultiPartException(report_error(error)) from error  # Gradio sends its message to the client
            raise


async def _reject_download(*_: Any, **__: Any) -> NoReturn:
    raise gr.Error("This app does not download from a URL. Upload the file.", print_exception=False)


PATCHES = (
    (route_utils, "GradioUploadFile", _SaltedUploadFile),
    (route_utils, "GradioMultiPartParser", _CleanupParser),
    # For deep links, Gradio would keep each user's last images and predictions until the server stops.
    (SessionState, "_update_value_in_config", lambda *_: None),
    # It would download, without a size limit, a URL that is given in place of a file.
    (processing_utils, "async_ssrf_protected_download", _reject_download),
)


def _require_attributes(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise GradioCompatibilityError(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")


def patch_gradio() -> None:
    """Call it before the app is built.

    Raises:
        GradioCompatibilityError: If a patch would have no effect.
    """
    for owner, name, replacement in PATCHES:
        _require_attributes(owner, name)
        setattr(owner, name, replacement)
    empty_stream: Any = io.BytesIO()
    _require_attributes(GradioUploadFile(empty_stream), "sha")
    _require_attributes(GradioMultiPartParser(Headers(), empty_stream, max_file_size=0), "_files_to_close_on_error")
    # The usage summary, which this app never shows, would be recomputed after every request.
    os.environ.setdefault("GRADIO_ANALYTICS_MAX_EVENTS", "1")
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(2**62))


def validate_launched_app(app: gr.Blocks) -> None:
    """Raise GradioCompatibilityError if `app` lacks a blocked route, or state that this module clears."""
    _require_attributes(app, "temp_file_sets", "state_holder")
    _require_attributes(app.state_holder, "delete_state", "session_data", "time_last_used")
    _require_attributes(LocalContext, "blocks", "event_id")
    paths = app.app.openapi()["paths"]
    for route in BLOCKED_ROUTES:
        if not any(path.startswith(route) for path in paths):
            raise GradioCompatibilityError(f"route {route}")


def block_file_routes(app: ASGIApp) -> ASGIApp:
    """ASGI middleware that responds to `BLOCKED_ROUTES` with status 403."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        is_blocked = any(route in scope.get("path", "") for route in BLOCKED_ROUTES)
        await (PlainTextResponse("This app serves no files.", 403) if is_blocked else app)(scope, receive, send)

    return handle_request


def delete_state_on_unload(app: gr.Blocks) -> None:
    """Gradio would keep the state of a closed page for an hour, whatever its `time_to_live`."""

    async def delete_state(request: gr.Request) -> None:  # async: Gradio iterates its sessions on the loop, unlocked
        app.state_holder.delete_state(request.session_hash or "")
        # After a lost connection the page may go on, and Gradio would keep its later state for that hour too.
        if session := app.state_holder.session_data.get(request.session_hash or ""):
            session.is_closed = False

    app.unload(delete_state)


def delete_request_session() -> None:
    """A plain HTTP request gets a session named after its event, which would evict a user's. Call it on the loop."""
    app, event_id = LocalContext.blocks.get(None), LocalContext.event_id.get(None)
    if app and event_id:
        app.state_holder.session_data.pop(event_id, None)
        app.state_holder.time_last_used.pop(event_id, None)


def start_cleanup_thread(app: gr.Blocks, upload_directory: Path) -> None:
    """Replaces Gradio's `delete_cache`, which keeps the name of every file that the app has deleted itself."""

    def clean_up_periodically() -> None:
        while True:
            time.sleep(_CLEANUP_INTERVAL_SECONDS)
            remove_expired_uploads(upload_directory)
            for file_names in app.temp_file_sets:
                file_names.clear()

    Thread(target=clean_up_periodically, daemon=True).start()
