"""Who gives up blocks when the pool is full."""

from collections import Counter
from collections.abc import Iterable

from splitserve.core.tenancy import Tenancy, fair_share
from splitserve.engine.sequence import Sequence, State

_RESERVE_SHARE = 0.03


def reserve_blocks(running: int, pool_blocks: int) -> int:
    """Admission leaves these for streams to grow into, or each arrival would cause a preemption."""
    return min(running, int(_RESERVE_SHARE * pool_blocks))


def cheapest_victim(candidates: Iterable[Sequence], running: list[Sequence]) -> Sequence | None:
    """Of the tenant that holds the most for its weight, the one with the least to compute again.

    Its prompts go before its streams, which someone is reading.
    """
    held = _held_blocks(running)
    return min(
        filter(_can_resume, candidates),
        key=lambda s: (-held[s.tenancy] / s.tenancy.weight, s.is_decoding, s.computed, -s.arrival),
        default=None,
    )


def beyond_share(
    newcomer: Sequence, blocks: int, running: list[Sequence], pool_blocks: int
) -> set[Tenancy]:
    """The tenants that hold more than their share of the pool, if the newcomer had its blocks."""
    held = _held_blocks(running)
    held[newcomer.tenancy] += blocks
    return {tenancy for tenancy in held if held[tenancy] > fair_share(tenancy, held, pool_blocks)}


def _can_resume(sequence: Sequence) -> bool:
    """A peer reads the blocks of a lease, and writes those of a fill."""
    return sequence.state is State.RUNNING and sequence.params is not None


def _held_blocks(running: list[Sequence]) -> Counter[Tenancy]:
    held = Counter[Tenancy]()
    for sequence in running:
        held[sequence.tenancy] += len(sequence.blocks)
    return held
