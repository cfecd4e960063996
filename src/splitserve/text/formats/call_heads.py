"""Finds what stands before a call's arguments, and what ends a call."""

import functools
import re
import string
from collections.abc import Collection
from typing import NamedTuple

from splitserve.text.formats.layout import MARKER, CallFormat
from splitserve.text.formats.patterns import LayoutPattern

_MAX_CHARS = 1024
_PLAIN_NAME = re.compile(r"[\w.:/-]+")


class CallHead(NamedTuple):
    name: str
    id: str  # the model's own, in a format that has one there
    end: int

    def is_certain(self, names: Collection[str], is_expected: bool) -> bool:
        """After an opener or another call, the model may call a tool that it was not given."""
        return self.name in names or (is_expected and bool(_PLAIN_NAME.fullmatch(self.name)))


class CallHeads:
    """Its texts begin after the format's opener."""

    def __init__(self, calls: CallFormat) -> None:
        heads = [head.removeprefix(calls.opener) for head in calls.heads]
        self._heads = list(dict.fromkeys([*heads, *calls.misspelt_heads]))
        followers = (
            [*calls.arguments.starts, calls.tails[0].split()[0]] if calls.arguments else ["{"]
        )
        self._patterns = [LayoutPattern(head, followers) for head in self._heads]
        self.takes_objects = any(head.startswith("{") for head in self._heads)
        ending = calls.tails[0] + calls.after
        self.endings: list[str] = MARKER.findall(ending)  # the last one ends the calls
        punctuation = set(MARKER.sub("", ending)) & set(")`")
        # Of a list of calls, or a brace too many.
        self.filler = string.whitespace + ",;]}" + "".join(punctuation)

    def match(self, text: str) -> CallHead | None:
        for pattern in self._patterns:
            if found := pattern.match(text[:_MAX_CHARS]):
                return CallHead(found["name"], found.groupdict().get("id", ""), found.end())
        return None

    def may_match(self, text: str) -> bool:
        return len(text) < _MAX_CHARS and any(each.may_match(text) for each in self._patterns)

    def may_be_object(self, text: str) -> bool:
        return self.takes_objects and text[:_MAX_CHARS].lstrip().startswith("{")

    def may_call(self, text: str, names: Collection[str]) -> bool:
        """Whether the text starts like a call to one of these."""
        bare = _unspaced(text).rstrip("\ufffd")  # the cut may lie inside a character
        heads = (_unspaced(head.replace("$name", name)) for head in self._heads for name in names)
        return any(head.startswith(bare) or bare.startswith(head) for head in heads)


@functools.cache
def heads_of(calls: CallFormat) -> CallHeads:
    return CallHeads(calls)


def _unspaced(text: str) -> str:
    return "".join(text.split())
