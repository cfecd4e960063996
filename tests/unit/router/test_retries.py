"""The retry budget, on workers that are no more than their fates."""

import asyncio
import math
import time
from types import SimpleNamespace

import pytest

from splitserve.core.errors import UnavailableError
from splitserve.core.tenancy import Tenancy
from splitserve.router.routing.retries import Retries, Suspects
from splitserve.router.workers.fate import Fate
from support.waiting import until


class FakeRegistry:
    closed, timeout_s = False, 3

    def __init__(self):
        self.suspects = Suspects(self)
        self._changed = asyncio.Event()

    async def next_change(self):
        await self._changed.wait()

    def bury(self, connection):
        connection.fate.note_gone()
        self._changed.set()
        self._changed = asyncio.Event()


def retries_of(prompt):
    return Retries(SimpleNamespace(prompt_ids=prompt, context=SimpleNamespace(tenancy=Tenancy())))


def lose(*answers):
    """The worker of their tries goes missing."""
    connection = SimpleNamespace(
        fate=Fate("w", "boot"), alive=False, has_failed=False, due_s=math.inf
    )
    connection.fate.note_loss()
    for retries in answers:
        retries.note_loss(SimpleNamespace(started=True), connection, "was lost")
        retries.end_try()
    return connection


async def test_equal_requests_on_their_last_try_cost_one_worker_and_hold_up_no_other():
    registry, lost = FakeRegistry(), []
    culprits, innocent = [retries_of([1]) for _ in range(8)], retries_of([2])
    for is_first in (True, False):
        for retries in (*culprits, innocent):
            await retries.begin_try(registry.suspects, is_first)
        registry.bury(lose(*culprits, innocent))

    async def crash_workers(retries):
        with pytest.raises(UnavailableError, match="given up"):
            while True:
                await retries.begin_try(registry.suspects, False)
                await asyncio.sleep(0)
                lost.append(lose(retries))
                await asyncio.sleep(0)

    async with asyncio.timeout(10):
        tries = asyncio.gather(*map(crash_workers, culprits))
        await until(lambda: lost)
        await innocent.begin_try(registry.suspects, False)  # while the others await news
        innocent.note_tokens(1, is_last=True)
        assert len(lost) == 1
        registry.bury(lost[0])
        await tries
    assert len(lost) == 1 and not registry.suspects.last_try.locked()


async def test_tries_that_bring_no_token_have_an_end_but_ban_nothing():
    suspects, retries = FakeRegistry().suspects, retries_of([1])

    async def lose_tries(count):
        for _ in range(count):
            await retries.begin_try(suspects, False)
            lose(retries).fate.note_answer("boot", is_stalled=False)

    await lose_tries(99)
    retries.note_tokens(1, is_last=False)
    await lose_tries(100)
    with pytest.raises(UnavailableError, match="100 tries in a row"):
        await lose_tries(1)
    await retries_of([1]).begin_try(suspects, True)


async def test_an_answer_waits_for_as_long_as_its_workers_say_that_they_are_stalled():
    registry, retries = FakeRegistry(), retries_of([1])
    connections = [lose(retries) for _ in range(3)]
    for connection in connections:
        connection.fate.lost_s = time.monotonic() - 600
        connection.fate.note_answer("boot", is_stalled=True)
    fourth = asyncio.create_task(retries.begin_try(registry.suspects, False))
    await asyncio.sleep(0)
    for connection in connections:
        registry.bury(connection)
    with pytest.raises(UnavailableError, match="given up"):
        await fourth
