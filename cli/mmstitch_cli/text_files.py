"""Streams a user's text file: its bytes as chunks of text, and those as lines."""

import io
import math
from collections.abc import Iterable, Iterator
from functools import partial

import webencodings

_BLOCK_BYTES = 2**16


def read_chunks(file: io.BufferedIOBase, encoding: str, errors: str) -> Iterator[str]:
    """A byte order mark overrides `encoding`. `errors` is as for `bytes.decode`."""
    blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
    chunks, _ = webencodings.iter_decode(blocks, encoding, errors)
    return map(str, chunks)


def split_lines(chunks: Iterable[str], max_characters: float = math.inf) -> Iterator[str]:
    """Each line with its end, which is LF, CRLF or CR.

    Of a line over `max_characters`, only the start is kept, and that is itself over the limit.
    """
    newlines = io.IncrementalNewlineDecoder(None, translate=False)  # keeps a CRLF in one chunk
    pieces: list[str] = []
    length = 0
    for chunk in chunks:
        for piece in io.StringIO(newlines.decode(chunk), newline=""):
            if length <= max_characters:
                pieces.append(piece)
                length += len(piece)
            if piece.endswith(("\n", "\r")):
                yield "".join(pieces)
                pieces = []
                length = 0
    if last := "".join(pieces) + newlines.decode("", final=True):
        yield last
