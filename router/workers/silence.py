"""How long a worker has owed this router a message.

It counts the router's own ticks, not the clock, so a stall of the router is not blamed on a worker.
"""

from splitserve.core.stall_watchdog import FATAL_TIMEOUTS, TICK_S

OVERDUE_SHARE = 1 / 3  # of the liveness timeout: a worker that is silent so long is probably lost


class Silence:
    __slots__ = ("_excused_s", "_heard_s", "blamed_s", "owed_s")

    def __init__(self) -> None:
        self.owed_s = 0.0
        self.blamed_s = 0.0  # of that, what is taken for the worker's fault
        self._heard_s = 0.0
        self._excused_s = 0.0

    def tick(self, heard_s: float, report_s: float, is_needed: bool, hears_others: bool) -> bool:
        """Whether to ask for a report. One that reports seldom owes none until it `is_needed`.

        While no other worker is heard, the fault may be the router's own, and the streams have
        nowhere better to go. So only a tenth of that silence is blamed.
        """
        if heard_s != self._heard_s:
            self._heard_s, self.owed_s, self.blamed_s = heard_s, 0, 0
            self._excused_s = report_s if report_s > TICK_S else 0
            return False
        if self._excused_s > 0 and not is_needed:
            self._excused_s -= TICK_S
            return False
        asks = report_s > TICK_S and not self.owed_s
        self._excused_s = 0
        self.owed_s += TICK_S
        self.blamed_s += TICK_S if hears_others else TICK_S / FATAL_TIMEOUTS
        return asks
