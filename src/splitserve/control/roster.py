"""Which workers a configuration asks for, and what each gets of the hardware."""

import math
from dataclasses import replace

from splitserve.config import Config, Role
from splitserve.errors import StartupError
from splitserve.worker.assignment import Assignment
from splitserve.worker.cores import split_cores, usable_cores


def roster(config: Config, gpus: int) -> list[Assignment]:
    """On one machine workers share what there is; on a joined cluster each needs its own GPU."""
    counts: dict[Role, int] = {
        "prefill": config.prefill,
        "decode": config.decode,
        "colocated": config.colocated,
    }
    groups = [(role, "", count) for role, count in counts.items()]
    groups += [(pool.role, name, pool.workers) for name, pool in config.pools.items()]
    workers = [
        Assignment(id=f"{pool or role}-{i}", role=role, pool=pool)
        for role, pool, count in groups
        for i in range(count)
    ]
    count = len(workers)
    if config.ray_address:
        if 0 < gpus < count:
            raise StartupError(f"{count} workers need a GPU each; the Ray cluster has {gpus}")
        return [replace(worker, host="") for worker in workers]
    if gpus:
        return [replace(worker, neighbours=math.ceil(count / gpus)) for worker in workers]
    shares = zip(workers, split_cores(usable_cores(), count), strict=True)
    return [replace(worker, cores=cores, neighbours=count) for worker, cores in shares]
