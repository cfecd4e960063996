"""Drafts by look-up: the text goes on as it did the last time that it ended like this."""

from array import array
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from splitserve.engine.sequence import Sequence
from splitserve.engine.step import SchedulerOutput

_SUFFIX_TOKENS = (2, 4)  # looked for; the longer wins
_LONG_MATCH = 12  # longer matches are taken to be no surer
_MIN_CHANCE = 0.1
_LEARNING_RATE = 0.02
_WIDTH = array("i").itemsize


class _Match:
    """The last `length` tokens also stand just before `source`. 0 is no match."""

    def __init__(self) -> None:
        self.packed = bytearray()
        self.source = self.length = 0


class NgramDrafter:
    """Every token shows whether the look-up was right, so the odds are learnt without drafting."""

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()
        # That a match of each length goes on.
        self._odds = [length / (length + 4) for length in range(_LONG_MATCH + 1)]

    def follow(self, launched: SchedulerOutput) -> None:
        """It needs only the tokens."""

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        length = self._match(sequence).length
        chance = 1.0
        chances = []
        for depth in range(most if length else 0):
            chance *= self._odds[min(length + depth, _LONG_MATCH)]
            if chance < _MIN_CHANCE:
                break
            chances.append(chance)
        return chances

    def cost_ms(self, sequences: int) -> float:
        return 0

    def draft(self, counts: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        drafts = {}
        for sequence, count in counts.items():
            source = self._matches[sequence].source
            # A match that runs into the end of the text is a loop.
            drafts[sequence] = (sequence.tokens[source : source + count] * count)[:count]
        return drafts

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        """`chances` sees the same tokens."""

    def close(self) -> None:
        self._matches.clear()

    def _match(self, sequence: Sequence) -> _Match:
        if (match := self._matches.get(sequence)) is None:
            match = self._matches[sequence] = _Match()
        tokens = sequence.tokens
        fresh = tokens[len(match.packed) // _WIDTH :]
        match.packed += array("i", fresh)
        for token in fresh:
            if not match.length:
                break
            right = token == tokens[match.source]
            kind = min(match.length, _LONG_MATCH)
            self._odds[kind] += _LEARNING_RATE * (right - self._odds[kind])
            match.source += 1
            match.length = match.length + 1 if right else 0
        if fresh and not match.length:
            _look_up(match, tokens)
        return match


def _look_up(match: _Match, tokens: list[int]) -> None:
    packed = match.packed
    for suffix_tokens in _SUFFIX_TOKENS:
        at = packed.rfind(packed[-suffix_tokens * _WIDTH :], 0, -_WIDTH)
        if at < 0 or at % _WIDTH:
            break
        match.source, match.length = at // _WIDTH + suffix_tokens, suffix_tokens
    while 0 < match.length < min(_LONG_MATCH, match.source):
        if tokens[match.source - match.length - 1] != tokens[-match.length - 1]:
            break
        match.length += 1
