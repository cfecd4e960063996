"""Finds where a bare value ends, even if the model left out its closing marker."""

import functools
import re
from typing import NamedTuple

from splitserve.text.detokenizer import start_of_partial
from splitserve.text.formats.layout import CallFormat


class ValueEnd(NamedTuple):
    certain: int  # up to here, the text is part of the value
    following: int | None = None  # where to go on, if the value has ended


class ValueEnds:
    """A value may quote the call's tail, so the text from there on waits.

    The tail ends the value if the next call follows it, or if the model stops without the marker.
    """

    def __init__(self, marker: str, calls: CallFormat, is_constrained: bool) -> None:
        tail = calls.tails[0].split()
        next_head = calls.heads[0].partition("$name")[0].split()
        self._marker = marker
        self._tail_start = marker if is_constrained else tail[0]  # a grammar allows no slip
        self._tail = _with_any_spacing(tail)
        self._next_call = _with_any_spacing([*tail, *next_head])

    def find(self, text: str, at: int, is_last: bool) -> ValueEnd:
        marker = text.find(self._marker, at)
        limit = marker if marker >= 0 else len(text)
        tail = text.find(self._tail_start, at, limit)
        if tail >= 0:
            found = self._next_call.search(text, tail, limit)
            if not found and is_last and marker < 0:
                found = self._tail.search(text, tail)
            if found:
                return ValueEnd(found.start(), found.start())
        if marker >= 0:
            return ValueEnd(marker, marker + len(self._marker))
        if tail >= 0 and not is_last:
            return ValueEnd(tail)
        awaited = [self._marker] if is_last else [self._marker, self._tail_start]
        return ValueEnd(at + min(start_of_partial(text[at:], each) for each in awaited))


value_ends_of = functools.cache(ValueEnds)


def _with_any_spacing(words: list[str]) -> re.Pattern[str]:
    return re.compile(r"\s*+".join(map(re.escape, words)))
