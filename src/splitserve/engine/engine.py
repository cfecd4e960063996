"""One step: schedule, run, update."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.costs import StepCost
from splitserve.engine.batch import Batch
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.plan import SchedulerOutput, StepWork
from splitserve.engine.runner import Runner
from splitserve.engine.sampling_builder import build_sampling
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.speculation.speculator import Speculator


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
    plan: SchedulerOutput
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
        self.plan: SchedulerOutput | None = None  # of the step that is being awaited
        self._ahead: _Launched | None = None

    def step(self, on_scheduled: Callable[[], None] = lambda: None) -> StepTimes | None:
        """Finish one step, or return None if nothing can run.

        A runner that overlaps is given the next step before this one is awaited, unless there
        is speculation: a draft needs the token before it.
        """
        began_ms, speculator = clock_ms(), self.speculator
        if not (launched := self._ahead or self._launch(on_scheduled, speculator)):
            return None
        plan, batch, prepare_ms, draft_ms = launched
        self.plan, launched_ms = plan, clock_ms()
        sampling = build_sampling(plan, batch, self.scheduler.fail)
        prepare_ms += clock_ms() - launched_ms
        wait = self.runner.sample(sampling)
        overlaps = self.runner.overlaps and not (speculator and speculator.is_active(plan))
        self._ahead = self._launch(on_scheduled, None) if overlaps else None
        result = wait()
        self.plan, ran_ms = None, clock_ms()
        self.scheduler.update(result.samples, result.scores, result.faults)
        if speculator:
            speculator.learn(plan)
        work = plan.work()
        if self.cost:
            self.cost.observe(took_ms=clock_ms() - began_ms - draft_ms, **work._asdict())
        device_ms = result.forward_ms, result.sample_ms
        update_ms = clock_ms() - ran_ms
        return StepTimes(len(batch.token_ids), prepare_ms, draft_ms, *device_ms, update_ms, work)

    def close(self) -> None:
        self.runner.close()
        if self.speculator:
            self.speculator.drafter.close()

    def _launch(
        self, on_scheduled: Callable[[], None], speculator: Speculator | None
    ) -> _Launched | None:
        began_ms, draft_ms = clock_ms(), 0.0
        if (plan := self.scheduler.schedule(began_ms)) is None:
            return None
        self.plan = self.plan or plan
        if speculator:
            planned_ms = clock_ms()
            speculator.add_drafts(plan)
            draft_ms = clock_ms() - planned_ms
        batch = build_batch(plan, self.scheduler.block_size)
        prepare_ms = clock_ms() - began_ms - draft_ms
        on_scheduled()
        self.runner.launch(batch)
        return _Launched(plan, batch, prepare_ms, draft_ms)
