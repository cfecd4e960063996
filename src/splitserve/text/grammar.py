"""Writes a request's output format, tool calls and reasoning as one llguidance grammar."""

import json
from collections.abc import Mapping
from typing import Any

import llguidance

from splitserve.core.requests.chat import Chat, Function
from splitserve.core.requests.sampling import StructuredOutputs
from splitserve.text.grammar_compiler import LARK_OR_GBNF
from splitserve.text.markup import (
    ARGS,
    CALL_ID,
    END_THINK,
    MISTRAL_ID_CHARS,
    THINK,
    CallFormat,
    Markup,
)
from splitserve.text.schemas.rewrite import OPTIONS, without_annotations

MAX_GRAMMAR_CHARS = 256 * 1024
# Free to choose its whitespace, a model may write nothing else until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise text that has to come next is tokenised whole, and "</s>" in it becomes the end token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_MISTRAL_ID = f"/[A-Za-z0-9]{{{MISTRAL_ID_CHARS}}}/"
_LENIENT = {"lenient": True, "coerce_one_of": True}


def constrains_calls(chat: Chat | None, structured: StructuredOutputs | None) -> bool:
    return bool(chat and (chat.constrains_calls or (structured and chat.callable_tools)))


def write_grammar(
    structured: StructuredOutputs | None,
    chat: Chat | None,
    markup: Markup | None,
    markers: Mapping[int, str],
) -> str:
    """The input of `Converter`. `markers` are those that have a token. Raises ValueError."""
    writer = _LarkWriter({text: token_id for token_id, text in markers.items()})
    options = [writer.answer(structured)] if structured else []
    if chat and markup and constrains_calls(chat, structured):
        options = writer.with_calls(options, chat, markup.calls)
    thought = ""
    if markup and markup.reasoning != "none":
        rest = rf"{writer.text_until('thought', END_THINK)} /\n{{1,2}}/?"
        thought = rest if markup.reasoning == "begun" else f"({writer.marker(THINK)} {rest})?"
    start = f"start: {thought} ({' | '.join(options)})"
    lark = [_NO_FORCING, start, *writer.rules, "TEXT: /(?s:.*)/"]
    whole = {"grammars": [{"lark_grammar": "\n".join(lark)}, *writer.parts]}
    grammar = json.dumps(whole)
    if len(grammar) > MAX_GRAMMAR_CHARS:
        _check_size(json.dumps(without_annotations(whole)))
    return grammar


class _LarkWriter:
    """Its methods return Lark expressions, and collect the rules and grammars that those name."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self.parts: list[dict[str, Any]] = []
        self._marker_ids = marker_ids

    def answer(self, structured: StructuredOutputs) -> str:
        if structured.regex is not None:
            _check_size(structured.regex)
            if (len(structured.regex) - len(structured.regex.rstrip("\\"))) % 2:
                raise ValueError("the regex ends in a backslash that escapes nothing")
            pattern = llguidance.regex_to_lark(structured.regex, "dw")  # \d and \w in ASCII
            return f"/{pattern}/" if pattern else '""'
        if structured.choice:
            _check_size("".join(structured.choice))
            return " | ".join(map(_literal, structured.choice))
        if structured.grammar:
            _check_size(structured.grammar)
            return self._part({LARK_OR_GBNF: structured.grammar})
        schema = structured.json_schema
        return self._json({"type": "object"} if schema is None else schema, strict=True)

    def with_calls(self, answers: list[str], chat: Chat, calls: CallFormat) -> list[str]:
        """The alternatives for the whole reply, given those for a reply that calls no tool."""
        objects = " | ".join(self._call(tool, calls) for tool in chat.callable_tools)
        self.rules.append(f"call: {objects}")
        if not calls.opener:  # these models make one call a turn
            other_answers = answers or [r"/[^{\s](?s:.*)/"]
            return ["call", *other_answers] if chat.tool_choice == "auto" else ["call"]
        several = chat.parallel_tool_calls and chat.tool_choice in ("auto", "required")
        opener = self.marker(calls.opener)
        rest = self._after_opener(calls, several)
        if chat.tool_choice != "auto":
            return [f"{opener} {rest}"]
        if answers:
            return [f"{opener} {rest}", *answers]
        return ["TEXT", f"{self.text_until('prose', calls.opener)} {rest}"]

    def marker(self, text: str) -> str:
        return f"<[{self._marker_ids[text]}]>" if text in self._marker_ids else json.dumps(text)

    def text_until(self, name: str, marker: str) -> str:
        lazy = "" if marker in self._marker_ids else "[lazy]"
        self.rules.append(f"{name}{lazy}: TEXT {self.marker(marker)}")
        return name

    def _after_opener(self, calls: CallFormat, several: bool) -> str:
        opener = self.marker(calls.opener)
        if calls.layout == "list" and calls.closer:
            more = '(", " call)*' if several else ""
            return f'"[" call {more} "]" {self.marker(calls.closer)}'
        if calls.layout == "list":  # its SentencePiece models put a space before the list
            return '" "? "[" call (", " call)* "]"' if several else '" "? "[" call "]"'
        if calls.layout == "named":
            return f"call ({opener} call)*" if several else "call"
        one = rf'"\n" call "\n" {self.marker(calls.closer)}'
        return rf'{one} ("\n" {opener} {one})*' if several else one

    def _call(self, tool: Function, calls: CallFormat) -> str:
        schema: dict[str, Any] = {"type": "object"} | (tool.parameters or {"properties": {}})
        if _lists_every_argument(schema):  # or a model may go on inventing more
            schema.setdefault("additionalProperties", False)
        arguments = self._json(schema, bool(tool.strict))
        if calls.layout == "named":
            has_ids = CALL_ID in self._marker_ids
            call_id = f"({self.marker(CALL_ID)} {_MISTRAL_ID})?" if has_ids else ""
            return f"{_literal(tool.name)} {call_id} {self.marker(ARGS)} {arguments}"
        head = _literal(f'{{"name": "{tool.name}", "{calls.arguments_key}": ')
        call_id = rf'(", \"id\": \"" {_MISTRAL_ID} "\"")?' if calls.is_mistral else ""
        return f'{head} {arguments} {call_id} "}}"'

    def _json(self, schema: dict[str, Any], strict: bool) -> str:
        style = _JSON_STYLE if strict else _JSON_STYLE | _LENIENT
        return self._part({"json_schema": schema | {OPTIONS: style}})

    def _part(self, grammar: dict[str, Any]) -> str:
        self.parts.append({"name": f"part{len(self.parts)}", **grammar})
        return f"@{self.parts[-1]['name']}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL


def _lists_every_argument(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} or not isinstance(listed, dict):
        return False
    return isinstance(required, list) and all(str(name) in listed for name in required)


def _check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it has {len(text):,} characters; the limit is {MAX_GRAMMAR_CHARS:,}")
