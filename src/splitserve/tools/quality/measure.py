"""Runs one side through a worker's engine: its scheduler, its pool and its kernels."""

import itertools
from collections.abc import Callable
from typing import BinaryIO

import torch

from splitserve.core.errors import SplitserveError
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.engine import Engine
from splitserve.engine.sequence import GenerationParams, Sequence, State
from splitserve.tools.quality.retrieval import ANSWER_TOKENS
from splitserve.tools.quality.sides import Side
from splitserve.tools.quality.work import Report, SideResult, Work
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot

Pick = Callable[[int, int, torch.Tensor], int]  # a sequence's number, an output's, and its logits


def measure(side: Side, work: Work, report: Report) -> SideResult:
    # Speculation changes no distribution, and its model would only take memory.
    changes = {"model": str(side.folder), "spec_method": None, "spec_model": None}
    config = side.config.model_copy(update=changes)
    slot = WorkerSlot(id=side.name, role="colocated", ranks=side.ranks)
    loaded = load_engine(config, slot, lambda phase: report(phase, 0))
    try:
        prompts = [
            _sequence(prompt, max_tokens, work.stop_token_ids)
            for prompt, max_tokens in zip(work.prompts, work.max_tokens, strict=True)
        ]
        questions = [_sequence(q, ANSWER_TOKENS, work.stop_token_ids) for q in work.questions]
        if (longest := max(map(_most_tokens, prompts + questions))) > loaded.max_model_len:
            raise SplitserveError(
                f"the KV pool holds {loaded.max_model_len:,} tokens, and a prompt with its output "
                f"has {longest:,}; raise gpu_memory_utilization or cpu_memory_utilization"
            )
        with work.logits_file.open("rb" if work.forced else "wb") as file:
            watcher = _Watcher(work, file)
            _run(loaded.engine, prompts, watcher.pick, lambda part: report("prompts", part))
        _run(loaded.engine, questions, watcher.greedy, lambda part: report("retrieval", part))
    finally:
        loaded.engine.close()
    watcher.outcome.answers = [s.tokens[s.prompt_tokens :] for s in questions]
    return watcher.outcome


class _Watcher:
    """Sees every row of logits. It stores the baseline's, and compares the candidate's."""

    def __init__(self, work: Work, file: BinaryIO) -> None:
        self._forced, self._file = work.forced, file
        self._first_rows = [0, *itertools.accumulate(work.max_tokens)]
        self.outcome = SideResult(
            top_tokens=[[] for _ in work.prompts], kl=[[] for _ in work.prompts]
        )

    def greedy(self, number: int, position: int, logits: torch.Tensor) -> int:
        self.outcome.broken_tokens += not logits.isfinite().all()
        return int(logits.argmax())

    def pick(self, number: int, position: int, logits: torch.Tensor) -> int:
        top = self.greedy(number, position, logits)
        self.outcome.top_tokens[number].append(top)
        self._file.seek((self._first_rows[number] + position) * logits.nbytes)
        if not self._forced:
            self._file.write(logits.numpy().tobytes())
            return top
        stored = torch.frombuffer(bytearray(self._file.read(logits.nbytes)), dtype=torch.float32)
        expected, got = stored.double().log_softmax(0), logits.double().log_softmax(0)
        self.outcome.kl[number].append(float(expected.exp().dot(expected - got).clamp(min=0)))
        return self._forced[number][position]


def _run(
    engine: Engine, sequences: list[Sequence], pick: Pick, report: Callable[[float], None]
) -> None:
    """`Engine.step`, with the choice of each token taken from the sampler.

    A forced token is decoded as a drawn one is, so both sides take the same steps and kernels.
    """
    scheduler, runner = engine.scheduler, engine.runner
    numbers = {sequence: number for number, sequence in enumerate(sequences)}
    total = sum(map(_most_tokens, sequences))
    for sequence in sequences:
        scheduler.add(sequence)
    while scheduled := scheduler.schedule(now_ms=0):
        sampled = [sequence for sequence, _, _, samples in scheduled.chunks if samples]
        runner.launch(build_batch(scheduled, scheduler.cache.block_size))
        runner.sample(greedy_sampling(len(sampled)))()
        rows = zip(sampled, runner.logits(len(sampled)), strict=True)
        tokens = [pick(numbers[s], len(s.tokens) - s.prompt_tokens, logits) for s, logits in rows]
        scheduler.update(tokens, {})
        scheduler.take_events()
        done = (_most_tokens(s) if s.state is State.FINISHED else s.computed for s in sequences)
        report(sum(done) / total)
    assert all(sequence.state is State.FINISHED for sequence in sequences)


def _sequence(prompt: list[int], max_tokens: int, stop_token_ids: frozenset[int]) -> Sequence:
    params = GenerationParams(max_tokens=max_tokens, stop_token_ids=stop_token_ids)
    return Sequence(list(prompt), len(prompt), params)


def _most_tokens(sequence: Sequence) -> int:
    assert sequence.params
    return sequence.prompt_tokens + sequence.params.max_tokens
