"""The policy and its bookkeeping, on made-up workers and a made-up clock."""

import collections
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.cache_layout import CacheLayout
from splitserve.core.costs import StepCost
from splitserve.core.holding import FEW_BLOCKS, Holding
from splitserve.core.tenancy import Tenancy
from splitserve.router.placement.facts import RequestFeatures, Worker
from splitserve.router.placement.lateness import judge
from splitserve.router.placement.load import Account, WorkerLoad
from splitserve.router.placement.placer import Placer
from splitserve.router.placement.policy import Policy, place
from splitserve.router.placement.prefixes import Prefix, PrefixIndex
from splitserve.router.placement.shortlist import WorkerIndex
from splitserve.router.routing.dispatch import OutputLengths
from support.costs import SteadyCost

ROLES = {"prefill": (16, 512, 512), "decode": (64, 256, 8), "colocated": (64, 512, 256)}


def worker(name, streams=0, backlog_ms=0, **facts):
    role = name.partition("-")[0]
    limits = ("max_num_seqs", "chunk_tokens", "chunk_tokens_beside_decode")
    usual = dict(zip(limits, ROLES[role], strict=True), kv_key=b"a", max_model_len=10**5)
    usual |= dict.fromkeys(("total_blocks", "free_blocks", "spare_blocks"), 10**4)
    usual |= {"layout": CacheLayout(16), "pull_block_ms": 0.1, "cost": SteadyCost()}
    made = Worker(id=name, role=role, **usual | facts)
    made.account.add_stream(WorkerLoad(streams, 100 * streams, 200 * streams, 10 * streams))
    if backlog_ms:
        made.account.add_prompt("earlier", backlog_ms, 0)
    return made


def decide(workers, prompt=1000, output=64, held=(), promised=(), shape="short", key=b"", **policy):
    by_id = {each.id: each for each in workers}
    features = RequestFeatures(shape=shape, prompt_tokens=prompt, output_tokens=output, key=key)
    features.longest_tokens = prompt + output
    features.promises = {by_id[name]: blocks for name, blocks in dict(promised).items()}
    features.holdings = {
        by_id[name]: Holding(*each) if isinstance(each, tuple) else Holding(each, each, 0)
        for name, each in dict(held).items()
    }
    return place(workers, features, Policy(**policy), 0, random.Random(0))


def chosen(*workers, **request):
    route, _ = decide(workers, **request)
    return tuple(each and each.id for each in (route.decode, route.prefill, route.holder))


def assign(workers, turn, **request):
    route, _ = decide(workers, **request)
    computer = route.prefill or route.decode
    route.decode.account.add_stream(route.stream)
    computer.account.add_prompt(object(), route.work_ms, 0)
    route.decode.account.turn = computer.account.turn = turn + 1
    return route


LOCAL, HANDOFF = ("decode", None, None), ("decode", "prefill", None)


def test_prompts_that_take_a_tenth_of_a_workers_time_slow_its_streams_by_about_a_tenth():
    calm, interrupted = worker("colocated", streams=4), worker("colocated", streams=4)
    interrupted.account.add_prompt("earlier", 2000, 0)  # of the 20 s that a rate is taken over
    interrupted.account.end_prompt("earlier", 0)
    calm_ms, slowed_ms = (decide([each], prompt=8)[0].tpot_ms for each in (calm, interrupted))
    assert 1.05 < slowed_ms / calm_ms < 1.12


def test_a_short_prompt_stays_a_long_one_is_handed_off_and_the_reason_has_both_prices():
    workers = worker("prefill"), worker("decode")
    assert chosen(*workers, prompt=30) == LOCAL
    assert chosen(*workers) == HANDOFF
    reason = decide(workers)[1]
    assert reason.startswith("a hand-off from prefill costs ")
    assert ", and prefill on decode costs " in reason


def test_the_same_prompt_goes_where_the_queue_and_the_streams_allow():
    assert chosen(worker("prefill", backlog_ms=9000), worker("decode", 1)) == LOCAL
    assert chosen(worker("prefill", backlog_ms=9000), worker("decode", 40)) == HANDOFF
    assert chosen(worker("prefill"), worker("decode", 40), prompt=60) == HANDOFF


def test_a_tiny_answer_is_wholly_a_prefill_workers_unless_it_would_not_fit_or_is_forbidden():
    workers = worker("prefill"), worker("decode", 3)
    assert chosen(*workers, output=1) == ("prefill", None, None)
    assert chosen(*workers, output=1, handoff="always") == HANDOFF
    assert chosen(*workers, output=1, handoff="never") == LOCAL
    assert chosen(worker("prefill", max_model_len=1000), workers[1], output=1) == HANDOFF


def test_a_prefix_is_used_where_it_is_or_pulled_from_there():
    held = {"decode-1": 60}
    assert chosen(worker("decode-0"), worker("decode-1"), held=held) == ("decode-1", None, None)
    busy = worker("decode-0"), worker("decode-1", 30)
    assert chosen(*busy, held=held) == ("decode-0", None, "decode-1")
    slow_link = worker("decode-0", pull_block_ms=500), worker("decode-1", 63, backlog_ms=10**5)
    assert chosen(*slow_link, held=held) == ("decode-0", None, None)


def test_a_prefill_worker_borrows_a_conversations_past_for_a_long_turn():
    workers = worker("prefill"), worker("decode", 5)
    assert chosen(*workers, prompt=8000, held={"decode": 400}) == ("decode", "prefill", "decode")


def test_a_lower_tier_counts_only_where_reloading_beats_computing():
    def ttft_ms(block_ms):
        only = worker("decode", reload_block_ms={2: block_ms})
        return decide([only], held={"decode": (60, 0, 2)})[0].ttft_ms

    assert ttft_ms(1) < 200 < ttft_ms(500) == decide([worker("decode")])[0].ttft_ms


def test_a_prefix_under_way_is_waited_for_rather_than_computed_again():
    workers = [worker("prefill-0", backlog_ms=2000), worker("prefill-1"), worker("decode")]
    route, _ = decide(workers, prompt=1400, promised={"prefill-0": 62}, handoff="always")
    assert "prefill-0" in (route.prefill.id, route.awaited_blocks and route.holder.id)
    workers = [worker("decode-0", 60, backlog_ms=1000), worker("decode-1")]
    route, _ = decide(workers, promised={"decode-0": 62})
    assert (route.decode.id, route.holder.id, route.awaited_blocks) == ("decode-1", "decode-0", 62)


@pytest.mark.parametrize(
    "tight",
    [{"total_blocks": 100, "used_blocks": 90}, {"max_num_seqs": 2}, {"free_blocks": 0}],
)
def test_pool_pressure_outweighs_one_more_stream(tight):
    assert chosen(worker("decode-0", 2), worker("decode-1", 3))[0] == "decode-0"
    roomy = worker("decode-1", 3, pull_block_ms=0)
    workers = worker("prefill"), worker("decode-0", 2, **tight), roomy
    assert chosen(*workers, handoff="always")[0] == "decode-1"


def test_a_dearer_route_wins_if_it_alone_keeps_an_slo():
    workers = worker("prefill", backlog_ms=4000), worker("colocated", 20)
    assert chosen(*workers)[1] == "prefill"
    assert chosen(*workers, ttft_slo_ms=4000)[1] is None
    assert "a hand-off from prefill costs" in (reason := decide(workers, ttft_slo_ms=4000)[1])
    assert reason.endswith("misses the TTFT SLO")
    workers = worker("prefill", backlog_ms=9000), worker("colocated", 1)
    assert chosen(*workers)[1] is None
    assert chosen(*workers, tpot_slo_ms=22, ttft_slo_ms=4000)[1] == "prefill"


def test_a_pool_gets_its_requests_and_no_others_until_one_side_is_overloaded():
    def go(pooled_streams, other_streams, **request):
        pooled = worker("decode-p", pooled_streams, pool="p", shapes=frozenset(["long_output"]))
        route, reason = decide([pooled, worker("decode", other_streams)], prompt=30, **request)
        return route.decode.id, "spills over" in reason

    assert go(3, 0, shape="long_output") == ("decode-p", False)
    assert go(0, 3) == ("decode", False)
    assert go(30, 0, shape="long_output") == ("decode", True)
    assert go(0, 30) == ("decode-p", True)
    big = worker("prefill-big", pool="big", min_prompt_tokens=4000)
    workers = big, worker("prefill"), worker("decode")
    assert [chosen(*workers, prompt=n)[1] for n in (3999, 4000)] == ["prefill", "prefill-big"]


def test_a_prefill_worker_takes_a_long_answer_only_as_a_last_resort():
    assert chosen(worker("prefill"), worker("colocated", 60))[0] == "colocated"
    assert chosen(worker("prefill"), handoff="always") == ("prefill", None, None)


def test_only_workers_with_one_fingerprint_share_blocks():
    assert chosen(worker("prefill", kv_key=b"b"), worker("decode"), held={"prefill": 60}) == LOCAL


def test_the_baselines():
    workers = [worker("prefill"), worker("decode-0", 9), worker("decode-1"), worker("decode-2", 1)]
    held = {"decode-2": 60}
    assert chosen(*workers, held=held, name="least_loaded") == ("decode-1", "prefill", None)
    assert chosen(*workers, held=held, name="threshold") == ("decode-2", None, None)
    assert chosen(*workers, prompt=255, name="threshold") == ("decode-1", None, None)
    assert chosen(*workers, prompt=256, name="threshold") == ("decode-1", "prefill", None)
    turns = [assign(workers, turn, held=held, name="round_robin").decode for turn in range(6)]
    assert turns == workers[1:] * 2


def test_in_a_large_cluster_the_one_holder_is_found_and_a_burst_still_spreads():
    workers = [worker(f"{role}-{i}") for role in ("prefill", "decode") for i in range(100)]
    assert chosen(*workers, held={"decode-77": 60}) == ("decode-77", None, None)
    rng, features = (
        random.Random(0),
        RequestFeatures(shape="short", prompt_tokens=30, output_tokens=64),
    )
    used = collections.Counter()
    for _ in range(400):
        route, _ = place(workers, features, Policy(), 0, rng)
        route.decode.account.add_stream(route.stream)
        used[route.decode] += 1
    assert len(used) == 100 and max(used.values()) <= 6


def test_routers_with_one_view_differ_on_different_prompts_and_agree_on_one():
    def first_choice(key):
        workers = [worker(f"decode-{i}") for i in range(4)]
        for each in workers:
            each.account.others = WorkerLoad()
        return chosen(*workers, key=key)

    assert len({first_choice(b"%d" % i) for i in range(40)}) == 4
    assert first_choice(b"same") == first_choice(b"same")


def test_what_other_routers_have_placed_counts():
    workers = worker("decode-0"), worker("decode-1", 1)
    workers[0].account.others = WorkerLoad(5, 500, 1000, 50)
    assert chosen(*workers)[0] == "decode-1"


@given(
    st.lists(st.sampled_from(list(ROLES)), min_size=1, max_size=12),
    st.sampled_from(["predictive", "round_robin", "least_loaded", "threshold"]),
    st.sampled_from(["auto", "always", "never"]),
    st.randoms(),
)
def test_any_cluster_gives_a_route_that_can_be_carried_out(roles, name, handoff, rng):
    prompt = rng.choice([1, 16, 17, 5000])
    workers = [
        worker(
            f"{role}-{i}", rng.choice([0, 1, 99]), rng.choice([0, 999]), kv_key=rng.choice(b"ab")
        )
        for i, role in enumerate(roles)
    ]
    held, promised = (
        {w.id: rng.randint(0, (prompt - 1) // 16) for w in workers if rng.random() < 0.3}
        for _ in range(2)
    )
    route, _ = decide(
        workers, prompt, rng.choice([1, 9]), held, promised, name=name, handoff=handoff
    )
    assert 0 < route.ttft_ms <= route.cost_ms + 1e-6 < 1e9
    assert all(each.kv_key == route.decode.kv_key for each in (route.prefill, route.holder) if each)
    assert route.holder is not (route.prefill or route.decode)
    assert not (route.prefill and handoff == "never")


def test_a_brief_prompt_is_expected_to_overtake_long_ones_but_not_its_like():
    def ttft_ms(prompt, earlier_is_short_prompt):
        only = worker("decode", 2)
        only.account.add_prompt("earlier", 5000, 0, earlier_is_short_prompt)
        return decide([only], prompt=prompt)[0].ttft_ms

    assert ttft_ms(30, False) < 300
    assert min(ttft_ms(30, True), ttft_ms(200, False)) > 5000


def test_streams_that_still_await_long_prompts_slow_a_brief_requests_answer_but_not_its_start():
    awaited = worker("decode", 2)
    awaited.account.add_stream(WorkerLoad(6, 6000, 600, late_streams=6, late_context_tokens=6000))
    with_them, without = (decide([each], prompt=30)[0] for each in (awaited, worker("decode", 2)))
    assert with_them.ttft_ms == without.ttft_ms and with_them.tpot_ms > 1.5 * without.tpot_ms


def test_short_answers_to_long_prompts_take_turns_and_long_ones_run_together():
    def tpot_ms(output, late):
        decode = worker("decode")
        decode.account.add_stream(WorkerLoad(8, 0, 8 * output, late_streams=late))
        return decide([worker("prefill"), decode], prompt=4000, output=output)[0].tpot_ms

    assert tpot_ms(10, late=8) < 0.7 * tpot_ms(10, late=0)
    assert tpot_ms(5000, late=8) == pytest.approx(tpot_ms(5000, late=0), rel=0.05)


def test_time_outside_steps_is_learnt_for_each_kind_of_route_and_one_stall_hardly_moves_it():
    workers = worker("prefill"), worker("decode")

    def ttft_ms(handoff):
        return decide(workers, prompt=30, handoff=handoff)[0].ttft_ms

    local_ms, handoff_ms = ttft_ms("never"), ttft_ms("always")
    for extra_ms in [20] * 30 + [10**4]:
        workers[1].account.learn_overhead(True, handoff_ms + extra_ms - ttft_ms("always"))
    assert 20 < ttft_ms("always") - handoff_ms < 24
    assert ttft_ms("never") == local_ms


def test_a_prompt_cannot_overtake_the_one_that_computes_its_prefix():
    route, _ = decide([worker("decode", 2, backlog_ms=5000)], promised={"decode": 62})
    assert route.ttft_ms > 5000


@pytest.mark.parametrize("slo", [{}, {"tpot_slo_ms": 30}, {"ttft_slo_ms": 150}])
def test_a_worker_whose_fit_is_slow_is_tried_again_now_and_then(slo):
    stalled = SteadyCost()
    for _ in range(30):
        StepCost.observe(stalled, took_ms=1000, tokens=1, attended_tokens=100)
    workers = worker("decode-0"), worker("decode-1", cost=stalled)
    chosen_ids = []
    for turn in range(1, 41):
        route, _ = decide(workers, prompt=30, **slo)
        route.decode.account.turn = turn
        chosen_ids.append(route.decode.id)
    assert 3 <= chosen_ids.count("decode-1") <= 5


def test_a_backlog_drains_with_time_and_never_looks_done_before_it_is():
    account, first, second = Account(), object(), object()
    account.add_prompt(first, 100, now_ms=5000)
    account.add_prompt(second, 300, now_ms=5040)
    assert [account.own(t).backlog_ms for t in (5040, 5200, 9000)] == [360, 200, 40]
    account.end_prompt(first, 9000)
    assert account.own(9100).backlog_ms == 200
    account.end_prompt(second, 9100)
    account.end_prompt(second, 9100)
    assert account.own(9100).backlog_ms == 0


def test_output_length_is_learnt_for_each_kind_and_never_passes_max_tokens():
    lengths = OutputLengths()
    assert [lengths.expect("label", most) for most in (10, 4000)] == [10, 256]
    for _ in range(30):
        lengths.learn("label", 4000, 2)
        lengths.learn("essay", 4000, 900)
    assert lengths.expect("label", 3900) <= 4
    assert lengths.expect("essay", 4000) == pytest.approx(900, rel=0.02)
    assert lengths.expect("label", 500) == 256


def located(index, chain, workers, listed=None, now_ms=0):
    """The blocks that each worker holds, and those that each is computing."""
    features = RequestFeatures(shape="short", prompt_tokens=1, output_tokens=1)
    index.locate(b"a", Prefix(chain, listed, cacheable=True), workers, features, now_ms)
    return {w: holding.blocks for w, holding in features.holdings.items()}, features.promises


def test_a_promise_lasts_until_the_directory_can_know_or_it_is_withdrawn():
    index, chain = PrefixIndex(), [bytes([i]) for i in range(9)]
    a, b = workers = worker("decode-0"), worker("decode-1")
    listed = {b: Holding(2, 2, 0)}
    first, second = index.promise(a, chain[:5], 2), index.promise(b, chain[:7], 5)
    assert located(index, chain, workers, listed, now_ms=10**6) == ({b: 2}, {b: 7})
    index.withdraw(second)
    index.keep(first, now_ms=0)
    assert located(index, chain, workers, listed, now_ms=2400) == ({a: 5, b: 2}, {})
    assert located(index, chain, workers, listed, now_ms=2600) == ({b: 2}, {})
    assert located(index, chain, workers, None, now_ms=2600) == ({a: 5}, {})


def test_a_promise_of_a_few_blocks_outlasts_one_of_many_since_they_are_published_later():
    index, a = PrefixIndex(), worker("decode-0")
    few = [b"few %d" % i for i in range(FEW_BLOCKS - 1)]
    many = [b"many %d" % i for i in range(FEW_BLOCKS)]
    for chain in (few, many):
        index.keep(index.promise(a, chain, 0), now_ms=0)
    assert located(index, many, [a], {}, now_ms=400) == ({a: len(many)}, {})
    assert located(index, many, [a], {}, now_ms=600) == ({}, {})
    assert located(index, few, [a], {}, now_ms=2400) == ({a: len(few)}, {})


def test_memory_is_bounded_by_the_pool_and_forgets_tails_first():
    index, small = PrefixIndex(), worker("decode-0", total_blocks=4)
    for chain in ([b"a", b"b", b"c"], [b"x", b"y"]):
        index.keep(index.promise(small, chain, 0), now_ms=0)
    for chain in ([b"a", b"b", b"c"], [b"x", b"y", b"z"]):
        assert located(index, chain, [small], now_ms=2600) == ({small: 2}, {})


def lateness(workers, tenant="default", prompt=1000, timeout_ms=math.inf, least=1, **slos):
    features = RequestFeatures(
        shape="short", prompt_tokens=prompt, output_tokens=64, longest_tokens=prompt + 64
    )
    features.tenancy, features.timeout_ms, features.least_tokens = (
        Tenancy(tenant),
        timeout_ms,
        least,
    )
    route, _ = place(workers, features, policy := Policy(**slos), 0, random.Random(0))
    return (late := judge(route, features, policy, 0)) and late.cause


def test_only_a_promise_that_load_would_break_is_a_reason_to_refuse():
    idle, busy, swamped = ([worker("colocated-0", backlog_ms=ms)] for ms in (0, 500, 60_000))
    assert not lateness(swamped)
    assert [lateness(w, ttft_slo_ms=4000) for w in (idle, busy, swamped)] == [None, None, "slo"]
    assert [lateness(w, ttft_slo_ms=1000) for w in (idle, busy, swamped)] == [None, None, "slo"]
    assert [lateness(w, timeout_ms=4000) for w in (busy, swamped)] == [None, "deadline"]
    assert lateness(busy, timeout_ms=4000, least=500) == lateness(idle, timeout_ms=50) == "deadline"
    by_streams = [lateness([worker("decode-0", n)], prompt=8, tpot_slo_ms=50) for n in (2, 40)]
    assert by_streams == [None, "slo"]


def test_a_flood_is_no_reason_to_refuse_another_tenant_but_a_crowd_is():
    flooded, crowded = [worker("colocated-0", streams=60, backlog_ms=60_000)], [worker("decode-0")]
    for name in map(str, range(60)):
        crowded[0].account.add_stream(WorkerLoad(1, 100, 200, 10), Tenancy(name))
        crowded[0].account.add_prompt(name, 1000, 0, tenancy=Tenancy(name))
    for slo in ({"ttft_slo_ms": 15_000}, {"tpot_slo_ms": 50}):
        assert lateness(flooded, **slo) == lateness(crowded, "quiet", **slo) == "slo"
        assert not lateness(flooded, "quiet", **slo)


def reserve(placer, workers, chain, now_ms=0, holdings=()):
    features = RequestFeatures(shape="short", prompt_tokens=16 * len(chain) + 1, output_tokens=10)
    index, prefixes = WorkerIndex(workers), {b"a": Prefix(chain, dict(holdings), True)}
    return placer.choose(index, placer.draw(index), features, prefixes, now_ms)


@pytest.mark.parametrize("gap_ms", [0, 20, 100])
def test_a_burst_with_one_cold_prefix_spreads_evenly_over_small_pools_at_any_pace(gap_ms):
    pool = dict.fromkeys(("total_blocks", "free_blocks", "spare_blocks"), 256)
    workers = [worker(f"decode-{i}", **pool) for i in range(4)]
    placer, chain = (
        Placer(Policy(), random.Random(0), PrefixIndex()),
        [bytes([i]) for i in range(20)],
    )
    reservations = [reserve(placer, workers, chain, i * gap_ms) for i in range(200)]
    assert max(collections.Counter(each.route.decode for each in reservations).values()) <= 53


def test_a_pulled_prefix_takes_room_once_for_as_long_as_a_stream_there_has_it():
    holder, puller = worker("decode-0", streams=60), worker("decode-1")
    placer, chain = (
        Placer(Policy(), random.Random(0), PrefixIndex()),
        [bytes([i]) for i in range(20)],
    )

    def pull(chain):
        reservation = reserve(
            placer, [holder, puller], chain, holdings={holder: Holding(20, 20, 0)}
        )
        assert (reservation.route.decode, reservation.route.holder) == (puller, holder)
        return reservation

    first, second, other = pull(chain), pull(chain), pull(chain[::-1])
    first.end(0)
    third = pull(chain)
    second.end(0)
    third.end(0)
    reservations = first, second, other, third, pull(chain)
    assert [each.route.stream.blocks for each in reservations] == [21, 1, 21, 1, 21]


def test_a_prompt_gets_only_the_budget_that_streams_leave():
    def ttft_ms(streams):
        busy = worker("colocated", streams, chunk_tokens=32, chunk_tokens_beside_decode=32)
        return decide([busy], prompt=160)[0].ttft_ms

    step_ms = SteadyCost().predict_ms(30, 3000, 2)
    assert ttft_ms(30) == pytest.approx(80 * step_ms, rel=0.05)
    assert ttft_ms(2) < 10 * step_ms


@pytest.mark.parametrize(
    ("limits", "tenancy", "slots"),
    [({}, Tenancy(), 64), ({"chunk_tokens": 32}, Tenancy(), 32), ({}, Tenancy("flood"), 60)],
)
def test_a_request_waits_once_streams_have_the_slots_or_the_budget(limits, tenancy, slots):
    def ttft_ms(streams):
        features = RequestFeatures(shape="short", prompt_tokens=1, output_tokens=8, tenancy=tenancy)
        busy = worker("decode", **limits)
        busy.account.add_stream(
            WorkerLoad(streams, 100 * streams, 200 * streams, 10 * streams), tenancy
        )
        return place([busy], features, Policy(), 0, random.Random(0))[0].ttft_ms

    assert ttft_ms(slots) > 1.5 * ttft_ms(slots - 1)


def test_a_tenant_waits_beside_a_flood_once_it_has_its_part_of_the_kept_slots():
    def ttft_ms(own):
        busy, quiet = worker("decode"), Tenancy("quiet", "high")
        for tenancy, streams in [(Tenancy("flood", "low"), 62 - own), (quiet, own)]:
            load = WorkerLoad(streams, 100 * streams, 2000 * streams, 10 * streams)
            busy.account.add_stream(load, tenancy)
        features = RequestFeatures(shape="short", prompt_tokens=1, output_tokens=8, tenancy=quiet)
        return place([busy], features, Policy(), 0, random.Random(0))[0].ttft_ms

    assert ttft_ms(2) > 1.5 * ttft_ms(1)
