"""The autoscaler's rule on made-up traffic, and in a loop with the simulated cluster."""

import random

import pytest

from benchmarks.cpu.swings import Swings, reversals
from splitserve.config import Config
from splitserve.control.scaling import Autoscaler, Move, ScalingLimits, Split
from splitserve.core.traffic import Traffic
from splitserve.loadtest.summary import Slo, summarize
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.goodput import Setup
from splitserve.tools.planner.requests import requests_of
from support.planning import A100, workload

CONFIG = Config(ttft_slo_ms=4000, tpot_slo_ms=16, block_size=256)


def moves(split, needs, seconds, bounds=None, missed=lambda split: 0):
    """`needs` gives each side's, in workers, for each second."""
    low, high = bounds or (sum(split), sum(split))
    autoscaler = Autoscaler(ScalingLimits(min_workers=low, max_workers=high, window_ms=10_000), 0)
    made, split = [], Split(*split)
    for second in range(seconds):
        prefill, decode = needs(second)
        autoscaler.observe(
            Traffic(1e3 * prefill, 1e3 * decode, 10, 10 * missed(split)), 1e3 * second
        )
        if move := autoscaler.decide(split, 1e3 * second):
            made.append((second, split := move.split))
            assert "prefill needs" in move.reason
    return made


def test_roles_follow_the_need_in_one_move_and_before_any_worker_is_added():
    assert moves((4, 4), lambda _: (4.8, 1.6), 100, bounds=(8, 20)) == [(10, (6, 2))]


def test_a_calm_cluster_one_burst_and_noise_around_a_boundary_move_nobody():
    rng = random.Random(0)
    assert not moves((4, 4), lambda _: (1.5, 0.1), 100)
    assert not moves((4, 4), lambda second: (40 if second == 33 else 2, 3), 100)
    assert not moves((4, 4), lambda _: (rng.gauss(3.2, 0.5), rng.gauss(2.4, 0.4)), 3000)


def test_a_small_but_lasting_gain_in_noisy_traffic_is_taken_and_never_undone():
    rng = random.Random(0)
    made = moves((4, 4), lambda _: (rng.expovariate(1 / 3.8), rng.expovariate(1 / 1.5)), 3000)
    assert [split.prefill for _, split in made] in ([5], [6], [5, 6])  # those two are as good


def test_each_side_keeps_a_worker():
    assert moves((2, 2), lambda _: (9, 0), 100) == [(10, (3, 1))]


def test_it_grows_soon_shrinks_late_and_keeps_to_its_bounds():
    made = moves((2, 2), lambda second: (9, 9) if second < 100 else (0.1, 0.1), 600, (3, 10))
    (grown_s, most), *shrinks = ((second, sum(split)) for second, split in made)
    assert (grown_s, most) == (30, 10)
    assert shrinks[0][0] > 100 + 110 and shrinks[-1][1] == 3 and len(shrinks) <= 2


def test_it_does_not_shrink_back_to_a_load_that_missed_the_slos():
    made = moves((5, 5), lambda _: (3, 3), 3000, (2, 20), lambda split: 0.5 * (sum(split) <= 10))
    assert [split for _, split in made] == [(7, 7)]


def test_it_does_not_shrink_into_a_load_at_which_misses_would_make_it_grow():
    assert not moves((5, 5), lambda _: (2.2, 2.2), 600, (2, 20), lambda _: 0.3)


def test_the_silence_of_routers_is_not_taken_for_a_calm():
    autoscaler = Autoscaler(ScalingLimits(min_workers=2, max_workers=8, window_ms=10_000), 0)
    assert not any(autoscaler.decide(Split(4, 4), 1e3 * second) for second in range(600))


def test_what_colocated_workers_serve_is_not_the_splits_need():
    cluster = VirtualCluster(Setting(CONFIG.model_copy(update={"colocated": 6}), A100, 256))
    cluster.run(requests_of(workload("500/200", 40, 5).outlines(), 256))
    assert 0 < cluster.placer.split_traffic.decode_ms < cluster.placer.traffic.decode_ms / 2


def test_misses_on_idle_workers_add_none():
    assert not moves((1, 1), lambda _: (0.2, 0.2), 300, (2, 20), lambda _: 1)


def test_it_adds_simulated_workers_until_the_slos_hold():
    cluster = VirtualCluster(Setting(CONFIG, A100, 256))
    cluster.autoscale(ScalingLimits(min_workers=2, max_workers=16, window_ms=10_000), 120)
    records = cluster.run(requests_of(workload("4000/100", 8, 120).outlines(), 256))
    slo = Slo(CONFIG.ttft_slo_ms, CONFIG.tpot_slo_ms)
    assert summarize([r for r in records if r.sent_s < 30], slo).attainment < 0.5
    assert summarize(records, slo, warmup_s=60).attainment > 0.9
    assert sum(cluster.deployment.split) < 10


def test_it_follows_simulated_swings_without_turning_back():
    kinds, first = ("8000/50", "500/2000"), Setup(2, 2)
    swings = Swings(config=CONFIG, hardware=A100, workers=4, kinds=kinds, phase_s=120, phases=3)
    goodput, made = swings.simulate(first, autoscale=True)
    ends = {time_s // 120: move.split for time_s, move in made}
    assert list(ends.values()) == [(3, 1), (1, 3), (3, 1)]
    assert reversals(made, 120, first) == 0
    assert goodput > swings.simulate(first, autoscale=False)[0]


@pytest.mark.parametrize(("prefills", "count"), [([3, 4], 0), ([3, 1, 2], 2)])
def test_reversals_are_counted(prefills, count):
    made = [(0, Move(Split(n, 1), "")) for n in prefills]
    assert reversals(made, 10, Setup(2, 2)) == count
