"""Unpacks gzip as it arrives, in small steps, so that its reader can stop at a limit."""

import asyncio
import zlib
from collections.abc import AsyncIterator

_STEP_BYTES = 2**18
_GZIP_WINDOW = 16 + zlib.MAX_WBITS  # zlib's way to ask for gzip's header and trailer
_NAMES = ("gzip", "x-gzip")


class ContentEncodingError(ValueError):
    """A body is packed in a way that we do not read, or is damaged."""


def unpacked(chunks: AsyncIterator[bytes], content_encoding: str) -> AsyncIterator[bytes]:
    """A body's chunks, given its Content-Encoding header."""
    encoding = content_encoding.strip().lower()
    if encoding in ("", "identity"):
        return chunks
    if encoding not in _NAMES:
        raise ContentEncodingError(f"its Content-Encoding is {encoding[:40]!r}; only gzip is read")
    return _gunzip(chunks)


async def _gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    member = zlib.decompressobj(_GZIP_WINDOW)
    async for packed in chunks:
        while packed:
            if member.eof:  # a gzip file may be several, joined
                member = zlib.decompressobj(_GZIP_WINDOW)
            try:
                yield member.decompress(packed, _STEP_BYTES)
            except zlib.error:
                raise ContentEncodingError("its gzip is damaged") from None
            packed = member.unused_data if member.eof else member.unconsumed_tail
            await asyncio.sleep(0)  # one chunk may hold a thousand times its size
    if not member.eof:
        raise ContentEncodingError("its gzip is cut short")
