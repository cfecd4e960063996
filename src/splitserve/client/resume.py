"""When a failed call is sent again. Both clients follow this rule, which does no I/O."""

import re
from typing import NamedTuple

from splitserve.core.outputs import Chunk

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0
# The statuses that gRPC, or a proxy, gives a call whose connection or stream has ended under it.
_BREAKS = ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")
# gRPC has one status for a connection that was lost and for one that was never made.
_LOST = re.compile(r"stream removed|socket closed|ping timeout|cancelling all calls", re.IGNORECASE)
_UNKNOWN_FIELD = "field 13 of "
_NEVER_MADE = "failed to connect"


class Failure(NamedTuple):
    code: str
    details: str
    trailers: dict[str, str]

    @property
    def retry_after_s(self) -> float | None:
        """Only a refusal for load or for a quota has one."""
        hint_ms = self.trailers.get("grpc-retry-pushback-ms")
        return int(hint_ms) / 1e3 if hint_ms and self.code == "RESOURCE_EXHAUSTED" else None

    @property
    def is_break(self) -> bool:
        """No router has given its verdict."""
        return self.code in _BREAKS and "x-request-id" not in self.trailers

    @property
    def wants_another_router(self) -> bool:
        return self.is_break or "x-try-another-router" in self.trailers

    @property
    def is_from_older_router(self) -> bool:
        """In a rolling upgrade, one that does not know the field of the resume token."""
        return self.code == "INVALID_ARGUMENT" and self.details.startswith(_UNKNOWN_FIELD)

    @property
    def lost_its_connection(self) -> bool:
        was_lost = _LOST.search(self.details) and _NEVER_MADE not in self.details
        return self.is_break and bool(was_lost)


class Resumption:
    """One request's calls. Until a router has had the request, no pause is made for it."""

    def __init__(
        self, routers: int, patience_s: float, deadline_s: float | None, token: str | None
    ) -> None:
        self.token = token or ""
        self.is_complete = False
        self._routers, self._patience_s, self._deadline_s = routers, patience_s, deadline_s
        self._has_begun = False
        self._can_resume = True
        self._failures = 0  # since the last chunk
        self._gives_up_s = 0.0

    def timeout_s(self, now_s: float) -> float | None:
        return None if self._deadline_s is None else max(self._deadline_s - now_s, 0)

    def note_chunk(self, chunk: Chunk) -> None:
        self.token, self.is_complete = chunk.resume_token, chunk.usage is not None
        self._can_resume = bool(self.token)  # a router of an older release gives none
        self._has_begun, self._failures = True, 0

    def pause_s(self, failure: Failure, now_s: float) -> float | None:
        """How long to wait before the next call, or None if the failure is final."""
        if not self._failures:
            self._gives_up_s = now_s + self._patience_s
        self._failures += 1
        self._has_begun |= failure.lost_its_connection
        pause_s = self._wanted_pause_s(failure) if self._can_resume else None
        if pause_s is None or now_s + pause_s >= self._gives_up_s:
            return None
        left_s = self.timeout_s(now_s)
        return pause_s if left_s is None else min(pause_s, left_s)

    def _wanted_pause_s(self, failure: Failure) -> float | None:
        if failure.retry_after_s is not None:  # a dead router's requests count for a while yet
            is_resume = self._has_begun or self.token
            return max(failure.retry_after_s, _FIRST_PAUSE_S) if is_resume else None
        if not (failure.wants_another_router or (self.token and failure.is_from_older_router)):
            return None
        # A break earns one more call, since a load balancer may have other routers behind it.
        pauses = self._failures - self._routers - failure.is_break
        if pauses < 0:
            return 0.0
        if not self._has_begun:
            return None
        return min(_FIRST_PAUSE_S * 2.0 ** min(pauses, 16), _LONGEST_PAUSE_S)
