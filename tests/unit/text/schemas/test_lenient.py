"""A tool that is not strict loses what cannot be enforced, and keeps the rest."""

import math

import pytest

from support.schemas import CODE, beside_a_code, can_call, tools

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
BROKEN = STRING | {"pattern": "^(?!tmp)"}


def properties(count, prefix="p"):
    return {f"{prefix}{number}": INTEGER for number in range(count)}


# Each has the schema of one argument, a value that it must take, and values that it must not.
ARGUMENTS = {
    "look-ahead": (BROKEN | {"maxLength": 3}, "tmp", [1, "long"]),
    "word boundary": ({"allOf": [STRING | {"pattern": r"\ba"}, {"pattern": "z$"}]}, "z", ["a"]),
    "back-reference": (STRING | {"pattern": r"(a)\1"}, "b", [1]),
    "pydantic's Decimal": (
        {"anyOf": [{"type": "number"}, STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}]},
        "1.5",
        [None],
    ),
    "zod's email": (BROKEN | {"format": "email"}, "a@b.co", ["a"]),
    "int64": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, [0.5]),
    "uint64": (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, 2**64 - 1, [-1]),
    "a double": ({"type": "number", "minimum": 1, "maximum": 1.7e308}, 10**30, [0.5]),
    "a constant that a double rounds": ({"const": 2**53 + 1}, 2**53 + 1, [""]),
    "an odd step": ({"type": "number", "multipleOf": 0.07, "minimum": 0}, 0.14, [-0.07]),
    "steps that overflow together": (
        INTEGER | {"minimum": 0, "allOf": [{"multipleOf": 1e308}, {"multipleOf": 3}]},
        0,
        [-3],
    ),
    "names by a pattern that a listed one fits": (
        {"type": "object", "properties": {"n": INTEGER}, "additionalProperties": STRING}
        | {"propertyNames": {"pattern": "^[a-z]+$"}},
        {"n": 1, "a": ""},
        [{"n": ""}, {"a": 1}],
    ),
    "a huge length": (STRING | {"minLength": 1, "maxLength": 2**53}, "a", [""]),
    "a remote reference": (STRING | {"$ref": "https://example.invalid/a.json"}, "a", [1]),
    "a dangling reference": ({"$ref": "#/definitions/absent"}, [1], []),
    "a reference to itself": ({"$ref": "#/properties/x"}, 1, []),
    "endless recursion": (
        {"type": "object", "properties": {"x": {"$ref": "#/properties/x"}}, "required": ["x"]},
        {"x": 1},
        [],
    ),
    "draft 4": (INTEGER | {"minimum": 1, "exclusiveMinimum": True, "id": "x"}, 2, [1]),
    "draft 3": (
        {"type": "object", "properties": {"a": INTEGER | {"required": True}}},
        {"a": 1},
        [{}, {"a": ""}],
    ),
    "Python's types": ({"type": "list", "items": INTEGER}, [1], [[""]]),
    "unset fields": (STRING | {"enum": None, "items": None, "maxLength": "3"}, "long", [1]),
    "a type in place of a schema": ({"type": "array", "items": "string"}, ["a"], [1]),
    "crossed bounds": (STRING | {"minLength": 5, "maxLength": 2, "pattern": "^a"}, "a", ["b"]),
    "an enum of another type": (INTEGER | {"enum": ["1"]}, 1, [0.5]),
    "an empty enum": (STRING | {"enum": []}, "a", [1]),
    "a pattern too short": (CODE | {"minLength": 3}, "AB", ["abc"]),
    "required yet forbidden": (False, 1, []),
    "unique items": ({"type": "array", "uniqueItems": True, "items": CODE}, ["AB"], [["a"]]),
    "branches that meet": ({"oneOf": [INTEGER, {"type": "number"}]}, 1, [""]),
    "a negation with a grammar": (STRING | {"not": {"const": ""}}, "a", [""]),
    "a negation with none": (STRING | {"not": {"pattern": "a"}}, "a", [1]),
    "names with look-ahead": (
        {"type": "object", "patternProperties": {"^(?!_)": INTEGER}, "additionalProperties": False},
        {"a": 1},
        [{"a": ""}],
    ),
    "names by patterns that meet": (
        {"type": "object", "patternProperties": {"a": INTEGER, "b": INTEGER}},
        {"ab": 1},
        [1],
    ),
    "too many optional properties": (
        {"type": "object", "properties": properties(2_100), "required": ["p7"]},
        {"p7": 1, "p8": 1},
        [{}, {"p7": ""}],
    ),
    "too many combinations": (
        {"type": "object", "properties": properties(12)}
        | {"dependentRequired": {name: ["z" + name] for name in properties(12)}},
        {"p0": 1},
        [{"p0": ""}],
    ),
}


@pytest.fixture(autouse=True)
def unhurried(monkeypatch):
    monkeypatch.setattr("splitserve.text.grammar_compiler.RELAXING_S", math.inf)


@pytest.mark.parametrize(("schema", "taken", "refused"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_only_what_cannot_be_enforced_is_dropped(schema, taken, refused):
    language = tools(beside_a_code(schema))
    assert can_call(language, {"code": "AB", "x": taken})
    assert not can_call(language, {"code": "ab", "x": taken})
    assert not can_call(language, {"code": "AB"})
    assert not any(can_call(language, {"code": "AB", "x": value}) for value in refused)


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "https://example.invalid/a.json"}, {"properties": 3, "required": 4}, {"not": {}}],
    ids=str,
)
def test_the_last_resort_is_any_object_for_that_tool_alone(schema):
    language = tools(schema, beside_a_code(INTEGER))
    assert can_call(language, {"any": 1}) and not can_call(language, [])
    assert not can_call(language, {"any": 1}, 1)


def test_a_strict_tool_stays_strict_beside_a_relaxed_one():
    language = tools(beside_a_code(BROKEN), beside_a_code(CODE), strict=[1])
    assert not can_call(language, {"code": "AB", "x": "tmp"}, 1)
    with pytest.raises(ValueError, match="look-around"):
        tools(beside_a_code(CODE), beside_a_code(BROKEN), strict=[1])


def test_each_of_128_tools_keeps_its_own_patterns():
    patterns = [{"allOf": [BROKEN, {"pattern": f"^{index}$"}]} for index in range(128)]
    language = tools(*map(beside_a_code, patterns))
    for index in (0, 64, 127):
        assert can_call(language, {"code": "AB", "x": str(index)}, index)
        assert not can_call(language, {"code": "AB", "x": "tmp"}, index)


def test_prose_does_not_count_against_the_size_of_a_grammar():
    prose = "Says at length what this is for. " * 70
    member = INTEGER | {"description": prose, "examples": [prose], "x-hint": prose}
    language = tools(*[beside_a_code({"anyOf": [member]}) | {"title": prose}] * 128, strict=[0])
    for index in (0, 127):
        assert can_call(language, {"code": "AB", "x": 1}, index)
        assert not can_call(language, {"code": "AB", "x": ""}, index)


@pytest.mark.parametrize(
    "member", [{"const": {"title": "x" * 300_000}}, {"pattern": "x" * 300_000}]
)
def test_what_only_looks_like_prose_counts(member):
    with pytest.raises(ValueError, match="the limit is 262,144"):
        tools({"properties": {"description": member}})


def test_a_tool_keeps_its_arguments_when_time_has_run_out(monkeypatch):
    monkeypatch.setattr("splitserve.text.grammar_compiler.RELAXING_S", -1)
    language = tools(beside_a_code({"type": "array", "items": INTEGER}))
    assert can_call(language, {"code": "AB", "x": ["not enforced"]})
    assert not can_call(language, {"code": "ab", "x": []})
