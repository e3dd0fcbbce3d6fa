"""Watches the real decoder and the real tower of encoders in this process."""

import threading
from contextlib import contextmanager

from PIL import ImageFile

from mmstitch_encoder import pipeline
from tests.support.processes import PATIENCE_SECONDS


def count_decodes(monkeypatch):
    """A list that gains an item whenever Pillow decodes a JPEG's or PNG's pixels, for anyone."""
    decodes, load = [], ImageFile.ImageFile.load

    def counting(image):
        if image.tile:
            decodes.append(image.size)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counting)
    return decodes


class TowerSpy:
    """Records the batches of every tower loaded from now on, and can hold them up."""

    def __init__(self, monkeypatch):
        self.batches = []
        self._open = threading.Event()
        self._open.set()
        load = pipeline.load_tower

        def watched(*arguments):
            tower = load(*arguments)
            encode = tower.encode

            def watching(pieces):
                self.batches.append(list(pieces))
                assert self._open.wait(PATIENCE_SECONDS)
                return encode(pieces)

            tower.encode = watching
            return tower

        monkeypatch.setattr(pipeline, "load_tower", watched)

    @property
    def pieces(self):
        return sum(map(len, self.batches))

    @contextmanager
    def held(self):
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()
