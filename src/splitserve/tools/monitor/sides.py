"""Which side is short of workers, and the split that would relieve it."""

import math
from typing import NamedTuple

from splitserve.tools.monitor.window import Window, ratio

_FULL_LOAD = 0.7  # need assumes full chunks and batches, so queues begin well below 1
OTHER_SIDE = {"prefill": "decode", "decode": "prefill"}


class RoleLoad(NamedTuple):
    needed: float  # workers
    workers: float  # those that do both are shared out by need

    @property
    def load(self) -> float:
        return ratio(self.needed, self.workers)


def sides(window: Window) -> dict[str, RoleLoad]:
    grown = window.grown
    needed = {s: grown.total("needed_worker_seconds_total", side=s) for s in OTHER_SIDE}
    own = {s: sum(worker.role == s for worker in window.ready) * is_split(window) for s in needed}
    shared, total = len(window.ready) - sum(own.values()), sum(needed.values())
    return {
        side: RoleLoad(window.per_s(need), own[side] + shared * (need / total if total else 0.5))
        for side, need in needed.items()
    }


def is_split(window: Window) -> bool:
    return bool(window.prefills and window.generators)


def queued_side(window: Window) -> str | None:
    """Requests that wait for a prefill worker hold decode seats, so others queue behind them."""
    prefill = sum(worker.waiting for worker in window.prefills)
    decode = sum(worker.waiting for worker in window.generators)
    if prefill and prefill >= min(decode, sum(w.running for w in window.generators) / 2):
        return "prefill"
    return "decode" if decode else None


def has_queues(window: Window) -> bool:
    """On average, some worker had a request waiting for half of the time."""
    return any(worker.waiting >= 0.5 for worker in window.ready)


def busier_side(window: Window) -> str:
    both = sides(window)
    return max(both, key=lambda side: (round(both[side].load, 6), both[side].needed))


def bottleneck(window: Window) -> str | None:
    if sides(window)[busier := busier_side(window)].load >= _FULL_LOAD:
        return busier
    return queued_side(window) if has_queues(window) else None


def describe_need(window: Window) -> str:
    return ", ".join(
        f"{name} needs {side.needed:.2f} workers and has {round(side.workers, 1):g}"
        for name, side in sides(window).items()
    )


def relief(window: Window, side: str, url: str) -> str:
    """The command that gives that side more workers: first those that the other can spare."""
    roles = [worker.role for worker in window.workers if not worker.pool]
    counts, both, other = {s: roles.count(s) for s in OTHER_SIDE}, sides(window), OTHER_SIDE[side]
    if not any(counts.values()):
        return "add workers with --colocated, or see from `splitserve plan` if a split does better"
    more = max(math.ceil(both[side].needed / _FULL_LOAD - both[side].workers), 1)
    spare = counts[other] - max(math.ceil(both[other].needed / _FULL_LOAD), 1)
    counts[side] += more
    counts[other] -= min(max(spare, 0), more)
    flags = f"--prefill {counts['prefill']} --decode {max(counts['decode'], 1)}"
    ranks = {w.role: w.ranks for w in window.ready if not w.pool}
    freed = min(spare, more) * ranks.get(other, 1)
    room = ", if there is room for more workers" * (freed < more * ranks.get(side, 1))
    return f"run `splitserve scale --url {url} {flags}`{room}"
