"""Refuses parameters that are each fine, but cannot be honoured together."""

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import Sampling
from splitserve.text.grammar import constrains_calls


def check_conflicts(sampling: Sampling, chat: Chat | None) -> None:
    def refuse(name: str, problem: str) -> None:
        name = sampling.spelling(name)
        raise InvalidRequestError(f"{name}: {problem}", name)

    if sampling.max_tokens == 0 and not sampling.echo:
        refuse("max_tokens", "must be greater than or equal to 1, unless echo is set")
    if sampling.top_logprobs and not sampling.logprobs:
        refuse("top_logprobs", "needs logprobs to be true")
    if sampling.truncate_prompt_tokens == 0:
        refuse("truncate_prompt_tokens", "must be -1, or at least 1")
    if sampling.echo and chat:
        refuse("echo", "is for prompts, not for messages")
    constrained = constrains_calls(chat, sampling.structured_outputs)
    if sampling.use_beam_search:
        in_effect = {
            "temperature": sampling.temperature not in (0, 1),
            "top_p": sampling.top_p != 1,
            "top_k": sampling.top_k > 0,
            "repetition_penalty": sampling.repetition_penalty != 1,
            "tools": constrained,
        }
        others = ("min_p", "frequency_penalty", "presence_penalty", "logit_bias", "stop")
        in_effect |= {
            name: bool(getattr(sampling, name)) for name in (*others, "structured_outputs")
        }
        for name in filter(in_effect.get, in_effect):
            refuse(name, "cannot shape a beam search, which ranks by the model's own logprobs")
    elif sampling.length_penalty != 1:
        refuse("length_penalty", "needs use_beam_search")
    if constrained or sampling.structured_outputs:
        for name in ("ignore_eos", "min_tokens"):
            if getattr(sampling, name):
                refuse(
                    name, "cannot be combined with a grammar, which decides where the answer ends"
                )
