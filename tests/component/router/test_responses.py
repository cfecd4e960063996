"""The Responses API on one router: its input, its tools and its events."""

import json

import pytest
import pytest_asyncio

from support.clusters import cluster_of
from support.responses import (
    ADD,
    create,
    text_of,
    write_agent_model,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
NOW = {"type": "function", "name": "now"}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def front(tmp_path_factory):
    model = write_agent_model(tmp_path_factory.mktemp("responses"))
    async with cluster_of(model, ["colocated-0"], kv_blocks=512) as cluster:
        yield cluster.front
        await cluster.idle()


async def refusal(front, status=400, **body):
    reply = await front.http.post("/v1/responses", json={"input": "Hi"} | body)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]


@streamed_or_not
async def test_a_response_has_the_answer_of_the_same_chat(front, stream):
    sampling = {"seed": 3, "temperature": 0.8, "top_k": 20, "ignore_eos": True}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    body = {"messages": messages, "max_tokens": 12} | sampling
    chat = (await front.http.post("/v1/chat/completions", json=body)).json()
    response = await create(
        front, instructions="Be brief.", input="Hi", max_output_tokens=12, stream=stream, **sampling
    )
    assert text_of(response) == chat["choices"][0]["message"]["content"]
    assert response["status"] == response["output"][-1]["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    usage = response["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (chat["usage"]["prompt_tokens"], 12)
    assert usage["input_tokens_details"]["cached_tokens"] == 32
    counted = await front.http.post("/v1/responses/input_tokens", json={"input": messages})
    assert counted.json()["input_tokens"] == usage["input_tokens"]


@streamed_or_not
@pytest.mark.parametrize("by_id", [False, True])
async def test_a_tool_loop_finds_its_last_turn_in_the_cache(front, stream, by_id):
    asked = [{"role": "user", "content": f"What is the sum? {stream} {by_id}"}]
    body = {"tools": [ADD, NOW], "stream": stream, "temperature": 0}
    first = await create(
        front, input=asked, tool_choice={"type": "function", "name": "add"}, **body
    )
    call = first["output"][-1]
    assert (first["status"], call["type"], call["name"]) == ("completed", "function_call", "add")
    assert len(json.loads(call["arguments"])["of"]) == 2

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "3"}
    history = {"input": [*asked, *first["output"], result]}
    if by_id:
        history = {"input": [result], "previous_response_id": first["id"]}
    second = await create(front, max_output_tokens=2, **history, **body)
    whole_blocks = (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= whole_blocks
