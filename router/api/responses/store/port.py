"""What a store of responses does. It sees only bytes, and every key begins with a tenant."""

import enum
from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self

from splitserve.config import Config

OVERHEAD_BYTES = 512  # that a record counts for, beside its content


class State(enum.StrEnum):
    MISSING = enum.auto()
    RUNNING = enum.auto()  # in the background
    ABANDONED = enum.auto()  # it was running, but its router has stopped saying so
    DONE = enum.auto()
    CANCELLED = enum.auto()
    DELETED = enum.auto()  # only this mark is left, so that no late write brings it back


class Key(NamedTuple):
    tenant: str
    response_id: str


class Record(NamedTuple):
    """It holds only its own turn, so a conversation takes room in proportion to its length."""

    parent_id: str  # empty in a conversation's first turn
    response: bytes
    input: bytes
    output: bytes

    @property
    def size(self) -> int:
        return OVERHEAD_BYTES + len(self.response) + len(self.input) + len(self.output)


class Found(NamedTuple):
    response_id: str
    state: State
    content: bytes  # empty if it is missing or deleted


class Limits(NamedTuple):
    ttl_s: float
    silence_s: float  # after which a running response counts as abandoned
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

    async def put(self, key: Key, record: Record, state: State) -> State:
        """Writes it, unless it is there and no longer running. Returns its state afterwards.

        Its ancestors then last as long as it does. To make room, the tenant that is over its limit,
        or else the one that holds most, loses what it has left unused longest.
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

    async def renew(self, keys: Sequence[Key]) -> list[State]:
        """Says that this router is still running these. Returns the state of each."""

    async def close(self) -> None: ...
