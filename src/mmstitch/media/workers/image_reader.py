"""What an image worker does with a job."""

from PIL import AvifImagePlugin, Image

from mmstitch.media.image.decode import decode_into
from mmstitch.media.image.file import open_file
from mmstitch.media.image.header import Header, claimed_format, header_of
from mmstitch.media.image.pixels import decoded_bytes
from mmstitch.media.image.samples import DECODER_THREADS
from mmstitch.media.workers.channel import Channel
from mmstitch.media.workers.protocol import ImageJob, Result
from mmstitch.media.workers.rlimits import memory_limit

JOB = ImageJob

# To open a file, libwebp reserves two canvases. It does not touch them, so they take no memory.
_WEBP_CANVAS_BYTES = 2 * 4 * 16384**2

Image.init()  # imports every reader now, and not within a job's limits
AvifImagePlugin.DEFAULT_MAX_THREADS = DECODER_THREADS


def run(job: ImageJob, file: bytes, channel: Channel) -> Result:
    if job.header is None:
        return Result(header=read_header(file, job.memory_bytes))
    pixels = channel.pixels(decoded_bytes(job.header.size))
    with memory_limit(job.memory_bytes):
        decode_into(pixels, file, job.header)
    return Result()


def read_header(file: bytes, memory_bytes: int) -> Header:
    untouched_bytes = _WEBP_CANVAS_BYTES if claimed_format(file) == "WebP" else 0
    with memory_limit(memory_bytes + untouched_bytes):
        opened = open_file(file)
    with memory_limit(memory_bytes), opened.image:
        return header_of(opened)
