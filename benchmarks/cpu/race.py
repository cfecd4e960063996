"""The four fixed workloads, the same for every server."""

import random
import statistics
from collections.abc import Iterable
from dataclasses import astuple, dataclass

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.driver import drive
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.targets.target import Target

SINGLE = (64, 96)  # tokens in, tokens out
BATCH_REQUESTS, BATCH = 16, (32, 96)
LONG_TOKENS = 2048
_TOKEN_IDS = range(1000, 30_000)  # ordinary tokens in any vocabulary


@dataclass(frozen=True)
class Figures:
    single_tokens_per_s: float
    batch_tokens_per_s: float
    long_ttft_s: float
    worst_gap_ms: float
    chat_total_s: float
    document_ttft_s: float


def request(tokens_in: int, tokens_out: int, send_s: float = 0, label: str = "") -> PlannedRequest:
    """Its prompt is unseeded, so that no server has seen it before."""
    return PlannedRequest(send_s, random.choices(_TOKEN_IDS, k=tokens_in), tokens_out, label=label)


async def serve(target: Target, requests: Iterable[PlannedRequest]) -> list[Record]:
    records = await drive(target, list(requests))
    check_served(target, records)
    return records


def check_served(target: Target, records: Iterable[Record]) -> None:
    if error := next((record.error for record in records if record.error), None):
        raise SplitserveError(f"a request to {target.info.url} failed: {error}")


def is_refused(record: Record) -> bool:
    return (record.error or "").startswith("HTTP 429")


def medians(rounds: Iterable[Figures]) -> Figures:
    return Figures(*map(statistics.median, zip(*map(astuple, rounds), strict=True)))


def ttft_s(record: Record) -> float:
    return record.chunk_s[0] - record.planned_s


async def race(target: Target) -> Figures:
    """Each workload once, after a warm-up."""
    await serve(target, [request(256, 4), *(request(16, 8) for _ in range(BATCH_REQUESTS))])
    (single,) = await serve(target, [request(*SINGLE)])
    batch = await serve(target, [request(*BATCH) for _ in range(BATCH_REQUESTS)])
    (long,) = await serve(target, [request(LONG_TOKENS, 1)])
    documents = [request(1536, 4, send_s) for send_s in (1.5, 3.0)]
    mixed = await serve(target, [*(request(32, 256) for _ in range(4)), *documents])
    assert single.tpot_ms
    return Figures(
        single_tokens_per_s=1e3 / single.tpot_ms,
        batch_tokens_per_s=BATCH_REQUESTS * BATCH[1] / max(record.ended_s for record in batch),
        long_ttft_s=ttft_s(long),
        worst_gap_ms=max(gap for chat in mixed[:4] for gap in chat.gaps_ms),
        chat_total_s=statistics.mean(chat.total_ms for chat in mixed[:4]) / 1e3,
        document_ttft_s=statistics.mean(map(ttft_s, mixed[4:])),
    )
