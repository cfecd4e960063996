"""What a client's methods take."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from splitserve.core.sampling_params import SamplingParams

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Sequence[str | Sequence[int]]
"""Text, token ids, chat messages in OpenAI's form, or several texts or lists of ids."""


class _TemplateOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]]
    chat_template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str


class TokenizeOptions(_TemplateOptions, total=False):
    add_special_tokens: bool


class Sampling(SamplingParams, _TemplateOptions, total=False):
    max_tokens: int | None
    min_tokens: int
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    truncate_prompt_tokens: int
    prompt_logprobs: int
    prompt_version: str
    cache_salt: str
    prompt_cache_key: str
    prompt_cache_retention: str
    prefer_handoff: bool
    n: int
    priority: int
    logit_bias: Mapping[int, float]
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    logprobs: bool
    top_logprobs: int
    echo: bool
    use_beam_search: bool
    length_penalty: float
    structured_outputs: Mapping[str, Any]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
