"""Prices a router's and Redis's work: each does several mixes of it, and the costs are fitted."""

import asyncio
import os
import random
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
from redis.asyncio import Redis

from benchmarks.cpu import servers
from benchmarks.cpu.directory_cost import published
from benchmarks.cpu.instant_worker import (
    BLOCK_SIZE,
    InstantWorkers,
    Pace,
    fingerprint_of,
    instant_workers,
)
from benchmarks.cpu.race import check_served
from benchmarks.cpu.router_cost import cpu_s, router_of
from benchmarks.cpu.servers import call, http_session
from splitserve.core.block_hash import chain_root, extend_hashes
from splitserve.core.holding import Holding
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.loadtest.driver import Pacing, drive
from splitserve.loadtest.load.outline import PlannedRequest, text, token_ids
from splitserve.loadtest.targets.connect import open_target

_FEW, _MANY = 8, 200  # workers; placement prices a shortlist, which the few already fill
_SYSTEM_PROMPT = token_ids("system", 4 * BLOCK_SIZE)  # every worker holds it
_WORKER_BLOCKS = 1000
_QUIET = Pace(report_s=2)  # so that reports do not blur the other costs
_AT_ONCE, _IDLE_S, _SETTLE_S, _LOOKUP_S = 8, 4.0, 0.2, 1.0
_PUBLISH_ROUNDS, _ROUND_S = 10, 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class FrontCosts:
    """CPU milliseconds of one process: a router's, over HTTP, and from `lookup_ms` on Redis's."""

    request_ms: float  # with its connection, and the client's side of a look-up
    prompt_token_ms: float  # parsing, hashing and sending
    text_token_ms: float  # more, for a prompt token that came as text; threads do this
    candidate_ms: float  # for each request and each worker in the cluster
    output_token_ms: float  # sent in a chunk of its own
    held_token_ms: float  # instead, for one that a busy router adds to another's chunk
    message_ms: float  # for each step of a worker that gave this router tokens
    report_ms: float  # each worker sends four a second
    lookup_ms: float
    lookup_worker_ms: float  # for each look-up and each worker in the cluster
    publish_ms: float
    publish_block_ms: float  # for each block gained or lost


class _Sample(NamedTuple):
    cpu_ms: float
    counts: dict[str, int]  # of the work that was done, by the name of its cost


class _Mix(NamedTuple):
    requests: Sequence[PlannedRequest]  # with none, it only takes in reports
    at_once: int = _AT_ONCE
    pace: Pace = _QUIET


async def measure_front_costs(model: str) -> FrontCosts:
    chain = extend_hashes([], chain_root(fingerprint_of(model)), _SYSTEM_PROMPT, BLOCK_SIZE)
    async with AsyncExitStack() as stack:
        url = stack.enter_context(servers.redis())
        few, many = [stack.enter_context(instant_workers(model, size)) for size in (_FEW, _MANY)]
        holdings = dict.fromkeys(few.addresses + many.addresses, Holding(len(chain), len(chain), 0))
        publishers = await stack.enter_async_context(
            published(url, chain, holdings, _WORKER_BLOCKS)
        )
        samples = await _router_samples(model, url, few, _small_cluster_mixes())
        samples += await _router_samples(model, url, many, _large_cluster_mixes())
        redis_samples = await _redis_samples(url, chain, many.addresses, publishers)
    return FrontCosts(**_fit(samples), **_fit(redis_samples))


def _small_cluster_mixes() -> Iterator[_Mix]:
    yield _Mix(_requests(800, 16, 1))
    yield _Mix(_requests(250, 6000, 1))
    chats = [[{"role": "user", "content": text(f"chat/{i}", 4000)}] for i in range(100)]
    yield _Mix([PlannedRequest(0, chat, 1) for chat in chats])
    yield _Mix(_requests(16 * _FEW, 16, 250), 16 * _FEW)  # too few on a worker to be held
    yield _Mix(_requests(64, 16, 6000), 64, replace(_QUIET, step_tokens=32))


def _large_cluster_mixes() -> Iterator[_Mix]:
    yield _Mix([], pace=Pace(report_s=0.0625))  # a router that sleeps between two pays more
    yield _Mix(_requests(600, 16, 1))
    yield _Mix(_requests(32, 16, 300), 32)  # about one on a worker, so a message for each token


def _requests(count: int, own_tokens: int, tokens_out: int) -> list[PlannedRequest]:
    prompts = (_SYSTEM_PROMPT + random.choices(range(30_000), k=own_tokens) for _ in range(count))
    return [PlannedRequest(0, prompt, tokens_out) for prompt in prompts]


async def _router_samples(
    model: str, redis_url: str, instant: InstantWorkers, mixes: Iterator[_Mix]
) -> list[_Sample]:
    async with (
        router_of(model, instant.addresses, redis_url, "--liveness-timeout-s", "60") as router,
        open_target(router.url) as target,
        http_session(instant.url) as http,
    ):

        async def set_pace(pace: Pace) -> dict[str, int]:
            return dict(await call(http, "/pace", asdict(pace)))

        async def sample(mix: _Mix) -> _Sample:
            sent_before, before_s = await set_pace(mix.pace), cpu_s(router.process)
            records = await drive(target, mix.requests, Pacing(concurrency=mix.at_once))
            await asyncio.sleep(0 if records else _IDLE_S)
            await set_pace(_QUIET)
            await asyncio.sleep(_SETTLE_S)
            sent, busy_s = await set_pace(_QUIET), cpu_s(router.process) - before_s
            check_served(target, records)
            prompt_tokens = sum(record.prompt_tokens or 0 for record in records)
            chunks = sum(len(record.chunk_s) for record in records)
            counts = {
                "request_ms": len(records),
                "prompt_token_ms": prompt_tokens,
                "text_token_ms": prompt_tokens * any(each.is_chat for each in mix.requests),
                "candidate_ms": len(records) * len(instant.addresses),
                "output_token_ms": chunks,
                "held_token_ms": sum(each.output_tokens for each in mix.requests) - chunks,
                "message_ms": sent["steps"] - sent_before["steps"],
                "report_ms": sent["reports"] - sent_before["reports"],
            }
            return _Sample(busy_s * 1e3, counts)

        chat = PlannedRequest(0, [{"role": "user", "content": text("warm", 400)}], 2)
        await sample(_Mix([chat, *_requests(50, 16, 2)]))
        return [await sample(mix) for mix in mixes]


async def _redis_samples(
    url: str, chain: list[bytes], boot_ids: list[str], publishers: list[Publisher]
) -> list[_Sample]:
    chain = chain + [os.urandom(32) for _ in range(124)]  # of a prompt of 2,048 tokens
    async with AsyncExitStack() as stack:
        redis, directory = await stack.enter_async_context(Redis.from_url(url)), Directory(url)
        stack.push_async_callback(directory.close)

        async def totals() -> tuple[float, ...]:
            info = await redis.info("all")
            names = "eval", "hincrby", "hset", "hdel"
            calls = (info.get(f"cmdstat_{name}", {"calls": 0})["calls"] for name in names)
            return (info["used_cpu_user"] + info["used_cpu_sys"]) * 1e3, *calls

        async def sample(work: Awaitable[None], workers: int = 0) -> _Sample:
            before = await totals()
            await work
            cpu_ms, scripts, publishes, gained, lost = np.subtract(await totals(), before)
            counts = {
                "lookup_ms": scripts - publishes,
                "lookup_worker_ms": (scripts - publishes) * workers,
                "publish_ms": publishes,
                "publish_block_ms": gained + lost,
            }
            return _Sample(cpu_ms, counts)

        return [
            *[await sample(_look_up(directory, chain, boot_ids[:n]), n) for n in (_FEW, _MANY)],
            *[await sample(_churn(publishers, blocks)) for blocks in (1, 64)],
        ]


async def _look_up(directory: Directory, chain: list[bytes], boot_ids: list[str]) -> None:
    loop = asyncio.get_running_loop()
    end_s = loop.time() + _LOOKUP_S
    while loop.time() < end_s:
        await asyncio.gather(*(directory.holdings(chain, boot_ids) for _ in range(_AT_ONCE)))


async def _churn(publishers: list[Publisher], blocks: int) -> None:
    """Each worker gains so many blocks and loses them, in turns."""
    hashes = [os.urandom(32) for _ in range(blocks)]
    for turn in range(_PUBLISH_ROUNDS):
        for publisher in publishers:
            publisher.update(0, dict.fromkeys(hashes, turn % 2 == 0))
        await asyncio.sleep(_ROUND_S)


def _fit(samples: list[_Sample]) -> dict[str, float]:
    """There are as many mixes as costs. Noise can put a small cost below 0."""
    counts = [list(sample.counts.values()) for sample in samples]
    costs = np.linalg.lstsq(counts, [sample.cpu_ms for sample in samples], rcond=None)[0]
    return {name: max(float(ms), 0.0) for name, ms in zip(samples[0].counts, costs, strict=True)}
