"""A conversation as a client sends it, in OpenAI's form."""

import contextlib
from typing import Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from splitserve.router.inputs import JsonObject, Strict

MAX_MESSAGES = 16_384
TOOL_MODES = ("auto", "none", "required")


class _Open(BaseModel):
    """Clients send back what they were given, with keys of their own. Templates see them all."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)


class PastFunction(_Open):
    name: str
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _as_an_object(cls, value: object) -> object:
        """Templates expect one. A call that was cut short stays the text that it is."""
        with contextlib.suppress(orjson.JSONDecodeError):
            return orjson.loads(value or "{}") if isinstance(value, str) else value
        return value


class PastCall(_Open):
    function: PastFunction


class Message(_Open):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[PastCall] | None = Field(None, max_length=1024, fail_fast=True)

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, value: object) -> object:
        return "system" if value == "developer" else value

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: Any) -> object:
        if not isinstance(value, list):
            return "" if value is None else value
        for part in value:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"only text parts are supported, not {kind!r}")
        return "\n".join(part["text"] for part in value)

    @field_validator("tool_calls")
    @classmethod
    def _empty_is_absent(cls, value: list[PastCall] | None) -> list[PastCall] | None:
        return value or None  # some templates only test for the key


class Function(Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class FunctionName(Strict):
    name: str


class NamedChoice(Strict):
    type: Literal["function"]
    function: FunctionName


class Chat(Strict):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=128, fail_fast=True)
    tool_choice: Any = "auto"  # one of TOOL_MODES, or a NamedChoice
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @property
    def callable_tools(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedChoice):
            return [f for f in functions if f.name == self.tool_choice.function.name]
        return functions

    @field_validator("tools")
    @classmethod
    def _distinct_names(cls, tools: list[Tool]) -> list[Tool]:
        names = [tool.function.name for tool in tools]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two are named {twice!r}")
        return tools

    @field_validator("tool_choice")
    @classmethod
    def _can_be_met(cls, value: object, info: ValidationInfo) -> object:
        names = [tool.function.name for tool in info.data.get("tools", ())]
        if isinstance(value, dict):
            choice = NamedChoice.model_validate(value)
            if choice.function.name not in names:
                raise ValueError(f"no tool is named {choice.function.name!r:.80}")
            return choice
        if value not in TOOL_MODES:
            raise ValueError("must be auto, none, required or a function")
        if value == "required" and not names:
            raise ValueError("a call is required, but there are no tools")
        return value
