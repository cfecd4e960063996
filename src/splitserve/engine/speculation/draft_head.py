"""Drafts with an EAGLE-3 or MTP head: one layer that reads the target's hidden states.

Its KV at a position comes from the target's hidden state there, and from the token that follows.
A hand-off or a prefix hit brings no hidden states, so for those tokens the head reads zeros.
"""

from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch import Tensor

from splitserve.core.costs import StepCost
from splitserve.engine.batch import HeadInputs
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.engine.sequence import Sequence, State
from splitserve.engine.speculation.draft_model import ModelDrafter
from splitserve.engine.speculation.hidden_states import HiddenStates, gather
from splitserve.engine.step import Chunk, SchedulerOutput

_RECENT_STEPS, _RECENT_CHUNKS = 64, 1024  # whose sampled rows are kept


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
        self._recent = deque[HiddenStates](maxlen=_RECENT_STEPS)  # the target's, the latest first
        self._ahead: WeakKeyDictionary[Sequence, range] = WeakKeyDictionary()  # by shadow

    def follow(self, launched: SchedulerOutput) -> None:
        """The target is about to overwrite its hidden states.

        A prompt's KV is computed now. The rows of streams are few, so they are kept until drafts
        are wanted, and a worker that drafts nothing pays almost nothing.
        """
        states = HiddenStates(self._target.hidden_states(), launched.chunks)
        self._recent.appendleft(states)
        for sequence, start, end, samples in launched.chunks:
            is_prompt = end - start > samples or start < sequence.prompt_tokens - 1
            has_blocks = sequence.state is State.RUNNING and sequence.computed >= end
            if is_prompt and sequence.params and has_blocks:
                drew_a_token = samples > 0 and end >= sequence.prompt_tokens  # to draft from
                self._follow_prompt(sequence, start, end - drew_a_token)
        self._recent[0] = states.sampled()
        while len(self._recent) > max(_RECENT_CHUNKS // len(launched.chunks), 1):
            self._recent.pop()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        shadow = self._shadow(sequence)  # it has nothing to run before a prompt's last token has
        return super().chances(sequence, most if shadow.computed < len(shadow.tokens) else 0)

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        """The drafts that were kept are computed again, from the target's hidden states."""
        self._odds.learn(sequence, drafted, kept)

    def _follow_prompt(self, sequence: Sequence, start: int, end: int) -> None:
        """One layer's KV needs none before it, so a cached prefix can be caught up on later."""
        shadow, most = self._shadow(sequence), self._options.max_num_batched_tokens
        caught_up = shadow.computed
        for first in range(max(start, caught_up), end, most):
            self._launch([(shadow, first, min(first + most, end), 0)], [sequence], None)
        if caught_up < start < end:
            ahead = self._ahead.get(shadow)
            self._ahead[shadow] = range(
                ahead.start if ahead and ahead.stop == start else start, end
            )
            shadow.computed = caught_up
        self._note_contents(sequence, shadow)

    def _shadow(self, sequence: Sequence) -> Sequence:
        shadow = super()._shadow(sequence)
        if shadow in self._ahead and shadow.computed >= self._ahead[shadow].start:
            shadow.computed = max(shadow.computed, self._ahead.pop(shadow).stop)
        return shadow

    def _catch_up_end(self, shadow: Sequence) -> int:
        return self._ahead[shadow].start if shadow in self._ahead else len(shadow.tokens)

    def _inputs(
        self, chunks: list[Chunk], targets: list[Sequence], before: list[Chunk] | None
    ) -> HeadInputs:
        if before:
            own = HiddenStates(self._runner.hidden_states(), before)
            wanted = [(shadow, start - 1) for shadow, start, _, _ in chunks]
            return HeadInputs(gather([own], wanted), are_own=True)
        pairs = zip(targets, chunks, strict=True)
        wanted = [(target, at) for target, (_, start, end, _) in pairs for at in range(start, end)]
        return HeadInputs(self._prepare(gather(self._recent, wanted)), are_own=False)
