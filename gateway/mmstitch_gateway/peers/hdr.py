"""Keeps HDR pictures from encoders of release 0.1.

Those give washed-out rows of the right shape, which nothing later could tell from the right ones.
"""

import asyncio
import struct
from contextlib import suppress

from mmstitch.media.image.containers import heif, png
from mmstitch_gateway.peers.base import GrpcPeer, OldReaderError


async def refuse_hdr_if_old(encoder: GrpcPeer, file: bytes) -> None:
    """Call it only with a file whose header a media worker has read, within its limits."""
    if encoder.is_release_0_1 and await asyncio.to_thread(_is_hdr, file):
        raise OldReaderError(
            f"{encoder.name} is of release 0.1, and misreads HDR pictures; upgrade it"
        )


def _is_hdr(file: bytes) -> bool:
    """For the formats that release 0.1 reads."""
    colour = None
    with suppress(struct.error, IndexError):  # the encoder says what is wrong with a damaged file
        if file.startswith(png.SIGNATURE):
            colour = png.colour_codes(file)
        elif file[4:8] == b"ftyp":
            colour = heif.colour_codes(file)
    return colour is not None and colour.is_hdr
