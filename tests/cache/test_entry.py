import random

import numpy as np
import pytest
import torch

from mmstitch import Embedding, Size
from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.fields import pack
from mmstitch.cache.redis.tier import open_redis
from mmstitch.types.results import Dtype, EmbeddingHeader

KEY = Key("default", "f" * 32, "a" * 64)


def entry(rows=700, width=1000):
    data = random.Random(0).randbytes(rows * width * 4)
    embedding = EmbeddingHeader(KEY.sha256, Size(64, 48), Dtype.FLOAT32, (rows, width), str(KEY))
    return Entry(EntryHeader(embedding, has_more_frames=True), memoryview(data))


def stored(entry):
    return {name: bytes(value) for name, value in pack(entry).items()}


@pytest.fixture
async def read_back(redis_server):
    """Puts the fields into Redis as they are, and reads the entry through the tier."""
    tier = open_redis(redis_server.settings)

    async def read_back(key, fields):
        redis_server.client.delete(str(key))
        redis_server.client.hset(str(key), mapping=fields)
        return await tier.get(key)

    yield read_back
    await tier.close()


async def test_an_entry_survives_in_fields_under_one_mebibyte(read_back):
    fields = stored(entry())
    assert await read_back(KEY, fields) == entry()
    assert max(map(len, fields.values())) < 2**20


async def test_any_flipped_bit_or_lost_field_is_noticed(read_back):
    fields, choose = stored(entry()), random.Random(1)
    for name, value in fields.items():
        with pytest.raises(CorruptEntryError):
            await read_back(KEY, {other: v for other, v in fields.items() if other != name})
        for _ in range(20):
            damaged = bytearray(value)
            damaged[choose.randrange(len(value))] ^= 1 << choose.randrange(8)
            with pytest.raises(CorruptEntryError):
                await read_back(KEY, fields | {name: bytes(damaged)})


async def test_an_entry_copied_under_another_images_key_is_corrupt(read_back):
    with pytest.raises(CorruptEntryError, match="another image"):
        await read_back(Key("default", KEY.fingerprint, "b" * 64), stored(entry(2, 2)))


def test_a_namespace_cannot_add_parts_or_patterns_to_a_key():
    key = str(Key("a:b {c}* é\n", "f", "0"))
    assert key == "mmstitch:v1:a%3Ab%20%7Bc%7D%2A%20%C3%A9%0A:f:0"


@pytest.mark.parametrize("dtype", list(Dtype))
def test_numpy_gives_the_exact_values_of_each_dtype(dtype):
    tensor = torch.linspace(-300, 300, 12).reshape(3, 4).to(getattr(torch, dtype))
    data = tensor.view(torch.uint8).numpy().tobytes()
    values = Embedding("", Size(1, 1), dtype, (3, 4), "", data).numpy()
    np.testing.assert_array_equal(values, tensor.float().numpy())
