"""A JPEG's segments, and whether its scans hold the whole picture.

libjpeg paints what a scan lacks grey, with a warning that Pillow drops. simplejpeg reports it.
"""

import re
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from mmstitch.media.image.codecs import codec

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _JFIF, _EXIF_OR_XMP, _ADOBE, _COMMENT = 0xDA, 0xE0, 0xE1, 0xEE, 0xFE
_APPLICATIONS = range(0xE0, 0xF0)
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)  # arithmetic coding cannot tell that its data is cut
_PROGRESSIVE_FRAME = 0xC2
_COEFFICIENTS = 64
# A marker that starts a segment or ends the picture. Restart markers are part of a scan.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
# These two say which colour space the scans are in.
_COLOUR_SEGMENTS = {_JFIF: (b"JFIF\0", 14), _ADOBE: (b"Adobe", 12)}  # its start, and least length
_LACKS_DATA = ("premature end", "instead of rst")  # in libjpeg's warnings
_SURPLUS_DATA = "extraneous bytes before marker 0xd9"


class _Segment(NamedTuple):
    marker: int
    body: bytes
    scan_data: bytes = b""

    def packed(self) -> bytes:
        length = (len(self.body) + 2).to_bytes(2)
        return bytes([0xFF, self.marker]) + length + self.body + self.scan_data


def repair(data: bytes) -> bytes:
    """Drop the metadata, and end the file with its marker."""
    return _joined([segment for segment in _segments(data) if _is_needed(segment)])


def repair_for_decoding(data: bytes) -> bytes:
    """`repair`. Raises ValueError unless the scans are known to hold the whole picture."""
    repaired = repair(data)
    warning = _first_warning(repaired)
    if (warning and _SURPLUS_DATA not in warning) or not _has_every_scan(repaired):
        raise ValueError("the scans are incomplete")
    return repaired


def ends_early(data: bytes) -> bool:
    """Whether a scan's data stops before its last block."""
    warning = _first_warning(repair(data))
    return any(sign in warning for sign in _LACKS_DATA)


def exif_and_xmp(data: bytes) -> list[bytes]:
    return [segment.body for segment in _segments(data) if segment.marker == _EXIF_OR_XMP]


def _segments(data: bytes) -> Iterator[_Segment]:
    """Those of the first picture. What lies between segments is skipped."""
    found = _MARKER.search(data)
    while found and found[0] != _END:
        marker = found[0][1]
        body = found.end() + 2
        end = found.end() + int.from_bytes(data[found.end() : body])
        if _is_metadata(marker) and not data.startswith(b"\xff", end):
            end = _true_end(data, body, end)
        found = _MARKER.search(data, max(body, end))
        if marker != _SCAN:
            yield _Segment(marker, data[body:end])
        elif found:
            yield _Segment(marker, data[body:end], data[end : found.start()])
        else:
            # Zeros are valid scan data, so padding would pass for the blocks that a cut file lacks.
            # The scan's own last bytes may be zeros, though.
            length = len(data.rstrip(b"\0")) + 2
            yield _Segment(marker, data[body:end], data[end:length])


def _true_end(data: bytes, body: int, stated_end: int) -> int:
    """Where metadata ends if no marker follows its stated end. It may hold a thumbnail."""
    found = _MARKER.search(data, body)
    if found and data.endswith(_START, body, found.start()):
        found = _MARKER.search(data, data.find(_END, found.start()) + len(_END))
    return found.start() if found else stated_end


def _is_metadata(marker: int) -> bool:
    return marker in _APPLICATIONS or marker == _COMMENT


def _is_needed(segment: _Segment) -> bool:
    if segment.marker in _COLOUR_SEGMENTS:
        start, length = _COLOUR_SEGMENTS[segment.marker]
        return segment.body.startswith(start) and len(segment.body) >= length
    return not _is_metadata(segment.marker)


def _joined(segments: list[_Segment]) -> bytes:
    return b"".join([_START, *(segment.packed() for segment in segments), _END])


def _first_warning(data: bytes) -> str:
    """libjpeg's first complaint, if any. It decodes at an eighth of the size, in grey."""
    try:
        codec("simplejpeg").decode_jpeg(data, "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        return str(error).lower()
    return ""


def _has_every_scan(data: bytes) -> bool:
    """Whether each coefficient of each component has had its last bit.

    A file that is cut between two scans gets no warning, and is blurred or lacks its colour.
    """
    segments = list(_segments(data))
    frame = next(segment for segment in segments if segment.marker in _HUFFMAN_FRAMES)
    missing = set(product(frame.body[6::3], range(_COEFFICIENTS)))
    for scan in (segment.body for segment in segments if segment.marker == _SCAN):
        components = scan[1:-3:2]
        first, last, bit_positions = scan[-3:]
        if frame.marker != _PROGRESSIVE_FRAME:
            missing -= set(product(components, range(_COEFFICIENTS)))
        elif bit_positions & 0x0F == 0:
            missing -= set(product(components, range(first, last + 1)))
    return not missing
