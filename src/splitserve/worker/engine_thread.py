"""Runs the engine on a thread of its own, so that streams and transfers move during a step."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import ParamSpec

from splitserve.core.logged_step import LoggedStep
from splitserve.engine.engine import Engine, StepTimes, clock_ms
from splitserve.engine.sequence import Event, Failed, Reserved, Sequence
from splitserve.kv_transfer.tiers.stack import TierStack
from splitserve.worker.pool_pages import PoolPages

logger = logging.getLogger(__name__)
Arguments = ParamSpec("Arguments")
_LOGGED_STEPS = 4096


class EngineThread:
    """Its methods belong to the event loop. Only the thread touches `scheduler`, through `call`."""

    def __init__(
        self,
        engine: Engine,
        pages: PoolPages,
        tiers: TierStack,
        on_cache_change: Callable[[dict[bytes, bool]], None],
    ) -> None:
        assert engine.cost
        self.scheduler = engine.scheduler
        self.cost = engine.cost
        self.speculator = engine.speculator
        self.pages = pages
        self.ledger = engine.scheduler.pool.ledger()  # this and the counts: as of the last step
        self.running = 0
        self.stepping = False
        self.counters: defaultdict[str, float] = defaultdict(float)
        self.step_log = deque[LoggedStep](maxlen=_LOGGED_STEPS)
        self._rounds = 0
        self._began_ms = 0.0  # when the last step ended, or an idle spell
        self._engine = engine
        self._tiers = tiers
        self._on_cache_change = on_cache_change
        self._listeners: dict[Sequence, Callable[[Event], None]] = {}
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def waiting(self) -> int:
        return max(len(self._listeners) - self.running, 0)

    def progress(self) -> object:
        """It differs from one call to the next, unless a step has been under way since."""
        return self._rounds if self.stepping else object()

    def predicted_step_ms(self) -> float:
        plan = self._engine.plan
        return self.cost.predict_ms(*plan.work()) if plan else 0

    def submit(self, sequence: Sequence, listener: Callable[[Event], None]) -> None:
        self._listeners[sequence] = listener
        self.call(self.scheduler.add, sequence)

    def release(self, sequence: Sequence) -> None:
        """End a sequence, finished or not. Every `submit` needs one."""
        self.ignore(sequence)
        self.call(self.scheduler.finish, sequence)

    def ignore(self, sequence: Sequence) -> None:
        """It has no more events to give, and no longer counts as a request."""
        self._listeners.pop(sequence, None)

    def call(
        self,
        function: Callable[Arguments, object],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """Run a function on the engine's thread, between two steps."""
        self._calls.put(functools.partial(function, *args, **kwargs))

    async def ask(
        self,
        function: Callable[Arguments, object],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> None:
        """As `call`, and wait until it has run."""
        done = asyncio.Event()
        self.call(function, *args, **kwargs)
        self.call(self._loop.call_soon_threadsafe, done.set)
        await done.wait()

    async def stop(self, timeout_s: float) -> None:
        """A step that hangs is left behind."""
        self._calls.put(None)
        await asyncio.wait([self.ended], timeout=timeout_s + self.predicted_step_ms() / 1e3)

    def _run(self) -> None:
        try:
            while self._run_calls(wait=not self.stepping):
                self.stepping, self._rounds = True, self._rounds + 1
                # What admission decides must not wait for the step that follows it.
                times = self._engine.step(on_scheduled=self._publish)
                self._publish(times)
                if times:
                    self._log(times)
                self.pages.advance(self.scheduler.pool.touched)
                self.stepping = times is not None
            self._engine.close()
        except Exception as error:
            self._loop.call_soon_threadsafe(self.ended.set_exception, error)
        else:
            self._loop.call_soon_threadsafe(self.ended.set_result, None)

    def _run_calls(self, wait: bool) -> bool:
        while wait or not self._calls.empty():
            if (function := self._calls.get()) is None:
                return False
            if wait:
                self._began_ms, wait = clock_ms(), False
            function()
        return True

    def _log(self, times: StepTimes) -> None:
        began_ms, self._began_ms = self._began_ms, clock_ms()
        took_ms = self._began_ms - began_ms - times.draft_ms
        self.step_log.append(LoggedStep(time.time(), took_ms, *times.work))

    def _publish(self, times: StepTimes | None = None) -> None:
        scheduler = self.scheduler
        self.ledger, self.running = scheduler.pool.ledger(), len(scheduler.running)
        events, changes = scheduler.take_events(), scheduler.pool.take_changes()
        if self._tiers.tiers and (doomed := scheduler.pool.take_doomed(self._tiers.least_blocks)):
            self._tiers.demote(doomed)
        if events or changes or times:
            self._loop.call_soon_threadsafe(self._deliver, events, changes, times)

    def _deliver(
        self, events: list[Event], changes: dict[bytes, bool], times: StepTimes | None
    ) -> None:
        began_ms = clock_ms()
        for event in events:
            if listener := self._listeners.get(event.sequence):
                try:
                    listener(event)
                except Exception as error:
                    self._drop(listener, event, error)
            elif isinstance(event, Reserved):
                self.call(self.scheduler.release_fill, event)
        if changes:  # last, so that an error in it costs no token
            self._on_cache_change(changes)
        if times:
            counters = self.counters
            counters["steps"] += 1
            counters["step_tokens"] += times.tokens
            counters["step_prepare_seconds"] += times.prepare_ms / 1e3
            counters["step_draft_seconds"] += times.draft_ms / 1e3
            counters["step_forward_seconds"] += times.forward_ms / 1e3
            counters["step_sample_seconds"] += times.sample_ms / 1e3
            counters["step_update_seconds"] += times.update_ms / 1e3
            counters["step_send_seconds"] += (clock_ms() - began_ms) / 1e3

    def _drop(self, listener: Callable[[Event], None], event: Event, error: Exception) -> None:
        """A listener that has missed an event cannot go on. The step's other sequences can."""
        logger.error("a sequence's listener met an error", exc_info=error)
        self.release(event.sequence)
        if isinstance(event, Reserved):
            self.call(self.scheduler.release_fill, event)
        cause = f"an internal {type(error).__name__}"
        with contextlib.suppress(Exception):  # it is known to be broken
            listener(Failed(event.sequence, cause, is_server_fault=True))
