"""Chooses which setups to simulate: splits from coarse to fine, then the best ones' settings."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.config import Config
from splitserve.loadtest.load.workload import Workload
from splitserve.tools.planner.budget import Budget, worker_sizes
from splitserve.tools.planner.fleet import MAX_WORKERS, Setting
from splitserve.tools.planner.goodput import Outcome, Setup, Simulator
from splitserve.tools.planner.hardware import Costs
from splitserve.tools.planner.processes import CarryOut, Task, processes
from splitserve.tools.planner.sample import Sample, first_outlines

NOISE = 1.03  # a goodput must be so many times another's to count as higher
_FEW_PLACES = 8  # of so many, every split is simulated
_MOST_SCREENED = 16  # a larger fleet is screened on so many of its largest workers, for far less
_LEAST_REQUESTS, _MOST_REQUESTS = 1_000, 50_000
_TTFT_SLOS, _LIFETIMES = 8, 4  # in a run: a shorter one hides an overload in queues and batches
_TUNING_ROUNDS = 3
_ECONOMY_OF_SCALE = 1.2  # for a first guess only: more workers share their peaks and caches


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
        prefill_ms, decode_ms, run_s = self._first_look()
        needed = round(run_s * 1e3 * gpus / (prefill_ms + decode_ms))
        few = (
            gpus if self.every_split else min(gpus, _MOST_SCREENED * worker_sizes(self.config)[-1])
        )
        budget, small = Budget(self.config, gpus), Budget(self.config, few)
        count = min(max(needed * few // gpus, _LEAST_REQUESTS), _MOST_REQUESTS // 2)
        final = min(max(len(self.workload.trace), 2 * count, needed), _MOST_REQUESTS)
        count, final = self.requests or count, self.requests or final
        sample = Sample.of(first_outlines(self.workload, final), self.config.block_size)
        with processes(Simulator(self.config, self.hardware, sample)) as carry_out:
            search = _Search(self, small, count, (prefill_ms, decode_ms), carry_out)
            search.try_splits()
            search.try_settings()
            screened, finalists = _ranked(search.outcomes.values()), search.leaders()
            if (final > count or few < gpus) and screened[0].goodput_per_s:
                gain = (gpus / few) ** _ECONOMY_OF_SCALE
                tasks = [
                    (budget.enlarged(o.setup, small), final, o.goodput_per_s * gain, False)
                    for o in finalists
                ]
                finalists = search.run("longer runs", [task for task in tasks if task[2]])
                if few < gpus or len(self.workload.trace) > count:  # either moves the ratio
                    finalists = [search.climb(outcome, budget, final) for outcome in finalists]
            else:
                final = count
        vain = search.tried_in_vain
        return Ranking(budget, small, screened, _ranked(finalists), count, final, needed, vain)

    def rank_for_rate(self, rate_per_s: float) -> Ranking:
        """Of the fewest GPUs that reach it, or else of the last number that was tried."""
        sizes, config = worker_sizes(self.config), self.config
        unit, one_split = math.gcd(*sizes), config.ranks("prefill") + config.ranks("decode")
        units = math.ceil(rate_per_s * sum(self._first_look()[:2]) / 1e3 / unit)
        too_few, most, enough = sizes[0] // unit - 1, MAX_WORKERS * sizes[0] // unit, None
        while True:
            ranking = self.rank(unit * (units := min(max(units, too_few + 1), most)))
            goodput_per_s = ranking.best.goodput_per_s if ranking.best else 0
            if goodput_per_s >= rate_per_s:
                enough, most = ranking, units - 1
            else:
                too_few = units
            if too_few >= most or not (goodput_per_s or unit * units < one_split):
                return enough or ranking
            units = math.ceil(units * rate_per_s / (goodput_per_s or math.inf))

    def _first_look(self) -> tuple[float, float, float]:
        """The GPU time that a mean request needs of each side, and how long a run must be."""
        config = self.config
        assert config.ttft_slo_ms and config.tpot_slo_ms
        sample = Sample.of(first_outlines(self.workload, 2 * _LEAST_REQUESTS), config.block_size)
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
        return (
            prefill_ms,
            decode_ms,
            _TTFT_SLOS * config.ttft_slo_ms / 1e3 + _LIFETIMES * lifetime_s,
        )


class _Search:
    def __init__(
        self,
        planner: Planner,
        budget: Budget,
        count: int,
        need_ms: tuple[float, float],
        carry_out: CarryOut,
    ) -> None:
        self.outcomes: dict[Setup, Outcome] = {}
        self.tried_in_vain = 0
        self._planner, self._budget, self._count = planner, budget, count
        self._need_ms, self._carry_out = need_ms, carry_out

    def leaders(self) -> list[Outcome]:
        """The best split, and the best colocated setup of each size."""
        ranked = reversed(_ranked(self.outcomes.values()))
        return list({o.setup.colocated and o.setup.sizes: o for o in ranked}.values())

    def try_splits(self) -> None:
        """Goodput has one peak over the splits, so only the gaps beside the best are halved."""
        budget, places, (prefill_ms, decode_ms) = self._budget, self._budget.places, self._need_ms
        balanced = places * prefill_ms / (prefill_ms + decode_ms)
        self._screen("first splits", [0, min(max(round(balanced), 1), places - 1)])
        ladder = [1, balanced / 2, (2 * balanced + places) / 3, (balanced + 2 * places) / 3]
        is_whole = self._planner.every_split or places <= _FEW_PLACES
        self._screen("more splits", range(places) if is_whole else map(int, ladder))
        while splits := {budget.place(s): o for s, o in self.outcomes.items() if s.prefill}:
            best = _ranked(splits.values())[0]
            at, good_per_s = budget.place(best.setup), best.goodput_per_s / NOISE
            below = max((place for place in splits if place < at), default=0)
            above = min((place for place in splits if place > at), default=places)
            middles = [
                (at + edge) // 2
                for edge in (below, above)
                if abs(at - edge) > 1
                and (
                    edge not in splits
                    or splits[edge].goodput_per_s < good_per_s
                    or abs(at - edge) > places / 8
                )
            ]
            if not (middles and best.goodput_per_s):
                break
            self._screen("finer splits", middles)

    def try_settings(self) -> None:
        """Each leader's chunk size and batch limit, up and down, for as long as that pays."""
        tried, changed = set(self.outcomes), self.leaders()
        for _ in range(_TUNING_ROUNDS):
            tasks = [
                self._challenge(setup, leader, self._count)
                for leader in changed
                for setup in self._variants(leader)
                if setup not in tried
            ]
            tried.update(task[0] for task in tasks)
            found = {o.setup: o for o in self.run("settings", tasks) if o.goodput_per_s}
            self.tried_in_vain += len(tasks) - len(found)
            self.outcomes |= found
            changed = [leader for leader in self.leaders() if leader.setup in found]
        for leader in self.leaders():
            if leader.setup.limits != Setup.of(self._planner.config).limits:
                best = self.climb(
                    leader, self._budget, self._count
                )  # the best ratio may have moved
                self.outcomes[best.setup] = best

    def climb(self, best: Outcome, budget: Budget, count: int) -> Outcome:
        """To a neighbouring split, for as long as one is better."""
        stride = max(budget.places // (2 * _MOST_SCREENED), 1)
        shifts = [-stride, stride]
        while (at := budget.place(best.setup)) and best.goodput_per_s:
            near = [budget.moved(best.setup, at + n) for n in shifts if 0 < at + n < budget.places]
            tasks = [self._challenge(setup, best, count) for setup in near]
            if not (better := _ranked(self.run("neighbours", tasks))):
                break
            best, shifts = better[0], [budget.place(better[0].setup) - at]
        return best

    def run(self, stage: str, tasks: list[Task]) -> list[Outcome]:
        outcomes = []
        for number, outcome in enumerate(self._carry_out(tasks), 1):
            news = f"{outcome.setup}, {outcome.goodput_per_s:,.2f}/s" if outcome else "no better"
            size = f"{max(task[0].gpus for task in tasks):,} {self._planner.unit}s"
            step = f"{size}, {stage}, {number} of {len(tasks)}"
            self._planner.on_progress(f"{step}: {news}")
            outcomes += [outcome] if outcome else []
        return outcomes

    def _screen(self, stage: str, places: Iterable[int]) -> None:
        setups = [setup for place in sorted(set(places)) for setup in self._budget.at(place)]
        tasks = [(s, self._count, self._guess(s), False) for s in setups if s not in self.outcomes]
        self.outcomes |= {outcome.setup: outcome for outcome in self.run(stage, tasks)}

    def _challenge(self, setup: Setup, leader: Outcome, count: int) -> Task:
        """One run tells that it is no better."""
        if leader.goodput_per_s:
            return setup, count, NOISE * leader.goodput_per_s, True
        return setup, count, self._guess(setup), False

    def _guess(self, setup: Setup) -> float:
        """By the arithmetic of need, corrected by the nearest split that has been simulated."""
        known = [o for o in self.outcomes.values() if o.goodput_per_s and o.setup.prefill]
        if not known:
            return self._capacity(setup)
        near = min(known, key=lambda outcome: abs(outcome.setup.prefill - setup.prefill))
        return near.goodput_per_s * self._capacity(setup) / self._capacity(near.setup)

    def _capacity(self, setup: Setup) -> float:
        """Workers that generate also take the prompts that prefill workers leave."""
        generating_ms = self._need_ms[1] / setup._replace(prefill=0).gpus
        return 1e3 / max(sum(self._need_ms) / setup.gpus, generating_ms)

    def _variants(self, leader: Outcome) -> Iterator[Setup]:
        """Of the settings that were not given."""
        setup, config = leader.setup, self._planner.config
        setting = Setting(config.model_copy(update=setup.settings), self._planner.hardware, 1)
        if setup.colocated:
            chunk = setting.profile("colocated").max_prefill_beside_decode
        else:
            chunk = setting.profile("prefill").max_num_batched_tokens
        seats = setting.profile(setting.generator).max_num_seqs
        if not config.max_num_batched_tokens:
            for tokens in sorted({max(chunk // 8, 16), max(chunk // 2, 16), 2 * chunk}):
                yield setup._replace(max_num_batched_tokens=tokens)
        if not config.max_num_seqs:  # a limit that no batch reaches changes nothing
            if leader.trial.largest_batch > seats // 2 > 0:
                yield setup._replace(max_num_seqs=seats // 2)
            if leader.trial.largest_batch >= seats:
                yield setup._replace(max_num_seqs=2 * seats)


def _ranked(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda o: (-o.goodput_per_s, -o.trial.summary.attainment))
