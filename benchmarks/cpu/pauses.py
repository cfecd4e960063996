"""How long a stream pauses when its worker is killed, frozen or drained."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import Any

import aiohttp
import psutil

from benchmarks.chaos.faults import frozen
from benchmarks.cpu.race import request
from benchmarks.cpu.servers import call, http_session, splitserve
from benchmarks.table import figure
from splitserve.client import AsyncClient
from splitserve.core.errors import SplitserveError

Worker = dict[str, Any]
_RECOVERY_S = 300
_PROMPT_TOKENS, _TOKENS_BEFORE, _TOKENS_AFTER = 512, 16, 96
_TRIALS, _DRAINED_STREAMS = 3, 8  # half of those move, to the worker that has the rest


async def pause_rows(model: str) -> list[list[str]]:
    flags = "--model", model, "--device", "cpu", "--prefill", "0", "--decode", "2"
    async with (
        splitserve("up", *flags, "--routing-policy", "round_robin") as server,
        AsyncClient(server.grpc_address) as client,
        http_session(server.url) as http,
    ):

        async def kill(worker: Worker) -> None:
            psutil.Process(worker["pid"]).kill()

        async def freeze(worker: Worker) -> None:
            with frozen([psutil.Process(worker["pid"])]):
                await asyncio.sleep(15)

        async def drain(worker: Worker) -> None:
            await call(http, "/admin/drain", {"worker": worker["id"]})

        async def worst(streams: int, harm: Callable[[Worker], Awaitable[None]]) -> list[float]:
            trials = [await _trial(client, http, streams, harm) for _ in range(_TRIALS)]
            return [max(figures) for figures in zip(*trials, strict=True)]

        _, killed_ms = await worst(1, kill)
        _, frozen_ms = await worst(1, freeze)
        drained_ms, _ = await worst(_DRAINED_STREAMS, drain)
    return [
        figure("pause after a kill, less the recompute", killed_ms, " ms", 0),
        figure("pause after a freeze, less the recompute", frozen_ms, " ms", 0),
        figure("longest gap of any stream in a drain", drained_ms, " ms", 0),
    ]


async def _trial(
    client: AsyncClient,
    http: aiohttp.ClientSession,
    streams: int,
    harm: Callable[[Worker], Awaitable[None]],
) -> tuple[float, float]:
    """The longest gap after the harm, and that less the first stream's TTFT on an idle worker."""
    await _ready_workers(http, lambda ready: len(ready) == 2, "whole")
    began_s, times_s = time.monotonic(), [list[float]() for _ in range(streams)]
    # The first must last while the others' prompts are computed beside it, 8 tokens a step.
    tokens = _TOKENS_BEFORE + _TOKENS_AFTER + (streams - 1) * _PROMPT_TOKENS // 8

    async def stream(times: list[float]) -> str:
        prompt, reason = request(_PROMPT_TOKENS, tokens).prompt, ""
        async for chunk in client.stream(prompt, max_tokens=tokens, ignore_eos=True):
            times.append(time.monotonic())
            reason = chunk.route.reason if chunk.route else ""
        return reason

    reasons = asyncio.gather(*map(stream, times_s))
    ready = await _ready_workers(
        http, lambda _: min(map(len, times_s)) >= _TOKENS_BEFORE, "streaming"
    )
    first_after = [len(times) - 1 for times in times_s]
    await harm(max(ready, key=lambda worker: worker["running"]))
    if not any("resumed after" in reason or "moved from" in reason for reason in await reasons):
        raise SplitserveError("the fault touched no stream")
    later = (times[first:] for times, first in zip(times_s, first_after, strict=True))
    gap_s = max(after - before for times in later for before, after in pairwise(times))
    return gap_s * 1e3, (gap_s - (times_s[0][0] - began_s)) * 1e3


async def _ready_workers(
    http: aiohttp.ClientSession, condition: Callable[[list[Worker]], bool], what: str
) -> list[Worker]:
    """Waits until the condition holds of them."""
    deadline_s = time.monotonic() + _RECOVERY_S
    while True:
        listed = (await call(http, "/admin/status"))["workers"]
        if condition(ready := [worker for worker in listed if worker["state"] == "ready"]):
            return ready
        if time.monotonic() > deadline_s:
            raise SplitserveError(f"after {_RECOVERY_S} s the cluster is not {what}: {listed}")
        await asyncio.sleep(0.1)
