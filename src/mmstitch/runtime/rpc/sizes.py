"""Checks a request's size limits on its bytes. Parsed, small fields take fifty times as much."""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import check_limit
from mmstitch.v1 import image_pb2

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MOST_FIELDS = 2**16  # a walk over more would itself hold up the service


def check_sizes(data: bytes, kind: Descriptor, most_images: int, most_prompt_bytes: int) -> None:
    """All but the images counts as the prompt."""
    if len(data) <= most_prompt_bytes:
        return
    of_images = {f.number for f in kind.fields if f.message_type is image_pb2.Image.DESCRIPTOR}
    sizes = [size for number, size in _fields(data) if number in of_images]
    check_limit(len(sizes), "images", most_images, "--max-request-images")
    check_limit(len(data) - sum(sizes), "bytes of prompt", most_prompt_bytes, "--max-prompt-bytes")


def _fields(data: bytes) -> Iterator[tuple[int, int]]:
    """The number and size of each top-level field."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for index, byte in enumerate(data[position : position + 10]):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                position += index + 1
                return value
        raise InvalidRequestError("the request is not a protobuf message")

    for _ in range(_MOST_FIELDS):
        if (start := position) >= len(data):
            return
        number, form = divmod(varint(), 8)
        if form == _VARINT:
            varint()
        else:
            size = varint() if form == _LENGTH_DELIMITED else _FIXED_BYTES.get(form, 0)
            position += size
        yield number, min(position, len(data)) - start
