"""What the heaviest requests within the limits cost a router's other streams, and its memory."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import orjson
import psutil

from benchmarks.cpu.instant_engine import TICK_S
from benchmarks.cpu.instant_worker import instant_workers
from benchmarks.cpu.servers import splitserve
from benchmarks.table import print_table
from splitserve.config import Config
from splitserve.core.errors import SplitserveError

_CHAT, _COMPLETE = "/v1/chat/completions", "/v1/completions"
_BODY_BYTES = Config().max_request_bytes - 4096
_HELLO = [{"role": "user", "content": "Hi"}]
_WATCHED = {"prompt": "Go", "max_tokens": 8000, "stream": True}


def heavy_requests() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, route and body."""
    scored = {"messages": _HELLO, "max_tokens": 1000, "logprobs": True, "top_logprobs": 20}
    words = "word " * (_BODY_BYTES // 5)
    yield "`n` 128, 20 top logprobs, 1,000 tokens, unstreamed", _CHAT, scored | {"n": 128}
    yield "the same, streamed", _CHAT, scored | {"n": 128, "stream": True}
    yield (
        "128 beams, 200 tokens",
        _CHAT,
        scored | {"n": 128, "max_tokens": 200, "use_beam_search": True},
    )
    yield "1,024 prompts of 4,000 ids, 8 MiB", _COMPLETE, {"prompt": [[7] * 4000] * 1024}
    yield "1,024 prompts of text, 8 MiB", _COMPLETE, {"prompt": [words[:8000]] * 1024}
    yield "one text of 8 MiB", _COMPLETE, {"prompt": words}
    yield (
        "16,384 messages, 8 MiB",
        _CHAT,
        {"messages": [_HELLO[0] | {"content": words[:475]}] * 16384},
    )
    for name, items in (
        ("numbers", [0.5] * (_BODY_BYTES // 4)),
        ("keys", dict.fromkeys(map("{:016}".format, range(390_000)), 1)),
        ("small objects", [{"a": [0] * 25}] * 130_000),
    ):
        own = {"messages": [_HELLO[0] | {"own": items}], "max_tokens": 1}
        yield f"a message with 8 MiB of {name}", _CHAT, own
    yield "tokenising 600,000 digits", "/tokenize", {"prompt": "7" * 600_000}
    yield "detokenising a million ids", "/detokenize", {"tokens": [1000] * 2**20}


async def measure_neighbours(model: str) -> None:
    rows = []
    for name, route, body in heavy_requests():
        with instant_workers(model, 1) as instant:
            flags = "--model", model, "--worker-addresses", instant.addresses[0]
            async with (
                splitserve("router", *flags) as router,
                aiohttp.ClientSession(router.url) as session,
            ):
                rows.append([name, *await _beside(session, router.process, route, body)])
    header = ["request", "status", "longest delay to a stream, ms", "router's growth, MB"]
    print_table("One request beside the others", header, rows)


async def _beside(
    session: aiohttp.ClientSession, router: psutil.Process, route: str, body: dict[str, Any]
) -> list[str]:
    written, gaps_s, sizes = orjson.dumps(body), list[float](), list[int]()

    async def watch() -> None:
        async with session.post(_COMPLETE, json=_WATCHED) as stream:
            last_s = time.monotonic()
            async for _ in stream.content.iter_any():
                gaps_s.append(time.monotonic() - last_s)
                last_s += gaps_s[-1]
                sizes.append(router.memory_info().rss)

    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0.5)
    async with session.post(route, data=written) as response:
        async for _ in response.content.iter_any():
            pass
    await asyncio.sleep(0.5)  # freeing a request takes time too
    if watcher.done():
        raise SplitserveError(f"the watched stream ended before the request to {route}")
    watcher.cancel()
    delay_ms, growth_mb = (max(gaps_s) - TICK_S) * 1e3, (max(sizes) - sizes[0]) / 1e6
    return [str(response.status), f"{delay_ms:,.0f}", f"{growth_mb:,.0f}"]
