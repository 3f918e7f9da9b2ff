import errno

import numpy as np
import pytest
from bundled import BUNDLED_MODELS
from serving import wait_until
from synthetic import create_phantom, encode_dicom

from cxr_hf import predict, read_xray
from cxr_hf.inference.backends import Backend, load_backend
from cxr_hf.models.labels import DEFAULT_LABELS, DecisionRule
from cxr_hf.models.preprocessing import PreprocessingConfig
from cxr_hf.reading.source import create_file_source, create_memory_source
from cxr_hf.ui.compare_tab import stream_comparison
from cxr_hf.ui.components import escape_html
from cxr_hf.ui.inputs import DecodedImage, PendingHtml, ServedModels
from cxr_hf.ui.preparation import export_in_subprocess
from cxr_hf.zoo.registry import DownloadError, ModelError


@pytest.mark.parametrize("name", BUNDLED_MODELS)
@pytest.mark.parametrize("file_name", ["chest_rg1_j2k.dcm", "chest_siim_jpeg8.dcm"])
def test_decoded_image_gives_every_model_the_prediction_of_the_file(name, file_name, shared_data):
    path, models = shared_data / "dicom" / file_name, ServedModels()
    image = DecodedImage(create_file_source(path), models)
    wait_until(lambda: image.poll_prediction(name), timeout=600)
    assert [image.results[name].prediction] == predict(path, name)


def test_image_is_decoded_at_each_served_models_size(chest_file):
    preprocessing = PreprocessingConfig(image_size=512, crop_borders=True)
    outputs = [np.log([[0.8, 0.1, 0.1]]), np.zeros((1, 7, 7, 3))]
    backend = Backend(DecisionRule(DEFAULT_LABELS), True, preprocessing, lambda _: outputs, "large")
    decoded = DecodedImage(create_file_source(chest_file), ServedModels([backend]))
    expected = preprocessing.crop_and_resize(read_xray(chest_file))
    assert np.array_equal(decoded.poll_prediction("large").resized_image, expected)
    assert decoded.image.pixels.shape == (512, 512)


def test_rejected_image_prepares_no_model_and_compare_gives_the_reason_once(monkeypatch):
    monkeypatch.setattr(ServedModels, "start_preparation", None)
    content, models = encode_dicom(create_phantom(), BodyPartExamined="HIP"), ServedModels()
    *_, html = stream_comparison(DecodedImage(create_memory_source("hip.dcm", content), models), models.names)
    assert html.count(escape_html(predict(content)[0]["reason"])) == 1
    assert not isinstance(html, PendingHtml) and "Nothing to compare" not in html


def test_failed_preparation_is_reported_and_then_retried(monkeypatch, synthetic_chest_file):
    outcomes = [load_backend("compact"), DownloadError()]

    def prepare_backend(_):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr("cxr_hf.ui.inputs.prepare_backend", prepare_backend)
    image = DecodedImage(create_file_source(synthetic_chest_file), ServedModels())
    with pytest.raises(DownloadError):
        wait_until(lambda: image.poll_prediction("resnet50"))
    wait_until(lambda: image.poll_prediction("resnet50"))
    assert outcomes == []


@pytest.mark.slow
def test_export_subprocess_reports_the_error_and_its_cause(tmp_path):
    with pytest.raises(ModelError) as raised:
        export_in_subprocess(tmp_path)
    assert raised.value.__cause__.errno == errno.ENOENT
