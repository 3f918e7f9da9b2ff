"""Builds and serves the app, with every feature disabled that could keep or send an X-ray."""

import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware

from ..inference.backends import ModelLike
from ..reading import MAX_FILE_BYTES
from . import privacy
from .batch_api import open_batch_api
from .batch_tab import build_batch_tab
from .compare_tab import build_compare_tab
from .components import render_icon
from .examples import list_local_examples
from .inputs import ServedModels, SharedImage
from .leaderboard_tab import build_leaderboard_tab
from .predict_tab import build_predict_tab
from .texture_tab import build_texture_tab
from .uploads import create_upload_directory

QUEUE_POLL_SECONDS = 0.01  # at the 1 ms of Gradio, an idle server takes a sixth of a core
MAX_SESSIONS = 1000  # beyond it, the least recently used session is evicted
_HEADER = (
    f'<div class="cxr-header">{render_icon("lungs")}<h1>Chest X-ray classifier</h1>'
    "<p><b>Research software, not a medical device.</b> Do not use it to diagnose or treat anyone. "
    "Your file is deleted once it is read.</p></div>"
)
# Gradio serves the font itself. Its file for the weight 600 lacks most Latin letters.
_THEME = gr.themes.Default(
    primary_hue="blue",
    neutral_hue="slate",
    font=[gr.themes.LocalFont("IBM Plex Sans", weights=(400, 700)), "system-ui", "sans-serif"],
    font_mono=["ui-monospace", "monospace"],
).set(
    body_background_fill="#f6f8fb",
    body_background_fill_dark="#0a101c",
    block_background_fill_dark="#141d2e",
    border_color_primary_dark="#2a3850",
    block_radius="12px",
    button_small_radius="8px",
    block_info_text_color="#5b6b81",
    block_title_text_weight="600",
)


def _list_assets(suffix: str) -> list[Path]:
    """The files of this package with `suffix`. The shared one, `style`, is first, so that a tab's own overrides it."""
    return sorted(Path(__file__).parent.glob(f"*{suffix}"), key=lambda path: (path.stem != "style", path.name))


def _build_app(models: ServedModels, examples_directory: Path | None, board_directory: Path | None) -> gr.Blocks:
    examples = list_local_examples(examples_directory) if examples_directory else {}
    with gr.Blocks(title="cxr-hf", analytics_enabled=False) as app:
        gr.HTML(_HEADER, js_on_load=None)
        shared_image = SharedImage(models)
        with gr.Tab("Predict") as tab:
            build_predict_tab(app, tab, shared_image, models, examples, board_directory)
        with gr.Tab("Compare") as tab:
            build_compare_tab(tab, shared_image, models)
        with gr.Tab("Batch"):
            build_batch_tab(models)
        with gr.Tab("Leaderboard") as tab:
            build_leaderboard_tab(tab, board_directory)
        with gr.Tab("Texture") as tab:
            build_texture_tab(tab, shared_image)
        shared_image.connect_sources()
        privacy.delete_state_on_unload(app)
    return app


@contextmanager
def launch_app(
    models: Sequence[ModelLike] = (),
    examples_directory: Path | None = None,
    board_directory: Path | None = None,
    host: str | None = None,
    port: int | None = None,
) -> Iterator[gr.Blocks]:
    """Serve the app from a background thread. On exit, stop it and delete every upload.

    Args:
        models: Directories, Hub repositories or backends, served before the bundled models.
        examples_directory: X-rays to offer to every user.
        board_directory: Leaderboard entries to show beside the bundled models.
    """
    privacy.patch_gradio()
    warnings.filterwarnings("ignore", "The `(re)?docs?_url` parameter is deprecated")  # Gradio passes both to FastAPI
    served_models = ServedModels(models)
    with create_upload_directory() as upload_directory, open_batch_api(served_models) as batch_route:
        app = _build_app(served_models, examples_directory, board_directory)
        try:
            app.queue(default_concurrency_limit=os.process_cpu_count())
            app._queue.sleep_when_free = QUEUE_POLL_SECONDS
            app.launch(
                server_name=host,
                server_port=port,
                prevent_thread_lock=True,
                theme=_THEME,
                css_paths=_list_assets(".css"),
                head="".join(f"<script>{path.read_text(encoding='utf-8')}</script>" for path in _list_assets(".js")),
                footer_links=["api"],
                max_file_size=MAX_FILE_BYTES,
                state_session_capacity=MAX_SESSIONS,
                run_history=False,
                enable_monitoring=False,
                ssr_mode=False,
                app_kwargs={"middleware": [Middleware(privacy.block_file_routes)], "routes": [batch_route]},
            )
            privacy.validate_launched_app(app)
            privacy.start_cleanup_thread(app, upload_directory)
            yield app
        finally:
            app.close(verbose=False)


def serve_app(
    models: Sequence[ModelLike],
    examples_directory: Path | None,
    board_directory: Path,
    host: str | None,
    port: int | None,
) -> None:
    """Block until KeyboardInterrupt, which `cxr` also raises for SIGTERM and SIGHUP."""
    # Not `Blocks.block_thread`, which prints before it stops the server: that fails once the terminal has closed.
    with suppress(KeyboardInterrupt), launch_app(models, examples_directory, board_directory, host, port) as app:
        while app.is_running:
            time.sleep(0.1)
