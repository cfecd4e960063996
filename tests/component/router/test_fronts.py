"""The gRPC and HTTP APIs, on one shared cluster."""

import asyncio
import json

import grpc
import openai
import pytest
import pytest_asyncio
import transformers
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

from splitserve.client import Client, InvalidRequestError, UnavailableError
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.checkpoints import EOS, assert_greedy
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
HELLO = [{"role": "user", "content": "Hello 🙂, and a few more words"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tiny):
    async with cluster_of(tiny) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


async def post(cluster, **body):
    path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return await cluster.front.http.post(path, json=body)


async def test_prompts_are_tokenised_as_transformers_does(cluster, tokenizer, tiny):
    chat_ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    for prompt, ids in ((HELLO, chat_ids), ("Plain text", tokenizer.encode("Plain text"))):
        reply = await cluster.front.client.generate(prompt, max_tokens=8, **GREEDY)
        assert reply.usage.prompt_tokens == len(ids)
        assert_greedy(tiny, ids, reply.token_ids)


async def test_openai_streams_join_to_the_unstreamed_reply(cluster, tokenizer):
    base_url = f"{cluster.front.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        assert [model.id async for model in client.models.list()] == ["tiny"]
        ask = {"model": "tiny", "seed": 3, "max_tokens": 200, "user": "someone"}
        ask["extra_body"] = {"ignore_eos": True, "top_k": 200, "return_token_ids": True}
        streamed = {"stream": True, "stream_options": {"include_usage": True}}

        whole = await client.chat.completions.create(messages=HELLO, **ask)
        *chunks, last = [
            c async for c in await client.chat.completions.create(messages=HELLO, **ask, **streamed)
        ]
        text = whole.choices[0].message.content
        assert text == tokenizer.decode(whole.choices[0].token_ids, skip_special_tokens=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
        assert chunks[0].choices[0].delta.role == "assistant"
        assert chunks[-1].choices[0].finish_reason == "length"
        assert last.usage.completion_tokens == whole.usage.completion_tokens == 200
        assert last.usage.prompt_tokens_details.cached_tokens == 48
        assert last.route["decode_worker"] == whole.route["decode_worker"] == "decode-0"

        whole = await client.completions.create(prompt=[5, 6, 7], **ask)
        chunks = [
            c async for c in await client.completions.create(prompt=[5, 6, 7], stream=True, **ask)
        ]
        assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
        assert chunks[-1].route["prefill_worker"] is None


async def test_a_stop_string_that_spans_tokens(cluster):
    client, ask = cluster.front.client, {"max_tokens": 300, "seed": 1, "ignore_eos": True}
    text = (await client.generate("Go", **ask)).text
    stop = next(s for i in range(20, 250) if (s := text[i : i + 3]).isascii())
    chunks = [chunk async for chunk in client.stream("Go", stop=["never seen", stop], **ask)]
    assert "".join(chunk.text for chunk in chunks) == text[: text.index(stop)]
    assert [chunk.finish_reason for chunk in chunks if chunk.finish_reason] == ["stop"]
    assert chunks[-1].usage.completion_tokens == sum(len(chunk.token_ids) for chunk in chunks) < 300
    assert (await client.generate("Go", stop=stop, min_tokens=300, **ask)).text == text
    await cluster.idle()


async def test_stop_tokens_eos_and_min_tokens(cluster):
    client = cluster.front.client
    for seed in range(50):
        free = await client.generate(
            "Go", max_tokens=400, seed=seed, temperature=5, ignore_eos=True
        )
        if EOS in free.token_ids[3:-30]:
            break
    ask, end = {"max_tokens": 400, "seed": seed, "temperature": 5}, free.token_ids.index(EOS) + 1
    reply = await client.generate("Go", **ask)
    assert (reply.token_ids, reply.finish_reason) == (free.token_ids[:end], "stop")
    longer = await client.generate("Go", min_tokens=end + 20, **ask)
    assert len(longer.token_ids) > end + 20 and EOS not in longer.token_ids[: end + 20]
    reply = await client.generate("Go", stop_token_ids=free.token_ids[:1], **ask)
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", free.token_ids[:1], "stop")


@pytest.mark.parametrize("narrow", [{"top_p": 0}, {"top_k": 1}, {"temperature": 1e-300}])
async def test_the_narrowest_sampling_is_greedy(cluster, tiny, narrow):
    reply = await cluster.front.client.generate([1, 2], max_tokens=9, ignore_eos=True, **narrow)
    assert_greedy(tiny, [1, 2], reply.token_ids)


async def test_defaults(cluster):
    client = cluster.front.client
    one, two = [await client.generate([1] * 400, ignore_eos=True) for _ in range(2)]
    assert one.usage.total_tokens == 512 and one.token_ids != two.token_ids
    reply = (await post(cluster, prompt="Go", ignore_eos=True)).json()
    assert reply["usage"]["completion_tokens"] == 16


async def test_what_openai_clients_send_by_default_is_accepted(cluster):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "Be brief"}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "4", "tool_call_id": "1"},
    ]
    off = {"n": 1, "logprobs": False, "presence_penalty": 0.0, "stop": None, "tools": []}
    off["stream_options"] = {"include_usage": None}
    response = await post(
        cluster, messages=messages, max_completion_tokens=2, ignore_eos=True, **off
    )
    usage = response.json()["usage"]
    assert usage["completion_tokens"] == 2
    assert len(await cluster.front.client.tokenize(messages)) == usage["prompt_tokens"]


BAD_SAMPLING = [
    ({"max_tokens": 0}, "max_tokens: must be greater than or equal to 1"),
    ({"max_tokens": 600}, "max_tokens is 600.*max_model_len is 512"),
    ({"max_tokens": 3, "min_tokens": 4}, "min_tokens is 4; max_tokens is 3"),
    ({"temperature": -1}, "temperature.* 0"),
    ({"top_p": 1.5}, "top_p.* 1"),
    ({"top_k": -2}, "top_k.* -1"),
    ({"n": 0}, "n: .* 1"),
    ({"stop": [""]}, r"stop\[0\].*at least 1"),
    ({"stop": ["x"] * 33}, "stop.*at most 32"),
    ({"min_p": 2}, "min_p.* 1"),
    ({"repetition_penalty": 0}, "repetition_penalty.* 0.01"),
    ({"logit_bias": {259: 1}}, "logit_bias has token id 259"),
    ({"top_logprobs": 2}, "top_logprobs: needs logprobs"),
    ({"length_penalty": 2}, "length_penalty: needs use_beam_search"),
    ({"use_beam_search": True, "top_k": 5}, "top_k: cannot shape a beam search"),
    ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs: set exactly"),
    ({"structured_outputs": {"regex": "a"}, "min_tokens": 2}, "min_tokens: cannot be combined"),
    ({"stop_token_ids": [259]}, "stop_token_ids has token id 259; ids run from 0 to 258"),
]
BAD_PROMPTS = [
    ("", "prompt is empty"),
    ([1, -1], "token id -1; ids run from 0 to 258"),
    ([1] * 512, "has 512 tokens; max_model_len is 512"),
    ("x" * 600, "prompt has 601 tokens; max_model_len is 512"),
    ("x" * 5_000_000, "prompt has 5,000,000 characters; max_model_len is 512"),
    ([{"role": "wizard", "content": "x"}], r"messages\[0\].role"),
]


@pytest.mark.parametrize(
    ("prompt", "sampling", "message"),
    [("Go", *bad) for bad in BAD_SAMPLING] + [(p, {}, message) for p, message in BAD_PROMPTS],
    ids=lambda value: str(value)[:24],
)
async def test_bad_input_is_refused_on_every_front_before_any_work(
    cluster, prompt, sampling, message
):
    await cluster.idle()
    placed = cluster.front.router.dispatcher.placer.placements
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        await cluster.front.client.generate(prompt, **sampling)
    field = "messages" if "role" in message else "prompt"
    for stream in (False, True):
        response = await post(cluster, **{field: prompt}, stream=stream, **sampling)
        assert response.status_code == 400
        error = response.json()["error"]
        assert error["param"] in error["message"]
        assert error["message"].split(" ", 1)[1][:20] == str(refusal.value).split(" ", 1)[1][:20]
    assert placed == cluster.front.router.dispatcher.placer.placements


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"prompt": "x", "model": "other"}, 404, "tiny"),
        ({}, 400, "prompt is required"),
        ({"prompt": ["a", 1]}, 400, "prompt"),
        ({"prompt": [True]}, 400, "prompt"),
        ({"prompt": "x", "max_tokens": "3"}, 400, "max_tokens"),
        ({"prompt": "x", "seed": 2**63}, 400, "seed"),
        ({"prompt": "x", "logprobs": 21}, 400, "logprobs"),
        ({"prompt": "x", "presence_penalty": 3}, 400, "presence_penalty"),
        ({"prompt": "x", "temprature": 1}, 400, "temprature"),
        ({"prompt": "x", "max_tokens": 2, "max_completion_tokens": 9}, 400, "differ"),
        ({"prompt": "x", "logprobs": 5, "top_logprobs": 1}, 400, "differ"),
        ({"prompt": ["x" * 400] * 2, "n": 128, "echo": True, "logprobs": 20}, 400, "2,000,000"),
        ({"prompt": ["x"] * 9, "n": 128}, 400, "1,024 answers"),
        ({"prompt": "x", **dict.fromkeys(map(str, range(2000)), 1)}, 400, "limit is 1,024"),
        ({"messages": []}, 400, "messages"),
        ({"messages": HELLO * 20_000}, 400, "at most 16384"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ({"messages": HELLO, "response_format": {"type": "yaml"}}, 400, "response_format"),
    ],
)
async def test_http_refuses_by_name(cluster, body, status, named):
    response = await post(cluster, **body)
    assert response.status_code == status and named in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\\ud80"}', b"\xff"])
async def test_a_malformed_body_is_a_400(cluster, body):
    assert (await cluster.front.http.post("/v1/completions", content=body)).status_code == 400


@pytest.mark.parametrize(
    "message",
    [
        pb.GenerateRequest(),
        pb.GenerateRequest(prompt="x", token_ids=[1]),
        pb.GenerateRequest(prompt="x", sampling=pb.Sampling(temperature=float("nan"))),
        pb.GenerateRequest(prompt="x", sampling=pb.Sampling.FromString(b"\xf8\x07\x01")),
    ],
)
async def test_grpc_refuses_ambiguous_and_unknown_fields(cluster, message):
    async with grpc.aio.insecure_channel(cluster.front.address) as channel:
        assert (
            await InferenceStub(channel).Generate(message).code()
            == grpc.StatusCode.INVALID_ARGUMENT
        )


async def test_the_sync_client_gives_what_the_async_one_does(cluster):
    expected = await cluster.front.client.generate(HELLO, max_tokens=5, **GREEDY)
    with Client(cluster.front.address) as client:
        reply = await asyncio.to_thread(client.generate, HELLO, max_tokens=5, **GREEDY)
        with pytest.raises(InvalidRequestError, match="temprature"):
            client.generate("x", temprature=1)
    assert reply.choices == expected.choices


async def test_metrics_count_a_request_and_its_handoff(cluster):
    async def scrape():
        totals = {}
        for family in text_string_to_metric_families(
            (await cluster.front.http.get("/metrics")).text
        ):
            for sample in family.samples:
                name = sample.name.removeprefix("splitserve_")
                totals[name] = totals.get(name, 0) + sample.value
        return totals

    async def settled():
        pulled = cluster.workers["decode-0"].transfers.counters["transfers"]
        return (totals := await scrape())["worker_transfers_total"] == pulled and totals

    await cluster.same(random_prompt(20, "first"))
    before = await until(settled)
    for _ in range(2):
        await cluster.same(random_prompt(70, "metrics"), 5)
    after = await until(settled)
    grown = {name: after[name] - before[name] for name in before}
    assert grown["ttft_seconds_count"] == grown["tpot_seconds_count"] == 2
    assert grown["queue_seconds_count"] == grown["requests_total"] == 2
    assert grown["cached_tokens_total"] == grown["transferred_tokens_total"] == 64
    assert (grown["worker_transfers_total"], grown["output_tokens_total"]) == (1, 10)
    assert after["worker_kv_blocks"] == 128 and after["active_requests"] == 0
    assert {"token_gap_seconds_count", "worker_preemptions_total"} <= after.keys()


async def test_leaving_a_stream_stops_its_decoding(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        host = cluster.workers["colocated-0"]
        brake = Brake(host, after_steps=3)
        body = {"prompt": "Go", "max_tokens": 500, "ignore_eos": True, "stream": True}
        async with cluster.front.http.stream("POST", "/v1/completions", json=body) as response:
            assert json.loads((await anext(response.aiter_lines()))[6:])["choices"]
        await until(lambda: not host.engine._listeners)
        brake.release()
        await cluster.idle()
        assert host.engine.counters["steps"] <= 4


async def test_a_stopping_router_tells_its_open_requests(tiny, caplog):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        host = cluster.workers["colocated-0"]
        brake = Brake(host, after_steps=1)
        asked = asyncio.gather(*(post(cluster, prompt="Go", stream=s) for s in (False, True)))
        await until(lambda: host.engine.running + host.engine.waiting == 2)
        await cluster.front.stop()
        brake.release()
        whole, streamed = await asked
        assert whole.status_code == 503
        assert "shutting down" in whole.text and "shutting down" in streamed.text
        assert not [record for record in caplog.records if record.exc_info]


async def test_readiness_health_and_errors_follow_the_workers(tiny):
    async with cluster_of(tiny) as cluster:
        front = cluster.front

        async def probes():
            async with grpc.aio.insecure_channel(front.address) as channel:
                request = health_pb2.HealthCheckRequest(service="splitserve.v1.Inference")
                health = await health_pb2_grpc.HealthStub(channel).Check(request)
            codes = [(await front.http.get(path)).status_code for path in ("/healthz", "/readyz")]
            assert (await front.http.get("/health")).status_code == codes[1]
            return health.status == health.SERVING, *codes

        await cluster.stop_worker("prefill-0")
        await until(lambda: len(front.router.registry.connections) == 1)
        assert await probes() == (True, 200, 200)
        await cluster.stop_worker("decode-0")
        await until(lambda: not front.router.registry.connections)
        assert await probes() == (False, 200, 503)
        assert (await post(cluster, prompt="x", stream=True)).status_code == 503
        with pytest.raises(UnavailableError, match="no worker is ready"):
            await front.client.generate("x")


@pytest.mark.parametrize(
    ("token", "sent", "status"),
    [(None, "", 403), ("secret", "", 401), ("secret", "wrong", 401), ("secret", "secret", 200)],
)
async def test_beyond_loopback_the_status_needs_the_admin_token(
    cluster, monkeypatch, token, sent, status
):
    monkeypatch.setattr("splitserve.router.admission.keys.is_loopback", lambda _: False)
    front = await cluster.add_router(admin_token=token)
    headers = {"authorization": f"Bearer {sent}"} if sent else {}
    assert (await front.http.get("/admin/status", headers=headers)).status_code == status
