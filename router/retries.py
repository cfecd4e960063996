"""The budget for resuming, so that a request that crashes workers cannot crash them all."""

import asyncio
import hashlib
import time
from array import array

from splitserve.errors import UnavailableError
from splitserve.router.booking import Booking
from splitserve.router.link import Link
from splitserve.router.validation import ValidRequest

_MAX_STRIKES, _MAX_LOSSES = 3, 10
_CLEARING_TOKENS = 8  # after a loss, so many show that this answer was not its cause
_BAN_S, _MAX_BANS = 600, 1024


class Suspects:
    """A crash takes the innocent along, so those on their last try take it one at a time."""

    def __init__(self) -> None:
        self.last_try = asyncio.Lock()
        self._banned_until_s: dict[bytes, float] = {}  # oldest first

    def ban(self, request: ValidRequest) -> None:
        """Or each of its client's retries would have a budget of its own."""
        self._banned_until_s.pop(key := _key(request), None)
        self._banned_until_s[key] = time.monotonic() + _BAN_S
        if len(self._banned_until_s) > _MAX_BANS:
            del self._banned_until_s[next(iter(self._banned_until_s))]

    def check(self, request: ValidRequest) -> None:
        if self._banned_until_s and self._banned_until_s.get(_key(request), 0) > time.monotonic():
            raise UnavailableError(f"this prompt lost {_MAX_STRIKES} workers a short while ago")


class Retries:
    """Those of one answer. A strike is a loss that no progress has followed."""

    def __init__(self) -> None:
        self.causes: list[str] = []
        self.may_hand_off = True
        self._strikes = self._tokens = 0
        self._exposed: set[Link] = set()  # to tries that were lost before their first token
        self._turn: asyncio.Lock | None = None

    @property
    def is_suspect(self) -> bool:
        return bool(self._strikes)

    def note_loss(self, booking: Booking, link: Link, cause: str) -> None:
        """A decode worker computes what its source does not, so one prompt can crash both."""
        if not booking.started:
            self.may_hand_off = False
            self._exposed |= {booking.decode, booking.computer}
        self._strike(link, cause)

    def note_token(self) -> None:
        self._tokens += 1
        if self._tokens == 1:
            self.may_hand_off, self._exposed = True, set()
        if self._tokens == _CLEARING_TOKENS:
            self._strikes = 0
            self.end_try()

    async def begin_try(self, request: ValidRequest, suspects: Suspects) -> None:
        for link in [
            link for link in self._exposed if not link.alive and link.report.state != "draining"
        ]:
            self._strike(link, "was lost")
        if self._strikes >= _MAX_STRIKES:
            suspects.ban(request)
        if self._strikes >= _MAX_STRIKES or len(self.causes) >= _MAX_LOSSES:
            raise UnavailableError(f"the request was given up: {'; '.join(self.causes)}")
        if self._strikes == _MAX_STRIKES - 1:
            await suspects.last_try.acquire()
            self._turn = suspects.last_try

    def end_try(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None

    def _strike(self, link: Link, cause: str) -> None:
        self._exposed.discard(link)
        self.causes.append(f"{link.info.id} {cause}")
        self._strikes, self._tokens = self._strikes + 1, 0


def _key(request: ValidRequest) -> bytes:
    tenant = request.ticket.tenancy.name.encode()
    return hashlib.sha256(tenant + b" " + array("i", request.prompt_ids).tobytes()).digest()
