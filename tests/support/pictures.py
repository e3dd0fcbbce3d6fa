"""Generated pictures."""

import base64
import hashlib
import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import png as pypng
from PIL import Image

from mmstitch.media.image.decode import decode_into, upright
from mmstitch.media.image.file import open_file
from mmstitch.media.image.header import header_of
from mmstitch.media.image.pixels import decoded_bytes

SAMPLES = Path(__file__).parents[1] / "data" / "images"
FORMAT_SAMPLES = SAMPLES.with_name("image_formats")
MANIFEST = {s["file"]: s for s in json.loads((SAMPLES / "manifest.json").read_text())}


def picture(width, height, seed=0):
    """Smooth colour under fine noise, so that a wrong resize, flip or tile order shows."""
    random = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(random.integers(0, 200, (5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, 56, smooth.shape, dtype=np.uint8))


def as_file(image, format="PNG", **options):
    out = io.BytesIO()
    image.save(out, format, **({"compress_level": 1} if format == "PNG" else {}) | options)
    return out.getvalue()


def png(width, height, seed=0):
    return as_file(picture(width, height, seed))


def opened(data):
    return Image.open(io.BytesIO(data))


def read_header(data):
    """What a media worker does, but in this process."""
    return header_of(open_file(data))


def decode(data, header, shade=0):
    """Likewise, into a buffer that is full of one shade."""
    buffer = np.full(decoded_bytes(header.size), shade, np.uint8).data
    decode_into(buffer, data, header)
    return upright(buffer, header)


def rgb(data):
    """A file's pixels as the encoder gets them, as signed numbers."""
    return decode(data, read_header(data), shade=77)[..., :3].astype(int)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def with_first_chunk(png, chunk):
    """The PNG, with these bytes after its IHDR."""
    return png[:33] + chunk + png[33:]


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def png_over_white(data):
    """What a viewer shows of a PNG, by a decoder other than Pillow."""
    width, height, rows, info = pypng.Reader(bytes=data).asRGBA()
    samples = np.array(list(map(list, rows))).reshape(height, width, 4) / (
        2 ** info["bitdepth"] - 1
    )
    colour, alpha = samples[..., :3], samples[..., 3:]
    return 255 * (colour * alpha + 1 - alpha)


def damaged_samples(choose, count):
    """The samples, cut short, with bytes changed, or with a stretch lost or doubled."""
    files = [(SAMPLES / name).read_bytes() for name in MANIFEST]
    files = [data for data in files if data]
    for _ in range(count):
        data = bytearray(choose.choice(files))

        def place(data=data):  # headers are short, and most of the traps are in them
            return choose.randrange(min(len(data), choose.choice([64, 512, 10**6])))

        start = place()
        end = start + choose.randint(1, 40)
        match choose.randrange(5):
            case 0:
                del data[start:]
            case 1:
                data[start:end] = data[start:end] * choose.choice([0, 2])
            case _:
                for _ in range(choose.randint(1, 4)):
                    data[place()] = choose.choice([0, 255, choose.randrange(256)])
        yield bytes(data)
