"""A strict schema's grammar has no invalid document, and keeps those that a client expects."""

import json

import pytest

from support.schemas import Language, validator_of

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def obj(properties, *required, **keywords):
    return {"type": "object", "properties": properties, "required": list(required), **keywords}


def closed(properties, *required, **keywords):
    return obj(properties, *required, additionalProperties=False, **keywords)


def pet(kind):
    return obj({"kind": {"const": kind}, kind: INTEGER}, "kind")


# Each has a schema, documents that must stay possible, and documents that must not be.
ACCEPTED = {
    "names that are strings": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{}, {"a": 1, "b": 2}],
        [{"a": "1"}],
    ),
    "names from a list": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        [{"a": 1, "b": 2}],
        [{"c": 1}],
    ),
    "names by a pattern": (
        obj({"Bad": STRING}, propertyNames={"pattern": "^[a-z]+$"}),
        [{"any": 1}],
        [{"Bad": ""}, {"1": 1}],
    ),
    "names by a pattern that a listed one fits": (
        obj(
            {"n": INTEGER}, "n", additionalProperties=STRING, propertyNames={"pattern": "^[a-z]+$"}
        ),
        [{"n": 1}],
        [{"n": ""}, {"n": 1, "a": 1}, {"n": 1, "B": ""}],
    ),
    "names by a pattern, all of one type": (
        obj({"n": STRING}, additionalProperties=STRING, propertyNames={"pattern": "^[a-z]+$"}),
        [{"n": "", "a": ""}],
        [{"B": ""}],
    ),
    "names by their length": (obj({}, propertyNames={"maxLength": 2}), [{"ab": 1}], [{"abc": 1}]),
    "an unknown format": ({"type": "string", "format": "file-path"}, ["/a b"], [1]),
    "a format that validators check": ({"type": "string", "format": "regex"}, ["^(a|b)+$"], ["("]),
    "leap years": (
        {"type": "string", "format": "date"},
        ["2024-02-29", "2000-02-29", "0001-12-31"],
        ["2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31"],
    ),
    "annotations": (
        {"type": "array", "uniqueItems": False, "deprecated": True, "x-order": {"not": 1}},
        [[1, 1]],
        [],
    ),
    "unique among one": ({"type": "array", "uniqueItems": True, "maxItems": 1}, [[1]], [[1, 1]]),
    "a keyword of another type": (INTEGER | {"uniqueItems": True, "pattern": "(?=a)"}, [1], []),
    "int64": (
        INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1},
        [0, 1234567890123456789, -1234567890123456789],
        [2**63, -(2**63) - 1],
    ),
    "uint64": (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, [2**62], [-1, 2**64]),
    "a double": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-2.5, 10**15], []),
    "the least double": ({"type": "number", "minimum": 5e-324}, [0.001], [0]),
    "a bound that a double rounds": (INTEGER | {"minimum": 2**53 + 1}, [2**53 + 2], [2**53]),
    "just above 0": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0]),
    "just below 0": ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, [-0.25], [0]),
    "no limit to a length": (STRING | {"maxLength": 2**53 - 1}, ["abc"], []),
    "a length written as a float": (STRING | {"maxLength": 2.0}, ["ab"], ["abc"]),
    "JavaScript's plain braces": (STRING | {"pattern": "^{[a[]{2}}$"}, ["{a[}"], ["aa"]),
    "oneOf with a tag behind references": (
        {
            "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}],
            "discriminator": {"propertyName": "kind"},
            "$defs": {"cat": pet("cat"), "dog": pet("dog")},
        },
        [{"kind": "cat", "cat": 1}, {"kind": "dog"}],
        [{"kind": "cat", "cat": ""}],
    ),
    "oneOf by what is required": (
        obj({"a": INTEGER, "b": INTEGER}, oneOf=[{"required": ["a"]}, {"required": ["b"]}]),
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "oneOf of open objects": (
        {"oneOf": [obj({"a": INTEGER}, "a"), obj({"b": INTEGER}, "b")]},
        [{"a": 1}, {"b": 1, "c": 1}],
        [{"a": 1, "b": 1}],
    ),
    "oneOf by patterns": (
        STRING | {"oneOf": [{"pattern": "^a"}, {"pattern": "^b"}]},
        ["ab", "ba"],
        ["c"],
    ),
    "oneOf of ranges that meet": (
        INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]},
        [2, 6],
        [3, 5],
    ),
    "not these strings": (STRING | {"not": {"enum": ["", "ab"]}}, ["a", "abc", "b"], ["", "ab"]),
    "if and else": (
        closed({"on": {"type": "boolean"}, "a": INTEGER, "b": INTEGER}, "on")
        | {"if": {"properties": {"on": {"const": True}}}}
        | {"then": {"required": ["a"]}, "else": {"required": ["b"]}},
        [{"on": True, "a": 1}, {"on": False, "b": 1}],
        [{"on": True, "b": 1}, {"on": False}],
    ),
    "dependencies": (
        DRAFT_7 | obj({"a": INTEGER, "b": INTEGER}, dependencies={"a": ["b"]}),
        [{}, {"b": 1}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    "unevaluated properties": (
        {"allOf": [obj({"a": INTEGER}), obj({"b": INTEGER})], "unevaluatedProperties": False},
        [{"a": 1, "b": 1}],
        [{"c": 1}],
    ),
    "contains": ({"type": "array", "contains": {"const": 1}}, [[1, 2]], [[], [2]]),
    "counts of properties": (
        obj({"a": INTEGER, "b": INTEGER}, minProperties=1, maxProperties=9),
        [{"b": 1}, {"a": 1, "b": 1}],
        [{}],
    ),
    "draft 4": (
        DRAFT_4 | INTEGER | {"id": "urn:n", "minimum": 1, "exclusiveMinimum": True},
        [2],
        [1],
    ),
    "an old tuple around another keyword": (
        DRAFT_7 | {"type": "array", "items": [INTEGER], "allOf": [{}], "additionalItems": False},
        [[1]],
        [[1, 2]],
    ),
    "recursion with siblings": (
        obj({"next": {"$ref": "#", "maxProperties": 9, "x-note": 1}}),
        [{"next": {"next": {}}}],
        [{"next": 1}],
    ),
    "an anchor and an id": (
        obj({"a": {"$ref": "#n"}, "b": {"$ref": "b.json"}})
        | {"$id": "https://example.invalid/a.json"}
        | {"$defs": {"a": INTEGER | {"$anchor": "n"}, "b": STRING | {"$id": "b.json"}}},
        [{"a": 1, "b": ""}],
        [{"a": ""}, {"b": 1}],
    ),
    "an unused definition": (INTEGER | {"$defs": {"a": {"$ref": "other.json"}}}, [1], []),
    "properties named like keywords": (
        closed({"format": INTEGER, "not": STRING, "$ref": INTEGER, "title": STRING}, "format"),
        [{"format": 1, "not": "", "$ref": 2, "title": ""}],
        [{}, {"format": 1, "title": 1}],
    ),
    "data that looks like keywords": (
        {"enum": [{"format": "x", "uniqueItems": False}], "default": {"$ref": "absent"}},
        [{"format": "x", "uniqueItems": False}],
        [{}],
    ),
    "true is not 1": ({"enum": [1, True, 0], "not": {"const": 1.0}}, [True, 0], [1]),
    "a control character": (obj({"a": {"const": "\x1b"}}), [{"a": "\x1b"}], []),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), ACCEPTED.values(), ids=ACCEPTED)
def test_a_schema_keeps_its_documents_and_gains_none(schema, valid, invalid):
    language, validator = Language.of_schema(schema), validator_of(schema)
    for documents, expected in ((valid, True), (invalid, False)):
        for document in documents:
            assert validator.is_valid(document) == language.has_document(document) == expected
    texts = list(language.texts(10))
    assert texts and all(validator.is_valid(json.loads(text)) for text in texts)


def test_a_listed_name_cannot_come_again_in_another_spelling():
    language = Language.of_schema(obj({"a": INTEGER}, "a"))
    assert language.has('{"a": 1, "b": "\\n"}')
    assert not language.has('{"a": 1, "\\u0061": "text"}')


@pytest.mark.parametrize(
    ("member", "value", "is_open"),
    [
        (STRING | {"pattern": r"^[^\x00-\x1f]*$"}, "a", False),
        ({"const": "\x1b"}, "\x1b", False),
        (STRING | {"pattern": r"^\u{1b}$"}, "\x1b", False),
        (STRING | {"pattern": r"^\x{1f600}$"}, "\U0001f600", True),
    ],
)
def test_nor_can_it_where_the_schema_needs_such_escapes(member, value, is_open):
    schema = obj({"a": INTEGER, "b": member, "map": {"type": "object"}}, "a")
    language = Language.of_schema(schema)
    assert not language.has('{"a": 1, "\\u0061": "text"}')
    assert language.has_document({"a": 1, "b": value, "map": {"any": 1}})
    assert language.has_document({"a": 1, "other": 1}) == is_open


def test_properties_come_in_the_order_of_the_schema():
    schema = {"allOf": [obj({"b": INTEGER}, "b")], **obj({"c": INTEGER, "a": INTEGER}, "a", "c")}
    language = Language.of_schema(schema)
    assert language.has_document({"b": 1, "c": 1, "a": 1})
    assert not language.has_document({"a": 1, "b": 1, "c": 1})


def test_an_optional_property_that_could_never_end_is_left_out():
    endless = {"$ref": "#/$defs/endless"}
    language = Language.of_schema(
        closed({"a": endless}) | {"$defs": {"endless": obj({"a": endless}, "a")}}
    )
    assert set(language.texts(20)) == {"{}"} and len(list(language.texts(20))) == 20


WIDE = [obj({f"p{branch}_{n}": STRING for n in range(300)}) for branch in range(10)]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (STRING | {"pattern": "^(?!a)"}, "look-around"),
        ({"anyOf": [STRING | {"pattern": r"\ba"}, {"type": "null"}]}, "lookarounds"),
        ({"type": ["string", "null"], "not": STRING | {"pattern": "a"}}, "turns on pattern"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "must not be an integer"),
        ({"const": 2**53 + 1}, "too many digits"),
        (INTEGER | {"minimum": 2**64}, "beyond 9.2e"),
        (INTEGER | {"allOf": [{"multipleOf": 1e308}, {"multipleOf": 3}]}, "multipleOf"),
        ({"type": "object", "minProperties": 2}, "may repeat a name"),
        (obj({"a": {"$ref": "#"}}, "a"), "contain itself"),
        ({"anyOf": [{"$ref": "#"}, INTEGER]}, "leads back to itself"),
        (obj({"a": INTEGER | {"enum": ["1"]}}, "a"), "property 'a': no value meets its enum, type"),
        ({"$dynamicRef": "#a"}, "dynamicRef cannot be enforced"),
        ({"properties": []}, "properties must be an object"),
        (STRING | {"minLength": 100_000}, "the limit is 65,536"),
        (obj({"a": obj({"b": {"anyOf": WIDE}})}), "too many alternatives"),
        (obj({}, *map(str, range(10_001))), "the limit is 10,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, message):
    with pytest.raises(ValueError, match=message):
        Language.of_schema(schema)
