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

from splitserve.core.logged_step import LoggedStep
from splitserve.engine.engine import Engine, StepTimes, clock_ms
from splitserve.engine.kv_cache import CacheChanges
from splitserve.engine.port import Arguments, EnginePort, Listener
from splitserve.engine.sequence import Cached, Event, Failed, Sequence

logger = logging.getLogger(__name__)
_LOGGED_STEPS = 4096


class EngineThread(EnginePort):
    """Its public methods belong to the event loop, where listeners are called too."""

    def __init__(
        self,
        engine: Engine,
        on_cache_change: Callable[[CacheChanges], None],
        after_step: Callable[[int], None],
    ) -> None:
        """`after_step` is called on the thread, with how many blocks have ever been used."""
        super().__init__(engine.scheduler)
        assert engine.cost
        self.cost = engine.cost
        self.speculator = engine.speculator
        self.ledger = self._cache.pool.ledger()  # as of the last step, as is `running`
        self.running = 0
        self.stepping = False
        self.counters: defaultdict[str, float] = defaultdict(float)
        self.step_log = deque[LoggedStep](maxlen=_LOGGED_STEPS)
        self._engine = engine
        self._on_cache_change = on_cache_change
        self._after_step = after_step
        self._rounds = 0
        self._began_ms = 0.0  # when the last step ended, or an idle spell
        self._watched: set[Sequence] = set()
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        threading.Thread(target=self._run, name="engine", daemon=True).start()

    @property
    def waiting(self) -> int:
        return max(len(self._listeners) - self.running, 0)

    @property
    def nan_failures(self) -> int:
        return self._scheduler.results.nan_failures

    def progress(self) -> object:
        """It differs from one call to the next, unless a step has been under way since.

        It changes when `predicted_step_ms` does, so a long step never meets another's deadline.
        """
        stage = self._engine.awaited is None, self._engine.is_drafting
        return (self._rounds, stage) if self.stepping else object()

    def predicted_step_ms(self) -> float:
        """A drafter may have a whole step's tokens to catch up on."""
        awaited = self._engine.awaited
        step_ms = self.cost.predict_ms(*awaited.work()) if awaited else 0
        if self.speculator and self._engine.is_drafting:
            return step_ms + self.speculator.drafter.cost_ms(self.limits.max_num_batched_tokens)
        return step_ms

    def is_cached(self, hashes: list[bytes]) -> bool:
        """The last block is mostly the last to come, so it is looked at first."""
        has_last = bool(hashes) and hashes[-1] in self._cache.pool.entries
        return has_last and self.count_cached(hashes) == len(hashes)

    def watch_cache(self, sequence: Sequence) -> None:
        """Its listener gets `Cached` if all of its `hashes` are cached before it is admitted."""
        self._watched.add(sequence)

    def ignore(self, sequence: Sequence) -> None:
        super().ignore(sequence)
        self._watched.discard(sequence)

    def after_orders(self, callback: Callable[[], object]) -> None:
        """Call back on the event loop, once the orders that were given so far have been run."""
        self._call(self._loop.call_soon_threadsafe, callback)

    async def wait_for_orders(self) -> None:
        done = asyncio.Event()
        self.after_orders(done.set)
        await done.wait()

    async def stop(self, timeout_s: float) -> None:
        """A step that hangs is left behind."""
        self._calls.put(None)
        await asyncio.wait([self.ended], timeout=timeout_s + self.predicted_step_ms() / 1e3)

    def _call(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        self._calls.put(functools.partial(function, *arguments))

    # On the engine's thread

    def _run(self) -> None:
        try:
            while self._run_calls(wait=not self.stepping):
                self.stepping = True
                self._rounds += 1
                # What admission decides must not wait for the step that follows it.
                times = self._engine.step(on_scheduled=self._publish)
                self._publish(times)
                if times:
                    self._log(times)
                self._after_step(self._cache.pool.touched)
                self.stepping = times is not None
            self._engine.close()
        except Exception as error:
            self._loop.call_soon_threadsafe(self.ended.set_exception, error)
        else:
            self._loop.call_soon_threadsafe(self.ended.set_result, None)

    def _run_calls(self, wait: bool) -> bool:
        """False once it has been told to stop."""
        while wait or not self._calls.empty():
            function = self._calls.get()
            if function is None:
                return False
            if wait:
                self._began_ms = clock_ms()
                wait = False
            function()
        return True

    def _log(self, times: StepTimes) -> None:
        now_ms = clock_ms()
        took_ms = now_ms - self._began_ms - times.draft_ms
        self._began_ms = now_ms
        self.step_log.append(LoggedStep(time.time(), took_ms, *times.work))

    def _publish(self, times: StepTimes | None = None) -> None:
        self.ledger = self._cache.pool.ledger()
        self.running = len(self._scheduler.running)
        events = self._scheduler.take_events()
        changes = self._cache.take_changes()
        self._cache.offload()
        if events or any(changes) or times:
            self._loop.call_soon_threadsafe(self._receive, events, changes, times)

    # On the event loop

    def _receive(self, events: list[Event], changes: CacheChanges, times: StepTimes | None) -> None:
        began_ms = clock_ms()
        if changes.held and self._watched:
            events += self._take_cached()
        for event in events:
            listener = self._listeners.get(event.sequence)
            if not listener:
                self._discard(event)
                continue
            try:
                listener(event)
            except Exception as error:
                self._drop(listener, event, error)
        if any(changes):  # last, so that an error in it costs no token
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

    def _take_cached(self) -> list[Cached]:
        waiting = {sequence for sequence in self._watched if sequence.admitted_ms is None}
        cached = {sequence for sequence in waiting if self.is_cached(sequence.hashes)}
        self._watched = waiting - cached
        return [Cached(sequence) for sequence in cached]

    def _drop(self, listener: Listener, event: Event, error: Exception) -> None:
        """A listener that has missed an event cannot go on. The step's other sequences can."""
        logger.error("a sequence's listener met an error", exc_info=error)
        self.release(event.sequence)
        self._discard(event)
        cause = f"an internal {type(error).__name__}"
        with contextlib.suppress(Exception):  # it is known to be broken
            listener(Failed(event.sequence, cause, is_server_fault=True))
