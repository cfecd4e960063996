"""Where a cache group's bytes lie in each rank's pool, and how a read is split among ranks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.core.cache_layout import CacheGroup
from splitserve.kv_transfer.transport import TransferError
from splitserve.v1.transfer_pb2 import PoolEndpoint, PoolShard

Offsets = NDArray[np.int64]


class Place(NamedTuple):
    """Which rank of its worker a pool belongs to."""

    rank: int = 0
    ranks: int = 1

    def shard(self, boot_id: str, block_bytes: int, **transport: Any) -> PoolShard:
        return PoolShard(boot_id=boot_id, block_bytes=block_bytes, **self._asdict(), **transport)


ONLY = Place()


class ShardRead(NamedTuple):
    """Runs of bytes to copy from one rank's pool. Offsets count from the start of each pool."""

    source: PoolShard
    remote: Offsets
    local: Offsets
    lengths: Offsets


def plan_read(
    group: CacheGroup,
    own: PoolShard,
    source: PoolEndpoint,
    remote_blocks: Sequence[int],
    local_blocks: Sequence[int],
) -> list[ShardRead]:
    """The parts that this rank holds. Where several ranks hold one, readers spread over them."""
    reads, wanted, size = [], group.own_parts(own.rank, own.ranks), group.part_bytes
    remote, local = np.array(remote_blocks, np.int64), np.array(local_blocks, np.int64)
    part = wanted.start
    while part < wanted.stop:
        holders = [s for s in source.shards if part in group.own_parts(s.rank, s.ranks)]
        if not holders:
            raise TransferError(f"no rank of the peer holds part {part} of the {group.kind} cache")
        holder = holders[own.rank % len(holders)]
        held = group.own_parts(holder.rank, holder.ranks)
        length = (min(wanted.stop, held.stop) - part) * size
        theirs = _Side(remote, holder.block_bytes, (part - held.start) * size)
        ours = _Side(local, own.block_bytes, (part - wanted.start) * size)
        split = _split_snapshot if group.kind == "state" else _split_blocks
        reads.append(ShardRead(holder, *split(theirs, ours, length)))
        part += length // size
    return reads


class _Side(NamedTuple):
    blocks: Offsets
    block_bytes: int
    start: int  # of the wanted parts, in a block or in the snapshot

    def offsets(self, positions: Offsets) -> Offsets:
        index, within = np.divmod(self.start + positions, self.block_bytes)
        return self.blocks[index] * self.block_bytes + within

    def block_starts(self, length: int) -> Offsets:
        return np.arange(-self.start % self.block_bytes, length, self.block_bytes)


def _split_blocks(theirs: _Side, ours: _Side, length: int) -> tuple[Offsets, Offsets, Offsets]:
    remote, local = (side.blocks * side.block_bytes + side.start for side in (theirs, ours))
    return remote, local, np.full(len(local), length)


def _split_snapshot(theirs: _Side, ours: _Side, length: int) -> tuple[Offsets, Offsets, Offsets]:
    """A run ends wherever either side goes on in another block."""
    cuts = np.unique(np.r_[0, theirs.block_starts(length), ours.block_starts(length), length])
    return theirs.offsets(cuts[:-1]), ours.offsets(cuts[:-1]), np.diff(cuts)
