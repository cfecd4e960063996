"""Which workers a configuration asks for, and what each gets of the hardware."""

import math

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
    names = [(f"{role}-{i}", role) for role, count in counts.items() for i in range(count)]
    if config.ray_address:
        if 0 < gpus < len(names):
            raise StartupError(f"{len(names)} workers need a GPU each; the Ray cluster has {gpus}")
        return [Assignment(id=name, role=role, host="") for name, role in names]
    if gpus:
        sharing = math.ceil(len(names) / gpus)
        return [Assignment(id=name, role=role, neighbours=sharing) for name, role in names]
    return [
        Assignment(id=name, role=role, cores=cores, neighbours=len(names))
        for (name, role), cores in zip(names, split_cores(usable_cores(), len(names)), strict=True)
    ]
