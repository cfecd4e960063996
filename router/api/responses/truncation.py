"""Shortens a conversation that does not fit, by dropping its oldest turns."""

import bisect
import itertools
from collections.abc import Iterator

from splitserve.router.api.responses.conversation import Message

_MOST_CHARS_PER_TOKEN = 6  # a longer conversation is shortened without being tried
_MARKUP_CHARS = 16  # around each message


def shortenings(messages: list[Message], max_model_len: int) -> Iterator[list[Message]]:
    """The conversation, and then ever shorter ends of it, each with its system message.

    The cuts lie at fixed distances from the start. Later turns therefore share a cut for some
    time, and with it a cached prefix. A call is never parted from its results, and the user's
    message that a kept reply answers is kept too.
    """
    system = [message for message in messages[:1] if message["role"] == "system"]
    turns = messages[len(system) :]
    offsets = [0, *itertools.accumulate(map(_chars, turns))]
    starts = [at for at, message in enumerate(turns) if message["role"] != "tool"]
    if not starts:
        yield messages
        return
    step = max(max_model_len // 2, 1)
    least = max(offsets[-1] - _MOST_CHARS_PER_TOKEN * max_model_len, 0) // step * step
    tried = -1
    for dropped in range(least, offsets[-1] + step, step):
        place = bisect.bisect_left(starts, dropped, key=lambda at: offsets[at])
        start = starts[min(place, len(starts) - 1)]
        if start > tried:
            tried = start
            asked = [each for each in turns[:start] if each["role"] == "user"]
            yield system + (asked[-1:] if turns[start]["role"] != "user" else []) + turns[start:]


def _chars(message: Message) -> int:
    """Without its reasoning, which most templates leave out of past turns."""
    arguments = sum(len(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return _MARKUP_CHARS + len(message["content"]) + arguments
