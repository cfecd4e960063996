"""Learns how often a drafter is right, for each sequence and for those still to come."""

from weakref import WeakKeyDictionary

from splitserve.engine.sequence import Sequence

_HOPEFUL = 0.8  # what is assumed until drafts have been checked, and again long after
_HOPE_DRAFTS = 4  # that this counts for
_FORGETTING = 0.002  # for each look at the odds
_TO_OVERALL = 0.05  # the same, or a run of misses would end a sequence's drafts for long
_SEQUENCE_RATE, _OVERALL_RATE = 0.08, 0.02  # of learning, for each draft checked


class Odds:
    """That a draft is kept, if those before it were."""

    def __init__(self) -> None:
        self._overall, self._checked = _HOPEFUL, 0
        self._each: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        odds = self._each.get(sequence, self._overall)
        odds = self._each[sequence] = odds + _TO_OVERALL * (self._overall - odds)
        self._overall += _FORGETTING * (_HOPEFUL - self._overall)
        return [odds**depth for depth in range(1, most + 1)]

    def learn(self, sequence: Sequence, drafted: int, kept: int) -> None:
        odds = self._each[sequence]
        for index in range(min(kept + 1, drafted)):
            odds += _SEQUENCE_RATE * ((index < kept) - odds)
            self._checked += 1
            rate = max(_OVERALL_RATE, 1 / (_HOPE_DRAFTS + self._checked))  # at first, a plain mean
            self._overall += rate * ((index < kept) - self._overall)
        self._each[sequence] = odds
