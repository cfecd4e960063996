"""Races splitserve's setups against the peers, one server at a time."""

import sys
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import astuple

from benchmarks.cpu.ceilings import Ceilings
from benchmarks.cpu.goodput import goodput, slo_from, unloaded_times
from benchmarks.cpu.race import Figures, medians, race
from benchmarks.cpu.servers import COLOCATED, SPLIT, splitserve
from benchmarks.cpu.table import at_least, at_most, print_table, print_targets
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
    _print_figures(
        "Fixed workloads", figures, {"limit at 16 bits (computed)": ceilings.limits(spec)}
    )
    if not peers:
        return
    best = _best(figures[name] for name in peers)
    one, split = figures[_COLOCATED], figures[_SPLIT]
    print_targets(
        "Against the best peer for each figure",
        [
            at_least(
                "colocated: single", one.single_tokens_per_s / best.single_tokens_per_s, 1.15, "x"
            ),
            at_least(
                "colocated: batch", one.batch_tokens_per_s / best.batch_tokens_per_s, 1.8, "x"
            ),
            at_least("colocated: long, faster by", best.long_ttft_s / one.long_ttft_s, 1.15, "x"),
            at_least("split: worst gap, lower by", best.worst_gap_ms / split.worst_gap_ms, 8, "x"),
            at_least(
                "split: chat total, lower by", best.chat_total_s / split.chat_total_s, 2.5, "x"
            ),
            at_most(
                "split: document first token",
                split.document_ttft_s / best.document_ttft_s,
                1.8,
                "x",
            ),
        ],
    )


async def compare_int8(model: str, peers: Mapping[str, str], rounds: int) -> None:
    """The peers serve 8-bit weights too."""
    int8 = (*COLOCATED, "--quantization", "int8")
    ours = {_COLOCATED: COLOCATED, _INT8: int8}
    ours[f"{_INT8} and KV"] = (*int8, "--kv-cache-dtype", "int8")
    figures = await _race_in_turns(model, {**peers, **ours}, rounds)
    _print_figures("Quantisation", figures, {})
    if peers:
        best, one = _best(figures[name] for name in peers), figures[_INT8]
        single = one.single_tokens_per_s / best.single_tokens_per_s
        batch = one.batch_tokens_per_s / best.batch_tokens_per_s
        print_targets(
            "int8 weights against the best peer",
            [at_least("single", single, 1.4, "x"), at_least("batch", batch, 1.8, "x")],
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

    async def best_of(rivals: Mapping[str, _Where], rate_per_s: float) -> float:
        """Each starts at the rate at which the best one so far failed."""
        best = 0.0
        for name, where in rivals.items():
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
        ratio = at_least("split: goodput", split / best_peer, 2, "x")
        print_targets("Goodput against the best peer", [ratio])


async def _race_in_turns(
    model: str, servers: Mapping[str, _Where], rounds: int
) -> dict[str, Figures]:
    """In turns, because a shared machine's speed drifts."""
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


def _print_figures(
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
