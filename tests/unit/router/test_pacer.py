import asyncio
import itertools

import pytest

from splitserve.router.workers.pacer import Pacer


@pytest.mark.parametrize(
    ("streams", "busy_share", "held"), [(256, 1.0, True), (256, 0.3, False), (4, 1.0, False)]
)
async def test_only_a_busy_router_holds_streams_and_then_only_many(
    monkeypatch, streams, busy_share, held
):
    class Clock:
        now_s = 100.0
        monotonic = staticmethod(lambda: Clock.now_s)
        thread_time = staticmethod(lambda: Clock.now_s * busy_share)

    monkeypatch.setattr("splitserve.router.workers.pacer.time", Clock)
    pacer, events = Pacer(), [asyncio.Event() for _ in range(streams)]
    pacer.release()
    Clock.now_s += 0.01
    pacer.held.update(zip(events, itertools.repeat(None)))
    pacer.release()
    assert {event.is_set() for event in events} == {not held}
    await asyncio.wait_for(asyncio.gather(*(event.wait() for event in events)), 30)
