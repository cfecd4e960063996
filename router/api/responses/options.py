"""The parameters of a request to the Responses API, apart from its input and its tools."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from splitserve.core.requests.sampling import (
    Integer,
    JsonObject,
    RequestOptions,
    Schema,
    Tolerant,
)

LOGPROBS = "message.output_text.logprobs"
ENCRYPTED_REASONING = "reasoning.encrypted_content"
_MAX_METADATA = 16


def _few_pairs(value: object) -> object:
    if isinstance(value, dict) and len(value) > _MAX_METADATA:
        raise ValueError(f"it has {len(value):,} keys; the limit is {_MAX_METADATA}")
    return value


_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    BeforeValidator(_few_pairs),
]


class TextFormat(Tolerant):
    unsupported: ClassVar[Mapping[str, str]] = {"json_schema": "put name and schema beside type"}
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way
    answer_schema: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != (self.answer_schema is not None):
            raise ValueError("schema goes with the type json_schema, and with no other")
        return self

    def echo(self) -> dict[str, Any]:
        if self.answer_schema is None:
            return {"type": self.type}
        given = {name: value for name, value in self if name != "answer_schema"}
        return given | {"schema": self.answer_schema}


class Text(Tolerant):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(Tolerant):
    unsupported: ClassVar[Mapping[str, str]] = {"experimental": ""}
    without_effect = frozenset({"summary", "generate_summary"})  # the thought is given whole
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class CacheOptions(Tolerant):
    unsupported: ClassVar[Mapping[str, str]] = {"prewarm": "set max_output_tokens to 1"}
    without_effect = frozenset({"mode", "comparison_response_id"})
    ttl: Literal["30m", "12h"] | None = None


class ResponseOptions(Tolerant, RequestOptions):
    model_config = ConfigDict(extra="ignore")
    unsupported: ClassVar[Mapping[str, str]] = {
        "conversation": "use previous_response_id",
        "prompt": "there are no stored prompts; use instructions and input",
        "context_management": "set truncation to auto",
        "messages": "use input, or /v1/chat/completions",
        "response_format": "use text.format",
        "reasoning_effort": "use reasoning.effort",
        "chat_template": "the model's own template is used",
        **dict.fromkeys(("max_completion_tokens", "max_new_tokens"), "use max_output_tokens"),
        **dict.fromkeys(("moderation", "personality", "previous_input_messages"), ""),
    }
    without_effect = frozenset(
        {
            *("user", "safety_identifier", "service_tier", "stream_options", "client_metadata"),
            *("access_programs", "background_options", "storage_routing", "image", "request_id"),
            "max_tool_calls",  # it counts only calls of hosted tools
        }
    )

    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = Field(None, max_length=256)
    stream: bool = False
    store: bool = True
    background: bool = False
    include: list[str] = Field(default_factory=list, max_length=64, fail_fast=True)
    metadata: _Metadata = Field(default_factory=dict)
    max_output_tokens: Integer | None = Field(None, ge=1)
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    truncation: Literal["auto", "disabled"] = "disabled"
    prompt_cache_options: CacheOptions = CacheOptions()
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    _least_room: int = 0

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() | {"input", "tools", "tool_choice"}

    @property
    def is_streamed(self) -> bool:
        return False  # even a stream's last event holds the whole response

    @property
    def is_resumable(self) -> bool:
        return self.stream or self.background

    def leaving_room(self, tokens: int) -> Self:
        """With no limit of its own, it then refuses a prompt that leaves its answer less."""
        options = self.model_copy()
        options._least_room = tokens
        return options

    def max_tokens_within(self, room: int) -> int | None:
        is_cramped = self.max_tokens is None and room < self._least_room
        return self._least_room if is_cramped else self.max_tokens

    def spelling(self, name: str) -> str:
        if name == "max_tokens":
            return "max_output_tokens"
        if name == "structured_outputs" and self.text.format.type != "text":
            return "text.format"
        return name
