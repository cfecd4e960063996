"""Writes the array or the object of a case. The result is None if no value fits."""

import math
from dataclasses import dataclass
from typing import Protocol

from splitserve.text.schemas.case import Case
from splitserve.text.schemas.node import Json, Nodes, SchemaError, of_kind, one_of_values
from splitserve.text.schemas.patterns import is_satisfiable, matches

# Any of them may come next, so a mask's cost grows with them: to about 25 ms.
MAX_OPTIONAL_PROPERTIES = 2_048
MAX_PROPERTIES = 10_000  # the time to compile them grows with their square: to about a second
_MAX_CONTAINED = 64
Written = Json | bool  # as a schema, True admits any value and False admits none


class MemberWriter(Protocol):
    """What a container needs of `SchemaWriter`, which describes these."""

    lenient: bool
    closes_objects: bool

    def member(self, nodes: Nodes) -> Written: ...

    def string_forms(self, nodes: Nodes) -> list[Json]: ...

    def refuse_if_strict(self, problem: str) -> None: ...


def write_array(case: Case, writer: MemberWriter) -> Json | None:
    least, most = case.size("array")
    if case.each("uniqueItems") and most > 1:
        writer.refuse_if_strict("uniqueItems cannot be enforced")
    contained = () if writer.lenient else _contained(case)
    length = max(len(contained), case.prefix_length())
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


def _contained(case: Case) -> Nodes:
    """The items that `contains` asks for, which are made to come first."""
    contained: Nodes = ()
    for part in case.parts:
        if "contains" in part:
            count = part.get("minContains", 1)
            if part.get("maxContains", math.inf) < case.size("array")[1]:
                raise SchemaError("maxContains cannot be enforced")
            if count > _MAX_CONTAINED:
                raise SchemaError(f"minContains is {count:,}; the limit is {_MAX_CONTAINED}")
            contained += (part["contains"],) * count
    return contained


@dataclass
class _Names:
    """The names that an object may have."""

    listed: list[str]
    patterns: dict[str, Written]
    others: Written  # the schema for the value of any other name


def write_object(case: Case, writer: MemberWriter) -> Json | None:
    others = writer.member(tuple(case.each("additionalProperties")))
    names = _Names(case.names(), _patterns(case, writer), others)
    if writer.closes_objects and (names.listed or names.patterns):
        names.others = False
    if not names.others:
        names.patterns = {pattern: member for pattern, member in names.patterns.items() if member}
    name_rules = tuple(filter(None, case.each("propertyNames")))
    if name_rules:
        _narrow_names(names, writer.string_forms(name_rules), case, writer)
    if (count := len(names.listed)) > MAX_PROPERTIES:
        writer.refuse_if_strict(
            f"an object has {count:,} properties; the limit is {MAX_PROPERTIES:,}"
        )
        return {"type": "object"}

    properties: dict[str, Written] = {}
    for name in dict.fromkeys(names.listed):
        as_string = (one_of_values([name]), of_kind("string"))
        is_allowed = not name_rules or writer.string_forms(as_string + name_rules)
        properties[name] = writer.member(case.property(name)) if is_allowed else False
        if properties[name] is False and name in case.required:
            if not writer.lenient:
                return None
            properties[name] = True
    written: Json = {"type": "object", "properties": properties, "required": list(case.required)}
    written["additionalProperties"] = names.others
    if names.patterns:
        written["patternProperties"] = names.patterns

    optional = sum(1 for name in properties if properties[name] and name not in case.required)
    if optional > MAX_OPTIONAL_PROPERTIES:
        writer.refuse_if_strict(
            f"an object has {optional:,} optional properties; "
            f"the limit is {MAX_OPTIONAL_PROPERTIES:,}"
        )
        return only_required(written)
    return _with_counts(written, case, optional, writer)


def _narrow_names(names: _Names, allowed: list[Json], case: Case, writer: MemberWriter) -> None:
    """Restates `propertyNames`, whose forms are `allowed`, as listed names or as one pattern."""
    if all("enum" in form for form in allowed):
        names.listed += [name for form in allowed for name in form["enum"]]
        names.patterns = {}
        names.others = False
    elif {"type": "string"} not in allowed and (names.others or names.patterns):
        pattern = _as_pattern(allowed[0]) if len(allowed) == 1 and not names.patterns else None
        if not pattern:
            writer.refuse_if_strict("propertyNames cannot be enforced with more than one rule")
        elif _suits_listed_names(pattern, names.others, case, writer):
            names.patterns = {pattern: names.others}
            names.others = False
        elif not writer.lenient:
            names.others = False


def only_required(written: Json) -> Json:
    properties = {name: written["properties"][name] for name in written["required"]}
    return {"type": "object", "properties": properties, "required": written["required"]}


def _patterns(case: Case, writer: MemberWriter) -> dict[str, Written]:
    patterns = {}
    for pattern in case.merged("patternProperties"):
        members = (
            part.get("patternProperties", {}).get(pattern, part.get("additionalProperties"))
            for part in case.parts
        )
        patterns[pattern] = writer.member(tuple(node for node in members if node is not None))
    if len(patterns) > 1:  # llguidance refuses patterns that overlap
        try:
            is_satisfiable({"type": "object", "patternProperties": dict.fromkeys(patterns, True)})
        except SchemaError as error:
            writer.refuse_if_strict(str(error))
            return {"": True}
    return patterns


def _as_pattern(form: Json) -> str | None:
    if form.keys() == {"type", "pattern"}:
        return str(form["pattern"])
    if form.keys() <= {"type", "minLength", "maxLength"}:
        return rf"^[\s\S]{{{form.get('minLength', 0)},{form.get('maxLength', '')}}}$"
    return None


def _suits_listed_names(pattern: str, member: Written, case: Case, writer: MemberWriter) -> bool:
    """A pattern's schema also binds the listed names that match it, unlike additionalProperties."""
    return member is True or all(
        writer.member(case.property(name)) in (member, False) or not matches(pattern, name)
        for name in case.names()
    )


def _with_counts(written: Json, case: Case, optional: int, writer: MemberWriter) -> Json | None:
    """Adds minProperties and maxProperties.

    llguidance can count the names that the model makes up, or else up to one optional property.
    """
    required = len(case.required)
    least, most = (count - required for count in case.size("object"))  # beyond the required
    is_open = written["additionalProperties"] or any(written.get("patternProperties", {}).values())
    if not is_open and least > optional:
        return written if writer.lenient else None
    counts = {"minProperties": int(least) + required} if least > 0 else {}
    if most < (2**62 if is_open else optional):
        counts["maxProperties"] = int(most) + required
    if not counts or not optional:
        if least > 1:
            writer.refuse_if_strict(
                "minProperties cannot be enforced, as the model may repeat a name"
            )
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
    writer.refuse_if_strict(f"{' and '.join(counts)} cannot be enforced on optional properties")
    return written
