"""Cache entries of random values."""

import random

from mmstitch import Size
from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.types.results import Dtype, EmbeddingHeader
from tests.support.pictures import sha256


def item(seed, size=4096, is_tile=False):
    """A key, and its entry of `size` bytes in rows of 64."""
    key = Key("a {b} é", "f" * 32, sha256(str(seed).encode()), is_tile)
    data = random.Random(seed).randbytes(size)
    embedding = EmbeddingHeader(key.sha256, Size(4, 3), Dtype.FLOAT16, (size // 64, 32), str(key))
    return key, Entry(EntryHeader(embedding, tiles=("a" * 64,)), memoryview(data))
