import itertools
import statistics

import pytest

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.synthetic import KINDS, arrivals, parse_mix
from splitserve.loadtest.load.trace import TraceRequest
from splitserve.loadtest.load.workload import PREVIEW_REQUESTS, Load, Workload
from splitserve.loadtest.report.tables import plan_table
from splitserve.router.admission.shape import classify


def workload(mix, **settings):
    return Workload(Load(mix=parse_mix(mix), rate_per_s=10, duration_s=10, **settings))


@pytest.mark.parametrize(("bursty", "variation"), [(False, 1), (True, 3)])
def test_arrivals_have_the_rate_and_the_spread_asked_for(bursty, variation):
    times_s = itertools.islice(arrivals(50, 0, bursty), 20_000)
    gaps_s = [after - before for before, after in itertools.pairwise(times_s)]
    assert statistics.fmean(gaps_s) == pytest.approx(1 / 50, rel=0.1)
    assert statistics.pstdev(gaps_s) == pytest.approx(variation / 50, rel=0.1)


def test_a_seed_repeats_the_load_but_not_the_prompts():
    mixed = workload("short:3,shared_prefix")
    first, second = list(mixed.requests()), list(mixed.requests())
    assert [(r.send_s, len(r.prompt)) for r in first] == [(r.send_s, len(r.prompt)) for r in second]
    assert not {tuple(r.prompt[:16]) for r in first} & {tuple(r.prompt[:16]) for r in second}
    assert list(mixed.requests("salt")) == list(mixed.requests("salt"))
    assert workload("short", seed=1).preview() != workload("short").preview()


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"shared_prefix", "agent"}))
def test_the_router_sees_each_kind_as_its_shape(kind):
    for outline in workload(kind).preview():
        assert kind == classify(
            prompt_tokens=outline.prompt_tokens,
            max_tokens=outline.output_tokens,
            past_replies=len(outline.next_turns),
            structured_or_parallel=outline.choices > 1,
            long_input_tokens=256,
        )


def test_each_tenant_has_its_own_system_prompts():
    requests = list(workload("shared_prefix", tenants=2).requests())
    ours, theirs = ({tuple(r.prompt[:1024]) for r in requests if r.tenant == t} for t in (0, 1))
    assert len(ours) == len(theirs) == 4 and not ours & theirs


def test_agents_fan_out_from_a_task_and_each_has_its_own_key():
    agents = [r for r in workload("agent,short", tenants=4).requests() if r.label == "agent"][:30]
    starts = [(r.tenant, tuple(r.prompt[0]["content"].split()[: 768 + 128])) for r in agents]
    assert [len(list(group)) for _, group in itertools.groupby(starts)] == [3] * 10
    assert len({r.prompt[0]["content"] for r in agents}) == len({r.cache_key for r in agents}) == 30
    assert {len(r.next_turns) for r in agents} == {5}
    assert not any(r.cache_key for r in workload("long_conversation").requests())


def test_long_requests_are_refused_unless_clipping_is_asked_for():
    everything = ",".join(KINDS)
    with pytest.raises(SplitserveError, match=r"\d+ of \d+ requests .* --clip-to 300"):
        workload(everything).check_fits(300, "url")
    clipped = workload(everything, clip_to_tokens=300)
    clipped.check_fits(300, "url")
    for before, after in zip(workload(everything).preview(), clipped.preview(), strict=True):
        assert after.clipped == (before.context_tokens > 300)
        assert after.prompt_tokens and after.output_tokens


def test_a_scaled_trace_keeps_its_prefix_sharing():
    trace = [
        TraceRequest(0, 1500, 40, (0, 1, 2)),
        TraceRequest(2, 1100, 4, (0, 1, 3)),
        TraceRequest(6, 600, 1, (0, 4)),
    ]
    load = Load(rate_per_s=1, duration_s=9, length_scale=0.25, tenants=5)
    a, b, c = requests = list(Workload(load, trace).requests())
    sizes = [(r.send_s, len(r.prompt), r.output_tokens) for r in requests]
    assert sizes == [(0, 375, 10), (1, 275, 1), (3, 150, 1)]
    assert a.prompt[:256] == b.prompt[:256] and a.prompt[256:270] != b.prompt[256:270]
    assert a.prompt[:128] == c.prompt[:128] and a.prompt[128:140] != c.prompt[128:140]
    assert a.tenant == b.tenant != c.tenant


def test_equal_ids_are_shared_only_after_equal_blocks_and_as_far_as_ids_go():
    ids = [(0, 1, 2), (9, 1, 2), (0, 1), (0, 1)]
    trace = [TraceRequest(n, 48 - 8 * (n > 1), 1, own, 16) for n, own in enumerate(ids)]
    replay = Workload(Load(duration_s=9), trace)
    a, b, c, d = (request.prompt for request in replay.requests())
    assert [len(prompt) for prompt in (a, b, c, d)] == [48, 48, 40, 40]
    assert a[:32] == c[:32] == d[:32] and c[32:] != d[32:] and a[:16] != b[:16]
    assert ("shared prefixes", "36.4% of prompt tokens") in plan_table(replay).rows


@pytest.mark.parametrize("bursty", [False, True])
def test_a_trace_with_no_times_arrives_as_a_mix_does(bursty):
    trace = [TraceRequest(None, tokens, 1, ()) for tokens in range(1, 20)]
    load = Load(rate_per_s=4, bursty=bursty, duration_s=1e9, seed=3)
    sent = [(outline.send_s, outline.prompt_tokens) for outline in Workload(load, trace).outlines()]
    assert sent == list(zip(arrivals(4, 3, bursty), range(1, 20), strict=False))


def test_jitter_spreads_a_clump_and_keeps_its_order():
    trace = [TraceRequest(0, tokens, 1, ()) for tokens in range(1, 20)]
    requests = list(Workload(Load(duration_s=9, jitter_s=3), trace).requests())
    assert [len(r.prompt) for r in requests] == list(range(1, 20))
    assert all(a.send_s < b.send_s <= 3 for a, b in itertools.pairwise(requests))


@pytest.mark.parametrize("early_gap_s", [0.01, 100])
def test_a_rate_holds_for_the_part_of_a_trace_that_is_sent(early_gap_s):
    times_s = [early_gap_s * i for i in range(100)]
    times_s += [times_s[-1] + i for i in range(1, 1000)]
    trace = [TraceRequest(time_s, 8, 1, ()) for time_s in times_s]
    requests = list(Workload(Load(rate_per_s=5, duration_s=10), trace).requests())
    assert len(requests) == pytest.approx(50, abs=1)
    assert requests[-1].send_s > 9.5


def test_a_preview_of_a_long_trace_does_not_tell_its_own_end_as_the_traces():
    trace = [TraceRequest(n, 1, 1, ()) for n in range(PREVIEW_REQUESTS + 1)]
    assert "last sent at" not in dict(plan_table(Workload(Load(duration_s=1e9), trace)).rows)
