"""Homes and shortlists, on made-up workers."""

import collections
import random

import pytest

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.holding import Holding
from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.placement.home import mark_home, next_breadth
from splitserve.router.placement.load import WorkerLoad
from splitserve.router.placement.placer import Placer
from splitserve.router.placement.policy import Policy
from splitserve.router.placement.prefixes import Prefix, PrefixIndex
from splitserve.router.placement.shortlist import WorkerIndex
from support.costs import SteadyCost

CHAIN = [bytes([i]) for i in range(100)]


def fleet(count, role="colocated", **facts):
    facts |= dict.fromkeys(("total_blocks", "free_blocks", "spare_blocks", "max_model_len"), 10**4)
    facts |= dict.fromkeys(("max_num_seqs", "chunk_tokens", "chunk_tokens_beside_decode"), 256)
    facts |= {"kv_key": b"a", "layout": CacheLayout(16), "cost": SteadyCost(), "pull_block_ms": 5}
    workers = [Worker(id=f"{role}-{i}", role=role, **facts) for i in range(count)]
    for place, worker in enumerate(workers):
        worker.account.rank = place / count
    return workers


def placing(workers):
    placer, index = Placer(Policy(), random.Random(0), PrefixIndex()), WorkerIndex(workers)

    def reserve(holdings, chain=CHAIN, now_ms=0):
        features = RequestFeatures(shape="short", prompt_tokens=1601, output_tokens=10)
        prefixes = {b"a": Prefix(chain, holdings, True)}
        return placer.choose(index, placer.draw(index), features, prefixes, now_ms)

    return reserve


def test_a_small_fleet_is_never_cut_down_and_is_all_home():
    workers = fleet(32, "prefill") + fleet(32, "decode")
    assert not mark_home(workers, 0.01)
    assert WorkerIndex(workers).draw(random.Random(0)) == workers


def test_a_shortlist_has_a_few_of_each_role_and_pool_and_all_from_the_home():
    workers = fleet(500, "prefill") + fleet(500, "decode") + fleet(2, "decode", pool="quick")
    assert mark_home(workers, 0.125)
    drawn = WorkerIndex(workers).draw(random.Random(0))
    groups = collections.Counter((worker.role, worker.pool) for worker in drawn)
    assert groups == {("prefill", ""): 5, ("decode", ""): 5, ("decode", "quick"): 2}
    assert all(worker.pool or worker.account.rank < 0.125 for worker in drawn)


@pytest.mark.parametrize(("per_role", "named"), [(32, 64), (500, 32)])
def test_a_baseline_chooses_among_all_but_names_few_of_a_large_fleet(per_role, named):
    index = WorkerIndex(fleet(per_role, "prefill") + fleet(per_role, "decode"))
    placer = Placer(Policy(name="threshold"), random.Random(0), PrefixIndex())
    assert len(drawn := placer.draw(index)) == 2 * per_role
    assert len(set(placer.to_look_up(index, drawn))) == named


@pytest.mark.parametrize(
    ("routers", "own", "others", "breadth"),
    [(1, 0, 0, 1), (24, 0, 0, 1 / 8), (24, 1, 23, 1 / 8), (24, 4, 20, 1 / 2), (24, 9, 1, 1)],
)
def test_a_home_is_as_wide_as_its_routers_share_of_the_load_calls_for(
    routers, own, others, breadth
):
    for worker in (workers := fleet(500)):
        worker.account.add_stream(WorkerLoad(own))
        worker.account.others = WorkerLoad(others)
    assert next_breadth(workers, routers, 0.01, 0) == pytest.approx(breadth, rel=0.03)


def test_a_router_with_few_streams_and_much_prefill_widens_its_home_too():
    for worker in (workers := fleet(500)):
        worker.account.add_prompt("long", 10_000, 0)
        worker.account.others = WorkerLoad(streams=20, prompt_share=0.1)
    assert next_breadth(workers, 24, 0.125, 0) == 1


def test_the_others_backlog_shrinks_with_time_only_where_it_is_not_kept_current():
    account = fleet(1)[0].account
    account.others = WorkerLoad(backlog_ms=300)
    assert account.load(1100).backlog_ms == 300
    account.others_ms = 1000
    assert [account.load(now_ms).backlog_ms for now_ms in (1100, 9000)] == [200, 30]


def test_a_holder_outside_the_home_is_used():
    mark_home(workers := fleet(500), 0.1)
    holdings = dict.fromkeys(workers, Holding(4, 4, 0)) | {workers[-1]: Holding(90, 90, 0)}
    assert placing(workers)(holdings).route.decode is workers[-1]


def test_a_system_prompt_that_all_hold_draws_nobody_out_of_the_home():
    mark_home(workers := fleet(500), 0.1)
    reserve, holdings = placing(workers), dict.fromkeys(reversed(workers), Holding(100, 100, 0))
    used = collections.Counter(reserve(holdings).route.decode for _ in range(200))
    assert used.keys() == set(workers[:50]) and max(used.values()) <= 6


def test_a_prompt_under_way_is_found_in_a_large_fleet():
    reserve = placing(fleet(500))
    first, second = reserve({}).route, reserve({}).route
    assert first.decode in (second.decode, second.holder)


def test_without_a_directory_a_conversation_returns_to_its_worker():
    reserve = placing(fleet(500))
    first = reserve(None, CHAIN[:80])
    first.start(0)
    first.end(0)
    assert reserve(None, now_ms=10**6).route.decode is first.route.decode
