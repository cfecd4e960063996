"""Workers' roles, and which workers take which when the counts change."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, get_args

Role = Literal["prefill", "decode", "colocated"]
Shape = Literal["short", "long_input", "long_output", "long_conversation", "structured_or_parallel"]
ROLES: tuple[Role, ...] = get_args(Role)
Counts = dict[Role, int]
WORKER_GROUP = "worker"  # begins the ids of a controller's workers that are in no pool


def count_roles(roles: Iterable[str]) -> Counts:
    counts = Counter(roles)
    return {role: counts[role] for role in ROLES}


def describe_counts(counts: Mapping[Role, int]) -> str:
    return " + ".join(f"{counts[role]:,} {role}" for role in ROLES if counts.get(role)) or "none"


def reassign(
    roles: Mapping[str, Role],
    counts: Counts,
    ranks: Callable[[Role], int] = lambda _: 1,
    leaving: Mapping[str, int] | None = None,
) -> dict[str, Role]:
    """Gives each worker's new role, with the fewest changes.

    The last workers in `roles` change first, and workers are added or left out only where no
    change will do. Spare workers fill the roles that generate before they fill prefill, so that
    generation waits for no new worker. No worker takes a role with another number of ranks.

    `leaving` has the ranks of workers that are not gone yet. One that fits is called back, since
    a new worker might wait for its GPUs while it waits for that new worker to be ready.
    """
    lacking = Counter(counts)
    after: dict[str, Role] = {}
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
