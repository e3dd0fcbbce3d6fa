import asyncio

from mmstitch.runtime.priority import Priority, PrioritySemaphore


async def test_namespaces_take_turns_however_many_waiters_each_has():
    slots, order = PrioritySemaphore(1), []

    async def work(namespace):
        async with slots.take(Priority(namespace=namespace)):
            order.append(namespace)
            await asyncio.sleep(0)

    await asyncio.gather(*map(work, "aaaaabbc"))
    assert "".join(order) == "abcabaaa"


async def test_the_spare_slot_goes_only_to_a_namespace_that_holds_none():
    slots, entered, leave = PrioritySemaphore(2, spare=1), [], asyncio.Event()

    async def work(namespace):
        async with slots.take(Priority(namespace=namespace)):
            entered.append(namespace)
            await leave.wait()

    everyone = asyncio.gather(*map(work, "aaabbc"))
    await asyncio.sleep(0.01)
    assert entered == ["a", "a", "b"]
    leave.set()
    await everyone
