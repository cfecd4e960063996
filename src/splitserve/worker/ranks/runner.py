"""The `Runner` of a worker with several ranks: the first rank's own, and the same calls to all."""

import concurrent.futures
import contextlib
import dataclasses
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from splitserve.core.errors import WorkerError
from splitserve.engine.batch import Batch, SamplingBatch
from splitserve.engine.runner import RunnerOptions, StepResult
from splitserve.models.description import Described
from splitserve.worker.devices import load_runner
from splitserve.worker.ranks.group import RankGroup

_ANSWER_S = 1800  # for loading a shard; once the worker serves, liveness is far stricter
_BLAME_S = 1  # a sum can fail a moment before a connection tells which rank has ended


class RankedRunner:
    def __init__(
        self, group: RankGroup, folder: Path, spec: Described, options: RunnerOptions
    ) -> None:
        self._group = group
        with self._as_one():
            self._tell("load", folder, options)
            options = dataclasses.replace(options, ranks=group.ranks)
            self._own, self.weights = load_runner(folder, spec, options, group.device)
            self._answers()
        self.layout, self.overlaps = self._own.layout, self._own.overlaps

    def spare_bytes(self) -> int:
        with self._as_one():
            self._tell("spare_bytes")
            return int(min(self._own.spare_bytes(), *self._answers()))

    def allocate_pool(self, blocks: int) -> torch.Tensor:
        with self._as_one():
            self._tell("allocate_pool", blocks)
            pool = self._own.allocate_pool(blocks)
            self._answers()
        return pool

    def launch(self, batch: Batch) -> None:
        with self._as_one():
            self._tell("launch", batch)
            self._own.launch(batch)

    def sample(self, sampling: SamplingBatch) -> Callable[[], StepResult]:
        with self._as_one():
            own_result = self._own.sample(sampling)

        def wait() -> StepResult:
            """No block is announced or freed while any rank may still write to it."""
            with self._as_one():
                self._tell("finish")
                result = own_result()
                self._answers()
            return result

        return wait

    def logits(self, samples: int) -> torch.Tensor:
        return self._own.logits(samples)

    def hidden_states(self) -> torch.Tensor:
        return self._own.hidden_states()

    def close(self) -> None:
        try:
            self._own.close()  # first, since a step that was launched ahead needs the others
        finally:
            self._group.close()

    def _tell(self, method: str, *arguments: object) -> None:
        message = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        for other in self._group.others:
            other.steps.send_bytes(message)

    def _answers(self) -> list[Any]:
        for other in self._group.others:
            if not other.steps.poll(_ANSWER_S):
                raise WorkerError(f"its rank {other.rank} gave no answer in {_ANSWER_S:,} s")
        return [other.steps.recv() for other in self._group.others]

    @contextlib.contextmanager
    def _as_one(self) -> Iterator[None]:
        """Names the rank that was lost, in place of the socket's or the collective's error."""
        try:
            yield
        except (EOFError, OSError, RuntimeError) as error:
            losses = [other.lost for other in self._group.others]
            for lost in concurrent.futures.wait(losses, _BLAME_S, "FIRST_COMPLETED").done:
                raise lost.result() from error
            raise
