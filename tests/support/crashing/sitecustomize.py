"""With this folder on PYTHONPATH, Pillow segfaults on a file that ends with a marker.

It stands for the next bug in a decoder's C code. Each crash adds a line to the file that CRASH_LOG
names. A file with CRASH ONCE crashes only while that log is empty.
"""

import ctypes
import os
from pathlib import Path

from PIL import Image, ImageFile

_open, _load = Image.open, ImageFile.ImageFile.load


def _crash_if(file, marker):
    data = file.getvalue() if hasattr(file, "getvalue") else b""
    if not data.endswith(marker):
        return
    with Path(os.environ["CRASH_LOG"]).open("a") as log:
        if marker == b"CRASH ONCE" and log.tell():
            return
        print(os.getpid(), file=log)
    ctypes.string_at(0)


def crashing_open(file, *arguments, **options):
    _crash_if(file, b"CRASH IN HEADER")
    return _open(file, *arguments, **options)


def crashing_load(image):
    _crash_if(image.fp, b"CRASH IN DECODE")
    _crash_if(image.fp, b"CRASH ONCE")
    return _load(image)


Image.open, ImageFile.ImageFile.load = crashing_open, crashing_load
