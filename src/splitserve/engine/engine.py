"""One step: schedule, run, update."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.engine.batch_builder import build_batch
from splitserve.engine.runner import Runner, StepResult
from splitserve.engine.scheduler import Scheduler


@dataclass(frozen=True, slots=True)
class StepTimes:
    tokens: int
    prepare_ms: float
    forward_ms: float
    sample_ms: float
    update_ms: float


def clock_ms() -> float:
    return time.monotonic() * 1e3


class Engine:
    """Sequences go in and events come out through `scheduler`. It has no thread of its own."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self._launched: deque[tuple[Callable[[], StepResult], int, float]] = deque()

    def step(self, on_scheduled: Callable[[], None] = lambda: None) -> StepTimes | None:
        """Finish one step, or return None if nothing can run.

        A runner that overlaps is given the next step before this one is awaited.
        """
        while len(self._launched) <= self.runner.overlaps:
            began_ms = clock_ms()
            if (plan := self.scheduler.schedule(began_ms)) is None:
                break
            batch = build_batch(plan, self.scheduler.block_size)
            prepare_ms = clock_ms() - began_ms
            on_scheduled()
            self._launched.append((self.runner.launch(batch), len(batch.token_ids), prepare_ms))
        if not self._launched:
            return None
        wait, tokens, prepare_ms = self._launched.popleft()
        result = wait()
        began_ms = clock_ms()
        self.scheduler.update(result.samples)
        update_ms = clock_ms() - began_ms
        return StepTimes(tokens, prepare_ms, result.forward_ms, result.sample_ms, update_ms)
