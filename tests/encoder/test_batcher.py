import asyncio
import threading

import pytest
import torch

from mmstitch import Grid
from mmstitch.runtime.priority import Priority, PrioritySemaphore
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch_encoder.scheduling.batcher import Batcher
from mmstitch_encoder.towers.piece import Piece
from tests.support.services import eventually


class Echo:
    """Stands where a tower would: a piece's rows are its one pixel."""

    def __init__(self, fails=lambda values: False):
        self.batches, self.fails, self.go = [], fails, threading.Event()
        self.go.set()

    def __call__(self, pieces):
        self.batches.append(values := [int(piece.pixels) for piece in pieces])
        self.go.wait()
        if self.fails(values):
            raise torch.OutOfMemoryError("no room")
        return [piece.pixels for piece in pieces]


async def encode(batcher, *values, patches=1, priority=None):
    pieces = [Piece(torch.tensor(value), Grid(1, patches)) for value in values]
    return list(map(int, await batcher.encode(pieces, priority or Priority(), Stopwatch())))


async def test_batches_mix_requests_under_the_budget_and_each_gets_its_own_rows():
    batcher = Batcher(tower := Echo(), batch_tokens=4)
    rows = await asyncio.gather(
        encode(batcher, 1, 2, 3), encode(batcher, 4, 5), encode(batcher, 6, 7, patches=2)
    )
    assert rows == [[1, 2, 3], [4, 5], [6, 7]]
    assert tower.batches == [[1, 2, 3, 4], [5, 6], [7]]


async def test_equal_tiles_in_a_batch_are_encoded_once_and_take_no_room():
    batcher = Batcher(tower := Echo(), batch_tokens=3)

    async def tiles(*values):
        pieces = [Piece(torch.tensor(value), Grid(1, 1), str(value)) for value in values]
        return list(map(int, await batcher.encode(pieces, Priority(), Stopwatch())))

    assert await asyncio.gather(tiles(0, 1, 0), tiles(0, 2, 1, 3)) == [[0, 1, 0], [0, 2, 1, 3]]
    assert tower.batches == [[0, 1, 2], [3]]


async def test_rows_keep_their_order_when_a_later_lane_ends_first():
    second_has_ended = threading.Event()

    def tower(pieces):
        if int(pieces[0].pixels) == 1:
            assert second_has_ended.wait(60)
        elif int(pieces[0].pixels) == 3:
            second_has_ended.set()
        return [piece.pixels for piece in pieces]

    assert await encode(Batcher(tower, batch_tokens=1, lanes=2), 1, 2, 3) == [1, 2, 3]


async def test_a_piece_that_lacks_memory_beside_another_lane_is_run_again_alone():
    running, crowded = set(), threading.Event()

    def tower(pieces):
        running.add(value := int(pieces[0].pixels))
        try:
            if value == 1:
                assert crowded.wait(60)
            elif not crowded.is_set() or 1 in running:
                crowded.set()
                raise torch.OutOfMemoryError("no room")
            return [pieces[0].pixels]
        finally:
            running.remove(value)

    batcher = Batcher(tower, batch_tokens=1, lanes=2)
    assert await asyncio.gather(encode(batcher, 1), encode(batcher, 2)) == [[1], [2]]


async def test_a_piece_over_the_budget_goes_alone():
    batcher = Batcher(tower := Echo(), batch_tokens=4)
    await asyncio.gather(encode(batcher, 1), encode(batcher, 2, patches=9), encode(batcher, 3))
    assert tower.batches == [[1], [2], [3]]


async def test_a_piece_that_fails_fails_its_own_request_alone():
    batcher = Batcher(Echo(fails=lambda values: 3 in values), batch_tokens=9)
    requests = encode(batcher, 1, 2), encode(batcher, 3, 4), encode(batcher, 5)
    before, failed, after = await asyncio.gather(*requests, return_exceptions=True)
    assert (before, after) == ([1, 2], [5])
    assert isinstance(failed, torch.OutOfMemoryError)


async def test_a_batch_too_large_for_memory_is_split():
    batcher = Batcher(Echo(fails=lambda values: len(values) > 2), batch_tokens=9)
    assert await encode(batcher, *range(7)) == list(range(7))


async def test_the_waiting_pieces_of_a_caller_that_left_never_run():
    batcher = Batcher(tower := Echo(), batch_tokens=1)
    tower.go.clear()
    leaver = asyncio.create_task(encode(batcher, 1, 2, 3))
    await eventually(lambda: tower.batches)
    leaver.cancel()
    with pytest.raises(asyncio.CancelledError):
        await leaver
    tower.go.set()
    assert await encode(batcher, 4) == [4]
    assert tower.batches == [[1], [4]]


async def test_warming_waits_for_live_work_until_its_priority_is_raised():
    batcher, raised = Batcher(tower := Echo(), batch_tokens=2), Priority(is_live=False)
    tower.go.clear()
    tasks = [asyncio.create_task(encode(batcher, 1, 2, 3, priority=Priority(is_live=False)))]
    await eventually(lambda: tower.batches)
    tasks += map(asyncio.create_task, [encode(batcher, 4, priority=raised), encode(batcher, 5, 6)])
    await eventually(lambda: batcher.waiting == 3)
    raised.is_live = True
    tower.go.set()
    await asyncio.gather(*tasks)
    assert tower.batches == [[1, 2], [4, 5], [6], [3]]


async def test_live_work_gets_the_next_turn_to_decode_and_a_leaver_takes_none():
    slots, order = PrioritySemaphore(1), []

    async def work(name, is_live):
        async with slots.take(Priority(is_live=is_live)):
            order.append(name)

    async with slots.take(Priority()):
        waiters = [("warming", False), ("leaver", True), ("live", True)]
        tasks = [asyncio.create_task(work(*waiter)) for waiter in waiters]
        await asyncio.sleep(0)
        tasks[1].cancel()
    await asyncio.wait(tasks)
    assert order == ["live", "warming"]


async def test_a_device_that_stays_broken_ends_the_process(monkeypatch):
    def broken():
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")

    batcher, exits = Batcher(Echo(fails=lambda _: True), batch_tokens=4), []
    monkeypatch.setattr("os._exit", exits.append)
    for expected in ([], [1]):
        with pytest.raises(torch.OutOfMemoryError):
            await encode(batcher, 1)
        assert exits == expected
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "synchronize", broken)


async def test_a_bug_in_one_batch_fails_its_images_and_not_those_behind():
    def loses_a_result(pieces):
        return Echo()(pieces)[: 0 if len(pieces) == 2 else None]

    batcher = Batcher(loses_a_result, batch_tokens=2)
    results = await asyncio.gather(
        encode(batcher, 1, 2), encode(batcher, 3), return_exceptions=True
    )
    assert (type(results[0]), results[1]) == (ValueError, [3])
