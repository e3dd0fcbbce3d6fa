import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mmstitch.memory.arena import SMALLEST_BUFFER_BYTES, Arena

PAGE = mmap.PAGESIZE
PAGES = 64


@pytest.mark.parametrize("seed", range(5))
def test_buffers_never_overlap_and_each_takes_the_first_gap_that_fits(seed):
    """The reference is a map of the pages. It has no ranges to merge."""
    arena, choose = Arena.private(PAGES * PAGE), random.Random(seed)
    page_map, live, refusals = bytearray(PAGES), [], 0

    def allocate():
        size = choose.randint(1, 12 * PAGE)
        pages = -(-size // PAGE)
        first = page_map.find(bytes(pages))
        buffer = arena.try_allocate(size)
        if first < 0:
            assert buffer is None
            return False
        assert (arena.offset_of(buffer), len(buffer)) == (first * PAGE, size)
        page_map[first : first + pages] = b"x" * pages
        buffer[:] = contents = choose.randbytes(size)
        live.append((buffer, contents, first, pages))
        return True

    def free():
        buffer, contents, first, pages = live.pop(choose.randrange(len(live)))
        assert bytes(buffer) == contents
        page_map[first : first + pages] = bytes(pages)

    for _ in range(1000):
        if live and choose.random() < 0.45:
            free()
        elif not allocate():
            refusals += 1
    while live:
        free()
    assert refusals
    assert arena.try_allocate(PAGES * PAGE) is not None


@pytest.mark.parametrize(
    "view_of",
    [
        lambda buffer: buffer[8:16],
        lambda buffer: buffer.cast("f"),
        lambda buffer: np.frombuffer(buffer, np.float32).reshape(4, -1)[1:].T,
        lambda buffer: np.asarray(buffer)[8:],
        lambda buffer: torch.frombuffer(buffer, dtype=torch.bfloat16).view(4, -1)[1:],
        lambda buffer: torch.frombuffer(buffer[8:], dtype=torch.uint8).detach().numpy(),
        lambda buffer: torch.from_numpy(np.frombuffer(buffer, np.uint8))[8:],
    ],
)
def test_a_buffer_is_not_reused_while_a_view_of_it_lives(view_of):
    arena = Arena.private(PAGE)
    view = view_of(arena.try_allocate(PAGE))
    assert arena.try_allocate(1) is None
    del view
    assert arena.try_allocate(PAGE) is not None


def test_a_small_buffer_or_one_without_room_comes_from_the_heap():
    arena = Arena.private(SMALLEST_BUFFER_BYTES)
    sizes = [SMALLEST_BUFFER_BYTES - 1, SMALLEST_BUFFER_BYTES, SMALLEST_BUFFER_BYTES]
    buffers = [arena.allocate(size) for size in sizes]
    assert [arena.offset_of(buffer) for buffer in buffers] == [None, 0, None]
    assert [len(buffer) for buffer in buffers] == sizes
    assert arena.offset_of(buffers[1][100:]) == 100


def test_threads_never_share_a_buffer():
    arena = Arena.private(PAGES * PAGE)

    def work(mark):
        choose = random.Random(mark)
        for _ in range(500):
            buffer = arena.try_allocate(choose.randint(1, 3 * PAGE))
            values = np.frombuffer(buffer, np.uint8)
            values.fill(mark)
            assert (values == mark).all()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
