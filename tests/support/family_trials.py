"""What every family must get right behind a router, with a prefill and a decode worker.

A random model's best token often survives a small error, so the logprobs are checked as well.
"""

import asyncio
import itertools
import random
from dataclasses import dataclass

from splitserve.core.outputs import join_chunks
from support.checkpoints import assert_greedy, assert_logprobs
from support.clusters import GREEDY, random_prompt, samples
from support.waiting import until

# The pool holds one long sequence with its snapshots. Chunks of a prompt end inside blocks.
SETTINGS = {"dtype": "float32", "device": "cpu", "handoff": "always", "kv_blocks": 28}
SETTINGS |= {"max_model_len": 320, "max_num_batched_tokens": 56, "spec_method": "ngram"}
SETTINGS |= {"spec_tokens": 3, "liveness_timeout_s": 120}
_TOP = 2
_SCORED = GREEDY | {"logprobs": True, "top_logprobs": _TOP, "timeout_s": 240}


@dataclass
class Trials:
    model: str
    client: object
    http: object

    async def cold_and_warm(self):
        prompt = random_prompt(275, "cold")
        cold = await self._same(prompt, 20)
        assert (cold.route.transferred_tokens, cold.usage.cached_tokens) == (272, 0)
        warm = await self._same(prompt, 4)
        assert (warm.route.transferred_tokens, warm.usage.cached_tokens) == (0, 272)
        branch = await self._same(prompt[:200] + random_prompt(40, "branch"), 4)
        assert branch.route.transferred_tokens > 0

    async def speculation(self):
        """With three tokens to choose from, an n-gram always matches, and often misleads."""
        allowed, seeds = [7, 70, 170], itertools.count()
        bias = dict.fromkeys(allowed, 100.0)

        async def some_were_kept_and_some_were_not():
            ending = random.Random(next(seeds)).choices(allowed, k=20)
            prompt = random_prompt(190, "drafts") + ending
            reply = await self.client.generate(prompt, max_tokens=48, logit_bias=bias, **_SCORED)
            self._check(prompt, reply, 48, allowed)
            kept = await self._count("accepted_draft_tokens_sum")
            return 0 < kept < await self._count("draft_tokens_total")

        await until(some_were_kept_and_some_were_not)

    async def preemption(self):
        """Short prompts crowd into the pool, and then cannot all grow."""
        before = await self._count("preemptions_total")
        prompts = [random_prompt(35 + 3 * index, f"crowd {index}") for index in range(8)]
        await asyncio.gather(*(self._same(prompt, 56) for prompt in prompts))

        async def one_was_preempted():
            return await self._count("preemptions_total") > before

        await until(one_was_preempted)

    async def no_fill_failed(self):
        assert await self._count("transfers_total") > 0
        assert await self._count("transfer_failures_total") == 0

    async def lost_decode_worker(self, kill):
        prompt = random_prompt(200, "lost")
        stream = self.client.stream(prompt, max_tokens=119, **_SCORED)
        chunks = [await anext(stream) for _ in range(3)]
        kill()
        reply = join_chunks(chunks + [chunk async for chunk in stream])
        assert "resumed after" in reply.route.reason
        self._check(prompt, reply, 119)

    async def _same(self, prompt, max_tokens):
        reply = await self.client.generate(prompt, max_tokens=max_tokens, **_SCORED)
        self._check(prompt, reply, max_tokens)
        return reply

    def _check(self, prompt, reply, max_tokens, allowed=None):
        assert len(reply.token_ids) == max_tokens
        assert_greedy(self.model, prompt, reply.token_ids, allowed)
        assert_logprobs(self.model, prompt, reply.choices[0].logprobs, _TOP)

    async def _count(self, name):
        return (await samples(self, f"worker_{name}"))[()]
