"""Keys, quotas, overload and deadlines, through both fronts."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import openai
import pytest

from splitserve.client import AsyncClient, AuthenticationError, OverloadedError
from splitserve.core.outputs import join_chunks
from splitserve.core.requests.sampling import RequestOptions, TokenIds
from splitserve.router.routing.assignment import clock_ms
from splitserve.router.telemetry.reporter import Call
from splitserve.router.workers.connection import _runs
from splitserve.v1.decode_pb2 import AttachRequest, AttachResponse, Job
from splitserve.v1.decode_pb2_grpc import DecodeStub
from splitserve.v1.inference_pb2 import GenerateRequest
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.checkpoints import assert_greedy, assert_logprobs
from support.clusters import GREEDY, Brake, cluster_of, hit_tokens, random_prompt, samples
from support.waiting import until


@contextlib.asynccontextmanager
async def with_tenants(model, tenants, workers=("prefill-0", "decode-0"), **settings):
    """Each tenant's key is its name."""
    tenants = {name: {"api_keys": [name], **rest} for name, rest in tenants.items()}
    async with cluster_of(model, workers, tenants=tenants, **settings) as cluster:
        clients = [AsyncClient(cluster.front.address, api_key=name) for name in tenants]
        yield cluster, *[await cluster.stack.enter_async_context(client) for client in clients]


def post(cluster, key, path="/v1/completions", **body):
    headers = {"authorization": f"Bearer {key}"} if key else {}
    return cluster.front.http.post(path, json={"prompt": "Go"} | body, headers=headers)


async def test_every_call_that_does_work_needs_a_key_and_the_probes_need_none(tiny):
    async with with_tenants(tiny, {"x": {}}, ["colocated-0"], admin_token="root") as (cluster, x):
        http = cluster.front.http
        for key in (None, "wrong", "root"):
            for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
                assert (await post(cluster, key, path)).status_code == 401
            async with AsyncClient(cluster.front.address, api_key=key) as client:
                for call in (client.generate("Go"), client.tokenize("Go"), client.detokenize([1])):
                    with pytest.raises(AuthenticationError, match="API key"):
                        await call
        assert (await http.get("/v1/models")).status_code == 401
        for path in ("/healthz", "/readyz", "/metrics"):
            assert (await http.get(path)).is_success
        assert (await post(cluster, "x")).is_success and await x.tokenize("Go")


async def test_tenants_share_no_cache_unless_they_are_in_one_group(tiny, redis_server):
    tenants = {"x": {}, "y": {}, "z": {"cache_group": "x"}, "w": {"cache_group": "x"}}
    async with with_tenants(tiny, tenants, redis_url=redis_server.url) as (cluster, x, y, z, w):
        prompt, hits = random_prompt(70, 0), []
        for client in (x, x, y, z, w):
            reply = await client.generate(prompt, max_tokens=4, **GREEDY)
            assert_greedy(tiny, prompt, reply.token_ids)
            hits.append(reply.usage.cached_tokens)
        assert hits == [0, 64, 0, 0, 64]
        counted = await hit_tokens(cluster.front, "tenant", "tier")
        assert (counted["x", "device"], counted["y", "device"], counted["y", "miss"]) == (64, 0, 70)


async def test_a_cache_salt_divides_a_tenants_cache_and_opens_no_others(tiny, redis_server):
    async with with_tenants(tiny, {"x": {}, "y": {}}, redis_url=redis_server.url) as (_, x, y):
        prompt, hits = random_prompt(70, 0), []
        for client, salt in ((x, ""), (x, "a"), (x, "a"), (x, "b"), (y, "a"), (y, "tenant x")):
            reply = await client.generate(prompt, max_tokens=4, cache_salt=salt, **GREEDY)
            assert_greedy(tiny, prompt, reply.token_ids)
            hits.append(reply.usage.cached_tokens)
        assert hits == [0, 0, 64, 0, 0, 0]


async def test_a_tenants_prefix_is_found_and_borrowed_under_its_salt(tiny, redis_server):
    workers, settings = ["decode-0", "decode-1"], {"redis_url": redis_server.url, "handoff": "auto"}
    async with with_tenants(tiny, {"x": {}}, workers, **settings) as (cluster, x):
        prompt = random_prompt(200, 0)
        brakes = [Brake(host, after_steps=0) for host in cluster.workers.values()]
        asked = asyncio.gather(
            *(x.generate([*prompt, i], max_tokens=60, **GREEDY) for i in range(12))
        )
        await until(lambda: cluster.front.router.dispatcher.placer.placements == 12)
        for brake in brakes:
            brake.release()
        replies = await asked
        assert len({reply.route.decode_worker for reply in replies}) == 2
        assert sorted(reply.usage.cached_tokens for reply in replies)[1:] == [192] * 11


async def test_a_tenant_over_its_rate_is_told_when_to_return_and_nobody_else_is_refused(tiny):
    async with with_tenants(tiny, {"x": {"tokens_per_s": 1}, "y": {}}) as (cluster, x, y):
        await x.generate(random_prompt(100, 0), max_tokens=300, **GREEDY)
        with pytest.raises(OverloadedError, match="rate of 1 tokens") as refusal:
            await x.generate("Go")
        assert 300 < refusal.value.retry_after_s <= 395
        url = f"{cluster.front.http.base_url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="x", max_retries=0) as client:
            with pytest.raises(openai.RateLimitError) as limited:
                await client.completions.create(model="tiny", prompt="Go", stream=True)
        assert 300 < int(limited.value.response.headers["retry-after"]) <= 395
        await y.generate("Go", max_tokens=2)
        metrics = (await cluster.front.http.get("/metrics")).text
        assert 'splitserve_refusals_total{cause="rate",tenant="x"} 2.0' in metrics


@pytest.mark.parametrize(
    ("quota", "settings", "message"),
    [
        ({"max_requests": 3}, {}, "3 open requests"),
        ({}, {"max_queued_requests": 3}, "queue is full"),
        ({}, {"ttft_slo_ms": 950}, "the SLO is 950"),
    ],
)
async def test_a_flood_is_refused_at_once_and_another_tenant_is_not(tiny, quota, settings, message):
    tenants, settings = {"x": quota, "y": {}}, {"kv_blocks": 256, **settings}
    async with with_tenants(tiny, tenants, ["colocated-0"], **settings) as (cluster, x, y):
        host, dispatcher = cluster.workers["colocated-0"], cluster.front.router.dispatcher
        for again in range(2):  # so every place was given back
            brake, before = Brake(host, after_steps=0), dispatcher.placer.placements
            with pytest.MonkeyPatch.context() as patch:  # the backlog must not age meanwhile
                now_ms = clock_ms()
                for module in ("routing.assignment", "routing.dispatch"):
                    patch.setattr(f"splitserve.router.{module}.clock_ms", lambda ms=now_ms: ms)
                prompts = [random_prompt(144, f"{again} {i}") for i in range(5)]
                asked = [asyncio.create_task(x.generate(p, max_tokens=2)) for p in prompts[:3]]
                await until(lambda n=before: dispatcher.placer.placements == n + 3)
                with pytest.raises(OverloadedError, match=message):
                    await x.generate(prompts[3], max_tokens=2)
                refused = await post(cluster, "x", prompt=prompts[3], stream=True)
                assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 0
                asked.append(asyncio.create_task(y.generate(prompts[4], max_tokens=2)))
                await until(lambda n=before: dispatcher.placer.placements == n + 4)
            brake.release()
            await asyncio.gather(*asked)


async def test_a_deadline_that_cannot_be_met_is_refused_with_a_hint_before_any_work(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        cluster.workers["colocated-0"].engine.cost._slowness = 1e5
        (connection,) = cluster.front.router.registry.connections.values()
        await until(lambda: connection.worker.cost.predict_ms(1, 0) > 1e6)
        async with grpc.aio.insecure_channel(cluster.front.address) as channel:
            call = InferenceStub(channel).Generate(GenerateRequest(prompt="Go"), timeout=60)
            assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert int((await call.trailing_metadata())["grpc-retry-pushback-ms"]) > 0
        assert not cluster.workers["colocated-0"].engine.counters["steps"]
        await cluster.same([1, 2, 3])


async def test_a_deadline_and_its_tenant_reach_both_workers(tiny):
    async with with_tenants(tiny, {"x": {"priority": "low"}}) as (cluster, x):
        prefill = cluster.workers["prefill-0"].engine
        brake = Brake(cluster.workers["prefill-0"], after_steps=0)
        asked = asyncio.gather(
            x.generate(random_prompt(40, 0), max_tokens=2),
            x.generate(random_prompt(60, 1), max_tokens=2, timeout_s=30),
        )
        await until(lambda: len(prefill._listeners) == 2)
        for host in cluster.workers.values():
            patient, urgent = sorted(host.engine._listeners, key=lambda s: len(s.tokens))
            assert patient.due_ms - urgent.due_ms > 20_000
            assert urgent.tenancy[:2] == ("x", "low")
        brake.release()
        await asked


async def test_a_worker_drops_a_job_at_its_deadline_though_no_router_asks(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        host = cluster.workers["colocated-0"]
        brake = Brake(host, after_steps=0)
        jobs = [Job(id=i, token_ids=[1], prompt_tokens=1, max_tokens=9, top_p=1) for i in range(2)]
        jobs[0].timeout_ms, jobs[1].max_tokens = 1, 8
        async with host.transfers.channels.channel(cluster.addresses["colocated-0"]) as channel:
            call = DecodeStub(channel).Attach()
            await call.write(AttachRequest(jobs=jobs))
            await until(lambda: [s.params.max_tokens for s in host.engine._listeners] == [8])
        brake.release()
        await cluster.clean()


async def test_an_answer_that_is_not_read_stops_and_goes_on_when_it_is(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.streams.answer._UNREAD_TOKENS", 40)
    async with cluster_of(tiny) as cluster:
        router, prompt = cluster.front.router, random_prompt(20, 0)
        sampling = RequestOptions(max_tokens=400, n=2, logprobs=True, top_logprobs=1, **GREEDY)
        (connection,) = (
            connection
            for connection in router.registry.connections.values()
            if connection.info.role == "decode"
        )
        read_one = connection._call.read

        async def read_several():
            """As a busy router finds them: many steps in one message."""
            response, tokens = AttachResponse(), []
            for _ in range(7):
                response.MergeFrom(step := await read_one())
                tokens += [(job_id, token) for job_id, run in _runs(step) for token in run]
                if not tokens:
                    break
            response.job_ids[:] = [job_id for job_id, _ in tokens]
            response.ClearField("run_lengths")
            return response

        connection._call = SimpleNamespace(read=read_several, write=connection._call.write)
        with router.admit("", call=Call.mint("gen", {})) as context:
            chunks, *_ = await router.accept(
                [TokenIds(ids=prompt, field="prompt")], sampling, context
            )
            read = [await anext(chunks)]
            await until(lambda: context.quota.spent_tokens >= 60)
            await cluster.same(random_prompt(40, "healthy"), 20)
            await cluster.idle()
            assert cluster.workers["decode-0"].engine.counters["steps"] < 400
            read += [chunk async for chunk in chunks]
        for choice in join_chunks(read).choices:
            assert len(choice.token_ids) == 400
            assert_greedy(tiny, prompt, choice.token_ids)
            assert_logprobs(tiny, prompt, choice.logprobs, 1)
        await cluster.clean()


async def test_a_queue_that_keeps_growing_gets_429_with_no_slo_and_what_got_in_is_served(
    tiny, monkeypatch
):
    settings = {"kv_blocks": 256, "overload_wait_ms": 500}
    async with with_tenants(tiny, {"x": {}}, ["colocated-0"], **settings) as (cluster, x):
        placer, now_ms, asked = cluster.front.router.dispatcher.placer, clock_ms(), []
        for module in ("routing.assignment", "routing.dispatch", "core"):
            monkeypatch.setattr(f"splitserve.router.{module}.clock_ms", lambda: now_ms)
        brake = Brake(cluster.workers["colocated-0"], after_steps=0)
        while not any(task.done() for task in asked):
            now_ms += 250  # and each brings more work than that
            prompt = random_prompt(200, len(asked))
            asked.append(asyncio.create_task(x.generate(prompt, max_tokens=1)))
            await until(lambda: placer.placements == len(asked) or asked[-1].done())
        with pytest.raises(OverloadedError, match="overload_wait_ms is 500"):
            await asked.pop()
        refused = await post(cluster, "x", prompt=prompt[::-1], stream=True)
        assert refused.status_code == 429 and int(refused.headers["retry-after"]) > 1
        brake.release()
        assert len(await asyncio.gather(*asked)) >= 40
        assert await samples(cluster.front, "refusals_total", "cause") == {("overload",): 2}
