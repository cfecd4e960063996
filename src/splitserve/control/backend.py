"""What the controller needs of the place where its workers run."""

from collections.abc import Collection
from typing import Protocol

from splitserve.config import Role
from splitserve.config.roles import Counts
from splitserve.control.supervisor import Supervisor


class WorkerBackend(Protocol):
    """Roles and counts are those of the workers that may be scaled: no pool's and no canary."""

    keeper: Supervisor

    @property
    def roles(self) -> dict[str, Role]:
        """As desired, by worker."""

    @property
    def is_settled(self) -> bool:
        """Each of them is warm and holds its role."""

    @property
    def problems(self) -> dict[str, str]:
        """Of the workers that fail to start."""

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
        """Returns once they are stored. The workers follow."""
