"""Checks a request's parameters against each other and against the model."""

from collections.abc import Mapping
from typing import Any, NoReturn

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import MAX_ANSWERS, RequestOptions
from splitserve.core.sampling_params import SPECS
from splitserve.router.admission.prompts import ModelLimits, check_ids
from splitserve.text.grammar import constrains_calls


def check_sampling(
    sampling: RequestOptions, prompts: int, chat: Chat | None, limits: ModelLimits
) -> None:
    if prompts * sampling.n > MAX_ANSWERS:
        raise InvalidRequestError(
            f"prompt: {prompts:,} prompts with n of {sampling.n} ask for more than "
            f"{MAX_ANSWERS:,} answers",
            "prompt",
        )
    _check_conflicts(sampling, chat)
    check_ids("stop_token_ids", sampling.stop_token_ids, limits)
    check_ids("logit_bias", list(sampling.logit_bias), limits)


def with_model_defaults(sampling: RequestOptions, defaults: Mapping[str, Any]) -> RequestOptions:
    unset = defaults.keys() - sampling.model_fields_set - {"max_tokens"}
    if sampling.use_beam_search or not unset:
        return sampling
    return sampling.model_copy(update={name: defaults[name] for name in unset})


def _check_conflicts(sampling: RequestOptions, chat: Chat | None) -> None:
    """Refuses parameters that are each fine, but cannot be honoured together."""

    def refuse(name: str, problem: str) -> NoReturn:
        name = sampling.spelling(name)
        raise InvalidRequestError(f"{name}: {problem}", name)

    if sampling.max_tokens == 0 and not sampling.echo:
        refuse("max_tokens", "must be greater than or equal to 1, unless echo is set")
    if sampling.top_logprobs and not sampling.logprobs:
        refuse("top_logprobs", "needs logprobs to be true")
    if sampling.truncate_prompt_tokens == 0:
        refuse("truncate_prompt_tokens", "must be -1, or at least 1")
    if sampling.allowed_token_ids == []:
        refuse("allowed_token_ids", "it is empty; leave it out to allow every token")
    if sampling.echo and chat:
        refuse("echo", "is for prompts, not for messages")
    constrained = constrains_calls(chat, sampling.structured_outputs)
    if sampling.use_beam_search:
        if names := _that_shape_draws(sampling, constrained):
            refuse(names[0], "cannot shape a beam search, which ranks by the model's own logprobs")
    elif sampling.length_penalty != 1:
        refuse("length_penalty", "needs use_beam_search")
    if constrained or sampling.structured_outputs:
        problem = "cannot be combined with a grammar, which decides where the answer ends"
        for name in ("ignore_eos", "min_tokens"):
            if getattr(sampling, name):
                refuse(name, problem)
        if sampling.allowed_token_ids:
            refuse("allowed_token_ids", "cannot be combined with a grammar, which picks the tokens")


def _that_shape_draws(sampling: RequestOptions, constrains_tools: bool) -> list[str]:
    names = [
        name
        for name, spec in SPECS.items()
        if getattr(sampling, name) not in (spec.default, spec.also_off)
    ]
    if constrains_tools:
        names.append("tools")
    others = ("logit_bias", "bad_words", "allowed_token_ids", "stop", "structured_outputs")
    return names + [name for name in others if getattr(sampling, name)]
