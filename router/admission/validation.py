"""Checks a request against the model, once. Nothing behind it checks again."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitserve.config import Shape
from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import MAX_ANSWERS, Sampling
from splitserve.core.tenancy import Tenancy
from splitserve.router.admission import size_limits
from splitserve.router.admission.conflicts import check_conflicts
from splitserve.router.admission.grammar_trial import GrammarTrial
from splitserve.router.admission.prompts import ModelLimits, Prompt, Tokenized, check_ids, tokenize
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.admission.shape import classify
from splitserve.text.grammar import constrains_calls, write_grammar
from splitserve.text.markup import Markup
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Job

_TENANT_THREADS = 4  # so that one tenant's long prompts leave threads for the others'
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True, slots=True, kw_only=True)
class ValidRequest:
    """One of a request's prompts, with all that its answers need."""

    prompt_ids: list[int]
    shape: Shape
    sampling: Sampling
    max_tokens: int  # 0 only scores the prompt
    stop_token_ids: frozenset[int]
    echo: str | None
    markup: Markup | None
    job: Job  # the fields that all its jobs share
    ticket: RequestContext

    @property
    def cache_salt(self) -> str:
        return self.job.claim.salt

    @property
    def longest_tokens(self) -> int:
        return len(self.prompt_ids) + max(self.max_tokens, 1)


class Validator:
    def __init__(self, tokenizer: Tokenizer, trial: GrammarTrial) -> None:
        self._tokenizer = tokenizer
        self._trial = trial
        self.threads = defaultdict[Tenancy, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_TENANT_THREADS)
        )

    async def validate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        limits: ModelLimits,
        ticket: RequestContext,
    ) -> list[ValidRequest]:
        if len(prompts) * sampling.n > MAX_ANSWERS:
            raise InvalidRequestError(
                f"prompt: {len(prompts):,} prompts with n of {sampling.n} ask for more than "
                f"{MAX_ANSWERS:,} answers",
                "prompt",
            )
        chat = prompts[0] if isinstance(prompts[0], Chat) else None
        check_conflicts(sampling, chat)
        check_ids("stop_token_ids", sampling.stop_token_ids, limits)
        check_ids("logit_bias", list(sampling.logit_bias), limits)
        if self._tokenizer.defaults and not sampling.use_beam_search:
            unset = self._tokenizer.defaults.keys() - sampling.model_fields_set - {"max_tokens"}
            sampling = sampling.model_copy(update={k: self._tokenizer.defaults[k] for k in unset})
        if sampling.truncate_prompt_tokens is not None:
            limits = replace(limits, truncates=True)
        tokenized: list[Tokenized] = []
        for prompt in prompts:
            if tokenized:
                await asyncio.sleep(0)  # short ones are tokenised on the loop, and add up
            whole = await self.tokenize(prompt, limits, ticket, sampling.add_special_tokens)
            tokenized.append(size_limits.truncate(whole, sampling, limits.max_model_len))
            # One that does not fit is refused before the next is tokenised or a grammar compiled.
            size_limits.max_tokens(
                tokenized[-1], sampling, limits.max_model_len, limits.max_model_len
            )
        ticket.until_tokenized.close()
        most = size_limits.most_output_tokens(sampling, len(prompts))
        default_tokens = min(self._tokenizer.defaults.get("max_tokens", most), most)
        grammar = ""
        if sampling.structured_outputs or constrains_calls(chat, None):
            grammar = await self._grammar(sampling, chat, tokenized[0].markup, ticket)
        size_limits.check_size(sampling, [len(prompt.ids) for prompt in tokenized], len(grammar))
        return [
            await self._validate_one(*pair, sampling, default_tokens, grammar, limits, ticket)
            for pair in zip(prompts, tokenized, strict=True)
        ]

    async def tokenize(
        self,
        prompt: Prompt,
        limits: ModelLimits,
        ticket: RequestContext,
        add_special_tokens: bool | None = None,
    ) -> Tokenized:
        async with self.threads[ticket.tenancy]:
            return await tokenize(prompt, self._tokenizer, limits, add_special_tokens)

    async def _validate_one(
        self,
        prompt: Prompt,
        tokenized: Tokenized,
        sampling: Sampling,
        default_tokens: int,
        grammar: str,
        limits: ModelLimits,
        ticket: RequestContext,
    ) -> ValidRequest:
        tokenizer, chat = self._tokenizer, prompt if isinstance(prompt, Chat) else None
        ids = tokenized.ids
        max_tokens = size_limits.max_tokens(
            tokenized, sampling, default_tokens, limits.max_model_len
        )
        eos_ids = (
            () if sampling.ignore_eos else (t for t in tokenizer.eos_ids if t < limits.vocab_size)
        )
        stop_ids = frozenset([*sampling.stop_token_ids, *eos_ids])
        job = _shared_job(sampling, stop_ids, limits.vocab_size)
        job.grammar = grammar
        job.claim.tenant, job.claim.priority = ticket.tenancy
        job.claim.salt = ticket.quota.cache_salt
        if sampling.cache_salt:  # no tenant's salt has a newline, so a request cannot spell one
            job.claim.salt += f"\n{sampling.cache_salt}"
        is_whole = sampling.truncate_prompt_tokens is None
        echo = prompt if sampling.echo and is_whole and isinstance(prompt, str) else None
        if sampling.echo and echo is None:
            echo = await asyncio.to_thread(tokenizer.decode, ids)
        return ValidRequest(
            prompt_ids=ids,
            shape=classify(
                prompt_tokens=len(ids),
                max_tokens=sampling.max_tokens,
                past_replies=sum(m.role == "assistant" for m in chat.messages) if chat else 0,
                structured_or_parallel=bool(grammar) or sampling.n > 1,
                long_input_tokens=limits.long_input_tokens,
            ),
            sampling=sampling,
            max_tokens=max_tokens,
            stop_token_ids=stop_ids,
            echo=echo,
            markup=tokenized.markup,
            job=job,
            ticket=ticket,
        )

    async def _grammar(
        self, sampling: Sampling, chat: Chat | None, markup: Markup | None, ticket: RequestContext
    ) -> str:
        structured, markers = sampling.structured_outputs, self._tokenizer.markers
        try:
            grammar = await asyncio.to_thread(write_grammar, structured, chat, markup, markers)
            return await self._trial.approve(grammar, ticket.tenancy.name)
        except (ValueError, RecursionError) as error:
            fields = [sampling.spelling("structured_outputs")] if structured else []
            fields += ["tools"] if constrains_calls(chat, structured) else []
            raise InvalidRequestError(f"{' or '.join(fields)}: {error!s:.300}", fields[0]) from None


def _shared_job(sampling: Sampling, stop_ids: frozenset[int], vocab_size: int) -> Job:
    if sampling.use_beam_search:
        # A beam has n ways on even if its likeliest tokens all end it.
        num_top_logprobs = max(sampling.n + len(stop_ids), sampling.most_top_logprobs)
        if num_top_logprobs > vocab_size:
            raise InvalidRequestError(
                f"n: the vocabulary has too few tokens for {sampling.n} beams", "n"
            )
        return Job(top_p=1, num_top_logprobs=num_top_logprobs)
    is_scored = sampling.logprobs or sampling.scores_prompt
    return Job(
        min_tokens=sampling.min_tokens,
        temperature=sampling.temperature if sampling.temperature >= _GREEDY_BELOW else 0.0,
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        frequency_penalty=sampling.frequency_penalty,
        presence_penalty=sampling.presence_penalty,
        logit_bias=sampling.logit_bias,
        seed=secrets.randbits(63) if sampling.seed is None else sampling.seed,
        stop_token_ids=stop_ids,
        num_top_logprobs=min(sampling.most_top_logprobs, vocab_size) if is_scored else None,
    )
