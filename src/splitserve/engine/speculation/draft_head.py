"""Drafts with an EAGLE-3 or MTP head: one layer that reads the target's hidden states.

Its KV at a position comes from the target's hidden state there, and from the token that follows.
A hand-off or a prefix hit brings no hidden states, so for those tokens the head reads zeros.
"""

from collections.abc import Callable

from torch import Tensor

from splitserve.core.costs import StepCost
from splitserve.engine.batch import HeadInputs
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.engine.sequence import Sequence, State
from splitserve.engine.speculation.draft_model import ModelDrafter
from splitserve.engine.speculation.hidden_states import HiddenStates
from splitserve.engine.step import Chunk, SchedulerOutput


class HeadDrafter(ModelDrafter):
    _shift = 1
    _catch_up_share = 10.0  # its step is a small part of the target's, so it earns that back

    def __init__(
        self,
        runner: Runner,
        options: RunnerOptions,
        cost: StepCost,
        vocab_size: int,
        target: Runner,
        prepare: Callable[[Tensor], Tensor] = lambda hidden_states: hidden_states,
    ) -> None:
        vocab_sizes = vocab_size, vocab_size
        super().__init__(runner, options, cost, vocab_sizes, options.max_num_batched_tokens)
        self._target, self._prepare = target, prepare
        self._targets_states = HiddenStates(target, [])

    def follow(self, launched: SchedulerOutput) -> None:
        """A prompt's hidden states are about to be overwritten, so its KV is computed now."""
        self._targets_states = HiddenStates(self._target, launched.chunks)
        most = self._options.max_num_batched_tokens
        for sequence, start, end, samples in launched.chunks:
            if end - start == samples or not sequence.params or sequence.state is not State.RUNNING:
                continue
            shadow = self._shadow(sequence)
            if start - shadow.computed > most or sequence.computed < end:  # or it was preempted
                continue
            end -= bool(samples)  # the last one waits for its next token, and for a wish to draft
            for first in range(shadow.computed, end, most):
                self._launch([(shadow, first, min(first + most, end), 0)], [sequence], None)
            self._note_contents(sequence, shadow)

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        """The drafts that were kept are computed again, from the target's hidden states."""
        self._odds.learn(sequence, drafted, kept)

    def _inputs(
        self, chunks: list[Chunk], targets: list[Sequence], before: list[Chunk] | None
    ) -> HeadInputs:
        if before:
            wanted = [(shadow, range(start - 1, start)) for shadow, start, _, _ in chunks]
            return HeadInputs(HiddenStates(self._runner, before).take(wanted), are_own=True)
        wanted = [
            (target, range(*chunk[1:3])) for target, chunk in zip(targets, chunks, strict=True)
        ]
        return HeadInputs(self._prepare(self._targets_states.take(wanted)), are_own=False)
