"""A background response's events at any router, and its adoption when its own router is lost."""

import asyncio
import contextlib
import time

import pytest
import pytest_asyncio

from splitserve.decode_worker import service
from splitserve.router.api.responses.store.redis_store import RedisStore
from splitserve.router.streams import resume_token
from support.clusters import Brake, cluster_of, samples
from support.proxy import Proxy
from support.redis_server import RedisServer
from support.responses import (
    bearer,
    check_events,
    create,
    ended,
    events_of,
    listening,
    sdk,
    streaming,
    text_of,
    write_agent_model,
)
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
TENANTS = {name: {"api_keys": [f"{name}-secret"]} for name in ("x", "y")}
TENANTS["single"] = {"api_keys": ["single-secret"], "max_requests": 1}
TENANTS["few"] = {"api_keys": ["few-secret"], "max_requests": 8}
X = "x-secret"
LETTERS = {"regex": "[a-z]{40}"}
LONG = {"input": "Go", "structured_outputs": LETTERS, "seed": 1, "background": True}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("responses"))
    with RedisServer() as redis:
        settings = {"redis_url": redis.url, "tenants": TENANTS, "response_silence_s": 1}
        async with cluster_of(model, ["colocated-0"], kv_blocks=256, **settings) as cluster:
            cluster.redis = redis
            cluster.link = await Proxy.to_port(f"127.0.0.1:{redis.port}")
            cluster.stack.push_async_callback(cluster.link.close)
            # This one can be cut off from Redis.
            cluster.first = await cluster.add_router(redis_url=f"redis://{cluster.link.address}")
            cluster.text = text_of(await create(cluster.front, X, **LONG | {"background": False}))
            yield cluster
            await cluster.idle()


@contextlib.asynccontextmanager
async def halfway(cluster, front, key=X, worker="colocated-0", **body):
    """A streamed response that has some text, and gets no more until the block ends."""
    await reaches_redis(front)
    cluster.brake, had = Brake(cluster.workers[worker], after_steps=8), []
    try:
        async with streaming(front, key, **LONG | body) as events:
            while not (had and had[-1].get("delta")):
                had.append(await anext(events))
            yield had[0]["response"]["id"], had, events
    finally:
        cluster.brake.release()


async def listen(front, response_id, key=X, **where):
    async with listening(front, response_id, key, **where) as events:
        return [event async for event in events]


def open_answers(front, key=X):
    return front.router.keys.quota(f"Bearer {key}").open_answers


async def reaches_redis(front):
    async def answers():
        reply = await front.http.get(f"/v1/responses/resp_{'0' * 32}", headers=bearer(X))
        return reply.status_code == 404

    await until(answers)


@pytest.mark.parametrize("has_redis", [True, False])
async def test_the_sdk_reopens_a_stream_while_it_runs_and_after_its_end(cluster, has_redis):
    front, other = cluster.first, cluster.front
    if not has_redis:
        front = other = await cluster.add_router(redis_url=None)
    async with sdk(other, X) as api:
        async with halfway(cluster, front, top_logprobs=1) as (id, had, _):
            live = await api.responses.retrieve(id, stream=True, starting_after=len(had) - 1)
        whole = check_events(had + [event.to_dict() async for event in live])
        assert text_of(whole[-1]["response"]) == cluster.text
        async with api.responses.stream(response_id=id, starting_after=2) as stream:
            assert [event.sequence_number async for event in stream] == [*range(3, len(whole))]
            assert (await stream.get_final_response()).output_text == cluster.text
    for after in range(-1, len(whole) + 1):
        assert await listen(other, id, starting_after=after) == whole[after + 1 :]
    assert await listen(other, id, last_id=had[2].id, starting_after=0) == whole[3:]


async def test_the_same_request_with_an_events_id_goes_on_even_at_the_quota(cluster):
    key = "single-secret"
    async with contextlib.AsyncExitStack() as stack:
        async with halfway(cluster, cluster.front, key) as (_, had, _):
            rest = await stack.enter_async_context(
                streaming(cluster.front, key, had[-1].id, **LONG)
            )
        check_events(had + [event async for event in rest])


async def test_only_its_tenant_reopens_a_stream_and_only_one_that_was_kept(cluster):
    created, *_ = await events_of(cluster.front, X, **LONG)
    id, http = created["response"]["id"], cluster.first.http

    async def status(id, key=X, query="stream=true", **headers):
        reply = await http.get(f"/v1/responses/{id}?{query}", headers=bearer(key) | headers)
        return reply.status_code

    assert [await status(id, key) for key in (X, "y-secret", None)] == [200, 404, 401]
    headers = bearer("y-secret") | {"last-event-id": created.id}
    assert (await http.post("/v1/responses", json=LONG, headers=headers)).status_code == 404
    for query in ("stream=yes", *(f"stream=true&starting_after={n}" for n in ("x", -2, "9" * 30))):
        assert await status(id, query=query) == 400
    for last_id in ("7", f"resp_{'0' * 32}.1"):
        assert await status(id, **{"last-event-id": last_id}) == 400
    for body in ({"stream": False}, {"stream": True, "background": False}):
        assert await status((await create(cluster.front, X, **LONG | body))["id"]) == 400


async def test_a_router_that_is_cut_off_loses_its_response_and_no_listener_can_tell(cluster):
    first, other = cluster.first, cluster.front
    async with halfway(cluster, first, top_logprobs=1) as (id, had, events):
        elsewhere = asyncio.create_task(listen(other, id))
        client = cluster.redis.client
        assert X.encode() not in b"".join(client.hvals(client.keys(f"*{id}")[0]))
        with cluster.link.resetting():
            await until(lambda: open_answers(other) and not open_answers(first))
        cluster.brake.release()
        had += [event async for event in events]
    whole = check_events(await elsewhere)
    assert whole == had == await listen(other, id)
    assert text_of(whole[-1]["response"]) == cluster.text
    assert await ended(other, id, X) == whole[-1]["response"]


async def test_what_a_router_finished_unseen_does_not_replace_its_adopters_answer(cluster):
    first, other = cluster.first, cluster.front
    with contextlib.ExitStack() as cut:
        async with halfway(cluster, first) as (id, had, _):
            cut.enter_context(cluster.link.resetting())
        adopted = await ended(other, id, X)
        assert open_answers(first)
    await until(lambda: not open_answers(first))
    assert "resumed" in adopted["route"]["reason"] and text_of(adopted) == cluster.text
    assert (
        check_events(had + await listen(first, id, last_id=had[-1].id))[-1]["response"] == adopted
    )


@pytest.mark.parametrize("has_logprobs", [False, True])
async def test_what_was_seen_stands_though_its_worker_is_gone_and_another_would_differ(
    cluster, monkeypatch, has_logprobs
):
    def sampling_otherwise(job, *rest):
        job.seed += 1
        return sequence_of(job, *rest)

    sequence_of = service.sequence_of
    await cluster.add_worker("colocated-1")
    doomed = await cluster.add_router("colocated-1")
    async with halfway(cluster, doomed, X, "colocated-1", top_logprobs=int(has_logprobs)) as made:
        id, had, _ = made
        monkeypatch.setattr(service, "sequence_of", sampling_otherwise)
        await doomed.stop()
    await cluster.stop_worker("colocated-1")
    whole = await listen(cluster.front, id)
    response = whole[-1]["response"]
    assert whole[: len(had)] == had
    if has_logprobs:
        assert (
            "came out differently"
            in check_events(whole, is_cut=True)[-1]["response"]["error"]["message"]
        )
    else:
        check_events(whole)
        assert len(text_of(response)) == 40 and text_of(response) != cluster.text


async def test_an_adopted_response_waits_for_its_tenants_quota_and_can_be_cancelled(cluster):
    first, other, key = cluster.first, cluster.front, "few-secret"

    async def was_refused():
        return (await samples(other, "refusals_total", "tenant"))["few",]

    async with halfway(cluster, first, key) as (id, _, _):
        with cluster.link.resetting():
            with other.router.admit(f"Bearer {key}") as rival:
                rival.claim(8, 0, time.monotonic())
                await until(was_refused)
            await until(lambda: open_answers(other, key))
        await reaches_redis(first)
        await first.http.post(f"/v1/responses/{id}/cancel", headers=bearer(key))
        await until(lambda: not (open_answers(other, key) or open_answers(first, key)))
    whole = check_events(await listen(other, id, key), is_cut=True)
    assert whole[-1]["response"] == await ended(other, id, key)
    assert whole[-1]["response"]["status"] == "cancelled"
    assert await listen(other, id, key, last_id=whole[-1].id) == []


async def test_a_response_whose_token_is_stale_fails_and_says_why(cluster, monkeypatch):
    async with halfway(cluster, cluster.first) as (id, _, _):
        monkeypatch.setattr(resume_token, "LIFETIME_S", -1)
        with cluster.link.resetting():
            failed = await ended(cluster.front, id, X)
    await reaches_redis(cluster.first)
    assert failed["error"]["code"] == "server_error"
    assert "router was lost" in failed["error"]["message"] and "stale" in failed["error"]["message"]
    assert check_events(await listen(cluster.first, id), is_cut=True)[-1]["response"] == failed


async def test_a_response_that_five_routers_brought_no_further_fails(cluster):
    client = cluster.redis.client
    async with halfway(cluster, cluster.first) as (id, _, _):
        client.hincrby(client.keys(f"*{id}")[0], "fence", 5)
        assert "5 routers in a row" in (await ended(cluster.front, id, X))["error"]["message"]


async def test_a_stream_outlasts_a_redis_that_loses_everything(cluster):
    async with contextlib.AsyncExitStack() as stack:
        async with halfway(cluster, cluster.first) as (id, had, _):
            events = await stack.enter_async_context(listening(cluster.front, id, X))
            cluster.redis.stop()
        await cluster.idle()
        cluster.redis.start()
        whole = check_events([event async for event in events])
    assert whole[: len(had)] == had and text_of(whole[-1]["response"]) == cluster.text


async def test_events_that_outgrow_the_limit_fail_their_response(cluster):
    front = await cluster.add_router(response_max_mib=0.02)
    await reaches_redis(front)
    async with streaming(front, X, top_logprobs=20, **LONG) as events:
        *_, last = check_events([event async for event in events], is_cut=True)
    assert "response_max_mib" in last["response"]["error"]["message"]
    await front.stop()


async def test_a_router_that_lacks_the_tenant_does_not_take_back_what_it_released(
    cluster, monkeypatch
):
    looks, adopt, earlier = [], RedisStore.adopt, asyncio.all_tasks()

    async def counted(store, most, **options):
        if asyncio.current_task() not in earlier:
            looks.append(most)
        return await adopt(store, most, **options)

    monkeypatch.setattr(RedisStore, "adopt", counted)
    with RedisServer() as redis:
        owner = await cluster.add_router(redis_url=redis.url)
        async with halfway(cluster, owner) as (id, _, _):
            await owner.stop()
        (key,), (leases,) = redis.client.keys(f"*{id}"), redis.client.keys("*leases*")
        redis.client.zadd(leases, {f"x:{id}": 0})
        others = {"y": cluster.config.tenants["y"]}
        lacking = await cluster.add_router(
            redis_url=redis.url, tenants=others, response_silence_s=600
        )
        await until(lambda: redis.client.hget(key, "fence") == b"1")
        await until(lambda: redis.client.zscore(leases, f"x:{id}") == 0)
        looks.clear()
        await until(lambda: len(looks) > 1)
        assert redis.client.hget(key, "fence") == b"1"
        adopter = await cluster.add_router(redis_url=redis.url)
        assert text_of(await ended(adopter, id, X)) == cluster.text
        await asyncio.gather(lacking.stop(), adopter.stop())
