"""Random JSON schemas, of the kinds that clients generate from their types."""

import random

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
