"""Turns a trace into outlines, scaled in time and length, with its prefix sharing kept."""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.outline import Outline, Piece, TurnOutline
from splitserve.loadtest.load.synthetic import MEAN_THINK_S, arrivals
from splitserve.loadtest.load.trace import MOONCAKE_BLOCK_TOKENS, TraceRequest


def send_times_s(
    trace: Sequence[TraceRequest],
    rate_per_s: float | None,
    jitter_s: float,
    seed: int,
    duration_s: float = math.inf,
    bursty: bool = False,
) -> list[float]:
    """Jitter is in the trace's own time, and keeps the order, so a turn stays after its past."""
    if trace[0].time_s is None:
        return list(itertools.islice(arrivals(rate_per_s or 1, seed, bursty), len(trace)))
    rng = random.Random(f"jitter/{seed}")
    times_s = sorted((request.time_s or 0) + rng.uniform(0, jitter_s) for request in trace)
    if rate_per_s is None:
        return times_s
    if not times_s[-1]:
        raise SplitserveError("the trace's requests all have one time, so no rate can scale it")
    # The rate holds for the part that is sent, whose pace may be far from the whole file's.
    sent = math.ceil(min(rate_per_s * duration_s, len(trace)))
    sent = bisect.bisect_right(times_s, times_s[sent - 1])
    stretch = sent / rate_per_s / times_s[min(sent, len(trace) - 1)]
    return [time_s * stretch for time_s in times_s]


def replayed(
    trace: Sequence[TraceRequest], times_s: Sequence[float], tenants: int, length_scale: float
) -> Iterator[Outline]:
    def scaled(tokens: int) -> int:
        return max(1, round(tokens * length_scale))

    def outline(number: int) -> Outline:
        request = trace[number]
        return Outline(
            send_s=times_s[number],
            pieces=_pieces(request, number, runs.get(number, ()), length_scale),
            output_tokens=scaled(request.output_tokens),
            label="trace",
            tenant=_owner(request, number) % tenants,
            choices=request.choices,
            chat=bool(request.next_turns),
            next_turns=tuple(
                TurnOutline(MEAN_THINK_S, scaled(prompt_tokens), scaled(output_tokens))
                for prompt_tokens, output_tokens in request.next_turns
            ),
        )

    runs = _prefix_runs([request.block_ids for request in trace])  # before a run's clock starts
    return map(outline, range(len(trace)))


def _owner(request: TraceRequest, number: int) -> int:
    """A conversation must stay with one tenant."""
    for known in (request.tenant, request.conversation):
        if known is not None:
            return known
    # Mooncake's first block is a system prompt that nearly all share; what follows tells
    # conversations apart.
    opening = request.block_ids[: MOONCAKE_BLOCK_TOKENS // request.block_tokens + 1]
    return opening[-1] if opening else number


def _pieces(
    request: TraceRequest, number: int, runs: Sequence[tuple[int, int]], length_scale: float
) -> tuple[Piece, ...]:
    size = request.block_tokens
    tokens = max(1, round(request.prompt_tokens * length_scale))
    names = [f"run/{run}" for run, _ in runs]
    if len(request.block_ids) * size < request.prompt_tokens or not runs:
        names.append(f"request/{number}")  # tokens without a block id are never shared
    # A run's ends depend only on its position, so it is cut alike in every request.
    starts = [0, *(round(end * size * length_scale) for _, end in runs)][: len(names)]
    return tuple(
        Piece(name, end - start)
        for name, start, end in zip(names, starts, [*starts[1:], tokens], strict=True)
    )


def _prefix_runs(block_ids: Sequence[tuple[int, ...]]) -> dict[int, list[tuple[int, int]]]:
    """Joins blocks into the longest runs that requests share whole.

    Each request that has ids gets its runs, as a number and the block before which the run ends.
    A run is an edge of the prefix tree. So an id that hashes only its own block, as Alibaba's do,
    is shared only after equal blocks; and a load costs memory by its forks, not by its blocks.
    """
    runs: dict[int, list[tuple[int, int]]] = {i: [] for i, ids in enumerate(block_ids) if ids}
    groups = [(list(runs), 0)]  # requests, and how many blocks they are known to share
    number = 0
    while groups:
        group, start = groups.pop()
        branches = defaultdict[int, list[int]](list)
        for request in group:
            if len(block_ids[request]) > start:
                branches[block_ids[request][start]].append(request)
        for branch in branches.values():
            end = _shared_blocks([block_ids[request] for request in branch], start)
            run = (number, end)
            for request in branch:
                runs[request].append(run)
            groups.append((branch, end))
            number += 1
    return runs


def _shared_blocks(block_ids: Sequence[tuple[int, ...]], start: int) -> int:
    """All of them share the prefix that the first and the last in sorted order share."""
    first, last = min(block_ids), max(block_ids)
    if first is last:
        return len(first)
    return next((i for i in range(start, len(first)) if first[i] != last[i]), len(first))
