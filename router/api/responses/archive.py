"""Stored responses as the API sees them: whole, as the history of a later turn, or not at all."""

import asyncio
import re
from collections import defaultdict
from typing import Any, NoReturn

from splitserve.config import Config
from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import check_count
from splitserve.core.tasks import in_thread
from splitserve.router.api.http.errors import NotFoundError
from splitserve.router.api.responses.items import Item, is_input, response_of
from splitserve.router.api.responses.store.memory import MemoryStore
from splitserve.router.api.responses.store.port import (
    Found,
    Key,
    Limits,
    Progress,
    Record,
    State,
    Store,
)
from splitserve.router.api.responses.store.records import (
    StoredResponse,
    Turn,
    read_response,
    read_turn,
)
from splitserve.router.api.responses.store.redis_store import RedisStore

_RESPONSE_ID = re.compile(r"resp_[0-9a-f]{32}")
_GONE = "it has expired, was deleted, made room for newer ones, or was never stored"
_MAX_REFERRED = 2048
_TENANT_READS = 4
_INLINE_BYTES = 64 * 1024


class TooLargeError(InvalidRequestError):
    """A response has no room in the store."""


class Archive:
    def __init__(self, config: Config) -> None:
        self.limits = limits = Limits.of(config)
        # A small request may bring a large conversation out of the store, so they take turns.
        self.reads = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_TENANT_READS))
        self._most_bytes = round(config.response_max_mib * 2**20)
        url = config.redis_url
        self.store: Store = (
            RedisStore(url, limits, config.cluster_id) if url else MemoryStore(limits)
        )

    async def save(self, key: Key, record: Record, state: State, progress: Progress) -> None:
        """A cancellation, a deletion or a later writer may already have settled it."""
        self._check_size("the response and its input", record.size - len(record.request))
        if await self.store.put(key, record, state, progress) == State.MISSING:
            lead = f"the response takes {record.size + progress.size:,} bytes"
            raise TooLargeError(f"{lead}, which is over this tenant's share of the store", "store")

    def check_log(self, size: int) -> None:
        self._check_size("the response's events", size)

    async def get(self, key: Key) -> StoredResponse:
        return await _response(await self.store.get(_checked(key)))

    async def find(self, key: Key) -> dict[str, Any] | None:
        found = await self.store.get(key)
        return (await _response(found)).response if found.content else None

    async def cancel(self, key: Key) -> dict[str, Any]:
        response, _ = await _response(await self.store.cancel(_checked(key)))
        if not response["background"]:
            raise InvalidRequestError("only a response made with background can be cancelled")
        return response

    async def delete(self, key: Key) -> None:
        if not await self.store.delete(_checked(key)):
            _not_found(key.response_id)

    async def history(self, key: Key) -> list[Item]:
        """The whole conversation, to the end of that response."""
        field = "previous_response_id"
        chain = await self.store.chain(_checked(key, field))
        if chain[0].state == State.RUNNING:
            raise InvalidRequestError(f"{field}: it is still in progress; wait or cancel it", field)
        turns = await self._read_chain(chain, field)
        return [item for turn in turns for item in turn.input + turn.output]

    async def input_items(self, key: Key) -> list[Item]:
        """All that the response was given, its earlier turns included."""
        *earlier, last = await self._read_chain(await self.store.chain(_checked(key)), None)
        return [item for turn in earlier for item in turn.input + turn.output] + last.input

    async def resolve(self, tenant: str, items: list[Item]) -> list[Item]:
        """Replaces each reference with the stored item that it names."""
        wanted = [item["id"] for item in items if item["type"] == "item_reference"]
        if not wanted:
            return items
        if len(set(wanted)) < len(wanted):
            raise InvalidRequestError("input: it refers to one item twice", "input")
        response_ids = sorted(set(map(response_of, wanted)) - {""})
        check_count("input", len(response_ids), _MAX_REFERRED, "responses that it refers to")
        # A client that refers to past outputs sends the rest again, so each input has it all.
        found = await self.store.turns(tenant, response_ids, any(map(is_input, wanted)))
        turns = await self._read(found, "input")
        stored = {item["id"]: item for turn in turns for item in turn.input + turn.output}
        if missing := [each for each in wanted if each not in stored]:
            raise NotFoundError(f"input: no item has the id {missing[0]!r:.80}: {_GONE}", "input")
        return [stored[item["id"]] if item["type"] == "item_reference" else item for item in items]

    def _check_size(self, what: str, size: int) -> None:
        if size > self._most_bytes:
            limit = f"response_max_mib allows {self._most_bytes:,}"
            raise TooLargeError(f"{what} take {size:,} bytes, and {limit}", "store")

    async def _read_chain(self, chain: list[Found], field: str | None) -> list[Turn]:
        """The oldest first."""
        if not chain[0].content:
            _not_found(chain[0].response_id, field)
        if not chain[-1].content:
            raise NotFoundError(
                f"the earlier response {chain[-1].response_id} of this conversation is not found: "
                f"{_GONE}; send the whole conversation as input",
                field,
            )
        return await self._read(chain[::-1], field)

    async def _read(self, found: list[Found], field: str | None) -> list[Turn]:
        limits, size = self.limits, sum(len(each.content) for each in found)
        if size > limits.read_bytes or len(found) > limits.read_turns:
            raise InvalidRequestError(
                f"the stored conversation is over the limit of {limits.read_bytes:,} bytes or "
                f"{limits.read_turns:,} responses; begin another from a summary",
                field,
            )

        def read() -> list[Turn]:
            return [read_turn(each.content) for each in found if each.content]

        return read() if size < _INLINE_BYTES else await in_thread(read)


async def _response(found: Found) -> StoredResponse:
    if not found.content:
        _not_found(found.response_id)
    stored = await in_thread(lambda: read_response(found.content))
    if found.state == State.CANCELLED:
        stored.response["status"] = "cancelled"
    return stored


def _checked(key: Key, field: str | None = None) -> Key:
    """Any other text could name one of the store's own keys."""
    if not _RESPONSE_ID.fullmatch(key.response_id):
        _not_found(key.response_id, field)
    return key


def _not_found(response_id: str, field: str | None = None) -> NoReturn:
    """Another tenant's response gets the same words as one that never was."""
    raise NotFoundError(f"the response {response_id!r:.80} is not found: {_GONE}", field)
