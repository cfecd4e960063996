"""Multiplies out `allOf`, `anyOf`, `oneOf` and `not` into cases, of which any one will do."""

import time
from typing import NamedTuple

from splitserve.text.schemas.case import Case, are_tagged, may_hold
from splitserve.text.schemas.negation import cheapest_violation, unlisted_violations, violations
from splitserve.text.schemas.node import ANYTHING, Node, Nodes, SchemaError, flatten

_MAX_STEPS = 1_000  # for one value of the document, besides those for its widest choice
_STEPS_WHEN_LATE = 8  # these are taken even after the deadline


class _Include(NamedTuple):
    """Adds a node to the parts of the case."""

    node: Node


class _Choose(NamedTuple):
    """Splits the case, into one for each branch."""

    branches: list[Node]
    is_exclusive: bool


class _LimitUnevaluated(NamedTuple):
    """Applies a node's `unevaluated` keywords to what the parts from `start` on left out."""

    node: Node
    start: int


# A node as a task stands for the tasks that its keywords ask for.
_Task = Node | _Include | _Choose | _LimitUnevaluated


class _Negation(NamedTuple):
    """A schema that the value must violate, and the keyword that says so."""

    node: Node
    keyword: str


_Negations = tuple[_Negation, ...]


class _TooManyCasesError(SchemaError):
    pass


class Expander:
    """A depth-first search, in which a case grows by one task at a time and splits at a choice."""

    def __init__(self, lenient: bool, deadline_s: float) -> None:
        self._lenient = lenient
        self._deadline_s = deadline_s
        self._known: dict[Nodes, list[Case] | None] = {}  # None while it is being worked out
        self._depth = self._steps = self._widest_choice = 0

    def cases(self, nodes: Nodes) -> list[Case]:
        """Raises SchemaError."""
        if nodes not in self._known:
            if not self._depth:
                self._steps = self._widest_choice = 0
            self._depth += 1
            self._known[nodes] = None
            try:
                self._known[nodes] = self._expand((), nodes, ())
            except SchemaError:
                del self._known[nodes]
                raise
            finally:
                self._depth -= 1
        if (known := self._known[nodes]) is None:
            raise SchemaError("a recursive schema under not, if or oneOf cannot be enforced")
        return known

    def _expand(self, parts: Nodes, tasks: tuple[_Task, ...], negations: _Negations) -> list[Case]:
        """Negations come last, when the most is known about the value."""
        self._steps += 1
        is_late = self._steps > _STEPS_WHEN_LATE and time.monotonic() > self._deadline_s
        if is_late or self._steps > _MAX_STEPS + self._widest_choice:
            raise _TooManyCasesError(
                "its anyOf, oneOf, not, if and dependencies combine in too many ways"
            )
        todo = list(reversed(tasks))
        seen = set(parts)
        while todo:
            task = todo.pop()
            if isinstance(task, _Choose):
                return self._choose(parts, task, tuple(reversed(todo)), negations)
            if isinstance(task, _Include):
                parts += (task.node,)
            elif isinstance(task, _LimitUnevaluated):
                parts += (_limit_unevaluated(task.node, Case(parts[task.start :])),)
            elif task and task not in seen:
                seen.add(task)
                todo += reversed(self._tasks(task, len(parts)))
                if "not" in task:
                    negations += (_Negation(task["not"], "not or if"),)
        case = Case(parts)
        if not case.kinds:
            return []
        for index, negation in enumerate(negations):
            if may_hold((negation.node,), parts):
                return self._violate(case, negation, negations[index + 1 :])
        return [case]

    def _tasks(self, node: Node, start: int) -> list[_Task]:
        """They keep the order of the keywords, which decides that of the answer's properties."""
        tasks: list[_Task] = [] if "properties" in node else [_Include(node)]
        for keyword, value in node.items():
            if keyword == "properties":
                tasks.append(_Include(node))
            elif keyword == "allOf":
                tasks += value
            elif keyword == "advisory":
                tasks.append(value)
            elif keyword in ("anyOf", "oneOf"):
                tasks.append(_Choose(value, keyword == "oneOf" and not self._lenient))
        if node.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            tasks.append(_LimitUnevaluated(node, start))
        return tasks

    def _choose(
        self, parts: Nodes, choice: _Choose, rest: tuple[_Task, ...], negations: _Negations
    ) -> list[Case]:
        upcoming = [task.node for task in rest if isinstance(task, _Include)]
        upcoming += [task for task in rest if isinstance(task, Node)]
        certain = parts + flatten(tuple(upcoming))
        branches = [branch for branch in choice.branches if may_hold((branch,), certain, depth=1)]
        must_exclude = choice.is_exclusive and not are_tagged(branches, certain)
        self._widest_choice = max(self._widest_choice, len(branches))
        cases = []
        for index, branch in enumerate(branches):
            others = branches[:index] + branches[index + 1 :] if must_exclude else []
            excluded = tuple(_Negation(other, "oneOf") for other in others)
            cases += self._expand(parts, (branch, *rest), negations + excluded)
        return cases

    def _violate(self, case: Case, negation: _Negation, rest: _Negations) -> list[Case]:
        """The cases within `case` that do not satisfy the negated schema."""
        parts = flatten((negation.node,))
        unlisted: dict[str, str] = {}
        for part in parts:
            unlisted |= unlisted_violations(part, case)
        if self._lenient and unlisted:
            return self._expand(case.parts, (), rest)
        if negation.keyword == "oneOf":
            for part in parts:
                if cheapest := cheapest_violation(part, case):
                    return self._expand(case.parts, (cheapest,), rest)
        cases = []
        problem = None
        for violation in (each for part in parts for each in violations(part, case)):
            try:
                found = self._expand(case.parts, (violation,), rest)
                cases += [each for each in found if self._has_grammar(each, violation)]
            except SchemaError as error:
                if self._lenient or isinstance(error, _TooManyCasesError):
                    raise
                problem = error
        for kind, cause in sorted(unlisted.items()):
            if not any(kind in each.kinds for each in cases):  # the kind would vanish in silence
                raise SchemaError(
                    f"{negation.keyword} cannot be enforced where it turns on {cause}"
                )
        if not cases and problem:
            raise problem
        return cases

    def _has_grammar(self, case: Case, violation: Node) -> bool:
        """Expands the member that the violation is about, which may turn out to have no cases."""
        members = []
        if case.kinds == {"object"}:
            members = [case.property(name) for name in violation.get("required", ())]
        elif case.kinds == {"array"} and violation.get("minItems"):
            members = [case.item(violation["minItems"] - 1)]
        return bool(case.possible_kinds(depth=1)) and all(self.cases(each) for each in members)


def _limit_unevaluated(node: Node, evaluated: Case) -> Node:
    """Restates `unevaluatedProperties` and `unevaluatedItems` in plain keywords."""
    limits = Node()
    if "unevaluatedProperties" in node and not evaluated.each("additionalProperties"):
        for keyword in ("properties", "patternProperties"):
            limits[keyword] = dict.fromkeys(evaluated.merged(keyword), ANYTHING)
        limits["additionalProperties"] = node["unevaluatedProperties"]
    if "unevaluatedItems" in node and not evaluated.each("items"):
        limits["prefixItems"] = [ANYTHING] * evaluated.prefix_length()
        limits["items"] = node["unevaluatedItems"]
    return limits
