"""Watches the real decoder and the real tower of encoders in this process."""

import threading
from contextlib import contextmanager

from PIL import ImageFile

from mmstitch.media.workers.protocol import VideoJob
from mmstitch.media.workers.worker import Worker
from mmstitch_encoder import pipeline
from mmstitch_encoder.scheduling.batcher import Batcher
from tests.support.processes import PATIENCE_SECONDS


def count_decodes(monkeypatch):
    """A list that gains an item for each decode: in a media worker, or by Pillow right here."""
    decodes, load, run = [], ImageFile.ImageFile.load, Worker.run

    def counting_jobs(worker, job, file):
        if isinstance(job, VideoJob):
            if job.video:
                decodes.append(job.video.size)
        elif job.header:
            decodes.append(job.header.size)
        return run(worker, job, file)

    def counting(image):
        if image.tile:
            decodes.append(image.size)
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", counting)
    monkeypatch.setattr(Worker, "run", counting_jobs)
    return decodes


class TowerSpy:
    """Records the batches of every tower loaded from now on, and can hold them up."""

    def __init__(self, monkeypatch):
        self.batches = []
        self.queued = []  # the pieces of each image that has reached a batcher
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

        enqueue = Batcher.encode

        def recording(batcher, pieces, *arguments):
            self.queued.append(pieces)
            return enqueue(batcher, pieces, *arguments)

        monkeypatch.setattr(pipeline, "load_tower", watched)
        monkeypatch.setattr(Batcher, "encode", recording)

    @property
    def images_queued(self):
        return len(self.queued)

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
