"""The store of a router that has no Redis."""

import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from splitserve.router.api.responses.store.port import (
    BATCH_BYTES,
    Found,
    Key,
    Limits,
    Orphan,
    Page,
    Progress,
    Record,
    State,
)

_EMPTY = Record("", b"", b"", b"")


@dataclass(slots=True)
class _Entry:
    record: Record
    state: State
    expires_s: float
    fence: int = 0
    size: int = 0
    log: list[bytes] = field(default_factory=list)


class MemoryStore:
    """It ends with its only router, so it keeps no leases and no checkpoints."""

    is_shared = False

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        # By tenant, the soonest to expire first.
        self._entries = defaultdict[str, OrderedDict[str, _Entry]](OrderedDict)
        self._bytes = Counter[str]()

    async def put(self, key: Key, record: Record, state: State, progress: Progress) -> State:
        before = self._find(key)
        if before.fence > progress.fence:
            return State.FENCED
        if before.state not in (State.MISSING, State.RUNNING, state):
            return before.state
        if record.size + progress.size > min(self._limits.tenant_bytes, self._limits.total_bytes):
            return State.MISSING
        for ancestor_id in self._lineage(Key(key.tenant, record.parent_id)):
            self._touch(Key(key.tenant, ancestor_id))
        self._write(key, record, state)
        self._extend(key, progress)
        self._make_room(key.tenant)
        return self._find(key).state

    async def get(self, key: Key) -> Found:
        entry = self._find(key)
        return Found(key.response_id, entry.state, entry.record.response)

    async def chain(self, key: Key) -> list[Found]:
        return self._read_turns(key.tenant, self._lineage(key), with_input=True)

    async def turns(
        self, tenant: str, response_ids: Sequence[str], with_input: bool
    ) -> list[Found]:
        return self._read_turns(tenant, response_ids, with_input)

    async def cancel(self, key: Key) -> Found:
        if (entry := self._find(key)).state == State.RUNNING:
            entry.state = State.CANCELLED
        return await self.get(key)

    async def delete(self, key: Key) -> bool:
        if self._find(key).state in (State.MISSING, State.DELETED):
            return False
        self._write(key, _EMPTY, State.DELETED)
        return True

    async def renew(self, running: Mapping[Key, Progress]) -> list[State]:
        for key, progress in running.items():
            if self._find(key).state == State.RUNNING:
                self._touch(key)
                self._extend(key, progress)
        for tenant in {key.tenant for key, progress in running.items() if progress.entries}:
            self._make_room(tenant)
        return [self._find(key).state for key in running]

    async def read_logs(self, places: Sequence[tuple[Key, int]]) -> list[Page]:
        pages, size = [], 0
        for key, start in places:
            entry, end = self._find(key), start
            while end < len(entry.log) and size <= BATCH_BYTES:
                size += len(entry.log[end])
                end += 1
            pages.append(Page(entry.state, len(entry.log), entry.log[start:end]))
        return pages

    async def release(self, key: Key, fence: int) -> None:
        pass

    async def adopt(self, most: int, *, only_released: bool) -> list[Orphan]:
        return []

    async def close(self) -> None:
        self._entries.clear()

    def _find(self, key: Key) -> _Entry:
        entry = self._entries[key.tenant].get(key.response_id)
        is_live = entry and entry.expires_s > time.monotonic()
        return entry if entry and is_live else _Entry(_EMPTY, State.MISSING, 0)

    def _lineage(self, key: Key) -> Iterator[str]:
        response_id = key.response_id
        while response_id:
            yield response_id
            response_id = self._find(Key(key.tenant, response_id)).record.parent_id

    def _read_turns(
        self, tenant: str, response_ids: Iterable[str], with_input: bool
    ) -> list[Found]:
        found: list[Found] = []
        size = 0
        for response_id in response_ids:
            entry = self._find(Key(tenant, response_id))
            self._touch(Key(tenant, response_id))
            turn = (entry.record.input if with_input else b"") + entry.record.output
            found.append(Found(response_id, entry.state, turn))
            size += len(turn)
            if size > self._limits.read_bytes or len(found) > self._limits.read_turns:
                break
        return found

    def _touch(self, key: Key) -> None:
        if (entry := self._find(key)).state != State.MISSING:
            entry.expires_s = time.monotonic() + self._limits.ttl_s
            self._entries[key.tenant].move_to_end(key.response_id)

    def _write(self, key: Key, record: Record, state: State) -> None:
        self._forget(key)
        expires_s = time.monotonic() + self._limits.ttl_s
        self._entries[key.tenant][key.response_id] = _Entry(
            record, state, expires_s, size=record.size
        )
        self._bytes[key.tenant] += record.size

    def _extend(self, key: Key, progress: Progress) -> None:
        entry = self._entries[key.tenant][key.response_id]
        new = Progress(entries=progress.entries[len(entry.log) - progress.start :])
        entry.fence = progress.fence
        entry.log += new.entries
        entry.size += new.size
        self._bytes[key.tenant] += new.size

    def _forget(self, key: Key) -> None:
        if entry := self._entries[key.tenant].pop(key.response_id, None):
            self._bytes[key.tenant] -= entry.size

    def _make_room(self, writer: str) -> None:
        for tenant, entries in self._entries.items():
            while entries and self._find(self._oldest(tenant)).state == State.MISSING:
                self._forget(self._oldest(tenant))
        while self._bytes[writer] > self._limits.tenant_bytes:
            self._drop(self._oldest(writer))
        while self._bytes.total() > self._limits.total_bytes:
            ((largest, _),) = self._bytes.most_common(1)
            self._drop(self._oldest(largest))

    def _drop(self, key: Key) -> None:
        if self._find(key).state == State.RUNNING:
            self._write(key, _EMPTY, State.DELETED)
        else:
            self._forget(key)

    def _oldest(self, tenant: str) -> Key:
        return Key(tenant, next(iter(self._entries[tenant])))
