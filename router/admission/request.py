"""A request that has passed every check, in the one form that all protocols lead to."""

import secrets
from dataclasses import dataclass

from splitserve.config import Shape
from splitserve.core.block_hash import PackedIds
from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import RequestOptions
from splitserve.core.sampling_params import SPECS
from splitserve.router.admission.quotas import RequestContext
from splitserve.text.markup import Markup
from splitserve.v1.decode_pb2 import Job

_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True, kw_only=True)
class Subrequest:
    """One of a request's prompts, with all that its answers need."""

    prompt_ids: PackedIds
    shape: Shape
    sampling: RequestOptions
    max_tokens: int  # 0 only scores the prompt
    stop_token_ids: frozenset[int]
    echo: str | None
    markup: Markup | None
    job: Job  # the fields that all its jobs share
    context: RequestContext

    @property
    def cache_salt(self) -> str:
        return self.job.claim.salt

    @property
    def longest_tokens(self) -> int:
        return len(self.prompt_ids) + max(self.max_tokens, 1)


@dataclass(frozen=True, slots=True)
class ValidRequest:
    subrequests: list[Subrequest]  # most requests have one
    context: RequestContext
    arrived_s: float

    @property
    def answers(self) -> int:
        return len(self.subrequests) * self.subrequests[0].sampling.n

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.prompt_ids) for each in self.subrequests)

    @property
    def longest_tokens(self) -> int:
        return max(each.longest_tokens for each in self.subrequests)


def shared_job(
    sampling: RequestOptions,
    stop_ids: frozenset[int],
    grammar: str,
    vocab_size: int,
    context: RequestContext,
) -> Job:
    make_job = _beam_job if sampling.use_beam_search else _sampled_job
    job = make_job(sampling, stop_ids, vocab_size)
    job.grammar = grammar
    job.claim.tenant, job.claim.priority = context.tenancy
    job.claim.request_priority = sampling.priority
    job.claim.salt = cache_salt_of(sampling, context)
    return job


def cache_salt_of(sampling: RequestOptions, context: RequestContext) -> str:
    """No tenant's salt has a newline, so a request cannot spell one."""
    tenants = context.quota.cache_salt
    return f"{tenants}\n{sampling.cache_salt}" if sampling.cache_salt else tenants


def _sampled_job(sampling: RequestOptions, stop_ids: frozenset[int], vocab_size: int) -> Job:
    params = {name: getattr(sampling, name) for name in SPECS}
    if params["temperature"] < _GREEDY_BELOW:
        params["temperature"] = 0
    if not 0 < params["top_k"] < vocab_size:
        params["top_k"] = 0
    is_scored = sampling.logprobs or sampling.scores_prompt
    return Job(
        **params,
        min_tokens=sampling.min_tokens,
        logit_bias=sampling.logit_bias,
        seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
        stop_token_ids=stop_ids,
        num_top_logprobs=min(sampling.most_top_logprobs, vocab_size) if is_scored else None,
    )


def _beam_job(sampling: RequestOptions, stop_ids: frozenset[int], vocab_size: int) -> Job:
    # A beam has n continuations even if its likeliest tokens all end it.
    num_top_logprobs = max(sampling.n + len(stop_ids), sampling.most_top_logprobs)
    if num_top_logprobs > vocab_size:
        raise InvalidRequestError(
            f"n: the vocabulary has too few tokens for {sampling.n} beams", "n"
        )
    return Job(top_p=1, num_top_logprobs=num_top_logprobs)
