"""Gives a share of the requests to canary workers, with the stable ones as their fallback."""

import random
from collections.abc import Sequence

from splitserve.config import Config
from splitserve.core.errors import UnavailableError
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.quotas import RefusalError
from splitserve.router.admission.validation import ValidRequest
from splitserve.router.routing.assignment import Assignment
from splitserve.router.routing.candidates import Bounds, ready_canaries
from splitserve.router.routing.dispatch import Booker, Dispatcher, waiting_for_worker
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry


class CanarySplit:
    """Each track has its own dispatcher, so neither learns from the other or counts its need."""

    def __init__(
        self, config: Config, fleet: WorkerRegistry, directory: Directory | None, stable: Dispatcher
    ) -> None:
        self._share, self._fleet, self._stable = config.canary_share, fleet, stable
        self._canary = Dispatcher(config, fleet, directory, canary=True)

    def draw(self, requests: Sequence[ValidRequest]) -> Booker:
        """Once for all of a request's prompts and answers."""
        longest_tokens = max(request.longest_tokens for request in requests)
        if random.random() < self._share and ready_canaries(self._fleet, longest_tokens):
            return _CanaryFirst(self._fleet, self._stable, self._canary)
        if not self._fleet.stable_takes_work:
            raise UnavailableError("no stable worker is ready")
        return self._stable


class _CanaryFirst:
    """Books one request. After a loss it prefers stable workers: another canary may fail alike."""

    def __init__(self, fleet: WorkerRegistry, stable: Dispatcher, canary: Dispatcher) -> None:
        self.suspects = stable.suspects
        self._fleet, self._stable, self._canary = fleet, stable, canary
        self._current = canary

    async def book(
        self, request: ValidRequest, token_ids: list[int], cacheable: bool, bounds: Bounds
    ) -> Assignment:
        fleet, ticket = self._fleet, request.ticket
        is_welcome = self._current is self._canary and not ticket.losses
        if is_welcome and ready_canaries(fleet, request.longest_tokens):
            try:
                if booking := await self._canary.try_book(request, token_ids, cacheable, bounds):
                    return booking
            except RefusalError:
                if not fleet.stable_takes_work:
                    raise
        self._current = await self._fallback(request, len(token_ids), bounds)
        return await self._current.book(request, token_ids, cacheable, bounds)

    def book_beside(
        self, first: Assignment, request: ValidRequest, known_tokens: int
    ) -> Assignment:
        return self._of(first.decode).book_beside(first, request, known_tokens)

    def book_move(
        self,
        request: ValidRequest,
        token_ids: list[int],
        origin: WorkerConnection,
        target: WorkerConnection | None = None,
    ) -> Assignment | None:
        return self._of(origin).book_move(request, token_ids, origin, target)

    def learn(self, request: ValidRequest, output_tokens: int) -> None:
        self._current.learn(request, output_tokens)

    async def _fallback(
        self, request: ValidRequest, known_tokens: int, bounds: Bounds
    ) -> Dispatcher:
        """An answer that began on weights that only canaries have can go on only there."""
        async with waiting_for_worker():
            while not self._fleet.closed:
                for dispatcher in (self._stable, self._canary):
                    if dispatcher.has_room(request, known_tokens, bounds):
                        return dispatcher
                await self._fleet.next_change()
        return self._stable  # which says that the router is shutting down

    def _of(self, link: WorkerConnection) -> Dispatcher:
        return self._canary if link.is_canary else self._stable
