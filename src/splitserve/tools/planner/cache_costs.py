"""A model's cache groups as a person reads them: one line for those that keep the same."""

import itertools
from typing import NamedTuple

from splitserve.core.cache_layout import CacheLayout, Kind
from splitserve.loadtest.report.display import Table, number


class CacheCost(NamedTuple):
    """Bytes are over all ranks with each part once, and leave out what a block does not fill."""

    kind: Kind
    groups: int
    layers: int
    window: int  # 0 without one
    token_bytes: int  # 0 of a state
    sequence_bytes: int | None  # the most that a sequence needs; None if it grows without end
    rank_share: float  # of those bytes, on one rank


def cache_costs(layout: CacheLayout) -> list[CacheCost]:
    costs = []
    for (kind, window, _), run in itertools.groupby(
        layout.groups, key=lambda group: (group.kind, group.window, group.parts)
    ):
        groups = list(run)
        whole = sum(group.whole_bytes for group in groups)
        token_bytes = 0 if kind == "state" else whole // layout.block_size
        most = whole if kind == "state" else window * token_bytes or None
        share = sum(group.rank_bytes(layout.ranks) for group in groups) / whole
        layers = sum(group.layers for group in groups)
        costs.append(CacheCost(kind, len(groups), layers, window, token_bytes, most, share))
    return costs


def cache_table(layout: CacheLayout, title: str = "Cache groups") -> Table:
    header = ["kind", "groups", "layers", "tokens kept", "bytes a token", "MiB a sequence"]
    rows = []
    for cost in cache_costs(layout):
        kept = f"last {cost.window:,}" if cost.window else "all" if cost.token_bytes else "-"
        row = [cost.kind, str(cost.groups), str(cost.layers), kept]
        row.append(f"{cost.token_bytes:,}" if cost.token_bytes else "-")
        row.append(number(cost.sequence_bytes / 2**20) if cost.sequence_bytes else "grows")
        rows.append([*row, f"{cost.rank_share:.1%}"] if layout.ranks > 1 else row)
    return Table(title, [*header, "on a rank"] if layout.ranks > 1 else header, rows)
