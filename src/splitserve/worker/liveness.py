"""A worker is live while its engine makes progress on its work, and its other ranks answer."""

import asyncio
import logging
from collections.abc import Callable

from splitserve.core.errors import WorkerError
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS, TICK_S, watch_for_stall
from splitserve.core.tasks import first_to_end
from splitserve.worker.context import WorkerContext
from splitserve.worker.cpu_share import CpuShare
from splitserve.worker.ranks.link import RankLink

logger = logging.getLogger(__name__)
_SLOW_FACTOR = 4  # a step is not overdue until it has taken so many times its prediction
_LEAST_WEIGHT = 1 / 50  # of time spent waiting for a core, so that even that has an end
_ASK_INTERVAL_S = 0.25


async def watch_engine(host: WorkerContext, timeout_s: float) -> None:
    """A step that is only waiting for its turn on a busy machine has not stalled."""
    share = CpuShare(host.info.rank_pids[1:])

    def weight() -> float:
        return max(share.measure(), _LEAST_WEIGHT)

    def allowed_s() -> float:
        return timeout_s + _SLOW_FACTOR * host.engine.predicted_step_ms() / 1e3

    await _watch(host, "its engine", host.engine.progress, allowed_s, weight)


async def watch_rank(host: WorkerContext, link: RankLink, timeout_s: float) -> None:
    """Steps would show a frozen rank too, but only once a request is waiting for it."""
    answers = 0

    async def keep_asking() -> None:
        nonlocal answers
        while True:
            link.status = await link.ask("status")
            answers += 1
            await asyncio.wait([lost], timeout=_ASK_INTERVAL_S)

    lost = asyncio.wrap_future(link.lost)
    watch = _watch(host, f"its rank {link.rank}", lambda: answers, lambda: timeout_s)
    await first_to_end(keep_asking(), watch)


async def _watch(
    host: WorkerContext,
    what: str,
    progress: Callable[[], object],
    allowed_s: Callable[[], float],
    weight: Callable[[], float] = lambda: 1,
) -> None:
    """Marks the host as stalled, so that routers move its streams. Raises if it stays so."""
    while True:
        await watch_for_stall(progress, allowed_s, weight)
        logger.warning("%s: %s has stalled", host.info.id, what)
        host.stalls += 1
        stalled_at, waited_s = progress(), 0.0
        while progress() == stalled_at:
            if waited_s > FATAL_TIMEOUTS * allowed_s():
                raise WorkerError(f"{what} has stopped making progress")
            await asyncio.sleep(TICK_S)
            waited_s += TICK_S * weight()
        host.stalls -= 1
