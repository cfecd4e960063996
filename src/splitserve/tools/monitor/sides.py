"""Which side is short of workers, and what would relieve it: another split, or fewer bits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from splitserve.tools.monitor.window import Window, WorkerWindow, ratio

_FULL_LOAD = 0.7  # need assumes full chunks and batches, so queues begin well below 1
OTHER_SIDE = {"prefill": "decode", "decode": "prefill"}
_CHECK = "`splitserve quality` measures what that loses."


class RoleLoad(NamedTuple):
    needed: float  # workers
    workers: float  # those that do both are shared out by need

    @property
    def load(self) -> float:
        return ratio(self.needed, self.workers)


def sides(window: Window) -> dict[str, RoleLoad]:
    grown = window.grown
    needed = {s: grown.total("needed_worker_seconds_total", side=s) for s in OTHER_SIDE}
    roles = [worker.role for worker in window.ready] if is_split(window) else []
    own = {side: roles.count(side) for side in needed}
    shared = len(window.ready) - sum(own.values())
    total = sum(needed.values())
    return {
        side: RoleLoad(window.per_s(need), own[side] + shared * (need / total if total else 0.5))
        for side, need in needed.items()
    }


def is_split(window: Window) -> bool:
    return bool(window.prefills and window.generators)


def queued_side(window: Window) -> str | None:
    """Requests that wait for a prefill worker hold decode slots, so others queue behind them."""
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
    busier = busier_side(window)
    if sides(window)[busier].load >= _FULL_LOAD:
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
    counts = {role: roles.count(role) for role in OTHER_SIDE}
    both = sides(window)
    other = OTHER_SIDE[side]
    if not any(counts.values()):
        return "add workers with --colocated, or see from `splitserve plan` if a split does better"
    more = max(math.ceil(both[side].needed / _FULL_LOAD - both[side].workers), 1)
    spare = counts[other] - max(math.ceil(both[other].needed / _FULL_LOAD), 1)
    counts[side] += more
    counts[other] -= min(max(spare, 0), more)
    flags = f"--prefill {counts['prefill']} --decode {max(counts['decode'], 1)}"
    ranks = {w.role: w.ranks for w in window.ready if not w.pool}
    freed = min(spare, more) * ranks.get(other, 1)
    room = ", if there is room for more workers" if freed < more * ranks.get(side, 1) else ""
    return f"run `splitserve scale --url {url} {flags}`{room}"


def smaller_kv(workers: Sequence[WorkerWindow]) -> str:
    if not (worker := _first_with(workers, "kv_dtype", "auto")):
        return ""
    kind = "fp8" if worker.now.info("settings_info").get("device") == "cuda" else "int8"
    return f" On all workers, --kv-cache-dtype {kind} about halves the KV of a token; {_CHECK}"


def smaller_weights(workers: Sequence[WorkerWindow]) -> str:
    if not _first_with(workers, "quantization", "none"):
        return ""
    return f" On all workers, --quantization int8 about halves what a step reads; {_CHECK}"


def _first_with(workers: Sequence[WorkerWindow], name: str, value: str) -> WorkerWindow | None:
    """It reads the fingerprint, which also shows a checkpoint that came quantised."""
    return next((w for w in workers if w.now.info("fingerprint_info").get(name) == value), None)
