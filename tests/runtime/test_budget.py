import asyncio

import pytest

from mmstitch.errors import LimitExceededError, OverloadedError
from mmstitch.runtime.budget import Budget


def test_take_refuses_the_excess_until_there_is_room():
    budget = Budget(10, "bytes", "flag")
    with budget.take(6), pytest.raises(OverloadedError, match="flag"), budget.take(5):
        pass
    with budget.take(10):
        assert budget.used == 10


def test_what_can_never_fit_is_a_client_error_and_not_overload():
    with pytest.raises(LimitExceededError, match="11 bytes"), Budget(10, "bytes", "f").take(11):
        pass


async def test_a_large_waiter_is_not_overtaken_by_small_ones():
    budget, order = Budget(10, "bytes", "flag"), []

    async def use(amount):
        async with budget.wait(amount):
            order.append(amount)
            assert budget.used <= 10
            await asyncio.sleep(0)

    await asyncio.gather(*map(use, [6, 10, 1, 2]))
    assert (order, budget.used) == ([6, 10, 1, 2], 0)
