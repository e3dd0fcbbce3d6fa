"""A WebP's chunks. libwebp refuses a file if any length in it is wrong."""

import struct

_FIRST_CHUNK = 12
_PICTURES = (b"VP8 ", b"VP8L")  # their decoders notice if the data is cut


def repair(data: bytes) -> bytes:
    """Restate the lengths and the padding, and drop a last chunk of metadata that is cut."""
    kept = [b"WEBP"]
    start = _FIRST_CHUNK
    while start + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, start)
        body = data[start + 8 : start + 8 + length]
        if len(body) < length and kind not in _PICTURES:
            break
        kept += [kind, struct.pack("<I", len(body)), body, bytes(len(body) % 2)]
        start += 8 + length
        if length % 2 and not data[start : start + 1].isupper():  # else the padding is missing
            start += 1
    return b"".join([b"RIFF", struct.pack("<I", sum(map(len, kept))), *kept])
