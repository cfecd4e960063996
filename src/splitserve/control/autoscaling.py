"""Runs the autoscaler's rule on the real clock, and logs its moves."""

import logging
import time

from splitserve.config import Config
from splitserve.config.roles import Counts, describe_counts
from splitserve.control.scaling import Autoscaler, Move, ScalingLimits, Split
from splitserve.core.traffic import Traffic
from splitserve.v1.controller_pb2 import AutoscalerMove

logger = logging.getLogger(__name__)
_SHUN_WINDOWS = 360


class Autoscaling:
    def __init__(self, config: Config) -> None:
        self.last_move: AutoscalerMove | None = None
        self._is_dry = config.autoscale_mode == "dry_run"
        least, most = config.worker_bounds
        window_ms = config.autoscale_window_s * 1e3
        self._limits = ScalingLimits(min_workers=least, max_workers=most, window_ms=window_ms)
        self.start_afresh()

    def start_afresh(self) -> None:
        self._rule = Autoscaler(self._limits, _clock_ms())
        self._shunned = Split(0, 0), 0.0  # and until when

    def observe(self, traffic: Traffic) -> None:
        self._rule.observe(traffic, _clock_ms())

    def decide(self, counts: Counts) -> Move | None:
        split, limits = Split(counts["prefill"], counts["decode"]), self._limits
        if not (all(split) and limits.min_workers <= sum(split) <= limits.max_workers):
            return None  # an operator has left the bounds, as one may in a dry run
        move, (shunned, until_ms) = self._rule.decide(split, _clock_ms()), self._shunned
        is_shunned = move and any(
            new >= failed > now for new, failed, now in zip(move.split, shunned, split, strict=True)
        )
        return None if is_shunned and _clock_ms() < until_ms else move

    def shun(self, counts: Counts) -> None:
        """A worker was drained for one that then failed to start, and each try would cost one."""
        until_ms = _clock_ms() + _SHUN_WINDOWS * self._limits.window_ms
        self._shunned = Split(counts["prefill"], counts["decode"]), until_ms

    def note(self, counts: Counts, move: Move) -> None:
        """That it has been made, or in a dry run would have been."""
        self.last_move = AutoscalerMove(
            **move.split._asdict(), reason=move.reason, unix_s=time.time()
        )
        logger.info(
            "the autoscaler %s from %s to %s: %s",
            "would move" if self._is_dry else "moves",
            describe_counts(counts),
            describe_counts(moved(counts, move)),
            move.reason,
        )


def moved(counts: Counts, move: Move) -> Counts:
    return counts | {"prefill": move.split.prefill, "decode": move.split.decode}


def _clock_ms() -> float:
    return time.monotonic() * 1e3
