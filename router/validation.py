"""Checks a request against the model and tokenises it, once. Nothing behind it checks again."""

import asyncio
import secrets
from dataclasses import dataclass

from splitserve.errors import InvalidRequestError
from splitserve.router.inputs import Chat, Prompt, Sampling, TokenIds
from splitserve.router.shape import Shape, classify
from splitserve.router.tokenizer import Tokenizer

_INLINE_CHARS = 1024  # less than this is tokenised sooner than a thread wakes
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True, kw_only=True)
class ValidRequest:
    prompt_ids: list[int]
    shape: Shape
    choices: int
    max_tokens: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int
    stop: list[str]
    stop_token_ids: frozenset[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    vocab_size: int
    max_model_len: int
    long_input_tokens: int


async def validate(
    prompt: Prompt, sampling: Sampling, tokenizer: Tokenizer, limits: Limits
) -> ValidRequest:
    _check_ids("stop_token_ids", sampling.stop_token_ids, limits)
    field = "prompt"
    if isinstance(prompt, TokenIds):
        field, ids = prompt.field, prompt.ids
        _check_ids(field, ids, limits)
    elif isinstance(prompt, Chat):
        field = "messages"
        text = await asyncio.to_thread(tokenizer.render, prompt)
        ids = await _encode(field, text, tokenizer, limits)
    else:
        ids = await _encode(field, prompt, tokenizer, limits)

    max_tokens = _max_tokens(field, len(ids), sampling, limits.max_model_len)
    eos_ids = () if sampling.ignore_eos else (t for t in tokenizer.eos_ids if t < limits.vocab_size)
    messages = prompt.messages if isinstance(prompt, Chat) else []
    return ValidRequest(
        prompt_ids=ids,
        shape=classify(
            prompt_tokens=len(ids),
            max_tokens=sampling.max_tokens,
            past_replies=sum(message.role == "assistant" for message in messages),
            choices=sampling.n,
            long_input_tokens=limits.long_input_tokens,
        ),
        choices=sampling.n,
        max_tokens=max_tokens,
        min_tokens=sampling.min_tokens,
        temperature=sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
        top_k=sampling.top_k if 0 < sampling.top_k < limits.vocab_size else 0,
        top_p=sampling.top_p,
        seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
        stop=sampling.stop,
        stop_token_ids=frozenset([*sampling.stop_token_ids, *eos_ids]),
    )


async def _encode(field: str, text: str, tokenizer: Tokenizer, limits: Limits) -> list[int]:
    if len(text) > limits.max_model_len * tokenizer.longest_token_chars:
        raise InvalidRequestError(
            f"{field} has {len(text):,} characters; "
            f"max_model_len is {limits.max_model_len:,} tokens",
            field,
        )
    if not text:
        return []
    add_special_tokens = field == "prompt"  # a chat template writes its own
    if len(text) < _INLINE_CHARS:
        ids = tokenizer.encode(text, add_special_tokens)
    else:
        ids = await asyncio.to_thread(tokenizer.encode, text, add_special_tokens)
    _check_ids(field, ids, limits)  # a tokenizer may know tokens that its model does not
    return ids


def _check_ids(field: str, ids: list[int], limits: Limits) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < limits.vocab_size:
            raise InvalidRequestError(
                f"{field} has token id {token}; ids run from 0 to {limits.vocab_size - 1}", field
            )


def _max_tokens(field: str, prompt_tokens: int, sampling: Sampling, max_model_len: int) -> int:
    room = max_model_len - prompt_tokens
    if prompt_tokens == 0:
        raise InvalidRequestError(f"{field} is empty; it needs at least 1 token", field)
    if room < 1:
        raise InvalidRequestError(
            f"{field} has {prompt_tokens:,} tokens; max_model_len is {max_model_len:,}, "
            "and the answer needs at least 1 of those",
            field,
        )
    max_tokens = sampling.max_tokens or room
    if max_tokens > room:
        raise InvalidRequestError(
            f"max_tokens is {max_tokens:,}, but the prompt's {prompt_tokens:,} tokens leave "
            f"{room:,}; max_model_len is {max_model_len:,}",
            "max_tokens",
        )
    if sampling.min_tokens > max_tokens:
        raise InvalidRequestError(
            f"min_tokens is {sampling.min_tokens:,}; max_tokens is {max_tokens:,}", "min_tokens"
        )
    return max_tokens
