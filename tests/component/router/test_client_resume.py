"""A client sends its request again, to another router, with the token of its last event."""

import asyncio
import itertools
import json
import time
from unittest import mock

import grpc
import pytest
import pytest_asyncio

from splitserve.client.messages import generate_request, read_chunk
from splitserve.core.errors import InvalidRequestError
from splitserve.core.outputs import join_chunks
from splitserve.decode_worker import outputs, service
from splitserve.router.streams import resume_token
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.clusters import Brake, cluster_of, random_prompt, samples
from support.scripted_model import call_text, write_scripted_checkpoint
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

TENANTS = {name: {"api_keys": [name]} for name in ("ann", "bob")}
REPLY = (
    "<think>Two things, 世界.</think>Let me 🌍 look."
    + call_text("look", '{"city": "Paris", "days": 3}')
    + "And then:"
    + call_text("look", "{}")
)
CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "go"}], "stream": True}
CHAT |= {"max_tokens": 99}
OPENAI_TOOLS = {"tools": [{"type": "function", "function": {"name": "look"}}]}
ANTHROPIC_TOOLS = {"tools": [{"name": "look", "input_schema": {"type": "object"}}]}
SAMPLED = {"max_tokens": 12, "ignore_eos": True}


async def two_routers(model, **settings):
    settings |= {"tenants": TENANTS, "cluster_secret": "shared", "kv_blocks": 256}
    async with cluster_of(model, [], **settings) as cluster:
        cluster.kept = [outputs.KeptOutputs() for _ in range(3)]
        with mock.patch.object(service, "KeptOutputs", side_effect=cluster.kept):
            for name in ("prefill-0", "decode-0", "decode-1"):
                await cluster.add_worker(name)
        cluster.front, cluster.second = await cluster.add_router(), await cluster.add_router()
        yield cluster


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def scripted(tmp_path_factory):
    folder = write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"), {"go": REPLY})
    async for cluster in two_routers(folder):
        yield cluster


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tiny):
    async for cluster in two_routers(tiny):
        yield cluster


@pytest.fixture
def cluster(shared, monkeypatch):
    """As on a GPU in 16 bits, no job draws the tokens that an earlier one would have."""
    sequence_of, seeds = service.sequence_of, itertools.count()

    def unrepeatable(job, *others):
        job.seed = next(seeds)
        return sequence_of(job, *others)

    monkeypatch.setattr(service, "sequence_of", unrepeatable)
    return shared


async def responses(front, prompt, token="", tenant="ann", **sampling):
    request = generate_request(prompt, sampling)
    request.resume_token = token
    async with grpc.aio.insecure_channel(front.address) as channel:
        metadata = [("authorization", f"Bearer {tenant}")]
        async for response in InferenceStub(channel).Generate(request, metadata=metadata):
            yield response


async def generate(*arguments, **sampling):
    return [response async for response in responses(*arguments, **sampling)]


async def refusal(*arguments, **sampling):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await generate(*arguments, **sampling)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


def joined(replies):
    whole = join_chunks([read_chunk(reply) for reply in replies])
    return whole.choices, whole.usage.total_tokens


async def post(front, path, body, last_id=""):
    headers = {"authorization": "Bearer ann", "last-event-id": last_id}
    return await front.http.post(path, json=body, headers=headers)


async def events(*arguments):
    response = await post(*arguments)
    assert response.status_code == 200, response.text
    blocks = response.text.split("\n\n")[:-1]
    return [dict(line.split(": ", 1) for line in block.split("\n")) for block in blocks]


def letter_by_letter(stream):
    """What the events say of each answer or block, however their text is cut into pieces."""
    said = {}

    def add(place, value, is_piece=False):
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                is_text = key in ("text", "content", "reasoning_content", "arguments", "thinking")
                add(place, item, is_text or key == "partial_json")
        elif value is not None and not (isinstance(value, str) and value.endswith("_delta")):
            said.setdefault(place, []).extend(value if is_piece else [[value]])

    for event in stream:
        data = {"type": "done"} if event["data"] == "[DONE]" else json.loads(event["data"])
        data.pop("route", None)
        if "choices" not in data:
            add("blocks", data["delta"] if data["type"] == "content_block_delta" else data)
            continue
        said.setdefault("heads", set()).add((data["id"], data["created"]))
        add("usage", data.get("usage"))
        for choice in data["choices"]:
            for call in choice.get("delta", {}).pop("tool_calls", ()):
                add((choice["index"], call.pop("index")), call)
            for name, items in (choice.pop("logprobs") or {}).items():
                add((choice["index"], name), items)
            add(choice.pop("index"), choice)
    return said


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | OPENAI_TOOLS | {"stream_options": {"include_usage": True}}),
        ("/v1/chat/completions", CHAT | OPENAI_TOOLS | {"n": 2, "logprobs": True}),
        ("/v1/chat/completions", CHAT | {"stop": " look."}),
        (
            "/v1/completions",
            {"prompt": "x" * 200 + "A", "echo": True, "logprobs": 1, "stream": True},
        ),
        ("/v1/messages", CHAT | ANTHROPIC_TOOLS | {"thinking": {"type": "adaptive"}}),
        ("/v1/messages", CHAT | {"thinking": {"type": "adaptive", "display": "omitted"}}),
    ],
)
async def test_http_goes_on_after_any_event(scripted, path, body):
    whole = await events(scripted.front, path, body)
    for cut in range(1, len(whole) + 1):
        rest = await events(scripted.second, path, body, whole[cut - 1]["id"])
        assert letter_by_letter(whole[:cut] + rest) == letter_by_letter(whole), cut
        if len(rest) > 1:
            again = await events(scripted.front, path, body, rest[0]["id"])
            assert letter_by_letter(whole[:cut] + rest[:1] + again) == letter_by_letter(whole), cut
    await scripted.idle()


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"n": 3, "logprobs": True, "top_logprobs": 2},
        {"n": 9, "max_tokens": 3},
        {"prompt_logprobs": 1, "echo": True},
        {"echo": True, "max_tokens": 0},
        {"n": 2, "use_beam_search": True},
        {"structured_outputs": {"regex": "[a-z]{3}é+"}, "ignore_eos": False},
    ],
)
async def test_grpc_goes_on_after_any_response_with_the_tokens_that_were_drawn(cluster, sampling):
    prompts, sampling = [random_prompt(20, 0), random_prompt(140, 1)], SAMPLED | sampling
    whole = await generate(cluster.front, prompts, **sampling)
    for cut in range(1, len(whole) + 1, 1 + len(whole) // 16):
        rest = await generate(cluster.second, prompts, whole[cut - 1].resume_token, **sampling)
        (seen, usage), (right, _) = joined(whole[:cut] + rest), joined(whole)
        begun = {reply.index for reply in whole[:cut]}  # another may be drawn anew
        assert [seen[index] for index in begun] == [right[index] for index in begun], cut
        assert len(seen) == len(right) and all(choice.finish_reason for choice in seen)
        assert usage == 160 + sum(len(choice.token_ids) for choice in seen)
    assert not await generate(cluster.second, prompts, whole[-1].resume_token, **sampling)
    await cluster.idle()


def decoders(cluster):
    return [host for name, host in cluster.workers.items() if name.startswith("decode")]


async def test_a_resume_takes_over_from_a_router_that_still_runs_the_stream(cluster):
    prompt, sampling = random_prompt(20, 2), SAMPLED | {"max_tokens": 40}
    brakes = [Brake(host, after_steps=5) for host in decoders(cluster)]
    first = responses(cluster.front, prompt, **sampling)
    had = [await anext(first)]
    second = responses(cluster.second, prompt, had[0].resume_token, **sampling)
    resuming = asyncio.ensure_future(anext(second))
    with pytest.raises(grpc.aio.AioRpcError, match="resumed on another connection"):
        async for _ in first:
            pass
    for brake in brakes:
        brake.release()
    (choice,), total_tokens = joined([*had, await resuming, *[each async for each in second]])
    assert (len(choice.token_ids), total_tokens) == (40, 60)
    assert not (await samples(cluster.front, "requests_total", "outcome"))["failed",]
    await cluster.idle()


@pytest.mark.parametrize("at", ["front", "second"])
async def test_usage_and_quota_count_a_resumed_request_once(cluster, at):
    async def counted():
        fronts, names = (cluster.front, cluster.second), ("prompt", "output")
        counts = [await samples(f, f"{name}_tokens_total") for f in fronts for name in names]
        spent = sum(front.router.keys.quota("Bearer bob").spent_tokens for front in fronts)
        return sum(count.total() for count in counts), spent

    before, prompt = await counted(), random_prompt(20, 3)
    whole = await generate(cluster.front, prompt, "", "bob", **SAMPLED)
    await generate(getattr(cluster, at), prompt, whole[0].resume_token, "bob", **SAMPLED)
    assert [now - then for now, then in zip(await counted(), before, strict=True)] == [32, 32]


async def forgotten(cluster, monkeypatch, prompt, **sampling):
    """A stream's responses, once its worker has let its output go."""
    await until(lambda: not any(each._held for each in cluster.kept))
    before = sum(map(len, cluster.kept))
    monkeypatch.setattr(outputs, "KEEP_S", 0)
    whole = []
    while len(whole) < 2:  # on busy cores, all of it may come in one response
        whole = await generate(cluster.front, prompt, **SAMPLED | sampling)
    await until(lambda: sum(map(len, cluster.kept)) <= before)
    return whole


async def test_an_output_that_no_worker_keeps_is_drawn_again(shared, monkeypatch):
    whole = await forgotten(shared, monkeypatch, prompt := random_prompt(20, 4))
    rest = await generate(shared.second, prompt, whole[0].resume_token, **SAMPLED)
    assert joined(whole[:1] + rest) == joined(whole)
    assert "its client resumed it" in rest[-1].route.reason


async def test_an_output_that_comes_out_differently_is_refused_as_stale(cluster, monkeypatch):
    whole = await forgotten(cluster, monkeypatch, prompt := random_prompt(20, 5))
    assert "is stale" in await refusal(cluster.second, prompt, whole[-1].resume_token, **SAMPLED)
    await cluster.idle()


async def test_equal_answers_that_come_out_differently_are_refused_too(shared, monkeypatch):
    prompts, sampling = [random_prompt(20, 7)] * 2, SAMPLED | {"seed": 1}
    whole = await forgotten(shared, monkeypatch, prompts, seed=1)
    sequence_of = service.sequence_of

    def with_another_seed(job, *others):
        job.seed = 2
        return sequence_of(job, *others)

    monkeypatch.setattr(service, "sequence_of", with_another_seed)
    assert "is stale" in await refusal(shared.second, prompts, whole[-1].resume_token, **sampling)


async def test_a_token_serves_only_its_tenant_its_request_and_its_cluster(cluster, monkeypatch):
    prompt, front = random_prompt(20, 6), cluster.second
    token = (await generate(cluster.front, prompt, **SAMPLED))[0].resume_token
    with pytest.raises(InvalidRequestError, match="not one that"):
        resume_token.ResumeTokens("another cluster's", "ann").read(token)
    assert "not one that" in await refusal(front, prompt, token, "bob", **SAMPLED)
    for at in range(0, len(token) - 4, 9):
        changed = token[:at] + ("B" if token[at] == "A" else "A") + token[at + 1 :]
        assert "not one that" in await refusal(front, prompt, changed, **SAMPLED)
    for junk in ("7", token[:20], "é", "A" * 50_000):
        assert "not one that" in await refusal(front, prompt, junk, **SAMPLED)
    assert "another request" in await refusal(front, prompt[1:], token, **SAMPLED)
    for other in ({"temperature": 0.5}, {"n": 2}, {"stop": "x"}, {"max_tokens": 13}):
        assert "another request" in await refusal(front, prompt, token, **SAMPLED | other)
    body = SAMPLED | {"prompt": prompt, "stream": True}
    assert "another request" in (await post(front, "/v1/completions", body, token)).text
    unstreamed = await post(front, "/v1/completions", body | {"stream": False}, token)
    assert unstreamed.status_code == 400 and "only a stream" in unstreamed.text
    later_s = time.time() + resume_token.LIFETIME_S + 1
    monkeypatch.setattr(resume_token.time, "time", lambda: later_s)
    assert "over 60 minutes old" in await refusal(front, prompt, token, **SAMPLED)


async def test_event_ids_can_be_left_out(shared):
    front = await shared.add_router(event_ids=False)
    stream = await events(front, "/v1/completions", SAMPLED | {"prompt": "a", "stream": True})
    assert {name for event in stream for name in event} == {"data"}
