"""Writes nodes as a schema of `anyOf`, `$ref` and plain types, all of which llguidance enforces."""

import contextlib
import json
import math
import time
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from splitserve.text.schemas.case import Case, Nodes
from splitserve.text.schemas.cases import Cases
from splitserve.text.schemas.containers import Written, only_required, write_array, write_object
from splitserve.text.schemas.node import (
    KINDS,
    NOTHING,
    NUMBERS,
    Json,
    Node,
    SchemaError,
    kind_of,
    of_kind,
    one_of_values,
)
from splitserve.text.schemas.numbers import common_multiple, is_writable, number_rules
from splitserve.text.schemas.overlap import flatten, possible_kinds
from splitserve.text.schemas.probes import is_satisfiable
from splitserve.text.schemas.strings import string_rules

_INLINE_CHARS = 100
_MANY = 200  # values or properties, from which a mask may be too much work
_DEPTH_WHEN_LATE = 1  # the arguments of a tool, but not what is inside them
_DEFS = "#/$defs/"
_CHOICES = {"anyOf", "oneOf", "not"}


class Writer:
    """`overload` tries a schema out, and says which of the parser's limits it meets, if any.

    After `deadline_s` a lenient writer leaves out whatever would take long.
    With `closes_objects`, an object that lists names or patterns takes no other names.
    """

    def __init__(
        self,
        lenient: bool,
        overload: Callable[[Json], str],
        deadline_s: float = math.inf,
        *,
        closes_objects: bool = False,
    ) -> None:
        self.lenient = lenient
        self.closes_objects = closes_objects
        self._overload = overload
        self._deadline_s = deadline_s
        self._cases = Cases(lenient, deadline_s)
        self._endless: set[Nodes] = set()
        self._members: dict[Nodes, Written] = {}
        self._defs: dict[str, Written] = {}
        self._open: dict[Nodes, str] = {}  # being written, and under which name
        self._recursive: dict[Nodes, str] = {}

    def write(self, root: Node) -> Json:
        """Raises SchemaError."""
        while True:
            self._members, self._defs, self._recursive = {}, {}, {}
            top = self.member((root,))
            if not (endless := self._find_endless()):
                break
            self._endless |= endless
        if top is False:
            raise SchemaError(f"no document satisfies the schema: {self._blame((root,))}")
        return {"allOf": [top], "$defs": self._defs}

    def member(self, nodes: Nodes) -> Written:
        """A small schema, or a reference to a larger one."""
        nodes = _without_aliases(nodes)
        if not nodes:
            return True
        if nodes in self._endless:
            return self.lenient
        if len(self._open) > _DEPTH_WHEN_LATE and self._is_late():
            return True
        if nodes in self._open:
            self._recursive[nodes] = self._open[nodes]
        elif nodes not in self._members:
            name = self._open[nodes] = str(len(self._defs))
            self._defs[name], self._members[nodes] = False, {"$ref": _DEFS + name}
            written = self._defs[name] = self._value(nodes)
            del self._open[nodes]
            text = json.dumps(written)
            if len(text) <= _INLINE_CHARS and _DEFS not in text:
                self._members[nodes] = written
                if name == str(len(self._defs) - 1):  # so nothing refers to it
                    del self._defs[name]
        return self._members[nodes]

    def strings(self, nodes: Nodes) -> list[Json]:
        """The forms of the strings that satisfy the nodes."""
        try:
            cases = self._cases.of((of_kind("string"), *nodes))
        except SchemaError as error:
            self.give_up(str(error))
            return [{"type": "string"}]
        return [form for case in cases if (form := self._form(case, "string"))]

    def give_up(self, problem: str) -> None:
        if not self.lenient:
            raise SchemaError(problem)

    def _value(self, nodes: Nodes) -> Written:
        cases = self._salvaged_cases(nodes) if self.lenient else self._cases.of(nodes)
        if len(cases) > 1:
            cases = [case for case in cases if possible_kinds(case, 1)] or cases
        forms = {}
        for case in cases:
            for kind in KINDS:
                if kind in case.kinds and (form := self._form(case, kind)):
                    forms[json.dumps(form)] = form
        if not forms:
            return self.lenient and not _forbids_all(nodes)
        written = {"anyOf": list(forms.values())} if len(forms) > 1 else forms.popitem()[1]
        return self._affordable(written)

    def _salvaged_cases(self, nodes: Nodes) -> list[Case]:
        """Leaves out each keyword that contradicts those before it, or makes too many cases."""
        try:
            if (cases := self._cases.of(nodes)) or _forbids_all(nodes):
                return cases
            too_many = False
        except SchemaError:
            too_many = True
        kept: Nodes = ()
        for part in flatten(nodes):
            node = Node()
            for keyword in sorted(part.keys() - {"allOf"}, key=lambda key: (key != "type", key)):
                if not (too_many and keyword in _CHOICES):
                    trial = Node(node, **{keyword: part[keyword]})
                    node = trial if self._has_cases((*kept, trial)) else node
            kept += (node,) if node else ()
        return [Case(kept)] if too_many else self._cases.of(kept)

    def _has_cases(self, nodes: Nodes) -> bool:
        try:
            return bool(self._cases.of(nodes))
        except SchemaError:
            return False

    def _form(self, case: Case, kind: str) -> Json | None:
        if case.values is not None:
            return self._listed(case, kind)
        if kind == "array":
            return write_array(case, self)
        if kind == "object":
            return write_object(case, self)
        if kind == "string":
            return self._scalar({"type": kind}, string_rules(case, self.lenient))
        if kind == "integer" and "fraction" in case.kinds:
            return None  # the fraction's form has these too
        if kind == "fraction" and "integer" not in case.kinds and case.has_room("integer"):
            if case.kinds == {kind}:
                self.give_up("a number that must not be an integer cannot be enforced")
            elif not self.lenient:
                return None
        if kind in ("integer", "fraction"):
            rules = number_rules(case, kind == "integer", self.lenient)
            return self._scalar({"type": "integer" if kind == "integer" else "number"}, rules)
        return {"type": kind}

    def _listed(self, case: Case, kind: str) -> Json | None:
        values = [value for value in (case.values or {}).values() if kind_of(value) == kind]
        if not values:
            return None
        if not all(map(is_writable, values)):
            self.give_up("enum or const has a number with too many digits to be written exactly")
            return {"type": "number" if kind == "fraction" else kind}
        kept = [value for value in values if self._admits(case, value)]
        return {"enum": kept or values} if kept or self.lenient else None

    def _admits(self, case: Case, value: Any) -> bool:
        """Whether a value of an `enum` satisfies the rules that `Case` has not checked."""
        if isinstance(value, str):
            rules = string_rules(case, self.lenient)
            return not rules or is_satisfiable({"const": value, "allOf": rules})
        if isinstance(value, list | dict):
            parts = [Node({k: v for k, v in part.items() if k != "enum"}) for part in case.parts]
            return bool(self._form(Case((_shape_of(value), *parts)), kind_of(value)))
        step = common_multiple(case) if kind_of(value) in NUMBERS else None
        return not step or Fraction(str(value)) % step == 0

    def _scalar(self, form: Json, rules: list[Json]) -> Json | None:
        if not any(rules):
            return form
        if not self.lenient:
            return whole if self._compiles(whole := _with_rules(form, rules)) else None
        kept: list[Json] = []
        for more in [rules, *([rule] for rule in rules)]:
            with contextlib.suppress(SchemaError):
                kept += more if self._compiles(_with_rules(form, kept + more)) else []
            if kept == rules:
                break
        return _with_rules(form, kept)

    def _compiles(self, form: Json) -> bool:
        if not is_satisfiable(form):
            return False
        if "pattern" in form and not self._is_late() and (problem := self._overload(form)):
            raise SchemaError(f"a pattern is too much work to enforce: {problem}")
        return True

    def _affordable(self, written: Json) -> Json:
        """A random walk through the whole grammar might never come here, so one starts here."""
        forms = written.get("anyOf", [written])
        has_patterns = any("patternProperties" in form for form in forms) and not self._is_late()
        if sum(map(_alternatives, forms)) < _MANY and not has_patterns:
            return written
        if not self._is_late():
            if not (
                problem := self._overload(written | {"$defs": dict.fromkeys(self._defs, True)})
            ):
                return written
            self.give_up(f"a value has too many alternatives to enforce: {problem}")
        if "required" in written:
            return only_required(written)
        kinds = {form.get("type") or kind_of(form["enum"][0]) for form in forms}
        return {"anyOf": [{"type": kind.replace("fraction", "number")} for kind in sorted(kinds)]}

    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline_s

    def _find_endless(self) -> set[Nodes]:
        """The recursive schemas that have no document that ever ends."""
        finite: set[str] = set()
        count = -1
        while self._recursive and count != len(finite):
            count = len(finite)
            for name, written in reversed(self._defs.items()):
                if name not in finite and _ends(written, finite):
                    finite.add(name)
        return {nodes for nodes, name in self._recursive.items() if name not in finite}

    def _blame(self, nodes: Nodes) -> str:
        if _without_aliases(nodes) in self._endless:
            return "it must contain itself, without end"
        case = Case(flatten(nodes))
        for name in case.required:
            if self.member(case.property(name)) is False:
                return f"the required property {name!r}: {self._blame(case.property(name))}"
        keywords = sorted({keyword for part in case.parts for keyword in part} - {"allOf"})
        return (
            "it is forbidden"
            if _forbids_all(nodes)
            else f"no value meets its {', '.join(keywords)}"
        )


def _without_aliases(nodes: Nodes) -> Nodes:
    """So that all the references to one definition share its rule in the grammar."""
    targets = []
    for node in nodes:
        while node.keys() == {"allOf"} and len(node["allOf"]) == 1:
            node = node["allOf"][0]
        targets.append(node)
    return tuple(dict.fromkeys(filter(None, targets)))


def _forbids_all(nodes: Nodes) -> bool:
    """By design, as `false` and `{"not": {}}` do."""
    return any(node is NOTHING or not node.get("not", True) for node in flatten(nodes))


def _shape_of(value: list[Any] | Json) -> Node:
    if isinstance(value, list):
        items = [one_of_values([item]) for item in value]
        return Node(prefixItems=items, minItems=len(items), maxItems=len(items))
    members = {name: one_of_values([member]) for name, member in value.items()}
    return Node(properties=members, required=list(members), additionalProperties=NOTHING)


def _with_rules(form: Json, rules: list[Json]) -> Json:
    form = dict(form)
    for rule in rules:
        form |= {"allOf": [*form.get("allOf", ()), rule]} if form.keys() & rule.keys() else rule
    return form


def _alternatives(form: Json) -> int:
    optional = len(form.get("properties", ())) - len(form.get("required", ()))
    return 1 + len(form.get("enum", ())) + optional * (optional if "minProperties" in form else 1)


def _ends(written: Written, finite: set[str]) -> bool:
    if isinstance(written, bool):
        return written
    if "$ref" in written:
        return written["$ref"].removeprefix(_DEFS) in finite
    if "anyOf" in written:
        return any(_ends(form, finite) for form in written["anyOf"])
    needed = [written["properties"][name] for name in written.get("required", ())]
    if "items" in written:
        needed = [*written["prefixItems"], written["items"]][: written["minItems"]]
    return all(_ends(member, finite) for member in needed)
