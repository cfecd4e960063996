"""A conversation as a client sends it, in OpenAI's form."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from splitserve.core.requests.json_limits import check_depth, load_json, load_slowly
from splitserve.core.requests.sampling import (
    CacheControl,
    JsonObject,
    Schema,
    Strict,
    Tolerant,
    check_count,
)

MAX_MESSAGES = 16_384
MAX_CALLS = 16_384  # in all of a chat's messages
MAX_TOOLS = 128
MAX_VALUES = 65_536  # in what a template may write as JSON in one call, which holds the GIL
TOOL_MODES = ("auto", "none", "required")
_ROLE_ALIASES = {"developer": "system", "function": "tool"}
_PART_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# vLLM takes these in chat_template_kwargs too.
_ALSO_KWARGS = ("add_generation_prompt", "continue_final_message", "documents")
_NOT_SHOWN = {"cache_control", "__pydantic_extra__"}
_NOT_IN_NAMES = re.compile(r'[\x00-\x1f\x7f"\\<>\[\]{}]|^\s|\s$')  # they would end it in a call


class _OpenModel(BaseModel):
    """Clients send back what they were given, with keys of their own. Templates see them all."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)
    __pydantic_extra__: dict[str, Annotated[Any, AfterValidator(check_depth)]] = Field(init=False)

    def for_template(self) -> dict[str, Any]:
        """The fields that are set. Unlike `model_dump`, this lets other threads run meanwhile."""
        fields = (self.__dict__ | self.__pydantic_extra__).items()
        return {key: value for key, value in fields if value is not None and key not in _NOT_SHOWN}


class PastFunction(_OpenModel):
    name: str
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _as_an_object(cls, value: object) -> object:
        """Templates expect one. A call that was cut short stays the text that it is."""
        if isinstance(value, str):
            value = _load_arguments(value) if value.strip() else None
        return {} if value is None else check_depth(value)


class PastCall(_OpenModel):
    function: PastFunction

    def for_template(self) -> dict[str, Any]:
        return super().for_template() | {"function": self.function.for_template()}


class Message(_OpenModel):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: list[PastCall] | None = Field(None, max_length=1024, fail_fast=True)
    cache_control: CacheControl | None = None

    def for_template(self) -> dict[str, Any]:
        calls = [call.for_template() for call in self.tool_calls or ()]
        return super().for_template() | ({"tool_calls": calls} if calls else {})

    def count_chars(self) -> int:
        calls = (call.function for call in self.tool_calls or ())
        return len(self.content) + sum(_chars(call.name, call.arguments) for call in calls)

    @model_validator(mode="before")
    @classmethod
    def _in_one_form(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        if len(values) > MAX_VALUES:
            raise ValueError(f"it has over the limit of {MAX_VALUES:,} keys")
        parts = values.get("content")
        if isinstance(parts, list) and not values.get("cache_control"):
            marks = [part.get("cache_control") for part in parts if isinstance(part, dict)]
            values = values | {"cache_control": next(filter(None, marks), None)}
        if isinstance(parts, list) and any(map(_is_thought, parts)):
            thought = "\n".join([part["thinking"] for part in parts if _is_thought(part)])
            values = values | {"reasoning_content": values.get("reasoning_content") or thought}
            values["content"] = [part for part in parts if not _is_thought(part)]
        if values.get("function_call") is not None and not values.get("tool_calls"):
            call = {"type": "function", "function": values["function_call"]}
            values = values | {"tool_calls": [call], "function_call": None}
        if isinstance(values.get("refusal"), str) and not values.get("content"):
            values = values | {"content": values["refusal"]}
        return values

    @model_validator(mode="after")
    def _few_values(self) -> Self:
        extras = self.__pydantic_extra__.values()
        if self.tool_calls or any(type(value) is not str for value in extras):
            _check_values(self.for_template())
        return self

    @field_validator("role", mode="before")
    @classmethod
    def _other_names(cls, value: object) -> object:
        return _ROLE_ALIASES.get(value, value) if isinstance(value, str) else value

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: Any) -> object:
        if not isinstance(value, list):
            return "" if value is None else value
        return "\n".join([_text_of(part) for part in value])

    @field_validator("tool_calls")
    @classmethod
    def _empty_is_absent(cls, value: list[PastCall] | None) -> list[PastCall] | None:
        return value or None  # some templates only test for the key


class _WithCacheHint(Tolerant):
    cache_control: CacheControl | None = None


class Function(_WithCacheHint):
    unsupported: ClassVar[Mapping[str, str]] = {"input_schema": "call it parameters"}

    name: str = Field(min_length=1, max_length=128)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    @field_validator("name")
    @classmethod
    def _fits_in_a_call(cls, name: str) -> str:
        if found := _NOT_IN_NAMES.search(name):
            raise ValueError(f"it cannot have {found[0]!r} at place {found.start() + 1}")
        return name


class Tool(_WithCacheHint):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> dict[str, Any]:
        shown = {key: value for key, value in self.function if value is not None}
        shown.pop("strict", None)
        shown.pop("cache_control", None)
        return {"type": self.type, "function": shown}


class FunctionName(_WithCacheHint):
    name: str


class NamedChoice(_WithCacheHint):
    type: Literal["function"] = "function"
    function: FunctionName


class Chat(Strict):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"  # one of TOOL_MODES, or a NamedChoice
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = Field(None, max_length=64)
    documents: list[Schema] | None = Field(None, max_length=MAX_MESSAGES, fail_fast=True)

    @property
    def opens_a_reply(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message

    @property
    def template_variables(self) -> dict[str, Any]:
        """A variable that is not given stays undefined, so that the template's default holds."""
        variables = dict(self.chat_template_kwargs)
        if self.reasoning_effort:
            variables.setdefault("enable_thinking", self.reasoning_effort != "none")
            variables["reasoning_effort"] = self.reasoning_effort
        if self.documents:
            variables["documents"] = self.documents
        return variables

    @property
    def constrains_calls(self) -> bool:
        """Under plain `auto` the model writes freely, and its calls are only read."""
        tools = self.callable_tools
        is_free = self.tool_choice == "auto" and self.parallel_tool_calls
        return bool(tools) and (not is_free or any(tool.strict for tool in tools))

    @property
    def callable_tools(self) -> list[Function]:
        functions = [] if self.tool_choice == "none" else [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedChoice):
            return [f for f in functions if f.name == self.tool_choice.function.name]
        return functions

    @property
    def cache_marks(self) -> list[tuple[int, CacheControl]]:
        """Each with the index of its message. Templates write the tools beside the first."""
        marks = [(0, tool.cache_control or tool.function.cache_control) for tool in self.tools]
        marks += enumerate(message.cache_control for message in self.messages)
        return [(index, mark) for index, mark in marks if mark]

    def count_chars(self) -> int:
        """The length of its messages, calls and tools, without what a template adds."""
        tools = (_chars(tool.description or "", tool.parameters) for tool in self.callable_tools)
        return sum(tools) + sum(message.count_chars() for message in self.messages)

    @model_validator(mode="before")
    @classmethod
    def _fields_from_kwargs(cls, values: object) -> object:
        kwargs = values.get("chat_template_kwargs") if isinstance(values, dict) else None
        if not (isinstance(values, dict) and isinstance(kwargs, dict)):
            return values
        kwargs = kwargs.copy()
        moved = {name: kwargs.pop(name) for name in _ALSO_KWARGS if name in kwargs}
        moved = {name: value for name, value in moved.items() if values.get(name) is None}
        return values | moved | {"chat_template_kwargs": kwargs}

    @field_validator("add_generation_prompt")
    @classmethod
    def _opens_or_continues(cls, value: bool | None, info: ValidationInfo) -> bool | None:
        if value and info.data.get("continue_final_message"):
            raise ValueError("it opens a new message, so it cannot go with continue_final_message")
        return value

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
    def _distinct_and_small(cls, tools: list[Tool]) -> list[Tool]:
        names = [tool.function.name for tool in tools]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two are named {twice!r}")
        _check_values([tool.function.parameters for tool in tools])
        return tools

    @field_validator("chat_template_kwargs", "documents")
    @classmethod
    def _few_values(cls, value: object) -> object:
        _check_values(value)
        return value

    @field_validator("tool_choice")
    @classmethod
    def _can_be_met(cls, value: object, info: ValidationInfo) -> object:
        names = [tool.function.name for tool in info.data.get("tools", ())]
        if isinstance(value, dict):
            choice = NamedChoice.model_validate(value, context=info.context)
            if choice.function.name not in names:
                raise ValueError(f"no tool is named {choice.function.name!r:.80}")
            return choice
        if value not in TOOL_MODES:
            raise ValueError("must be auto, none, required or a function")
        if value == "required" and not names:
            raise ValueError("a call is required, but there are no tools")
        return value


def _chars(text: str, value: object) -> int:
    return len(text) + len(orjson.dumps(value).decode())


def _check_values(value: object) -> None:
    count = 0
    waiting = [value]
    while waiting:
        parent = waiting.pop()
        if isinstance(parent, dict | list):
            count += len(parent)
            if count > MAX_VALUES:
                raise ValueError(f"it has over the limit of {MAX_VALUES:,} JSON values")
            waiting += parent.values() if isinstance(parent, dict) else parent


def _is_thought(part: object) -> bool:
    if not isinstance(part, dict):
        return False
    return part.get("type") == "thinking" and isinstance(part.get("thinking"), str)


def _text_of(part: object) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if not (isinstance(part, dict) and isinstance(kind, str) and kind in _PART_KEYS):
        found = f", not {kind!r:.80}" if isinstance(kind, str) else ""
        raise ValueError(f"each part must have the type text and a text{found}")
    if not isinstance(text := part.get(_PART_KEYS[kind]), str):
        raise ValueError(f"a part of the type {kind} must have a {_PART_KEYS[kind]}")
    return text


def _load_arguments(text: str) -> object:
    """Models write raw newlines and half characters into strings, and clients send them back."""
    try:
        return load_json(text.encode())
    except orjson.JSONDecodeError:
        try:
            return load_slowly(text.encode(), strict=False)
        except orjson.JSONDecodeError:
            return text
