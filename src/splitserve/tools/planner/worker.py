"""A worker in virtual time: the engine's own scheduler and KV cache, with a cost for a model."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

import simpy

from splitserve.engine.eviction import EvictionPolicy
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.port import Arguments, EnginePort
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Sequence, Token
from splitserve.engine.step import SchedulerLimits, SchedulerOutput
from splitserve.router.placement.facts import Worker

Process = Generator[simpy.Event, Any, None]
_REPORT_INTERVAL_MS = 250
_TICK = 0.002  # of a step: a wait that neighbours have slowed is repeated until less is left


class WorkClock:
    """The time that busy workers get, where they slow each other down by sharing a machine."""

    def __init__(self, env: simpy.Environment, contention: float, workers: int) -> None:
        """With all the others at work, a step takes `contention` of its time longer."""
        self._env = env
        self._slowing = contention / max(workers - 1, 1)
        self._busy = 0
        self._pace = 1.0
        self._lost_ms = self._since_ms = 0.0

    def now_ms(self) -> float:
        now_ms = self._env.now
        return now_ms - self._lost_ms - (now_ms - self._since_ms) * (1 - self._pace)

    def count_busy(self, change: int) -> None:
        self._lost_ms, self._since_ms = self._env.now - self.now_ms(), self._env.now
        self._busy += change
        self._pace = 1 / (1 + self._slowing * max(self._busy - 1, 0))


class VirtualWorker(EnginePort):
    """Of a sequence's tokens, its listener hears of the first and the last only."""

    def __init__(
        self,
        env: simpy.Environment,
        clock: WorkClock,
        facts: Worker,
        limits: SchedulerLimits,
        jumps: bool,
    ) -> None:
        """With `jumps`, a run of steps in which nothing but lengths change is taken as one."""
        growth = facts.cost.growth(facts.block_size, limits.max_num_batched_tokens)
        cache = KVCache(facts.total_blocks, facts.layout, policy=EvictionPolicy(growth))
        super().__init__(Scheduler(cache, limits, facts.cost))
        self.facts = facts
        self.tally = Counter[str]()  # of what routers and the directory would hear from it
        self.worked_until_ms = 0.0
        self.most_running = 0
        self._env = env
        self._clock = clock
        self._jumps = jumps
        self._calls: list[Callable[[], object]] = []
        self._called = env.event()
        self._report_due_ms = 0.0
        env.process(self._run())

    def _call(self, function: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
        if not self._calls:
            self._called.succeed()
        self._calls.append(functools.partial(function, *arguments))

    def _run(self) -> Process:
        while True:
            yield self._called
            self._clock.count_busy(1)
            while scheduled := self._schedule():
                yield from self._step(scheduled)
            self._clock.count_busy(-1)
            self._report()

    def _schedule(self) -> SchedulerOutput | None:
        if self._calls:
            calls, self._calls = self._calls, []
            self._called = self._env.event()
            for call in calls:
                call()
        scheduled = self._scheduler.schedule(self._env.now)
        self.most_running = max(self.most_running, len(self._scheduler.running))
        self._publish()
        return scheduled

    def _step(self, scheduled: SchedulerOutput) -> Process:
        cost, began_ms, work = self.facts.cost, self._clock.now_ms(), scheduled.work()
        first_ms = cost.predict_ms(*work)
        steps = 1 if work.prompt_tokens else self._steady_steps(scheduled)
        growth_ms = 0.0  # each step attends to one more token for each stream
        if steps > 1:
            growth_ms = cost.predict_ms(work.tokens, work.attended_tokens + work.tokens) - first_ms

        def end_ms(count: int) -> float:
            return began_ms + count * (first_ms + growth_ms * (count - 1) / 2)

        self.worked_until_ms = self._env.now + end_ms(steps) - began_ms
        while (left_ms := end_ms(steps) - self._clock.now_ms()) > _TICK * first_ms:
            if steps == 1 or self._calls:
                yield self._env.timeout(left_ms)
                continue
            yield self._env.timeout(left_ms) | self._called
            if self._calls:
                steps = bisect.bisect_left(range(steps), self._clock.now_ms(), 1, key=end_ms)
        if steps > 1:
            self._skip(scheduled, steps - 1)
        self._scheduler.update([0] * work.tokens, {})
        self.worked_until_ms = self._env.now
        self.tally["messages"] += steps if work.tokens else 0
        self.tally["output_tokens"] += steps * work.tokens
        self._publish()
        if self._env.now >= self._report_due_ms:
            self._report()

    def _steady_steps(self, scheduled: SchedulerOutput) -> int:
        """This one, and those like it until a stream ends or the pool may be full."""
        if not self._jumps:
            return 1
        layout, steps = self.facts.layout, 2**31
        # A stream takes a block of each table at every boundary, and may have a snapshot under way.
        share = max(self._cache.available_blocks // len(scheduled.chunks) - layout.state_blocks, 0)
        tables = sum(group.kind != "state" for group in layout.groups)
        room = 1 + share // tables * layout.block_size
        for sequence, start, end, _ in scheduled.chunks:
            if not sequence.params or start < sequence.prompt_tokens:
                return 1
            left = sequence.prompt_tokens + sequence.params.max_tokens - end
            steps = min(steps, left, room + sequence.capacity - end)
        return steps

    def _skip(self, scheduled: SchedulerOutput, steps: int) -> None:
        """Turn the step into the one that comes so many steps later."""
        for index, (sequence, start, end, samples) in enumerate(scheduled.chunks):
            if self.facts.layout.keeps_all:
                self._advance(sequence, steps)
            else:
                self._advance_by_blocks(sequence, sequence.computed + steps)
            scheduled.chunks[index] = sequence, start + steps, end + steps, samples

    def _advance(self, sequence: Sequence, steps: int) -> None:
        self._cache.grow(sequence, sequence.computed + steps)
        sequence.tokens += [0] * steps
        sequence.computed += steps

    def _advance_by_blocks(self, sequence: Sequence, end: int) -> None:
        """The cache sees each boundary, where a window moves on and a state may get a snapshot."""
        cache, size = self._cache, self.facts.block_size
        while (start := sequence.computed) < end:
            if start >= sequence.next_commit:
                cache.commit(sequence, start)
            self._advance(sequence, min(size - start % size, end - start))
            passed = SchedulerOutput([(sequence, start, sequence.computed, 1)])
            cache.begin_step(passed)
            cache.end_step(cache.in_flight.pop())

    def _publish(self) -> None:
        for event in self._scheduler.take_events():
            sequence = event.sequence
            is_between = isinstance(event, Token) and not event.finish_reason
            if is_between and len(sequence.tokens) > sequence.prompt_tokens + 1:
                continue
            listener = self._listeners.get(sequence, self._discard)
            listener(event)
        if changes := self._cache.take_changes().held:
            self.tally["block_changes"] += len(changes)

    def _report(self) -> None:
        facts, ledger, limits = self.facts, self._cache.pool.ledger(), self.limits
        facts.free_blocks = ledger.free
        facts.used_blocks = ledger.in_use
        facts.spare_blocks = ledger.spare
        facts.max_num_seqs = limits.max_num_seqs
        facts.chunk_tokens = limits.max_num_batched_tokens
        facts.chunk_tokens_beside_decode = limits.max_prefill_beside_decode
        self._report_due_ms = self._env.now + _REPORT_INTERVAL_MS
