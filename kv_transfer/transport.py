"""What a worker needs from a transport."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol, TypeVar

import torch

from splitserve.core.cache_layout import CacheGroup
from splitserve.v1.transfer_pb2 import PoolEndpoint

Result = TypeVar("Result")


class TransferError(Exception):
    """A read failed, and will write nothing more."""


class Transport(Protocol):
    endpoint: PoolEndpoint  # what peers need to read this worker's pool
    on_read: Callable[[PoolEndpoint], None]  # told of each read from a peer that succeeds

    def describe(self) -> str:
        """The transport in use, for operators."""

    def peer_lanes(self) -> set[str] | None:
        """The lanes over which it has read from peers. None if it cannot tell."""

    def twin(self, pool: torch.Tensor) -> AbstractAsyncContextManager["Transport"]:
        """One of its kind with no connections yet, to read into another pool."""

    async def read(
        self,
        group: CacheGroup,
        source: PoolEndpoint,
        remote_blocks: Sequence[int],
        local_blocks: Sequence[int],
    ) -> None:
        """Copy a peer's blocks into this pool: the parts that it holds, from whichever rank.

        Never cancel it: bytes may land in `local_blocks` until it returns or raises.
        """

    async def close(self) -> None: ...


async def all_ended(*reads: Awaitable[Result]) -> list[Result]:
    """Raises the first failure, but only once no read can write any more."""
    if len(reads) == 1:
        return [await reads[0]]
    results = []
    for outcome in await asyncio.gather(*reads, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    return results
