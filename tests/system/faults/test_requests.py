"""Text, parameters, bad requests and cache identity, against real processes."""

import asyncio
import json

import grpc
import pytest
import pytest_asyncio

from splitserve.client import AsyncClient, InvalidRequestError
from splitserve.client.messages import generate_request
from splitserve.config import Config
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.checkpoints import (
    BOS,
    CHAT_TEMPLATE,
    assert_greedy,
    assert_logprobs,
    byte_tokenizer,
    write_checkpoint,
)
from support.clusters import GREEDY, random_prompt
from support.real_clusters import real_cluster

pytestmark = pytest.mark.asyncio(loop_scope="module")

CALLS = (
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
)
GRPC_DEFAULT_BYTES = 4 << 20


def call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    turns = CHAT_TEMPLATE.replace("m.content }}", "m.content or '' }}" + CALLS)
    tokenizer.chat_template = "{{ tools or '' }}" + turns
    return tokenizer


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tmp_path_factory, tokenizer):
    folder = write_checkpoint(tmp_path_factory.mktemp("chat"))
    tokenizer.save_pretrained(folder)
    async with real_cluster(folder, spec_method="ngram") as cluster:
        yield cluster
        await cluster.clean()


async def test_n_answers_cross_a_handoff_once_and_are_those_of_one_worker(cluster):
    prompt, ask = random_prompt(97, "n"), {"n": 4, "max_tokens": 8, "seed": 1, "ignore_eos": True}
    reply = await cluster.router.client.generate(prompt, **ask)
    assert (reply.route.transferred_tokens, reply.usage.completion_tokens) == (96, 32)
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 4
    alone = await cluster.add_router("prefill-0")
    assert (await alone.client.generate(prompt, **ask)).choices == reply.choices


async def test_prompt_logprobs_cold_and_warm(cluster):
    prompt, ask = random_prompt(70, "scored"), {"echo": True, "logprobs": True, "top_logprobs": 3}
    for _ in ("cold", "warm"):
        reply = await cluster.router.client.generate(prompt, max_tokens=3, **ask, **GREEDY)
        (choice,) = reply.choices
        assert [entry.token_id for entry in choice.prompt_logprobs] == prompt
        assert_logprobs(cluster.model, prompt[:1], choice.prompt_logprobs[1:] + choice.logprobs, 3)
        assert (await cluster.same(prompt)).usage.cached_tokens == 64


async def test_emoji_and_cjk_arrive_whole(cluster):
    text, client = "a🙂漢字👩‍👩‍👧é", cluster.router.client
    ask = {"structured_outputs": {"choice": [text]}, "max_tokens": 60}
    decode = cluster["decode-0"]
    decode.brake(after_steps=3)  # so that one chunk is certain to end inside the first emoji
    stream, chunks = client.stream("Go", **ask), []
    while sum(len(chunk.token_ids) for chunk in chunks) < 3:
        chunks.append(await anext(stream))
    assert "".join(chunk.text for chunk in chunks) == "a"
    decode.release()
    assert "".join(chunk.text for chunk in chunks + [c async for c in stream]) == text
    whole = await cluster.router.http.post("/v1/completions", json={"prompt": "Go", **ask})
    assert whole.json()["choices"][0]["text"] == text


@pytest.mark.parametrize("drafted", [False, True])
async def test_a_stop_string_that_spans_tokens_or_lies_inside_accepted_drafts(cluster, drafted):
    text = "the quick brown fox jumps over the lazy dog"

    async def kept_drafts():
        await cluster.idle()
        return (await cluster.router.metric("accepted_draft_tokens_sum"))["decode-0"]

    before, prompt = await kept_drafts(), f"{text}. {text[:20]}" if drafted else "Go"
    reply = await cluster.router.client.generate(
        prompt, structured_outputs={"choice": [text[20:]]}, stop="mps"
    )
    assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("ju", "stop", 5)
    assert not drafted or await kept_drafts() >= before + 4


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"content": "Hello 🙂"}, {"content": "Hello 🙂"}),
        ({"content": [{"type": "text", "text": "Hello"}]}, {"content": "Hello"}),
        ({"content": None, "tool_calls": [call('{"of": 2}')]}, {"tool_calls": [call({"of": 2})]}),
    ],
    ids=["text", "parts", "null with a call"],
)
async def test_a_chat_has_the_ids_of_its_template(cluster, tokenizer, sent, meant):
    def chat(turn):
        result = [{"role": "tool", "content": "5", "tool_call_id": "1"}] * ("tool_calls" in turn)
        return [{"role": "user", "content": "Sum?"}, {"role": "assistant", **turn}, *result]

    ids = tokenizer.apply_chat_template(chat(meant), add_generation_prompt=True)["input_ids"]
    assert await cluster.router.client.tokenize(chat(sent)) == ids and ids.count(BOS) == 1
    body = {"messages": chat(sent), "max_tokens": 8, "return_token_ids": True, **GREEDY}
    reply = (await cluster.router.http.post("/v1/chat/completions", json=body)).json()
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert_greedy(cluster.model, ids, reply["choices"][0]["token_ids"])


async def test_a_top_p_of_0_is_greedy_and_one_of_1_cuts_nothing(cluster):
    client, ask = cluster.router.client, {"max_tokens": 40, "seed": 1, "ignore_eos": True}
    none, whole, unset = [await client.generate([1, 2], top_p=p, **ask) for p in (0, 1, None)]
    assert_greedy(cluster.model, [1, 2], none.token_ids)
    assert whole.token_ids == unset.token_ids != none.token_ids


async def test_bad_requests_do_not_harm_the_stream_beside_them(cluster):
    decode, client = cluster["decode-0"], cluster.router.client
    decode.brake(after_steps=3)
    healthy = asyncio.create_task(cluster.same(random_prompt(40, "beside"), 200))
    await decode.held()
    for prompt, schema, message in [
        ("Go", "{", "not valid JSON"),
        ("Go", {"type": "strnig"}, "strnig"),
        ([1, 259], None, "token id 259"),
        ([1, -1], None, "token id -1"),
        ("x" * 5_000_000, None, "5,000,000 characters"),
        ([1] * 500_000, None, "500,000 tokens"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            await client.generate(prompt, structured_outputs=schema and {"json": schema})
    anything = {"structured_outputs": {"json": {}}, "n": 8, "seed": 0, "max_tokens": 40}
    empty = asyncio.create_task(client.generate("Go", **anything))
    await decode.held(jobs=2)
    decode.release()
    assert [json.loads(c.text) for c in (await empty).choices if c.finish_reason == "stop"]
    assert "resumed" not in (await healthy).route.reason


async def test_a_client_that_never_reads_holds_no_worker(cluster):
    options = {"max_tokens": 400, "n": 4, "logprobs": True, "top_logprobs": 20, **GREEDY}
    stream = cluster.router.client.stream("Go", **options)
    await anext(stream)
    await cluster.same(random_prompt(40, "healthy"), 20)
    await cluster.clean()
    assert [chunk async for chunk in stream][-1].usage.completion_tokens == 1600


async def test_one_tenants_prompt_is_no_hit_for_another(cluster):
    router = await cluster.add_router(tenants=json.dumps({n: {"api_keys": [n]} for n in "xy"}))
    hits = []
    for key in "xxy":
        async with AsyncClient(router.address, api_key=key) as client:
            reply = await client.generate(random_prompt(70, "tenants"), max_tokens=2)
            hits.append(reply.usage.cached_tokens)
    assert hits == [0, 64, 0]


async def test_equal_second_blocks_after_different_first_ones_are_not_reused(cluster):
    rest = random_prompt(20, 0)
    replies = [await cluster.same(random_prompt(16, first) + rest) for first in (1, 2, 1)]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 0, 32]


async def test_the_largest_request_and_reply_pass_the_size_limits_of_grpc(tmp_path):
    """A context so long that one prompt's logprobs outgrow gRPC's default, on a thin model."""
    context, most_bytes = 36 * 1024, Config().max_request_bytes
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "max_position_embeddings": context}
    write_checkpoint(tmp_path, num_attention_heads=1, num_key_value_heads=1, **shape)
    settings = {"block_size": 256, "kv_blocks": context // 256, "max_num_batched_tokens": 512}
    async with (
        real_cluster(tmp_path, ["decode-0"], **settings) as cluster,
        grpc.aio.insecure_channel(cluster.router.address) as channel,  # with the default limits
    ):
        generate, prompt = InferenceStub(channel).Generate, [200] * (context - 1)
        ask = {"echo": True, "logprobs": True, "top_logprobs": 20}
        chunks = [chunk async for chunk in generate(generate_request(prompt, ask))]
        assert sum(len(chunk.prompt_logprobs) for chunk in chunks) == context - 1
        assert sum(chunk.ByteSize() for chunk in chunks) > GRPC_DEFAULT_BYTES

        prompts = [prompt] * (most_bytes // (2 * context))
        request = generate_request(prompts, {})
        assert 0.99 * most_bytes < request.ByteSize() <= most_bytes
        *_, last = [chunk async for chunk in generate(request)]
        assert last.usage.completion_tokens == len(prompts)
