"""Detects the HEIC and AVIF files that would crash pi-heif.

pi-heif 1.4 dereferences a null pointer when the type or content type of a metadata item is not
UTF-8, which one damaged byte can cause. Its sibling pillow-heif has the fix; this file can go
when pi-heif's floor has it too.
"""

import struct
from collections.abc import Iterator

_VERSION_AND_FLAGS = 4


def has_garbled_item(data: bytes) -> bool:
    """Whether the file has a metadata item whose type or names are not valid text."""
    if data[4:8] != b"ftyp":
        return False
    for meta in _boxes(memoryview(data), b"meta"):
        for info in _boxes(meta[_VERSION_AND_FLAGS:], b"iinf"):
            count_bytes = 2 if bytes(info[:1]) == b"\0" else 4
            for item in _boxes(info[_VERSION_AND_FLAGS + count_bytes :], b"infe"):
                # An ID and a protection index; then a type of four letters, and names.
                id_bytes = 4 if bytes(item[:1]) == b"\3" else 2
                start = _VERSION_AND_FLAGS + id_bytes + 2
                try:
                    str(item[start : start + 4], "ascii")
                    str(item[start + 4 :], "utf-8")
                except UnicodeDecodeError:
                    return True
    return False


def _boxes(data: memoryview, wanted: bytes) -> Iterator[memoryview]:
    """The bodies of one kind of ISO base media box."""
    while len(data) >= 8:
        size, kind = struct.unpack_from(">I4s", data)
        header = 8
        if size == 1:  # a 64-bit size follows
            size = int.from_bytes(data[8:16])
            header = 16
        if size < header:  # zero means that it runs to the end
            size = len(data)
        if kind == wanted:
            yield data[header:size]
        data = data[size:]
