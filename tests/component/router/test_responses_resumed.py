"""A foreground stream of the Responses API, cut at every event and resumed at another router."""

import itertools
import json

import pytest
import pytest_asyncio

from support.clusters import Brake, cluster_of
from support.redis_server import RedisServer
from support.responses import ADD, bearer, check_events, events_of, retrieve, streaming
from support.scripted_model import call_text, write_scripted_checkpoint

pytestmark = pytest.mark.asyncio(loop_scope="module")
SCRIPT = 'print("née 🙂")\nexit()'
REPLY = (
    "<think>First add, and later run it.</think>Let me see what I can do."
    + call_text("add", '{"of": [1, 2]}')
    + call_text("run", json.dumps({"input": SCRIPT}))
    + "Both were called, so wait."
)
BODY = {"input": "Work", "tools": [ADD, {"type": "custom", "name": "run"}]}
KINDS = ["reasoning", "message", "function_call", "custom_tool_call", "message"]
with_logprobs_or_not = pytest.mark.parametrize("body", [BODY, BODY | {"top_logprobs": 1}])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    model = write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"), {"Work": REPLY})
    with RedisServer() as redis:
        tenants = {name: {"api_keys": [name]} for name in ("x", "y")}
        settings = {"redis_url": redis.url, "tenants": tenants, "kv_blocks": 256}
        async with cluster_of(model, ["colocated-0"], **settings) as cluster:
            cluster.other = await cluster.add_router()
            yield cluster
            await cluster.idle()


async def rest_of(front, last, **body):
    async with streaming(front, "x", last.id, **body) as events:
        return [event async for event in events]


def without_ids(output):
    return [{key: item[key] for key in item.keys() - {"id", "call_id"}} for item in output]


@with_logprobs_or_not
async def test_after_any_event_the_rest_ends_in_the_response_that_was_stored(cluster, body):
    whole = await events_of(cluster.front, "x", **body)
    response = whole[-1]["response"]
    assert [item["type"] for item in response["output"]] == KINDS
    assert response["output"][3]["input"] == SCRIPT
    for cut in range(1, len(whole) + 1):
        joined = check_events(whole[:cut] + await rest_of(cluster.other, whole[cut - 1], **body))
        assert joined[-1]["response"] == response
    assert await retrieve(cluster.other, response["id"], "x") == response


@with_logprobs_or_not
async def test_a_stream_that_changes_router_at_every_event_is_whole(cluster, body):
    undisturbed = (await events_of(cluster.front, "x", **body))[-1]["response"]
    events = []
    for front in itertools.cycle([cluster.front, cluster.other]):
        async with streaming(front, "x", events[-1].id if events else None, **body) as stream:
            events.append(await anext(stream))
        if events[-1]["type"] == "response.completed":
            break
    response = check_events(events)[-1]["response"]
    assert response["created_at"] == events[0]["response"]["created_at"]
    assert without_ids(response["output"]) == without_ids(undisturbed["output"])
    assert response["usage"]["output_tokens"] == undisturbed["usage"]["output_tokens"]
    assert await retrieve(cluster.front, response["id"], "x") == response


async def test_a_resumed_answer_replaces_the_failure_of_a_router_that_stopped(cluster):
    front, brake = await cluster.add_router(), Brake(cluster.workers["colocated-0"], after_steps=0)
    try:
        async with streaming(front, "x", **BODY) as stream:
            await front.stop()
            *had, failed = [event async for event in stream]
    finally:
        brake.release()
    assert (await retrieve(cluster.other, failed["response"]["id"], "x"))["status"] == "failed"
    response = check_events(had + await rest_of(cluster.other, failed, **BODY))[-1]["response"]
    assert [item["type"] for item in response["output"]] == KINDS
    assert await retrieve(cluster.other, response["id"], "x") == response


async def test_a_resume_does_not_bring_back_a_deleted_response(cluster):
    created, *_ = await events_of(cluster.front, "x", **BODY)
    path = f"/v1/responses/{created['response']['id']}"
    await cluster.front.http.delete(path, headers=bearer("x"))
    check_events([created, *await rest_of(cluster.other, created, **BODY)])
    assert (await cluster.front.http.get(path, headers=bearer("x"))).status_code == 404


@pytest.mark.parametrize(
    ("key", "change"),
    [("y", {}), ("x", {"input": "Work!"}), ("x", {"stream": False}), ("x", {"background": True})],
)
async def test_only_the_same_tenants_same_stream_is_resumed(cluster, key, change):
    created, *_ = await events_of(cluster.front, "x", **BODY)
    body, headers = BODY | {"stream": True} | change, bearer(key) | {"last-event-id": created.id}
    reply = await cluster.other.http.post("/v1/responses", json=body, headers=headers)
    assert reply.status_code == 400 and "resume" in reply.json()["error"]["message"]
