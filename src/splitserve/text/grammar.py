"""Writes a request's output format, tool calls and reasoning as one llguidance grammar."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

import llguidance

from splitserve.core.requests.chat import Chat, Function
from splitserve.core.requests.sampling import StructuredOutputs
from splitserve.text.formats.lark import TEXT, Speller, either, literal
from splitserve.text.formats.layout import CallFormat, ReasoningFormat
from splitserve.text.grammar_compiler import KEYED_ARGUMENTS, LARK_OR_GBNF
from splitserve.text.markup import Markup
from splitserve.text.schemas.rewrite import OPTIONS, without_annotations

MAX_GRAMMAR_CHARS = 256 * 1024
# Free to choose its whitespace, a model may write nothing else until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Otherwise text that has to come next is tokenised whole, and "</s>" in it becomes the end token.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_NEWLINES = r"/\n{1,2}/?"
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
    thoughts = markup.thoughts if markup and markup.reasoning != "none" else None
    header = writer.spell(thoughts.answer_header) if thoughts else ""
    options = [f"{header} ({writer.answer(structured)})"] if structured else []
    if chat and markup and constrains_calls(chat, structured):
        options = writer.with_calls(options, chat, markup.calls, header)
    thought = writer.thought(thoughts, markup.reasoning == "begun") if thoughts and markup else ""
    lark = [_NO_FORCING, f"start: {thought} {either(options)}", *writer.rules]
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
        self._speller = Speller(marker_ids)
        self.spell = self._speller.spell

    def answer(self, structured: StructuredOutputs) -> str:
        if structured.regex is not None:
            _check_size(structured.regex)
            if (len(structured.regex) - len(structured.regex.rstrip("\\"))) % 2:
                raise ValueError("the regex ends in a backslash that escapes nothing")
            pattern = llguidance.regex_to_lark(structured.regex, "dw")  # \d and \w in ASCII
            return f"/{pattern}/" if pattern else '""'
        if structured.choice:
            _check_size("".join(structured.choice))
            return " | ".join(map(literal, structured.choice))
        if structured.grammar:
            _check_size(structured.grammar)
            return self._part({LARK_OR_GBNF: structured.grammar})
        schema = structured.json_schema
        return self._json({"type": "object"} if schema is None else schema, strict=True)

    def thought(self, thoughts: ReasoningFormat, has_begun: bool) -> str:
        after = self.spell(thoughts.next_message) or _NEWLINES
        rest = f"{self._text_until('thought', thoughts.closer)} {after}"
        spacing = "" if thoughts.has_channels else _NEWLINES
        return rest if has_begun else f"({spacing} {self.spell(thoughts.opener)} {rest})?"

    def with_calls(
        self, answers: list[str], chat: Chat, calls: CallFormat, header: str
    ) -> list[str]:
        """The alternatives for the whole reply, given those for a reply that calls no tool."""
        each_call = [self._call(tool, calls) for tool in chat.callable_tools]
        self.rules.append(f"call: {either(each_call)}")
        rest = self._after_opener(chat, calls)
        spacing = _NEWLINES if calls.before[:1].isspace() else ""
        only_calls = f"{spacing} {self.spell(calls.opener)} {rest}"
        if chat.tool_choice != "auto" or answers:
            return [only_calls, *(answers if chat.tool_choice == "auto" else ())]
        if calls.opener:
            return [TEXT, f"{self._text_until('prose', calls.opener)} {rest}"]
        first = re.escape((calls.before + calls.call)[0])
        return [only_calls, f"{header} {TEXT}" if header else rf"/[^{first}\s](?s:.*)/"]

    def _text_until(self, name: str, marker: str) -> str:
        start, rest = self._speller.split(marker)
        if not rest:
            self.rules.append(f"{name}[lazy]: {TEXT} {literal(marker)}")
            return name
        # What stands before the marker's first token must end the text's own lexeme.
        self.rules.append(f"{name.upper()}: {TEXT} {self.spell(start)}")
        return f"{name.upper()} {self.spell(rest)}"

    def _after_opener(self, chat: Chat, calls: CallFormat) -> str:
        """Versions of a model differ in the spacing between markers, so that is optional."""
        before = calls.before.lstrip().removeprefix(calls.opener)
        separator = self._spaced(calls.separator or "")
        opener = self.spell(calls.opener) if calls.repeats_opener else ""
        may_be_several = chat.parallel_tool_calls and chat.tool_choice in ("auto", "required")
        is_several = may_be_several and calls.separator is not None
        more = f"({separator} {opener} call)*" if is_several else ""
        # A model that ends on a newline must not be made to write another call after it.
        last = separator if (calls.separator or "").isspace() else ""
        return f"{self._spaced(before)} call {more} {last} {self.spell(calls.after)}"

    def _spaced(self, layout: str) -> str:
        bare = layout.lstrip()
        spacing = layout.removesuffix(bare)
        return (f"{literal(spacing)}? " if spacing else "") + self.spell(bare)

    def _call(self, tool: Function, calls: CallFormat) -> str:
        schema: dict[str, Any] = {"type": "object"} | (tool.parameters or {"properties": {}})
        if _lists_every_argument(schema):  # or a model may go on inventing more
            schema.setdefault("additionalProperties", False)
        arguments = self._json(schema, bool(tool.strict))
        if calls.arguments:
            layout = dataclasses.asdict(calls.arguments)
            self.parts[-1][KEYED_ARGUMENTS] = {"layout": layout, "markers": dict(self._marker_ids)}
        heads = [
            self.spell(head.removeprefix(calls.opener), name=tool.name) for head in calls.heads
        ]
        return f"{either(heads)} {arguments} {either([*map(self.spell, calls.tails)])}"

    def _json(self, schema: dict[str, Any], strict: bool) -> str:
        style = _JSON_STYLE if strict else _JSON_STYLE | _LENIENT
        return self._part({"json_schema": schema | {OPTIONS: style}})

    def _part(self, grammar: dict[str, Any]) -> str:
        self.parts.append({"name": f"part{len(self.parts)}", **grammar})
        return f"@{self.parts[-1]['name']}"


def _lists_every_argument(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} or not isinstance(listed, dict):
        return False
    return isinstance(required, list) and all(str(name) in listed for name in required)


def _check_size(text: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it has {len(text):,} characters; the limit is {MAX_GRAMMAR_CHARS:,}")
