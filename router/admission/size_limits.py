"""Fits a request into the model's context, and bounds the memory that its answers can take."""

from dataclasses import replace

from splitserve.core.errors import ContextLengthError, InvalidRequestError
from splitserve.core.requests.sampling import RequestOptions
from splitserve.router.admission.prompts import Tokenized

_MAX_PROMPT_LOGPROBS = 2_000_000
_MAX_HELD_LOGPROBS = 4_000_000  # of a reply that is sent only at its end
_MAX_OUTPUT_TOKENS = 2**24
_MAX_JOB_BYTES = 64 << 20


def fit(prompt: Tokenized, sampling: RequestOptions, max_model_len: int) -> Tokenized:
    """Truncates the prompt if the request says so. Raises unless its answer then has room."""
    if (keep := sampling.truncate_prompt_tokens) is not None:
        if keep == -1:
            keep = max(max_model_len - (sampling.max_tokens or 1), 1)
        prompt = replace(prompt, ids=prompt.ids[-keep:])
    _check_room(prompt, sampling, max_model_len)
    return prompt


def most_output_tokens(sampling: RequestOptions, prompts: int) -> int:
    """For each answer. Raises if the request asks for more."""
    answers = prompts * sampling.n
    most, bound = _MAX_OUTPUT_TOKENS // answers, f"{_MAX_OUTPUT_TOKENS:,} tokens in a reply"
    if sampling.logprobs and (sampling.use_beam_search or not sampling.is_streamed):
        # A search keeps the n likeliest tokens after each beam.
        listed = max(sampling.top_logprobs, sampling.n if sampling.use_beam_search else 0)
        most = _MAX_HELD_LOGPROBS // (answers * (1 + listed))
        bound = f"{_MAX_HELD_LOGPROBS:,} logprobs in an unstreamed reply or a beam search"
    for name in ("max_tokens", "min_tokens"):
        if (asked := getattr(sampling, name) or 0) > most:
            name = sampling.spelling(name)
            raise InvalidRequestError(
                f"{name} is {asked:,}; the limit of {bound} leaves {most:,} tokens for each of "
                f"{answers:,} answers",
                name,
            )
    return most


def check_size(sampling: RequestOptions, prompt_lengths: list[int], rules_bytes: int) -> None:
    """Each answer has its own copy of its prompt, its prompt's logprobs, its grammar and bans."""
    tokens, answers = sampling.n * sum(prompt_lengths), sampling.n * len(prompt_lengths)
    logprobs = tokens * (1 + sampling.most_top_logprobs) if sampling.scores_prompt else 0
    if logprobs > _MAX_PROMPT_LOGPROBS:
        name = "echo" if sampling.prompt_logprobs is None else "prompt_logprobs"
        raise InvalidRequestError(
            f"{name}: it would give {logprobs:,} logprobs; the limit is {_MAX_PROMPT_LOGPROBS:,}",
            name,
        )
    if 4 * tokens + answers * rules_bytes > _MAX_JOB_BYTES:
        raise InvalidRequestError(
            f"n: the prompts and grammars of {answers:,} answers come to over "
            f"{_MAX_JOB_BYTES >> 20} MiB; ask for fewer at once",
            "n",
        )


def _check_room(prompt: Tokenized, sampling: RequestOptions, max_model_len: int) -> None:
    field, prompt_tokens = prompt.field, len(prompt.ids)
    room, name = max_model_len - prompt_tokens, sampling.spelling("max_tokens")
    if prompt_tokens == 0:
        raise InvalidRequestError(f"{field} is empty; it needs at least 1 token", field)
    if room < 1:
        detail = f"{field} has {prompt_tokens:,} tokens; max_model_len is {max_model_len:,}"
        raise ContextLengthError(
            max_model_len, f"{detail}, and the answer needs at least 1 of those", field
        )
    asked = sampling.max_tokens_within(room)
    tokens = room if asked is None else asked
    if tokens > room:
        detail = f"{name} is {tokens:,}, but the prompt's {prompt_tokens:,} tokens leave {room:,}"
        raise ContextLengthError(
            max_model_len, f"{detail}; max_model_len is {max_model_len:,}", name
        )
    if sampling.min_tokens > tokens:
        raise InvalidRequestError(
            f"min_tokens is {sampling.min_tokens:,}; {name} is {tokens:,}", "min_tokens"
        )
