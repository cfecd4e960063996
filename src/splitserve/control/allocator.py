"""Each worker's share of the hardware, and how many workers that has room for."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from splitserve.config import Config, Role
from splitserve.core.errors import StartupError
from splitserve.core.roles import ROLES
from splitserve.worker.cores import split_cores, usable_cores
from splitserve.worker.slot import WorkerSlot

_RANKS_A_CORE = 2  # beyond which a count is more likely a slip than a wish


class Allocator:
    """Workers on one machine share its cores, or its GPUs.

    Each rank needs a whole GPU on a joined cluster. It does on one machine too if any role has
    several ranks, since NCCL cannot share a GPU among ranks.
    """

    def __init__(self, config: Config, gpus: Sequence[int]) -> None:
        self.gpus = gpus  # of each machine that has any
        self.pooled = {
            f"{name}-{i}": WorkerSlot(id=f"{name}-{i}", role=pool.role, pool=name)
            for name, pool in config.pools.items()
            for i in range(pool.workers)
        }
        self._ranks = config.ranks
        self._is_joined = bool(config.ray_address)
        self._has_groups = max(map(config.ranks, ROLES)) > 1
        # A running worker cannot give up cores or memory, so shares are kept for those to come.
        to_come = config.worker_bounds[1] - config.prefill - config.decode
        largest = max(config.ranks("prefill"), config.ranks("decode"))
        self._shares = sum(self._sizes(config.counts)) + to_come * largest
        self._held: dict[str, list[int]] = {}  # by worker: a share for each of its ranks
        if problem := self.refusal(config.counts):
            raise StartupError(problem)

    def refusal(self, counts: Mapping[Role, int]) -> str | None:
        """Why the hardware cannot hold so many workers beside those of the pools."""
        total = sum(count * self._ranks(role) for role, count in counts.items())
        total += sum(self._ranks(worker.role) for worker in self.pooled.values())
        asked = f"{total:,} {'ranks' if self._has_groups else 'workers'}"
        gpus = sum(self.gpus)
        if gpus and (self._is_joined or self._has_groups):
            if total > gpus:
                place = "the Ray cluster" if self._is_joined else "this machine"
                return f"{asked} need a GPU each; {place} has {gpus}"
            sizes = self._sizes(counts)
            if fits(sizes, self.gpus):
                return None
            return (
                f"a worker's ranks must be on one machine, and workers of {_listed(sizes)} ranks "
                f"do not fit on machines of {_listed(self.gpus)} GPUs"
            )
        if self._is_joined:
            return None
        room = gpus * math.ceil(self._shares / gpus) if gpus else self._cpu_room()
        lack = f"{asked} are asked for; this machine is divided among at most {room}"
        return f"{lack}: start it with a higher --max-workers" if total > room else None

    def divide(self, roles: Mapping[str, Role]) -> None:
        """Workers that had shares keep them, and the others get the first free ones."""
        held = {worker: shares for worker, shares in self._held.items() if worker in roles}
        taken = set(itertools.chain(*held.values()))
        free = (share for share in itertools.count() if share not in taken)
        self._held = {
            worker: held.get(worker) or list(itertools.islice(free, self._ranks(role)))
            for worker, role in roles.items()
        }

    def slot(self, worker_id: str, role: Role) -> WorkerSlot:
        worker = self.pooled.get(worker_id) or WorkerSlot(id=worker_id, role=role)
        worker = replace(worker, ranks=self._ranks(role))
        if self._is_joined:
            return replace(worker, host="")
        if gpus := sum(self.gpus):
            neighbours = 1 if self._has_groups else math.ceil(self._shares / gpus)
            return replace(worker, neighbours=neighbours)
        shares = self._held.get(worker_id, [self._shares])  # none, if it was scaled away just now
        neighbours = math.ceil(max(self._shares, shares[-1] + 1) / worker.ranks)
        if shares[-1] >= self._shares:
            return replace(worker, neighbours=neighbours)
        split = split_cores(usable_cores(), self._shares)
        cores = tuple(core for share in shares for core in split[share])
        return replace(worker, cores=cores, neighbours=neighbours)

    def _sizes(self, counts: Mapping[Role, int]) -> list[int]:
        pooled = [self._ranks(worker.role) for worker in self.pooled.values()]
        return pooled + [self._ranks(role) for role, n in counts.items() for _ in range(n)]

    def _cpu_room(self) -> int:
        return max(self._shares, _RANKS_A_CORE * len(usable_cores()))


def fits(sizes: Sequence[int], gpus: Sequence[int]) -> bool:
    """Whether workers of so many ranks find room on machines of so many GPUs, largest first."""
    free = list(gpus)
    for size in sorted(sizes, reverse=True):
        tightest = min((count for count in free if count >= size), default=0)
        if not tightest:
            return False
        free[free.index(tightest)] -= size
    return True


def _listed(counts: Sequence[int]) -> str:
    return " + ".join(map(str, sorted(counts, reverse=True)))
