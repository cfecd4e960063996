"""The autoscaler's rule: roles first, and totals second."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.traffic import Traffic

_GAIN = 1.15  # a role change must lower the busier side's load so many times
_SURE = 3.5  # standard errors by which that gain must stand out from the noise
_CALM_LOAD = 0.5  # below it no side is short of workers, whatever is missed
_FULL_LOAD = 0.9
_SPARE = 0.75  # a new total aims at this part of the load that is too much
_MISSED_SHARE = 0.1
_REPORTED_SHARE = 0.8  # of the slots must have a report, or routers may have been out of reach
_GROW_WINDOWS = 3  # of traffic, before workers are added
_SHRINK_WINDOWS = 12  # of traffic, before workers are removed
_FORGET_WINDOWS = 360  # for which the load that called for more workers is remembered
_SLOTS = 10  # in a window, and at least _LEAST_SLOTS
_LEAST_SLOTS = 3
_LEAST_SLOT_MS = 1000  # routers report once a second


class Split(NamedTuple):
    prefill: int
    decode: int


class Move(NamedTuple):
    split: Split
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ScalingLimits:
    min_workers: int  # these two count both sides, and each side keeps one
    max_workers: int
    window_ms: float


class _Stretch:
    """A stretch of traffic, in slots of equal time."""

    def __init__(self, slots: list[Traffic], slot_ms: float) -> None:
        total = Traffic(*map(sum, zip(*slots, strict=True)))
        self.needs = [need_ms / slot_ms / len(slots) for need_ms in total[:2]]  # in workers
        self.missed_share = total.missed / max(total.requests, 1)
        self._slots = slots

    def load(self, split: Split) -> float:
        """The load of the busier side."""
        return max(need / count for need, count in zip(self.needs, split, strict=True))

    def best_split(self, total: int) -> Split:
        balanced = int(total * self.needs[0] / (sum(self.needs) or 1))
        counts = sorted({min(max(count, 1), total - 1) for count in (balanced, balanced + 1)})
        return min((Split(count, total - count) for count in counts), key=self.load)

    def fewest_for(self, load: float) -> int:
        return sum(max(math.ceil(need / load), 1) for need in self.needs)

    def surely_gains(self, split: Split, better: Split) -> bool:
        """Whether the gain exceeds the slots' scatter, so that no burst moves a worker."""
        short = int(better.decode > split.decode)
        for side in (0, 1):
            gains = [t[short] / split[short] - _GAIN * t[side] / better[side] for t in self._slots]
            if statistics.fmean(gains) <= _SURE * statistics.stdev(gains) / math.sqrt(len(gains)):
                return False
        return True

    def __str__(self) -> str:
        needs = "prefill needs {:.1f} workers and decode {:.1f}".format(*self.needs)
        return f"{needs}, and {self.missed_share:.0%} of requests miss the SLOs"


class Autoscaler:
    def __init__(self, limits: ScalingLimits, now_ms: float) -> None:
        self._limits = limits
        self._slot_ms = max(limits.window_ms / _SLOTS, _LEAST_SLOT_MS)
        self._window = max(round(limits.window_ms / self._slot_ms), _LEAST_SLOTS)
        self._traffic: dict[int, Traffic] = {}  # by slot, as are the times below
        self._moved = self._resized = self._slot(now_ms)
        self._overload = _FULL_LOAD  # the lowest load at which it grew
        self._grown = self._moved

    def observe(self, traffic: Traffic, now_ms: float) -> None:
        """Adds what one router has seen since its last report."""
        now = self._slot(now_ms)
        self._traffic[now] = traffic.plus(self._traffic.get(now, Traffic()))
        while (oldest := next(iter(self._traffic))) < now - _SHRINK_WINDOWS * self._window:
            del self._traffic[oldest]

    def decide(self, split: Split, now_ms: float) -> Move | None:
        """Call it about once a second, while every worker of `split` is ready."""
        now = self._slot(now_ms)
        if now - self._moved < self._window:
            return None
        recent = self._stretch(now, 1)
        move = (
            self._keep_bounds(split, recent)
            or self._change_roles(split, recent, now)
            or self._grow(split, recent, now)
            or self._shrink(split, recent, now)
        )
        if move:
            self._moved = now
            if sum(move.split) != sum(split):
                self._resized = now
        return move

    def _keep_bounds(self, split: Split, recent: _Stretch) -> Move | None:
        total = self._bounded(sum(split))
        if total == sum(split) and all(split):
            return None
        return Move(recent.best_split(total), f"the split is out of bounds; {recent}")

    def _change_roles(self, split: Split, latest: _Stretch, now: int) -> Move | None:
        """A small gain, or thin traffic, takes a longer look to be sure of."""
        for windows in (1, _GROW_WINDOWS, _SHRINK_WINDOWS):
            if now - self._moved < windows * self._window:
                break
            recent = self._stretch(now, windows)
            best, load = recent.best_split(sum(split)), recent.load(split)
            still_gains = latest.load(best) < latest.load(split)
            if load >= _CALM_LOAD and still_gains and recent.surely_gains(split, best):
                change = f"the busier side goes from {load:.0%} to {recent.load(best):.0%}"
                return Move(best, f"{recent}: {change}")
        return None

    def _grow(self, split: Split, recent: _Stretch, now: int) -> Move | None:
        """Adds workers if the best roles would not do, both now and over a longer time."""
        total, longer = sum(split), self._stretch(now, _GROW_WINDOWS)
        if now - self._resized < _GROW_WINDOWS * self._window or total >= self._limits.max_workers:
            return None
        load = min(each.load(each.best_split(total)) for each in (recent, longer))
        misses = min(recent.missed_share, longer.missed_share) > _MISSED_SHARE
        if load < (_CALM_LOAD if misses else _FULL_LOAD):
            return None
        self._overload = min(load, self._too_much(now))
        self._grown = now
        total = self._bounded(max(longer.fewest_for(_SPARE * self._overload), total + 1))
        return Move(longer.best_split(total), f"{longer}: no change of roles is enough")

    def _shrink(self, split: Split, recent: _Stretch, now: int) -> Move | None:
        """Goes to the fewest workers that would have had room to spare in each recent window."""
        slots = _SHRINK_WINDOWS * self._window
        reported = sum(slot >= now - slots for slot in self._traffic)  # idle routers report too
        if now - self._resized < slots or reported < _REPORTED_SHARE * slots:
            return None
        past = [self._stretch(now - back * self._window, 1) for back in range(_SHRINK_WINDOWS)]
        misses = any(each.missed_share > _MISSED_SHARE for each in past)
        load = _SPARE * (_CALM_LOAD if misses else self._too_much(now))
        total = self._bounded(max(each.fewest_for(load) for each in past))
        if total >= sum(split):
            return None
        best = self._stretch(now, _GROW_WINDOWS).best_split(total)
        return Move(best, f"{recent}: fewer workers stay below {load:.0%}")

    def _stretch(self, end: int, windows: int) -> _Stretch:
        slots = range(end - windows * self._window, end)
        return _Stretch([self._traffic.get(slot, Traffic()) for slot in slots], self._slot_ms)

    def _slot(self, now_ms: float) -> int:
        return int(now_ms // self._slot_ms)

    def _too_much(self, now: int) -> float:
        return self._overload if now - self._grown < _FORGET_WINDOWS * self._window else _FULL_LOAD

    def _bounded(self, total: int) -> int:
        return max(min(max(total, self._limits.min_workers), self._limits.max_workers), 2)
