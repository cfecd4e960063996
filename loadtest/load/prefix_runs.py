"""Joins a trace's blocks into the longest runs that requests share whole."""

from collections import defaultdict
from collections.abc import Sequence


def prefix_runs(block_ids: Sequence[tuple[int, ...]]) -> dict[int, list[tuple[int, int]]]:
    """For each request that has ids, its runs: a number, and the block before which it ends.

    A run is an edge of the prefix tree. So an id that hashes only its own block, as Alibaba's do,
    is shared only after equal blocks; and a load costs memory by its forks, not by its blocks.
    """
    runs: dict[int, list[tuple[int, int]]] = {i: [] for i, ids in enumerate(block_ids) if ids}
    groups, number = [(list(runs), 0)], 0
    while groups:
        group, start = groups.pop()
        branches = defaultdict[int, list[int]](list)
        for request in group:
            if len(block_ids[request]) > start:
                branches[block_ids[request][start]].append(request)
        for branch in branches.values():
            run = number, _shared_blocks([block_ids[request] for request in branch], start)
            for request in branch:
                runs[request].append(run)
            groups.append((branch, run[1]))
            number += 1
    return runs


def _shared_blocks(block_ids: Sequence[tuple[int, ...]], start: int) -> int:
    """What the first and the last in sorted order share, all share."""
    first, last = min(block_ids), max(block_ids)
    if first is last:
        return len(first)
    return next((i for i in range(start, len(first)) if first[i] != last[i]), len(first))
