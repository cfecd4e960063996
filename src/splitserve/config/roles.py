"""Which workers take which roles when the counts change."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import get_args

from splitserve.config import WORKER_GROUP, Config, Role

ROLES: tuple[Role, ...] = get_args(Role)
Counts = dict[Role, int]


def count_roles(roles: Iterable[str]) -> Counts:
    counts = Counter(roles)
    return {role: counts[role] for role in ROLES}


def describe_counts(counts: Mapping[Role, int]) -> str:
    return " + ".join(f"{counts[role]:,} {role}" for role in ROLES if counts.get(role)) or "none"


def resumed_counts(held: Counts, configured: Counts, config: Config) -> Counts:
    """Counts that were configured since win, but for those that the autoscaler owns."""
    counts = held if configured == config.counts else config.counts
    if config.autoscale_mode == "on":
        own = config.counts if config.counts_refusal(held) else held
        counts = own | {"colocated": counts["colocated"]}
    return config.counts if config.counts_refusal(counts) else counts


def reassign(
    roles: Mapping[str, Role],
    counts: Counts,
    ranks: Callable[[Role], int] = lambda _: 1,
    leaving: Mapping[str, int] | None = None,
) -> dict[str, Role]:
    """The fewest changes, to the last of `roles` first. Only then are workers added or left out.

    Spare workers fill the roles that generate before prefill, so no new one is waited for. None
    takes a role of another size. `leaving` has the sizes of workers that are not gone yet: one that
    fits is called back, since a new one may need its GPUs while it waits for that one to be ready.
    """
    lacking, after = Counter(counts), dict[str, Role]()
    for worker, role in roles.items():
        if lacking[role]:
            lacking[role] -= 1
            after[worker] = role
    for size in set(map(ranks, ROLES)):
        spare = [w for w, role in roles.items() if w not in after and ranks(role) == size]
        vacant = [r for r in reversed(ROLES) if ranks(r) == size for _ in range(lacking[r])]
        filled = vacant[: len(spare)]
        after.update(zip(spare, reversed(filled), strict=False))
        lacking.subtract(filled)
    names = (f"{WORKER_GROUP}-{n}" for n in itertools.count())
    sizes = leaving or {}
    unused = (name for name in names if name not in roles and name not in sizes)
    for role in [each for each in ROLES for _ in range(lacking[each])]:
        fitting = (w for w, size in sizes.items() if size == ranks(role) and w not in after)
        after[next(itertools.chain(fitting, unused))] = role
    return after
