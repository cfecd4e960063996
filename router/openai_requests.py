"""Reads the body of an OpenAI request. Each parameter is honoured or refused by name."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import orjson
from pydantic import Field, model_validator

from splitserve.errors import InvalidRequestError
from splitserve.router.chat_inputs import Chat
from splitserve.router.inputs import (
    MAX_ANSWERS,
    MAX_KEYS,
    MAX_TOKEN_IDS,
    Sampling,
    Schema,
    Strict,
    StructuredOutputs,
    TokenIds,
    check_count,
    parse,
)
from splitserve.router.json_limits import load_json
from splitserve.router.prompts import Prompt

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions
_WITHOUT_EFFECT = (
    *("user", "metadata", "store", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
# Not built, but clients send them by default with the values that switch them off.
_OFF_VALUES: dict[str, object] = {"best_of": 1, "suffix": "", "modalities": ["text"]}


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Strict):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # the schema is enforced either way
    json_schema: Schema = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_fits_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("json_schema goes with the type json_schema, and with no other")
        return self


class Addressed(Strict):
    model: str | None = None


class Options(Sampling, Addressed):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: ResponseFormat = ResponseFormat(type="text")

    def spelling(self, name: str) -> str:
        if name == "max_tokens" and self.max_completion_tokens:
            return "max_completion_tokens"
        if name == "structured_outputs" and self.response_format.type != "text":
            return "response_format"
        return name


class TokenizeOptions(Addressed):
    add_special_tokens: bool | None = None


class DetokenizeRequest(Addressed):
    tokens: list[int] = Field(max_length=MAX_TOKEN_IDS, fail_fast=True)


class _CompletionLogprobs(Strict):
    logprobs: int = Field(ge=0, le=20)


@dataclass(frozen=True, slots=True)
class OpenAIRequest:
    prompts: list[Prompt]
    options: Options


def read_body(body: bytes) -> dict[str, Any]:
    """The parameters that ask for anything."""
    try:
        content = load_json(body)
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body: {error}") from None
    if not isinstance(content, dict):
        raise InvalidRequestError("the body must be a JSON object")
    if len(content) > MAX_KEYS:
        raise InvalidRequestError(f"the body has {len(content):,} keys; the limit is {MAX_KEYS:,}")
    return {
        name: value
        for name, value in content.items()
        if value not in (None, _OFF_VALUES.get(name)) and name not in _WITHOUT_EFFECT
    }


def read_request(values: dict[str, Any], chat: bool) -> OpenAIRequest:
    prompts = take_prompts(values, chat)
    if not chat and not isinstance(values.get("logprobs", False), bool):  # here it is a count
        count = parse(_CompletionLogprobs, {"logprobs": values["logprobs"]}).logprobs
        _refuse_differing("logprobs", count, "top_logprobs", values.get("top_logprobs"))
        values |= {"top_logprobs": count, "logprobs": True}
    options = parse(Options, values)
    changes: dict[str, Any] = {}
    if most := options.max_completion_tokens:
        _refuse_differing("max_completion_tokens", most, "max_tokens", options.max_tokens)
        changes["max_tokens"] = most
    elif options.max_tokens is None and not chat:
        changes["max_tokens"] = max(_COMPLETION_MAX_TOKENS, options.min_tokens)
    if (asked := options.response_format).type != "text":
        if options.structured_outputs:
            raise InvalidRequestError(
                "set response_format or structured_outputs, not both", "response_format"
            )
        schema = asked.json_schema.json_schema if asked.json_schema else None
        changes["structured_outputs"] = StructuredOutputs.model_construct(
            json=schema, json_object=schema is None
        )
    return OpenAIRequest(prompts, options.model_copy(update=changes) if changes else options)


def take_prompts(values: dict[str, Any], chat: bool) -> list[Prompt]:
    """Removes from `values` what it reads."""
    field = "messages" if chat else "prompt"
    if field not in values:
        raise InvalidRequestError(f"{field} is required", field)
    if chat:
        return [
            parse(Chat, {name: values.pop(name) for name in Chat.model_fields if name in values})
        ]
    given = values.pop(field)
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    check_count(field, len(prompts), MAX_ANSWERS, "prompts")
    return [_completion_prompt(prompt) for prompt in prompts]


def _refuse_differing(name: str, value: int, synonym: str, other: object) -> None:
    if other not in (None, value):
        raise InvalidRequestError(f"{name} and {synonym} differ; set one of them", name)


def _completion_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list):
        check_count("prompt", len(prompt), MAX_TOKEN_IDS)
        if set(map(type, prompt)) <= {int}:
            return TokenIds.model_construct(ids=prompt, field="prompt")
    raise InvalidRequestError(
        "prompt must be text, a list of token ids, or a list of those", "prompt"
    )
