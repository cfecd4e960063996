"""Gives a share of the requests to canary workers, with the stable ones as their fallback."""

import random

from splitserve.config import Config
from splitserve.core.block_hash import PackedIds
from splitserve.core.errors import RouterUnavailableError
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.quotas import RefusalError
from splitserve.router.admission.request import Subrequest, ValidRequest
from splitserve.router.routing.assignment import Assignment
from splitserve.router.routing.candidates import Bounds, ready_canaries
from splitserve.router.routing.dispatch import Assigner, Dispatcher, waiting_for_worker
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry


class CanarySplit:
    """Each track has its own dispatcher, so neither learns from the other or counts its need."""

    def __init__(
        self,
        config: Config,
        registry: WorkerRegistry,
        directory: Directory | None,
        stable: Dispatcher,
    ) -> None:
        self._share, self._registry, self._stable = config.canary_share, registry, stable
        self._canary = Dispatcher(config, registry, directory, canary=True)

    def draw(self, request: ValidRequest) -> Assigner:
        """Picks the track, once for all of a request's prompts and answers."""
        if random.random() < self._share and ready_canaries(self._registry, request.longest_tokens):
            return _CanaryFirst(self._registry, self._stable, self._canary)
        if not self._registry.stable_takes_work:
            raise RouterUnavailableError("no stable worker is ready")
        return self._stable


class _CanaryFirst:
    """Assigns one request. After a loss it prefers stable workers: canaries may fail alike."""

    def __init__(self, registry: WorkerRegistry, stable: Dispatcher, canary: Dispatcher) -> None:
        self.suspects = stable.suspects
        self._registry, self._stable, self._canary = registry, stable, canary
        self._current = canary

    async def assign(
        self, request: Subrequest, token_ids: PackedIds, cacheable: bool, bounds: Bounds
    ) -> Assignment:
        registry, context = self._registry, request.context
        is_welcome = self._current is self._canary and not context.losses
        if is_welcome and ready_canaries(registry, request.longest_tokens):
            try:
                if assignment := await self._canary.try_assign(
                    request, token_ids, cacheable, bounds
                ):
                    return assignment
            except RefusalError:
                if not registry.stable_takes_work:
                    raise
        self._current = await self._fallback(request, len(token_ids), bounds)
        return await self._current.assign(request, token_ids, cacheable, bounds)

    def track_of(self, connection: WorkerConnection) -> Dispatcher:
        return self._canary if connection.is_canary else self._stable

    def learn(self, request: Subrequest, output_tokens: int) -> None:
        self._current.learn(request, output_tokens)

    async def _fallback(self, request: Subrequest, known_tokens: int, bounds: Bounds) -> Dispatcher:
        """An answer that began on weights that only canaries have can go on only there."""
        async with waiting_for_worker():
            while not self._registry.closed:
                for dispatcher in (self._stable, self._canary):
                    if dispatcher.has_room(request, known_tokens, bounds):
                        return dispatcher
                await self._registry.next_change()
        return self._stable  # which says that the router is shutting down
