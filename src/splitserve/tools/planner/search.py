"""Chooses which setups to simulate: splits from coarse to fine, then the best ones' settings."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.config import Config
from splitserve.loadtest.load.workload import Workload
from splitserve.tools.planner.deployment import MAX_WORKERS, Setting
from splitserve.tools.planner.goodput import (
    FindGoodputs,
    GoodputQuery,
    Outcome,
    Setup,
    Simulator,
    in_processes,
)
from splitserve.tools.planner.hardware import Costs, any_layout
from splitserve.tools.planner.requests import Sample, first_outlines

NOISE = 1.03  # a goodput must be so many times another's to count as higher
_FEW_PLACES = 8  # of so many, every split is simulated
_MOST_SCREENED = 16  # a larger cluster is screened on so many of its largest workers, to save time
_LEAST_REQUESTS, _MOST_REQUESTS = 1_000, 50_000
_TTFT_SLOS, _LIFETIMES = 8, 4  # in a run: a shorter one hides an overload in queues and batches
_TUNING_ROUNDS = 3
_ECONOMY_OF_SCALE = 1.2  # for a first guess only: more workers share their peaks and caches


def worker_sizes(config: Config) -> list[int]:
    """The numbers of ranks that a search uses. Colocated workers are tried with each."""
    given = {config.tensor_parallel_size} - {1}
    return sorted({config.ranks("prefill"), config.ranks("decode"), *given})


class Budget:
    """The setups that a number of GPUs allows.

    Each has a place: 0 for colocated workers, and from 1 for the splits, by their prefill workers.
    """

    def __init__(self, config: Config, gpus: int) -> None:
        base = Setup.of(config)._replace(prefill=0, decode=0, colocated=0)
        sizes = worker_sizes(config)
        prefill, decode, _ = base.sizes
        self.gpus = gpus
        self.colocated = [
            base._replace(
                colocated=gpus // size,
                tensor_parallel_size=size if sizes != [1] else None,
                prefill_tensor_parallel_size=None,
                decode_tensor_parallel_size=None,
            )
            for size in sizes
            if size <= gpus
        ]
        # Of splits with as many decode workers, the last leaves no room for another worker.
        most = {(gpus - n * prefill) // decode: n for n in range(1, (gpus - decode) // prefill + 1)}
        self.splits = [base._replace(prefill=n, decode=rest) for rest, n in most.items()]
        self.places = len(self.splits) + 1
        self._places = {split.prefill: place for place, split in enumerate(self.splits, 1)}

    def place(self, setup: Setup) -> int:
        return self._places.get(setup.prefill, 0)

    def at(self, place: int) -> list[Setup]:
        return [self.splits[place - 1]] if place else self.colocated

    def moved(self, setup: Setup, place: int) -> Setup:
        """The split at that place, with this one's settings."""
        split = self.splits[place - 1]
        return setup._replace(prefill=split.prefill, decode=split.decode)

    def enlarged(self, setup: Setup, smaller: "Budget") -> Setup:
        if setup.colocated:
            return setup._replace(colocated=self.gpus // setup.sizes[2])
        return self.moved(setup, round(smaller.place(setup) * self.places / smaller.places))


class Ranking(NamedTuple):
    budget: Budget
    screened_budget: Budget  # perhaps a smaller one
    screened: list[Outcome]  # best first, as are the finalists
    finalists: list[Outcome]  # the best split and the best colocated setup, on more requests
    screened_requests: int
    final_requests: int
    needed_requests: int  # for queues and batches to settle
    tried_in_vain: int  # other settings, that were no better

    @property
    def best(self) -> Outcome | None:
        """A split must be clearly better, since it has more that can go wrong."""
        split, colocated = self.best_of(colocated=False), self.best_of(colocated=True)
        if split and colocated:
            return split if split.goodput_per_s > NOISE * colocated.goodput_per_s else colocated
        return split or colocated

    def best_of(self, *, colocated: bool) -> Outcome | None:
        kind = (o for o in self.finalists if bool(o.setup.colocated) == colocated)
        return next((outcome for outcome in kind if outcome.goodput_per_s), None)


class _Need(NamedTuple):
    """The GPU time that a mean request needs of each role, and how long a run must last."""

    prefill_ms: float
    decode_ms: float
    run_s: float

    @property
    def total_ms(self) -> float:
        return self.prefill_ms + self.decode_ms


@dataclass(frozen=True, slots=True, kw_only=True)
class Planner:
    config: Config  # with both SLOs
    hardware: Costs
    workload: Workload
    requests: int | None = None  # in each run. Default: by the SLOs and the rate
    every_split: bool = False
    on_progress: Callable[[str], None] = field(default=lambda news: None)
    unit: str = "worker"  # what progress calls a GPU

    def rank(self, gpus: int) -> Ranking:
        """A worker takes a GPU for each of its ranks."""
        need = self._estimate_need()
        needed = round(need.run_s * 1e3 * gpus / need.total_ms)
        most_screened = _MOST_SCREENED * worker_sizes(self.config)[-1]
        few = gpus if self.every_split else min(gpus, most_screened)
        budget, small = Budget(self.config, gpus), Budget(self.config, few)
        count = min(max(needed * few // gpus, _LEAST_REQUESTS), _MOST_REQUESTS // 2)
        final = min(max(len(self.workload.trace), 2 * count, needed), _MOST_REQUESTS)
        count, final = self.requests or count, self.requests or final
        sample = self._sample(final)
        with in_processes(Simulator(self.config, self.hardware, sample)) as find_goodputs:
            search = _Search(self, small, count, need, find_goodputs)
            search.try_splits()
            search.try_settings()
            screened = _ranked(search.outcomes.values())
            finalists = search.leaders()
            if (final > count or few < gpus) and screened[0].goodput_per_s:
                gain = (gpus / few) ** _ECONOMY_OF_SCALE
                queries = [
                    GoodputQuery(budget.enlarged(o.setup, small), final, o.goodput_per_s * gain)
                    for o in finalists
                    if o.goodput_per_s
                ]
                finalists = search.run("longer runs", queries)
                if few < gpus or len(self.workload.trace) > count:  # either moves the ratio
                    finalists = [search.climb(outcome, budget, final) for outcome in finalists]
            else:
                final = count
        vain = search.tried_in_vain
        return Ranking(budget, small, screened, _ranked(finalists), count, final, needed, vain)

    def rank_for_rate(self, rate_per_s: float) -> Ranking:
        """Ranks the fewest GPUs that reach the rate, or else the last number that was tried."""
        sizes = worker_sizes(self.config)
        one_split = self.config.ranks("prefill") + self.config.ranks("decode")
        unit = math.gcd(*sizes)  # GPUs are counted in units of so many
        units = math.ceil(rate_per_s * self._estimate_need().total_ms / 1e3 / unit)
        too_few = sizes[0] // unit - 1
        most = MAX_WORKERS * sizes[0] // unit
        enough = None
        while True:
            units = min(max(units, too_few + 1), most)
            ranking = self.rank(unit * units)
            goodput_per_s = ranking.best.goodput_per_s if ranking.best else 0
            if goodput_per_s >= rate_per_s:
                enough = ranking
                most = units - 1
            else:
                too_few = units
            is_hopeless = not goodput_per_s and unit * units >= one_split
            if too_few >= most or is_hopeless:
                return enough or ranking
            units = math.ceil(units * rate_per_s / (goodput_per_s or math.inf))

    def _sample(self, requests: int) -> Sample:
        outlines = first_outlines(self.workload, requests)
        return Sample.of(outlines, self.config.block_size, any_layout(self.hardware))

    def _estimate_need(self) -> _Need:
        config = self.config
        assert config.ttft_slo_ms and config.tpot_slo_ms
        sample = self._sample(2 * _LEAST_REQUESTS)
        sizes = config.ranks("prefill"), config.ranks("decode")
        prefill, decode = (
            Setting(
                config.model_copy(update={"tensor_parallel_size": size, "prefill": 0}),
                self.hardware,
                sample.block_tokens,
            ).facts("", "colocated")
            for size in sizes
        )
        prefill_ms = sizes[0] * sample.need(prefill, config.tpot_slo_ms).prefill_ms
        decode_ms = sizes[1] * sample.need(decode, config.tpot_slo_ms).decode_ms
        lifetime_s = sample.lifetime_s(decode, config.tpot_slo_ms)
        run_s = _TTFT_SLOS * config.ttft_slo_ms / 1e3 + _LIFETIMES * lifetime_s
        return _Need(prefill_ms, decode_ms, run_s)


@dataclass
class _Search:
    planner: Planner
    budget: Budget
    count: int  # of the requests in a run
    need: _Need
    find_goodputs: FindGoodputs
    outcomes: dict[Setup, Outcome] = field(default_factory=dict)
    tried_in_vain: int = 0

    def leaders(self) -> list[Outcome]:
        """The best split, and the best colocated setup of each size."""
        ranked = reversed(_ranked(self.outcomes.values()))
        return list({o.setup.colocated and o.setup.sizes: o for o in ranked}.values())

    def try_splits(self) -> None:
        """Goodput has one peak over the splits, so only the gaps beside the best are halved."""
        budget = self.budget
        places = budget.places
        balanced = places * self.need.prefill_ms / self.need.total_ms
        self._screen("first splits", [0, min(max(round(balanced), 1), places - 1)])
        ladder = [1, balanced / 2, (2 * balanced + places) / 3, (balanced + 2 * places) / 3]
        is_whole = self.planner.every_split or places <= _FEW_PLACES
        self._screen("more splits", range(places) if is_whole else map(int, ladder))
        while splits := {budget.place(s): o for s, o in self.outcomes.items() if s.prefill}:
            best = _ranked(splits.values())[0]
            at = budget.place(best.setup)
            below = max((place for place in splits if place < at), default=0)
            above = min((place for place in splits if place > at), default=places)
            middles = []
            for edge in (below, above):
                neighbour = splits.get(edge)
                is_flat = neighbour and neighbour.goodput_per_s >= best.goodput_per_s / NOISE
                if abs(at - edge) > (max(places / 8, 1) if is_flat else 1):
                    middles.append((at + edge) // 2)
            if not (middles and best.goodput_per_s):
                break
            self._screen("finer splits", middles)

    def try_settings(self) -> None:
        """Moves each leader's chunk size and batch limit up and down, while that helps."""
        tried = set(self.outcomes)
        changed = self.leaders()
        for _ in range(_TUNING_ROUNDS):
            queries = [
                self._challenge(setup, leader, self.count)
                for leader in changed
                for setup in self._variants(leader)
                if setup not in tried
            ]
            tried.update(query.setup for query in queries)
            found = {o.setup: o for o in self.run("settings", queries) if o.goodput_per_s}
            self.tried_in_vain += len(queries) - len(found)
            self.outcomes |= found
            changed = [leader for leader in self.leaders() if leader.setup in found]
        for leader in self.leaders():
            if leader.setup.limits != Setup.of(self.planner.config).limits:
                best = self.climb(leader, self.budget, self.count)  # the best ratio may have moved
                self.outcomes[best.setup] = best

    def climb(self, best: Outcome, budget: Budget, count: int) -> Outcome:
        """Moves to a neighbouring split, for as long as one is better."""
        stride = max(budget.places // (2 * _MOST_SCREENED), 1)
        shifts = [-stride, stride]
        while (at := budget.place(best.setup)) and best.goodput_per_s:
            near = [budget.moved(best.setup, at + n) for n in shifts if 0 < at + n < budget.places]
            queries = [self._challenge(setup, best, count) for setup in near]
            if not (better := _ranked(self.run("neighbours", queries))):
                break
            best = better[0]
            shifts = [budget.place(best.setup) - at]
        return best

    def run(self, stage: str, queries: list[GoodputQuery]) -> list[Outcome]:
        outcomes = []
        for number, outcome in enumerate(self.find_goodputs(queries), 1):
            news = f"{outcome.setup}, {outcome.goodput_per_s:,.2f}/s" if outcome else "no better"
            size = f"{max(query.setup.gpus for query in queries):,} {self.planner.unit}s"
            step = f"{size}, {stage}, {number} of {len(queries)}"
            self.planner.on_progress(f"{step}: {news}")
            if outcome:
                outcomes.append(outcome)
        return outcomes

    def _screen(self, stage: str, places: Iterable[int]) -> None:
        setups = [setup for place in sorted(set(places)) for setup in self.budget.at(place)]
        new = [setup for setup in setups if setup not in self.outcomes]
        queries = [GoodputQuery(setup, self.count, self._guess(setup)) for setup in new]
        self.outcomes |= {outcome.setup: outcome for outcome in self.run(stage, queries)}

    def _challenge(self, setup: Setup, leader: Outcome, count: int) -> GoodputQuery:
        """A setup that fails just above the leader's goodput is dropped after that one run."""
        if leader.goodput_per_s:
            return GoodputQuery(setup, count, NOISE * leader.goodput_per_s, must_reach=True)
        return GoodputQuery(setup, count, self._guess(setup))

    def _guess(self, setup: Setup) -> float:
        """The setup's capacity, corrected by the nearest split that has been simulated."""
        known = [o for o in self.outcomes.values() if o.goodput_per_s and o.setup.prefill]
        if not known:
            return self._capacity(setup)
        near = min(known, key=lambda outcome: abs(outcome.setup.prefill - setup.prefill))
        return near.goodput_per_s * self._capacity(setup) / self._capacity(near.setup)

    def _capacity(self, setup: Setup) -> float:
        """Workers that generate also take the prompts that prefill workers leave."""
        generating_ms = self.need.decode_ms / setup._replace(prefill=0).gpus
        return 1e3 / max(self.need.total_ms / setup.gpus, generating_ms)

    def _variants(self, leader: Outcome) -> Iterator[Setup]:
        """Other values of the settings that the user left open."""
        setup = leader.setup
        config = self.planner.config
        setting = Setting(config.model_copy(update=setup.settings), self.planner.hardware, 1)
        if setup.colocated:
            chunk = setting.profile("colocated").max_prefill_beside_decode
        else:
            chunk = setting.profile("prefill").max_num_batched_tokens
        limit = setting.profile(setting.generator).max_num_seqs
        if not config.max_num_batched_tokens:
            for tokens in sorted({max(chunk // 8, 16), max(chunk // 2, 16), 2 * chunk}):
                yield setup._replace(max_num_batched_tokens=tokens)
        if not config.max_num_seqs:  # a limit that no batch reaches changes nothing
            if leader.trial.largest_batch > limit // 2 > 0:
                yield setup._replace(max_num_seqs=limit // 2)
            if leader.trial.largest_batch >= limit:
                yield setup._replace(max_num_seqs=2 * limit)


def _ranked(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda o: (-o.goodput_per_s, -o.trial.summary.attainment))
