"""The budget for resuming, so that a request that crashes or hangs workers cannot end them all.

Only a worker's death counts against a request. A worker that is missing may prove to be dead,
so an answer that could already have spent its budget waits for news before it risks another.
"""

import asyncio
import contextlib
import hashlib
import time
from array import array
from collections.abc import Iterable

from splitserve.errors import UnavailableError
from splitserve.router.booking import Booking
from splitserve.router.fate import REFUSED_S, Fate
from splitserve.router.fleet import Fleet
from splitserve.router.link import Link
from splitserve.router.validation import ValidRequest
from splitserve.standstill import FATAL_TIMEOUTS

_MAX_STRIKES, _MAX_LOSSES = 3, 10
_CLEARING_TOKENS = 8  # after a loss, so many show that this answer was not its cause
_QUIET_S = 1.0  # a worker that fell silent so long before a try was not harmed by it
_BAN_S, _MAX_BANS = 600, 1024


class Suspects:
    """Prompts that may have ended workers. Or each retry by a client would have a new budget."""

    def __init__(self, fleet: Fleet) -> None:
        # A crash takes the innocent along, so those on their last try take it one at a time.
        self.last_try = asyncio.Lock()
        self._fleet = fleet
        self._records: dict[bytes, tuple[float, list[Fate]]] = {}  # until when; oldest first

    def add(self, request: ValidRequest, lost: list[Fate]) -> None:
        self._records.pop(key := _key(request), None)
        self._records[key] = time.monotonic() + _BAN_S, lost
        if len(self._records) > _MAX_BANS:
            del self._records[next(iter(self._records))]

    def remove(self, request: ValidRequest) -> None:
        self._records.pop(_key(request), None)

    def lost_to(self, request: ValidRequest) -> list[Fate]:
        """The dead and missing workers of its prompt, if they are enough to spend a budget."""
        if not self._records:
            return []
        until_s, fates = self._records.get(_key(request), (0, []))
        lost = _lost(fates)
        return lost if len(lost) >= _MAX_STRIKES and until_s > time.monotonic() else []

    def check(self, request: ValidRequest) -> None:
        if _deaths(self.lost_to(request)) >= _MAX_STRIKES:
            raise UnavailableError(f"this prompt lost {_MAX_STRIKES} workers a short while ago")

    async def await_news(self, fates: list[Fate]) -> bool:
        """False at once if none is due: by then a worker that hung would have been ended."""
        if self._fleet.closed:
            raise UnavailableError("the router is shutting down")
        patience_s = FATAL_TIMEOUTS * self._fleet.timeout_s + 2 * REFUSED_S
        ends_s = (fate.lost_s + patience_s for fate in fates if fate.state == "missing")
        if (left_s := max(ends_s, default=0) - time.monotonic()) <= 0:
            return False
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left_s):
                await self._fleet.next_change()
        return True


class Retries:
    """Those of one answer. A strike is a dead or missing worker that no progress has followed."""

    def __init__(self, request: ValidRequest) -> None:
        self.may_hand_off = True
        self._request = request
        self._fates: list[Fate] = []  # of the workers that it has lost
        self._recent: list[Fate] = []  # those since its last progress
        self._exposed: list[Fate] = []  # to tries that were lost before their first token
        self._errors: list[str] = []  # since its last progress, on workers that may live on
        self._tokens = 0
        self._began_s = 0.0
        self._turn: asyncio.Lock | None = None
        self._listed_in: Suspects | None = None

    @property
    def is_suspect(self) -> bool:
        return bool(_lost(self._recent))

    def note_loss(self, booking: Booking, link: Link, cause: str) -> None:
        """A decode worker computes what its source does not, so one prompt can crash both."""
        self._tokens = 0
        if link.alive or link.has_failed:
            self._errors.append(f"{link.info.id} {cause}")
        if not booking.started:
            self.may_hand_off = False
            self._exposed += self._reached(booking.decode, booking.computer)
        self._strike(self._reached(link))

    def note_token(self, is_last: bool) -> None:
        self._tokens += 1
        if self._tokens == 1:
            self.may_hand_off, self._exposed = True, []
        if self._tokens == _CLEARING_TOKENS or is_last:
            self._recent, self._errors = [], []
            self.end_try()
            if self._listed_in:
                self._listed_in.remove(self._request)
                self._listed_in = None

    async def begin_try(self, suspects: Suspects, is_first: bool) -> None:
        if is_first:
            self._strike(suspects.lost_to(self._request))
        while (at_stake := self._check_budget(suspects)) and await suspects.await_news(at_stake):
            pass
        if len(_lost(self._recent)) >= _MAX_STRIKES - 1:
            await suspects.last_try.acquire()
            self._turn = suspects.last_try
            if len(_lost(self._recent)) < _MAX_STRIKES - 1:  # a worker came back meanwhile
                self.end_try()
        self._began_s = time.monotonic()

    def end_try(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None

    def _check_budget(self, suspects: Suspects) -> list[Fate]:
        """Raises if it is spent. Gives the workers whose deaths would spend it, if any."""
        self._strike(self._exposed)
        strikes, losses = _lost(self._recent), _lost(self._fates)
        if len(strikes) >= _MAX_STRIKES:
            suspects.add(self._request, strikes)
            self._listed_in = suspects
        if len(self._errors) >= _MAX_LOSSES:
            raise _given_up(dict.fromkeys(self._errors))
        if _deaths(strikes) >= _MAX_STRIKES or _deaths(losses) >= _MAX_LOSSES:
            raise _given_up(f"{fate.worker_id} was lost" for fate in losses)
        if len(strikes) > _MAX_LOSSES:  # nothing ends a frozen worker that has no controller
            raise _given_up(f"{fate.worker_id} fell silent" for fate in strikes)
        if len(strikes) >= _MAX_STRIKES:
            return strikes
        return losses if len(losses) >= _MAX_LOSSES else []

    def _reached(self, *links: Link) -> list[Fate]:
        return [link.fate for link in links if link.heard_s > self._began_s - _QUIET_S]

    def _strike(self, fates: list[Fate]) -> None:
        self._recent = _lost([*self._recent, *fates])
        self._fates = _lost([*self._fates, *fates])


def _lost(fates: list[Fate]) -> list[Fate]:
    return [fate for fate in dict.fromkeys(fates) if fate.state != "alive"]


def _deaths(fates: list[Fate]) -> int:
    return sum(fate.state == "dead" for fate in fates)


def _given_up(causes: Iterable[str]) -> UnavailableError:
    return UnavailableError(f"the request was given up: {'; '.join(causes)}")


def _key(request: ValidRequest) -> bytes:
    tenant = request.ticket.tenancy.name.encode()
    return hashlib.sha256(tenant + b" " + array("i", request.prompt_ids).tobytes()).digest()
