"""What `n` and grammars cost, each beside the same work without it."""

import asyncio
import statistics
import uuid
from collections import Counter
from functools import partial

from benchmarks.cpu.pairs import client_of, paired_ratio, time_s
from benchmarks.cpu.race import request
from benchmarks.cpu.servers import SPLIT
from benchmarks.table import figure
from splitserve.client import AsyncClient, Sampling


async def feature_rows(model: str) -> list[list[str]]:
    async with client_of(model, *SPLIT, "--colocated=0", "--handoff=always") as split:
        one, eight = (partial(_first_tokens_s, split, n) for n in (1, 8))
        rows = [figure(*await paired_ratio("time of n=8 over n=1", eight, one, 11), "x")]
    async with client_of(model) as plain:
        tokens: Counter[bool] = Counter()
        free, structured = (partial(_beside_neighbour_s, plain, tokens, s) for s in (False, True))
        name, ratio = await paired_ratio(
            "time beside a structured neighbour, over a free one", structured, free, 24
        )
        name += f"; it got {tokens[True] / tokens[False]:.0%} of a free one's tokens"
        rows.append(figure(name, ratio, "x"))
    return rows


async def _first_tokens_s(client: AsyncClient, n: int, _: int) -> float:
    return await time_s(client, request(1000, 1).prompt, n=n, max_tokens=1)


async def _beside_neighbour_s(
    client: AsyncClient, tokens: Counter[bool], structured: bool, _: int
) -> float:
    """Four free streams, and a fifth of short requests. Each of its schemas is a new one."""

    async def neighbour() -> None:
        while True:
            person = {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}}
            items = {"type": "object", "properties": person, "required": [*person]}
            schema = {"type": "array", "items": items, "minItems": 9, "title": uuid.uuid4().hex}
            ask: Sampling = {"structured_outputs": {"json": schema}, "max_tokens": 32}
            async for chunk in client.stream("People:", **ask if structured else _exactly(32)):
                tokens[structured] += len(chunk.token_ids)

    async with asyncio.TaskGroup() as tasks:
        beside = tasks.create_task(neighbour())
        free = (time_s(client, request(32, 1).prompt, **_exactly(64)) for _ in range(4))
        times_s = await asyncio.gather(*free)
        beside.cancel()
    return statistics.mean(times_s)


def _exactly(tokens: int) -> Sampling:
    return {"max_tokens": tokens, "ignore_eos": True}
