"""Random schemas, checked against a validator."""

import json
import math

import jsonschema

from support.schemas import Language, beside_a_code, can_call, tangled_schema, tools, validator_of


def test_random_walks_through_tangled_schemas_give_only_valid_documents():
    documents = 0
    for seed in range(400):
        schema = tangled_schema(seed)
        try:
            language = Language.of_schema(schema)
        except ValueError:
            continue
        for text in language.texts(8, max_bytes=60):
            assert validator_of(schema).is_valid(json.loads(text)), (schema, text)
            documents += 1
    assert documents > 1500


def test_no_tangled_schema_is_refused_or_loses_a_valid_value(monkeypatch):
    monkeypatch.setattr("splitserve.text.grammar_compiler.RELAXING_S", math.inf)
    values = [None, True, 0, 1, 1.5, "", "ab", [], [1], ["a"], {}, {"a": 1}, {"not": "a"}]
    for seed in range(150):
        text = json.dumps(beside_a_code(tangled_schema(seed)))
        schema = json.loads(text.replace('"#"', '"#/properties/x"'))
        language, validator = tools(schema), jsonschema.Draft202012Validator(schema)
        for arguments in ({"code": "AB", "x": value} for value in values):
            assert can_call(language, arguments) or not validator.is_valid(arguments), schema
