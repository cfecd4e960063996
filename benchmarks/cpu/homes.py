"""Whether homes and shortlists keep the hit rate and the goodput, in a simulated large fleet.

Each router has its own placer and accounts. Of its home and the workers that it uses, it hears of
new prompts at once and of other changes within half a second. It knows the rest by their reports.
"""

import dataclasses
import functools
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.table import print_table
from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.config import Config
from splitserve.core.holding import Holding
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.placement.home import mark_home, next_breadth
from splitserve.router.placement.lateness import Lateness
from splitserve.router.placement.load import Account, WorkerLoad
from splitserve.router.placement.placer import LoadReservation, Placer
from splitserve.router.placement.policy import Policy
from splitserve.router.placement.prefixes import Prefix, PrefixIndex
from splitserve.router.placement.shortlist import WorkerIndex
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.requests import Sample
from splitserve.tools.planner.roofline import estimate
from splitserve.tools.planner.worker import Process

_WORKERS, _ROUTERS, _DURATION_S = 400, 24, 12
_TTFT_SLO_MS, _TPOT_SLO_MS = 1000, 25
_REPORT_S, _RELAY_MS, _LISTED_HOLDERS = 4, 500, 8  # as in a fleet of 1,000
_REPORTED = ("free_blocks", "used_blocks", "spare_blocks")
_MIXES = {  # with a rate for each worker, and a scale for the lengths
    "long prompts": ({"8000/300": 1.0}, 2.0, 1.0),
    "conversations": ({"long_conversation": 0.5, "shared_prefix": 0.5}, 1.2, 4.0),
}


class Outcome(NamedTuple):
    hit_rate: float
    goodput_share: float  # of the requests, those that met both SLOs
    ttft_p99_ms: float
    tpot_p99_ms: float
    used_workers: int


class _View(Account):
    """A router's account at a worker. It takes in the worker's news only when it is read."""

    def __init__(self, worker: Worker, peers: list["_View"], is_quiet: bool) -> None:
        super().__init__()
        self.facts = dataclasses.replace(worker, account=self)
        self._worker, self._peers = worker, peers
        self._is_quiet = is_quiet
        self.prompts, self._prompts = 0, -1  # its own, and the others' that it has heard of
        peers.append(self)

    def hear(self, now_ms: float) -> None:
        loads = (peer.own(now_ms) for peer in self._peers if peer is not self and peer.turn)
        self.others = functools.reduce(WorkerLoad.plus, loads, WorkerLoad())
        self.others_ms, self._prompts = now_ms, self._count_prompts()
        for name in _REPORTED:
            setattr(self.facts, name, getattr(self._worker, name))

    def load(self, now_ms: float) -> WorkerLoad:
        listens = self.is_home or self.streams or self.own(now_ms).backlog_ms
        is_stale = now_ms - self.others_ms > _RELAY_MS or self._prompts != self._count_prompts()
        if not self._is_quiet or (listens and is_stale):
            self.hear(now_ms)
        return super().load(now_ms)

    def add_prompt(self, *arguments: Any, **options: Any) -> None:
        self.prompts += 1
        super().add_prompt(*arguments, **options)

    def _count_prompts(self) -> int:
        return sum(peer.prompts for peer in self._peers if peer is not self)


class _Router:
    def __init__(
        self, peers: dict[Worker, list[_View]], policy: Policy, seed: int, has_home: bool
    ) -> None:
        self.accounts = [_View(worker, views, has_home) for worker, views in peers.items()]
        self.views = dict(zip(peers, (account.facts for account in self.accounts), strict=True))
        self.placer = Placer(policy, random.Random(seed), PrefixIndex(remembers=False))
        self.index = WorkerIndex(self.views.values())
        self.index.is_large &= has_home
        self.breadth = 1.0


class ManyRouters(VirtualCluster):
    """Requests go to routers at random, by `weights`. Without homes, each hears every worker."""

    def __init__(self, setting: Setting, weights: Sequence[float], has_homes: bool) -> None:
        super().__init__(setting)
        self._weights, self._has_homes, self._rng = weights, has_homes, random.Random(0)
        self._real = dict(self.deployment.workers)
        policy = Policy.of(setting.config)
        peers = {worker: list[_View]() for worker in self._real}
        self._routers = [_Router(peers, policy, seed, has_homes) for seed in range(len(weights))]
        for worker, virtual in self._real.items():
            for rank, router in enumerate(self._rng.sample(self._routers, len(weights))):
                router.views[worker].account.rank = (rank + self._rng.random()) / len(weights)
                self.deployment.workers[router.views[worker]] = virtual

    def keep_up(self, duration_s: int) -> Process:
        for second in range(duration_s if self._has_homes else 0):
            for router in self._routers:
                for account in router.accounts[second % _REPORT_S :: _REPORT_S]:
                    account.hear(self.env.now)
                views = router.views.values()
                router.breadth = next_breadth(
                    views, len(self._routers), router.breadth, self.env.now
                )
                mark_home(views, router.breadth)
                router.index = WorkerIndex(views)
            yield self.env.timeout(1000)

    def _choose(self, features: RequestFeatures, chain: list[bytes]) -> LoadReservation | Lateness:
        (router,) = self._rng.choices(self._routers, self._weights)
        drawn = router.placer.draw(router.index)
        held = {w: n for w, virtual in self._real.items() if (n := virtual.count_cached(chain))}
        if self._has_homes:
            best = sorted(held, key=lambda w: (-held[w], self._rng.random()))[:_LISTED_HOLDERS]
            held = {w: n for w, n in held.items() if w in best or router.views[w] in drawn}
        holdings = {router.views[worker]: Holding(n, n, 0) for worker, n in held.items()}
        prefixes = {b"": Prefix(chain, holdings, True)}
        return router.placer.choose(router.index, drawn, features, prefixes, self.env.now)


def simulate(workers: int, load: Load, weights: Sequence[float], has_homes: bool) -> Outcome:
    """On H100s with Llama 3.1 8B, by the planner's estimate. Half of the workers prefill."""
    half = workers // 2
    config = Config(prefill=half, decode=half, ttft_slo_ms=_TTFT_SLO_MS, tpot_slo_ms=_TPOT_SLO_MS)
    sample = Sample.of(list(Workload(load).outlines()), config.block_size)
    setting = Setting(config, estimate("h100", LLAMA_8B, config), sample.block_tokens)
    cluster = ManyRouters(setting, weights, has_homes)
    cluster.env.process(cluster.keep_up(round(load.duration_s)))
    records = cluster.run(sample.requests, duration_s=load.duration_s)
    served = [record for record in records if not record.error]
    ttfts_ms = np.array([record.ttft_ms for record in served])
    tpots_ms = np.array([record.tpot_ms or 0 for record in served])
    cached_tokens = sum(record.cached_tokens or 0 for record in served)
    return Outcome(
        cached_tokens / sum(record.prompt_tokens or 0 for record in served),
        np.sum((ttfts_ms <= _TTFT_SLO_MS) & (tpots_ms <= _TPOT_SLO_MS)) / len(records),
        float(np.percentile(ttfts_ms, 99)),
        float(np.percentile(tpots_ms, 99)),
        sum(bool(worker.tally["block_changes"]) for worker in cluster.deployment.started),
    )


def compare_homes() -> None:
    even, uneven = [1.0] * _ROUTERS, [_ROUTERS, *[1.0] * (_ROUTERS - 1)]
    cases = {
        "each hears and scans all": (even, False),
        "homes": (even, True),
        "homes, one router has half of the load": (uneven, True),
    }
    rows = []
    for name, (mix, rate_per_s, scale) in _MIXES.items():
        rate_per_s *= _WORKERS
        load = Load(mix=mix, rate_per_s=rate_per_s, duration_s=_DURATION_S, length_scale=scale)
        for case, (weights, has_homes) in cases.items():
            hits, good, ttft_ms, tpot_ms, used = simulate(_WORKERS, load, weights, has_homes)
            figures = f"{hits:.1%}", f"{good:.1%}", f"{ttft_ms:,.0f}", f"{tpot_ms:.1f}", str(used)
            rows.append([f"{name}, {rate_per_s:,.0f}/s", case, *figures])
    header = (
        "load",
        "routers",
        "hit rate",
        "within SLOs",
        "P99 TTFT, ms",
        "P99 TPOT, ms",
        "workers used",
    )
    print_table(f"{_WORKERS} workers and {_ROUTERS} routers, simulated", header, rows)
