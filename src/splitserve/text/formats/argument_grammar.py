"""Writes the grammar of arguments that come one by one, from a schema that `schemas` rewrote.

llguidance knows only JSON. So this spells out the top level and its bare strings, and leaves
whatever is nested to llguidance.
"""

import json
import re
from collections.abc import Iterator, Mapping

import llguidance

from splitserve.text.formats.lark import TEXT, Speller, either, literal
from splitserve.text.formats.layout import ArgumentFormat
from splitserve.text.formats.literals import NUMBER
from splitserve.text.formats.patterns import key_pattern
from splitserve.text.formats.value_kinds import Kinds, argument_kinds, kind_of
from splitserve.text.schemas.containers import Written
from splitserve.text.schemas.node import Json, SchemaError
from splitserve.text.schemas.rewrite import OPTIONS, is_lenient

_ANY_FORMS: list[Json] = [
    {"type": kind} for kind in ("string", "number", "boolean", "null", "array", "object")
]
_VALUES_OF = {"boolean": [True, False], "null": [None]}
_NUMBERS = {"number": f"/{NUMBER}/", "integer": "/-?(?:0|[1-9][0-9]*)/"}
# The bare text that the reader takes for each kind of value, where the schema allows that kind.
_READ_AS = {
    "number": rf"/\s*{NUMBER}\s*/",
    "boolean": r"/\s*(?i:true|false)\s*/",
    "null": r"/\s*(?:null|None)\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}
_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,28}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL}){{0,6}}"
# The usual values of the formats that llguidance has for JSON strings only.
_FORMATS = {
    "duration": r"P(?:\d+W|\d+D|(?:\d+D)?T(?:\d+H(?:\d+M)?|\d+M(?:\d+S)?|\d+S))",
    "email": rf"[\w+-]{{1,20}}(?:\.[\w+-]{{1,20}}){{0,2}}@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": "[0-9a-fA-F]{1,4}(?::[0-9a-fA-F]{1,4}){7}",
    "uri": rf"[a-z]+://{_HOST}(?::\d{{1,5}})?(?:[/?](?:[\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{{2}})*)?",
}
_REGEX_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')
_SINGLE_QUOTED = r"""/'(?:[^'\\]|\\[\\'"nrt])*'/"""
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"


class ArgumentGrammar:
    """`given` is the schema as the client sent it, from which the reader takes values' types."""

    def __init__(self, layout: ArgumentFormat, marker_ids: Mapping[str, int], given: Json) -> None:
        self._layout = layout
        self._speller = Speller(marker_ids)
        self._given = given
        self._is_strict = not is_lenient(given)
        self._schema: Json = {}
        self._rules: dict[str, str] = {}  # the name of each body

    def write(self, schema: Json) -> str:
        """Raises SchemaError."""
        self._schema, self._rules = schema, {}
        forms = self._forms(schema["allOf"][0] if "allOf" in schema else schema)
        objects = [self._object(each) for form in forms for each in _as_objects(form)]
        if not objects:
            raise SchemaError("the arguments of a tool must be an object")
        rules = [f"{name}: {body}" for body, name in self._rules.items()]
        return "\n".join([f"start: {either(objects)}", *rules])

    def _object(self, form: Json) -> str:
        if self._is_strict and form.keys() & {"minProperties", "maxProperties"}:
            raise SchemaError("a count of arguments cannot be enforced in this model's format")
        listed, required = form.get("properties", {}), form.get("required", ())
        separator = self._speller.spell(self._layout.separator)
        # `first` is a list that has no argument yet, and `rest` one that goes on after some.
        first = rest = '""'
        if other := self._other_argument(form):
            rest = self._rule(f"({separator} {other})*")
            first = self._rule(f"({other} {rest})?")
        for key in reversed(listed):
            argument = self._listed_argument(key, listed[key], key in required)
            if argument and key in required:
                first, rest = f"{argument} {rest}", self._rule(f"{separator} {argument} {rest}")
            elif argument:
                first = self._rule(f"{argument} {rest} | {first}")
                rest = self._rule(f"({separator} {argument})? {rest}") if separator else first
        return first

    def _listed_argument(self, key: str, member: Written, is_required: bool) -> str:
        if not re.fullmatch(key_pattern(self._layout.argument), key) or key != key.strip():
            if is_required and self._is_strict:
                raise SchemaError(f"this model's format cannot write an argument named {key!r}")
            return ""
        starts = [self._speller.spell(start, key=key) for start in self._layout.starts]
        return self._argument(starts, member, argument_kinds(self._given, key))

    def _other_argument(self, form: Json) -> str:
        """One that the schema does not list. Patterns of names are too much to follow."""
        member = form.get("additionalProperties", True)
        if "patternProperties" in form:
            member = not self._is_strict
        key = _OTHER_KEY
        if listed := form.get("properties"):
            key += f" & ~{either([*map(literal, listed)])}"
        if not member:
            return ""
        starts = []
        for start in self._layout.starts:
            before, _, after = start.partition("$key")
            spelt = [self._speller.spell(before), self._terminal(key), self._speller.spell(after)]
            starts.append(" ".join(spelt))
        return self._argument(starts, member, argument_kinds(self._given, ""))

    def _argument(self, starts: list[str], member: Written, kinds: Kinds) -> str:
        forms = self._forms(member)
        if not forms:
            return ""
        if self._layout.is_python:
            listed = [value for form in forms for value in form.get("enum", ())]
            names = [value for value in listed if isinstance(value, str) and value.isprintable()]
            words = [literal(repr(value)) for value in (*_words(forms), *names)]
            words += [_SINGLE_QUOTED] if {"type": "string"} in forms else []
            return self._rule(f"{starts[0]} {either([self._json(forms), *words])}")
        strings = [form for form in forms if _kind(form) == "string"]
        others = [form for form in forms if _kind(form) != "string"]
        if self._layout.json_argument:
            values = [self._bare([*map(self._string, strings)]), self._nested(others)]
            return self._rule(
                " | ".join(f"{s} {v}" for s, v in zip(starts, values, strict=True) if v)
            )
        # One lexeme must have all that begins like a string: the lexer never goes back.
        bare = [self._unmistakable(self._string(form), kinds) for form in strings]
        bare += [literal(spell(value)) for value in _words(others) for spell in (json.dumps, repr)]
        nested = [form for form in others if _kind(form) not in _VALUES_OF]
        if strings:
            bare += [pattern for form in nested for pattern in _number_patterns(form)]
            nested = [form for form in nested if not _number_patterns(form)]
        values = [value for value in (self._bare(bare), self._nested(nested)) if value]
        return self._rule(f"{starts[0]} {either(values)}")

    def _string(self, form: Json) -> str:
        if "enum" in form:
            return either([*map(literal, form["enum"])])
        patterns = [TEXT]
        for rule in (form, *form.get("allOf", ())):
            if "pattern" in rule:
                patterns.append(_regex(_anywhere(rule["pattern"])))
            if "format" in rule and self._is_strict:
                patterns.append(_regex(_FORMATS[rule["format"]]))
            if rule.keys() & {"minLength", "maxLength"}:
                patterns.append(
                    f"/(?s:.){{{rule.get('minLength', 0)},{rule.get('maxLength', '')}}}/"
                )
        return f"({' & '.join(patterns)})"

    def _unmistakable(self, string: str, kinds: Kinds) -> str:
        """Without the strings that would be read as another kind of value, and then be invalid."""
        others = [pattern for kind, pattern in _READ_AS.items() if kind in kinds]
        return f"({string} & ~{either(others)})" if others and self._is_strict else string

    def _bare(self, values: list[str]) -> str:
        """A value and its end, which it cannot contain."""
        if not values:
            return ""
        start, rest = self._speller.split(self._layout.end)
        marker = literal(self._layout.end.strip())
        value = f"({either(values)} & ~({TEXT} {marker} {TEXT}))"
        terminal = self._terminal(f"{value} {literal(start)}" if start else value)
        return f"{terminal} {self._speller.spell(rest)}"

    def _nested(self, forms: list[Json]) -> str:
        return f"{self._json(forms)} {self._speller.spell(self._layout.end)}" if forms else ""

    def _json(self, forms: list[Json]) -> str:
        """Has only the definitions that it uses, since each argument gets a copy."""
        schema: Json = {"anyOf": forms, "$defs": {}}
        waiting = _REFERENCE.findall(json.dumps(forms))
        while waiting:
            name = waiting.pop()
            if name not in schema["$defs"] and name in self._schema.get("$defs", ()):
                schema["$defs"][name] = self._schema["$defs"][name]
                waiting += _REFERENCE.findall(json.dumps(schema["$defs"][name]))
        style = (self._schema if OPTIONS in self._schema else self._given)[OPTIONS]
        return self._rule(f"%json {json.dumps({OPTIONS: style} | schema)}")

    def _forms(self, member: Written) -> list[Json]:
        while isinstance(member, dict) and "$ref" in member:
            member = self._schema["$defs"][member["$ref"].rpartition("/")[2]]
        if isinstance(member, bool):
            return _ANY_FORMS if member else []
        forms: list[Json] = member.get("anyOf", [member])
        return forms

    def _rule(self, body: str) -> str:
        return self._rules.setdefault(body, f"rule{len(self._rules)}")

    def _terminal(self, body: str) -> str:
        return self._rules.setdefault(body, f"WORD{len(self._rules)}")


def _kind(form: Json) -> str:
    return kind_of(form["enum"][0]) if "enum" in form else str(form["type"])


def _as_objects(form: Json) -> Iterator[Json]:
    if _kind(form) == "object" and "enum" not in form:
        yield form
    elif _kind(form) == "object":
        for value in form["enum"]:
            members = {key: {"enum": [member]} for key, member in value.items()}
            yield {"properties": members, "required": [*value], "additionalProperties": False}


def _words(forms: list[Json]) -> list[bool | None]:
    """The values that Python and JSON spell differently."""
    worded = [form for form in forms if _kind(form) in _VALUES_OF]
    return [value for form in worded for value in form.get("enum", _VALUES_OF[_kind(form)])]


def _number_patterns(form: Json) -> list[str]:
    """None for a number with bounds."""
    if "enum" in form and _kind(form) == "number":
        return [literal(json.dumps(value)) for value in form["enum"]]
    return [_NUMBERS[form["type"]]] if form.keys() == {"type"} and _kind(form) in _NUMBERS else []


def _regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, 'dw')}/"


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, and Lark's must match all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _REGEX_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    whole = []
    for pieces in branches:
        pieces = pieces[1:] if pieces[:1] == ["^"] else ["(?s:.*)", *pieces]
        whole.append("".join(pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, "(?s:.*)"]))
    return f"(?:{'|'.join(whole)})"
