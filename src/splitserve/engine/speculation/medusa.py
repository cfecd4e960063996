"""Drafts with Medusa's heads, which guess several tokens from one hidden state and keep no KV."""

import time
from collections.abc import Callable, Mapping

from torch import Tensor

from splitserve.core.costs import StepCost
from splitserve.engine.runner import Runner
from splitserve.engine.sequence import Sequence
from splitserve.engine.speculation.hidden_states import HiddenStates
from splitserve.engine.speculation.odds import Odds
from splitserve.engine.step import Chunk, SchedulerOutput

Guess = Callable[[Tensor, int], Tensor]  # hidden states and a number of heads, to their tokens


class MedusaDrafter:
    def __init__(self, guess: Guess, heads: int, cost: StepCost, target: Runner) -> None:
        self._guess, self._heads, self._cost, self._target = guess, heads, cost, target
        self._chunks: list[Chunk] = []  # of the target's last step
        self._odds = Odds()

    def follow(self, launched: SchedulerOutput) -> None:
        self._chunks = launched.chunks

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        return self._odds.chances(sequence, min(most, self._heads))

    def cost_ms(self, sequences: int) -> float:
        return self._cost.predict_ms(sequences, 0)

    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        began_s, heads = time.monotonic(), max(counts.values())
        states = HiddenStates(self._target.hidden_states(), self._chunks).sampled()
        rows = {s: row for s in counts if (row := states.row(s, len(s.tokens) - 2)) is not None}
        if not rows:
            return {}
        guesses = self._guess(states.copy_of(list(rows.values())), heads).tolist()
        took_ms = (time.monotonic() - began_s) * 1e3 / heads
        self._cost.observe(took_ms=took_ms, tokens=len(rows), attended_tokens=0)
        return {s: tokens[: counts[s]] for s, tokens in zip(rows, guesses, strict=True)}

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        self._odds.learn(sequence, drafted, kept)

    def close(self) -> None:
        """It starts no threads."""
