"""Reads the body of an OpenAI request. Each parameter is honoured or refused by name."""

from dataclasses import dataclass
from typing import Any

import orjson
from pydantic import Field

from splitserve.errors import InvalidRequestError
from splitserve.router.inputs import Chat, Prompt, Sampling, Strict, TokenIds, parse

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions
_WITHOUT_EFFECT = ("user", "metadata", "store", "safety_identifier", "service_tier")
# Not built, but clients send them by default with the values that switch them off.
_OFF_VALUES: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "min_p": (0,),
    "parallel_tool_calls": (True, False),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}


class StreamOptions(Strict):
    include_usage: bool = False


class Options(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_completion_tokens: int | None = Field(None, ge=1)


@dataclass(frozen=True, slots=True)
class OpenAIRequest:
    prompt: Prompt
    options: Options


def read_request(body: bytes, chat: bool) -> OpenAIRequest:
    try:
        content = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidRequestError("the body must be a JSON object")
    values = {k: v for k, v in content.items() if v is not None and not _changes_nothing(k, v)}
    field = "messages" if chat else "prompt"
    if field not in values:
        raise InvalidRequestError(f"{field} is required", field)
    given = values.pop(field)
    prompt = parse(Chat, {"messages": given}) if chat else _completion_prompt(given)
    options = parse(Options, values)
    default = None if chat else max(_COMPLETION_MAX_TOKENS, options.min_tokens)
    max_tokens = options.max_completion_tokens or options.max_tokens or default
    return OpenAIRequest(prompt, options.model_copy(update={"max_tokens": max_tokens}))


def _changes_nothing(name: str, value: object) -> bool:
    if name == "logprobs":  # on /v1/completions, 0 asks for the chosen token's
        return value is False
    return name in _WITHOUT_EFFECT or value in _OFF_VALUES.get(name, ())


def _completion_prompt(prompt: Any) -> Prompt:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list) and set(map(type, prompt)) <= {int}:
        return TokenIds(ids=prompt, field="prompt")
    raise InvalidRequestError("prompt must be one string or one list of token ids", "prompt")
