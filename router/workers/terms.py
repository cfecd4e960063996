"""What a router asks of all its workers, so that their messages stay within its means."""

from typing import NamedTuple

from splitserve.core.stall_watchdog import TICK_S

_REPORTS_PER_S = 256  # at most, from all workers together


class Terms(NamedTuple):
    report_s: float = TICK_S
    hold_ms: int = 0


DEFAULT_TERMS = Terms()  # that a worker keeps to until it is told others


def report_interval_s(workers: int) -> float:
    """It only doubles or halves, since each change is told to every worker."""
    report_s = TICK_S
    while workers > _REPORTS_PER_S * report_s:
        report_s *= 2
    return report_s
