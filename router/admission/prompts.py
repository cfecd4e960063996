"""Turns each form of prompt into token ids, once, and off the event loop if it is long."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from splitserve.core.block_hash import PackedIds
from splitserve.core.errors import ContextLengthError, InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import MAX_TOKEN_IDS, TokenIds
from splitserve.core.tasks import in_thread
from splitserve.text.markup import Markup
from splitserve.text.tokenizer import Tokenizer, TooManyTokensError

Prompt = str | Chat | TokenIds
_INLINE_CHARS = 1024  # less than this is tokenised sooner than a thread wakes


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelLimits:
    vocab_size: int
    max_model_len: int
    long_input_tokens: int
    truncates: bool = False  # the caller keeps only the end of a prompt that is too long


@dataclass(frozen=True, slots=True)
class Tokenized:
    field: str  # what the client called the prompt
    ids: PackedIds
    markup: Markup | None = None


async def tokenize(
    prompt: Prompt,
    tokenizer: Tokenizer,
    limits: ModelLimits,
    add_special_tokens: bool | None = None,
    cache_salt: str = "",
) -> Tokenized:
    if isinstance(prompt, TokenIds):
        check_ids(prompt.field, prompt.ids, limits)
        return Tokenized(prompt.field, array("i", prompt.ids))

    field = "messages" if isinstance(prompt, Chat) else "prompt"
    # A chat template writes its own.
    with_special = field == "prompt" if add_special_tokens is None else add_special_tokens

    def too_long(amount: str) -> ContextLengthError:
        detail = f"{field} has {amount}; max_model_len is {limits.max_model_len:,} tokens"
        return ContextLengthError(limits.max_model_len, detail, field)

    def check_chars(count: int) -> None:
        if count > limits.max_model_len * tokenizer.longest_token_chars and not limits.truncates:
            raise too_long(f"{count:,} characters")

    def work() -> Tokenized:
        if isinstance(prompt, Chat):
            check_chars(prompt.count_chars())
            text, markup = tokenizer.template.render(prompt)
        else:
            text, markup = prompt, None
        check_chars(len(text))
        most = max(limits.max_model_len, MAX_TOKEN_IDS)  # more than fit may be counted or cut
        try:
            if isinstance(prompt, Chat):
                ids = tokenizer.encode_chat(text, with_special, most, cache_salt)
            else:
                ids = array("i", tokenizer.encode(text, with_special, most) if text else [])
        except TooManyTokensError as error:
            raise too_long(f"{error.count:,} tokens") from None
        if tokenizer.highest_id >= limits.vocab_size:  # it knows tokens that its model does not
            check_ids(field, ids, limits)
        return Tokenized(field, ids, markup)

    is_short = isinstance(prompt, str) and len(prompt) < _INLINE_CHARS
    return work() if is_short else await in_thread(work)


def check_ids(field: str, ids: Sequence[int], limits: ModelLimits) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < limits.vocab_size:
            raise InvalidRequestError(
                f"{field} has token id {token}; ids run from 0 to {limits.vocab_size - 1}", field
            )
