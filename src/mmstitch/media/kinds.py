"""Tells a video from an image by a file's first bytes, for the callers that take both.

The client uses it, so it imports no decoder.
"""

from mmstitch.errors import InvalidVideoError
from mmstitch.media.video.containers import container_of
from mmstitch.media.video.frame_list import is_frame_list

HEAD_BYTES = 16  # enough for either

# MP4's container with something else in it. A file's first box says so.
_IMAGE_BRANDS = (b"avif", b"avis", b"mif1", b"msf1", b"hei", b"hev", b"crx ")  # crx: Canon's raw
_SOUND_BRANDS = (b"M4A ", b"M4B ")


def is_video(head: bytes) -> bool:
    if is_frame_list(head):
        return True
    try:
        container_of(head)
    except InvalidVideoError:
        return False
    return not (head[4:8] == b"ftyp" and head[8:].startswith(_IMAGE_BRANDS + _SOUND_BRANDS))
