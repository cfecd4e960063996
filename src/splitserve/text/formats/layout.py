"""What the description of a format is made of.

A layout is text as the model writes it, with placeholders such as `$name`. A grammar holds the
model to a layout exactly. The reader takes it with any spacing.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from string import Template
from typing import Any, Literal

MARKER = re.compile(r"<[^<>$\n]+>|\[/?[A-Z_]+\]")
ID_CHARS = 9  # of an `$id`, in letters and digits: Mistral's templates refuse any other
_SPECIAL_TOKEN = re.compile(r"\[[A-Z_]+\]|<[|\uff5c].+[|\uff5c]>")


@dataclass(frozen=True)
class ArgumentFormat:
    """Arguments that are written one by one, and not as a JSON object.

    A string `$value` is bare text unless `is_python`. Any other is JSON, or a Python literal.
    """

    argument: str  # with $key and $value
    json_argument: str = ""  # for values other than strings, if the format tells them apart
    separator: str = ""
    is_python: bool = False

    @property
    def starts(self) -> tuple[str, ...]:
        layouts = filter(None, (self.argument, self.json_argument))
        return tuple(layout.partition("$value")[0] for layout in layouts)

    @property
    def end(self) -> str:
        return self.argument.partition("$value")[2]

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(self._write_one(*each) for each in arguments.items())

    def _write_one(self, key: str, value: object) -> str:
        if isinstance(value, str) and not self.is_python:
            return Template(self.argument).substitute(key=key, value=value)
        is_word = self.is_python and (value is None or isinstance(value, bool))
        text = repr(value) if is_word else as_json(value)
        return Template(self.json_argument or self.argument).substitute(key=key, value=text)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """How one family of models writes tool calls."""

    names: tuple[str, ...]  # as `tool_call_parser` takes them; the first is shown
    signs: tuple[str, ...]  # a chat template that has or writes all of these uses this format
    reply: str = "$calls"
    call: str  # with $name and $arguments, and perhaps $id or $index
    other_calls: tuple[str, ...] = ()  # which the model may write just as well
    misspelt_heads: tuple[str, ...] = ()  # which are read, but which no grammar allows
    separator: str | None = ""  # between two calls; None if a reply has only one
    arguments: ArgumentFormat | None = None  # None for a JSON object
    ids: Literal["any", "short", "numbered"] = "any"  # what the template needs of past calls' ids
    ignored_tokens: tuple[str, ...] = ()  # which may stand around calls
    end_tokens: tuple[str, ...] = ()  # which a checkpoint's files may fail to list

    @cached_property
    def before(self) -> str:
        return self.reply.partition("$calls")[0]

    @cached_property
    def after(self) -> str:
        return self.reply.partition("$calls")[2]

    @cached_property
    def heads(self) -> tuple[str, ...]:
        """What stands before a call's arguments."""
        layouts = (self.call, *self.other_calls)
        return tuple(dict.fromkeys(layout.partition("$arguments")[0] for layout in layouts))

    @cached_property
    def tails(self) -> tuple[str, ...]:
        layouts = (self.call, *self.other_calls)
        return tuple(dict.fromkeys(layout.partition("$arguments")[2] for layout in layouts))

    @cached_property
    def opener(self) -> str:
        """The marker that sets calls off from text. Without one, they are the whole answer."""
        marker = MARKER.match((self.before + self.heads[0]).lstrip())
        return marker[0] if marker else ""

    @property
    def opener_is_text(self) -> bool:
        """A special token is never part of an answer's text, even if no call follows it."""
        return not _SPECIAL_TOKEN.fullmatch(self.opener)

    @property
    def repeats_opener(self) -> bool:
        return bool(self.opener) and self.opener not in self.before

    @property
    def text(self) -> str:
        """All its layouts, in which to look for markers."""
        keyed = [*self.arguments.starts, self.arguments.end] if self.arguments else []
        return " ".join([self.reply, self.call, *self.other_calls, *self.misspelt_heads, *keyed])

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Calls in OpenAI's form, for a template that would drop them."""
        written = []
        for index, call in enumerate(calls):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            text = self.arguments.write(arguments) if self.arguments else as_json(arguments)
            fields = {"name": name, "arguments": text, "id": call.get("id"), "index": index}
            written.append(Template(self.call).substitute(fields))
        return self.before + (self.separator or "").join(written) + self.after


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """How one family of models sets its thought off from its answer."""

    names: tuple[str, ...]  # as `reasoning_parser` takes them; the first is shown
    signs: tuple[str, ...]  # a chat template that has any of these uses this format
    opener: str
    closer: str
    # With channels, the thought, the answer and a call are each a message with a header.
    next_message: str = ""
    answer_header: str = ""

    @property
    def has_channels(self) -> bool:
        return bool(self.answer_header)

    @property
    def text(self) -> str:
        return " ".join([self.opener, self.closer, self.next_message, self.answer_header])


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
