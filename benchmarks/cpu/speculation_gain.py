"""What each drafter gains, beside the same requests without it."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cpu.pairs import client_of, paired_ratio, serve, time_s
from benchmarks.cpu.servers import SPLIT, http_session
from benchmarks.cpu.texts import EDITS, QUESTIONS, STORIES
from benchmarks.table import figure
from splitserve.client import AsyncClient, Prompt

_SATURATING_STREAMS = 64
Work = Callable[[AsyncClient, int], Awaitable[float]]  # a `Trial` on one server


async def speculation_rows(model: str, large_model: str) -> list[list[str]]:
    edits, stories = ("edits", _edits_s, 6), ("stories", _story_s, 64)
    full = f"{_SATURATING_STREAMS} streams", _saturated_s, 32
    rows = await _gains("n-gram", [model], ["--spec-method=ngram"], [edits, stories, full])
    works: list[tuple[str, Work, int]] = [("edits", _edits_s, 3), ("stories", _story_s, 8)]
    return rows + await _gains("draft model", [large_model], ["--spec-model", model], works)


async def eagle3_rows(model: str, head: str) -> list[list[str]]:
    flags, rounds = ["--spec-method=eagle3", "--spec-model", head], len(QUESTIONS)
    greedy = "chat, greedy", partial(_question_s, 0), rounds
    works: list[tuple[str, Work, int]] = [
        greedy,
        ("chat, temperature 0.7", partial(_question_s, 0.7), rounds),
        ("stories, temperature 1", _story_s, 8),
        (f"{_SATURATING_STREAMS} streams", _saturated_s, 6),
    ]
    rows = await _gains("EAGLE-3", [model], flags, works)
    split = [model, *SPLIT, "--colocated=0", "--handoff=always"]
    return rows + await _gains("EAGLE-3 after a hand-off", split, flags, [greedy])


async def _gains(
    drafter: str, common: list[str], flags: list[str], works: list[tuple[str, Work, int]]
) -> list[list[str]]:
    rows = []
    async with (
        client_of(*common) as plain,
        serve(*common, *flags) as server,
        AsyncClient(server.grpc_address) as drafting,
    ):
        for name, work, rounds in works:
            before = await _draft_counts(server.url)
            pair = partial(work, plain), partial(work, drafting)
            name, ratio = await paired_ratio(f"{drafter}, {name}", *pair, rounds)
            counts = await _draft_counts(server.url) - before
            drafts, kept = counts["draft_tokens_total"], counts["accepted_draft_tokens_sum"]
            rows.append(figure(f"{name}; kept {kept:,.0f} of {drafts:,.0f} drafts", ratio, "x"))
    return rows


async def _draft_counts(url: str) -> Counter[str]:
    await asyncio.sleep(1)  # for the workers' next report
    async with http_session(url) as http, http.get("/metrics") as response:
        families = text_string_to_metric_families(await response.text())
    counts = Counter[str]()
    for sample in (sample for family in families for sample in family.samples):
        if "draft_tokens" in sample.name:
            counts[sample.name.rpartition("worker_")[2]] += round(sample.value)
    return counts


async def _question_s(temperature: float, client: AsyncClient, number: int) -> float:
    chat = _chat(QUESTIONS[number % len(QUESTIONS)])
    return await time_s(client, chat, temperature=temperature, seed=number, max_tokens=160)


async def _edits_s(client: AsyncClient, number: int) -> float:
    """A new first line each round keeps the prompts out of the prefix cache."""
    chats = [_chat(f"Text {number}.{index}:\n\n{text}") for index, text in enumerate(EDITS)]
    return sum([await time_s(client, chat, temperature=0, max_tokens=160) for chat in chats])


async def _story_s(client: AsyncClient, number: int) -> float:
    return await time_s(
        client, _chat(STORIES[number // 2 % len(STORIES)]), seed=number, max_tokens=96
    )


async def _saturated_s(client: AsyncClient, _: int) -> float:
    """All have one length, so that the batch stays full to the end."""
    chats = [*map(_chat, EDITS + STORIES)]
    streams = (
        time_s(
            client, chats[i % len(chats)], seed=i, temperature=0.3, max_tokens=32, ignore_eos=True
        )
        for i in range(_SATURATING_STREAMS)
    )
    return max(await asyncio.gather(*streams))


def _chat(text: str) -> Prompt:
    return [{"role": "user", "content": text}]
