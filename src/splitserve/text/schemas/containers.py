"""Writes the array or the object of a case."""

import math
from typing import Protocol

from splitserve.text.schemas.case import Case, Nodes
from splitserve.text.schemas.node import Json, SchemaError, of_kind, one_of_values
from splitserve.text.schemas.probes import is_satisfiable, matches

# Any of them may come next, so a mask's cost grows with them: to about 25 ms.
MAX_OPTIONAL_PROPERTIES = 2_048
MAX_PROPERTIES = 10_000  # the time to compile them grows with their square: to about a second
_MAX_CONTAINED = 64
Written = Json | bool


class Members(Protocol):
    """What a container needs of the writer."""

    lenient: bool
    closes_objects: bool

    def member(self, nodes: Nodes) -> Written: ...

    def strings(self, nodes: Nodes) -> list[Json]: ...

    def give_up(self, problem: str) -> None: ...


def write_array(case: Case, writer: Members) -> Json | None:
    least, most = case.size("Items")
    if case.each("uniqueItems") and most > 1:
        writer.give_up("uniqueItems cannot be enforced")
    contained = _contained(case, writer)
    length = max([len(contained), *map(len, case.each("prefixItems"))])
    least = max(least, len(contained))
    if least > most:
        return None
    prefix = [
        writer.member(case.item(index) + contained[index : index + 1])
        for index in range(int(min(length, most)))
    ]
    rest = writer.member(case.item(math.inf)) if most > length else False
    if False in [*prefix, rest][:least]:
        if not writer.lenient:
            return None
        least = [*prefix, rest].index(False)
    array: Json = {"type": "array", "prefixItems": prefix, "items": rest, "minItems": least}
    if most < math.inf:
        array["maxItems"] = min(most, 2**63)
    return array


def _contained(case: Case, writer: Members) -> Nodes:
    """The items that `contains` asks for, which are made to come first."""
    contained: Nodes = ()
    for part in case.parts if not writer.lenient else ():
        if "contains" in part:
            count = part.get("minContains", 1)
            if part.get("maxContains", math.inf) < case.size("Items")[1]:
                raise SchemaError("maxContains cannot be enforced")
            if count > _MAX_CONTAINED:
                raise SchemaError(f"minContains is {count:,}; the limit is {_MAX_CONTAINED}")
            contained += (part["contains"],) * count
    return contained


def write_object(case: Case, writer: Members) -> Json | None:
    others = writer.member(tuple(case.each("additionalProperties")))
    patterns = _patterns(case, writer)
    names = case.names()
    if writer.closes_objects and (names or patterns):
        others = False
    if not others:
        patterns = {pattern: member for pattern, member in patterns.items() if member}
    if rules := tuple(rule for rule in case.each("propertyNames") if rule):
        allowed = writer.strings(rules)
        if all("enum" in form for form in allowed):
            names += [name for form in allowed for name in form["enum"]]
            others, patterns = False, {}
        elif {"type": "string"} not in allowed and (others or patterns):
            if not patterns and len(allowed) == 1 and (pattern := _as_pattern(allowed[0])):
                if _suits_listed_names(pattern, others, case, writer):
                    others, patterns = False, {pattern: others}
                elif not writer.lenient:
                    others = False
            else:
                writer.give_up("propertyNames cannot be enforced with more than one rule")
    if len(names) > MAX_PROPERTIES:
        writer.give_up(f"an object has {len(names):,} properties; the limit is {MAX_PROPERTIES:,}")
        return {"type": "object"}
    properties: dict[str, Written] = {}
    for name in dict.fromkeys(names):
        is_allowed = not rules or writer.strings((one_of_values([name]), of_kind("string"), *rules))
        properties[name] = writer.member(case.property(name)) if is_allowed else False
        if properties[name] is False and name in case.required:
            if not writer.lenient:
                return None
            properties[name] = True
    written: Json = {"type": "object", "properties": properties, "required": list(case.required)}
    written |= {"additionalProperties": others} | (
        {"patternProperties": patterns} if patterns else {}
    )
    optional = [n for n, member in properties.items() if member and n not in case.required]
    if len(optional) > MAX_OPTIONAL_PROPERTIES:
        writer.give_up(
            f"an object has {len(optional):,} optional properties; "
            f"the limit is {MAX_OPTIONAL_PROPERTIES:,}"
        )
        return only_required(written)
    return _with_counts(written, case, len(optional), writer)


def only_required(written: Json) -> Json:
    properties = {name: written["properties"][name] for name in written["required"]}
    return {"type": "object", "properties": properties, "required": written["required"]}


def _patterns(case: Case, writer: Members) -> dict[str, Written]:
    patterns = {}
    for pattern in dict.fromkeys(key for keys in case.each("patternProperties") for key in keys):
        members = (
            part.get("patternProperties", {}).get(pattern, part.get("additionalProperties"))
            for part in case.parts
        )
        patterns[pattern] = writer.member(tuple(node for node in members if node is not None))
    if len(patterns) > 1:
        try:
            is_satisfiable({"type": "object", "patternProperties": dict.fromkeys(patterns, True)})
        except SchemaError as error:
            writer.give_up(str(error))
            return {"": True}
    return patterns


def _as_pattern(form: Json) -> str | None:
    if form.keys() == {"type", "pattern"}:
        return str(form["pattern"])
    if form.keys() <= {"type", "minLength", "maxLength"}:
        return rf"^[\s\S]{{{form.get('minLength', 0)},{form.get('maxLength', '')}}}$"
    return None


def _suits_listed_names(pattern: str, member: Written, case: Case, writer: Members) -> bool:
    """A pattern's schema also binds the listed names that match it, unlike additionalProperties."""
    return member is True or all(
        writer.member(case.property(name)) in (member, False) or not matches(pattern, name)
        for name in case.names()
    )


def _with_counts(written: Json, case: Case, optional: int, writer: Members) -> Json | None:
    """llguidance counts either up to one optional property, or those that the model names."""
    required = len(case.required)
    least, most = (count - required for count in case.size("Properties"))
    is_open = written["additionalProperties"] or any(written.get("patternProperties", {}).values())
    if not is_open and least > optional:
        return written if writer.lenient else None
    counts = {"minProperties": int(least) + required} if least > 0 else {}
    if most < (2**62 if is_open else optional):
        counts["maxProperties"] = int(most) + required
    if not counts or not optional:
        if least > 1:
            writer.give_up("minProperties cannot be enforced, as the model may repeat a name")
        return written | counts
    if writer.lenient and is_open:
        return written
    closed = {key: value for key, value in written.items() if key != "patternProperties"}
    closed["additionalProperties"] = False
    if most == 0:
        return only_required(written) | {"additionalProperties": False}
    if least == optional:
        return closed | {"required": [n for n, member in written["properties"].items() if member]}
    if least <= 1 and (most == 1 or most >= optional):
        return closed | {key: count for key, count in counts.items() if most == 1 or "min" in key}
    writer.give_up(f"{' and '.join(counts)} cannot be enforced on optional properties")
    return written
