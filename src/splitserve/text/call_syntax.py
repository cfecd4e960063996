"""Finds and parses one tool call in a model's text."""

import json
import re
from collections.abc import Collection

from splitserve.text.markup import ARGS, CALL_ID, Markup

Call = tuple[str, str]  # its name, and its arguments as JSON text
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


def match_head(text: str, markup: Markup) -> tuple[str, int] | None:
    """The name and the start of the arguments, if the text begins a call in the usual way."""
    head = _OBJECT_HEAD.match(text)
    if not head and markup.calls.is_mistral:
        head = _NAMED_HEAD.match(text)
    return (head[head.lastindex or 1].strip(), head.end()) if head else None


def may_be_named_head(text: str) -> bool:
    """Whether the text could still grow into `name[ARGS]{`."""
    return bool(_NAMED_START.fullmatch(text))


def may_be_object_head(text: str, names: Collection[str]) -> bool:
    """Whether the text could still grow into the usual head of a call to one of these."""
    bare = "".join(text.split()).replace('"type":"function",', "")
    heads = ["".join(f'{{"name":"{name}","parameters":'.split()) for name in names]
    return any(head.startswith(bare) for head in (*heads, '{"type":"function",'))


def parse_call(text: str, markup: Markup) -> Call | None:
    """A whole call, whatever the order of its keys."""
    try:
        if not text.lstrip().startswith("{") and (head := match_head(text, markup)):
            call = {"name": head[0], "arguments": json.loads(text[head[1] :], strict=False)}
        else:
            call = json.loads(text, strict=False)
        if isinstance(call.get("function"), dict):
            call = call["function"]
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if not isinstance(name, str) or not name:
            return None
        is_only_a_call = isinstance(arguments, dict) and call.keys() <= _CALL_KEYS
        if not (markup.calls.opener or name in markup.tool_names or is_only_a_call):
            return None  # with no opener to say otherwise, it is an answer in JSON
        if not isinstance(arguments, str):
            arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    except (ValueError, RecursionError):
        return None
    return _encodable(name), _encodable(arguments or "{}")


def meaning(call: Call) -> Call:
    """The same for two calls that differ only in spacing or in the order of their arguments."""
    try:
        return call[0], json.dumps(json.loads(call[1], strict=False), sort_keys=True)
    except (ValueError, RecursionError):
        return call


def _encodable(text: str) -> str:
    """Half of a surrogate pair goes back to the escape that the model wrote."""
    return text.encode(errors="backslashreplace").decode()


class Brackets:
    """Finds where a JSON object ends, in a text that is still growing."""

    def __init__(self) -> None:
        self.read_chars = 0
        self._depth = 0
        self._quoted = self._escaped = False

    def end(self, text: str) -> int | None:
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
