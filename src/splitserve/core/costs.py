"""How long a step takes, in milliseconds: measured at start, and corrected by every real step."""

import bisect
import math
from typing import Any

_MAX_ERROR = 0.3  # as a logarithm: one stalled step must not move the model far
_SPEED_RATE, _SHAPE_RATE = 0.1, 0.05
_LONG_STEP_MS, _MAX_HASTE = 100, 4  # a long step is less noisy, and the next is long in coming


class StepCost:
    """A broken line over the step's tokens, plus a price for the context that they attend to.

    A prompt's token needs no logits, so it counts as `prompt_share` of a sampled one. It also
    reads the context together with its chunk, so each pair of the two has a price of its own.

    A machine's speed drifts for all sizes alike. That is learnt apart from the line's shape, and
    sooner, so a size that has not run for a while is still priced fairly against one that has.
    """

    def __init__(
        self,
        ms_by_tokens: dict[int, float],
        ms_per_attended_token: float,
        prompt_share: float = 1.0,
        ms_per_prompt_pair: float = 0.0,
    ) -> None:
        table = dict(sorted(ms_by_tokens.items()))
        self._tokens, self._ms = list(table), list(table.values())
        self._ms_per_attended_token = ms_per_attended_token
        self._prompt_share = prompt_share
        self._ms_per_prompt_pair = ms_per_prompt_pair
        self._slowness = 1.0

    def arguments(self) -> dict[str, Any]:
        """Those that make an equal fit."""
        slowness = self._slowness
        return {
            "ms_by_tokens": {
                n: slowness * ms for n, ms in zip(self._tokens, self._ms, strict=True)
            },
            "ms_per_attended_token": slowness * self._ms_per_attended_token,
            "prompt_share": self._prompt_share,
            "ms_per_prompt_pair": slowness * self._ms_per_prompt_pair,
        }

    def predict_ms(
        self, tokens: int, attended_tokens: float, prompt_tokens: float = 0, prompt_pairs: float = 0
    ) -> float:
        """A context counts once for a sequence's first token, and half for each further one."""
        _, lower_ms, upper_ms = self._line(tokens, prompt_tokens)
        attention_ms = attended_tokens * self._ms_per_attended_token
        return self._slowness * (lower_ms + upper_ms + attention_ms) + self.pairs_ms(prompt_pairs)

    def pairs_ms(self, prompt_pairs: float) -> float:
        return self._slowness * prompt_pairs * self._ms_per_prompt_pair

    def prompt_ms(self, start: int, end: int, chunk_tokens: int) -> float:
        """To compute those tokens of a prompt, with nothing beside it."""
        chunks, rest = divmod(end - start, chunk_tokens)
        total_ms = self.pairs_ms((end * end - start * start) / 2)
        if chunks:
            total_ms += chunks * self.predict_ms(0, 0, chunk_tokens)
        return total_ms + self.predict_ms(0, 0, rest) if rest else total_ms

    def growth(self, block_size: int, chunk_tokens: int) -> float:
        """How much more a block costs than the one before it, as a part of the first one's cost."""
        return self.pairs_ms(block_size * chunk_tokens) / self.predict_ms(0, 0, chunk_tokens)

    def observe(
        self,
        *,
        took_ms: float,
        tokens: int,
        attended_tokens: float,
        prompt_tokens: float = 0,
        prompt_pairs: float = 0,
    ) -> None:
        index, *parts = self._line(tokens, prompt_tokens)
        parts.append(attended_tokens * self._ms_per_attended_token)
        parts.append(prompt_pairs * self._ms_per_prompt_pair)
        total_ms = sum(parts)
        error = math.log(max(took_ms, 1e-6) / (self._slowness * total_ms))
        error = min(max(error, -_MAX_ERROR), _MAX_ERROR)
        error *= min(max(self._slowness * total_ms / _LONG_STEP_MS, 1), _MAX_HASTE)
        lower, upper, attended, pairs = (
            math.exp(_SHAPE_RATE * error * p / total_ms) for p in parts
        )
        self._slowness *= math.exp(_SPEED_RATE * error)
        self._ms[index - 1] *= lower
        self._ms[index] *= upper
        self._ms_per_attended_token *= attended
        self._ms_per_prompt_pair *= pairs

    def _line(self, sampled_tokens: int, prompt_tokens: float) -> tuple[int, float, float]:
        """The upper of two points of the line, and what each of them adds."""
        tokens = max(sampled_tokens + self._prompt_share * prompt_tokens, 1)
        points, last = self._tokens, len(self._tokens) - 1
        if tokens >= points[last]:
            return last, 0, self._ms[last] * tokens / points[last]
        index = bisect.bisect_right(points, tokens)
        fraction = (tokens - points[index - 1]) / (points[index] - points[index - 1])
        return index, self._ms[index - 1] * (1 - fraction), self._ms[index] * fraction
