"""Requests that are late, or refused because they would be."""

from collections.abc import Iterator

from splitserve.tools.monitor.finding import Finding, Goals, some_of
from splitserve.tools.monitor.reading import MISSED_SHARE, Latency, Values
from splitserve.tools.monitor.sides import (
    bottleneck,
    busier_side,
    describe_need,
    queued_side,
    relief,
    smaller_kv,
    smaller_weights,
)
from splitserve.tools.monitor.window import Window, grown_total, hit_rate, ratio

_LONG_WAIT_MS = 1000  # counts as high where no SLO says otherwise
_FULL = 0.8  # of a worker's running slots or pool
_SMALL_BATCH = _CROWD = 1.5


def high_ttft(window: Window, goals: Goals) -> Iterator[Finding]:
    ttft = window.ttft
    slo_ms = goals.ttft_slo_ms
    if not ttft.requests:
        is_stuck = any(worker.least_waiting for worker in window.ready)
        is_stuck &= bool(window.before.total("active_requests"))
        if is_stuck and window.seconds * 1e3 > (slo_ms or _LONG_WAIT_MS):
            evidence = [f"no first token came in {window.seconds:.1f} s"]
            yield _queueing(window, goals, evidence, queued_side(window))
        return
    # A request's parts are known once it has finished.
    values = window.grown if window.grown.total("queue_seconds_count") else window.now
    finished = values.total("queue_seconds_count")
    parts = {
        part: ratio(values.total("ttft_part_seconds_total", part=part) * 1e3, finished)
        for part in ("queue", "prefill", "transfer", "other")
    }
    largest = max(parts, key=parts.__getitem__)
    waits_long = largest == "queue" and min(parts["queue"], ttft.mean_ms) > _LONG_WAIT_MS
    if not (ttft.misses(slo_ms) if slo_ms else waits_long):
        return
    evidence = [_describe("TTFT", ttft, slo_ms)]
    if finished:
        evidence.append("on average: " + ", ".join(f"{p} {ms:,.0f} ms" for p, ms in parts.items()))
    elif not queued_side(window):
        largest = "prefill"
    if largest == "queue":
        yield _queueing(window, goals, evidence, queued_side(window) or busier_side(window))
        return
    if largest == "prefill":
        yield _slow_prefill(window, goals, evidence, values)
        return
    if largest == "transfer":
        cause, text = "transfer", "KV blocks are slow to arrive"
        step = f"Run `splitserve doctor --url {goals.url}` for each pair's transport and bandwidth."
    else:
        cause, text = "router", "the time passes outside the workers"
        step = (
            "The router tokenises, compiles grammars and resumes lost requests. Look for lost "
            "workers in its log, and otherwise start another `splitserve router`."
        )
    yield Finding("high_ttft", cause, f"TTFT is high: {text}", evidence, step)


def high_tpot(window: Window, goals: Goals) -> Iterator[Finding]:
    if not window.tpot.misses(goals.tpot_slo_ms):
        return
    workers = window.generators or window.ready
    prompt_share = window.local_prompt_share
    tokens = grown_total(workers, "step_tokens_total") - grown_total(workers, "draft_tokens_total")
    step_tokens = ratio(tokens, grown_total(workers, "steps_total"))
    batch = step_tokens * (1 - prompt_share)
    evidence = [
        _describe("TPOT", window.tpot, goals.tpot_slo_ms),
        f"a step holds {batch:.1f} streams and {step_tokens - batch:.1f} prompt tokens on average",
    ]
    preemptions = grown_total(workers, "preemptions_total")
    if preemptions > MISSED_SHARE * window.tpot.requests:
        evidence.append(f"streams were preempted {preemptions:,.0f} times")
        cause, text = "preemption", "streams are preempted from a full pool"
        step = f"Raise --kv-blocks, or {relief(window, 'decode', goals.url)}.{smaller_kv(workers)}"
    elif prompt_share >= 0.5 and any(worker.most_running > 1 for worker in workers):
        cause, text = "prefill_beside_decode", "streams wait for prompts in their steps"
        step = _hand_off_more(window, goals)
    elif batch >= _SMALL_BATCH:
        evidence.append(describe_need(window))
        cause, text = "big_batches", "the batches are too large"
        step = (
            f"To spread the streams, {relief(window, 'decode', goals.url)}. Or set --max-num-seqs "
            f"below {max(batch, 2):.0f}, which makes requests queue instead."
        )
    else:
        cause, text = "slow_steps", "a step is too slow even for one stream"
        step = (
            "More workers will not help. Try --spec-method ngram or a 16-bit --dtype, and see that "
            "nothing else uses the workers' devices. `splitserve plan` compares other hardware, "
            "and more GPUs for each worker."
        ) + smaller_weights(workers)
    yield Finding("high_tpot", cause, f"TPOT is high: {text}", evidence, step)


def refusals(window: Window, goals: Goals) -> Iterator[Finding]:
    """A router keeps its latencies by refusing, so they alone would look well."""
    refused = sum(window.grown.total("refusals_total", cause=c) for c in ("slo", "overload"))
    asked = refused + window.ttft.requests
    if refused > MISSED_SHARE * asked:
        side = busier_side(window)
        yield Finding(
            "slo_refusals",
            side,
            f"Requests are refused to keep the SLOs: {side} is short of workers",
            [f"{refused:,.0f} of {asked:,.0f} requests were refused", describe_need(window)],
            f"To take them, {relief(window, side, goals.url)}.",
        )


def _slow_prefill(window: Window, goals: Goals, evidence: list[str], values: Values) -> Finding:
    """A prompt's prefill lasts longer for all that shares its steps."""
    if finished := values.total("queue_seconds_count"):
        tokens = values.total("prompt_tokens_total") / finished
        evidence.append(f"prompts average {tokens:,.0f} tokens, {hit_rate(values):.0%} cached")
    missed = values.total("prefix_tokens_total", tier="miss")
    local_share = min(ratio(values.total("local_prompt_tokens_total"), missed), 1)
    crowded = {worker.role for worker in window.ready if worker.crowd >= _CROWD}
    if local_share > 0.5 and "decode" in crowded:
        evidence.append(f"decode workers computed {local_share:.0%} of the rest")
        cause, text = "prefill_on_decode", "decode workers compute prompts, in small chunks"
        step = _hand_off_more(window, goals)
    elif "prefill" in crowded or ("colocated" in crowded and bottleneck(window) == "prefill"):
        return _queueing(window, goals, evidence, "prefill")
    else:
        cause, text = "long_prompts", "the prompts take that long to compute"
        step = (
            "Shorten the prompts, or find what keeps them out of the cache with `splitserve audit`."
            " More workers will not help; `splitserve plan` shows what other hardware would."
        )
    return Finding("high_ttft", cause, f"TTFT is high: {text}", evidence, step)


def _queueing(window: Window, goals: Goals, evidence: list[str], side: str | None) -> Finding:
    queued = [worker for worker in window.generators if worker.waiting]
    evidence += [
        f"{sum(w.waiting for w in window.prefills):.1f} requests wait on prefill workers, and "
        f"{sum(w.waiting for w in queued):.1f} on the others",
        describe_need(window),
    ]
    more_decode = relief(window, "decode", goals.url)
    if side == "prefill" and window.prefills:
        cause, text = "prefill_queue", "requests queue for prefill workers"
        step = f"To add to that side, {relief(window, 'prefill', goals.url)}."
    elif full := [w.id for w in queued if w.most_running >= _FULL * w.slots]:
        cause, text = "seats", f"requests queue for a seat on {some_of(full)}"
        step = f"Raise --max-num-seqs if TPOT has room, or {more_decode}."
    elif full := [w.id for w in queued if w.peak_pool_use >= _FULL]:
        cause, text = "pool", f"requests queue for KV blocks on {some_of(full)}"
        step = f"Raise --kv-blocks, or {more_decode}.{smaller_kv(queued)}"
    else:
        cause, text = "prompt_queue", "prompts queue on the workers that generate"
        step = _hand_off_more(window, goals)
    return Finding("high_ttft", cause, f"TTFT is high: {text}", evidence, step)


def _hand_off_more(window: Window, goals: Goals) -> str:
    if not any(worker.role == "decode" for worker in window.ready):
        return (
            "Give prompts their own workers with --prefill and --decode: `splitserve plan` finds "
            "the ratio. On colocated ones, --max-num-batched-tokens trades TTFT against TPOT."
        )
    return (
        f"So that more prompts are handed off, {relief(window, 'prefill', goals.url)}, and see "
        "that the routers' --handoff is not never."
    )


def _describe(name: str, latency: Latency, slo_ms: float | None) -> str:
    text = f"{name} averages {latency.mean_ms:,.1f} ms"
    if not slo_ms:
        return text
    text += f"; the SLO is {slo_ms:,g} ms"
    if late := latency.late(slo_ms):
        text += f", and at least {late:,.0f} of {latency.requests:,.0f} requests missed it"
    return text
