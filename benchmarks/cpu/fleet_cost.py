"""What requests cost one real router, with a real Redis, in a small fleet and in a large one."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import NamedTuple

import aiohttp

from benchmarks.cpu.instant_engine import Pace
from benchmarks.cpu.instant_worker import Arrangement, InstantWorkers, instant_workers
from benchmarks.cpu.race import serve
from benchmarks.cpu.router_cost import cpu_s, router_of
from benchmarks.cpu.servers import Server, call, http_session
from splitserve.loadtest.load.outline import PlannedRequest, Prompt, text
from splitserve.loadtest.record import Record
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target

PROMPT_TOKENS, OUTPUT_TOKENS = 8000, 300
_SHORT_PER_S, _TEXTS_PER_S = 200, 20
_SETTLE_S, _IDLE_S, _SHORT_S, _LONG_S, _TEXT_S = 2, 8, 8, 20, 5
_START_S = 120
# All stand-ins share one process. If that falls behind, the run should slow down, and not end.
_PATIENT: tuple[str, ...] = "--overload-wait-ms", "600000", "--liveness-timeout-s", "60"
_PATIENT += "--max-queued-requests", "100000"
_IDS = random.choices(range(1000, 30_000), k=2 * PROMPT_TOKENS)


class Costs(NamedTuple):
    """Of the router's whole process. Each request's includes its part of the idle cost."""

    idle_share: float  # of a core
    short_ms: float  # 32 tokens in and 1 out
    long_ms: float
    chunk_tokens: float  # of the long answers
    text_ms: float  # more, if a long prompt is text


class Fleet(NamedTuple):
    workers: InstantWorkers
    controls: aiohttp.ClientSession
    model: str
    redis_url: str


@contextlib.asynccontextmanager
async def fleet_of(model: str, workers: int, redis_url: str) -> AsyncIterator[Fleet]:
    with instant_workers(model, workers, 2 * PROMPT_TOKENS) as instant:
        async with http_session(instant.url) as controls:
            async with asyncio.timeout(_START_S):
                while True:
                    with contextlib.suppress(aiohttp.ClientError):
                        await call(controls, "/served")
                        break
                    await asyncio.sleep(0.2)
            yield Fleet(instant, controls, model, redis_url)


async def count_served(fleet: Fleet) -> tuple[int, int, int]:
    """The workers that are connected, those that got a job, and the requests that it took."""
    workers, requests = len(fleet.workers.addresses), 0
    async with _router(fleet, Arrangement()) as (router, target), http_session(router.url) as http:
        while (
            served := await call(fleet.controls, "/served")
        ) < workers and requests < 20 * workers:
            requests += len(await _send(target, _SHORT_PER_S, workers / _SHORT_PER_S, _ids(32), 4))
        listed = (await call(http, "/admin/status"))["workers"]
    return sum(worker["state"] == "ready" for worker in listed), served, requests


async def measure_costs(
    fleet: Fleet, arrangement: Arrangement, pace: Pace, requests_per_s: float
) -> Costs:
    """The long requests come at that rate, and their tokens at that pace."""
    async with _router(fleet, arrangement) as (router, target):

        async def cost_ms(
            per_s: float, for_s: float, prompt: Callable[[], Prompt], tokens_out: int = 1
        ) -> tuple[float, list[Record]]:
            before_s = cpu_s(router.process)
            records = await _send(target, per_s, for_s, prompt, tokens_out)
            return 1e3 * (cpu_s(router.process) - before_s) / len(records), records

        await cost_ms(_SHORT_PER_S, _SETTLE_S, _ids(32))
        await asyncio.sleep(_SETTLE_S)
        began_s, before_s = time.monotonic(), cpu_s(router.process)
        await asyncio.sleep(_IDLE_S)
        idle_share = (cpu_s(router.process) - before_s) / (time.monotonic() - began_s)
        short_ms, _ = await cost_ms(_SHORT_PER_S, _SHORT_S, _ids(32))
        ids_ms, _ = await cost_ms(_TEXTS_PER_S, _TEXT_S, _ids(PROMPT_TOKENS))
        text_ms, texts = await cost_ms(_TEXTS_PER_S, _TEXT_S, _text)
        text_tokens = sum(record.prompt_tokens or 0 for record in texts) / len(texts)
        await call(fleet.controls, "/pace", asdict(pace))
        long_ms, long = await cost_ms(requests_per_s, _LONG_S, _ids(PROMPT_TOKENS), OUTPUT_TOKENS)
    chunk_tokens = len(long) * OUTPUT_TOKENS / sum(len(record.chunk_s) for record in long)
    text_ms = (text_ms - ids_ms) * PROMPT_TOKENS / text_tokens
    return Costs(idle_share, short_ms, long_ms, chunk_tokens, text_ms)


@contextlib.asynccontextmanager
async def _router(fleet: Fleet, arrangement: Arrangement) -> AsyncIterator[tuple[Server, Target]]:
    await call(fleet.controls, "/pace", asdict(Pace()))
    await call(fleet.controls, "/arrange", arrangement._asdict())
    async with (
        router_of(fleet.model, fleet.workers.addresses, fleet.redis_url, *_PATIENT) as router,
        open_target(router.url) as target,
    ):
        yield router, target


async def _send(
    target: Target,
    per_s: float,
    for_s: float,
    prompt: Callable[[], Prompt],
    tokens_out: int,
) -> list[Record]:
    count = round(per_s * for_s)
    return await serve(
        target, [PlannedRequest(i / per_s, prompt(), tokens_out) for i in range(count)]
    )


def _ids(tokens: int) -> Callable[[], list[int]]:
    """No two prompts share a block."""

    def prompt() -> list[int]:
        start = random.randrange(PROMPT_TOKENS)
        return random.choices(_IDS, k=4) + _IDS[start : start + tokens - 4]

    return prompt


def _text() -> Prompt:
    return [{"role": "user", "content": text(f"fleet/{random.random()}", PROMPT_TOKENS)}]
