"""A worker in virtual time: the engine's own scheduler and pool, with a cost for a model."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

import simpy

from splitserve.engine.block_pool import BlockPool
from splitserve.engine.plan import SchedulerLimits, SchedulerOutput
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import Reserved, Sequence, Token
from splitserve.router.routing.placement.facts import Worker
from splitserve.tools.planner.work_clock import WorkClock

Process = Generator[simpy.Event, Any, None]
_REPORT_INTERVAL_MS = 250
_TICK = 0.002  # of a step: a wait that neighbours have slowed is repeated until less is left


class VirtualWorker:
    def __init__(
        self,
        env: simpy.Environment,
        clock: WorkClock,
        facts: Worker,
        profile: SchedulerLimits,
        jumps: bool,
    ) -> None:
        """With `jumps`, a run of steps in which nothing but lengths change is taken as one."""
        self.facts = facts
        growth = facts.cost.growth(facts.block_size, profile.max_num_batched_tokens)
        self.pool = BlockPool(facts.total_blocks, growth)
        self.scheduler = Scheduler(self.pool, profile, facts.block_size, b"")
        self.tally = Counter[str]()  # of what routers and the directory would hear from it
        self.worked_until_ms = 0.0
        self.most_running = 0
        self._env, self._clock, self._jumps = env, clock, jumps
        self._mailboxes: dict[Sequence, simpy.Store] = {}
        self._calls: list[Callable[[], object]] = []
        self._called = env.event()
        self._report_due_ms = 0.0
        env.process(self._run())

    def submit(self, sequence: Sequence) -> simpy.Store:
        """Its events, of the tokens only the first and the last. Every one needs a `release`."""
        self.call(self.scheduler.add, sequence)
        return self._mailboxes.setdefault(sequence, simpy.Store(self._env))

    def release(self, sequence: Sequence) -> None:
        del self._mailboxes[sequence]
        if not sequence.params:
            self.call(self.scheduler.finish, sequence)

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Between two steps."""
        if not self._calls:
            self._called.succeed()
        self._calls.append(functools.partial(function, *arguments))

    def _run(self) -> Process:
        while True:
            yield self._called
            self._clock.count_busy(1)
            while plan := self._schedule():
                yield from self._step(plan)
            self._clock.count_busy(-1)
            self._report()

    def _schedule(self) -> SchedulerOutput | None:
        if self._calls:
            calls, self._calls, self._called = self._calls, [], self._env.event()
            for call in calls:
                call()
        plan = self.scheduler.schedule(self._env.now)
        self.most_running = max(self.most_running, len(self.scheduler.running))
        self._publish()
        return plan

    def _step(self, plan: SchedulerOutput) -> Process:
        cost, began_ms, work = self.facts.cost, self._clock.now_ms(), plan.work()
        first_ms, steps = cost.predict_ms(*work), 1 if work[2] else self._steady_steps(plan)
        growth_ms = cost.predict_ms(work[0], work[1] + work[0]) - first_ms if steps > 1 else 0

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
            self._skip(plan, steps - 1)
        self.scheduler.update([0] * work[0], {})
        self.worked_until_ms = self._env.now
        self.tally["messages"] += steps if work[0] else 0
        self.tally["output_tokens"] += steps * work[0]
        self._publish()
        if self._env.now >= self._report_due_ms:
            self._report()

    def _steady_steps(self, plan: SchedulerOutput) -> int:
        """This one, and those like it until a stream ends or the pool may be full."""
        if not self._jumps:
            return 1
        size, steps = self.facts.block_size, 2**31
        room = 1 + self.pool.available // len(plan.chunks) * size
        for sequence, start, end, _ in plan.chunks:
            if not sequence.params or start < sequence.prompt_tokens:
                return 1
            left = sequence.prompt_tokens + sequence.params.max_tokens - end
            steps = min(steps, left, room + len(sequence.blocks) * size - end)
        return steps

    def _skip(self, plan: SchedulerOutput, steps: int) -> None:
        """Turn the plan into the one that comes so many steps later."""
        for index, (sequence, start, end, samples) in enumerate(plan.chunks):
            self.scheduler.make_room(sequence, steps)
            sequence.tokens += [0] * steps
            sequence.computed += steps
            plan.chunks[index] = sequence, start + steps, end + steps, samples

    def _publish(self) -> None:
        for event in self.scheduler.take_events():
            sequence = event.sequence
            is_between = isinstance(event, Token) and not event.finish_reason
            if is_between and len(sequence.tokens) > sequence.prompt_tokens + 1:
                continue
            if mailbox := self._mailboxes.get(sequence):
                mailbox.put(event)
            elif isinstance(event, Reserved):
                self.call(self.scheduler.release_fill, event)
        if changes := self.pool.take_changes():
            self.tally["block_changes"] += len(changes)

    def _report(self) -> None:
        facts, ledger = self.facts, self.pool.ledger()
        facts.free_blocks, facts.used_blocks = ledger.free, ledger.in_use
        facts.spare_blocks, profile = self.pool.spare, self.scheduler.profile
        facts.max_num_seqs, facts.chunk_tokens = (
            profile.max_num_seqs,
            profile.max_num_batched_tokens,
        )
        facts.chunk_tokens_beside_decode = profile.max_prefill_beside_decode
        self._report_due_ms = self._env.now + _REPORT_INTERVAL_MS
