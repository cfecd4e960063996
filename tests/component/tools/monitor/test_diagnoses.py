"""Each condition is caused on a real cluster. Delays are added, so no test depends on speed."""

import asyncio
import contextlib
import re
import time

import pytest

from splitserve.config import Config
from splitserve.core.costs import StepCost
from splitserve.core.errors import OverloadedError
from splitserve.kv_transfer.transport import TransferError
from splitserve.rpc.channels import Channels
from splitserve.rpc.role_call import change_role
from splitserve.tools.monitor.diagnosis import diagnose
from splitserve.tools.monitor.finding import Goals
from splitserve.tools.monitor.sides import bottleneck, sides
from splitserve.tools.monitor.window import Window
from splitserve.v1.controller_pb2 import Member
from support.checkpoints import write_checkpoint
from support.clusters import GREEDY, Brake, cluster_of
from support.machines import fake_machine
from support.waiting import until
from support.watching import ask, fresh_prompt, read, settled, slow_down, slow_steps, watch

URL = "http://router"
ALONE = ["colocated-0"]


def findings(window, **goals):
    found = diagnose(window, Goals(URL, **goals)).findings
    for finding in found:
        flags = {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", finding.next_step)}
        assert finding.evidence and flags <= Config.model_fields.keys() | {"url", "config"}
    return found


def only(symptom, window, **goals):
    (finding,) = [each for each in findings(window, **goals) if each.symptom == symptom]
    return finding


async def one_by_one(cluster, requests, **options):
    for _ in range(requests):
        await ask(cluster, **options)


async def refused_or_not(asking):
    with contextlib.suppress(OverloadedError):
        await asking


async def test_an_idle_or_healthy_cluster_has_no_finding(tiny):
    async with cluster_of(tiny, ttft_slo_ms=60_000, tpot_slo_ms=60_000) as cluster:
        idle = await watch(cluster, asyncio.sleep(0.2))
        assert idle.is_idle and not findings(idle, ttft_slo_ms=1, tpot_slo_ms=1)
        for name in cluster.workers:
            slow_steps(cluster, name, 0.15)
        await ask(cluster, 2, max_tokens=1)
        window = await watch(cluster, one_by_one(cluster, 3, max_tokens=2))
        assert not findings(window)
        assert window.ttft.requests == 3 and window.output_tokens == 6
        assert window.grown.total("slo_requests_total") == 3
        assert window.now.total("slo_missed_requests_total") == 0
        assert only("low_throughput", window, tokens_per_s=1e6).cause == "few_requests"


async def test_high_ttft_from_long_prompts_and_from_their_queue(tiny):
    async with cluster_of(tiny, ["prefill-0", "decode-0", "decode-1"], kv_blocks=256) as cluster:
        await ask(cluster, 2)
        slow_steps(cluster, "prefill-0", 0.1)
        window = await watch(cluster, ask(cluster, 1, 490))
        assert only("high_ttft", window, ttft_slo_ms=500).cause == "long_prompts"
        assert not findings(window, ttft_slo_ms=60_000)

        window = await watch(cluster, ask(cluster, 12, 100, 1))
        finding = only("high_ttft", window, ttft_slo_ms=500)
        assert finding.cause == "prefill_queue" and bottleneck(window) == "prefill"
        split = re.search(f"scale --url {URL} --prefill (\\d+) --decode (\\d+)", finding.next_step)
        assert int(split[1]) > 1 and int(split[2]) == 1


async def test_prompts_that_share_their_steps_are_a_queue(tiny):
    async with cluster_of(tiny, max_num_batched_tokens=256) as cluster:
        slow_steps(cluster, "prefill-0", 0.6)
        slow_steps(cluster, "decode-0", 0.2)
        window = await watch(cluster, ask(cluster, 4, 33, 1))
        assert only("high_ttft", window, ttft_slo_ms=500).cause == "prefill_queue"


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("seats", {"max_num_seqs": 1}),
        ("pool", {"kv_blocks": 5}),
        ("prompt_queue", {"max_num_batched_tokens": 8}),
    ],
)
async def test_high_ttft_from_a_queue_for_room(tiny, cause, settings):
    async with cluster_of(tiny, ALONE, **{"max_num_batched_tokens": 256} | settings) as cluster:
        slow_steps(cluster, "colocated-0", 0.02)
        window = await watch(cluster, ask(cluster, 6, 50, 12))
        assert only("high_ttft", window, ttft_slo_ms=200).cause == cause


async def test_high_ttft_while_no_first_token_comes(tiny):
    async with cluster_of(tiny, ALONE, max_num_seqs=1) as cluster:
        brake = Brake(cluster.workers["colocated-0"], after_steps=0)
        asking = asyncio.ensure_future(ask(cluster, 3))
        (connection,) = cluster.front.router.registry.connections.values()
        await until(lambda: connection.report.waiting == 2)
        window = Window([await read(cluster), await read(cluster)])
        brake.release()
        await asking
        assert "no first token" in only("high_ttft", window, ttft_slo_ms=0.001).evidence[0]


async def test_high_ttft_in_the_router(tiny):
    async with cluster_of(tiny, ALONE) as cluster:
        await ask(cluster)
        slow_down(cluster.front.router.dispatcher, "choose", 0.8)
        window = await watch(cluster, ask(cluster))
        assert only("high_ttft", window, ttft_slo_ms=500).cause == "router"


async def test_high_tpot_has_three_causes_in_a_step(tiny):
    async def prompts_beside_a_stream():
        await asyncio.gather(ask(cluster, 1, 4, 40), ask(cluster, 3, 400, 1))

    async with cluster_of(tiny, ALONE, kv_blocks=256) as cluster:
        slow_steps(cluster, "colocated-0", 0.03)
        for cause, load in [
            ("slow_steps", lambda: ask(cluster, 1, 100, 10)),
            ("big_batches", lambda: ask(cluster, 12, 4, 20)),
            ("prefill_beside_decode", prompts_beside_a_stream),
        ]:
            window = await watch(cluster, load())
            finding = only("high_tpot", window, tpot_slo_ms=5)
            assert finding.cause == cause
            assert ("--quantization int8" in finding.next_step) == (cause == "slow_steps")


async def test_a_decode_worker_that_prefills_is_late_with_both(tiny):
    async with cluster_of(tiny, handoff="never") as cluster:
        slow_steps(cluster, "decode-0", 0.03)
        stream = cluster.front.client.stream(fresh_prompt(4), max_tokens=500, **GREEDY)

        async def load():
            async with contextlib.aclosing(stream):
                await anext(stream)
                await ask(cluster, 1, 400, 1)

        window = await watch(cluster, load())
        assert not window.tpot.requests  # the stream never finished
        assert only("high_tpot", window, tpot_slo_ms=5).cause == "prefill_beside_decode"
        finding = only("high_ttft", window, ttft_slo_ms=200)
        assert finding.cause == "prefill_on_decode" and "--handoff" in finding.next_step


async def test_refusals_for_the_routers_slo_name_the_short_side(tiny):
    async with cluster_of(tiny, ttft_slo_ms=1000, tpot_slo_ms=700, kv_blocks=256) as cluster:
        slow_steps(cluster, "prefill-0", 0.05)
        flood = (refused_or_not(ask(cluster, 1, 300, 2)) for _ in range(20))

        async def load():
            await asyncio.gather(*flood)

        window = await watch(cluster, load())
        assert (window.slo_ms("ttft"), window.slo_ms("tpot")) == (1000, 700)
        assert 700 in dict(window.tpot.at_most)
        assert only("slo_refusals", window).cause == "prefill"
        assert sides(window)["prefill"].load > sides(window)["decode"].load > 0
        refused = window.grown.total("refusals_total")
        assert window.grown.total("slo_missed_requests_total") >= refused > 0


async def test_low_throughput_from_a_quota(tiny):
    async def load():
        asked = (cluster.front.http.post("/v1/completions", json=body) for _ in range(8))
        assert 429 in [reply.status_code for reply in await asyncio.gather(*asked)]

    tenants = {"acme": {"api_keys": ["key"], "max_requests": 1}}
    async with cluster_of(tiny, ALONE, tenants=tenants) as cluster:
        slow_steps(cluster, "colocated-0", 0.05)
        cluster.front.http.headers["authorization"] = "Bearer key"
        body = {"prompt": "Go", "max_tokens": 12, "ignore_eos": True}
        finding = only("low_throughput", await watch(cluster, load()))
        assert finding.cause == "quota" and "acme" in finding.evidence[1]
        assert "max_requests" in finding.next_step


async def test_low_throughput_from_work_around_the_model(tiny):
    async with cluster_of(tiny, ALONE) as cluster:
        slow_down(cluster.workers["colocated-0"].engine._scheduler, "update", 0.1)
        window = await watch(cluster, ask(cluster, 1, 4, 20))
        assert only("low_throughput", window).cause == "step_overhead"


async def test_low_throughput_from_a_saturated_router(tiny):
    async with cluster_of(tiny, ALONE) as cluster:
        first, began_s = await settled(cluster), time.thread_time()
        while time.thread_time() < began_s + 0.3:
            await cluster.front.client.tokenize("word " * 50)
        window = Window([first, await read(cluster)])
        # A busy machine may not give it a whole core, so the window is taken to be its turn.
        window.seconds = time.thread_time() - began_s
        assert only("low_throughput", window).cause == "router"


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
async def test_a_full_pool_preempts(tiny, kv_dtype):
    async with cluster_of(tiny, ALONE, kv_blocks=12, kv_cache_dtype=kv_dtype) as cluster:
        slow_steps(cluster, "colocated-0", 0.002)
        window = await watch(cluster, ask(cluster, 4, 16, 120))
        finding = only("full_pool", window)
        assert "colocated-0" in finding.evidence[0] and "--kv-blocks" in finding.next_step
        assert ("--kv-cache-dtype int8" in finding.next_step) == (kv_dtype == "auto")
        assert only("high_tpot", window, tpot_slo_ms=0.1).cause == "preemption"
        assert not findings(await watch(cluster, asyncio.sleep(0.5)))


@pytest.mark.parametrize("cause", ["prompts_changed", "new_traffic", "eviction", "cold_workers"])
async def test_a_hit_rate_that_fell(tiny, cause):
    prompts = [fresh_prompt(81) for _ in range(12)]

    async def send(prompts, **options):
        for prompt in prompts:
            await cluster.front.client.generate(prompt, max_tokens=1, **options)

    async def restart_and_send():
        port = int(cluster.addresses["colocated-0"].rpartition(":")[2])
        await cluster.stop_worker("colocated-0")
        await until(lambda: not cluster.front.router.registry.connections)
        await cluster.add_worker("colocated-0", port)
        await until(lambda: cluster.front.router.registry.ready)
        readings.append(await read(cluster))
        await send(prompts)

    async with cluster_of(tiny, ALONE, kv_blocks=80 if cause == "eviction" else 512) as cluster:
        await send(prompts * 4)
        steady = await watch(cluster, send(prompts))
        assert "hit_rate_fell" not in [finding.symptom for finding in findings(steady)]
        readings, others = [await settled(cluster)], [fresh_prompt(81) for _ in range(12)]
        if cause == "cold_workers":
            await restart_and_send()
        elif cause == "eviction":
            await send([*others, *(fresh_prompt(81) for _ in range(48)), *others])
        else:
            await send(others, **{"prompt_version": "v2"} if cause == "new_traffic" else {})
        window = Window([*readings, await settled(cluster)])
        assert only("hit_rate_fell", window).cause == cause
        if cause == "cold_workers":  # its counters began again
            assert window.workers[0].grown.total("step_tokens_total") == 12 * 81


async def test_slow_and_failing_transfers(tiny):
    async def slow(*arguments):
        await asyncio.sleep(0.4)
        await original(*arguments)

    async def broken(*_):
        raise TransferError("cut")

    async with cluster_of(tiny) as cluster:
        await ask(cluster)
        transport = cluster.workers["decode-0"].transfers.transport
        original, transport.read = transport.read, slow
        window = await watch(cluster, one_by_one(cluster, 3))
        finding = only("slow_transfers", window)
        assert finding.cause == "bandwidth" and "decode-0" in finding.evidence[1]
        assert only("high_ttft", window, ttft_slo_ms=200).cause == "transfer"
        transport.read = broken
        window = await watch(cluster, ask(cluster, 3))
        assert only("slow_transfers", window).cause == "failures"


async def test_transfers_over_tcp_beside_rdma_devices(tiny, monkeypatch, tmp_path):
    fake_machine(monkeypatch, tmp_path)
    async with cluster_of(tiny, transport="grpc") as cluster:
        assert only("slow_transfers", await watch(cluster, ask(cluster))).cause == "tcp"


@pytest.mark.parametrize("cause", [None, "few_drafts", "rejected_drafts", "slow_drafter"])
async def test_speculation_that_does_not_pay(tiny, tmp_path, cause):
    settings, options = {"spec_method": "ngram"}, {"logit_bias": {7: 100}}
    if cause == "few_drafts":
        options = {"temperature": 2, "seed": 1, "frequency_penalty": 2}
    elif cause == "rejected_drafts":
        settings, options = {"spec_model": str(write_checkpoint(tmp_path, seed=1))}, {}
    async with cluster_of(tiny, ALONE, **settings) as cluster:
        speculator = cluster.workers["colocated-0"].engine.speculator
        speculator._cost = StepCost({1: 1e3, 4096: 1e3}, 0)  # so that it drafts on any machine
        if cause == "slow_drafter":
            slow_down(speculator.drafter, "draft", 0.4)
            options["max_tokens"] = 30
        elif not cause:
            slow_down(cluster.workers["colocated-0"].engine._scheduler, "update", 0.01)
        window = await watch(cluster, ask(cluster, 8, 4, **{"max_tokens": 40} | options))
        found = [f.cause for f in findings(window) if f.symptom == "useless_speculation"]
        assert found == [cause] * bool(cause)


async def test_workers_that_differ_harmlessly_and_not(tiny):
    async def differences():
        cluster.front = await cluster.add_router()
        found = findings(Window([await read(cluster), await read(cluster)]))
        return {f.cause: f.evidence for f in found if f.symptom == "workers_differ"}

    pools = {"long": {"shapes": ["long_output"], "kv_blocks": 40, "spec_method": "ngram"}}
    workers = ["decode-0", "long-0"]
    async with cluster_of(tiny, workers, pools=pools, max_num_batched_tokens=None) as cluster:
        await cluster.add_worker("prefill-0", max_num_seqs=3)
        same = {"max_num_seqs": 64, "spec_method": "none", "spec_tokens": 2, "transport": "ucx"}
        await cluster.add_worker("decode-1", **same)
        await cluster.add_worker("decode-new", canary=True, kv_blocks=32, block_size=8)
        assert not await differences()
        cluster.workers["prefill-0"].info.settings["tensor_parallel_size"] = "2"
        assert not await differences(), "roles may differ in size"
        await cluster.add_worker("decode-2", kv_blocks=48, block_size=32)
        assert await differences() == {
            "fingerprint": [
                "block_size is 16 on decode-0, decode-1, long-0, prefill-0; 32 on decode-2"
            ],
            "settings": ["kv_blocks is 64 on decode-0, decode-1; 48 on decode-2"],
        }
        cluster.workers["decode-1"].info.settings["tensor_parallel_size"] = "2"
        assert (
            "tensor_parallel_size is 1 on decode-0, decode-2; 2 on decode-1"
            in (await differences())["settings"]
        )
        cluster.workers["decode-1"].info.settings["release"] = "0.0.1"
        assert "0.0.1 on decode-1" in (await differences())["release"][0]


async def test_a_worker_that_the_router_cannot_use(tiny):
    async with cluster_of(tiny, ALONE, cluster_secret="ours") as cluster:
        await cluster.add_worker("colocated-1", cluster_secret="theirs")
        registry = cluster.front.router.registry
        registry.set_members([Member(id=n, address=a) for n, a in cluster.addresses.items()])
        await until(lambda: "mismatched" in [worker["state"] for worker in registry.status()])
        finding = only("workers_differ", Window([await read(cluster)]))
        assert finding.cause == "mismatched" and "colocated-1" in finding.evidence[0]


async def test_a_workers_counters_follow_it_into_another_role(tiny):
    async with cluster_of(tiny, ["decode-0", "decode-1"], routing_policy="round_robin") as cluster:
        await ask(cluster, 4)
        first = await settled(cluster)
        await ask(cluster, 2, 10, 3)
        await settled(cluster)
        await change_role(Channels(Config()), cluster.addresses["decode-1"], "prefill", 60)
        registry = cluster.front.router.registry
        await until(lambda: "prefill" in [worker["role"] for worker in registry.status()])
        window = Window([first, await read(cluster)])
        assert [(w.id, w.grown.total("step_tokens_total")) for w in window.prefills] == [
            ("decode-1", 12)
        ]
