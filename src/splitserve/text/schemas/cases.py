"""Multiplies out `allOf`, `anyOf`, `oneOf` and `not`, into cases of which any one will do."""

import time
from typing import NamedTuple

from splitserve.text.schemas.case import Case, Nodes
from splitserve.text.schemas.negation import missing_ways, unmentioned_property, ways_to_break
from splitserve.text.schemas.node import ANYTHING, Node, SchemaError
from splitserve.text.schemas.overlap import are_tagged, flatten, may_hold, possible_kinds

_STEPS = 1_000  # for one value of the document, besides those for its widest choice
_FEW_STEPS = 8  # which are taken even after the deadline
_TOO_MANY = "its anyOf, oneOf, not, if and dependencies combine in too many ways"


class _Own(NamedTuple):
    """Stands for a node's own keywords among those that it applies."""

    node: Node


class _Choice(NamedTuple):
    branches: list[Node]
    exclusive: bool


class _Unevaluated(NamedTuple):
    """Follows all that `node` applies, whose parts begin at `start`."""

    node: Node
    start: int


class _Avoid(NamedTuple):
    node: Node
    keyword: str  # that asked for it


_Task = Node | _Own | _Choice | _Unevaluated


class _TooManyError(SchemaError):
    pass


class Cases:
    def __init__(self, lenient: bool, deadline_s: float) -> None:
        self._lenient = lenient
        self._deadline_s = deadline_s
        self._known: dict[Nodes, list[Case] | None] = {}  # None while it is being worked out
        self._depth = self._steps = self._widest = 0

    def of(self, nodes: Nodes) -> list[Case]:
        """Raises SchemaError."""
        if nodes not in self._known:
            if not self._depth:
                self._steps = self._widest = 0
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

    def _expand(
        self, parts: Nodes, tasks: tuple[_Task, ...], avoid: tuple[_Avoid, ...]
    ) -> list[Case]:
        """What is to be avoided comes last, when the most is known about the value."""
        self._steps += 1
        late = self._steps > _FEW_STEPS and time.monotonic() > self._deadline_s
        if late or self._steps > _STEPS + self._widest:
            raise _TooManyError(_TOO_MANY)
        todo, seen = list(reversed(tasks)), set(parts)
        while todo:
            task = todo.pop()
            if isinstance(task, _Choice):
                return self._choose(parts, task, tuple(reversed(todo)), avoid)
            if isinstance(task, _Own):
                parts += (task.node,)
            elif isinstance(task, _Unevaluated):
                parts += (_closing(task.node, Case(parts[task.start :])),)
            elif task and task not in seen:
                seen.add(task)
                todo += reversed(self._tasks(task, len(parts)))
                avoid += (_Avoid(task["not"], "not or if"),) if "not" in task else ()
        case = Case(parts)
        if not case.kinds:
            return []
        for index, (node, keyword) in enumerate(avoid):
            if may_hold((node,), parts):
                return self._break(case, node, keyword, avoid[index + 1 :])
        return [case]

    def _tasks(self, node: Node, start: int) -> list[_Task]:
        """In the order of the keywords, which is that of the properties in the answer."""
        tasks: list[_Task] = [] if "properties" in node else [_Own(node)]
        for keyword, value in node.items():
            if keyword == "properties":
                tasks.append(_Own(node))
            elif keyword == "allOf":
                tasks += value
            elif keyword == "advisory":
                tasks.append(value)
            elif keyword in ("anyOf", "oneOf"):
                tasks.append(_Choice(value, keyword == "oneOf" and not self._lenient))
        if node.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            tasks.append(_Unevaluated(node, start))
        return tasks

    def _choose(
        self, parts: Nodes, choice: _Choice, rest: tuple[_Task, ...], avoid: tuple[_Avoid, ...]
    ) -> list[Case]:
        certain = parts + flatten(tuple(_nodes(rest)))
        branches = [branch for branch in choice.branches if may_hold((branch,), certain, 1)]
        exclusive = choice.exclusive and not are_tagged(branches, certain)
        self._widest = max(self._widest, len(branches))
        cases = []
        for index, branch in enumerate(branches):
            rivals = branches[:index] + branches[index + 1 :] if exclusive else []
            others = tuple(_Avoid(rival, "oneOf") for rival in rivals)
            cases += self._expand(parts, (branch, *rest), avoid + others)
        return cases

    def _break(self, case: Case, node: Node, keyword: str, avoid: tuple[_Avoid, ...]) -> list[Case]:
        """The cases within `case` that do not satisfy `node`."""
        parts = flatten((node,))
        missing = {kind: by for part in parts for kind, by in missing_ways(part, case).items()}
        if self._lenient and missing:
            return self._expand(case.parts, (), avoid)
        for part in parts if keyword == "oneOf" else ():
            if way := unmentioned_property(part, case):
                return self._expand(case.parts, (way,), avoid)
        cases, problem = [], None
        for way in (way for part in parts for way in ways_to_break(part, case)):
            try:
                cases += [c for c in self._expand(case.parts, (way,), avoid) if self._works(c, way)]
            except SchemaError as error:
                if self._lenient or isinstance(error, _TooManyError):
                    raise
                problem = error
        for kind, by in sorted(missing.items()):
            if not any(kind in found.kinds for found in cases):  # it would vanish in silence
                raise SchemaError(f"{keyword} cannot be enforced where it turns on {by}")
        if not cases and problem:
            raise problem
        return cases

    def _works(self, case: Case, way: Node) -> bool:
        """Looks into the member that `way` is about, so that a way with no grammar is dropped."""
        members = []
        if case.kinds == {"object"}:
            members = [case.property(name) for name in way.get("required", ())]
        elif case.kinds == {"array"} and way.get("minItems"):
            members = [case.item(way["minItems"] - 1)]
        return bool(possible_kinds(case, 1)) and all(self.of(member) for member in members)


def _nodes(tasks: tuple[_Task, ...]) -> list[Node]:
    own = [task.node for task in tasks if isinstance(task, _Own)]
    return [*own, *(task for task in tasks if isinstance(task, Node))]


def _closing(node: Node, evaluated: Case) -> Node:
    """`unevaluatedProperties` and `unevaluatedItems`, once it is known what was evaluated."""
    closing = Node()
    if "unevaluatedProperties" in node and not evaluated.each("additionalProperties"):
        for keyword in ("properties", "patternProperties"):
            closing[keyword] = {key: ANYTHING for keys in evaluated.each(keyword) for key in keys}
        closing["additionalProperties"] = node["unevaluatedProperties"]
    if "unevaluatedItems" in node and not evaluated.each("items"):
        closing["prefixItems"] = [ANYTHING] * max(
            map(len, evaluated.each("prefixItems")), default=0
        )
        closing["items"] = node["unevaluatedItems"]
    return closing
