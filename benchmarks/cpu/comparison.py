"""Races splitserve's setups against the peers, one server at a time."""

import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import astuple

from benchmarks.cpu.ceilings import Ceilings
from benchmarks.cpu.goodput import goodput, slo_from, unloaded_times
from benchmarks.cpu.race import Figures, medians, race
from benchmarks.cpu.servers import COLOCATED, SPLIT, splitserve
from benchmarks.table import print_table
from splitserve.loadtest.report.display import number
from splitserve.loadtest.targets.connect import open_target
from splitserve.loadtest.targets.target import Target
from splitserve.models.spec import ModelSpec

_Where = str | tuple[str, ...]  # a peer's URL, or the flags of one of ours
_SPLIT, _COLOCATED = "splitserve, 1 prefill + 1 decode", "splitserve, colocated"
_INT8 = f"{_COLOCATED}, int8 weights"
_CHUNK_SIZES = (16, 32, 256)  # tried for the colocated worker's goodput
_FORMATS = ("{:,.0f}", "{:,.0f}", "{:.2f}", "{:,.0f}", "{:.2f}", "{:.2f}")


async def compare_speed(
    model: str, peers: Mapping[str, str], spec: ModelSpec, ceilings: Ceilings, rounds: int
) -> None:
    figures = await _race_in_turns(model, {**peers, _COLOCATED: COLOCATED, _SPLIT: SPLIT}, rounds)
    _print_race("Fixed workloads", figures, {"limit at 16 bits (computed)": ceilings.limits(spec)})
    if not peers:
        return
    best = _best(figures[name] for name in peers)
    one, split = figures[_COLOCATED], figures[_SPLIT]
    _print_ratios(
        "Against the best peer for each figure",
        {
            "colocated: single, tokens/s": (one.single_tokens_per_s, best.single_tokens_per_s),
            "colocated: batch, tokens/s": (one.batch_tokens_per_s, best.batch_tokens_per_s),
            "colocated: long, s": (one.long_ttft_s, best.long_ttft_s),
            "split: worst gap, ms": (split.worst_gap_ms, best.worst_gap_ms),
            "split: chat total, s": (split.chat_total_s, best.chat_total_s),
            "split: document first token, s": (split.document_ttft_s, best.document_ttft_s),
        },
    )


async def compare_int8(model: str, peers: Mapping[str, str], rounds: int) -> None:
    """The peers serve 8-bit weights too."""
    int8 = (*COLOCATED, "--quantization", "int8")
    ours = {_COLOCATED: COLOCATED, _INT8: int8}
    ours[f"{_INT8} and KV"] = (*int8, "--kv-cache-dtype", "int8")
    figures = await _race_in_turns(model, {**peers, **ours}, rounds)
    _print_race("Quantisation", figures, {})
    if peers:
        best, one = _best(figures[name] for name in peers), figures[_INT8]
        _print_ratios(
            "int8 weights against the best peer",
            {
                "single, tokens/s": (one.single_tokens_per_s, best.single_tokens_per_s),
                "batch, tokens/s": (one.batch_tokens_per_s, best.batch_tokens_per_s),
            },
        )


async def compare_goodput(model: str, peers: Mapping[str, str], requests: int) -> None:
    unloaded = []
    for name, url in peers.items():
        async with _server(model, name, url) as target:
            unloaded.append(await unloaded_times(target))
    slo = slo_from(unloaded)
    # Near what the best peer could serve one request at a time, so that few points are needed.
    start_rate = 1 / min(0.25 * u.ttft_s["document"] + 0.75 * 0.064 * u.tpot_ms for u in unloaded)
    rows = []

    async def best_of(servers: Mapping[str, _Where], rate_per_s: float) -> float:
        """Each starts at the rate at which the best one so far failed."""
        best = 0.0
        for name, where in servers.items():
            async with _server(model, name, where) as target:
                found = await goodput(target, slo, requests, rate_per_s, unless_it_fails=best > 0)
            rows.append([name, *(f"{rate:.2f}" if rate else "" for rate in astuple(found))])
            if found.passing_per_s:
                best, rate_per_s = found.passing_per_s, found.failing_per_s or found.passing_per_s
        return best

    best_peer = await best_of(peers, start_rate / 2)
    split = await best_of({_SPLIT: SPLIT}, 2 * start_rate)
    chunked = {
        f"{_COLOCATED}, chunks of {size}": (*COLOCATED, f"--max-num-batched-tokens={size}")
        for size in _CHUNK_SIZES
    }
    await best_of(chunked, split or start_rate)
    limits = ", ".join(f"{kind} TTFT {ms:,.0f} ms" for kind, ms in slo.ttft_ms_by_label.items())
    title = f"Goodput (TPOT {slo.tpot_ms:.1f} ms, {limits})"
    print_table(title, ["", "highest passing rate, requests/s", "lowest failing"], rows)
    if best_peer:
        _print_ratios("Goodput against the best peer", {"split, requests/s": (split, best_peer)})


async def _race_in_turns(
    model: str, servers: Mapping[str, _Where], rounds: int
) -> dict[str, Figures]:
    """The servers take turns, because a shared machine's speed drifts."""
    results: dict[str, list[Figures]] = {name: [] for name in servers}
    for _ in range(rounds):
        for name, where in servers.items():
            async with _server(model, name, where) as target:
                results[name].append(await race(target))
            print(" ", *map(str.format, _FORMATS, astuple(results[name][-1])), file=sys.stderr)
    return {name: medians(seen) for name, seen in results.items()}


def _best(figures: Iterable[Figures]) -> Figures:
    columns = list(zip(*map(astuple, figures), strict=True))
    return Figures(*map(max, columns[:2]), *map(min, columns[2:]))


def _print_ratios(title: str, pairs: Mapping[str, tuple[float, float]]) -> None:
    rows = (
        [name, number(ours), number(peers), f"{ours / peers:.2f}x"]
        for name, (ours, peers) in pairs.items()
    )
    print_table(title, ["figure", "splitserve", "best peer", "splitserve / best peer"], rows)


def _print_race(
    title: str, figures: Mapping[str, Figures], limits: Mapping[str, tuple[float, ...]]
) -> None:
    rows = {**{name: astuple(values) for name, values in figures.items()}, **limits}
    header = ["", "single, tokens/s", "batch, tokens/s", "long, s", "mixed: worst gap, ms"]
    print_table(
        title,
        [*header, "chat total, s", "document first token, s"],
        (
            [name, *map(str.format, _FORMATS, values), *[""] * (len(_FORMATS) - len(values))]
            for name, values in rows.items()
        ),
    )


@asynccontextmanager
async def _server(model: str, name: str, where: _Where) -> AsyncIterator[Target]:
    """One of ours runs only while it is measured."""
    print(f"measuring {name}", file=sys.stderr)
    async with AsyncExitStack() as stack:
        if not isinstance(where, str):
            ours = splitserve("up", "--model", model, "--device", "cpu", *where)
            where = (await stack.enter_async_context(ours)).url
        yield await stack.enter_async_context(open_target(where))
