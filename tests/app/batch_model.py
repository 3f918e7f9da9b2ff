"""A model for the Batch tests whose outputs follow from an image's gray level, and which can be paused."""

from threading import Event

import numpy as np
from synthetic import encode_image

from cxr_hf import create_backend

BLOCKING_LEVEL, FAILING_LEVEL = 51, 52


def encode_level(level):
    """An image whose probability of abnormal is `level` / 255. Its corners fix the intensity range."""
    image = np.full((32, 32), level, np.uint8)
    image[0, 0], image[-1, -1] = 0, 255
    return encode_image(image)


class LevelModel:
    """Blocks at an image of `BLOCKING_LEVEL` until `resume` is set, and raises at one of `FAILING_LEVEL`."""

    def __init__(self, name="level"):
        self.resume = Event()
        self.backend = create_backend(
            self.predict, ["normal", "pneumonia", "covid"], ["effusion"], image_size=32, chest_gate=False, name=name
        )

    def predict(self, images):
        abnormal = images[:, 16, 16]
        levels = np.rint(abnormal * 255)
        if BLOCKING_LEVEL in levels:
            assert self.resume.wait(120)
        if FAILING_LEVEL in levels:
            raise OverflowError("private-content")
        return np.stack([1 - abnormal, abnormal * 0.1, abnormal * 0.9, abnormal**4], axis=1)
