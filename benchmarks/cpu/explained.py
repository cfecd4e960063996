"""Sends requests to splitserve, and keeps each reply's own account of itself."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from splitserve.client import AsyncClient, OverloadedError
from splitserve.core.outputs import Completion, join_chunks
from splitserve.loadtest.load.outline import PlannedRequest


class Explained(NamedTuple):
    reply: Completion
    ttft_ms: float


async def ask(client: AsyncClient, prompt: Any, **sampling: Any) -> Explained:
    began_s, stream = time.perf_counter(), client.stream(prompt, temperature=0, **sampling)
    chunks = [await anext(stream)]
    ttft_ms = (time.perf_counter() - began_s) * 1e3
    return Explained(join_chunks(chunks + [chunk async for chunk in stream]), ttft_ms)


async def ask_all(
    client: AsyncClient, requests: Iterable[PlannedRequest], skip_refused: bool = False
) -> list[Explained]:
    """Each at its time."""

    async def ask_later(request: PlannedRequest) -> Explained | None:
        await asyncio.sleep(request.send_s)
        with contextlib.suppress(*[OverloadedError] * skip_refused):
            return await ask(
                client, request.prompt, max_tokens=request.output_tokens, ignore_eos=True
            )
        return None

    return [answer for answer in await asyncio.gather(*map(ask_later, requests)) if answer]
