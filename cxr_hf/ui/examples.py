"""The gallery of example X-rays: the operator's own, or public ones that are downloaded on request."""

import os
from collections.abc import Iterator
from dataclasses import replace
from http.client import HTTPException, IncompleteRead
from itertools import islice
from pathlib import Path
from threading import Lock
from urllib.request import urlopen

import gradio as gr

from ..reading import MAX_FILE_BYTES, ReadError, Source, read_picture, walk
from ..reading.source import create_memory_source
from .components import INTERNAL_EVENT, create_data_url, escape_html, render_icon, render_paragraph
from .inputs import ImageInput
from .viewer import encode_jpeg

MAX_EXAMPLES = 50
PUBLIC_EXAMPLES_URL = "https://raw.githubusercontent.com/ieee8023/covid-chestxray-dataset/master/images"
PUBLIC_EXAMPLES_CREDIT = "CC BY images from Cohen, Morrison and Dao, github.com/ieee8023/covid-chestxray-dataset"
PUBLIC_EXAMPLES = {
    "COVID-19 (a training image)": "12941_2020_358_Fig1_HTML.jpg",
    "Pneumocystis pneumonia": "pneumocystis-pneumonia-1.jpg",
    "Pneumocystis pneumonia with a cyst": "X-ray_of_cyst_in_pneumocystis_pneumonia_1.jpg",
}
_THUMBNAIL_SIDE = 192
_DOWNLOAD_BUTTON = '<button class="cxr-button cxr-button-secondary">Download examples from GitHub</button>'
_DOWNLOAD_ERROR = "The examples could not be downloaded from GitHub. Try again, or upload an X-ray."
_CLICK_JS = """element.addEventListener("click", ({target}) => {
    const button = target.closest("button");
    if (!button) return;
    if (!button.dataset.index) return trigger("submit");
    document.documentElement.dataset.cxrUploading = "event";
    trigger("select", {index: Number(button.dataset.index)});
});"""


def list_local_examples(directory: Path) -> dict[str, Source]:
    """The first `MAX_EXAMPLES` images, named relative to `directory`, so that users see no server path."""
    if not directory.is_dir():
        raise ValueError(f"--examples must be a directory, got {str(directory)!r}")
    sources = {os.path.relpath(source.name, directory): source for source in islice(walk([directory]), MAX_EXAMPLES)}
    return {name: replace(source, name=name) for name, source in sources.items()}


def download_example(file_name: str) -> Source:
    """Into memory, from the mirror in `CXR_EXAMPLES_URL` if that is set. Raises ReadError if it is not an image."""
    with urlopen(f"{os.environ.get('CXR_EXAMPLES_URL', PUBLIC_EXAMPLES_URL)}/{file_name}", timeout=10) as response:
        content = response.read(MAX_FILE_BYTES)
        if response.length:  # `read` with a limit accepts a truncated body
            raise IncompleteRead(content, response.length)
    source = create_memory_source(file_name, content)
    read_picture(source, _THUMBNAIL_SIDE)
    return source


class ExampleGallery:
    """All users share its sources and thumbnails. Without `local_examples`, it offers `PUBLIC_EXAMPLES`."""

    def __init__(self, local_examples: dict[str, Source]) -> None:
        self._is_public, self._sources = not local_examples, dict(local_examples)
        self._titles = list(local_examples or PUBLIC_EXAMPLES)
        self._thumbnails: dict[str, str] = {}
        self._lock = Lock()

    def build(self, app: gr.Blocks, image_input: ImageInput) -> None:
        template = '<p class="cxr-label">Examples</p>${value}'
        initial_html = _DOWNLOAD_BUTTON if self._is_public else ""
        gallery = gr.HTML(initial_html, html_template=template, js_on_load=_CLICK_JS, elem_id="examples")
        app.load(self.stream_initial_html, None, gallery, **INTERNAL_EVENT)
        gallery.submit(self.stream_html, None, gallery, **INTERNAL_EVENT)
        image_input.add_source(
            gallery.select, lambda data: image_input.decode(self._sources[self._titles[data["index"]]])
        )

    def stream_initial_html(self) -> Iterator[str]:
        """Never downloads."""
        if len(self._sources) == len(self._titles):
            yield from self.stream_html()
        else:
            yield _DOWNLOAD_BUTTON

    def stream_html(self) -> Iterator[str]:
        """The progress, and then the gallery. After a failure, the next call continues from the failed file."""
        for index, title in enumerate(self._titles):
            if title in self._thumbnails:
                continue
            status = f"{'Downloading' if self._is_public else 'Loading'} {index + 1} of {len(self._titles)}"
            yield f'<progress value="{index}" max="{len(self._titles)}"></progress><p class="cxr-caption">{status}</p>'
            try:
                self._load_example(title)
            except OSError, HTTPException, ReadError:
                yield _DOWNLOAD_BUTTON + render_paragraph(_DOWNLOAD_ERROR, "cxr-warning")
                return
        buttons = (
            f'<button data-index="{index}">{self._thumbnails[title]}{escape_html(title)}</button>'
            for index, title in enumerate(self._titles)
        )
        credit = render_paragraph(PUBLIC_EXAMPLES_CREDIT, "cxr-caption") if self._is_public else ""
        yield f'<div class="cxr-examples">{"".join(buttons)}</div>{credit}'

    def _load_example(self, title: str) -> None:
        with self._lock:
            if title not in self._sources:
                self._sources[title] = download_example(PUBLIC_EXAMPLES[title])
            if title not in self._thumbnails:
                self._thumbnails[title] = _render_thumbnail(self._sources[title])


def _render_thumbnail(source: Source) -> str:
    try:
        content = encode_jpeg(read_picture(source, _THUMBNAIL_SIDE).pixels, _THUMBNAIL_SIDE)
    except ReadError:  # a click on it shows the reason
        return render_icon("alert")
    return f'<img src="{create_data_url(content, "image/jpeg")}" alt="">'
