"""Lets requests in, and bounds the memory and the threads that reading them takes."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from splitserve.config import Config
from splitserve.config.routing import PROCESS_QUEUE
from splitserve.core.block_hash import PackedIds
from splitserve.core.errors import InvalidRequestError, RouterUnavailableError
from splitserve.core.requests.chat import Chat
from splitserve.core.requests.sampling import RequestOptions
from splitserve.core.tasks import in_thread
from splitserve.core.tenancy import Tenancy
from splitserve.router.admission import size_limits
from splitserve.router.admission.grammar_trial import GrammarTrial
from splitserve.router.admission.keys import AdmittedTenant, Keys
from splitserve.router.admission.prompts import ModelLimits, Prompt, Tokenized, tokenize
from splitserve.router.admission.quota_exchange import QuotaExchange, key_of
from splitserve.router.admission.quotas import Queue, RequestContext
from splitserve.router.admission.request import (
    Subrequest,
    ValidRequest,
    cache_salt_of,
    seed_of,
    shared_job,
)
from splitserve.router.admission.retention import retention_of
from splitserve.router.admission.shape import classify
from splitserve.router.admission.shares import Shares
from splitserve.router.admission.token_bans import token_bans
from splitserve.router.admission.validation import check_sampling, with_model_defaults
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.text.grammar import constrains_calls, write_grammar
from splitserve.text.markup import Markup
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import Job

Parsed = TypeVar("Parsed")
# A protocol's parser. It adds to the set the unknown fields that it ignores.
Parser = Callable[[bytes, set[str]], Parsed]

_INLINE_BYTES = 8192  # a larger request is parsed in a thread
_PLACE_BYTES = 256 * 1024  # a large request counts as several in the queue, which so bounds memory
# Larger requests are parsed and tokenised one at a time, since that takes many times their size.
_LARGE_BYTES = 1 << 20
_TENANT_THREADS = 4  # so that one tenant's long prompts leave threads for the others'


class Gate:
    def __init__(
        self, config: Config, keys: Keys, tokenizer: Tokenizer, registry: WorkerRegistry
    ) -> None:
        most = config.max_queued_requests
        self.queue = Queue(most or PROCESS_QUEUE, is_shared=most is not None)
        self._exchange: QuotaExchange | None = None
        shares = Shares(keys.quotas, self.queue, config.api_server_count or 1)
        if config.redis_url and shares:
            self._exchange = QuotaExchange(shares, config.redis_url, key_of(config))
            self.queue.on_change = self._exchange.note_change
        self._long_input_tokens = config.handoff_min_tokens
        self._keys = keys
        self._tokenizer = tokenizer
        self._registry = registry
        self._trial = GrammarTrial(tokenizer)
        self._large_request = asyncio.Lock()
        self._threads = defaultdict[Tenancy, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_TENANT_THREADS)
        )

    def open(self, authorization: str | AdmittedTenant, timeout_s: float | None) -> RequestContext:
        deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        return RequestContext(self._keys.quota(authorization), self.queue, deadline_s)

    def check(self, context: RequestContext) -> None:
        """For a request that holds nothing yet, since its upload may stall."""
        now_s = time.monotonic()
        context.check(1, now_s)
        if self._exchange:
            self._exchange.shares.check(context, now_s)

    async def claim(self, context: RequestContext, answers: int, places: int) -> None:
        if self._exchange:
            await self._exchange.wait_for_room(context, answers, places)
        context.claim(answers, places, time.monotonic())

    async def parse(
        self, context: RequestContext, body: bytes, parse: Parser[Parsed], ignored: set[str]
    ) -> Parsed:
        await self.claim(context, 1, 1 + len(body) // _PLACE_BYTES)
        if len(body) <= _INLINE_BYTES:
            return parse(body, ignored)
        if len(body) > _LARGE_BYTES:
            await self._large_request.acquire()
            context.until_tokenized.callback(self._large_request.release)
        async with self._threads[context.tenancy]:
            return await in_thread(lambda: parse(body, ignored))

    async def tokenize(
        self, prompt: Prompt, context: RequestContext, add_special_tokens: bool | None
    ) -> list[int]:
        """For a request that generates nothing. The tokens count against its tenant's rate."""
        limits, salt = self._limits(), context.quota.cache_salt
        tokenized = await self._tokenize(prompt, limits, context, add_special_tokens, salt)
        context.quota.spent_tokens += len(tokenized.ids)
        return tokenized.ids.tolist()

    async def validate(
        self,
        prompts: Sequence[Prompt],
        sampling: RequestOptions,
        context: RequestContext,
        stream_id: bytes,
    ) -> ValidRequest:
        """Checks a request against the model, once. Nothing behind this checks again."""
        arrived_s = time.monotonic()
        tokenizer, limits = self._tokenizer, self._limits()
        chat = prompts[0] if isinstance(prompts[0], Chat) else None
        check_sampling(sampling, len(prompts), chat, limits)
        sampling = with_model_defaults(sampling, tokenizer.defaults)
        tokenized = await self._tokenize_all(prompts, sampling, limits, context)
        most_tokens = size_limits.most_output_tokens(sampling, len(prompts))
        default_tokens = min(tokenizer.defaults.get("max_tokens", most_tokens), most_tokens)
        grammar = await self._grammar(sampling, chat, tokenized[0].markup, context)
        stop_ids = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            stop_ids |= {token for token in tokenizer.eos_ids if token < limits.vocab_size}
        bans = await self._bans(sampling, len(prompts), stop_ids, limits, context)
        rules_bytes = len(grammar) + bans.ByteSize()
        size_limits.check_size(sampling, [len(each.ids) for each in tokenized], rules_bytes)

        subrequests: list[Subrequest] = []
        for prompt, each in zip(prompts, tokenized, strict=True):
            room = limits.max_model_len - len(each.ids)
            max_tokens = sampling.max_tokens_within(room)
            if max_tokens is None:
                max_tokens = min(max(default_tokens, sampling.min_tokens), room)
            shape = classify(
                prompt_tokens=len(each.ids),
                max_tokens=sampling.max_tokens,
                past_replies=sum(m.role == "assistant" for m in chat.messages) if chat else 0,
                structured_or_parallel=bool(grammar) or sampling.n > 1,
                long_input_tokens=limits.long_input_tokens,
            )
            job = shared_job(sampling, stop_ids, grammar, limits.vocab_size, context)
            job.MergeFrom(bans)
            job.claim.keep_s, job.claim.keep_tokens = retention_of(sampling, chat, len(each.ids))
            subrequest_id = f"{stream_id.hex()}/{len(subrequests)}"
            job.seed = seed_of(sampling, subrequest_id)
            subrequest = Subrequest(
                id=subrequest_id,
                prompt_ids=each.ids,
                shape=shape,
                sampling=sampling,
                max_tokens=max_tokens,
                stop_token_ids=stop_ids,
                echo=await self._echo(prompt, each.ids, sampling) if sampling.echo else None,
                markup=each.markup,
                job=job,
                context=context,
            )
            subrequests.append(subrequest)
        return ValidRequest(subrequests, context, arrived_s, stream_id)

    async def close(self) -> None:
        await self._trial.close()
        if self._exchange:
            await self._exchange.close()

    def _limits(self) -> ModelLimits:
        if not self._registry.takes_work:
            raise RouterUnavailableError("no worker is ready")
        return ModelLimits(
            vocab_size=self._registry.vocab_size,
            max_model_len=self._registry.max_model_len,
            long_input_tokens=self._long_input_tokens,
        )

    async def _tokenize_all(
        self,
        prompts: Sequence[Prompt],
        sampling: RequestOptions,
        limits: ModelLimits,
        context: RequestContext,
    ) -> list[Tokenized]:
        """A prompt that does not fit is refused before the next is tokenised."""
        if sampling.truncate_prompt_tokens is not None:
            limits = replace(limits, truncates=True)
        special, salt = sampling.add_special_tokens, cache_salt_of(sampling, context)
        tokenized: list[Tokenized] = []
        for prompt in prompts:
            if tokenized:
                await asyncio.sleep(0)  # short ones are tokenised on the loop, and add up
            whole = await self._tokenize(prompt, limits, context, special, salt)
            tokenized.append(size_limits.fit(whole, sampling, limits.max_model_len))
        context.until_tokenized.close()
        return tokenized

    async def _tokenize(
        self,
        prompt: Prompt,
        limits: ModelLimits,
        context: RequestContext,
        special: bool | None,
        salt: str,
    ) -> Tokenized:
        async with self._threads[context.tenancy]:
            return await tokenize(prompt, self._tokenizer, limits, special, salt)

    async def _echo(self, prompt: Prompt, ids: PackedIds, sampling: RequestOptions) -> str:
        if isinstance(prompt, str) and sampling.truncate_prompt_tokens is None:
            return prompt
        return await in_thread(lambda: self._tokenizer.decode(ids.tolist()))

    async def _bans(
        self,
        sampling: RequestOptions,
        prompts: int,
        stop_ids: frozenset[int],
        limits: ModelLimits,
        context: RequestContext,
    ) -> Job:
        if not (sampling.bad_words or sampling.allowed_token_ids):
            return Job()
        async with self._threads[context.tenancy]:
            return await in_thread(
                lambda: token_bans(
                    sampling, prompts * sampling.n, stop_ids, self._tokenizer, limits
                )
            )

    async def _grammar(
        self,
        sampling: RequestOptions,
        chat: Chat | None,
        markup: Markup | None,
        context: RequestContext,
    ) -> str:
        """The grammar that the answers must follow. It is empty if they are free."""
        structured, markers = sampling.structured_outputs, self._tokenizer.markers
        if not (structured or constrains_calls(chat, None)):
            return ""
        try:
            grammar = await asyncio.to_thread(write_grammar, structured, chat, markup, markers)
            return await self._trial.approve(grammar, context.tenancy.name)
        except (ValueError, RecursionError) as error:
            fields = [sampling.spelling("structured_outputs")] if structured else []
            fields += ["tools"] if constrains_calls(chat, structured) else []
            raise InvalidRequestError(f"{' or '.join(fields)}: {error!s:.300}", fields[0]) from None
