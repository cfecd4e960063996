"""When shadow copies give way. Each limit lies below the one at which real requests suffer."""

from typing import NamedTuple

MAX_ANSWERS = 256  # of one router's open copies
_LOOP_SHARE = 0.5  # the pacer begins to hold real streams at 0.6
_QUEUE_SHARE = 0.5
_STANDING_QUEUE_S = 1.0  # a shorter one is only a burst


class Pressure(NamedTuple):
    loop_share: float = 0  # of the time that the router's event loop is busy
    queue_share: float = 0  # of max_queued_requests
    canary_queue_s: float = 0  # for which every canary that generates has had requests waiting


def may_start(pressure: Pressure, answers: int, open_answers: int, slots: float) -> bool:
    """`slots` are those on the canaries that no other router has taken."""
    return not to_drop(pressure, 1) and open_answers + answers <= min(slots, MAX_ANSWERS)


def to_drop(pressure: Pressure, copies: int) -> int:
    """A loaded canary harms only copies, so it sheds them one by one until it keeps up."""
    if pressure.loop_share >= _LOOP_SHARE or pressure.queue_share >= _QUEUE_SHARE:
        return copies
    return min(copies, 1) if pressure.canary_queue_s >= _STANDING_QUEUE_S else 0
