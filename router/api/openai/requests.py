"""Reads the body of an OpenAI request into prompts and their options."""

from typing import Any, NamedTuple

from pydantic import Field

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import (
    MAX_ANSWERS,
    MAX_TOKEN_IDS,
    Integer,
    Strict,
    StructuredOutputs,
    TokenIds,
    check_count,
    parse,
)
from splitserve.router.admission.prompts import Prompt
from splitserve.router.api.http.bodies import load_object
from splitserve.router.api.openai.options import (
    GUIDED,
    OFF_VALUES,
    ChatOptions,
    CompletionOptions,
    DetokenizeRequest,
    OpenAIOptions,
    TokenizeBody,
)

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default for /v1/completions


class _CompletionLogprobs(Strict):
    logprobs: Integer = Field(ge=0, le=20)


class OpenAIRequest(NamedTuple):
    prompts: list[Prompt]
    options: OpenAIOptions


def _read_parameters(body: bytes) -> dict[str, Any]:
    """The parameters that ask for anything."""
    values = load_object(body).items()
    return {name: value for name, value in values if value not in OFF_VALUES.get(name, ())}


def read_request(body: bytes, ignored: set[str], *, chat: bool) -> OpenAIRequest:
    """Like the other readers, it adds to `ignored` the unknown fields that it passes over."""
    values = _read_parameters(body)
    prompts = take_prompts(values, chat, ignored)
    if not chat and not isinstance(values.get("logprobs", False), bool):  # here it is a count
        count = parse(_CompletionLogprobs, {"logprobs": values["logprobs"]}).logprobs
        _refuse_differing("logprobs", count, "top_logprobs", values.get("top_logprobs"))
        values |= {"top_logprobs": count, "logprobs": True}
    if values.get("best_of") == values.get("n"):  # all that are drawn are given
        values.pop("best_of", None)
    options = parse(ChatOptions if chat else CompletionOptions, values, ignored)
    changes: dict[str, Any] = {}
    if most := options.max_completion_tokens:
        _refuse_differing("max_completion_tokens", most, "max_tokens", options.max_tokens)
        changes["max_tokens"] = most
    elif options.max_tokens is None and not chat:
        changes["max_tokens"] = max(_COMPLETION_MAX_TOKENS, options.min_tokens)
    if structured := _structured_outputs(options):
        changes["structured_outputs"] = structured
    return OpenAIRequest(prompts, options.model_copy(update=changes) if changes else options)


def read_tokenize(body: bytes, ignored: set[str]) -> tuple[Prompt, TokenizeBody]:
    values = _read_parameters(body)
    prompt, *others = take_prompts(values, "messages" in values, ignored)
    if others or isinstance(prompt, TokenIds):
        raise InvalidRequestError("prompt must be one text", "prompt")
    return prompt, parse(TokenizeBody, values, ignored)


def read_detokenize(body: bytes, ignored: set[str]) -> DetokenizeRequest:
    return parse(DetokenizeRequest, _read_parameters(body), ignored)


def _structured_outputs(options: OpenAIOptions) -> StructuredOutputs | None:
    """Under whichever of its names it was given."""
    names = [name for name in ("structured_outputs", *GUIDED) if getattr(options, name) is not None]
    if options.response_format.type != "text":
        names.insert(0, "response_format")
    if len(names) > 1:
        raise InvalidRequestError(f"set {names[0]} or {names[1]}, not both", names[0])
    if names == ["response_format"]:
        named = options.response_format.json_schema
        schema = named.json_schema if named else None
        return StructuredOutputs.model_construct(json=schema, json_object=schema is None)
    if names and names[0] in GUIDED:
        key = names[0].removeprefix("guided_")
        try:
            return parse(StructuredOutputs, {key: getattr(options, names[0])})
        except InvalidRequestError as error:
            raise InvalidRequestError(f"guided_{error}", names[0]) from None
    return options.structured_outputs


def take_prompts(
    values: dict[str, Any], chat: bool, ignored: set[str] | None = None
) -> list[Prompt]:
    """Removes from `values` what it reads."""
    field = "messages" if chat else "prompt"
    if field not in values:
        raise InvalidRequestError(f"{field} is required", field)
    if chat:
        own = {name: values.pop(name) for name in Chat.model_fields if name in values}
        return [parse(Chat, own, ignored)]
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
