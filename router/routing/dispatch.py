"""Gathers what placement needs, and books the way that it chooses."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator
from typing import Protocol

from splitserve.config import Config
from splitserve.core.block_hash import extend_hashes, reusable_blocks, salted
from splitserve.core.errors import UnavailableError
from splitserve.core.holding import Holding
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.quotas import RefusalError
from splitserve.router.admission.validation import ValidRequest
from splitserve.router.routing.assignment import Assignment, clock_ms
from splitserve.router.routing.candidates import Bounds, candidates
from splitserve.router.routing.placement.facts import RequestFeatures, Worker
from splitserve.router.routing.placement.output_lengths import OutputLengths
from splitserve.router.routing.placement.placer import Placer, Prefix
from splitserve.router.routing.placement.policy import Policy
from splitserve.router.routing.placement.refusal import Lateness
from splitserve.router.streams.retries import Suspects
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry

_WORKER_WAIT_S = 60  # for a request that was accepted: long enough to replace a small worker


class Booker(Protocol):
    """What a request's answers need of a dispatcher."""

    suspects: Suspects

    async def book(
        self, request: ValidRequest, token_ids: list[int], cacheable: bool, bounds: Bounds
    ) -> Assignment: ...

    def book_beside(
        self, first: Assignment, request: ValidRequest, known_tokens: int
    ) -> Assignment: ...

    def book_move(
        self,
        request: ValidRequest,
        token_ids: list[int],
        origin: WorkerConnection,
        target: WorkerConnection | None = None,
    ) -> Assignment | None: ...

    def learn(self, request: ValidRequest, output_tokens: int) -> None: ...


@contextlib.asynccontextmanager
async def waiting_for_worker(since_s: float | None = None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_WORKER_WAIT_S - (time.monotonic() - since_s if since_s else 0)):
            yield
    except TimeoutError:
        raise UnavailableError(f"no worker became ready in {_WORKER_WAIT_S} s") from None


class Dispatcher:
    """Books the workers of one track: the stable ones, or the canaries."""

    def __init__(
        self,
        config: Config,
        fleet: WorkerRegistry,
        directory: Directory | None,
        canary: bool = False,
    ) -> None:
        self.suspects = Suspects(fleet)
        self._canary = canary
        self._fleet = fleet
        self._directory = directory
        self._lengths = OutputLengths()
        self.placer = Placer(Policy.of(config), random.Random())

    async def book(
        self, request: ValidRequest, token_ids: list[int], cacheable: bool, bounds: Bounds
    ) -> Assignment:
        """A prompt to be scored is not `cacheable`. A new request may be refused as too late."""
        async with waiting_for_worker(None if self._canary else self._fleet.unserved_since_s):
            while not (booking := await self.try_book(request, token_ids, cacheable, bounds)):
                if self._fleet.closed:
                    raise UnavailableError("the router is shutting down")
                if not self.has_room(request, len(token_ids), bounds):
                    await self._fleet.next_change()
        return booking

    async def try_book(
        self, request: ValidRequest, token_ids: list[int], cacheable: bool, bounds: Bounds
    ) -> Assignment | None:
        """None if no worker has room, or if the workers changed during the look-up."""
        demand = self._demand(request, len(token_ids))
        if booking := await self._try_booking(demand, token_ids, cacheable, bounds):
            request.ticket.is_placed = True
        return booking

    def has_room(self, request: ValidRequest, known_tokens: int, bounds: Bounds) -> bool:
        demand = self._demand(request, known_tokens)
        return bool(candidates(self._fleet, demand, bounds, self._canary))

    def book_beside(
        self, first: Assignment, request: ValidRequest, known_tokens: int
    ) -> Assignment:
        """For another answer to a prompt whose blocks that decode worker already holds."""
        tokens = self.expected_tokens(request, known_tokens)
        charge = self.placer.beside(first.charge, known_tokens, tokens, clock_ms())
        return Assignment(charge, {first.way.decode: first.decode})

    def book_move(
        self,
        request: ValidRequest,
        token_ids: list[int],
        origin: WorkerConnection,
        target: WorkerConnection | None = None,
    ) -> Assignment | None:
        """Away from a draining worker that holds its blocks. None if there is nowhere to go."""
        demand, source = self._demand(request, len(token_ids)), origin.worker
        demand.answers, blocks = 1, reusable_blocks(len(token_ids), source.block_size)
        demand.holdings[source] = Holding(blocks, blocks, 0)
        links = (
            {target.worker: target}
            if target
            else candidates(self._fleet, demand, Bounds(origin.revision), self._canary)
        )
        if not (links := {worker: link for worker, link in links.items() if link.takes_work}):
            return None
        charge = self.placer.move(list(links), demand, source, clock_ms())
        return Assignment(charge, links | {source: origin})

    def learn(self, request: ValidRequest, output_tokens: int) -> None:
        if not request.sampling.ignore_eos:
            self._lengths.learn(_kind(request), request.max_tokens, output_tokens)

    def _demand(self, request: ValidRequest, known_tokens: int) -> RequestFeatures:
        sampling, deadline_s = request.sampling, request.ticket.deadline_s
        is_endless = sampling.ignore_eos and not (sampling.stop or sampling.stop_token_ids)
        return RequestFeatures(
            shape=request.shape,
            prompt_tokens=known_tokens,
            output_tokens=self.expected_tokens(request, known_tokens),
            longest_tokens=request.longest_tokens,
            least_tokens=request.max_tokens if is_endless else sampling.min_tokens,
            timeout_ms=math.inf if deadline_s is None else deadline_s * 1e3 - clock_ms(),
            answers=sampling.n if known_tokens == len(request.prompt_ids) else 1,
            tenancy=request.ticket.tenancy,
            cache_salt=request.cache_salt,
            is_new=not request.ticket.is_placed,
            prefers_handoff=sampling.prefer_handoff,
        )

    def expected_tokens(self, request: ValidRequest, known_tokens: int) -> int:
        tokens, done = request.max_tokens, known_tokens - len(request.prompt_ids)
        if not request.sampling.ignore_eos:
            expected = self._lengths.expect(_kind(request), tokens)
            tokens = min(tokens, max(expected, request.sampling.min_tokens, 2 * done))
        return max(tokens - done, 1)

    async def _try_booking(
        self, demand: RequestFeatures, token_ids: list[int], cacheable: bool, bounds: Bounds
    ) -> Assignment | None:
        links, prefixes = candidates(self._fleet, demand, bounds, self._canary), {}
        families = {worker.kin: link for worker, link in links.items()} if len(links) > 1 else {}
        for kin, link in families.items():
            size = link.worker.block_size
            reusable = token_ids[: reusable_blocks(len(token_ids), size) * size]
            chain = extend_hashes([], salted(link.root, demand.cache_salt), reusable, size)
            family = [each for worker, each in links.items() if worker.kin == kin]
            holdings = await self._holdings(family, chain) if chain and cacheable else {}
            prefixes[kin] = Prefix(chain, holdings, cacheable)
        if links and all(link.alive and link.worker is worker for worker, link in links.items()):
            return self.choose(links, demand, prefixes, bounds.may_hand_off)
        return None

    def choose(
        self,
        links: dict[Worker, WorkerConnection],
        demand: RequestFeatures,
        prefixes: dict[bytes, Prefix],
        may_hand_off: bool = True,
    ) -> Assignment:
        charge = self.placer.choose(links, demand, prefixes, clock_ms(), may_hand_off)
        if isinstance(charge, Lateness):
            raise RefusalError(charge.cause, charge.message, charge.late_ms / 1e3)
        return Assignment(charge, links)

    async def _holdings(
        self, links: list[WorkerConnection], chain: list[bytes]
    ) -> dict[Worker, Holding]:
        if self._directory:
            workers = {link.peer.boot_id: link.worker for link in links}
            if (found := await self._directory.holdings(chain, list(workers))) is not None:
                return {workers[boot_id]: holding for boot_id, holding in found.items()}
        lengths = ((link.worker, link.memory.longest_prefix(chain)) for link in links)
        return {worker: Holding(blocks, blocks, 0) for worker, blocks in lengths if blocks}


def _kind(request: ValidRequest) -> tuple[str, ...]:
    return request.ticket.tenancy.name, request.shape, request.sampling.prompt_version
