"""What the controller needs of the place where its workers run."""

from collections.abc import Collection
from typing import Protocol

from splitserve.config import Role
from splitserve.control.supervisor import Supervisor
from splitserve.core.roles import Counts


class WorkerBackend(Protocol):
    """Its roles and counts leave out pools and canaries, which are never scaled."""

    supervisor: Supervisor

    @property
    def roles(self) -> dict[str, Role]:
        """The desired role of each worker."""

    @property
    def is_settled(self) -> bool:
        """Whether each worker is warm and holds its role."""

    @property
    def problems(self) -> dict[str, str]:
        """Why workers fail to start, by worker."""

    @property
    def outdated(self) -> Collection[str]:
        """The workers that await a rollout."""

    @property
    def has_pending_pods(self) -> bool: ...

    async def resume(self) -> None:
        """Takes up what an earlier controller has stored."""

    async def run(self) -> None: ...

    async def refusal(self, counts: Counts) -> str | None:
        """Why the hardware cannot hold the workers that would start."""

    async def scale(self, counts: Counts) -> None:
        """Returns once the counts are stored. The workers change afterwards."""
