import asyncio

from mmstitch.cache.breaker import Breaker


async def test_a_server_that_answers_probes_and_fails_again_rests_longer_each_time(monkeypatch):
    rests, sleep = [], asyncio.sleep

    async def counting(seconds):
        rests[-1] += seconds
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", counting)
    breaker = Breaker()
    for _ in range(6):
        rests.append(0)
        breaker.trip("server", "slow", lambda: sleep(0))
        assert (breaker.cause("server"), breaker.cause("another")) == ("slow", None)
        while breaker.cause("server"):
            await sleep(0)
    assert rests == [0.25, 1.25, 4.25, 13.25, 30.25, 30.25]
