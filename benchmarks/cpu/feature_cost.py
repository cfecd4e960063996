"""What `n`, grammars and speculation cost or gain, each beside the same work without it."""

import asyncio
import contextlib
import statistics
import sys
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Unpack

from benchmarks.cpu.race import request
from benchmarks.cpu.servers import COLOCATED, SPLIT, splitserve
from benchmarks.cpu.texts import EDITS, STORIES
from benchmarks.table import figure
from splitserve.client import AsyncClient, Prompt, Sampling

Trial = Callable[[int], Awaitable[float]]  # a round's number, to its time in seconds
_SATURATING_STREAMS = 64


async def feature_rows(model: str, large_model: str) -> list[list[str]]:
    async with _client(model, *SPLIT, "--colocated=0", "--handoff=always") as split:
        one, eight = (partial(_first_tokens_s, split, n) for n in (1, 8))
        rows = [figure(*await _ratio("time of n=8 over n=1", eight, one, 11), "x")]
    async with _client(model) as plain, _client(model, "--spec-method=ngram") as ngram:
        tokens: Counter[bool] = Counter()
        free, structured = (partial(_beside_neighbour_s, plain, tokens, s) for s in (False, True))
        name, ratio = await _ratio(
            "time beside a structured neighbour, over a free one", structured, free, 24
        )
        name += f"; it got {tokens[True] / tokens[False]:.0%} of a free one's tokens"
        rows.append(figure(name, ratio, "x"))
        for name, trial, rounds in (
            ("edits", _edits_s, 6),
            ("stories", _story_s, 64),
            (f"{_SATURATING_STREAMS} streams", _saturated_s, 32),
        ):
            pair = partial(trial, plain), partial(trial, ngram)
            name, ratio = await _ratio(f"n-gram speed over plain, {name}", *pair, rounds)
            rows.append(figure(name, ratio, "x"))
    async with _client(large_model) as plain, _client(large_model, "--spec-model", model) as draft:
        for name, trial, rounds in (("edits", _edits_s, 3), ("stories", _story_s, 8)):
            pair = partial(trial, plain), partial(trial, draft)
            name, ratio = await _ratio(f"draft model speed over plain, {name}", *pair, rounds)
            rows.append(figure(name, ratio, "x"))
    return rows


async def _ratio(name: str, above: Trial, below: Trial, rounds: int) -> tuple[str, float]:
    """The median over pairs, which take turns to go first, after one pair to warm up."""
    print(f"measuring {name}", file=sys.stderr)
    ratios = []
    for number in range(rounds + 1):
        times_s = {trial: await trial(number) for trial in (above, below)[:: (-1) ** number]}
        ratios.append(times_s[above] / times_s[below])
    ratios = sorted(ratios[1:])
    outer = max(int(rounds / 2 - rounds**0.5), 0)  # about a 95% interval, from 6 pairs on
    return f"{name} ({ratios[outer]:.2f} to {ratios[-1 - outer]:.2f})", statistics.median(ratios)


async def _first_tokens_s(client: AsyncClient, n: int, _: int) -> float:
    return await _time_s(client, request(1000, 1).prompt, n=n, max_tokens=1)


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
        free = (_time_s(client, request(32, 1).prompt, **_exactly(64)) for _ in range(4))
        times_s = await asyncio.gather(*free)
        beside.cancel()
    return statistics.mean(times_s)


async def _edits_s(client: AsyncClient, number: int) -> float:
    """A new first line each round keeps the prompts out of the prefix cache."""
    chats = [_chat(f"Text {number}.{index}:\n\n{text}") for index, text in enumerate(EDITS)]
    return sum([await _time_s(client, chat, temperature=0, max_tokens=160) for chat in chats])


async def _story_s(client: AsyncClient, number: int) -> float:
    return await _time_s(
        client, _chat(STORIES[number // 2 % len(STORIES)]), seed=number, max_tokens=96
    )


async def _saturated_s(client: AsyncClient, _: int) -> float:
    """All have one length, so that the batch stays full to the end."""
    chats = [*map(_chat, EDITS + STORIES)]
    streams = (
        _time_s(
            client, chats[i % len(chats)], seed=i, temperature=0.3, max_tokens=32, ignore_eos=True
        )
        for i in range(_SATURATING_STREAMS)
    )
    return max(await asyncio.gather(*streams))


def _exactly(tokens: int) -> Sampling:
    return {"max_tokens": tokens, "ignore_eos": True}


def _chat(text: str) -> Prompt:
    return [{"role": "user", "content": text}]


async def _time_s(client: AsyncClient, prompt: Prompt, **sampling: Unpack[Sampling]) -> float:
    began_s = time.perf_counter()
    await client.generate(prompt, **sampling)
    return time.perf_counter() - began_s


@contextlib.asynccontextmanager
async def _client(model: str, *flags: str) -> AsyncIterator[AsyncClient]:
    """A client of one colocated worker, unless the flags say otherwise."""
    async with (
        splitserve("up", "--model", model, "--device", "cpu", *COLOCATED, *flags) as server,
        AsyncClient(server.grpc_address) as client,
    ):
        yield client
