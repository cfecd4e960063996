import random

import pytest

from splitserve.loadtest.differences import against_baseline, between_rounds, upward_trends
from splitserve.loadtest.record import Record
from splitserve.loadtest.summary import Interval, Slo, summarize


def record(planned_s=0.0, ttft_s=0.1, lag_s=0.0, label="chat", error=None):
    chunk_s = [planned_s + ttft_s + offset_s for offset_s in (0, 0.01, 0.04)]
    sent_s = planned_s + lag_s
    return Record(label, 0, planned_s, sent_s, chunk_s[-1], chunk_s, [1, 1, 3], 5, error=error)


def test_latency_counts_from_the_planned_time():
    summary = summarize([record(planned_s=1, ttft_s=0.5, lag_s=0.4)])
    assert summary.ttft_ms.p50 == pytest.approx(500) and summary.generator_behind
    assert (summary.tpot_ms.p50, summary.gap_ms.max) == pytest.approx((10, 30))
    assert summary.hit_rate is None


def test_goodput_leaves_out_warm_up_errors_and_misses():
    records = [
        record(0, ttft_s=9),
        record(1),
        record(1, error="broke"),
        record(2, ttft_s=0.96),
        record(2, ttft_s=0.96, label="document"),
    ]
    summary = summarize(records, Slo(200, 20, {"document": 1000}), warmup_s=1)
    assert (summary.requests, summary.errors, summary.attainment) == (4, 1, 0.5)
    assert (summary.goodput_per_s, summary.output_tokens_per_s) == pytest.approx((1, 7.5))
    assert summarize(records, Slo(tpot_ms=9)).attainment == 0


def ttft_verdict(seed, factor):
    rng = random.Random(seed)
    rounds = [
        tuple(summarize([record(ttft_s=f * rng.gauss(1, 0.05))]) for f in (1, factor))
        for _ in range(5)
    ]
    return between_rounds(rounds)[0].verdict


def test_noise_is_no_difference_and_a_real_change_is_found():
    assert sum(ttft_verdict(seed, 1) != "no difference" for seed in range(100)) <= 3
    assert {ttft_verdict(seed, 1.5) for seed in range(10)} == {"worse"}
    assert {ttft_verdict(seed, 0.5) for seed in range(10)} == {"better"}


def test_a_baseline_knows_which_way_is_worse():
    before = {"ttft_p50_ms": 100, "tpot_p50_ms": 100, "goodput_per_s": 10, "error_rate": 0}
    now = {"ttft_p50_ms": 109, "tpot_p50_ms": 50, "goodput_per_s": 8, "error_rate": 0.01}
    verdicts = [difference.verdict for difference in against_baseline(before, now, 0.1)]
    assert verdicts == ["no difference", "better", "worse", "worse"]


@pytest.mark.parametrize(("leak_mb", "flagged"), [(0, []), (-3, []), (3, ["router_resident_mb"])])
def test_only_a_rise_beyond_noise_is_a_trend(leak_mb, flagged):
    rng = random.Random(0)
    intervals = [
        Interval(
            60 * minute,
            summarize([record(ttft_s=rng.uniform(0.1, 0.3))]),
            {"router_resident_mb": 500 + leak_mb * minute + rng.gauss(0, 10)},
        )
        for minute in range(30)
    ]
    assert [trend.figure for trend in upward_trends(intervals)] == flagged
