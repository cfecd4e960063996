"""Runs the autoscaler's rule on the real clock, and makes its moves as far as the hardware lets."""

import asyncio
import logging
import time
from collections import Counter

import ray

from splitserve.config import Config, Role
from splitserve.control.backend import WorkerBackend
from splitserve.control.scaling import Autoscaler, Move, ScalingLimits, Split
from splitserve.core.errors import InvalidRequestError, SplitserveError
from splitserve.core.roles import Counts, count_roles, describe_counts
from splitserve.core.traffic import Traffic
from splitserve.v1.controller_pb2 import AutoscalerMove

logger = logging.getLogger(__name__)
_DECIDE_S = 1
_AVOID_WINDOWS = 360  # for which a split that failed to start is not tried again


class Autoscaling:
    def __init__(self, config: Config, backend: WorkerBackend) -> None:
        self.last_move: AutoscalerMove | None = None
        # The roles of the workers that the last move added, until those are known to have started.
        self.added = Counter[Role]()
        self._traded = Counter[Role]()  # the roles of the workers that were drained for them
        self._config, self._backend = config, backend
        least, most = config.worker_bounds
        window_ms = config.autoscale_window_s * 1e3
        self._limits = ScalingLimits(min_workers=least, max_workers=most, window_ms=window_ms)
        self.start_afresh()

    def start_afresh(self) -> None:
        self._rule = Autoscaler(self._limits, _clock_ms())
        self._failed_split = Split(0, 0)
        self._avoid_until_ms = 0.0

    def observe(self, traffic: Traffic) -> None:
        self._rule.observe(traffic, _clock_ms())

    async def run(self, scaling: asyncio.Lock) -> None:
        """It holds `scaling` whenever it may change the counts."""
        backend = self._backend
        await backend.supervisor.until(lambda: backend.is_settled)
        self.start_afresh()  # or the start-up would count as a time of no traffic
        while True:
            await asyncio.sleep(_DECIDE_S)
            async with scaling:
                counts = count_roles(backend.roles.values())
                try:
                    if backend.is_settled:
                        self.added.clear()
                        if move := self._decide(counts):
                            await self._make(move, counts)
                    else:
                        await self._give_up_failed(counts)
                except (SplitserveError, ray.exceptions.RayError) as error:
                    logger.warning("the autoscaler's move is not made: %s", error)

    def _decide(self, counts: Counts) -> Move | None:
        split = Split(counts["prefill"], counts["decode"])
        if not (all(split) and self._limits.min_workers <= sum(split) <= self._limits.max_workers):
            return None  # an operator has left the bounds, as one may in a dry run
        move = self._rule.decide(split, _clock_ms())
        if move and _clock_ms() < self._avoid_until_ms:
            sides = zip(move.split, self._failed_split, split, strict=True)
            if any(new >= failed > now for new, failed, now in sides):
                return None
        return move

    async def _make(self, move: Move, counts: Counts) -> None:
        backend, before = self._backend, self._backend.roles
        split = await self._within_hardware(move.split, counts)
        moved = _with_split(counts, split)
        is_dry_run = self._config.autoscale_mode == "dry_run"
        if not is_dry_run:
            if problem := self._config.counts_refusal(moved):
                raise InvalidRequestError(problem)
            await backend.scale(moved)
            after = backend.roles
            self.added = Counter(after[worker] for worker in after if worker not in before)
            self._traded = Counter(before[worker] for worker in before if worker not in after)
        self.last_move = AutoscalerMove(**split._asdict(), reason=move.reason, unix_s=time.time())
        logger.info(
            "the autoscaler %s from %s to %s: %s",
            "would move" if is_dry_run else "moves",
            describe_counts(counts),
            describe_counts(moved),
            move.reason,
        )
        backend.supervisor.announce()

    async def _within_hardware(self, split: Split, counts: Counts) -> Split:
        """Takes added workers off the side that gains more ranks, until the rest have room."""
        now = Split(counts["prefill"], counts["decode"])
        while lack := await self._backend.refusal(_with_split(counts, split)):
            if sum(split) <= sum(now):  # it trades a worker for a larger one
                raise InvalidRequestError(lack)
            prefill_ranks = (split.prefill - now.prefill) * self._config.ranks("prefill")
            decode_ranks = (split.decode - now.decode) * self._config.ranks("decode")
            if prefill_ranks > decode_ranks:
                split = Split(split.prefill - 1, split.decode)
            else:
                split = Split(split.prefill, split.decode - 1)
            if split == now:
                raise InvalidRequestError(lack)
        return split

    async def _give_up_failed(self, counts: Counts) -> None:
        """Drops added workers that cannot start, and brings back those traded for them.

        Otherwise the workers would never settle, and no role could change again.
        """
        roles = self._backend.roles
        failed = sorted(w for w in self._backend.problems if roles.get(w) in self.added)
        lost = self.added & Counter(roles[worker] for worker in failed)
        if not lost:
            return
        logger.warning("the autoscaler gives up %s", ", ".join(failed))
        back = Counter(list(self._traded.elements())[: lost.total()])
        await self._backend.scale({r: count - lost[r] + back[r] for r, count in counts.items()})
        self.added -= lost
        self._traded -= back
        if back:  # each further try would drain a worker for nothing
            self._failed_split = Split(counts["prefill"], counts["decode"])
            self._avoid_until_ms = _clock_ms() + _AVOID_WINDOWS * self._limits.window_ms


def _with_split(counts: Counts, split: Split) -> Counts:
    return counts | {"prefill": split.prefill, "decode": split.decode}


def _clock_ms() -> float:
    return time.monotonic() * 1e3
