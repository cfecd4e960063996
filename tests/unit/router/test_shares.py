"""Quotas and the queue across routers, in virtual time."""

import random

import pytest

from splitserve.core.tenancy import Tenancy
from splitserve.router.admission.quotas import BURST_S
from support.shared_quotas import virtual_routers

SPREADS = {
    "even": lambda rng, routers, now_s: rng.choice(routers),
    "uneven": lambda rng, routers, now_s: routers[0] if rng.random() < 0.9 else rng.choice(routers),
    "moving": lambda rng, routers, now_s: routers[int(now_s / 2) % len(routers)],
}


def offer(env, routers, spread, rate_per_s, seconds=1, tenant="x", **request):
    """Gives a list, to which each request's process is added."""
    rng, sent = random.Random(tenant), []

    def send():
        while True:
            yield env.timeout(rng.expovariate(rate_per_s))
            router = SPREADS[spread](rng, routers, env.now)
            sent.append(
                env.process(router.serve(tenant, seconds * rng.uniform(0.5, 1.5), **request))
            )

    env.process(send())
    return sent


def watch(env, seconds, count):
    counts = []
    for _ in range(round(seconds * 200)):
        env.run(env.now + 0.005)
        counts.append(count())
    return counts


def open_answers(routers):
    return lambda: sum(router.quotas["x"].open_answers for router in routers)


def spent(routers):
    return sum(router.quotas["x"].spent_tokens for router in routers)


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(("limit", "count"), [(4, 8), (64, 8), (600, 4)])
def test_open_requests_stay_within_a_tenth_of_the_limit(spread, limit, count):
    env, _, routers = virtual_routers(count, {"x": (limit, None)})
    offer(env, routers, spread, max(3 * limit, 100))
    counts = watch(env, 7, open_answers(routers))
    assert max(counts) <= 1.1 * limit
    assert sum(counts[200:]) / len(counts[200:]) >= 0.9 * limit


@pytest.mark.parametrize("limit", [1, 4, 200])
def test_clients_that_keep_to_the_limit_are_never_refused_wherever_they_turn(limit):
    env, _, routers = virtual_routers(8, {"x": (limit, None)})
    rng, results = random.Random(0), []

    def client():
        while True:
            results.append((yield from rng.choice(routers).serve("x", rng.uniform(0.05, 0.5))))
            yield env.timeout(1e-4)

    for _ in range(limit):
        env.process(client())
    env.run(6)
    assert all(results) and len(results) > 12 * limit


def test_a_burst_at_one_router_gets_the_room_that_the_others_held_in_advance():
    env, _, routers = virtual_routers(8, {"x": (400, None)})
    env.run(env.all_of([env.process(router.serve("x", 0.5)) for router in routers]))
    burst = [env.process(routers[0].serve("x", 5)) for _ in range(500)]
    env.run(10)
    assert sum(request.value for request in burst) == 400


def test_one_request_may_pass_the_limit_but_not_one_at_each_router():
    env, _, routers = virtual_routers(8, {"x": (16, None)})
    offer(env, routers, "even", 200, answers=20)
    assert 20 <= max(watch(env, 3, open_answers(routers))) < 2 * 20


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize(("tokens", "rate_per_s"), [(20, 500), (500, 100)])
def test_a_tenant_spends_its_rate_and_one_burst(spread, tokens, rate_per_s):
    env, _, routers = virtual_routers(8, {"x": (None, 2000)})
    offer(env, routers, spread, rate_per_s, tokens=tokens)
    env.run(21)
    assert spent(routers) == pytest.approx(2000 * (20 + BURST_S), rel=0.1)


@pytest.mark.parametrize("spread", SPREADS)
def test_a_tenant_below_its_rate_is_never_refused(spread):
    env, _, routers = virtual_routers(8, {"x": (None, 2000)})
    sent = offer(env, routers, spread, 18, tokens=100)
    env.run(30)
    assert all(request.value for request in sent if request.triggered)


def test_tenants_share_the_queue_evenly_though_one_uses_a_single_router():
    env, _, routers = virtual_routers(6, {"x": (None, None), "y": (None, None)}, most_queued=200)
    offer(env, routers, "even", 1000)
    offer(env, routers[:1], "even", 400, tenant="y")
    env.run(4)

    def places():
        return [sum(r.queue.places[Tenancy(name)] for r in routers) for name in "xy"]

    for counts in zip(*watch(env, 3, places), strict=True):
        assert sum(counts) / len(counts) == pytest.approx(100, rel=0.1)


def test_far_from_its_limits_hardly_a_request_waits_for_redis():
    env, redis, routers = virtual_routers(24, {"x": (20_000, 20e6)}, most_queued=20_000)
    sent = offer(env, routers, "even", 1500, seconds=2, tokens=8300)
    env.run(6)
    assert sum(router.waited for router in routers) < 0.005 * len(sent)
    assert redis.calls < 6 * 24 * 6


def test_without_redis_routers_keep_to_local_shares_and_then_to_the_whole_again():
    env, redis, routers = virtual_routers(4, {"x": (40, None), "y": (None, 1000)})
    redis.is_away = True
    env.run(2)
    offer(env, routers[:2], "even", 200)
    offer(env, routers[:2], "even", 100, tenant="y", tokens=50)
    assert max(watch(env, 10, open_answers(routers))) == 20
    tokens = sum(router.quotas["y"].spent_tokens for router in routers)
    assert tokens == pytest.approx(500 * (10 + BURST_S), rel=0.05)
    redis.is_away = False
    assert max(watch(env, 3, open_answers(routers))) == 40


def test_without_redis_a_router_keeps_what_was_last_used_there():
    env, redis, routers = virtual_routers(8, {"x": (40, None)})
    offer(env, routers[:1], "even", 400)
    env.run(3)
    redis.is_away = True
    assert 38 <= max(watch(env, 4, open_answers(routers))[-200:]) <= 40
