"""A conversation as a client sends it, in OpenAI's form."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from splitserve.router.inputs import JsonObject, Strict, check_count
from splitserve.router.json_limits import check_depth, load_json

MAX_MESSAGES = 16_384
MAX_CALLS = 16_384  # in all of a chat's messages
MAX_TOOLS = 128
TOOL_MODES = ("auto", "none", "required")


class _Open(BaseModel):
    """Clients send back what they were given, with keys of their own. Templates see them all."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)
    __pydantic_extra__: dict[str, Annotated[Any, AfterValidator(check_depth)]] = Field(init=False)


class PastFunction(_Open):
    name: str
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _as_an_object(cls, value: object) -> object:
        """Templates expect one. A call that was cut short stays the text that it is."""
        try:
            return check_depth(
                load_json(value.encode() or b"{}") if isinstance(value, str) else value
            )
        except orjson.JSONDecodeError:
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
                found = f", not {kind!r:.80}" if isinstance(kind, str) and kind != "text" else ""
                raise ValueError(f"each part must have the type text and a text{found}")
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
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"  # one of TOOL_MODES, or a NamedChoice
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @property
    def callable_tools(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedChoice):
            return [f for f in functions if f.name == self.tool_choice.function.name]
        return functions

    def count_chars(self) -> int:
        """Of its messages, calls and tools, without all that a template puts around them."""
        calls = [call.function for message in self.messages for call in message.tool_calls or ()]
        parts = [(call.name, call.arguments) for call in calls]
        parts += [(tool.description or "", tool.parameters) for tool in self.callable_tools]
        chars = sum(len(text) + len(orjson.dumps(value).decode()) for text, value in parts)
        return chars + sum(len(message.content) for message in self.messages)

    @field_validator("messages", mode="before")
    @classmethod
    def _few_calls(cls, value: object) -> object:
        if isinstance(value, list) and len(value) <= MAX_MESSAGES:
            lists = (message.get("tool_calls") for message in value if isinstance(message, dict))
            count = sum(len(calls) for calls in lists if isinstance(calls, list))
            check_count("messages", count, MAX_CALLS, "tool calls")
        return value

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
