"""Finds what stands before a call's arguments, and what ends a call."""

import functools
import re
import string
from collections.abc import Collection
from typing import NamedTuple

from splitserve.text.formats.layout import MARKER, CallFormat
from splitserve.text.formats.patterns import LayoutPattern

_PLAIN_NAME = re.compile(r"[\w.:/-]+")


class CallHead(NamedTuple):
    name: str
    id: str  # the model's own, in a format that has one there
    end: int


class CallHeads:
    """Its texts begin after the format's opener."""

    def __init__(self, calls: CallFormat) -> None:
        heads = [head.removeprefix(calls.opener) for head in calls.heads]
        self._heads = list(dict.fromkeys([*heads, *calls.misspelt_heads]))
        self._has_opener = bool(calls.opener)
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
            if found := pattern.match(text):
                return CallHead(found["name"], found.groupdict().get("id", ""), found.end())
        return None

    def may_match(self, text: str) -> bool:
        return any(pattern.may_match(text) for pattern in self._patterns)

    def is_certain(self, head: CallHead, names: Collection[str]) -> bool:
        """After an opener, the model may call a tool that it was not given."""
        return head.name in names or (self._has_opener and bool(_PLAIN_NAME.fullmatch(head.name)))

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
