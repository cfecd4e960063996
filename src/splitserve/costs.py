"""How long a step takes, in milliseconds: measured at start, and corrected by every real step."""

import bisect
import math

_MAX_ERROR = 0.3  # as a logarithm: one stalled step must not move the model far
_SPEED_RATE, _SHAPE_RATE = 0.1, 0.05


class StepCost:
    """A broken line over the step's tokens, plus a price for the context that they attend to.

    A machine's speed drifts for all sizes alike. That is learnt apart from the line's shape, and
    sooner, so a size that has not run for a while is still priced fairly against one that has.
    """

    def __init__(self, ms_by_tokens: dict[int, float], ms_per_attended_token: float) -> None:
        most = max(ms_by_tokens)
        table = {**ms_by_tokens, 4 * most: 4 * ms_by_tokens[most]}
        self._tokens, self._ms = list(table), list(table.values())
        self._ms_per_attended_token = ms_per_attended_token
        self._slowness = 1.0

    def predict_ms(self, tokens: int, attended_tokens: float) -> float:
        """A context counts once for a sequence's first token, and half for each further one."""
        return self._slowness * sum(self._parts(tokens, attended_tokens)[1])

    def observe(self, tokens: int, attended_tokens: float, took_ms: float) -> None:
        index, parts = self._parts(tokens, attended_tokens)
        total_ms = sum(parts)
        error = math.log(max(took_ms, 1e-6) / (self._slowness * total_ms))
        error = min(max(error, -_MAX_ERROR), _MAX_ERROR)
        lower, upper, attention = (math.exp(_SHAPE_RATE * error * p / total_ms) for p in parts)
        self._slowness *= math.exp(_SPEED_RATE * error)
        self._ms[index - 1] *= lower
        self._ms[index] *= upper
        self._ms_per_attended_token *= attention

    def _parts(self, tokens: int, attended_tokens: float) -> tuple[int, tuple[float, float, float]]:
        """The upper of two points of the line, and what they and the context each add."""
        attention_ms, last = attended_tokens * self._ms_per_attended_token, len(self._tokens) - 1
        if tokens >= self._tokens[last]:
            return last, (0, self._ms[last] * tokens / self._tokens[last], attention_ms)
        index = bisect.bisect_right(self._tokens, tokens)
        low, high = self._tokens[index - 1], self._tokens[index]
        way = (tokens - low) / (high - low)
        return index, (self._ms[index - 1] * (1 - way), self._ms[index] * way, attention_ms)
