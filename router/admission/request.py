"""A request that has passed every check, in the one form that all protocols lead to."""

import hashlib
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
_TEXT_OPTIONS = (  # those that change a reply, and that no job has
    *("n", "stop", "include_stop_str_in_output", "skip_special_tokens", "echo", "logprobs"),
    *("top_logprobs", "prompt_logprobs", "use_beam_search", "length_penalty"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Subrequest:
    """One of a request's prompts, with all that its answers need."""

    id: str  # the same when its stream is resumed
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
    stream_id: bytes

    @property
    def answers(self) -> int:
        return len(self.subrequests) * self.subrequests[0].sampling.n

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.prompt_ids) for each in self.subrequests)

    @property
    def longest_tokens(self) -> int:
        return max(each.longest_tokens for each in self.subrequests)

    def fingerprint(self) -> bytes:
        """Of all that decides its answers and their text."""
        sampling, digest = self.subrequests[0].sampling, hashlib.sha256(self.stream_id)
        digest.update(repr([getattr(sampling, name) for name in _TEXT_OPTIONS]).encode())
        digest.update(self.subrequests[0].job.SerializeToString(deterministic=True))
        for each in self.subrequests:
            digest.update(b"%d %d " % (len(each.prompt_ids), each.max_tokens))
            digest.update(each.prompt_ids)
        return digest.digest()


def seed_of(sampling: RequestOptions, subrequest_id: str) -> int:
    if sampling.seed is not None:
        return sampling.seed
    return int.from_bytes(hashlib.sha256(subrequest_id.encode()).digest()[:8]) >> 1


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
