"""Anthropic's Messages API, through its SDK, on a model that writes given replies."""

import json
import re
from types import SimpleNamespace

import anthropic
import pytest
import pytest_asyncio
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from pydantic import BaseModel

from splitserve.core.outputs import Chunk
from splitserve.router.api.anthropic import routes
from splitserve.router.api.anthropic.replies import Reply
from splitserve.router.api.http.replies import EventIds
from support.clusters import cluster_of
from support.scripted_model import call_text, write_scripted_checkpoint
from support.sdk_types import events_of, validated

pytestmark = pytest.mark.asyncio(loop_scope="module")

GREETING = "Hello there, 世界 🌍. The END is near."
THOUGHT = "They want to know two things."
REPLIES = {
    "greet": GREETING,
    "think": f"<think>{THOUGHT}</think>Let me look."
    + call_text("look", '{"city": "Paris"}')
    + call_text("now", "{}"),
    "raw": call_text("look", '{"city": "a\\"\n\tb\\\\"}'),
    "broken": call_text("look", '{"city": Paris}'),
    "long": call_text("look", '{"days": 3, "city": "Llanfairpwllgwyngyllgogerychwyrndrobwll"}'),
}
CITY = {"type": "object", "properties": {"city": {"const": "Rome"}}, "required": ["city"]}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    {"name": "look", "input_schema": CITY | {"additionalProperties": False}},
    {"name": "now", "type": "custom", "description": "The time", "input_schema": NOTHING},
]
THINKING = {"thinking": {"type": "adaptive"}, "tools": TOOLS}
MAX_MODEL_LEN = 1024


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory):
    folder = write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"), REPLIES, MAX_MODEL_LEN)
    async with cluster_of(folder, kv_blocks=512) as cluster:
        url = str(cluster.front.http.base_url)
        async with anthropic.AsyncAnthropic(base_url=url, api_key="unused") as cluster.api:
            yield cluster


def ask(text, **more):
    messages = [{"role": "user", "content": text}]
    return {"model": "tiny", "max_tokens": 200, "messages": messages} | more


async def whole(cluster, body):
    response = await cluster.front.http.post("/v1/messages", json=body)
    return validated(Message, response.text)


async def streamed(cluster, body):
    async with cluster.api.messages.stream(**body) as stream:
        return await stream.get_final_message()


async def events(cluster, body):
    response = await cluster.front.http.post("/v1/messages", json=body | {"stream": True})
    return [validated(RawMessageStreamEvent, text) for text in events_of(response)]


def said(message):
    """Each block's text, or its call."""
    return [
        (block.name, block.input) if block.type == "tool_use" else getattr(block, block.type)
        for block in message.content
    ]


either_way = pytest.mark.parametrize("create", [whole, streamed])


@either_way
async def test_a_reply_has_its_text_and_its_usage(cluster, create):
    body = ask("greet", system=f"Be {create.__name__}.")
    message = await create(cluster, body)
    assert (said(message), message.stop_reason) == ([GREETING], "end_turn")
    chat = [{"role": "system", "content": body["system"]}, *body["messages"]]
    same = await cluster.front.client.generate(
        chat, chat_template_kwargs={"enable_thinking": False}
    )
    usage = message.usage
    assert usage.input_tokens + usage.cache_read_input_tokens == same.usage.prompt_tokens
    assert usage.output_tokens == same.usage.completion_tokens
    del body["max_tokens"]
    assert (
        await cluster.api.messages.count_tokens(**body)
    ).input_tokens == same.usage.prompt_tokens


@either_way
async def test_a_thought_then_text_then_calls(cluster, create):
    message = await create(cluster, ask("think", **THINKING))
    assert said(message) == [THOUGHT, "Let me look.", ("look", {"city": "Paris"}), ("now", {})]
    assert message.stop_reason == "tool_use" and message.content[0].signature
    assert message.content[2].id != message.content[3].id
    # The thought and its opening marker are 36 characters, in tokens of 7.
    assert message.usage.output_tokens_details.thinking_tokens == 6 < message.usage.output_tokens


@pytest.mark.parametrize("max_tokens", [0, 1, 3, 9, 14, 200])
@pytest.mark.parametrize("text", [*REPLIES, "say nothing"])
async def test_every_event_has_its_type_and_its_place(cluster, text, max_tokens):
    stream = await events(cluster, ask(text, max_tokens=max_tokens, **THINKING))
    order = " ".join(f"{event.type}{getattr(event, 'index', '')}" for event in stream)
    block = r"content_block_start(\d) (content_block_delta\2 )*content_block_stop\2 "
    assert re.fullmatch(rf"message_start ({block})*message_delta message_stop", order)
    starts = [event for event in stream if event.type == "content_block_start"]
    assert [event.index for event in starts] == list(range(len(starts)))
    message = await whole(cluster, ask(text, max_tokens=max_tokens, **THINKING))
    assert [event.content_block.type for event in starts] == [b.type for b in message.content]
    assert stream[-2].delta.stop_reason == message.stop_reason
    assert stream[-2].usage.output_tokens == message.usage.output_tokens <= max_tokens


@pytest.mark.parametrize("text", [*REPLIES, "say nothing"])
async def test_every_chat_completion_chunk_has_its_type(cluster, text):
    tools = [{"type": "function", "function": {"name": tool["name"]}} for tool in TOOLS]
    body = ask(text, tools=tools, stream=True, n=2, logprobs=True, top_logprobs=2)
    body["stream_options"] = {"include_usage": True}
    *texts, done = events_of(await cluster.front.http.post("/v1/chat/completions", json=body))
    chunks = [validated(ChatCompletionChunk, text) for text in texts]
    assert done == "[DONE]" and chunks[-1].usage.completion_tokens
    assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 2


@either_way
@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_the_next_turn_has_the_whole_of_the_last(cluster, create, display):
    body = ask("think", tools=TOOLS, thinking={"type": "adaptive", "display": display})
    first = await create(cluster, body)
    assert first.content[0].thinking == (THOUGHT if display == "summarized" else "")
    look, now = first.content[2:]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": look.id,
            "content": [{"type": "text", "text": "23"}],
        },
        {"type": "tool_result", "tool_use_id": now.id, "content": "no clock", "is_error": True},
        {"type": "text", "text": "Now greet me."},
    ]
    body["messages"] += [first.to_param(), {"role": "user", "content": results}]
    second = await streamed(cluster, body)
    assert said(second) == [GREETING]

    calls = [{"function": {"name": use.name, "arguments": use.input}} for use in (look, now)]
    chat = [
        body["messages"][0],
        {"role": "assistant", "content": "Let me look.", "tool_calls": calls}
        | {"reasoning_content": THOUGHT},
        {"role": "tool", "content": "23"},
        {"role": "tool", "content": "Error: no clock"},
        {"role": "user", "content": "Now greet me."},
    ]
    functions = [{"name": "look", "parameters": TOOLS[0]["input_schema"]}]
    functions += [{"name": "now", "description": "The time", "parameters": NOTHING}]
    tools = [{"type": "function", "function": function} for function in functions]
    same = await cluster.front.client.generate(chat, tools=tools)
    prompt_tokens = second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert same.usage.prompt_tokens == prompt_tokens
    assert same.usage.cached_tokens >= prompt_tokens - cluster.config.block_size


@pytest.mark.parametrize("as_block", [True, False])
async def test_a_billing_header_does_not_defeat_the_prefix_cache(cluster, as_block):
    def system(first_line):
        texts = [first_line, f"{as_block}: you are a careful agent. " * 10]
        return [{"type": "text", "text": text} for text in texts] if as_block else "\n".join(texts)

    async def cached_tokens(first_line):
        start, *_, end, _ = await events(cluster, ask("greet", system=system(first_line)))
        for name in ("input_tokens", "cache_read_input_tokens"):
            assert getattr(start.message.usage, name) == getattr(end.usage, name)
        return end.usage.cache_read_input_tokens

    assert await cached_tokens("x-anthropic-billing-header: cch=00001;") == 0
    assert await cached_tokens("x-anthropic-billing-header: cch=f3a92;") > 300
    assert await cached_tokens(f"{as_block} x-anthropic-billing-header") == 0


async def test_no_tokens_at_all_only_fills_the_cache(cluster):
    body = ask("greet", system="Warm this prompt up. " * 10)
    warming = await whole(cluster, body | {"max_tokens": 0})
    assert (warming.content, warming.stop_reason) == ([], "max_tokens")
    assert warming.usage.cache_read_input_tokens == 0
    assert (await whole(cluster, body)).usage.cache_read_input_tokens > 200


@either_way
async def test_the_stop_sequence_that_was_met_is_named(cluster, create):
    message = await create(cluster, ask("greet", stop_sequences=["near", "The END", "never"]))
    assert said(message) == [GREETING.partition("The END")[0]]
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "The END")


@either_way
async def test_a_final_assistant_message_is_continued(cluster, create):
    body = ask("say nothing")
    body["messages"].append({"role": "assistant", "content": "Plan A"})  # the greeting's cue
    assert said(await create(cluster, body)) == [GREETING]


@either_way
async def test_each_tool_choice(cluster, create):
    async def chosen(text="Choose.", **choice):
        return said(await create(cluster, ask(text, tools=TOOLS, tool_choice=choice)))

    look, now = ("look", {"city": "Rome"}), ("now", {})
    once = {"disable_parallel_tool_use": True}
    assert await chosen(type="tool", name="now", **once) == [now]
    assert await chosen(type="tool", name="look", **once) == [look]
    assert await chosen(type="any", **once) in ([look], [now])
    assert (await chosen(type="any"))[0] in (look, now)
    assert await chosen("long", type="none") == [REPLIES["long"]]
    assert (await chosen("long", type="auto"))[0][1]["days"] == 3


async def test_a_reply_follows_a_schema(cluster):
    class Verdict(BaseModel):
        is_sunny: bool

    reply = await cluster.api.messages.parse(**ask("Is it sunny?"), output_format=Verdict)
    assert isinstance(reply.parsed_output, Verdict) and reply.stop_reason == "end_turn"


@either_way
async def test_raw_control_characters_in_arguments_are_read(cluster, create):
    assert said(await create(cluster, ask("raw", tools=TOOLS))) == [("look", {"city": 'a"\n\tb\\'})]


@either_way
async def test_a_call_that_is_cut_short_keeps_its_whole_values(cluster, create):
    length = (await whole(cluster, ask("long", tools=TOOLS))).usage.output_tokens
    message = await create(cluster, ask("long", tools=TOOLS, max_tokens=length - 5))
    assert (said(message), message.stop_reason) == ([("look", {"days": 3})], "max_tokens")


async def test_arguments_that_are_not_json_are_given_as_text(cluster):
    message = await whole(cluster, ask("broken", tools=TOOLS))
    assert said(message) == [("look", {"INVALID_JSON": '{"city": Paris}'})]


@either_way
@pytest.mark.parametrize("max_tokens", [200, 10_000])
async def test_max_tokens_need_not_fit_in_the_context(cluster, create, max_tokens):
    usage = (await whole(cluster, ask("greet"))).usage
    room = MAX_MODEL_LEN - usage.input_tokens - usage.cache_read_input_tokens
    message = await create(cluster, ask("greet" + "." * (room - 2), max_tokens=max_tokens))
    assert (message.stop_reason, message.usage.output_tokens) == (
        "model_context_window_exceeded",
        2,
    )
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        await cluster.api.messages.create(**ask("greet" + "." * room, max_tokens=max_tokens))
    assert refusal.value.request_id.startswith("msg")


@pytest.mark.parametrize("max_tokens", [MAX_MODEL_LEN - 1, 10**9])
async def test_a_large_max_tokens_outweighs_the_models_default(cluster, monkeypatch, max_tokens):
    monkeypatch.setitem(cluster.front.router.tokenizer.defaults, "max_tokens", 1)
    assert said(await whole(cluster, ask("greet", max_tokens=max_tokens))) == [GREETING]


async def test_a_hidden_thought_does_not_leave_its_stream_silent(monkeypatch):
    monkeypatch.setattr(routes, "_PING_S", 0)
    sent = []

    async def thoughts():
        for _ in range(3):
            yield Chunk(text="", token_ids=[1], reasoning_content="Hm")

    async def send(message):
        sent.append(message.get("body", b""))

    sizes = dict.fromkeys(("prompt_tokens", "max_tokens", "max_model_len"), 9)
    ids = EventIds(SimpleNamespace(mark=lambda: "new", last="old"), are_shown=True)
    reply = Reply(id="", model="", hides_thoughts=True, **sizes)
    await routes._send_events(thoughts(), reply, ids, send)
    assert b"".join(sent).count(b'event: ping\ndata: {"type":"ping"}\nid: old\n\n') == 2


async def test_every_api_counts_reasoning_tokens(cluster):
    body = ask("think")
    chat = (await cluster.front.http.post("/v1/chat/completions", json=body)).json()
    assert chat["usage"]["completion_tokens_details"] == {"reasoning_tokens": 6}
    assert (await cluster.front.client.generate(body["messages"])).usage.reasoning_tokens == 6


async def test_a_request_as_a_coding_agent_sends_it(cluster):
    kept = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
    reply = await cluster.api.beta.messages.with_raw_response.create(
        model="tiny",
        max_tokens=20_000,
        betas=["context-management-2025-06-27", "interleaved-thinking-2025-05-14"],
        system=[{"type": "text", "text": "You write code.", **kept}],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "Hello", **kept}]},
            {"role": "system", "content": "Always greet."},
        ],
        tools=[TOOLS[0] | kept | {"eager_input_streaming": True}],
        metadata={"user_id": json.dumps({"session_id": "1"})},
        thinking={"type": "enabled", "budget_tokens": 19_999},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        output_config={"effort": "high"},
        extra_query={"beta": "true"},
        extra_body={"temperature": 1, "top_k": 5},
    )
    message = validated(Message, await reply.text())
    assert said(message) == [GREETING] and reply.headers["request-id"] == message.id
    assert "splitserve_ignored_fields_total{" not in (await cluster.front.http.get("/metrics")).text


async def test_the_models_are_listed_in_the_callers_form(cluster):
    (model,) = [each async for each in cluster.api.models.list()]
    assert (model.id, model.max_input_tokens) == ("tiny", MAX_MODEL_LEN)
    raw = await cluster.api.models.with_raw_response.retrieve("tiny")
    assert validated(ModelInfo, await raw.text()).created_at == model.created_at
    with pytest.raises(anthropic.NotFoundError) as refusal:
        await cluster.api.models.retrieve("other")
    assert refusal.value.body["error"]["type"] == "not_found_error"
    assert (await cluster.front.http.get("/v1/models")).json()["object"] == "list"
