import asyncio

from splitserve.router.workers.wake_queue import WakeQueue


async def test_a_few_streams_wake_at_once_and_the_rest_in_turn_in_later_rounds():
    queue, streams = WakeQueue(), [asyncio.Event() for _ in range(10)]
    for stream in streams + streams[4:]:
        queue.wake(stream)
    for woken in (4, 8, 10):
        assert [stream.is_set() for stream in streams] == [True] * woken + [False] * (10 - woken)
        await asyncio.sleep(0)
    queue.wake(late := asyncio.Event())
    assert late.is_set()
