"""Places or refuses each request, and charges its workers. Routers and the planner share it."""

import random
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from splitserve.core.holding import Holding
from splitserve.core.traffic import Traffic
from splitserve.router.routing.placement.facts import RequestFeatures, Worker
from splitserve.router.routing.placement.load import WorkerLoad
from splitserve.router.routing.placement.need import need_of
from splitserve.router.routing.placement.policy import Policy, place
from splitserve.router.routing.placement.promises import Promises
from splitserve.router.routing.placement.refusal import Lateness, judge
from splitserve.router.routing.placement.reservation import LoadReservation


class Prefix(NamedTuple):
    """A prompt among the workers of one fingerprint."""

    chain: list[bytes]
    holdings: dict[Worker, Holding]
    cacheable: bool


class Placer:
    """It never waits, so each request sees the charges of the one before."""

    def __init__(self, policy: Policy, rng: random.Random) -> None:
        self.placements = 0
        self.traffic = Traffic()
        self._elsewhere = Traffic()  # of that, what colocated, pooled and canary workers got
        self._policy, self._rng = policy, rng
        self._promises = Promises()

    @property
    def split_traffic(self) -> Traffic:
        """What the autoscaler's workers have been asked for."""
        return self.traffic.minus(self._elsewhere)

    def choose(
        self,
        workers: Collection[Worker],
        demand: RequestFeatures,
        prefixes: Mapping[bytes, Prefix],
        now_ms: float,
        may_hand_off: bool = True,
    ) -> LoadReservation | Lateness:
        demand.known = {kin: self._find(p, workers, demand, now_ms) for kin, p in prefixes.items()}
        policy = self._policy if may_hand_off else replace(self._policy, handoff="never")
        way, reason = place(list(workers), demand, policy, now_ms, self._rng)
        kin, known = way.decode.kin, demand.known.get(way.decode.kin, (b"", 0))
        if demand.is_new:
            _, blocks = known
            cached_tokens = blocks * way.decode.block_size
            self._count(need := need_of(demand, cached_tokens, way.decode, policy.tpot_slo_ms))
            if way.decode.pool or way.decode.role == "colocated":
                self._elsewhere = self._elsewhere.plus(need)
            if late := judge(way, demand, policy, now_ms):
                self._count(Traffic(requests=late.cause == "slo", missed=late.cause == "slo"))
                return late
        self.placements += 1
        way.decode.account.turn = (way.prefill or way.decode).account.turn = self.placements
        chain = prefixes[kin].chain if kin in prefixes else None
        return LoadReservation(
            way, reason, self._promises, demand.tenancy, now_ms, chain, known, demand.answers
        )

    def beside(
        self, first: LoadReservation, known_tokens: int, tokens: int, now_ms: float
    ) -> LoadReservation:
        """For another answer, of so many tokens, to a prompt whose blocks that worker holds."""
        blocks = 1 + tokens // first.way.decode.block_size
        stream = WorkerLoad(1, known_tokens + tokens // 2, tokens - 1, blocks)
        way = first.way._replace(
            prefill=None, holder=None, awaited_blocks=0, work_ms=0, stream=stream
        )
        return LoadReservation(way, first.reason, self._promises, first.tenancy, now_ms)

    def move(
        self, workers: list[Worker], demand: RequestFeatures, source: Worker, now_ms: float
    ) -> LoadReservation:
        """Away from `source`, which lends its blocks."""
        policy = replace(self._policy, name="predictive", handoff="never")
        way, reason = place(workers, demand, policy, now_ms, self._rng)
        way = way._replace(holder=source if way.decode.kin == source.kin else None)
        return LoadReservation(way, reason, self._promises, demand.tenancy, now_ms)

    def count_finished(self, ttft_ms: float, tpot_ms: float, on_canary: bool = False) -> None:
        is_late = ttft_ms > self._policy.ttft_slo_ms or tpot_ms > self._policy.tpot_slo_ms
        self._count(finished := Traffic(requests=1, missed=is_late))
        if on_canary:
            self._elsewhere = self._elsewhere.plus(finished)

    def _count(self, more: Traffic) -> None:
        self.traffic = self.traffic.plus(more)

    def _find(
        self, prefix: Prefix, workers: Collection[Worker], demand: RequestFeatures, now_ms: float
    ) -> tuple[bytes, int]:
        """Tell `demand` who has its blocks, or will. Gives the last of those, and their number."""
        chain, holdings, cacheable = prefix
        blocks = max(holdings.values(), default=(0,))[0]
        demand.holdings |= holdings
        demand.key = b"".join(chain[blocks : blocks + 1])
        found = self._promises.longest(chain, blocks, now_ms) if cacheable else None
        # A change of role gives a worker new facts, on the same account.
        if found and (owners := [w for w in workers if w.account is found[0].worker.account]):
            promise, blocks = found
            if promise.kept:
                demand.holdings[owners[0]] = Holding(blocks, blocks, 0)
            else:
                demand.promises[owners[0]] = blocks
        return b"".join(chain[blocks - 1 : blocks]), blocks
