"""The engine on its own thread."""

import asyncio
from unittest import mock

from splitserve.engine.sequence import Cached, Sequence
from splitserve.engine.thread import EngineThread
from support.costs import SteadyCost
from support.hashing_device import BLOCK, make


async def test_a_lease_without_a_slot_is_told_once_another_has_computed_its_blocks():
    engine = make(16, seqs=1)
    engine.cost, engine.runner.close = SteadyCost(), lambda: None
    thread = EngineThread(engine, lambda changes: None, lambda touched: None)
    tokens, events = [1] * 3 * BLOCK, asyncio.Queue()
    first, waiting = (Sequence(tokens[:], len(tokens), None) for _ in range(2))
    waiting.hashes = thread.hash_prefix(tokens, salt="")
    thread.submit(first, lambda event: None)
    thread.watch_cache(waiting)
    thread.submit(waiting, events.put_nowait)
    assert await asyncio.wait_for(events.get(), 60) == Cached(waiting)
    assert waiting.admitted_ms is None and thread.is_cached(waiting.hashes)
    await thread.stop(60)


async def test_the_end_of_a_step_is_progress_since_its_allowance_ends_with_it():
    engine, seen = make(16, seqs=1), asyncio.Queue()
    engine.cost, engine.runner.close = SteadyCost(), lambda: None
    loop, sample = asyncio.get_running_loop(), engine.runner.sample

    def look(*_):
        loop.call_soon_threadsafe(seen.put_nowait, (thread.progress(), thread.predicted_step_ms()))

    engine.runner.sample = lambda sampling: look() or sample(sampling)
    thread = EngineThread(engine, lambda changes: None, after_step=look)
    thread.submit(Sequence([1] * BLOCK, BLOCK, None), lambda event: None)
    (during, during_ms), (after, after_ms) = [await seen.get() for _ in range(2)]
    await thread.stop(60)
    assert during_ms > after_ms == 0 and after != during


async def test_a_drafter_is_allowed_the_time_to_catch_up_and_the_step_after_it_is_not():
    engine, seen = make(16, seqs=1), asyncio.Queue()
    engine.cost, engine.runner.close = SteadyCost(), lambda: None
    loop, sample = asyncio.get_running_loop(), engine.runner.sample

    def look(*_):
        loop.call_soon_threadsafe(seen.put_nowait, (thread.progress(), thread.predicted_step_ms()))

    engine.speculator = mock.Mock(follow=look, **{"drafter.cost_ms.return_value": 9000})
    engine.runner.sample = lambda sampling: look() or sample(sampling)
    thread = EngineThread(engine, lambda changes: None, lambda touched: None)
    thread.submit(Sequence([1] * BLOCK, BLOCK, None), lambda event: None)
    (drafting, drafting_ms), (running, running_ms) = [await seen.get() for _ in range(2)]
    await thread.stop(60)
    assert drafting_ms == running_ms + 9000 and running != drafting
