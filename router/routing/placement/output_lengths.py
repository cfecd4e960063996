"""How long answers turn out to be, since `max_tokens` is often absent or far too high."""

from collections.abc import Hashable

_FIRST_GUESS_TOKENS = 256
_RATE = 0.05
_MAX_KINDS = 1024


class OutputLengths:
    """A running mean for each kind of request and each power of two of `max_tokens`."""

    def __init__(self) -> None:
        self._means: dict[Hashable, tuple[float, int]] = {}  # and the answers that it has seen

    def expect(self, kind: Hashable, max_tokens: int) -> int:
        mean, _ = self._means.get((kind, max_tokens.bit_length()), (_FIRST_GUESS_TOKENS, 0))
        return max(min(round(mean), max_tokens), 1)

    def learn(self, kind: Hashable, max_tokens: int, tokens: int) -> None:
        key = kind, max_tokens.bit_length()
        # The first guess counts as one answer, so that a single short one misleads nobody.
        mean, seen = self._means.pop(key, (min(_FIRST_GUESS_TOKENS, max_tokens), 1))
        self._means[key] = mean + max(2 / (seen + 2), _RATE) * (tokens - mean), seen + 1
        if len(self._means) > _MAX_KINDS:
            del self._means[next(iter(self._means))]
