"""What is particular to one worker, beside the configuration that all share."""

from dataclasses import dataclass

from splitserve.config import Role


@dataclass(frozen=True, kw_only=True)
class WorkerSlot:
    id: str
    role: Role
    pool: str = ""  # the dedicated pool that it belongs to
    host: str = "127.0.0.1"  # empty means the address of its Ray node
    port: int = 0
    cores: tuple[int, ...] = ()  # pinned to these; none means wherever it may run
    neighbours: int = 1  # workers that share its memory or its GPU, itself included
    ranks: int = 1  # the processes that it is made of, which split its cores
    rank: int = 0  # the first serves, and starts the others
    rendezvous: str = ""  # where the others find the first
