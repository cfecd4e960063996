"""Reads the header of a message in Harmony, where the channel and the recipient say what it is."""

import re
from collections.abc import Collection
from typing import NamedTuple

from splitserve.text.formats.known import HARMONY, HARMONY_CHANNELS
from splitserve.text.formats.layout import MARKER

MESSAGE_ENDS = (HARMONY_CHANNELS.closer, *HARMONY.end_tokens)
_CHANNEL, _BODY = MARKER.findall(HARMONY_CHANNELS.opener)
_THOUGHT = HARMONY_CHANNELS.opener.removesuffix(_BODY)
_STARTS = (_CHANNEL, HARMONY_CHANNELS.next_message, "to=", *MESSAGE_ENDS)
_RECIPIENT = re.compile(r"\bto=(functions\.)?([^<]+?)(?: json| code)?\s*(?:<|$)")
_BETWEEN = "|".join(map(re.escape, (HARMONY_CHANNELS.next_message, *MESSAGE_ENDS)))
_BROKEN = re.compile(
    rf"(?:\s*+(?:{_BETWEEN}))*(?:\s*+{re.escape(_CHANNEL)}(?:analysis|commentary|final)?)?"
)
_MAX_CHARS = 512


class Header(NamedTuple):
    tool: str  # empty unless the message is a call
    is_thought: bool
    end: int


def read_header(text: str, tools: Collection[str]) -> Header | None:
    """A message to a tool that the model was only trained with, such as `python`, is a thought."""
    end = text.find(_BODY, 0, _MAX_CHARS)
    if end < 0 or not may_be_header(text[: end + len(_BODY)]):
        return None
    found = _RECIPIENT.search(text, 0, end)
    tool = found[2] if found and tools and (found[1] or found[2] in tools) else ""
    last_channel = max(text.rfind(_CHANNEL, 0, end), 0)
    is_thought = not tool and (bool(found) or text.startswith(_THOUGHT, last_channel))
    return Header(tool, is_thought, end + len(_BODY))


def read_broken_header(text: str) -> Header:
    """The markup, if any, before a message whose header has no end."""
    found = _BROKEN.match(text, 0, _MAX_CHARS)
    assert found
    return Header("", found[0].endswith(_THOUGHT), found.end())


def may_be_header(text: str) -> bool:
    bare = text.lstrip()
    return len(text) < _MAX_CHARS and any(
        start.startswith(bare) or bare.startswith(start) for start in _STARTS
    )
