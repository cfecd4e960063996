"""Finds out what a chat template can write, by having it write a few small conversations."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from splitserve.config.chat import ChatSettings
from splitserve.core.outputs import Chunk
from splitserve.text.formats.known import (
    HARMONY,
    HARMONY_CHANNELS,
    LLAMA3,
    SMOLLM2,
    call_format,
    reasoning_format,
)
from splitserve.text.formats.layout import CallFormat, ReasoningFormat, as_json
from splitserve.text.markup import Markup
from splitserve.text.markup_reader import MarkupReader

Dicts = list[dict[str, Any]]
Render = Callable[..., str]  # as transformers' `apply_chat_template`, for text
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
AS_PART = "part"  # in place of a key: the thought is a part of the content

_TEXT, _THOUGHT, _FIRST, _SECOND = "Is this shown", "Is this thought", "first value", "other value"
_ASK = {"role": "user", "content": "Hello"}
_BARE_TOOL = {"type": "function", "function": {"name": "probe"}}
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probe", "description": "A tool", "parameters": _SCHEMA},
}


@dataclass(frozen=True, kw_only=True)
class Traits:
    calls: CallFormat | None  # None if its calls are in no format that we know
    thoughts: ReasoningFormat | None
    lists_tools: bool
    needs_whole_tools: bool  # it fails on a tool with no description or no parameters
    writes_calls: bool
    takes_one_call: bool  # in a message
    takes_arguments_as_text: bool
    thought_key: str | None  # under which it reads a past thought, or AS_PART
    takes_thought_or_content: bool  # beside calls, it refuses to have both
    parses_thoughts: bool  # out of an assistant's content
    takes_parts: bool  # a multimodal model's template may drop content that is not in parts
    takes_one_system: bool  # it drops or refuses a system message that is not the first


def read_traits(source: str, render: Render, settings: ChatSettings) -> Traits:
    probe = _Probe(render)
    probe.takes_parts = _TEXT not in probe.write(_user(_TEXT)) and _TEXT in probe.write(
        _user(as_parts(_TEXT))
    )
    lists_tools = "tools" in source
    probe.tools = [_TOOL] if lists_tools else None
    written = probe.find_way_to_call()
    writes_calls = bool(written) or ("tool_calls" in source and not probe.call(_FIRST))
    calls, thoughts = _formats(source + written, settings)
    if settings.tool_call_parser == "auto":
        calls = calls if calls and not _misreads(calls, written) else None
        if not (lists_tools or (writes_calls and calls)):
            calls, writes_calls = SMOLLM2, False
    key = probe.thought_key(thoughts)
    system = {"role": "system", "content": "Be brief"}
    splits = (
        rf"""(?:split|partition|find)\(\s*['"]{re.escape(thoughts.closer) if thoughts else ""}"""
    )
    return Traits(
        calls=calls,
        thoughts=thoughts,
        lists_tools=lists_tools,
        needs_whole_tools=lists_tools and not probe.write(_ASK, tools=[_BARE_TOOL]),
        writes_calls=writes_calls,
        takes_one_call=bool(written) and _SECOND not in probe.call(_FIRST, _SECOND),
        takes_arguments_as_text=probe.arguments_as_text,
        thought_key=key,
        takes_thought_or_content=bool(written and key in THOUGHT_KEYS)
        and not probe.call(_FIRST, **{str(key): _THOUGHT, "content": _TEXT}),
        parses_thoughts=bool(thoughts and re.search(splits, source)),
        takes_parts=probe.takes_parts,
        takes_one_system=_TEXT in probe.write(system | {"content": _TEXT}, _ASK)
        and _TEXT not in probe.write(system, system | {"content": _TEXT}, _ASK),
    )


def as_parts(text: str) -> Dicts:
    return [{"type": "text", "text": text}]


def _formats(
    shown: str, settings: ChatSettings
) -> tuple[CallFormat | None, ReasoningFormat | None]:
    calls = call_format(shown, settings.tool_call_parser)
    thoughts = reasoning_format(shown, settings.reasoning_parser)
    # Harmony's calls and its channels are one format, though each has a setting.
    if calls == HARMONY:
        return calls, HARMONY_CHANNELS
    if thoughts == HARMONY_CHANNELS and settings.tool_call_parser == "auto":
        return HARMONY, thoughts
    return calls, thoughts


def _misreads(calls: CallFormat, written: str) -> bool:
    """Other formats borrow the signs of a known one, and write their calls differently."""
    if calls == LLAMA3 and written:
        call = {"function": {"name": "probe", "arguments": {"key": _FIRST}}}
        return "".join(calls.write([call]).split()) not in "".join(written.split())
    start = written.rfind(calls.opener, 0, written.rfind(_FIRST)) if calls.opener else -1
    if start < 0 or calls.ids == "numbered":  # there the name is in the id, which is a dummy
        return False
    reply = Chunk(text=written[start:], token_ids=[], finish_reason="stop")
    MarkupReader(Markup("none", calls, {"probe": _SCHEMA})).read(reply)
    return not any(_FIRST in call.arguments for call in reply.tool_calls)


def _user(content: str | Dicts) -> dict[str, Any]:
    return {"role": "user", "content": content}


class _Probe:
    """Writes conversations in the way that the template has so far been found to take them."""

    def __init__(self, render: Render) -> None:
        self.tools: Dicts | None = None
        self.takes_parts = self.arguments_as_text = False
        self._render = render

    def write(self, *messages: dict[str, Any], **variables: Any) -> str:
        """Empty if the template refuses them."""
        given = [
            each | {"content": as_parts(each["content"])}
            if self.takes_parts and isinstance(each["content"], str)
            else each
            for each in messages
        ]
        try:
            return self._render(given, **variables)
        except Exception:  # a template is a program, and may raise anything
            return ""

    def call(self, *values: str, **keys: Any) -> str:
        """One call for each value, and their results."""
        calls, results = [], []
        for index, value in enumerate(values):
            arguments = as_json({"key": value}) if self.arguments_as_text else {"key": value}
            function, call_id = {"name": "probe", "arguments": arguments}, f"{index:09}"
            calls.append({"id": call_id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call_id, "content": "Done"})
        called = {"role": "assistant", "content": "", "tool_calls": calls} | keys
        thinks = {"enable_thinking": True, "thinking": True}
        return self.write(_ASK, called, *results, tools=self.tools, **thinks)

    def find_way_to_call(self) -> str:
        """A conversation with a call, or nothing if the template never writes one."""
        for self.arguments_as_text in (False, True):
            if _FIRST in (written := self.call(_FIRST)):
                return written
        self.arguments_as_text = False
        return ""

    def thought_key(self, thoughts: ReasoningFormat | None) -> str | None:
        for key in THOUGHT_KEYS:
            if _THOUGHT in self.call(_FIRST, **{key: _THOUGHT}):
                return key
        part = {"type": "thinking", "thinking": _THOUGHT}
        if thoughts and thoughts.opener + _THOUGHT in self.call(_FIRST, content=[part]):
            return AS_PART
        return None
