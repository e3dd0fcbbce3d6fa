"""The encoder's CPU time for a new photo before the tower, beside a bare decode of it."""

import asyncio
import io
import statistics
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil
from PIL import ExifTags, Image

from bench import fast_model
from bench.options import Options
from bench.report import Report
from mmstitch import Image as ImageFile
from mmstitch.media.intake import inspect
from mmstitch.runtime.priority import Priority
from mmstitch.settings import Limits
from mmstitch_cli.bench.photos import photo
from tests.support.pictures import as_file, opened
from tests.support.services import Embedder

ORIENTATIONS = {"upright": 1, "on its side": 6, "upside down": 3}
TARGET = 1 / 1.3
PILLOW_BLOCKS = 16  # that Pillow keeps for reuse, so that the bare decode takes no page faults


def run(options: Options, report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        pipeline = Embedder(fast_model.build(Path(folder))).pipeline
    resize_seconds = []
    pillows_resize = Image.Image.resize

    def timed_resize(*arguments: object) -> Image.Image:
        start = time.thread_time()
        resized = pillows_resize(*arguments)
        resize_seconds.append(time.thread_time() - start)
        return resized

    async def prepare(file: bytes) -> None:
        upload = inspect(ImageFile(file), Limits())
        layout = pipeline.model.family.geometry.layout(upload.header.size)
        await pipeline.split(upload, layout, Priority())

    Image.core.set_blocks_max(PILLOW_BLOCKS)
    files = {name: _stored_as(photo(options.seed), value) for name, value in ORIENTATIONS.items()}
    with asyncio.Runner() as loop, patch.object(Image.Image, "resize", timed_resize):
        for name, file in files.items():
            ours, bare, resizes = [], [], []
            for _ in range(options.rounds):
                resize_seconds.clear()
                in_workers = _workers_cpu_seconds()
                start = time.process_time()
                loop.run(prepare(file))
                middle = time.process_time()
                Image.open(io.BytesIO(file)).load()
                bare.append(time.process_time() - middle)
                resizes.append(sum(resize_seconds))
                in_workers = _workers_cpu_seconds() - in_workers
                ours.append(middle - start + in_workers - resizes[-1])
            ours, bare, resize = (statistics.median(s) * 1000 for s in (ours, bare, resizes))
            report.row(f"CPU for a photo, {name}", ours, "a bare decode", bare, TARGET)
            print(f"  and {resize:.0f} ms for Pillow's resize")
    Image.core.set_blocks_max(0)


def _workers_cpu_seconds() -> float:
    """Linux's scheduler counts in nanoseconds, where psutil's figures move in steps of 10 ms."""
    files = (Path(f"/proc/{child.pid}/schedstat") for child in psutil.Process().children())
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def _stored_as(jpeg: bytes, orientation: int) -> bytes:
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return as_file(opened(jpeg), "JPEG", quality=90, exif=exif)
