"""Turns each form of prompt into token ids, once, and off the event loop if it is long."""

import asyncio
from dataclasses import dataclass

from splitserve.errors import InvalidRequestError
from splitserve.router.chat_inputs import Chat
from splitserve.router.inputs import TokenIds
from splitserve.router.markup import Markup
from splitserve.router.tokenizer import Tokenizer

Prompt = str | Chat | TokenIds
_INLINE_CHARS = 1024  # less than this is tokenised sooner than a thread wakes


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    vocab_size: int
    max_model_len: int
    long_input_tokens: int


@dataclass(frozen=True, slots=True)
class Tokenized:
    field: str  # what the client called the prompt
    ids: list[int]
    markup: Markup | None = None


async def tokenize(
    prompt: Prompt, tokenizer: Tokenizer, limits: Limits, add_special_tokens: bool | None = None
) -> Tokenized:
    if isinstance(prompt, TokenIds):
        check_ids(prompt.field, prompt.ids, limits)
        return Tokenized(prompt.field, prompt.ids)

    def check_chars(count: int) -> None:
        if count > limits.max_model_len * tokenizer.longest_token_chars:
            raise InvalidRequestError(
                f"{field} has {count:,} characters; "
                f"max_model_len is {limits.max_model_len:,} tokens",
                field,
            )

    def render(chat: Chat) -> tuple[str, Markup | None]:
        check_chars(chat.count_chars())
        return tokenizer.template.render(chat)

    if isinstance(prompt, Chat):
        field = "messages"
        text, markup = await asyncio.to_thread(render, prompt)
    else:
        field, text, markup = "prompt", prompt, None
    check_chars(len(text))
    if add_special_tokens is None:
        add_special_tokens = field == "prompt"  # a chat template writes its own
    if len(text) < _INLINE_CHARS:
        ids = tokenizer.encode(text, add_special_tokens) if text else []
    else:
        ids = await asyncio.to_thread(tokenizer.encode, text, add_special_tokens)
    check_ids(field, ids, limits)  # a tokenizer may know tokens that its model does not
    return Tokenized(field, ids, markup)


def check_ids(field: str, ids: list[int], limits: Limits) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < limits.vocab_size:
            raise InvalidRequestError(
                f"{field} has token id {token}; ids run from 0 to {limits.vocab_size - 1}", field
            )
