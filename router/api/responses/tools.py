"""A request's tools and its choice among them. To the model, every tool is a function."""

from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import MAX_TOOLS, TOOL_MODES, Function
from splitserve.core.requests.sampling import Model, Schema, Tolerant, check_count, parse
from splitserve.router.api.responses.items import shown

CUSTOM_ARGUMENT = "input"  # a custom tool is a function of this one string


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class _Tool(Tolerant):
    # Every tool is shown from the start, and only the model calls it.
    without_effect = frozenset(
        {"defer_loading", "allowed_callers", "async", "output_schema", "cache_control"}
    )
    name: str
    description: str | None = None


class _FunctionTool(_Tool):
    type: Literal["function"] = "function"
    parameters: Schema | None = None
    strict: bool | None = None

    def as_function(self) -> dict[str, Any]:
        return {name: value for name, value in self if name != "type"}


class _InputFormat(Tolerant):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        is_grammar = self.type == "grammar"
        if is_grammar != bool(self.syntax) or is_grammar != bool(self.definition):
            raise ValueError("the type grammar has a syntax and a definition, and text has neither")
        return self


class _CustomTool(_Tool):
    type: Literal["custom"]
    format: _InputFormat = _InputFormat()

    def as_function(self) -> dict[str, Any]:
        argument, syntax = {"type": "string"}, self.format.syntax
        if syntax == "regex":
            argument["pattern"] = f"^(?:{self.format.definition})$"
        elif syntax == "lark":  # no schema can say this, so the model is only told
            argument["description"] = f"It must follow this grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_ARGUMENT: argument},
            "required": [CUSTOM_ARGUMENT],
        }
        function = {"name": self.name, "description": self.description}
        return function | {"parameters": parameters, "strict": syntax == "regex"}


class _Namespace(Tolerant):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Any] = Field(max_length=MAX_TOOLS)


class _ToolName(Tolerant):
    without_effect = frozenset({"description", "parameters", "strict", "format"})
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _AllowedTools(Tolerant):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[_ToolName] = Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)


class Callee(NamedTuple):
    """A function as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    def __init__(self, tools: object, choice: object, ignored: set[str]) -> None:
        self.functions: list[dict[str, Any]] = []  # in the form that `Chat` takes, as is `choice`
        self.callees: dict[str, Callee] = {}  # by the function's name
        self.allowed: frozenset[str] | None = None  # if the model may call only some
        self._ignored = ignored
        if not isinstance(tools, list):
            raise InvalidRequestError("tools: must be a list", "tools")
        check_count("tools", len(tools), MAX_TOOLS, "tools")
        self.echoed_tools = [self._add(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
        self.choice, self.echoed_choice = self._read_choice(choice)

    def _add(self, values: object, path: str, within: _Namespace | None = None) -> dict[str, Any]:
        """Returns the tool as a response shows it."""
        if not isinstance(values, dict):
            raise InvalidRequestError(f"{path}: must be an object", "tools")
        kind = values.get("type", "function")
        if kind == "namespace" and not within:
            space = self._parse(_Namespace, values, path)
            inner = enumerate(space.tools)
            echoed = [self._add(tool, f"{path}.tools[{at}]", space) for at, tool in inner]
            return dict(space) | {"tools": echoed}
        if kind not in ("function", "custom"):
            raise InvalidRequestError(
                f"{path}: the tool {shown(kind)} is not supported, because this server has no "
                "built-in tools; remove it, or offer your own as a function or a custom tool",
                "tools",
            )
        if "function" in values and "name" not in values:
            problem = "put name and parameters beside type, and not under function"
            raise InvalidRequestError(f"{path}: {problem}", "tools")
        tool: _CustomTool | _FunctionTool
        if kind == "custom":
            tool = self._parse(_CustomTool, values, path)
        else:
            tool = self._parse(_FunctionTool, values, path)
        callee = Callee(tool.name, within.name if within else None, kind == "custom")
        name = function_name(callee.name, callee.namespace)
        function = tool.as_function() | {"name": name}
        if within and within.description:
            function["description"] = f"{within.description}\n{tool.description or ''}".strip()
        self._parse(Function, function, path)
        self.functions.append({"type": "function", "function": function})
        self.callees[name] = callee
        check_count("tools", len(self.functions), MAX_TOOLS, "tools or more")
        if isinstance(tool, _CustomTool):
            return dict(tool) | {"format": tool.format.model_dump(exclude_none=True)}
        return dict(tool)

    def _read_choice(self, choice: object) -> tuple[object, object]:
        if choice in TOOL_MODES:
            return choice, choice
        kind = choice.get("type") if isinstance(choice, dict) else choice
        if not isinstance(choice, dict) or kind not in ("function", "custom", "allowed_tools"):
            raise InvalidRequestError(
                f"tool_choice: {shown(kind)} is not supported; use auto, none, required, or an "
                "object of the type function, custom or allowed_tools",
                "tool_choice",
            )
        if kind == "allowed_tools":
            allowed = self._parse(_AllowedTools, choice, "tool_choice")
            self.allowed = frozenset(self._find(tool) for tool in allowed.tools)
            return allowed.mode, allowed.model_dump(exclude_none=True)
        named = self._parse(_ToolName, choice, "tool_choice")
        function = {"type": "function", "function": {"name": self._find(named)}}
        return function, {"type": named.type, "name": named.name}

    def _find(self, tool: _ToolName) -> str:
        """A tool in a namespace may be named without it, unless another has the same name."""
        name = function_name(tool.name, tool.namespace)
        if name in self.callees:
            return name
        found = [each for each, callee in self.callees.items() if callee.name == name]
        if len(found) != 1:
            problem = f"{len(found) or 'no'} tools are named {name!r:.80}"
            raise InvalidRequestError(f"tool_choice: {problem}", "tool_choice")
        return found[0]

    def _parse(self, model: type[Model], values: dict[str, Any], path: str) -> Model:
        try:
            return parse(model, values, self._ignored)
        except InvalidRequestError as error:
            problem = f".{error}" if error.field else str(error).removeprefix("the request")
            raise InvalidRequestError(path + problem, path.partition("[")[0]) from None
