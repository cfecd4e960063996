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

from splitserve.core.errors import RouterUnavailableError, UnavailableError
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS
from splitserve.router.admission.request import Subrequest
from splitserve.router.routing.assignment import Assignment
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.fate import REFUSED_S, Fate
from splitserve.router.workers.registry import WorkerRegistry

_MAX_STRIKES, _MAX_LOSSES = 3, 10
_MAX_FRUITLESS = 100  # tries in a row that bring no token: far more than a bad network costs
_CLEARING_TOKENS = 8  # after a loss, so many show that this answer was not its cause
_QUIET_S = 1.0  # a worker that fell silent so long before a try was not harmed by it
_BAN_S, _MAX_BANS = 600, 1024


class Suspects:
    """Prompts that may have ended workers, kept so that a client's retry gets no new budget."""

    def __init__(self, registry: WorkerRegistry) -> None:
        # A crash takes the innocent along, so those on their last try take it one at a time.
        self.last_try = asyncio.Lock()
        self._registry = registry
        self._records: dict[bytes, tuple[float, list[Fate]]] = {}  # until when; oldest first

    def add(self, request: Subrequest, lost: list[Fate]) -> None:
        key = _key(request)
        self._records.pop(key, None)
        self._records[key] = time.monotonic() + _BAN_S, lost
        if len(self._records) > _MAX_BANS:
            del self._records[next(iter(self._records))]

    def remove(self, request: Subrequest) -> None:
        self._records.pop(_key(request), None)

    def lost_to(self, request: Subrequest) -> list[Fate]:
        """The dead and missing workers of its prompt, if they are enough to spend a budget."""
        if not self._records:
            return []
        until_s, fates = self._records.get(_key(request), (0, []))
        lost = _lost(fates)
        return lost if len(lost) >= _MAX_STRIKES and until_s > time.monotonic() else []

    def check(self, request: Subrequest) -> None:
        if _deaths(self.lost_to(request)) >= _MAX_STRIKES:
            raise UnavailableError(f"this prompt lost {_MAX_STRIKES} workers a short while ago")

    def patience_s(self, fates: list[Fate]) -> float:
        """For how long news is still due. After that, a worker that hung would have been ended."""
        longest_s = FATAL_TIMEOUTS * self._registry.timeout_s + 2 * REFUSED_S
        now_s = time.monotonic()
        left_s = [fate.lost_s + longest_s - now_s for fate in fates if fate.state == "missing"]
        return max([0, *left_s])

    async def await_news(self, timeout_s: float) -> None:
        if self._registry.closed:
            raise RouterUnavailableError("the router is shutting down")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._registry.next_change()


class Retries:
    """One answer's tries. A strike is a dead or missing worker that no progress has followed."""

    def __init__(self, request: Subrequest) -> None:
        self.may_hand_off = True
        self._request = request
        self._fates: list[Fate] = []  # of the workers that it has lost
        self._recent: list[Fate] = []  # those since its last progress
        self._exposed: list[Fate] = []  # to tries that were lost before their first token
        self._errors: list[str] = []  # since its last progress, on workers that may live on
        self._tokens = 0
        self._fruitless = 0  # tries lost since its last token
        self._began_s = 0.0
        self._turn: asyncio.Lock | None = None
        self._suspects: Suspects | None = None  # from its first try on
        self._is_listed = False

    @property
    def is_suspect(self) -> bool:
        return bool(_lost(self._recent))

    def note_loss(self, assignment: Assignment, connection: WorkerConnection, cause: str) -> None:
        """A decode worker computes what its source does not, so one prompt can crash both."""
        self._tokens = 0
        self._fruitless += 1
        if connection.alive or connection.has_failed:
            self._errors.append(f"{connection.info.id} {cause}")
        if not assignment.started:
            self.may_hand_off = False
            self._exposed += self._reached(assignment.decode, assignment.computer)
        self._strike(self._reached(connection))
        self._list_if_spent()  # before `end_try` lets the next one with this prompt go

    def note_tokens(self, count: int, is_last: bool) -> None:
        before = self._tokens
        self._tokens += count
        if not before:
            self.may_hand_off = True
            self._exposed = []
            self._fruitless = 0
        if before < _CLEARING_TOKENS <= self._tokens or is_last:
            self._recent, self._errors = [], []
            self.end_try()
            if self._suspects and self._is_listed:
                self._suspects.remove(self._request)
                self._is_listed = False

    async def begin_try(self, suspects: Suspects, is_first: bool) -> None:
        self._suspects = suspects
        if is_first:
            self._strike(suspects.lost_to(self._request))
        try:
            await self._await_turn(suspects)
        except BaseException:
            self.end_try()
            raise
        self._began_s = time.monotonic()

    def end_try(self) -> None:
        if self._turn:
            self._turn.release()
            self._turn = None

    async def _await_turn(self, suspects: Suspects) -> None:
        """Any wait may change what is known of the workers, so all is checked again after each."""
        while True:
            if patience_s := suspects.patience_s(self._check_budget()):
                self.end_try()
                await suspects.await_news(patience_s)
            elif len(_lost(self._recent)) < _MAX_STRIKES - 1:
                self.end_try()
                return
            elif self._turn:
                return
            else:
                await suspects.last_try.acquire()
                self._turn = suspects.last_try
                self._strike(suspects.lost_to(self._request))

    def _list_if_spent(self) -> None:
        if self._suspects and len(strikes := _lost(self._recent)) >= _MAX_STRIKES:
            self._suspects.add(self._request, strikes)
            self._is_listed = True

    def _check_budget(self) -> list[Fate]:
        """Raises if it is spent. Gives the workers whose deaths would spend it, if any."""
        self._strike(self._exposed)
        self._list_if_spent()
        strikes, losses = _lost(self._recent), _lost(self._fates)
        if self._fruitless >= _MAX_FRUITLESS:
            raise _given_up([f"{_MAX_FRUITLESS} tries in a row were lost before any token"])
        if len(self._errors) >= _MAX_LOSSES:
            raise _given_up(dict.fromkeys(self._errors))
        if _deaths(strikes) >= _MAX_STRIKES or _deaths(losses) >= _MAX_LOSSES:
            raise _given_up(f"{fate.worker_id} was lost" for fate in losses)
        if len(strikes) > _MAX_LOSSES:  # nothing ends a frozen worker that has no controller
            raise _given_up(f"{fate.worker_id} fell silent" for fate in strikes)
        if len(strikes) >= _MAX_STRIKES:
            return strikes
        return losses if len(losses) >= _MAX_LOSSES else []

    def _reached(self, *connections: WorkerConnection) -> list[Fate]:
        return [each.fate for each in connections if each.due_s > self._began_s - _QUIET_S]

    def _strike(self, fates: list[Fate]) -> None:
        self._recent = _lost([*self._recent, *fates])
        self._fates = _lost([*self._fates, *fates])


def _lost(fates: list[Fate]) -> list[Fate]:
    return [fate for fate in dict.fromkeys(fates) if fate.state != "alive"]


def _deaths(fates: list[Fate]) -> int:
    return sum(fate.state == "dead" for fate in fates)


def _given_up(causes: Iterable[str]) -> UnavailableError:
    return UnavailableError(f"the request was given up: {'; '.join(causes)}")


def _key(request: Subrequest) -> bytes:
    tenant = request.context.tenancy.name.encode()
    return hashlib.sha256(tenant + b" " + array("i", request.prompt_ids).tobytes()).digest()
