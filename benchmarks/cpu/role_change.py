"""How long roles take to change under load, and what requests and caches lose by it."""

import asyncio
import time

import aiohttp

from benchmarks.cpu.race import request
from benchmarks.cpu.servers import SPLIT, call, http_session, splitserve
from benchmarks.table import figure
from splitserve.client import AsyncClient
from splitserve.core.errors import SplitserveError

_CLIENTS = [(32, 128)] * 4 + [(1024, 4)]  # tokens in and out: chats, and a reader of documents
_SPLITS = [
    {"prefill": 0, "decode": 0, "colocated": 2},
    {"prefill": 1, "decode": 1, "colocated": 0},
] * 3
_CACHED_TOKENS, _BETWEEN_S, _LIMIT_S = 512, 3, 60


async def role_change_rows(model: str) -> list[list[str]]:
    async with (
        splitserve("up", "--model", model, "--device", "cpu", *SPLIT) as server,
        AsyncClient(server.grpc_address) as client,
        http_session(server.url) as http,
    ):
        known, ended = request(_CACHED_TOKENS + 1, 1).prompt, asyncio.Event()
        await client.generate(known, max_tokens=1)
        load = asyncio.gather(*(_ask(client, *lengths, ended) for lengths in _CLIENTS))
        times_ms, hits = [], []
        for counts in _SPLITS:
            await asyncio.sleep(_BETWEEN_S)
            times_ms.append(await _change_ms(http, counts))
            reply = await client.generate(known, max_tokens=1)
            hits.append(100 * reply.usage.cached_tokens / _CACHED_TOKENS)
        ended.set()
        failures = [failed for each in await load for failed in each]
    slowest = f"slowest of {len(_SPLITS)} changes of both roles, under load"
    return [
        figure(slowest, max(times_ms), " ms", 0),
        figure(f"failed, of {len(failures)} requests meanwhile", sum(failures), "", 0),
        figure("least cache hit of an earlier prompt after a change", min(hits), "%", 0),
    ]


async def _ask(
    client: AsyncClient, tokens_in: int, tokens_out: int, ended: asyncio.Event
) -> list[bool]:
    """Whether each of its requests failed."""
    failures = []
    while not ended.is_set():
        prompt = request(tokens_in, tokens_out).prompt
        try:
            reply = await client.generate(prompt, max_tokens=tokens_out, ignore_eos=True)
            failures.append(len(reply.token_ids) != tokens_out)
        except SplitserveError:
            failures.append(True)
    return failures


async def _change_ms(http: aiohttp.ClientSession, counts: dict[str, int]) -> float:
    """The time from the operator's call until the router places requests by the new roles."""
    began_s = time.monotonic()
    await call(http, "/admin/scale", counts)
    while time.monotonic() - began_s < _LIMIT_S:
        scaling = (await call(http, "/admin/status"))["scaling"]
        if scaling["desired"] == counts and scaling["settled"]:
            break
        await asyncio.sleep(0.005)
    return (time.monotonic() - began_s) * 1e3
