"""Writes nodes as a schema of `anyOf`, `$ref` and plain types, all of which llguidance enforces."""

import json
import math
import time
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from splitserve.text.schemas.case import Case
from splitserve.text.schemas.containers import Written, only_required, write_array, write_object
from splitserve.text.schemas.expansion import Expander
from splitserve.text.schemas.node import (
    KINDS,
    NOTHING,
    NUMBERS,
    Json,
    Node,
    Nodes,
    SchemaError,
    flatten,
    kind_of,
    of_kind,
    one_of_values,
)
from splitserve.text.schemas.patterns import is_satisfiable
from splitserve.text.schemas.scalars import common_multiple, is_writable, number_rules, string_rules

_INLINE_CHARS = 100
_MANY_ALTERNATIVES = 200  # values or properties, from which a mask may be too much work
_DEPTH_WHEN_LATE = 1  # the arguments of a tool, but not what is inside them
_DEFS = "#/$defs/"
_CHOICES = {"anyOf", "oneOf", "not"}


# Tries a schema out, and says which of the parser's limits it meets. An empty text means none.
Trial = Callable[[Json], str]


class SchemaWriter:
    """Writes each value as a choice of forms. A form is the schema of one kind of one case.

    After `deadline_s` a lenient writer leaves out whatever would take long.
    With `closes_objects`, an object that lists names or patterns takes no other names.
    """

    def __init__(
        self,
        trial: Trial,
        *,
        lenient: bool,
        deadline_s: float = math.inf,
        closes_objects: bool = False,
    ) -> None:
        self.lenient = lenient
        self.closes_objects = closes_objects
        self._trial = trial
        self._deadline_s = deadline_s
        self._expander = Expander(lenient, deadline_s)
        self._members: dict[Nodes, Written] = {}
        self._defs: dict[str, Written] = {}
        self._in_progress: dict[Nodes, str] = {}  # with its name in `_defs`
        self._recursive: dict[Nodes, str] = {}  # what was met again while it was in progress
        self._endless: set[Nodes] = set()

    def write(self, root: Node) -> Json:
        """Starts again whenever a recursive schema turns out endless. Raises SchemaError."""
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
        """The schema of one value: itself if it is small, and otherwise a reference to it."""
        nodes = _without_aliases(nodes)
        if not nodes:
            return True
        if nodes in self._endless:
            return self.lenient
        if len(self._in_progress) > _DEPTH_WHEN_LATE and self._is_late():
            return True
        if nodes in self._in_progress:
            self._recursive[nodes] = self._in_progress[nodes]
        elif nodes not in self._members:
            name = self._in_progress[nodes] = str(len(self._defs))
            self._defs[name] = False
            self._members[nodes] = {"$ref": _DEFS + name}
            written = self._defs[name] = self._value(nodes)
            del self._in_progress[nodes]
            text = json.dumps(written)
            if len(text) <= _INLINE_CHARS and _DEFS not in text:
                self._members[nodes] = written
                if name == str(len(self._defs) - 1):  # so nothing refers to it
                    del self._defs[name]
        return self._members[nodes]

    def string_forms(self, nodes: Nodes) -> list[Json]:
        """The forms of the strings that satisfy the nodes."""
        try:
            cases = self._expander.cases((of_kind("string"), *nodes))
        except SchemaError as error:
            self.refuse_if_strict(str(error))
            return [{"type": "string"}]
        return [form for case in cases if (form := self._form(case, "string"))]

    def refuse_if_strict(self, problem: str) -> None:
        if not self.lenient:
            raise SchemaError(problem)

    def _value(self, nodes: Nodes) -> Written:
        cases = self._salvaged_cases(nodes) if self.lenient else self._expander.cases(nodes)
        if len(cases) > 1:
            cases = [case for case in cases if case.possible_kinds(depth=1)] or cases
        forms = {}
        for case in cases:
            for kind in KINDS:
                if kind in case.kinds and (form := self._form(case, kind)):
                    forms[json.dumps(form)] = form
        if not forms:  # a lenient writer takes a contradiction for a mistake, and admits anything
            return self.lenient and not _forbids_all(nodes)
        written = {"anyOf": list(forms.values())} if len(forms) > 1 else forms.popitem()[1]
        return self._within_limits(written)

    def _salvaged_cases(self, nodes: Nodes) -> list[Case]:
        """Leaves out each keyword that contradicts those before it, or makes too many cases."""
        try:
            cases = self._expander.cases(nodes)
            if cases or _forbids_all(nodes):
                return cases
            too_many = False
        except SchemaError:
            too_many = True
        kept: Nodes = ()
        for part in flatten(nodes):
            node = Node()
            for keyword in sorted(part.keys() - {"allOf"}, key=lambda key: (key != "type", key)):
                if too_many and keyword in _CHOICES:
                    continue
                extended = Node(node, **{keyword: part[keyword]})
                if self._has_cases((*kept, extended)):
                    node = extended
            if node:
                kept += (node,)
        return [Case(kept)] if too_many else self._expander.cases(kept)

    def _has_cases(self, nodes: Nodes) -> bool:
        try:
            return bool(self._expander.cases(nodes))
        except SchemaError:
            return False

    def _form(self, case: Case, kind: str) -> Json | None:
        if case.values is not None:
            return self._enum_form(case, kind)
        if kind == "array":
            return write_array(case, self)
        if kind == "object":
            return write_object(case, self)
        if kind == "string":
            return self._scalar_form({"type": kind}, string_rules(case, self.lenient))
        if kind == "integer" and "fraction" in case.kinds:
            return None  # the fraction's form has these too
        if kind == "fraction" and "integer" not in case.kinds and case.has_room("integer"):
            if case.kinds == {kind}:
                self.refuse_if_strict("a number that must not be an integer cannot be enforced")
            elif not self.lenient:
                return None
        if kind in ("integer", "fraction"):
            rules = number_rules(case, kind == "integer", self.lenient)
            return self._scalar_form({"type": "integer" if kind == "integer" else "number"}, rules)
        return {"type": kind}

    def _enum_form(self, case: Case, kind: str) -> Json | None:
        values = [value for value in (case.values or {}).values() if kind_of(value) == kind]
        if not values:
            return None
        if not all(map(is_writable, values)):
            self.refuse_if_strict(
                "enum or const has a number with too many digits to be written exactly"
            )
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

    def _scalar_form(self, form: Json, rules: list[Json]) -> Json | None:
        if not any(rules):
            return form
        whole = _with_rules(form, rules)
        if self._compiles(whole):
            return whole
        if not self.lenient:
            return None
        kept: list[Json] = []
        for rule in rules:
            if self._compiles(_with_rules(form, [*kept, rule])):
                kept.append(rule)
        return _with_rules(form, kept)

    def _compiles(self, form: Json) -> bool:
        try:
            if not is_satisfiable(form):
                return False
        except SchemaError as error:
            self.refuse_if_strict(str(error))
            return False
        if "pattern" in form and not self._is_late() and (problem := self._trial(form)):
            self.refuse_if_strict(f"a pattern is too much work to enforce: {problem}")
            return False
        return True

    def _within_limits(self, written: Json) -> Json:
        """Tries out a large value alone, since a walk through the grammar may never reach it."""
        forms = written.get("anyOf", [written])
        has_patterns = any("patternProperties" in form for form in forms) and not self._is_late()
        if sum(map(_alternatives, forms)) < _MANY_ALTERNATIVES and not has_patterns:
            return written
        if not self._is_late():
            problem = self._trial(written | {"$defs": dict.fromkeys(self._defs, True)})
            if not problem:
                return written
            self.refuse_if_strict(f"a value has too many alternatives to enforce: {problem}")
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
                if name not in finite and _has_finite_document(written, finite):
                    finite.add(name)
        return {nodes for nodes, name in self._recursive.items() if name not in finite}

    def _blame(self, nodes: Nodes) -> str:
        """Says why no value satisfies the nodes."""
        if _without_aliases(nodes) in self._endless:
            return "it must contain itself, without end"
        case = Case(flatten(nodes))
        for name in case.required:
            if self.member(case.property(name)) is False:
                return f"the required property {name!r}: {self._blame(case.property(name))}"
        if _forbids_all(nodes):
            return "it is forbidden"
        keywords = sorted({keyword for part in case.parts for keyword in part} - {"allOf"})
        return f"no value meets its {', '.join(keywords)}"


def _without_aliases(nodes: Nodes) -> Nodes:
    """Skips bare references, so that all those to one definition share its rule in the grammar."""
    targets = []
    for node in nodes:
        while node.keys() == {"allOf"} and len(node["allOf"]) == 1:
            node = node["allOf"][0]
        targets.append(node)
    return tuple(dict.fromkeys(filter(None, targets)))


def _forbids_all(nodes: Nodes) -> bool:
    """Whether the nodes forbid every value on purpose, as `false` and `{"not": {}}` do."""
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
        if form.keys() & rule.keys():
            form.setdefault("allOf", []).append(rule)
        else:
            form |= rule
    return form


def _alternatives(form: Json) -> int:
    optional = len(form.get("properties", ())) - len(form.get("required", ()))
    return 1 + len(form.get("enum", ())) + optional * (optional if "minProperties" in form else 1)


def _has_finite_document(written: Written, finite: set[str]) -> bool:
    if isinstance(written, bool):
        return written
    if "$ref" in written:
        return written["$ref"].removeprefix(_DEFS) in finite
    if "anyOf" in written:
        return any(_has_finite_document(form, finite) for form in written["anyOf"])
    needed = [written["properties"][name] for name in written.get("required", ())]
    if "items" in written:
        needed = [*written["prefixItems"], written["items"]][: written["minItems"]]
    return all(_has_finite_document(member, finite) for member in needed)
