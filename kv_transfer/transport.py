"""What a worker needs from a transport."""

from collections.abc import Sequence
from typing import Protocol

from splitserve.v1.transfer_pb2 import PoolEndpoint


class TransferError(Exception):
    """A read failed, and will write nothing more."""


class Transport(Protocol):
    endpoint: PoolEndpoint  # what peers need to read this worker's pool

    def describe(self) -> str:
        """The transport in use, for operators."""

    async def read(
        self, source: PoolEndpoint, remote_blocks: Sequence[int], local_blocks: Sequence[int]
    ) -> None:
        """Copy a peer's blocks into this worker's pool.

        Never cancel it: bytes may land in `local_blocks` until it returns or raises.
        """

    async def close(self) -> None: ...
