"""The inputs that the tabs share: the served models and the user's current image."""

import functools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Lock, Semaphore
from typing import Any

import gradio as gr

from ..inference.backends import Backend, ModelLike, load_backend, read_inference_preprocessing
from ..inference.prediction import (
    PredictionResult,
    ReadResult,
    filter_input,
    get_decoding_key,
    predict_image,
    read_source,
)
from ..models.labels import DecisionRule
from ..models.preprocessing import PreprocessingConfig
from ..reading import MAX_FILE_BYTES, ReadError, Source
from ..reading.source import create_failed_source, create_memory_source
from ..utils.storage import CONFIG_NAME
from ..zoo.registry import DEFAULT_MODEL, list_bundled_models, read_model_json, resolve_model_directory
from .components import INTERNAL_EVENT, escape_html, render_dropzone, render_message, render_progress
from .errors import catch_view_errors, render_error
from .preparation import prepare_backend, start_daemon_task
from .uploads import read_upload

IMAGE_TTL_SECONDS = 600  # how long a decoded image stays in memory after its last use
_POLL_INTERVAL_SECONDS = 1
_MAX_CONCURRENT_VIEWS = 8  # per tab; above the core count, so that a slow model does not queue the users of a fast one
_PROGRESS_HTML = render_progress("Reading the X-ray")
_EXPIRED_HTML = render_message(
    "The X-ray has expired",
    f"It is deleted {IMAGE_TTL_SECONDS // 60} minutes after its last use, or when the connection is lost. "
    "Upload it again.",
)
_MAX_PENDING_DECODINGS = 32  # each holds a whole upload in memory
_decoding_executor = ThreadPoolExecutor(1)
_decoding_semaphore = Semaphore(_MAX_PENDING_DECODINGS)

type ImageLoader = Callable[[dict[str, Any]], DecodedImage | str]  # event data to an image, or to an error's HTML

# `data-cxr-uploading` hides the previous result: it is "file" until the upload ends, and "event" until the response.
_UPLOAD_JS = f"""
const state = document.documentElement.dataset;
let latestFile;
element.addEventListener("cxr-file", async ({{detail: file}}) => {{
    [latestFile, state.cxrUploading] = [file, "file"];
    const data = {{orig_name: file.name, size: file.size}};
    try {{
        if (file.size <= {MAX_FILE_BYTES}) data.path = (await upload(file)).path;
    }} catch (error) {{
        data.error = error.message;
    }}
    if (file !== latestFile) return;
    state.cxrUploading = "event";
    trigger("upload", data);
}});"""
_UPLOAD_END_JS = """() => {
    const state = document.documentElement.dataset;
    if (state.cxrUploading !== "file") delete state.cxrUploading;
}"""


class ServedModels:
    """The `requested` models, then the bundled ones, under names that show no server path. The first is the default.

    Each requested model is loaded at once, so that an invalid one fails at start-up.

    Attributes:
        directories: By name. None for a backend that wraps a function.
    """

    def __init__(self, requested: Sequence[ModelLike] = ()) -> None:
        bundled = {name: resolve_model_directory(name) for name in list_bundled_models()}
        self._backends: dict[str, Backend] = {}
        self._futures: dict[str, Future[Backend]] = {}
        self._lock = Lock()
        directories: dict[str, Path | None] = {}
        for backend in map(load_backend, requested or [DEFAULT_MODEL]):
            name, directory = backend.name, backend.directory
            if directory and directory in directories.values():
                continue
            while name in directories or bundled.get(name, directory) != directory:
                name = f"my-{name}"
            directories[name], self._backends[name] = directory, backend
        self.directories = directories | bundled
        self.names = list(self.directories)
        self._preprocessing = {name: read_inference_preprocessing(directory) for name, directory in bundled.items()}
        self._preprocessing |= {name: backend.preprocessing for name, backend in self._backends.items()}

    def get_preprocessing(self, name: str) -> PreprocessingConfig:
        """`name` comes from a client, so it is only ever a key: never a path or a Hub repository."""
        if name not in self.directories:
            message = f"model must be one of {', '.join(self.names)}, got {name!r}"
            raise gr.Error(escape_html(message), print_exception=False)
        return self._preprocessing[name]

    def read_config(self, name: str) -> dict[str, Any]:
        directory = self.directories[name]
        return read_model_json(directory, CONFIG_NAME) if directory else {}

    def get_decision_rule(self, name: str) -> DecisionRule:
        """Does not prepare the model."""
        backend = self._backends.get(name)
        return backend.decision_rule if backend else DecisionRule.from_config(self.read_config(name))

    def is_ready(self, name: str) -> bool:
        return name in self._backends

    def get_backend(self, name: str) -> Backend:
        """Blocks while the model is prepared."""
        return self._backends.get(name) or self.start_preparation(name).result()

    def start_preparation(self, name: str) -> Future[Backend]:
        """All users share one preparation of a model. A failed one is started again."""
        self.get_preprocessing(name)

        def prepare() -> Backend:
            try:
                if name not in self._backends:
                    self._backends[name] = prepare_backend(resolve_model_directory(name))
            except Exception:
                with self._lock:  # the error's traceback would keep the image of each user who waited for it
                    del self._futures[name]
                raise
            return self._backends[name]

        with self._lock:
            if name not in self._futures:
                self._futures[name] = start_daemon_task(prepare)
            return self._futures[name]


def _decode_source(source: Source, preprocessing: PreprocessingConfig) -> ReadResult:
    """As `read_source`, without an error's traceback, whose frames hold the whole file."""
    name, image = read_source(source, preprocessing)
    if isinstance(image, ReadError):
        image.__traceback__ = image.__cause__ = image.__context__ = None
    return name, image


def _submit_decoding(source: Source, preprocessing: PreprocessingConfig) -> Future[ReadResult]:
    """Blocks while `_MAX_PENDING_DECODINGS` are pending."""
    _decoding_semaphore.acquire()
    future = _decoding_executor.submit(_decode_source, source, preprocessing)
    future.add_done_callback(lambda _: _decoding_semaphore.release())
    return future


class DecodedImage:
    """An image decoded for every served model, since the upload is deleted before the user selects another model.

    Only downscaled pixels are kept, once per distinct decoding. All but the first are decoded in the background.

    Attributes:
        image: As decoded for the first bundled model, or the error that prevented it.
        results: The predictions so far, by model.
    """

    def __init__(self, source: Source, models: ServedModels) -> None:
        try:
            source = create_memory_source(source.name, source.read())
        except ReadError as error:
            source = create_failed_source(error)
        first_config = models.get_preprocessing(DEFAULT_MODEL)
        self.name, self.image = _decode_source(source, first_config)
        other_configs = {get_decoding_key(config): config for config in map(models.get_preprocessing, models.names)}
        del other_configs[get_decoding_key(first_config)]
        self._decodings = {key: _submit_decoding(source, config) for key, config in other_configs.items()}
        self._models = models
        self._preparations: dict[str, Future[Backend]] = {}
        self.results: dict[str, PredictionResult] = {}

    def is_requested(self, model_name: str) -> bool:
        return model_name in self.results or model_name in self._preparations

    def poll_prediction(self, model_name: str) -> PredictionResult | None:
        """None while the model is being prepared. No model is prepared for an image that it would reject."""
        models = self._models
        if model_name in self.results:
            return self.results[model_name]
        preprocessing = models.get_preprocessing(model_name)
        future = self._decodings.get(get_decoding_key(preprocessing))
        read_result: ReadResult = future.result() if future else (self.name, self.image)
        if models.is_ready(model_name):
            result = predict_image(read_result, models.get_backend(model_name))
        elif preparation := self._preparations.get(model_name):
            if preparation.done() and (error := preparation.exception()):
                if all(other.done() for other in self._preparations.values()):  # a poll for another would retry it
                    del self._preparations[model_name]
                raise error
            return None
        elif isinstance(rejection := filter_input(read_result, preprocessing, chest_gate=True), PredictionResult):
            result = rejection  # a model that is not ready is a bundled one, and those use the input filter
        else:
            self._preparations[model_name] = models.start_preparation(model_name)
            return None
        self.results[model_name] = result
        return result


class PendingHtml(str):
    """The HTML of a view that waits for a model. The view is run again shortly."""


@dataclass
class ImageSlot:
    """A session's image, or the HTML that says why it has none. Mutable, so that a running view sees a replacement."""

    image: DecodedImage | None = None
    error_html: str = ""

    def clear(self) -> None:
        self.image, self.error_html = None, ""


class SharedImage:
    """The components that hold a user's image for all the tabs."""

    def __init__(self, models: ServedModels) -> None:
        self.decode = functools.partial(DecodedImage, models=models)
        self.slot = gr.State(ImageSlot(), time_to_live=IMAGE_TTL_SECONDS, delete_callback=ImageSlot.clear)
        self.was_submitted = gr.Checkbox(False, visible=False)  # held by the browser, so it outlives the slot
        self.sources: list[tuple[Callable[..., Any], ImageLoader, gr.State]] = []
        self.outputs: list[gr.HTML] = []

    def connect_sources(self) -> None:
        """Call it once every tab is built. A new image clears all `outputs`, and runs the view of its own tab."""
        for add_listener, load, change_token in self.sources:
            outputs = [self.slot, self.was_submitted, change_token, *self.outputs]
            replace_image = _create_image_replacer(load, len(self.outputs))
            event = add_listener(replace_image, self.slot, outputs, trigger_mode="always_last", **INTERNAL_EVENT)
            event.then(None, js=_UPLOAD_END_JS, **INTERNAL_EVENT)


class ImageInput:
    """A tab's drop zone, and the output that shows a view of the shared image."""

    def __init__(self, tab: gr.Tab, shared_image: SharedImage, elem_id: str) -> None:
        self._tab, self._shared, self._change_token = tab, shared_image, gr.State()
        self.decode = shared_image.decode
        # Not gr.Image, which clips 16-bit files, nor gr.File, which takes no paste and reports a limit in a toast.
        dropzone = render_dropzone("Drop or paste an X-ray", "Or click to browse. DICOM, PNG, JPEG and more.")
        upload = gr.HTML(dropzone, js_on_load=_UPLOAD_JS, elem_id=elem_id, elem_classes="cxr-image-input")
        self.add_source(upload.upload, self._load_upload)

    def _load_upload(self, upload: dict[str, Any]) -> DecodedImage | str:
        if "path" in upload:
            return read_upload(upload, self.decode)
        if "error" in upload:
            return render_message("The upload failed", upload["error"], upload["orig_name"], icon="alert")
        message = (
            f"The limit is {MAX_FILE_BYTES / 1e6:.0f} MB, and this file has {math.ceil(upload['size'] / 1e6):,} MB. "
            "Export the X-ray as a single DICOM, PNG or JPEG image, and upload that."
        )
        return render_message("File too large", message, upload["orig_name"], icon="alert")

    def add_source(self, add_listener: Callable[..., Any], load: ImageLoader) -> None:
        """On the event of `add_listener`, `load` replaces the user's image."""
        self._shared.sources.append((add_listener, load, self._change_token))

    def add_view(
        self, view: Callable[..., Iterator[str]], settings: Sequence[Any], elem_id: str, placeholder_text: str
    ) -> None:
        """Add an output, and stream `view(image, *settings)` to it when the tab opens or one of those changes."""
        placeholder = render_message("No X-ray yet", placeholder_text)
        template = (
            f'<div class="cxr-upload-progress">{_PROGRESS_HTML}</div>'
            f'<div id="{elem_id}" class="cxr-view-content" aria-live="polite">${{value}}</div>'
        )
        output = gr.HTML(
            placeholder, html_template=template, js_on_load=None, elem_id=f"{elem_id}-view", elem_classes="cxr-view"
        )
        timer = gr.Timer(_POLL_INTERVAL_SECONDS, active=False)

        def stream_view(slot: ImageSlot, was_submitted: bool, *values: Any) -> Iterator[Any]:
            if (image := slot.image) is None:
                missing_html = _EXPIRED_HTML if was_submitted else placeholder
                yield slot.error_html or missing_html, gr.Timer(active=False), gr.skip()
                return
            for html in catch_view_errors(view)(image, *values):
                if slot.image is not image:
                    break
                yield str(html), gr.Timer(active=isinstance(html, PendingHtml)), slot  # storing `slot` renews its TTL
            yield gr.skip()  # Gradio sends the last value again, possibly after a new image has cleared the output

        gr.on(
            [self._tab.select, self._change_token.change, timer.tick, *(setting.change for setting in settings)],
            stream_view,
            [self._shared.slot, self._shared.was_submitted, *settings],
            [output, timer, self._shared.slot],
            trigger_mode="always_last",  # one run at a time, so that a stale result never replaces a newer one
            concurrency_limit=_MAX_CONCURRENT_VIEWS,
            **INTERNAL_EVENT,
        )
        self._shared.outputs.append(output)


def _create_image_replacer(load: ImageLoader, output_count: int) -> Callable[..., Any]:
    def replace_image(slot: ImageSlot, event: gr.EventData) -> list[Any]:
        try:
            loaded = load(event._data)
        except Exception as error:  # still replaces the previous image, whose prediction must not stay in the page
            loaded = render_error(error)
        slot.image, slot.error_html = (None, loaded) if isinstance(loaded, str) else (loaded, "")
        return [slot, True, secrets.token_hex(), *[_PROGRESS_HTML] * output_count]

    return replace_image
