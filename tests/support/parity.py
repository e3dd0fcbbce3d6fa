"""Compares a checkpoint's token IDs and rows with transformers'."""

import random

import pytest

from mmstitch import Chat, Size
from mmstitch.errors import InvalidImageError
from tests.support.pictures import picture, png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, Tokenizing


def seeded_sizes(count, least=6, most=300):
    """Each side is drawn alone, evenly on a logarithmic scale."""
    choose = random.Random(0)

    def side():
        return int(least * (most / least) ** choose.random())

    return [Size(side(), side()) for _ in range(count)]


def assert_same_ids(folder, sizes, options=(), **processor_kwargs):
    """`options` are our image options, and `processor_kwargs` the same in transformers' words."""
    tokenize, reference = Tokenizing(folder, **dict(options)), Reference(folder)
    for size in sizes:
        expected = reference.token_ids("What?", [picture(*size)], **processor_kwargs)
        assert tokenize(Chat.question("What?", 1), [size]).token_ids == expected, size


async def assert_same_rows(folder, sizes=((70, 41), (23, 90)), options=(), **processor_kwargs):
    embed, reference = Embedder(folder, **dict(options)), Reference(folder)
    for size in sizes:
        image = png(*size)
        expected = reference.embedding(image, **processor_kwargs)
        assert relative_error(await embed(image), expected) < FLOAT32_PARITY, size


def assert_same_canvases(geometry, reference):
    """`reference` takes a width and a height. It gives (height, width), or raises ValueError.

    No size may have more rows than the geometry's worst case.
    """
    most_rows = geometry.worst_layout().embedding_count
    strips = [Size(short, 200 * short + extra) for short in range(1, 60) for extra in (-1, 0, 1)]
    for size in [*strips, *seeded_sizes(2000, 1, 9000)]:
        try:
            height, width = reference(*size)
        except ValueError:
            with pytest.raises(InvalidImageError, match=f"{size} is too thin"):
                geometry.layout(size)
            continue
        layout = geometry.layout(size)
        assert layout.canvas == (width, height), size
        assert layout.embedding_count <= most_rows, size
