"""Stored and background responses, with two routers, two tenants and a real Redis."""

import asyncio
import contextlib
import signal

import openai
import pytest
import pytest_asyncio
from openai.types.responses import ResponseItemList

from support.clusters import Brake, cluster_of
from support.redis_server import RedisServer
from support.responses import (
    ADD,
    bearer,
    check_events,
    create,
    ended,
    retrieve,
    saying,
    sdk,
    streaming,
    text_of,
    write_agent_model,
)
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
TENANTS = {name: {"api_keys": [name], "cache_group": "all"} for name in ("x", "y")}
TENANTS["single"] = {"api_keys": ["single"], "max_requests": 1}
LONG = {"input": "Go", "max_output_tokens": 40, "ignore_eos": True}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("responses"))
    with RedisServer() as redis:
        settings = {"redis_url": redis.url, "tenants": TENANTS, "kv_blocks": 256}
        async with cluster_of(model, ["colocated-0"], **settings) as cluster:
            cluster.redis, cluster.other = redis, await cluster.add_router()
            yield cluster


@contextlib.contextmanager
def braked(cluster):
    brake = Brake(cluster.workers["colocated-0"], after_steps=3)
    try:
        yield
    finally:
        brake.release()


@contextlib.contextmanager
def frozen(redis):
    redis.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        redis.process.send_signal(signal.SIGCONT)


async def post(front, key, **body):
    return await front.http.post("/v1/responses", json=body, headers=bearer(key))


async def stores_again(*fronts):
    for front in fronts:

        async def stores(front=front):
            return (await create(front, "x", input="Hi", max_output_tokens=1))["store"]

        await until(stores)


async def test_any_router_has_a_response_by_the_time_of_its_last_event(cluster):
    async with streaming(cluster.front, "x", input="Hi", metadata={"a": "b"}, **saying("Yo")) as es:
        async for event in es:
            if event["type"] == "response.completed":
                stored = await retrieve(cluster.other, event["response"]["id"], "x")
    assert stored == event["response"] and stored["metadata"] == {"a": "b"}
    async with sdk(cluster.other, "x") as api:
        with pytest.raises(openai.BadRequestError, match="background"):
            await api.responses.cancel(stored["id"])
        await api.responses.delete(stored["id"])
        with pytest.raises(openai.NotFoundError):
            await api.responses.delete(stored["id"])
    async with sdk(cluster.front, "x") as api:
        unstored = await api.responses.create(input="Hi", store=False, max_output_tokens=1)
        for response_id in (stored["id"], unstored.id, "sizes", "resp_1"):
            with pytest.raises(openai.NotFoundError):
                await api.responses.retrieve(response_id)


async def test_a_chain_is_the_whole_conversation_without_its_instructions(cluster):
    fronts, previous, items = [cluster.front, cluster.other], None, []
    for turn in range(4):
        body = {"input": f"Q{turn}", "instructions": f"I{turn}", **saying(f"A{turn}")}
        response = await create(fronts[turn % 2], "x", previous_response_id=previous, **body)
        previous = response["id"]
        items += [{"role": "user", "content": f"Q{turn}"}, *response["output"]]
    alone = await create(cluster.front, "x", **body | {"input": items[:-1]})
    assert alone["usage"]["input_tokens"] == response["usage"]["input_tokens"]
    async with sdk(cluster.front, "x") as api:
        pages = api.responses.input_items.list(previous, order="asc", limit=3)
        texts = [item.content[0].text async for item in pages]
    assert texts == ["Q0", "A0", "Q1", "A1", "Q2", "A2", "Q3"]


async def test_references_and_listed_items_of_every_kind(cluster):
    choice = {"type": "function", "name": "add"}
    first = await create(cluster.front, "x", input="Sum", tools=[ADD], tool_choice=choice)
    call = first["output"][-1]
    items = [
        {"role": "developer", "content": "Rules"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"role": "assistant", "content": "So"},
        {"type": "item_reference", "id": call["id"]},
        {"type": "custom_tool_call", "call_id": "c", "name": "run", "input": "ls"},
        {"type": "function_call_output", "call_id": call["call_id"], "output": "3"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"text": "."}]},
    ]
    second = await create(cluster.other, "x", input=items, max_output_tokens=1)
    path = f"/v1/responses/{second['id']}/input_items"
    reply = await cluster.front.http.get(path, headers=bearer("x"))
    listed = ResponseItemList.model_validate_json(reply.content, strict=True).data
    assert len(listed) == 7 and listed[3].arguments == call["arguments"]
    for query in ("limit=0", "limit=x", "order=up", "after=msg_1"):
        reply = await cluster.front.http.get(f"{path}?{query}", headers=bearer("x"))
        assert reply.is_client_error and reply.json()["error"]["param"] == query.split("=")[0]


async def test_a_conversation_with_a_deleted_turn_is_refused_and_not_shortened(cluster):
    first = await create(cluster.front, "x", input="A secret", **saying("A"))
    second = await create(cluster.front, "x", previous_response_id=first["id"], **LONG)
    await cluster.other.http.delete(f"/v1/responses/{first['id']}", headers=bearer("x"))
    reply = await post(cluster.front, "x", previous_response_id=second["id"], **LONG)
    assert reply.status_code == 404 and first["id"] in reply.json()["error"]["message"]
    assert await retrieve(cluster.front, second["id"], "x") == second
    client = cluster.redis.client
    held = [client.hvals(key) for key in client.keys("*:resp_*")]
    assert held and b"A secret" not in b"".join(value for values in held for value in values)


@pytest.mark.parametrize("has_redis", [True, False])
async def test_no_route_shows_a_response_to_another_tenant(cluster, has_redis):
    front = cluster.front if has_redis else await cluster.add_router(redis_url=None)
    made = await create(front, "x", input="Mine", background=True, **saying("Secret"))
    made = await ended(front, made["id"])

    async def replies(key, response_id, item_id):
        path, reference = f"/v1/responses/{response_id}", [{"id": item_id}]
        calls = [("GET", path, None), ("GET", f"{path}/input_items", None)]
        for route in ("/v1/responses", "/v1/responses/input_tokens"):
            calls.append(("POST", route, LONG | {"previous_response_id": response_id}))
            calls.append(("POST", route, LONG | {"input": reference}))
        calls += [("POST", f"{path}/cancel", None), ("DELETE", path, None)]
        sent = [await front.http.request(m, p, json=b, headers=bearer(key)) for m, p, b in calls]
        return [(each.status_code, each.text.replace(response_id[5:], "ID")) for each in sent]

    ids = (made["id"], made["output"][0]["id"])
    never_made = [each.replace(made["id"][5:], "0" * 32) for each in ids]
    refused = await replies("y", *ids)
    assert refused == await replies("y", *never_made)
    assert {status for status, _ in refused} == {404}
    assert {status for status, _ in await replies(None, *ids)} == {401}
    assert {status for status, _ in await replies("x", *ids)} == {200}


async def test_a_response_that_is_too_large_is_given_and_says_that_it_is_not_stored(cluster):
    front = await cluster.add_router(response_max_mib=0.004)
    large = {"metadata": {str(key): "v" * 500 for key in range(16)}, **LONG}
    response = await create(front, "x", **large)
    assert response["usage"]["output_tokens"] == 40
    assert not response["store"] and "response_max_mib" in response["store_error"]
    assert (await post(front, "x", background=True, **large)).status_code == 400
    grown = await create(front, "x", background=True, top_logprobs=20, **LONG)
    assert "response_max_mib" in (await ended(front, grown["id"]))["error"]["message"]
    await cluster.idle()


async def test_a_frozen_redis_costs_no_answer(cluster):
    front = cluster.front
    before = await create(front, "x", **LONG)
    with frozen(cluster.redis):
        for stream in (True, False):
            response = await create(front, "x", input="Hi", stream=stream, **saying("Yo"))
            assert text_of(response) == "Yo"
            assert not response["store"] and "Redis" in response["store_error"]
        for body in ({"previous_response_id": before["id"]}, {"background": True}):
            assert (await post(front, "x", **LONG | body)).status_code == 503
        reply = await front.http.get(f"/v1/responses/{before['id']}", headers=bearer("x"))
        assert reply.status_code == 503
    await stores_again(front)
    assert await retrieve(front, before["id"], "x") == before


async def test_a_connection_that_redis_closed_is_opened_again_unseen(cluster):
    await stores_again(cluster.front)
    cluster.redis.client.client_kill_filter(_type="normal")
    assert (await create(cluster.front, "x", **LONG))["store"]


async def test_a_background_response_counts_as_open_until_any_router_cancels_it(cluster):
    front, other = cluster.front, cluster.other
    with braked(cluster):
        made = await create(front, "single", background=True, **LONG)
        assert (await retrieve(front, made["id"], "single"))["status"] == "in_progress"
        assert (await post(front, "single", **LONG)).status_code == 429
        async with sdk(other, "single") as api:
            for _ in range(2):
                assert (await api.responses.cancel(made["id"])).status == "cancelled"
        await until(lambda: not front.router.keys.quota("Bearer single").open_answers)
    await cluster.idle()
    assert (await retrieve(front, made["id"], "single"))["status"] == "cancelled"


async def test_deleting_a_background_response_ends_its_stream_and_it_stays_deleted(cluster):
    with braked(cluster):
        async with streaming(cluster.front, "x", background=True, **LONG) as events:
            created = await anext(events)
            early = await post(
                cluster.other, "x", previous_response_id=created["response"]["id"], **LONG
            )
            assert early.status_code == 400 and "in progress" in early.text
            path = f"/v1/responses/{created['response']['id']}"
            assert (await cluster.other.http.delete(path, headers=bearer("x"))).is_success
            *_, last = check_events([created] + [e async for e in events], is_cut=True)
    assert last["response"]["status"] == "cancelled"
    await cluster.front.router.finish_detached()
    assert (await cluster.other.http.get(path, headers=bearer("x"))).status_code == 404


async def test_a_background_response_outlasts_its_client_and_a_restart_of_redis(cluster):
    with braked(cluster):
        async with streaming(cluster.front, "x", background=True, **LONG) as events:
            made = (await anext(events))["response"]
        cluster.redis.client.flushall()
        await until(lambda: cluster.redis.client.keys(f"*{made['id']}"))
        cluster.redis.stop()
    await cluster.idle()
    cluster.redis.start()
    assert (await ended(cluster.other, made["id"]))["usage"]["output_tokens"] == 40


async def test_a_drain_waits_for_a_background_response(cluster):
    front = await cluster.add_router()
    with braked(cluster):
        made = await create(front, "x", background=True, **LONG)
        draining = asyncio.create_task(front.drain())
        assert not (await asyncio.wait([draining], timeout=1))[0]
    await draining
    await front.stop()
    assert (await retrieve(cluster.other, made["id"], "x"))["usage"]["output_tokens"] == 40


async def test_a_router_that_stops_hands_over_what_is_in_the_background_and_fails_the_rest(cluster):
    front = await cluster.add_router()
    with braked(cluster):
        made = await create(front, "x", background=True, **LONG)
        async with streaming(front, "x", **LONG) as events:
            created = await anext(events)
            await front.stop()
            *_, last = check_events([created] + [event async for event in events])
    assert last["type"] == "response.failed"
    stored = await retrieve(cluster.other, last["response"]["id"], "x")
    assert (stored["status"], stored["error"]["code"]) == ("failed", "server_error")
    assert (await ended(cluster.other, made["id"]))["usage"]["output_tokens"] == 40


async def test_without_redis_a_router_that_stops_fails_a_background_stream(cluster):
    front = await cluster.add_router(redis_url=None)
    with braked(cluster):
        async with streaming(front, "x", background=True, **LONG) as events:
            created = await anext(events)
            await front.stop()
            *_, last = check_events([created] + [event async for event in events])
    assert last["response"]["error"]["code"] == "server_error"
