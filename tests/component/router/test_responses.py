"""The Responses API on one router: its input, its tools and its events."""

import json
import logging
import os
import random
import re
from typing import Literal

import openai
import pydantic
import pytest
import pytest_asyncio

from support.clusters import cluster_of
from support.mutations import mutate_body
from support.responses import (
    ADD,
    SUM,
    check_events,
    checked,
    create,
    events_of,
    saying,
    sdk,
    text_of,
    write_agent_model,
)
from support.waiting import until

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
    assert usage["input_tokens_details"]["cached_tokens"] == usage["input_tokens"] // 16 * 16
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
    assert second["prompt_cache_retention"] == ("in_memory" if by_id else None)
    whole_blocks = (first["usage"]["total_tokens"] - 1) // 16 * 16
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= whole_blocks


async def test_the_packages_own_helpers_stream_and_parse(front):
    class Verdict(pydantic.BaseModel):
        answer: Literal["yes", "no"]

    asked = {"model": "tiny", "input": "Well?"}
    tools = {"tools": [openai.pydantic_function_tool(Verdict)], **ONE_CALL}
    async with sdk(front) as api:
        parsed = await api.responses.parse(text_format=Verdict, **asked)
        assert parsed.output_parsed.answer in ("yes", "no")
        async with api.responses.stream(text_format=Verdict, **asked) as stream:
            deltas = [e.delta async for e in stream if e.type == "response.output_text.delta"]
            final = await stream.get_final_response()
        assert final.output_parsed == Verdict.model_validate_json("".join(deltas))
        async with api.responses.stream(**tools, **asked) as stream:
            final = await stream.get_final_response()
        assert isinstance(final.output[-1].parsed_arguments, Verdict)


@streamed_or_not
async def test_reasoning_is_an_item_that_a_client_may_send_back_in_either_form(front, stream):
    tokenizer = front.router.tokenizer
    end = next(id for id, text in tokenizer.markers.items() if text == "</think>")
    (letter,) = tokenizer.encode("a", False, 9)
    body = {"reasoning": {"effort": "high", "summary": "auto"}, "stream": stream, "store": False}
    body |= {"logit_bias": {letter: 100, end: 90}, "frequency_penalty": 2} | saying("Done")
    response = await create(front, input="Think", include=["reasoning.encrypted_content"], **body)
    thought, message = response["output"]
    (part,) = thought["content"]
    assert re.fullmatch("a+", part["text"]) and text_of(response) == "Done"
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] >= len(part["text"])

    async def count(*items):
        body = {"input": [{"role": "user", "content": "Think"}, *items]}
        return (await front.http.post("/v1/responses/input_tokens", json=body)).json()

    packed = {"type": "reasoning", "encrypted_content": thought["encrypted_content"]}
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB"}
    assert await count(thought, message) == await count(packed, message) != await count(message)
    assert await count(foreign, message) == await count(message)


@streamed_or_not
async def test_a_custom_tool_gets_its_input_as_text(front, stream):
    form = {"type": "grammar", "syntax": "regex", "definition": r'say "[ab]{3}"\n'}
    tool = {"type": "custom", "name": "run", "format": form}
    body = {"tools": [tool, ADD], "stream": stream}
    first = await create(front, input="Go", tool_choice={"type": "custom", "name": "run"}, **body)
    call = first["output"][-1]
    assert call["type"] == "custom_tool_call" and re.fullmatch(form["definition"], call["input"])
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"}
    second = await create(
        front, input=[result], previous_response_id=first["id"], **body, max_output_tokens=1
    )
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] + len(call["input"])


async def test_a_call_in_a_namespace_names_it(front):
    space = {"type": "namespace", "name": "mcp__sums__", "description": "Sums", "tools": [ADD]}
    choice = {"type": "function", "name": "add"}
    response = await create(front, input="Go", tools=[NOW, space], tool_choice=choice, stream=True)
    call = response["output"][-1]
    assert (call["namespace"], call["name"]) == ("mcp__sums__", "add")


async def test_allowed_tools_narrow_the_calls_and_leave_the_prompt_alone(front):
    body = {"input": "Pick", "tools": [ADD, NOW], "parallel_tool_calls": False}
    free = await create(front, tool_choice="required", **body)
    for name in ("add", "now") * 2:
        allowed = [{"type": "function", "name": name}]
        choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
        response = await create(front, tool_choice=choice, **body)
        assert response["output"][-1]["name"] == name and response["tool_choice"] == choice
        assert response["usage"]["input_tokens"] == free["usage"]["input_tokens"]


async def test_a_call_that_is_cut_short_is_incomplete(front):
    body = {"input": "Go", "tools": [ADD], "temperature": 0, "stream": True, **ONE_CALL}
    whole = await create(front, **body)
    cut = await create(front, max_output_tokens=whole["usage"]["output_tokens"] - 8, **body)
    assert cut["status"] == cut["output"][-1]["status"] == "incomplete"
    assert whole["output"][-1]["arguments"].startswith(cut["output"][-1]["arguments"])


async def test_logprobs_spell_the_text(front):
    body = {"input": "Go", "include": ["message.output_text.logprobs"], "top_logprobs": 2}
    events = await events_of(front, **body, **saying("né 🙂"))
    (part,) = events[-1]["response"]["output"][0]["content"]
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]).decode() == "né 🙂"
    assert {len(entry["top_logprobs"]) for entry in part["logprobs"]} == {2}
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [entry for event in deltas for entry in event["logprobs"]] == part["logprobs"]


async def test_truncation_drops_old_turns_only_when_asked(front):
    turns = [{"role": role, "content": "x" * 200} for role in ["user", "assistant"] * 20 + ["user"]]
    error = await refusal(front, input=turns)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "messages" not in error["message"]
    response = await create(front, input=turns, truncation="auto", max_output_tokens=1)
    assert 800 < response["usage"]["input_tokens"] < 2048
    for length in range(100, 400, 60):  # with no limit, the answer is left an eighth of the context
        last = {"role": "user", "content": "x" * length}
        response = await create(front, input=[*turns[:-1], last], truncation="auto", **saying("Yo"))
        assert response["usage"]["input_tokens"] <= 2048 - 256
    response = await create(front, input="x" * 1900, truncation="auto", **saying("Yo"))
    assert text_of(response) == "Yo"  # nothing could be dropped, and it fits
    error = await refusal(front, input="x" * 3000, truncation="auto")
    assert error["code"] == "context_length_exceeded"


CODING_AGENT = {
    "model": "tiny",
    "instructions": "You edit code.",
    "input": [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "A"}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix"}]},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": None},
        {"role": "assistant", "phase": "commentary", "content": [{"text": "On it"}]},
        {"type": "function_call", "name": "add", "arguments": "{}", "call_id": "1"},
        {"type": "custom_tool_call", "name": "patch", "input": "+", "call_id": "2"},
        {"type": "function_call_output", "call_id": "1", "output": [{"text": "3"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "ok"},
        {"type": "message", "role": "developer", "content": "The rules have changed."},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "d", "tools": [ADD | {"strict": False}]},
        {
            "type": "custom",
            "name": "patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": 'start: "+"'},
        },
    ],
    "tool_choice": "auto",
    "reasoning": {"effort": "none", "summary": "auto", "context": "current_turn"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "session",
    "client_metadata": {"x": "y"},
    "text": {"verbosity": "low"},
    "max_output_tokens": 2,
}
PLAIN = {
    "input": [{"role": "user", "content": "Hi"}],
    "text": {"format": {"type": "json_schema", "name": "s", "schema": SUM, "strict": True}},
    "tools": [NOW],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [NOW]},
    "metadata": {"a": "b"},
    "truncation": "auto",
    "top_logprobs": 1,
    "top_p": 0.5,
    "prompt_cache_options": {"ttl": "30m"},
    "max_output_tokens": 2,
}


async def test_a_malformed_request_is_refused_or_gets_a_valid_response(front, caplog):
    first = await create(front, input="Hi", **saying("Yo"))
    await create(front, **PLAIN)
    await create(front, **CODING_AGENT)
    later = {"previous_response_id": first["id"], "max_output_tokens": 2}
    later["input"] = [{"type": "item_reference", "id": first["output"][0]["id"]}]
    rng, statuses = random.Random(os.environ.get("FUZZ_SEED", "0")), set()
    for _ in range(int(os.environ.get("FUZZ_EXAMPLES", 400))):
        raw = mutate_body(rng, rng.choice([CODING_AGENT, CODING_AGENT, PLAIN, PLAIN, later]))
        reply = await front.http.post("/v1/responses", content=raw)
        statuses.add(reply.status_code)
        if reply.status_code != 200:
            assert reply.is_client_error and len(reply.json()["error"]["message"]) < 2000, raw
        elif reply.headers["content-type"] == "text/event-stream":
            lines = reply.content.split(b"\n")
            check_events([json.loads(line[6:]) for line in lines if line.startswith(b"data: ")])
        else:
            checked(reply)
    assert {200, 400} <= statuses
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
    await until(lambda: not front.router.keys.quota("").open_answers)


def _part(kind):
    return [{"role": "user", "content": [{"type": kind}]}]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        (
            "tools",
            [NOW, {"type": "web_search"}],
            "tools[1]: the tool 'web_search' is not supported",
        ),
        ("tools", [{"type": "function", "function": {"name": "f"}}], "beside type"),
        ("tools", [{"type": "function", "name": "a\nb"}], "tools[0].name"),
        ("tools", [NOW, NOW], "two are named 'now'"),
        ("tool_choice", {"type": "file_search"}, "'file_search' is not supported"),
        ("tool_choice", {"type": "function", "name": "f"}, "no tools are named 'f'"),
        ("input", _part("input_image"), "input[0].content[0]: the type 'input_image'"),
        ("input", _part("input_file"), "'input_file' is not supported"),
        ("input", [{"type": "computer_call"}], "'computer_call' is not supported"),
        ("input", [{"type": "function_call_output", "call_id": "c", "output": ""}], "no call"),
        ("input", [{"id": f"msg_{n:038x}"} for n in range(0, 2049 << 24, 1 << 24)], "is 2,048"),
        ("input", [], "input is empty"),
        ("input", None, "input is required"),
        ("conversation", "conv_1", "use previous_response_id"),
        ("prompt", {"id": "pmpt_1"}, "use instructions"),
        ("tool_choice", json.loads("[" * 400 + "]" * 400), "[[[...]]]"),
        ("n", 2, "one answer"),
        ("max_output_tokens", 5000, "max_output_tokens is 5,000"),
        ("max_ouput_tokens", 5, "did you mean max_output_tokens"),
        ("metadata", {"a": 1}, "metadata.a"),
        ("text", {"format": {"type": "json_schema"}}, "schema goes with"),
    ],
)
async def test_what_cannot_be_honoured_is_refused_by_name(front, name, value, words):
    error = await refusal(front, **{name: value})
    assert error["param"] == name and words in error["message"]
