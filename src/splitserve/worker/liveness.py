"""A worker is live while its engine makes progress on its work, and its other ranks answer."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from splitserve.core.errors import WorkerError
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS, TICK_S, watch_for_stall
from splitserve.core.tasks import first_to_end
from splitserve.worker.ranks.connection import RankConnection
from splitserve.worker.status import WorkerStatus

logger = logging.getLogger(__name__)
_SLOW_FACTOR = 4  # a step is not overdue until it has taken so many times its prediction
_LEAST_WEIGHT = 1 / 50  # of time spent waiting for a core, so that even that has an end
_ASK_INTERVAL_S = 0.25
_THREAD_NAMES = ("engine", "compute-")  # the step loop, and the CPU kernels' helpers


async def watch_engine(worker: WorkerStatus, timeout_s: float) -> None:
    """A step that is only waiting for its turn on a busy machine has not stalled."""
    share = CpuShare(worker.info.rank_pids[1:])

    def weight() -> float:
        return max(share.measure(), _LEAST_WEIGHT)

    def allowed_s() -> float:
        return timeout_s + _SLOW_FACTOR * worker.engine.predicted_step_ms() / 1e3

    await _watch(worker, "its engine", worker.engine.progress, allowed_s, weight)


async def watch_rank(worker: WorkerStatus, rank: RankConnection, timeout_s: float) -> None:
    """Steps would show a frozen rank too, but only once a request is waiting for it."""
    answers = 0

    async def keep_asking() -> None:
        nonlocal answers
        while True:
            rank.status = await rank.ask("status")
            answers += 1
            await asyncio.wait([lost], timeout=_ASK_INTERVAL_S)

    lost = asyncio.wrap_future(rank.lost)
    watch = _watch(worker, f"its rank {rank.rank}", lambda: answers, lambda: timeout_s)
    await first_to_end(keep_asking(), watch)


async def _watch(
    worker: WorkerStatus,
    what: str,
    progress: Callable[[], object],
    allowed_s: Callable[[], float],
    weight: Callable[[], float] = lambda: 1,
) -> None:
    """Marks the worker as stalled, so that routers move its streams. Raises if it stays so."""
    while True:
        await watch_for_stall(progress, allowed_s, weight)
        logger.warning("%s: %s has stalled", worker.info.id, what)
        worker.stalls += 1
        fatal_s = FATAL_TIMEOUTS * allowed_s()
        stalled_at, waited_s = progress(), 0.0
        while progress() == stalled_at:
            if waited_s > fatal_s:
                raise WorkerError(f"{what} has stopped making progress")
            await asyncio.sleep(TICK_S)
            waited_s += TICK_S * weight()
        worker.stalls -= 1


class CpuShare:
    """Tells how much of a core the engine gets, so that a busy machine is not taken for a hang."""

    def __init__(self, other_ranks: Sequence[int]) -> None:
        """Of the other ranks, given by process id, it looks at the main threads."""
        self._other_ranks = list(other_ranks)
        self._used_s: dict[int, float] = {}
        self._measured_s = time.monotonic()

    def measure(self) -> float:
        """Since the last call, the least share among the threads that want a core now.

        It is 1 if none wants one: a thread that sleeps is not kept from its work by the machine.
        """
        own = (t.native_id for t in threading.enumerate() if t.name.startswith(_THREAD_NAMES))
        now_s, shares = time.monotonic(), [1.0]
        for thread_id in filter(None, (*own, *self._other_ranks)):
            is_runnable, used_s = _read_thread(thread_id)
            if is_runnable and thread_id in self._used_s:
                shares.append((used_s - self._used_s[thread_id]) / (now_s - self._measured_s))
            self._used_s[thread_id] = used_s
        self._measured_s = now_s
        return min(shares)


def _read_thread(thread_id: int) -> tuple[bool, float]:
    """Whether it is running or waiting for a core, and its CPU time. psutil lacks the former."""
    try:
        text = Path(f"/proc/{thread_id}/task/{thread_id}/stat").read_text()
    except OSError:  # it has ended, or this is not Linux
        return False, 0
    state, *numbers = text.rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, numbers[10:12])
    return state == "R", (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")
