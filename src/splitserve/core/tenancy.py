"""What routers and workers know of whose work a request is."""

from collections.abc import Iterable
from typing import NamedTuple

DEFAULT_TENANT = "default"
WEIGHTS = {"high": 64, "normal": 8, "low": 1}  # under contention, tokens go in these proportions


class Tenancy(NamedTuple):
    name: str = DEFAULT_TENANT
    priority: str = "normal"

    @property
    def weight(self) -> int:
        return WEIGHTS[self.priority]


def fair_share(tenancy: Tenancy, present: Iterable[Tenancy], total: int) -> float:
    return total * tenancy.weight / sum(each.weight for each in {tenancy, *present})
