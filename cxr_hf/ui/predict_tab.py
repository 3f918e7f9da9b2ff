"""The Predict tab: one image's prediction above the model's evaluation results, and the `/predict` endpoint."""

import asyncio
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gradio as gr

from ..inference.prediction import Prediction, predict_image, read_source
from ..reading import Source
from .components import FIRST_USE_NOTE, INTERNAL_EVENT, render_progress
from .errors import alert_on_error, render_error
from .examples import ExampleGallery
from .inputs import DecodedImage, ImageInput, PendingHtml, ServedModels, SharedImage
from .model_summary import render_evaluation, render_model_picker
from .prediction_card import render_prediction
from .privacy import delete_request_session
from .uploads import Upload, read_upload
from .viewer import create_viewer_image

_MAX_CONCURRENT_REQUESTS = 20  # of the 40 events that Gradio runs at once; most only wait, for a core or for a model
_PICKER_JS = 'element.addEventListener("change", ({target}) => { props.value = target.value; });'


def build_predict_tab(
    app: gr.Blocks,
    tab: gr.Tab,
    shared_image: SharedImage,
    models: ServedModels,
    examples: dict[str, Source],
    board_directory: Path | None,
) -> None:
    @functools.cache
    def load_evaluation(name: str) -> str:
        return render_evaluation(name, models.directories[name], models.get_decision_rule(name), board_directory)

    def update_evaluation(name: str) -> str:
        try:
            return load_evaluation(name)
        except Exception as error:  # the previous model's results must not stay in the page
            return render_error(error)

    with gr.Column(elem_id="predict-layout"):
        with gr.Column(elem_id="predict-inputs"):
            image_input = ImageInput(tab, shared_image, "upload")
            ExampleGallery(examples).build(app, image_input)
        picker_html = render_model_picker(models)
        model = gr.HTML(models.names[0], html_template=picker_html, js_on_load=_PICKER_JS, elem_id="model-picker")
        placeholder = "Drop a frontal chest X-ray anywhere on this page to see its prediction and heat map."
        image_input.add_view(functools.partial(stream_prediction, models), [model], "prediction", placeholder)
        evaluation = gr.HTML(js_on_load=None, elem_id="evaluation")
    gr.on([app.load, model.change], update_evaluation, model, evaluation, trigger_mode="always_last", **INTERNAL_EVENT)
    _add_endpoint(models)


def stream_prediction(models: ServedModels, image: DecodedImage, name: str) -> Iterator[str]:
    is_new = name not in image.results
    if not image.is_requested(name):
        yield render_progress("Predicting")  # so that no stale result stands beside a new model
    if (result := image.poll_prediction(name)) is None:
        yield PendingHtml(
            render_progress(f"Preparing {name}", message=f"{FIRST_USE_NOTE} Other models work meanwhile.")
        )
        return
    render = functools.partial(
        render_prediction, result.prediction, result.decision_rule, model_name=name, input_warning=result.input_warning
    )
    if result.prediction["status"] != "ok":
        yield render(None)
    elif models.get_backend(name).has_class_maps:
        yield render(create_viewer_image(result))
    else:
        if is_new:
            yield render(create_viewer_image(result, with_maps=False), viewer_note="Computing the heat map…")
        yield render(create_viewer_image(result), viewer_note="Heat map by occlusion")


def _add_endpoint(models: ServedModels) -> None:
    executor = ThreadPoolExecutor(os.process_cpu_count())

    async def predict(file: Upload | None, model: str) -> Prediction:
        """The prediction for one X-ray, as `cxr predict --format jsonl` prints it."""
        delete_request_session()
        loop = asyncio.get_running_loop()
        with alert_on_error():
            read_result = await loop.run_in_executor(
                executor, read_upload, file, lambda source: read_source(source, models.get_preprocessing(model))
            )
            backend = await asyncio.wrap_future(models.start_preparation(model))
            return (await loop.run_in_executor(executor, predict_image, read_result, backend)).prediction

    file = gr.File(label="Chest X-ray", visible=False)
    model = gr.Radio(models.names, value=models.names[0], label="Model", visible=False)
    gr.Button(visible=False).click(
        predict,
        [file, model],
        gr.JSON(visible=False),
        api_name="predict",
        preprocess=False,  # gr.File would leave an empty temporary file behind for every upload
        concurrency_limit=_MAX_CONCURRENT_REQUESTS,
    )
