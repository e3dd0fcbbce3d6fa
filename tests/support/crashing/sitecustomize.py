"""With this folder on PYTHONPATH, Pillow segfaults on a file that ends with a marker.

It stands for the next bug in a decoder's C code. Each crash adds a line to the file that CRASH_LOG
names. A file with CRASH ONCE crashes only while that log is empty.

Two more markers stand for a deadlock, and for a machine so busy that a worker gets 5% of a core.

A HOLD marker blocks the worker until the test releases it. They signal through two files in the
log's folder: the worker creates "held", and the test then creates "released".
"""

import ctypes
import os
import time
from pathlib import Path

from PIL import Image, ImageFile

_open, _load = Image.open, ImageFile.ImageFile.load


def _ends_with(file, marker):
    return hasattr(file, "getvalue") and file.getvalue().endswith(marker)


def _compute_slowly():
    """Take 0.2 seconds, at 5% of a core. A worker that used none would be killed as stuck."""
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    time.sleep(0.19)


def _hold_if(file, marker):
    if not _ends_with(file, marker):
        return
    folder = Path(os.environ["CRASH_LOG"]).parent
    (folder / "held").touch()
    while not (folder / "released").exists():
        _compute_slowly()


def _crash_if(file, marker):
    if not _ends_with(file, marker):
        return
    with Path(os.environ["CRASH_LOG"]).open("a") as log:
        if marker == b"CRASH ONCE" and log.tell():
            return
        print(os.getpid(), file=log)
    ctypes.string_at(0)


def crashing_open(file, *arguments, **options):
    _crash_if(file, b"CRASH IN HEADER")
    _hold_if(file, b"HOLD IN HEADER")
    if _ends_with(file, b"DEADLOCK"):
        time.sleep(999)
    if _ends_with(file, b"STARVE"):
        for _ in range(20):
            _compute_slowly()
    return _open(file, *arguments, **options)


def crashing_load(image):
    _crash_if(image.fp, b"CRASH IN DECODE")
    _crash_if(image.fp, b"CRASH ONCE")
    if image.tile:  # it is not yet decoded
        _hold_if(image.fp, b"HOLD IN DECODE")
    return _load(image)


Image.open, ImageFile.ImageFile.load = crashing_open, crashing_load
