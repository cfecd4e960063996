"""Whether a worker whose connection was lost is dead, or only missing."""

import time
from typing import Literal

REFUSED_S = 10.0  # a cut can look like a closed port, so only so long a refusal shows a death


class Fate:
    """What became of one boot of a worker. A lost connection alone does not show a death.

    Even "dead" is taken back if that boot answers again.
    """

    def __init__(self, worker_id: str, boot_id: str) -> None:
        self.worker_id = worker_id
        self.state: Literal["alive", "missing", "dead"] = "alive"
        self.lost_s = 0.0  # or when it last said that it was stalled
        self._boot_id = boot_id
        self._refused_since_s: float | None = None

    def note_loss(self) -> None:
        self.state, self.lost_s = "missing", time.monotonic()

    def note_answer(self, boot_id: str, is_stalled: bool) -> None:
        """Its address has answered. A stalled worker stays missing, as it may yet end itself."""
        self._refused_since_s = None
        if self.state == "alive":
            return
        self.lost_s = time.monotonic()
        if boot_id != self._boot_id:
            self.state = "dead"
        else:
            self.state = "missing" if is_stalled else "alive"

    def note_refusal(self) -> None:
        now_s = time.monotonic()
        self._refused_since_s = self._refused_since_s or now_s
        if now_s - self._refused_since_s >= REFUSED_S:
            self.note_gone()

    def note_silence(self) -> None:
        self._refused_since_s = None

    def note_gone(self) -> None:
        if self.state == "missing":
            self.state = "dead"
