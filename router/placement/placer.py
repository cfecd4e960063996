"""Places or refuses each request, and reserves its load. Routers and the planner share it."""

import bisect
import math
import random
from collections.abc import Mapping
from dataclasses import replace

from splitserve.core.tenancy import Tenancy
from splitserve.core.traffic import Traffic
from splitserve.router.placement.facts import KnownPrefix, RequestFeatures, RouteCandidate, Worker
from splitserve.router.placement.lateness import Lateness, judge
from splitserve.router.placement.load import WorkerLoad
from splitserve.router.placement.overload import OverloadControl
from splitserve.router.placement.policy import Policy, place
from splitserve.router.placement.prefixes import Prefix, PrefixIndex
from splitserve.router.placement.shortlist import SMALL_GROUP, WorkerIndex

_NO_PREFIX = KnownPrefix()


class LoadReservation:
    """What a chosen route adds to its workers' accounts, from then until the job ends."""

    def __init__(
        self,
        route: RouteCandidate,
        reason: str,
        index: PrefixIndex,
        tenancy: Tenancy,
        now_ms: float,
        chain: list[bytes] | None = None,
        known: KnownPrefix = _NO_PREFIX,
        answers: int = 1,
    ) -> None:
        """The index is told of the blocks in `chain`, and of none if that is None."""
        self.route = route
        self.reason = reason
        self.tenancy = tenancy
        self.chain = chain
        self._computer = route.prefill or route.decode
        self._index = index
        self._known = known
        self._promise = index.promise(self._computer, chain or [], known.blocks)
        self._made_ms = now_ms
        # The other answers are assigned at its first token. Until then their load is reserved here.
        self._until_start = WorkerLoad(*((answers - 1) * figure for figure in route.stream[:3]))
        if route.work_ms and not route.is_short_prompt:
            self._until_start = self._until_start._replace(
                late_streams=answers, late_context_tokens=answers * route.stream.context_tokens
            )
        route.decode.account.add_stream(route.stream.plus(self._until_start), tenancy)
        route.decode.account.share_prefix(self._known.last_hash, 1)
        if route.work_ms:
            self._computer.account.add_prompt(
                self, route.work_ms, now_ms, route.is_short_prompt, tenancy
            )

    @property
    def started(self) -> bool:
        return self._promise.is_computed

    def start(self, now_ms: float) -> None:
        """The first token has come."""
        route = self.route
        # A long prompt's own error would drown the overhead.
        if route.is_short_prompt and route.work_ms:
            late_ms = now_ms - self._made_ms - route.ttft_ms
            route.decode.account.learn_overhead(bool(route.prefill), late_ms)
        self._end_waiting(now_ms)
        self._index.keep(self._promise, now_ms, reader=route.decode)

    def end(self, now_ms: float) -> None:
        """By now `chain` may have been extended with the answer's blocks."""
        self._end_waiting(now_ms)
        self.route.decode.account.end_stream(self.route.stream, self.tenancy)
        self.route.decode.account.share_prefix(self._known.last_hash, -1)
        if not self.started:
            self._index.withdraw(self._promise)
        elif self.chain is not None:  # a conversation's next turn may come at once
            promise = self._index.promise(self.route.decode, self.chain, self._known.blocks)
            self._index.keep(promise, now_ms)

    def _end_waiting(self, now_ms: float) -> None:
        self._computer.account.end_prompt(self, now_ms)
        self.route.decode.account.end_stream(self._until_start, self.tenancy)
        self._until_start = WorkerLoad()


class Placer:
    """It never waits, so each request sees the load reservation of the one before."""

    def __init__(self, policy: Policy, rng: random.Random, index: PrefixIndex) -> None:
        self.placements = 0
        self.traffic = Traffic()
        self.overload = OverloadControl(policy)
        self._elsewhere = Traffic()  # of that, what colocated, pooled and canary workers got
        self._policy = policy
        self._rng = rng
        self._index = index

    @property
    def split_traffic(self) -> Traffic:
        """What the autoscaler's workers have been asked for."""
        return self.traffic.minus(self._elsewhere)

    def draw(self, workers: WorkerIndex) -> list[Worker]:
        """Those to price, beside the prompt's holders. A baseline looks at all of the home."""
        return workers.draw(self._rng) if self._policy.name == "predictive" else workers.home

    def to_look_up(self, workers: WorkerIndex, drawn: list[Worker]) -> list[Worker]:
        """Those to name to the directory. Each costs it time, so a large home is sampled."""
        if self._policy.name == "predictive" or not workers.is_large:
            return drawn
        return self._rng.sample(drawn, min(len(drawn), SMALL_GROUP))

    def choose(
        self,
        workers: WorkerIndex,
        drawn: list[Worker],
        features: RequestFeatures,
        prefixes: Mapping[bytes, Prefix],
        now_ms: float,
        may_hand_off: bool = True,
    ) -> LoadReservation | Lateness:
        for kv_key, prefix in prefixes.items():
            if workers.is_large:
                prefix, drawn = self._index.narrow(prefix, workers, drawn, now_ms)
            self._index.locate(kv_key, prefix, drawn, features, now_ms)
        features.passes_flood = self.overload.passes_flood(features.tenancy, now_ms)
        policy = self._policy if may_hand_off else replace(self._policy, handoff="never")
        drawn_from = len(workers.home) if workers.is_large else 0
        route, reason = place(drawn, features, policy, now_ms, self._rng, drawn_from)
        kv_key = route.decode.kv_key
        known = features.known.get(kv_key, KnownPrefix())
        if features.is_new:
            cached_tokens = known.blocks * route.decode.block_size
            need = need_of(features, cached_tokens, route.decode, policy.tpot_slo_ms)
            self._count(need)
            if route.decode.pool or route.decode.role == "colocated":
                self._elsewhere = self._elsewhere.plus(need)
            late = judge(route, features, policy, now_ms)
            if late := late or self.overload.judge(route, features, now_ms):
                if late.cause != "deadline":
                    self._count(Traffic(requests=1, missed=1))
                return late
        self.placements += 1
        route.decode.account.turn = (route.prefill or route.decode).account.turn = self.placements
        chain = prefixes[kv_key].chain if kv_key in prefixes else None
        return LoadReservation(
            route, reason, self._index, features.tenancy, now_ms, chain, known, features.answers
        )

    def beside(
        self, first: LoadReservation, known_tokens: int, tokens: int, now_ms: float
    ) -> LoadReservation:
        """For another answer, of so many tokens, to a prompt whose blocks that worker holds."""
        blocks = first.route.decode.layout.stream_blocks(tokens + 1)
        stream = WorkerLoad(1, known_tokens + tokens // 2, tokens - 1, blocks)
        route = first.route._replace(
            prefill=None, holder=None, awaited_blocks=0, work_ms=0, stream=stream
        )
        return LoadReservation(route, first.reason, self._index, first.tenancy, now_ms)

    def move(
        self, workers: list[Worker], features: RequestFeatures, source: Worker, now_ms: float
    ) -> LoadReservation:
        """Places an answer that leaves `source`, and pulls its blocks from there."""
        policy = replace(self._policy, name="predictive", handoff="never")
        route, reason = place(workers, features, policy, now_ms, self._rng)
        route = route._replace(holder=source if route.decode.kv_key == source.kv_key else None)
        return LoadReservation(route, reason, self._index, features.tenancy, now_ms)

    def count_finished(self, ttft_ms: float, tpot_ms: float, on_canary: bool = False) -> None:
        is_late = ttft_ms > self._policy.ttft_slo_ms or tpot_ms > self._policy.tpot_slo_ms
        finished = Traffic(requests=1, missed=is_late)
        self._count(finished)
        if on_canary:
            self._elsewhere = self._elsewhere.plus(finished)

    def _count(self, more: Traffic) -> None:
        self.traffic = self.traffic.plus(more)


def need_of(
    features: RequestFeatures, cached_tokens: int, worker: Worker, tpot_slo_ms: float
) -> Traffic:
    """The time that a request needs of each side, if such workers just fill their batches."""
    cost, end, steps = worker.cost, features.prompt_tokens, features.output_tokens - 1
    token_ms = cost.predict_ms(0, 0, worker.chunk_tokens) / worker.chunk_tokens
    prefill_ms = (end - cached_tokens) * token_ms + cost.pairs_ms((end**2 - cached_tokens**2) / 2)
    batch, step_ms = largest_batch(worker, end + steps / 2, tpot_slo_ms)
    # Its place in a batch is taken from the start, while its prompt is still being computed.
    return Traffic(prefill_ms, (prefill_ms + features.answers * steps * step_ms) / batch)


def largest_batch(worker: Worker, context_tokens: float, tpot_slo_ms: float) -> tuple[int, float]:
    """The batch that the running slots, the pool and the SLO allow, and its step's time."""

    def step_ms(batch: int) -> float:
        return worker.cost.predict_ms(batch, batch * context_tokens)

    stream_blocks = worker.layout.stream_blocks(math.ceil(context_tokens))
    most = min(worker.max_streams, worker.total_blocks // stream_blocks)
    batch = bisect.bisect(range(1, most + 1), tpot_slo_ms, key=step_ms) or 1
    return batch, step_ms(batch)
