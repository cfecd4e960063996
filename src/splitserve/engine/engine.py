"""One step: schedule, run, update."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.costs import StepCost
from splitserve.engine.batch import Batch
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.runner import Runner
from splitserve.engine.sampling_builder import build_sampling
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.speculation.speculator import Speculator
from splitserve.engine.step import SchedulerOutput, StepWork


@dataclass(frozen=True, slots=True)
class StepTimes:
    tokens: int
    prepare_ms: float
    draft_ms: float
    forward_ms: float
    sample_ms: float
    update_ms: float
    work: StepWork


class _Launched(NamedTuple):
    scheduled: SchedulerOutput
    batch: Batch
    prepare_ms: float
    draft_ms: float


def clock_ms() -> float:
    return time.monotonic() * 1e3


class Engine:
    """Sequences go in and events come out through `scheduler`. It has no thread of its own."""

    def __init__(self, runner: Runner, scheduler: Scheduler, cost: StepCost | None = None) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.cost = cost  # every step corrects it
        self.speculator: Speculator | None = None
        self.awaited: SchedulerOutput | None = None  # the oldest step in flight
        self.is_drafting = False
        self._ahead: _Launched | None = None

    def step(self, on_scheduled: Callable[[], None] = lambda: None) -> StepTimes | None:
        """Finish one step, or return None if nothing can run.

        A runner that overlaps is given the next step before this one is awaited, unless there
        is speculation: a draft needs the token before it.
        """
        began_ms = clock_ms()
        speculator = self.speculator
        launched = self._ahead or self._launch(on_scheduled, may_draft=True)
        if not launched:
            return None
        scheduled, batch, prepare_ms, draft_ms = launched
        self.awaited = scheduled
        launched_ms = clock_ms()
        sampling = build_sampling(scheduled, batch, self.scheduler.results.fail)
        prepare_ms += clock_ms() - launched_ms
        wait = self.runner.sample(sampling)
        overlaps = self.runner.overlaps and not (speculator and speculator.is_active(scheduled))
        self._ahead = self._launch(on_scheduled, may_draft=False) if overlaps else None
        result = wait()
        self.awaited = None
        ran_ms = clock_ms()
        self.scheduler.update(result.samples, result.scores, result.faults)
        if speculator:
            speculator.learn(scheduled)
        work = scheduled.work()
        if self.cost:
            self.cost.observe(took_ms=clock_ms() - began_ms - draft_ms, **work._asdict())
        device_ms = result.forward_ms, result.sample_ms
        update_ms = clock_ms() - ran_ms
        return StepTimes(len(batch.token_ids), prepare_ms, draft_ms, *device_ms, update_ms, work)

    def close(self) -> None:
        self.runner.close()
        if self.speculator:
            self.speculator.drafter.close()

    def _launch(self, on_scheduled: Callable[[], None], may_draft: bool) -> _Launched | None:
        began_ms, draft_ms = clock_ms(), 0.0
        scheduled = self.scheduler.schedule(began_ms)
        if scheduled is None:
            return None
        self.awaited = self.awaited or scheduled
        if self.speculator:
            scheduled_ms = clock_ms()
            self.is_drafting = True
            self.speculator.follow(scheduled)
            if may_draft:
                self.speculator.add_drafts(scheduled)
            self.is_drafting = False
            draft_ms = clock_ms() - scheduled_ms
        batch = build_batch(scheduled, self.scheduler.cache.block_size)
        prepare_ms = clock_ms() - began_ms - draft_ms
        on_scheduled()
        self.runner.launch(batch)
        return _Launched(scheduled, batch, prepare_ms, draft_ms)
