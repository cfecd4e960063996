"""The parameters of a Messages request."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from splitserve.core.requests.chat import MAX_MESSAGES, MAX_TOOLS
from splitserve.core.requests.sampling import (
    CacheControl,
    Integer,
    RequestOptions,
    Schema,
    StopString,
    Tolerant,
)
from splitserve.router.api.anthropic.blocks import Content

# A message has no place for what these would add, or it has them under another name.
_NOT_IN_MESSAGES = {
    **dict.fromkeys(
        ("n", "logprobs", "top_logprobs", "prompt_logprobs", "echo", "use_beam_search"),
        "use /v1/chat/completions",
    ),
    "stop": "use stop_sequences",
    "structured_outputs": "use output_config.format",
}


class Tool(Tolerant):
    unsupported: ClassVar[Mapping[str, str]] = {"parameters": "call it input_schema"}
    without_effect = frozenset({"allowed_callers", "defer_loading", "eager_input_streaming"})
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Schema
    input_examples: list[Schema] = Field(default_factory=list, max_length=64, fail_fast=True)
    strict: bool | None = None
    cache_control: CacheControl | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_the_clients_own(cls, values: object) -> object:
        kind = values.get("type") if isinstance(values, dict) else None
        if isinstance(kind, str) and kind != "custom":
            raise ValueError(
                f"a tool of the type {kind!r:.80} is not supported; "
                "describe a tool of your own, with a name and an input_schema"
            )
        return values


class ToolChoice(Tolerant):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _name_fits_type(self) -> Self:
        if self.type == "tool" and self.name is None:
            raise ValueError("the type tool needs a name")
        return self


class Thinking(Tolerant):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Integer | None = Field(None, ge=0)  # only max_tokens bounds a thought
    display: str | None = None


class OutputFormat(Tolerant):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")


class OutputConfig(Tolerant):
    without_effect = frozenset({"task_budget"})
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessageOptions(Tolerant, RequestOptions):
    model_config = ConfigDict(extra="ignore")
    unsupported: ClassVar[Mapping[str, str]] = {
        **_NOT_IN_MESSAGES,
        **dict.fromkeys(("container", "mcp_servers"), "run tools in the client"),
        **dict.fromkeys(("compaction", "thread"), "keep the conversation in the client"),
        "response_format": "use output_config.format",
    }
    without_effect = frozenset(
        {
            *("metadata", "service_tier", "speed", "inference_geo", "diagnostics"),
            *("context_management", "billing_policy", "fallbacks", "fallback_credit_token"),
            *("resumption", "server_timeout_minutes", "anthropic_version", "anthropic_beta"),
        }
    )
    model: str | None = None
    system: Content = Field(default_factory=list)
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # output_config.format, as it was called in its beta
    chat_template_kwargs: Schema = Field(default_factory=dict)
    stop_sequences: list[StopString] = Field(default_factory=list, max_length=32)
    stream: bool = False

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() - _NOT_IN_MESSAGES.keys()

    @property
    def is_streamed(self) -> bool:
        return self.stream

    @property
    def hides_thoughts(self) -> bool:
        return bool(self.thinking and self.thinking.display == "omitted")

    def max_tokens_within(self, room: int) -> int | None:
        """It is required, so clients send a large one. It need not fit in the context."""
        return min(self.max_tokens or 1, room)

    def spelling(self, name: str) -> str:
        if name == "structured_outputs":
            return "output_format" if self.output_format else "output_config.format"
        return "stop_sequences" if name == "stop" else name

    @field_validator("output_format")
    @classmethod
    def _given_once(cls, value: OutputFormat, info: ValidationInfo) -> OutputFormat:
        if (config := info.data.get("output_config")) and config.format:
            raise ValueError("set it or output_config.format, not both")
        return value
