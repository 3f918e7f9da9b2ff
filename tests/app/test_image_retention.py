"""No error keeps a user's file or image in memory."""

import gc
import weakref

import pytest
from serving import wait_until

from cxr_hf.reading import ReadError
from cxr_hf.reading.source import create_file_source, create_memory_source
from cxr_hf.ui import inputs
from cxr_hf.zoo.registry import ModelError


def is_collected(reference):
    gc.collect()
    return reference() is None


def test_unreadable_upload_is_released_while_its_error_is_kept(monkeypatch):
    references = []

    def create_tracked_source(name, content):
        references.append(weakref.ref(source := create_memory_source(name, content)))
        return source

    monkeypatch.setattr(inputs, "create_memory_source", create_tracked_source)
    image = inputs.DecodedImage(create_memory_source("a.dcm", bytes(3000)), inputs.ServedModels())
    assert isinstance(image.image, ReadError)
    wait_until(lambda: is_collected(references[0]))


def test_failed_preparation_does_not_keep_the_image(synthetic_chest_file, monkeypatch):
    def prepare_backend(_):
        raise ModelError("no weights")

    monkeypatch.setattr(inputs, "prepare_backend", prepare_backend)
    models = inputs.ServedModels()
    images = [inputs.DecodedImage(create_file_source(synthetic_chest_file), models)]
    reference = weakref.ref(images[0])
    with pytest.raises(ModelError):
        wait_until(lambda: images[0].poll_prediction("resnet50"))
    images.clear()
    assert is_collected(reference)
