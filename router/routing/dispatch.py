"""Gathers what placement needs, and assigns a request to the workers that it chooses."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import AsyncIterator, Hashable
from typing import Protocol

from splitserve.config import Config
from splitserve.core.block_hash import PackedIds, reusable_blocks, salted
from splitserve.core.errors import RouterUnavailableError
from splitserve.core.holding import Holding
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.quotas import RefusalError
from splitserve.router.admission.request import Subrequest
from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.placement.lateness import Lateness
from splitserve.router.placement.placer import Placer
from splitserve.router.placement.policy import Policy
from splitserve.router.placement.prefixes import Prefix, PrefixIndex
from splitserve.router.routing.assignment import Assignment, clock_ms
from splitserve.router.routing.candidates import Bounds, CandidateCache, Candidates
from splitserve.router.routing.hashes import hash_prompt
from splitserve.router.routing.retries import Suspects
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry

_WORKER_WAIT_S = 60  # for a request that was accepted: long enough to replace a small worker
_FIRST_GUESS_TOKENS = 256
_RATE = 0.05
_MAX_KINDS = 1024


class OutputLengths:
    """How long answers turn out to be, since `max_tokens` is often absent or far too high.

    It keeps a running mean for each kind of request and each power of two of `max_tokens`.
    """

    def __init__(self) -> None:
        self._means: dict[Hashable, tuple[float, int]] = {}  # and the answers that it has seen

    def expect(self, kind: Hashable, max_tokens: int) -> int:
        mean, _ = self._means.get((kind, max_tokens.bit_length()), (_FIRST_GUESS_TOKENS, 0))
        return max(min(round(mean), max_tokens), 1)

    def learn(self, kind: Hashable, max_tokens: int, tokens: int) -> None:
        key = kind, max_tokens.bit_length()
        # The first guess counts as one answer, so that a single short one misleads nobody.
        mean, seen = self._means.pop(key, (min(_FIRST_GUESS_TOKENS, max_tokens), 1))
        self._means[key] = mean + max(2 / (seen + 2), _RATE) * (tokens - mean), seen + 1
        if len(self._means) > _MAX_KINDS:
            del self._means[next(iter(self._means))]


class Assigner(Protocol):
    """Finds workers for a request's answers. It is a dispatcher, or it picks one of two."""

    suspects: Suspects

    async def assign(
        self, request: Subrequest, token_ids: PackedIds, cacheable: bool, bounds: Bounds
    ) -> Assignment: ...

    def track_of(self, connection: WorkerConnection) -> "Dispatcher":
        """The dispatcher that places answers beside that worker, or away from it."""

    def learn(self, request: Subrequest, output_tokens: int) -> None: ...


@contextlib.asynccontextmanager
async def waiting_for_worker(since_s: float | None = None) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_WORKER_WAIT_S - (time.monotonic() - since_s if since_s else 0)):
            yield
    except TimeoutError:
        raise RouterUnavailableError(f"no worker became ready in {_WORKER_WAIT_S} s") from None


class Dispatcher:
    """Assigns requests to the workers of one track: the stable ones, or the canaries."""

    def __init__(
        self,
        config: Config,
        registry: WorkerRegistry,
        directory: Directory | None,
        canary: bool = False,
    ) -> None:
        self.suspects = Suspects(registry)
        self._canary = canary
        self._registry = registry
        self._candidates = CandidateCache(registry, canary)
        self._directory = directory
        self._lengths = OutputLengths()
        self.placer = Placer(Policy.of(config), random.Random(), PrefixIndex())

    async def assign(
        self, request: Subrequest, token_ids: PackedIds, cacheable: bool, bounds: Bounds
    ) -> Assignment:
        """A prompt to be scored is not `cacheable`. A new request may be refused as too late."""
        async with waiting_for_worker(None if self._canary else self._registry.unserved_since_s):
            while not (assignment := await self.try_assign(request, token_ids, cacheable, bounds)):
                if self._registry.closed:
                    raise RouterUnavailableError("the router is shutting down")
                if not self.has_room(request, len(token_ids), bounds):
                    await self._registry.next_change()
        return assignment

    async def try_assign(
        self, request: Subrequest, token_ids: PackedIds, cacheable: bool, bounds: Bounds
    ) -> Assignment | None:
        """None if no worker has room, or if the workers changed during the look-up."""
        features = self._features(request, len(token_ids))
        found = self._candidates.get(features, bounds)
        drawn, prefixes = self.placer.draw(found.index), {}
        if len(found.connections) > 1:
            prefixes = await self._prefixes(found, drawn, token_ids, request.cache_salt, cacheable)
        if (latest := self._candidates.get(features, bounds)) is not found:
            # A large fleet is always changing, so only a change among these is worth a new try.
            holders = [w for prefix in prefixes.values() for w in prefix.holdings or ()]
            if not all(worker in latest.connections for worker in drawn + holders):
                return None
        if not drawn:
            return None
        assignment = self.choose(latest, drawn, features, prefixes, bounds.may_hand_off)
        request.context.is_placed = True
        return assignment

    def track_of(self, connection: WorkerConnection) -> "Dispatcher":
        return self

    def has_room(self, request: Subrequest, known_tokens: int, bounds: Bounds) -> bool:
        features = self._features(request, known_tokens)
        return bool(self._candidates.get(features, bounds).connections)

    def assign_beside(
        self, first: Assignment, request: Subrequest, known_tokens: int
    ) -> Assignment:
        """For another answer to a prompt whose blocks that decode worker already holds."""
        tokens = self.expected_tokens(request, known_tokens)
        reservation = self.placer.beside(first.reservation, known_tokens, tokens, clock_ms())
        return Assignment(reservation, {first.route.decode: first.decode})

    def assign_move(
        self,
        request: Subrequest,
        token_ids: PackedIds,
        origin: WorkerConnection,
        target: WorkerConnection | None = None,
    ) -> Assignment | None:
        """Moves an answer off the draining worker that holds its blocks, if another can take it."""
        features, source = self._features(request, len(token_ids)), origin.worker
        features.answers = 1
        blocks = reusable_blocks(len(token_ids), source.block_size)
        features.holdings[source] = Holding(blocks, blocks, 0)
        if target:
            options = {target.worker: target}
        else:
            found = self._candidates.get(features, Bounds(origin.revision))
            options = {
                worker: found.connections[worker] for worker in self.placer.draw(found.index)
            }
        connections = {worker: each for worker, each in options.items() if each.takes_work}
        if not connections:
            return None
        reservation = self.placer.move(list(connections), features, source, clock_ms())
        return Assignment(reservation, connections | {source: origin})

    def learn(self, request: Subrequest, output_tokens: int) -> None:
        if not request.sampling.ignore_eos:
            self._lengths.learn(_kind(request), request.max_tokens, output_tokens)

    def _features(self, request: Subrequest, known_tokens: int) -> RequestFeatures:
        sampling, deadline_s = request.sampling, request.context.deadline_s
        is_endless = sampling.ignore_eos and not (sampling.stop or sampling.stop_token_ids)
        return RequestFeatures(
            shape=request.shape,
            prompt_tokens=known_tokens,
            output_tokens=self.expected_tokens(request, known_tokens),
            longest_tokens=request.longest_tokens,
            least_tokens=request.max_tokens if is_endless else sampling.min_tokens,
            timeout_ms=math.inf if deadline_s is None else deadline_s * 1e3 - clock_ms(),
            answers=sampling.n if known_tokens == len(request.prompt_ids) else 1,
            tenancy=request.context.tenancy,
            open_answers=request.context.quota.open_answers,
            is_new=not request.context.is_placed,
            prefers_handoff=sampling.prefer_handoff,
        )

    def expected_tokens(self, request: Subrequest, known_tokens: int) -> int:
        tokens, done = request.max_tokens, known_tokens - len(request.prompt_ids)
        if not request.sampling.ignore_eos:
            expected = self._lengths.expect(_kind(request), tokens)
            tokens = min(tokens, max(expected, request.sampling.min_tokens, 2 * done))
        return max(tokens - done, 1)

    async def _prefixes(
        self,
        found: Candidates,
        drawn: list[Worker],
        token_ids: PackedIds,
        cache_salt: str,
        cacheable: bool,
    ) -> dict[bytes, Prefix]:
        """Hashes the prompt and looks it up, once for each KV compatibility key."""
        prefixes = {}
        for kv_key, connection in found.roots.items():
            size = connection.worker.block_size
            blocks = reusable_blocks(len(token_ids), size)
            chain = hash_prompt(salted(connection.root, cache_salt), token_ids, blocks, size)
            holdings: dict[Worker, Holding] | None = {}
            if chain and cacheable:
                holdings = await self._look_up(found, drawn, kv_key, chain)
            prefixes[kv_key] = Prefix(chain, holdings, cacheable)
        return prefixes

    def choose(
        self,
        found: Candidates,
        drawn: list[Worker],
        features: RequestFeatures,
        prefixes: dict[bytes, Prefix],
        may_hand_off: bool = True,
    ) -> Assignment:
        now_ms = clock_ms()
        reservation = self.placer.choose(
            found.index, drawn, features, prefixes, now_ms, may_hand_off
        )
        if isinstance(reservation, Lateness):
            raise RefusalError(reservation.cause, reservation.message, reservation.late_ms / 1e3)
        return Assignment(reservation, found.connections)

    async def _look_up(
        self, found: Candidates, drawn: list[Worker], kv_key: bytes, chain: list[bytes]
    ) -> dict[Worker, Holding] | None:
        """What the drawn workers hold, and the best holders. None if no directory answers."""
        if not self._directory:
            return None
        named = self.placer.to_look_up(found.index, [w for w in drawn if w.kv_key == kv_key])
        boot_ids = [found.connections[worker].peer.boot_id for worker in named]
        listed = await self._directory.holdings(chain, boot_ids)
        if listed is None:
            return None
        holdings = ((found.by_boot_id.get(boot_id), held) for boot_id, held in listed.items())
        return {worker: held for worker, held in holdings if worker and worker.kv_key == kv_key}


def _kind(request: Subrequest) -> tuple[str, ...]:
    return request.context.tenancy.name, request.shape, request.sampling.prompt_version
