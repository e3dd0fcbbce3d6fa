"""Compares a checkpoint's token IDs and rows with transformers'."""

import random

from mmstitch import Chat, Size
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
