"""Overload with no SLO, on the planner's cluster and on a made-up clock."""

import random
from collections import deque

import pytest

from splitserve.core.tenancy import Tenancy
from splitserve.router.placement.facts import RequestFeatures, RouteCandidate
from splitserve.router.placement.load import WorkerLoad
from splitserve.router.placement.overload import RISES, OverloadControl
from splitserve.router.placement.policy import Policy
from support.floods import DOCUMENT, TenantCluster, arrivals

ONE_WORKER = {"prefill": 0, "decode": 0, "colocated": 1}
CAPACITY_PER_S = 0.65  # of documents, on that worker
FLOOD, OTHER = Tenancy("flood"), Tenancy("other")


def judge(control, now_s, open_answers, wait_s=60, tenancy=FLOOD):
    route = RouteCandidate(None, None, None, 0, 100, WorkerLoad(), 100 + wait_s * 1e3, 0, 0)
    features = RequestFeatures(
        shape="", prompt_tokens=1, output_tokens=1, tenancy=tenancy, open_answers=open_answers
    )
    return control.judge(route, features, now_s * 1e3)


def overloaded(**policy):
    """Its last refusal was at `RISES` seconds."""
    control = OverloadControl(Policy(overload_wait_ms=5000, **policy))
    refusals = [judge(control, second, 10 * (second + 1)) for second in range(RISES + 1)]
    assert not any(refusals[:-1])
    return control, refusals[-1]


@pytest.mark.parametrize("load", [3, 10])
def test_a_lasting_overload_is_served_at_capacity_after_a_short_wait(load):
    records = TenantCluster(**ONE_WORKER).serve(arrivals(load * CAPACITY_PER_S, 240, [DOCUMENT]))
    served = [record for record in records if record.planned_s > 140 and not record.error]
    assert len(served) >= 0.9 * 100 * CAPACITY_PER_S
    assert max(record.ttft_ms for record in served) < 10_000


def test_a_batch_that_waits_for_minutes_is_served_and_so_is_the_traffic_behind_it():
    batch, behind = arrivals(100, 3), arrivals(0.5, 60, from_s=3)
    records = TenantCluster(**ONE_WORKER).serve(batch, behind)
    assert not any(record.error for record in records)
    assert max(record.ttft_ms for record in records) > 120_000


def test_a_closed_loop_is_never_refused():
    cluster = TenantCluster(**ONE_WORKER)
    records = cluster.serve_in_closed_loop(arrivals(1, 300), clients=100)
    assert not any(record.error for record in records)
    assert sum(record.ttft_ms > 10_000 for record in records) > 50


@pytest.mark.parametrize(("clients", "wait_s"), [(64, 20), (128, 30)])
def test_nor_is_one_that_is_spread_at_random_over_eight_processes(clients, wait_s):
    for seed in range(3):
        rng = random.Random(seed)
        controls = [OverloadControl(Policy(overload_wait_ms=5000)) for _ in range(8)]
        waiting = deque(maxlen=clients)
        for number in range(20 * clients):
            waiting.append(control := rng.choice(controls))
            now_s = max(number - clients, 0) * wait_s / clients
            assert not judge(control, now_s, waiting.count(control), wait_s)


@pytest.mark.parametrize(("load", "by_s"), [(1.5, 120), (3, 30), (10, 15)])
def test_an_overload_of_one_slow_worker_is_soon_found(load, by_s):
    control = OverloadControl(Policy(overload_wait_ms=5000))
    times_s = [n / load / CAPACITY_PER_S for n in range(int(by_s * load * CAPACITY_PER_S))]
    waits_s = [(now_s, (load - 1) * now_s) for now_s in times_s]
    assert any(judge(control, t, 1 + int(w * CAPACITY_PER_S), w) for t, w in waits_s)


def test_a_refusal_says_when_the_wait_will_be_short_and_concerns_only_long_waits_of_that_tenant():
    control, refusal = overloaded()
    assert (refusal.cause, refusal.late_ms) == ("overload", 55_000)
    assert not judge(control, RISES, 200, wait_s=4) and judge(control, RISES, 200, wait_s=6)
    assert not judge(control, RISES, 200, tenancy=Tenancy("other", "low"))


@pytest.mark.parametrize("policy", [{"ttft_slo_ms": 100_000}, {"name": "round_robin"}])
def test_an_slo_or_a_baseline_has_its_own_way(policy):
    assert not overloaded(**policy)[1]


def test_a_batch_is_welcome_again_once_the_queue_has_drained_or_its_clients_have_left():
    drained, left = overloaded()[0], overloaded()[0]
    assert not judge(drained, RISES + 61, 300)
    assert not judge(left, RISES + 1, 1, wait_s=0) and not judge(left, RISES + 1, 300)


def test_a_full_queue_counts_as_one_that_grows():
    control = OverloadControl(Policy(overload_wait_ms=5000))
    for second in range(RISES):
        assert not judge(control, second, 1024)
        control.count_overflow(FLOOD, (second + 1) * 1e3)
    assert judge(control, RISES, 1024)


def test_batches_that_overflow_the_queue_now_and_then_are_no_overload():
    control = OverloadControl(Policy(overload_wait_ms=5000))
    for second in range(2 * RISES * 30):
        assert not judge(control, second, 1024, wait_s=20)
        if second % 30 < 2:
            control.count_overflow(FLOOD, second * 1e3)


def test_most_refusals_of_a_flood_come_before_its_prompts_are_read_and_no_room_goes_unused():
    (control, _), room, served, tried = overloaded(), 0.0, 0, 0
    for tick in range(10_000):  # a thousand a second, with room for fifty
        now_s, room = RISES + tick / 1000, room + 0.05
        if not control.judge_unread(FLOOD, now_s * 1e3):
            tried += 1
            if not judge(control, now_s, 300, wait_s=4 if room >= 1 else 6):
                room, served = room - 1, served + 1
    assert served >= 490 and tried < 3 * served
    assert not control.judge_unread(OTHER, now_s * 1e3)
