"""Random JSON schemas, and random documents from their grammars."""

import functools
import json
import random

import jsonschema
from llguidance import LLTokenizer

from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import StructuredOutputs
from splitserve.text.formats.known import HERMES
from splitserve.text.grammar import write_grammar
from splitserve.text.grammar_compiler import Converter, compile_grammar
from splitserve.text.markup import Markup
from support.checkpoints import EOS, byte_tokenizer

CODE = {"type": "string", "pattern": "^[A-Z]{2}$"}
_FORMATS = jsonschema.Draft202012Validator.FORMAT_CHECKER
_LEAVES = [
    {"type": "string", "maxLength": 8},
    {"type": "string", "minLength": 2, "maxLength": 5},
    {"type": "string"},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uuid"},
    {"type": "integer", "minimum": -40, "maximum": 1200},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": 90, "multipleOf": 5},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "boolean"},
    {"type": ["null", "boolean"]},
    {"enum": ["red", 'say "hi"', "grün 🙂", 3, None]},
    {"const": {"fixed": [1, 2]}},
    {"$ref": "#/$defs/tree"},
]
_TREE = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/tree"}]}},
    "required": ["next"],
    "additionalProperties": False,
}


def random_schema(seed):
    """Of the kinds that clients generate from their types."""
    rng = random.Random(seed)

    def draw(depth):
        kind = rng.choice(["leaf", "object", "object", "array", "anyOf"]) if depth else "leaf"
        if kind == "object":
            names = rng.sample(["id", "name", "a b", "größe", "type"], rng.randint(1, 3))
            return {
                "type": "object",
                "properties": {name: draw(depth - 1) for name in names},
                "required": names[: rng.randint(0, 3)],
                "additionalProperties": False,
            }
        if kind == "array":
            least = rng.randint(0, 2)
            return {"type": "array", "items": draw(depth - 1), "minItems": least, "maxItems": 3}
        if kind == "anyOf":
            return {"anyOf": [draw(depth - 1), draw(depth - 1)]}
        return rng.choice(_LEAVES)

    return draw(2) | {"title": f"Schema {seed}", "$defs": {"tree": _TREE}}


def tangled_schema(seed):
    """Any keywords in any order, over so few names and values that they often meet."""
    rng = random.Random(seed)
    names = ["a", "b", "type", "not"]
    numbers = [-2, -0.5, 0, 0.25, 1, 1.5, 3, 10]
    values = [None, True, False, 0, 1, 1.5, "", "a", "ab", [], [1], {}, {"a": 1}, {"not": {}}]
    types = ["null", "boolean", "integer", "number", "string", "array", "object", "object"]

    def draw(depth):
        if rng.random() < 0.05:
            return rng.random() < 0.7

        def child():
            return draw(depth - 1)

        def children():
            return [child() for _ in range(rng.randint(1, 3))]

        def some(items):
            return rng.sample(items, rng.randint(1, 3))

        def member():
            return {"$ref": "#"} if rng.random() < 0.1 else child()

        leaves = {
            "any": {"enum": lambda: some(values), "const": lambda: rng.choice(values)},
            "number": dict.fromkeys(
                ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"],
                lambda: rng.choice(numbers),
            )
            | {"multipleOf": lambda: rng.choice([0.5, 2, 3])},
            "string": dict.fromkeys(["minLength", "maxLength"], lambda: rng.randint(0, 3))
            | {"pattern": lambda: rng.choice(["^a", "b$", "^[ab]+$", "^(?!a)"])},
            "array": dict.fromkeys(["minItems", "maxItems"], lambda: rng.randint(0, 2))
            | {"uniqueItems": lambda: rng.random() < 0.3},
            "object": dict.fromkeys(["minProperties", "maxProperties"], lambda: rng.randint(0, 2))
            | {
                "required": lambda: some(names)[:2],
                "dependentRequired": lambda: {rng.choice(names): some(names)},
            },
        }
        inner = {
            "any": dict.fromkeys(["allOf", "anyOf", "oneOf"], children)
            | dict.fromkeys(["not", "if", "then", "else"], child),
            "array": dict.fromkeys(["items", "contains", "unevaluatedItems"], member)
            | {"prefixItems": children},
            "object": dict.fromkeys(["additionalProperties", "unevaluatedProperties"], member)
            | {
                "properties": lambda: {name: member() for name in some(names)},
                "patternProperties": lambda: {rng.choice(["^a", "t"]): child()},
                "propertyNames": child,
                "dependentSchemas": lambda: {rng.choice(names): child()},
            },
        }
        kind = rng.choice(types)
        groups = ["any", kind.replace("integer", "number")]
        tables = [leaves, inner] if depth > 0 else [leaves]
        makers = [item for table in tables for key in groups for item in table.get(key, {}).items()]
        schema = {
            key: make() for key, make in rng.sample(makers, rng.randint(0, min(3, len(makers))))
        }
        if kind == "object" and depth > 0 and rng.random() < 0.6:
            schema["properties"] = inner["object"]["properties"]()
        return schema | ({"type": kind} if rng.random() < 0.7 else {})

    return {"allOf": [draw(rng.randint(1, 3))]}


@functools.cache
def byte_level():
    return LLTokenizer(byte_tokenizer().backend_tokenizer.to_str(), eos_token=[EOS])


class Language:
    """The texts that a worker would allow under a grammar. Raises ValueError if it is refused."""

    def __init__(self, grammar):
        self._start = compile_grammar(byte_level(), Converter(byte_level()).convert(grammar))

    @classmethod
    def of_schema(cls, schema):
        return cls(write_grammar(StructuredOutputs(json=schema), None, None, {}))

    def has(self, text):
        matcher = self._start.deep_copy()
        for token in byte_level().tokenize_str(text):
            matcher.compute_bitmask()
            matcher.consume_token(token)
        return matcher.is_accepting() and not matcher.is_error()

    def has_document(self, document):
        return self.has(json.dumps(document, ensure_ascii=False))

    def texts(self, count, max_bytes=200):
        """Those of `count` random walks that end in time. No walk may meet an error."""
        rng, tokenizer = random.Random(0), byte_level()
        favourites = [*tokenizer.tokenize_str('""""}}]]{[,,ab01.-'), EOS]
        for _ in range(count):
            matcher, tokens = self._start.deep_copy(), []
            while len(tokens) < max_bytes:
                mask = matcher.compute_logit_bias()
                assert not matcher.is_error(), matcher.get_error()
                allowed = [token for token in favourites if mask[token]]
                if not allowed or rng.random() < 0.25:
                    allowed = [token for token, bias in enumerate(mask) if bias]
                if (token := rng.choice(allowed)) == EOS:
                    yield tokenizer.decode_str(tokens)
                    break
                tokens.append(token)
                matcher.consume_token(token)


def validator_of(schema):
    return jsonschema.validators.validator_for(schema)(schema, format_checker=_FORMATS)


def tools(*schemas, strict=()):
    functions = [
        {"name": f"f{index}", "parameters": schema, "strict": index in strict}
        for index, schema in enumerate(schemas)
    ]
    chat = Chat(
        messages=[{"role": "user", "content": "Go"}],
        tools=[{"type": "function", "function": function} for function in functions],
        tool_choice="required",
    )
    return Language(write_grammar(None, chat, Markup("none", HERMES, {}), {}))


def can_call(language, arguments, index=0):
    call = json.dumps({"name": f"f{index}", "arguments": arguments})
    return language.has(f"<tool_call>\n{call}\n</tool_call>")


def beside_a_code(schema):
    return {"type": "object", "properties": {"code": CODE, "x": schema}, "required": ["code", "x"]}
