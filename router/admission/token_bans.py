"""Turns `bad_words` and `allowed_token_ids` into what a worker's job says of them."""

from collections.abc import Collection

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import RequestOptions
from splitserve.router.admission.prompts import ModelLimits, check_ids
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import BadWord, Job

_MAX_WORD_TOKENS = 16_384  # a worker may look at each in every step
_MAX_WORD_TOKENS_IN_ALL = 262_144  # each answer's job has its own copy


def token_bans(
    sampling: RequestOptions,
    answers: int,
    stop_ids: frozenset[int],
    tokenizer: Tokenizer,
    limits: ModelLimits,
) -> Job:
    """A job with no other field. Call it in a thread."""
    words = _spell(sampling.bad_words, tokenizer, limits.vocab_size)
    most = min(_MAX_WORD_TOKENS, _MAX_WORD_TOKENS_IN_ALL // answers)
    if (tokens := sum(map(len, words))) > most:
        raise InvalidRequestError(
            f"bad_words: with and without a space before each, they have {tokens:,} tokens; the "
            f"limit is {_MAX_WORD_TOKENS:,}, and {_MAX_WORD_TOKENS_IN_ALL:,} over all answers",
            "bad_words",
        )
    job = Job(bad_words=[BadWord(token_ids=word) for word in words])
    if allowed := sampling.allowed_token_ids:
        check_ids("allowed_token_ids", allowed, limits)
        job.allowed_token_mask = _mask(allowed)
    first_tokens = allowed or range(limits.vocab_size)
    banned = {word[0] for word in words if len(word) == 1}
    if banned.issuperset(first_tokens):
        raise InvalidRequestError("bad_words: they ban every token that is allowed", "bad_words")
    if sampling.min_tokens and (banned | stop_ids).issuperset(first_tokens):
        raise InvalidRequestError(
            "min_tokens: every token that is allowed would end the answer", "min_tokens"
        )
    return job


def _spell(words: list[str], tokenizer: Tokenizer, vocab_size: int) -> set[tuple[int, ...]]:
    """Each word as it begins a text, and as it follows a space."""
    texts = set()
    for word in words:
        bare = word.lstrip()
        texts |= {bare, f" {bare}"} if bare else {word}
    spellings = {tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts}
    # A tokenizer may know tokens that its model cannot draw.
    return {ids for ids in spellings if ids and max(ids) < vocab_size}


def _mask(token_ids: Collection[int]) -> bytes:
    bits = bytearray(max(token_ids) // 8 + 1)
    for token in token_ids:
        bits[token // 8] |= 1 << token % 8
    return bytes(bits)
