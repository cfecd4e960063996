"""How much of what the cluster holds is reused, on two prefill and two decode workers."""

import asyncio
import itertools
import random
from pathlib import Path
from typing import cast

import numpy as np

from benchmarks.cpu.explained import ask, ask_all
from benchmarks.cpu.race import request
from benchmarks.cpu.servers import splitserve, workers
from benchmarks.table import figure
from splitserve.client import AsyncClient
from splitserve.config import Config
from splitserve.loadtest.load.outline import PlannedRequest, text, token_ids
from splitserve.loadtest.load.replay import replayed, send_times_s
from splitserve.loadtest.load.synthetic import arrivals
from splitserve.loadtest.load.trace import TraceRequest
from splitserve.loadtest.load.trace_file import read_trace
from splitserve.tools.audit.divergence import pack, shared_start
from splitserve.tools.audit.estimate import cached_tokens

_BLOCK = Config().block_size
_CONVERSATIONS, _TURNS, _REPLY_TOKENS = 12, 5, 96
_ONE_CONVERSATION_IN, _TRACE_SCALE, _TRACE_PER_S = 30, 1 / 32, 2.0
_PREFIXES, _PREFIX_TOKENS, _POOL_BLOCKS, _SHARING_REQUESTS = 12, 1024, 512, 100
_SHARING_PER_S = 0.5  # at which round robin still keeps up


async def reuse_rows(model: str, mooncake: Path | None) -> list[list[str]]:
    trace = read_trace(mooncake) if mooncake else None
    with workers(model, 2, "--kv-blocks", "8192") as flags:
        async with (
            splitserve("router", *flags) as router,
            AsyncClient(router.grpc_address) as client,
        ):
            rows = [await _conversations(client)]
            rows += [await _replay(client, trace)] if trace else []
    p90_ms = {}
    with workers(model, 2, "--kv-blocks", str(_POOL_BLOCKS)) as flags:
        for policy in ("predictive", "round_robin"):
            async with (
                splitserve("router", *flags, "--routing-policy", policy) as router,
                AsyncClient(router.grpc_address) as client,
            ):
                p90_ms[policy] = await _shared_prefixes_p90_ms(client)
    ours, theirs = p90_ms.values()
    name = f"shared prefixes: P90 TTFT of round robin, {theirs:,.0f} ms, over ours, {ours:,.0f} ms"
    return [*rows, figure(name, theirs / ours, "x", digits=1)]


async def _conversations(client: AsyncClient) -> list[str]:
    """Reusable are the whole blocks that a turn shares with the last one's prompt and reply."""
    reused = reusable = generated = 0

    async def converse(user: int) -> None:
        nonlocal reused, reusable, generated
        rng, messages, past, asked = random.Random(user), [], "", 0
        for turn in range(_TURNS):
            await asyncio.sleep(rng.expovariate(1 / 3) if turn % 2 == 0 else 0)
            words = text(f"{user}/{turn}", rng.choice([20, 40, 300]))
            messages.append({"role": "user", "content": f"Write a story with these words: {words}"})
            ids = await client.tokenize(messages)
            reply = (await ask(client, messages, max_tokens=_REPLY_TOKENS)).reply
            shared = len(shared_start(past, pack(ids))) // _BLOCK * _BLOCK
            reused, reusable = reused + min(reply.usage.cached_tokens, shared), reusable + shared
            generated += max(shared - asked, 0)
            messages.append({"role": "assistant", "content": reply.text})
            past, asked = pack(ids + reply.token_ids[:-1]), len(ids)

    await asyncio.gather(*map(converse, range(_CONVERSATIONS)))
    name = (
        f"conversations: reused of {reusable:,} reusable tokens ({generated:,} from the last reply)"
    )
    return figure(name, 100 * reused / reusable, "%", digits=1)


async def _replay(client: AsyncClient, trace: list[TraceRequest]) -> list[str]:
    """Whole conversations are sampled, which keeps the trace's reuse. A second block names one."""
    trace = [r for r in trace if sum(r.block_ids[1:2]) % _ONE_CONVERSATION_IN == 1]
    outlines = replayed(trace, send_times_s(trace, _TRACE_PER_S, 3, 0), 1, _TRACE_SCALE)
    requests = [outline.fill("mooncake") for outline in outlines]
    replies = [each.reply for each in await ask_all(client, requests)]
    ideal = sum(cached_tokens([pack(cast(list[int], r.prompt)) for r in requests], _BLOCK))
    hits, total = (
        sum(getattr(r.usage, n) for r in replies) for n in ("cached_tokens", "prompt_tokens")
    )
    rates = f"{hits / total:.1%} against its ideal, {ideal / total:.1%}"
    name = f"Mooncake, {len(requests)} requests: a hit rate of {rates}"
    return figure(name, 100 * hits / ideal, "%", digits=1)


async def _shared_prefixes_p90_ms(client: AsyncClient) -> float:
    """Each prefix is sent once beforehand. Both policies get the same order, with other tokens."""
    prefixes = [token_ids(str(random.random()), _PREFIX_TOKENS) for _ in range(_PREFIXES)]

    def question(prefix: list[int], send_s: float = 0) -> PlannedRequest:
        return PlannedRequest(send_s, prefix + cast(list[int], request(32, 1).prompt), 16)

    for pair in zip(prefixes[::2], prefixes[1::2], strict=True):
        await ask_all(client, map(question, pair))
    order, times_s = (
        random.Random(0),
        itertools.islice(arrivals(_SHARING_PER_S, 0), _SHARING_REQUESTS),
    )
    answers = await ask_all(client, [question(order.choice(prefixes), t) for t in times_s])
    return float(np.percentile([answer.ttft_ms for answer in answers], 90))
