"""A worker is live while its engine makes progress on whatever work it has."""

import asyncio
import logging

from splitserve.errors import WorkerError
from splitserve.standstill import FATAL_TIMEOUTS, standstill
from splitserve.worker.host import Host

logger = logging.getLogger(__name__)
_SLOW_FACTOR = 4  # a step is not overdue until it has taken so many times its prediction


async def watch_engine(host: Host, timeout_s: float) -> None:
    """Marks the host as stalled, so that routers move its streams. Raises if it stays so."""
    engine = host.engine

    def allowed_s() -> float:
        return timeout_s + _SLOW_FACTOR * engine.predicted_step_ms() / 1e3

    while True:
        await standstill(engine.progress, allowed_s)
        logger.warning("%s: its engine has stalled", host.info.id)
        host.is_stalled, stalled_at, waited_s = True, engine.progress(), 0.0
        while engine.progress() == stalled_at:
            if waited_s > FATAL_TIMEOUTS * allowed_s():
                raise WorkerError("its engine has stopped making progress")
            waited_s += await asyncio.sleep(0.25, 0.25)
        host.is_stalled = False
