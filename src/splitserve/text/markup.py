"""How models mark their reasoning and their tool calls, and how to parse one call."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write this special token before a call
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
MISTRAL_ID_CHARS = 9  # letters and digits: its templates refuse any other id

_CALL_KEYS = {"type", "name", "arguments", "parameters"}
_TYPE = r'(?:"type"\s*:\s*"function"\s*,\s*)?'
_OBJECT_HEAD = re.compile(
    rf'\s*\{{\s*{_TYPE}"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{{)'
)
_NAME = r'[^\s"\\<>\[\]{}][^\n"\\<>\[\]{}]{0,127}'
_NAMED_HEAD = re.compile(
    rf"\s*({_NAME})(?:{re.escape(CALL_ID)}\w*)?{re.escape(ARGS)}\s*(?=\{{)|\s*([\w.:/-]+)(?=\{{)"
)
_NAMED_START = re.compile(rf"\s*{_NAME}(?:\[\w*(?:\]\w*)?){{0,2}}\s*")


@dataclass(frozen=True)
class CallFormat:
    """How one family of models writes calls. With no opener, a call begins the answer.

    These are the layouts, where `{...}` is `{"name": ..., arguments_key: ...}`:

    object: opener {...} closer, for each call
    list:   opener [{...}, {...}]
    named:  opener name [ARGS] arguments, for each call; [CALL_ID] and an id may follow the name
    """

    opener: str
    closer: str
    arguments_key: str
    layout: Literal["object", "list", "named"] = "object"

    @property
    def is_mistral(self) -> bool:
        return self.opener == "[TOOL_CALLS]"


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments")  # Qwen's too
SMOLLM2 = CallFormat("<tool_call>", "</tool_call>", "arguments", "list")
LLAMA3 = CallFormat("", ";", "parameters")
MISTRAL_LIST = CallFormat("[TOOL_CALLS]", "", "arguments", "list")
MISTRAL_NAMED = CallFormat("[TOOL_CALLS]", "", "arguments", "named")
MARKERS = (THINK, END_THINK, HERMES.opener, HERMES.closer, MISTRAL_LIST.opener, CALL_ID, ARGS)


@dataclass(frozen=True, slots=True)
class Markup:
    """What one request's answers may hold beside plain text."""

    reasoning: Literal["none", "possible", "begun"]  # "begun" if the prompt opened the thought
    calls: CallFormat
    tool_names: frozenset[str]
    constrained: bool = False  # a grammar holds the calls, and starts only after the reasoning


class CallHead(NamedTuple):
    """What stands before a call's arguments."""

    name: str
    end: int


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # as JSON text

    def canonical(self) -> "ParsedCall":
        """The same for two calls that differ only in spacing or in the order of their arguments."""
        try:
            arguments = json.loads(self.arguments, strict=False)
            return ParsedCall(self.name, json.dumps(arguments, sort_keys=True))
        except (ValueError, RecursionError):
            return self


def match_head(text: str, markup: Markup) -> CallHead | None:
    """The head, if the text begins a call in the usual way, with the name first."""
    head = _OBJECT_HEAD.match(text)
    if not head and markup.calls.is_mistral:
        head = _NAMED_HEAD.match(text)
    return CallHead(head[head.lastindex or 1].strip(), head.end()) if head else None


def may_be_named_head(text: str) -> bool:
    """Whether the text could still grow into `name[ARGS]{`."""
    return bool(_NAMED_START.fullmatch(text))


def may_be_object_head(text: str, names: Collection[str]) -> bool:
    """Whether the text could still grow into the usual head of a call to one of these."""
    bare = "".join(text.split()).replace('"type":"function",', "")
    heads = ["".join(f'{{"name":"{name}","parameters":'.split()) for name in names]
    return any(head.startswith(bare) for head in (*heads, '{"type":"function",'))


def parse_call(text: str, markup: Markup) -> ParsedCall | None:
    """A whole call, whatever the order of its keys."""
    try:
        if not text.lstrip().startswith("{") and (head := match_head(text, markup)):
            call = {"name": head.name, "arguments": json.loads(text[head.end :], strict=False)}
        else:
            call = json.loads(text, strict=False)
        if isinstance(call.get("function"), dict):
            call = call["function"]
        name = call.get("name")
        arguments = call.get("arguments", call.get("parameters"))
        if not isinstance(name, str) or not name:
            return None
        is_only_a_call = isinstance(arguments, dict) and call.keys() <= _CALL_KEYS
        if not (markup.calls.opener or name in markup.tool_names or is_only_a_call):
            return None  # with no opener to say otherwise, it is an answer in JSON
        if not isinstance(arguments, str):
            arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    except (ValueError, RecursionError):
        return None
    return ParsedCall(_encodable(name), _encodable(arguments or "{}"))


def _encodable(text: str) -> str:
    """Half of a surrogate pair goes back to the escape that the model wrote."""
    return text.encode(errors="backslashreplace").decode()


class ObjectScanner:
    """Finds where a JSON object ends, in a text that is still growing."""

    def __init__(self) -> None:
        self.read_chars = 0
        self._depth = 0
        self._quoted = self._escaped = False

    def end(self, text: str) -> int | None:
        """Goes on from `read_chars`. None means that the object is still open."""
        for char in text[self.read_chars :]:
            if char == "<" and not self._quoted:  # a marker, after an object that lacks a brace
                return self.read_chars
            self.read_chars += 1
            if self._quoted:
                self._quoted = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._quoted = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return self.read_chars
        return None
