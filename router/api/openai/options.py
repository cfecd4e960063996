"""The parameters of OpenAI's and vLLM's requests, apart from the prompt and the chat."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import (
    MAX_TOKEN_IDS,
    Integer,
    JsonObject,
    RequestOptions,
    Schema,
    Tolerant,
)

# Those that would change the answer, and are not built. Some have advice.
_UNSUPPORTED = {
    **dict.fromkeys(("functions", "function_call"), "use tools and tool_choice"),
    **dict.fromkeys(("max_new_tokens", "max_output_tokens"), "use max_tokens"),
    **dict.fromkeys(("audio", "modalities", "prompt_embeds"), "the model takes and gives text"),
    **dict.fromkeys(("suffix", "web_search_options", "moderation", "logits_processors"), ""),
    **dict.fromkeys(("structural_tag", "guided_whitespace_pattern", "early_stopping"), ""),
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "logprob_token_ids"), ""),
    "bad_words_ids": "use bad_words",
    "best_of": "it may only equal n",
    "chat_template": "start the server with --chat-template",
    "kv_transfer_params": "the router arranges hand-offs",
    "return_prompt_text": "use /tokenize and /detokenize",
    "return_tokens_as_token_ids": "use return_token_ids",
    "truncation_side": "truncate_prompt_tokens keeps the end",
}
# Clients send these by default, with the values that switch them off.
OFF_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "truncation_side": ("left",),
}
_WITHOUT_EFFECT = frozenset(
    {
        *("user", "metadata", "store", "safety_identifier", "service_tier", "prediction"),
        *("verbosity",),
        *("models", "mode", "reasoning_format"),  # other servers', which look like misspellings
        *("request_id", "spaces_between_special_tokens", "guided_decoding_backend"),
    }
)
GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")


class StreamOptions(Tolerant):
    without_effect = frozenset({"include_obfuscation"})
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Tolerant):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way
    json_schema: Schema = Field(alias="schema")


class ResponseFormat(Tolerant):
    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("schema", "value", "grammar", "regex"), "use the type json_schema, or structured_outputs"
    )
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self


class Addressed(Tolerant):
    without_effect = _WITHOUT_EFFECT
    model: str | None = None


class OpenAIOptions(Addressed, RequestOptions):
    model_config = ConfigDict(extra="ignore")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    include_reasoning: bool = True
    max_completion_tokens: Integer | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # The older names of the keys of structured_outputs, whose own rules then apply.
    guided_json: JsonObject | None = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None

    @property
    def is_streamed(self) -> bool:
        return self.stream

    def spelling(self, name: str) -> str:
        if name == "max_tokens" and self.max_completion_tokens:
            return "max_completion_tokens"
        if name == "structured_outputs" and self.response_format.type != "text":
            return "response_format"
        if name == "structured_outputs":
            return next((each for each in GUIDED if getattr(self, each) is not None), name)
        return name


class ChatOptions(OpenAIOptions):
    unsupported: ClassVar[Mapping[str, str]] = _UNSUPPORTED | {"prompt": "use /v1/completions"}

    @classmethod
    def known_keys(cls) -> set[str]:
        return super().known_keys() | Chat.model_fields.keys()


class CompletionOptions(OpenAIOptions):
    unsupported: ClassVar[Mapping[str, str]] = _UNSUPPORTED | dict.fromkeys(
        ("messages", "tools", "documents"), "use /v1/chat/completions"
    )


class TokenizeBody(Addressed):
    unsupported: ClassVar[Mapping[str, str]] = {
        **{name: _UNSUPPORTED[name] for name in ("chat_template", "functions")},
        **dict.fromkeys(("return_token_strs", "truncate_prompt_tokens"), ""),
        **dict.fromkeys(("prompt", "tools"), "send prompt alone, or messages"),
    }
    add_special_tokens: bool | None = None


class DetokenizeRequest(Addressed):
    unsupported: ClassVar[Mapping[str, str]] = {"skip_special_tokens": ""}
    tokens: list[int] = Field(max_length=MAX_TOKEN_IDS, fail_fast=True)
