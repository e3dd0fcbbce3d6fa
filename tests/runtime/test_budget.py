import asyncio
import random
from contextlib import suppress

import pytest

from mmstitch.errors import LimitExceededError, OverloadedError
from mmstitch.runtime.budget import Budget, Reservation


def test_take_refuses_the_excess_until_there_is_room():
    budget = Budget(10, "bytes", "flag")
    with budget.take(6, "a"), pytest.raises(OverloadedError, match="flag"), budget.take(5, "a"):
        pass
    with budget.take(10, "a"):
        assert budget.used == 10


def test_what_can_never_fit_is_a_client_error_and_not_overload():
    with (
        pytest.raises(LimitExceededError, match="11 bytes"),
        Budget(10, "bytes", "f").take(11, "a"),
    ):
        pass


async def test_a_large_waiter_is_not_overtaken_by_small_ones():
    budget, order = Budget(10, "bytes", "flag"), []

    async def use(amount):
        async with budget.wait(amount, "a"):
            order.append(amount)
            assert budget.used <= 10
            await asyncio.sleep(0)

    await asyncio.gather(*map(use, [6, 10, 1, 2]))
    assert (order, budget.used) == ([6, 10, 1, 2], 0)


def test_namespaces_that_all_want_more_come_to_equal_shares_and_stay_within_the_reserve():
    budget, choose = Budget(60, "slots", "flag"), random.Random(0)
    held = {name: [] for name in "abc"}

    def take_all(name):
        with suppress(OverloadedError):
            while True:
                reservation = Reservation(budget, name)
                reservation.grow(1)
                held[name].append(reservation)

    take_all("a")
    assert len(held["a"]) == 60
    for _ in range(3000):
        for name in choose.sample("abc", 3):
            take_all(name)
        assert budget.used <= 90
        choose.choice([own for own in held.values() if own]).pop().release()
    assert all(19 <= len(own) <= 21 for own in held.values())
