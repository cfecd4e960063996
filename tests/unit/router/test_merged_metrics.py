"""Several processes' metrics, as one router's."""

import time

from splitserve.router.telemetry import merged_metrics
from splitserve.router.telemetry.catalog import ENDPOINT_PICKER, REVISIONS, ROUTER, render
from splitserve.router.telemetry.merged_metrics import MergedMetrics
from splitserve.tools.monitor.reading import parse_reading


def of_process(tokens=0, running=0, version="a", boot_id="own"):
    own, picker, revisions = ROUTER.families(), ENDPOINT_PICKER.families(), REVISIONS.families()
    own["streamed_tokens"].add_metric([], tokens)
    own["event_loop_seconds"].add_metric([], tokens / 10)
    own["uptime_seconds"].add_metric([boot_id], 5)
    own["slo_seconds"].add_metric(["ttft"], 2)
    own["config"].add_metric(["controller"], {"config_version": version})
    picker["num_requests_running"].add_metric([], running)
    picker["kv_cache_usage_perc"].add_metric([], 0.75)
    revisions["ttft_seconds"].add_metric([version, "stable"], [("1", 1), ("+Inf", 2)], 3)
    return [*own.values(), *picker.values(), *revisions.values()]


def read(merged):
    return parse_reading(render(merged.collect()).decode())


def test_amounts_add_up_and_what_all_know_is_taken_once():
    merged = MergedMetrics()
    merged.update(0, of_process(tokens=10, running=1))
    merged.update(1, of_process(tokens=30, running=2, version="b"))
    reading = read(merged)
    values = reading.router
    assert values.total("streamed_tokens_total") == 40
    assert values.total("vllm:num_requests_running") == 3
    assert values.by("revision_ttft_seconds_bucket", "le") == {"1": 2, "+Inf": 4}
    assert (values.total("slo_seconds"), values.total("vllm:kv_cache_usage_perc")) == (2, 0.75)
    assert values.by("config_info", "config_version") == {"a": 1}
    assert values.by("event_loop_seconds_total", "process") == {"0": 1, "1": 3}
    assert values.most("event_loop_seconds_total") == 3
    assert list(values.by("uptime_seconds", "boot_id")) == [reading.boot_id] != ["own"]


def test_a_process_that_ends_leaves_its_counts_but_not_its_gauges():
    merged = MergedMetrics()
    merged.update(0, of_process(tokens=10, running=1))
    merged.update(1, of_process(tokens=30, running=2))
    merged.note_end(0)
    values = read(merged).router
    assert values.total("streamed_tokens_total") == 40
    assert (values.total("vllm:num_requests_running"), values.total("slo_seconds")) == (2, 2)
    for tokens in (20, 25):
        merged.update(0, of_process(tokens=tokens))
    values = read(merged).router
    assert values.total("streamed_tokens_total") == 65
    assert values.total("revision_ttft_seconds_count") == 6


def test_a_revision_keeps_its_sum_until_no_process_has_had_it_for_long(monkeypatch):
    merged = MergedMetrics()

    def counts():
        return read(merged).router.by("revision_ttft_seconds_count", "config_version")

    merged.update(0, of_process())
    merged.update(1, of_process())
    merged.update(0, of_process(version="b"))
    assert counts() == {"a": 4, "b": 2}
    later_s = time.monotonic() + 601
    monkeypatch.setattr(merged_metrics.time, "monotonic", lambda: later_s)
    for number in (0, 1):
        merged.update(number, of_process(version="b"))
    assert counts() == {"b": 4}
