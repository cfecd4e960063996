"""Goodput and memory beyond capacity with no SLO, and what one tenant's flood costs another.

Goodput counts the answers that are complete before their client gives up.
"""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace

import psutil

from benchmarks.cpu.goodput import chats_and_documents
from benchmarks.cpu.race import is_refused, serve
from benchmarks.cpu.servers import splitserve, workers
from benchmarks.table import figure, print_figures, print_table
from splitserve.core.errors import SplitserveError
from splitserve.loadtest.driver import Pacing, Watch, drive
from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import percentiles
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target

_TIMEOUT_S = 20  # after which a client gives up
_ONSET_S, _STEADY_S = 45, 20  # the onset lasts until what got in before any refusal has gone
_CLIENTS, _CLIENTS_WARM_S = 48, 8  # of the closed loop that finds the capacity
_CHATS, _CHATS_PER_S = 40, 0.9
_KEYS = ("flood", "quiet")


class _Run:
    """A load under way, as seen from outside."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.began_s = time.monotonic()

    @property
    def now_s(self) -> float:
        return time.monotonic() - self.began_s

    def ended_since(self, since_s: float) -> list[Record]:
        return [record for record in self.records if record.ended_s >= since_s]

    def goodput(self, since_s: float) -> tuple[float, float]:
        """In requests and in their tokens, for each second."""
        good = [record for record in self.ended_since(since_s) if not record.error]
        tokens = sum((record.prompt_tokens or 0) + record.output_tokens for record in good)
        return len(good) / (self.now_s - since_s), tokens / (self.now_s - since_s)


async def measure_overload(model: str) -> None:
    tenants = json.dumps({key: {"api_keys": [key]} for key in _KEYS})
    with workers(model, 1, "--kv-blocks", "2048") as flags:
        async with (
            splitserve("router", *flags, "--tenants", tenants, "--api-server-count", "1") as router,
            open_target(router.url, api_keys=_KEYS) as target,
        ):
            await _measure(target, router.process)


async def _measure(target: Target, router: psutil.Process) -> None:
    async with _running(target, _arrivals(1, 2000), Pacing(concurrency=_CLIENTS)) as run:
        await asyncio.sleep(_CLIENTS_WARM_S + _STEADY_S)
        capacity, _ = run.goodput(_CLIENTS_WARM_S)
    rows = {}
    chats = [replace(chat, tenant=1) for chat in _arrivals(_CHATS_PER_S, _CHATS, documents=0)]
    for factor in (1, 10, 3):  # the quiet tenant comes last, so that the others have one tenant
        onset_s, rate = _ONSET_S if factor > 1 else _CLIENTS_WARM_S, factor * capacity
        load = _arrivals(rate, round(rate * (onset_s + _STEADY_S + 1.5 * _CHATS / _CHATS_PER_S)))
        async with _running(target, load, Pacing(timeout_s=_TIMEOUT_S)) as run:
            await asyncio.sleep(onset_s + _STEADY_S)
            rows[factor] = [f"{factor}x", *_goodput_cells(run, onset_s), *_memory_cells(router)]
            if factor == 3:
                (_, flood_alone), since_s = run.goodput(onset_s), run.now_s
                beside = await serve(target, chats)
                _, flood_beside = run.goodput(since_s)
    chats = [replace(chat, tenant=1) for chat in _arrivals(_CHATS_PER_S, _CHATS, documents=0)]
    alone = await serve(target, [replace(chat, send_s=chat.send_s + 2) for chat in chats])
    print_table(
        f"Overload with no SLO (capacity {capacity:.2f}/s, clients give up after {_TIMEOUT_S} s)",
        [
            *("load", "goodput, /s", "tokens/s", "with the onset", "P90 TTFT, ms"),
            *("refused", "gave up", "router, MB", "workers, MB"),
        ],
        (rows[factor] for factor in sorted(rows)),
    )
    (p50, p90), (flooded_p50, flooded_p90) = _ttft_ms(alone), _ttft_ms(beside)
    print_figures(
        "A tenant's chats beside another's flood of 3x",
        [
            figure(f"P50 TTFT, against {p50:,.0f} ms alone", flooded_p50 / p50, "x"),
            figure(f"P90 TTFT, against {p90:,.0f} ms alone", flooded_p90 / p90, "x"),
            figure("the flood's tokens/s, against its own alone", flood_beside / flood_alone, "x"),
        ],
    )


@contextlib.asynccontextmanager
async def _running(
    target: Target, load: list[PlannedRequest], pacing: Pacing
) -> AsyncIterator[_Run]:
    run = _Run()
    watch = Watch(on_record=run.records.append)
    sending = asyncio.create_task(drive(target, load, pacing, watch))
    try:
        yield run
    finally:
        watch.stop.set()
        await sending
    for record in run.records:
        if record.error and not (is_refused(record) or _gave_up(record)):
            raise SplitserveError(f"a request failed: {record.error}")
    await asyncio.sleep(1)  # in which the workers drop what is left


def _goodput_cells(run: _Run, since_s: float) -> list[str]:
    ended = run.ended_since(since_s)
    (requests, tokens), (_, overall_tokens) = run.goodput(since_s), run.goodput(0)
    return [
        f"{requests:.2f}",
        *(f"{value:,.0f}" for value in (tokens, overall_tokens, _ttft_ms(ended)[1])),
        *(f"{sum(map(test, ended)) / len(ended):.0%}" for test in (is_refused, _gave_up)),
    ]


def _memory_cells(router: psutil.Process) -> list[str]:
    rest = [child for child in psutil.Process().children() if child != router]
    return [
        f"{sum(each.memory_info().rss for each in processes) / 1e6:,.0f}"
        for processes in ([router], rest)
    ]


def _arrivals(rate_per_s: float, count: int, documents: float = 0.25) -> list[PlannedRequest]:
    planned, pauses_s = zip(*chats_and_documents(count, rate_per_s, documents), strict=True)
    times_s = itertools.accumulate(pauses_s)
    return [
        replace(request, send_s=time_s) for request, time_s in zip(planned, times_s, strict=True)
    ]


def _ttft_ms(records: list[Record]) -> tuple[float, float]:
    found = percentiles(record.ttft_ms for record in records)
    if not found:
        raise SplitserveError("no request got its first token in time")
    return found.p50, found.p90


def _gave_up(record: Record) -> bool:
    return (record.error or "").startswith("timed out")
