"""What a store of responses does. It sees only bytes, and every key begins with a tenant."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

from splitserve.config import Config

OVERHEAD_BYTES = 512  # that a record counts for, beside its content
ENTRY_BYTES = 64  # and an entry of its log
BEAT_S = 0.2  # between a router's writes for its running responses
BATCH_BYTES = 1 << 20  # a call that moves the logs of several responses stops once it has more


class State(enum.StrEnum):
    MISSING = enum.auto()
    RUNNING = enum.auto()  # in the background
    DONE = enum.auto()
    CANCELLED = enum.auto()
    DELETED = enum.auto()  # only this mark is left, so that no late write brings it back
    FENCED = enum.auto()  # said only to a writer: another has taken the response over


class Key(NamedTuple):
    tenant: str
    response_id: str


class Record(NamedTuple):
    """It holds only its own turn, so a conversation takes room in proportion to its length."""

    parent_id: str  # empty in a conversation's first turn
    response: bytes
    input: bytes
    output: bytes
    request: bytes = b""  # while it runs, for the router that may adopt it

    @property
    def size(self) -> int:
        return OVERHEAD_BYTES + sum(map(len, self[1:]))


class Progress(NamedTuple):
    """How far a writer has come. Only a background response has a checkpoint and a log."""

    fence: int = 0  # each later writer has a higher one, and the store refuses a lower
    checkpoint: bytes = b""  # from which another router can go on after the last entry
    start: int = 0  # the place in the log of the first of these entries
    entries: Sequence[bytes] = ()

    @property
    def size(self) -> int:
        return sum(ENTRY_BYTES + len(entry) for entry in self.entries)


class Orphan(NamedTuple):
    """A running response whose lease had ended, with its whole log and its new fence."""

    key: Key
    record: Record
    progress: Progress


class Page(NamedTuple):
    state: State
    length: int  # of the whole log
    entries: list[bytes]


class Found(NamedTuple):
    response_id: str
    state: State
    content: bytes  # empty if it is missing or deleted


class Limits(NamedTuple):
    ttl_s: float
    lease_s: float  # for which a running response stays its router's after each write
    tenant_bytes: int
    total_bytes: int
    read_bytes: int  # a read of several turns stops once it has more
    read_turns: int = 16_384

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(
            config.response_ttl_s,
            config.response_silence_s,
            round(config.response_tenant_mib * 2**20),
            round(config.response_store_mib * 2**20),
            config.max_request_bytes,
        )


class Store(Protocol):
    """Any call may raise UnavailableError, and none waits for long."""

    is_shared: bool  # so that another router can adopt a response

    async def put(self, key: Key, record: Record, state: State, progress: Progress) -> State:
        """Writes it with its whole log, and returns its state afterwards.

        Nothing replaces a cancellation or a deletion, and only an end replaces an end.
        Its ancestors then last as long as it does. To make room, the tenant that is over its limit,
        or else the one that holds most, loses what it has left unused longest.
        A running response that is lost so counts as deleted, or its router would write it again.
        """

    async def get(self, key: Key) -> Found:
        """With the record's response."""

    async def chain(self, key: Key) -> list[Found]:
        """Its turn and its ancestors', the newest first, as far as the first that is gone.

        A turn is its input and then its output. They all begin their time anew, so that none
        expires under the turn that will follow.
        """

    async def turns(
        self, tenant: str, response_ids: Sequence[str], with_input: bool
    ) -> list[Found]:
        """Those responses' own turns, whose time also begins anew."""

    async def cancel(self, key: Key) -> Found:
        """Cancels it if it is running, and then is like `get`."""

    async def delete(self, key: Key) -> bool:
        """Returns whether it was there."""

    async def renew(self, running: Mapping[Key, Progress]) -> list[State]:
        """Renews each one's lease and adds to its log. Returns the state of each.

        It is MISSING also if the store has lost earlier writes. `put` must then repeat them.
        """

    async def read_logs(self, places: Sequence[tuple[Key, int]]) -> list[Page]:
        """The entries from each place on. A page may stop short of its log's end."""

    async def release(self, key: Key, fence: int) -> None:
        """Ends the lease at once."""

    async def adopt(self, most: int, *, only_released: bool) -> list[Orphan]:
        """Leases running responses whose leases have ended."""

    async def close(self) -> None: ...
