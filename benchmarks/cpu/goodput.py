"""The highest rate of chats and documents at which nine requests in ten meet their SLOs."""

import asyncio
import itertools
import random
import statistics
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from benchmarks.cpu.race import check_served, is_refused, request, serve, ttft_s
from splitserve.loadtest.driver import Watch, drive
from splitserve.loadtest.experiment import next_rate
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import ATTAINMENT, Slo
from splitserve.loadtest.targets.target import Target

KINDS = {"chat": (32, 64), "document": (768, 8)}
_MAX_POINTS = 7
_LEAST_S = 60  # a shorter run can pass at a rate whose queue grows without end
Arrival = tuple[PlannedRequest, float]  # and the seconds until the next


@dataclass(frozen=True)
class Unloaded:
    ttft_s: dict[str, float]
    tpot_ms: float


async def unloaded_times(target: Target) -> Unloaded:
    records = {
        kind: [(await serve(target, [request(*size)]))[0] for _ in range(5)]
        for kind, size in KINDS.items()
    }
    return Unloaded(
        {kind: statistics.median(map(ttft_s, records[kind])) for kind in KINDS},
        statistics.median(record.tpot_ms or 0 for record in records["chat"]),
    )


def slo_from(peers: Iterable[Unloaded]) -> Slo:
    """From the best peer for each figure: 3 times its TPOT, and 4 times its TTFT plus 0.5 s."""
    peers = list(peers)
    return Slo(
        tpot_ms=3 * min(peer.tpot_ms for peer in peers),
        ttft_ms_by_label={k: 4e3 * min(peer.ttft_s[k] for peer in peers) + 500 for k in KINDS},
    )


def chats_and_documents(
    requests: int, rate_per_s: float, documents: float = 0.25, spread: float = 0
) -> list[Arrival]:
    """One Poisson pattern, compressed to each rate: every server meets the same bursts."""
    pattern = random.Random(0)
    kinds = ["document" if i % 4 < 4 * documents else "chat" for i in range(requests)]
    pattern.shuffle(kinds)
    pauses = [pattern.expovariate(1) for _ in kinds]
    scale_s = requests / rate_per_s / sum(pauses)
    arrivals = []
    for kind, pause in zip(kinds, pauses, strict=True):
        tokens_in, tokens_out = (
            round(n * (1 + spread * pattern.uniform(-1, 1))) for n in KINDS[kind]
        )
        arrivals.append((request(tokens_in, tokens_out, label=kind), pause * scale_s))
    return arrivals


@dataclass
class Bracket:
    passing_per_s: float | None = None
    failing_per_s: float | None = None


async def goodput(
    target: Target,
    slo: Slo,
    requests: int,
    rate_per_s: float,
    unless_it_fails: bool,
    workload: Callable[[int, float], list[Arrival]] = chats_and_documents,
    tolerance: float = 0.1,
) -> Bracket:
    """A sweep from `rate_per_s`. With `unless_it_fails`, it ends if that first rate fails."""
    bracket = Bracket()
    for _ in range(_MAX_POINTS):
        count = max(requests, round(rate_per_s * _LEAST_S))
        passed = await _passes(target, slo, workload(count, rate_per_s))
        print(f"  {rate_per_s:.2f}/s {'passes' if passed else 'fails'}", file=sys.stderr)
        if passed:
            bracket.passing_per_s = rate_per_s
        else:
            bracket.failing_per_s = rate_per_s
        following = next_rate(bracket.passing_per_s, bracket.failing_per_s, tolerance)
        if not following or (unless_it_fails and not bracket.passing_per_s):
            break
        rate_per_s = following
    return bracket


async def _passes(target: Target, slo: Slo, workload: list[Arrival]) -> bool:
    """It skips the time in which the server has no request, and stops at the deciding miss."""
    watch, misses = Watch(), []

    def judge(record: Record) -> None:
        if not slo.met_by(record):
            misses.append(record)
        if (len(workload) - len(misses)) / len(workload) < ATTAINMENT:
            watch.stop.set()

    watch.on_record = judge
    sent: list[asyncio.Task[list[Record]]] = []
    for planned, pause_s in workload:
        if not watch.stop.is_set():
            sent.append(asyncio.create_task(drive(target, [planned], watch=watch)))
            await asyncio.wait(sent, timeout=pause_s)
    await asyncio.gather(*sent)
    # A server that fails must not pass for a slow one.
    check_served(target, itertools.filterfalse(is_refused, misses))
    await drive(target, [request(*KINDS["chat"])])  # by its end, dropped requests are gone
    return not watch.stop.is_set()
