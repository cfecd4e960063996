"""Picks the cheapest route that keeps the SLOs, or does as a baseline says."""

import math
import random
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from splitserve.config import Config
from splitserve.router.placement.estimates import Estimates, PrefillEstimate
from splitserve.router.placement.facts import RequestFeatures, RouteCandidate, Worker

TINY_OUTPUT_TOKENS = 8
_SPILL_FACTOR = 2  # a request leaves its pool where staying costs so many times as much
_HOLDERS, _SAMPLED = 2, 3  # priced of each role: those that hold the most, and some at random
_STALE_ROUNDS = 4  # in which a worker was passed over, until its fit is doubted
_NOISE = 0.02  # so that routers with one view do not all break a near tie the same way


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    name: str = "predictive"
    handoff: str = "auto"
    handoff_min_tokens: int = 256
    ttft_slo_ms: float = math.inf
    tpot_slo_ms: float = math.inf
    overload_wait_ms: float = math.inf

    @classmethod
    def of(cls, config: Config) -> "Policy":
        return cls(
            name=config.routing_policy,
            handoff=config.handoff,
            handoff_min_tokens=config.handoff_min_tokens,
            ttft_slo_ms=config.ttft_slo_ms or math.inf,
            tpot_slo_ms=config.tpot_slo_ms or math.inf,
            overload_wait_ms=config.overload_wait_ms,
        )


def place(
    workers: Sequence[Worker],
    features: RequestFeatures,
    policy: Policy,
    now_ms: float,
    rng: random.Random,
    drawn_from: int = 0,
) -> tuple[RouteCandidate, str]:
    """Gives the route and the reason for it. Each of `workers` has room for the prompt.

    If they are a shortlist, `drawn_from` says how many take turns on it.
    """
    sources = [worker for worker in workers if worker.role == "prefill"]
    generators = [worker for worker in workers if worker.role != "prefill"]
    notes = []
    if not generators:
        generators, sources = sources, []
        notes.append("no decode worker is ready, so a prefill worker generates")
    elif policy.handoff != "auto":
        sources = [] if policy.handoff == "never" else sources
        notes.append(f"handoff is {policy.handoff}")
    elif features.prefers_handoff:
        policy = replace(policy, handoff="always")
        lack = "" if sources else ", but no prefill worker is ready"
        notes.append(f"the request prefers a hand-off{lack}")
    choice = _RouteChooser(features, policy, Estimates(features, now_ms), rng, drawn_from)
    choose = choice.predict if policy.name == "predictive" else choice.follow_baseline
    route, reason = choose(generators, sources)
    if sources and all(source.kv_key != route.decode.kv_key for source in sources):
        notes.append("no prefill worker with the same fingerprint is ready")
    return route, "; ".join([*notes, reason])


class _RouteChooser:
    def __init__(
        self,
        features: RequestFeatures,
        policy: Policy,
        estimates: Estimates,
        rng: random.Random,
        drawn_from: int,
    ) -> None:
        self._features, self._policy, self._estimates, self._rng = features, policy, estimates, rng
        self._drawn_from = drawn_from
        self._away: set[Worker] = set()  # outside the request's pool
        self._discounts: dict[Worker, float] = {}
        self._seed = zlib.crc32(features.key) if features.key else rng.getrandbits(32)

    def predict(
        self, generators: list[Worker], sources: list[Worker]
    ) -> tuple[RouteCandidate, str]:
        features, estimates, handoff = self._features, self._estimates, self._policy.handoff
        sources = self._shortlist(sources)
        routes: list[RouteCandidate] = []
        offers = {
            kv_key: self._offers(sources, kv_key)
            for kv_key in {worker.kv_key for worker in sources}
        }
        for worker in self._shortlist(generators):
            own = offers.get(worker.kv_key, [])
            if handoff == "always" or estimates.uncached_tokens(worker) > worker.block_size:
                routes += [estimates.handoff(offer, worker) for offer in own]
            if not own or handoff == "auto":
                routes += self._local_routes(worker)
        if handoff == "auto" and features.output_tokens * features.answers <= TINY_OUTPUT_TOKENS:
            for worker in sources:
                if worker.max_model_len >= features.longest_tokens:
                    routes += self._local_routes(worker)
        best, *others = sorted(routes, key=self._rank)
        reason = f"{_describe(best)} {self._verdict(best)}"
        if runner_up := next((route for route in others if _kind(route) != _kind(best)), None):
            reason += f", and {_describe(runner_up)} {self._verdict(runner_up)}"
        if away := self._away & {best.decode, best.prefill}:
            reason += f"; it spills over to {' and '.join(sorted(worker.id for worker in away))}"
        return best, reason

    def follow_baseline(
        self, generators: list[Worker], sources: list[Worker]
    ) -> tuple[RouteCandidate, str]:
        """No baseline pulls from a holder, and only `threshold` looks at the caches."""
        policy, estimates = self._policy, self._estimates

        def own(worker: Worker, for_peer: bool) -> PrefillEstimate:
            return estimates.prefills(worker, for_peer=for_peer, may_pull=False)[0]

        def busyness(worker: Worker) -> float:
            load = estimates.load(worker)
            return load.backlog_ms if worker.role == "prefill" else load.streams

        measures: dict[str, Callable[[Worker], float]] = {
            "round_robin": lambda _: 0,
            "least_loaded": busyness,
            "threshold": lambda worker: estimates.local(own(worker, False)).cost_ms,
        }

        def pick(workers: list[Worker]) -> Worker:
            return min(
                self._home(workers), key=lambda w: (measures[policy.name](w), w.account.turn)
            )

        decode = pick(generators)
        tokens, what = self._features.prompt_tokens, "prompt tokens"
        if policy.name == "threshold":
            tokens, what = estimates.uncached_tokens(decode), "uncached prompt tokens"
        is_long = tokens >= policy.handoff_min_tokens and decode.role == "decode"
        reason = f"{policy.name}: {tokens:,} {what}"
        if policy.handoff == "auto":
            reason += f", and a hand-off starts at {policy.handoff_min_tokens:,}"
        compatible = [source for source in sources if source.kv_key == decode.kv_key]
        if compatible and (is_long or policy.handoff == "always"):
            return estimates.handoff(own(pick(compatible), True), decode), reason
        return estimates.local(own(decode, False)), reason

    def _offers(self, sources: list[Worker], kv_key: bytes) -> list[PrefillEstimate]:
        """The cheapest and the soonest plan for a prefill worker to have the prompt's blocks."""
        offers = [
            offer
            for worker in sources
            if worker.kv_key == kv_key
            for offer in self._estimates.prefills(worker, for_peer=True, may_pull=True)
            if offer.work_ms or self._policy.handoff == "always"  # or else a pull is sooner
        ]
        if not offers:
            return []
        cheapest = min(
            offers, key=lambda o: (o.cost_ms * self._bias(o.worker), o.worker.account.turn)
        )
        soonest = min(offers, key=lambda offer: offer.wait_ms + offer.work_ms)
        if soonest is cheapest or self._policy.ttft_slo_ms == math.inf:
            return [cheapest]
        return [cheapest, soonest]

    def _local_routes(self, worker: Worker) -> list[RouteCandidate]:
        prefills = self._estimates.prefills(worker, for_peer=False, may_pull=True)
        return [self._estimates.local(prefill) for prefill in prefills]

    def _home(self, workers: list[Worker]) -> list[Worker]:
        dedicated = [w for w in workers if w.pool and w.is_dedicated_to(self._features)]
        return dedicated or [worker for worker in workers if not worker.pool] or workers

    def _shortlist(self, workers: list[Worker]) -> list[Worker]:
        home = self._home(workers)
        away = set(workers).difference(home) if len(home) < len(workers) else set()
        self._away |= away
        likely = self._likely(home)
        self._doubt_stale_fits(likely, _STALE_ROUNDS * (self._drawn_from or len(workers)))
        return likely + self._likely([w for w in workers if w in away] if away else [])

    def _doubt_stale_fits(self, workers: list[Worker], turns: int) -> None:
        """Only work corrects a fit, so a worker that once stalled must be tried again."""
        oldest = max((worker.account.turn for worker in workers), default=0) - turns
        stale = [worker for worker in workers if worker.account.turn < oldest]
        for tokens in (1, workers[0].chunk_tokens) if stale else ():
            step_ms = {worker: worker.cost.predict_ms(0, 0, tokens) for worker in workers}
            for worker in stale:
                discount = (1 - _NOISE) * min(step_ms.values()) / step_ms[worker]
                self._discounts[worker] = min(discount, self._discounts.get(worker, 1))

    def _likely(self, workers: list[Worker]) -> list[Worker]:
        if len(workers) <= _HOLDERS + _SAMPLED:
            return workers
        among = set(workers).__contains__
        chosen = [*islice(filter(among, self._estimates.holders), _HOLDERS)]
        chosen += filter(among, self._features.promises)
        return list(dict.fromkeys(chosen + self._rng.sample(workers, _SAMPLED)))

    def _bias(self, worker: Worker) -> float:
        bias = _SPILL_FACTOR if worker in self._away else self._discounts.get(worker, 1)
        if worker.account.others is None:
            return bias
        mixed = zlib.crc32(worker.id.encode(), self._seed) * 0x9E3779B1 % 2**32
        return bias * (1 + _NOISE * mixed / 2**32)

    def _rank(self, route: RouteCandidate) -> tuple[bool, bool, float, int, int]:
        """TPOT comes first, because a route that breaks it does so for every stream there."""
        cost_ms = route.cost_ms * self._bias(route.decode)
        if route.prefill:
            cost_ms += route.ttft_ms * (self._bias(route.prefill) - 1)
        turns = route.decode.account.turn, route.prefill.account.turn if route.prefill else 0
        ttft_ms = route.ttft_ms * self._discounts.get(route.prefill or route.decode, 1)
        return self._breaks_tpot(route), ttft_ms > self._policy.ttft_slo_ms, cost_ms, *turns

    def _breaks_tpot(self, route: RouteCandidate) -> bool:
        has_streams = route.stream.output_tokens or self._estimates.load(route.decode).output_tokens
        tpot_ms = route.tpot_ms * self._discounts.get(route.decode, 1)
        return tpot_ms > self._policy.tpot_slo_ms and bool(has_streams)

    def _verdict(self, route: RouteCandidate) -> str:
        breaks_tpot, misses_ttft, *_ = self._rank(route)
        verdict = f"costs {route.cost_ms:,.0f} ms"
        slos = {"TTFT": misses_ttft, "TPOT": breaks_tpot}
        if missed := [name for name, is_missed in slos.items() if is_missed]:
            verdict += f" and misses the {' and '.join(missed)} SLO"
        return verdict


def _kind(route: RouteCandidate) -> tuple[bool, bool, bool]:
    return bool(route.prefill), bool(route.holder), route.decode.role == "prefill"


def _describe(route: RouteCandidate) -> str:
    where = f"prefill on {route.decode.id}"
    if route.prefill:
        where = f"a hand-off from {route.prefill.id}"
    elif route.decode.role == "prefill":
        where = f"all of it on {route.decode.id}"
    return f"{where} after a pull from {route.holder.id}" if route.holder else where
