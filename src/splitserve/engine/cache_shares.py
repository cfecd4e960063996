"""Whose blocks a pool or a tier has cached, and so how many each tenant may keep there."""

from collections import defaultdict

from splitserve.core.tenancy import Tenancy


class CacheShares:
    """The tenants that have any block share `kept_share` of the cache, by their weights."""

    def __init__(self, kept_share: float) -> None:
        self._kept_share = kept_share
        self._total_blocks = self._total_weight = 0
        self._blocks: dict[Tenancy, int] = {}
        self._kept_blocks = defaultdict[Tenancy, int](int)

    def count(self, tenancy: Tenancy | None, change: int, is_kept: bool) -> None:
        self._total_blocks += change
        if tenancy is None:
            return
        before = self._blocks.get(tenancy, 0)
        self._blocks[tenancy] = after = before + change
        if not before:
            self._total_weight += tenancy.weight
        elif not after:
            self._total_weight -= tenancy.weight
        if is_kept:
            self._kept_blocks[tenancy] += change

    def is_full(self, tenancy: Tenancy) -> bool:
        share = self._kept_share * tenancy.weight / self._total_weight
        return self._kept_blocks[tenancy] >= share * self._total_blocks
