"""Logprobs, penalties, defaults and searches against transformers, across a hand-off."""

import json
import shutil

import openai
import pytest
import pytest_asyncio
import torch
import transformers

from splitserve.core.errors import StartupError
from splitserve.text.tokenizer import read_defaults
from support.checkpoints import EOS, assert_logprobs, reference_model
from support.clusters import GREEDY, cluster_of, random_prompt

in_loop = pytest.mark.asyncio(loop_scope="module")
HELLO = [{"role": "user", "content": "Hello 🙂, and a few more words"}]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tiny):
    async with cluster_of(tiny, max_num_batched_tokens=200) as cluster:
        yield cluster


@pytest_asyncio.fixture(loop_scope="module")
async def api(cluster):
    base_url = f"{cluster.front.http.base_url}/v1"
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
        yield client


@in_loop
@pytest.mark.parametrize("length", [1, 2, 16, 17, 33, 300])
@pytest.mark.parametrize("handoff", ["always", "never"])
async def test_prompt_and_output_logprobs_cold_and_warm(cluster, tiny, length, handoff):
    front = await cluster.add_router(handoff=handoff)
    prompt = random_prompt(length, handoff)
    ask = {"echo": True, "logprobs": True, "top_logprobs": 3, "temperature": 2, "top_k": 9, "n": 2}
    for _ in ("cold", "warm"):
        reply = await front.client.generate(prompt, max_tokens=5, ignore_eos=True, **ask)
        assert reply.route.transferred_tokens == (length - 1) // 16 * 16 * (handoff == "always")
        assert reply.usage.cached_tokens == 0
        for choice in reply.choices:
            first, *rest = choice.prompt_logprobs
            assert (first.token_id, first.logprob) == (prompt[0], None)
            assert [e.token_id for e in rest + choice.logprobs] == prompt[1:] + choice.token_ids
            assert_logprobs(tiny, prompt[:1], rest + choice.logprobs, top=3)
    await front.stop()
    await cluster.idle()


@in_loop
async def test_a_prompt_is_scored_with_no_output_as_evaluation_harnesses_ask(api, tiny):
    prompt = random_prompt(40, "harness")
    ask = {"model": "tiny", "prompt": [prompt, prompt[:9]], "echo": True, "logprobs": 1}
    reply = await api.completions.create(max_tokens=0, **ask)
    with torch.inference_mode():
        logprobs = reference_model(tiny)(torch.tensor([prompt])).logits[0].log_softmax(1)
    wanted = [None, *logprobs[range(39), prompt[1:]].tolist()]
    for choice, length in zip(reply.choices, (40, 9), strict=True):
        assert choice.logprobs.token_logprobs == pytest.approx(wanted[:length], abs=1e-3)
        assert max(choice.logprobs.top_logprobs[1].values()) == pytest.approx(
            float(logprobs[0].max()), abs=1e-3
        )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (49, 0)


@in_loop
async def test_logprobs_over_http_are_those_over_grpc_streamed_or_not(cluster, api):
    ask = {"max_tokens": 150, "seed": 5, "logprobs": True, "top_logprobs": 2}
    (wanted,) = (await cluster.front.client.generate(HELLO, ignore_eos=True, **ask)).choices
    ask |= {"model": "tiny", "messages": HELLO, "extra_body": {"ignore_eos": True}}
    whole = (await api.chat.completions.create(**ask)).choices[0].logprobs.content
    stream = await api.chat.completions.create(stream=True, **ask)
    assert [entry async for c in stream for entry in c.choices[0].logprobs.content] == whole
    assert [(bytes(e.bytes), e.logprob, e.top_logprobs[1].token) for e in whole] == [
        (e.token_bytes, e.logprob, e.top[1].token) for e in wanted.logprobs
    ]
    exact = b"".join(e.token_bytes for e in wanted.logprobs if e.token_id < 256)
    assert exact.decode(errors="replace") == wanted.text


@in_loop
async def test_echo_begins_the_text_with_the_prompt(api):
    ask = {"model": "tiny", "prompt": "Once 🙂", "seed": 1}
    plain, echoed = [await api.completions.create(echo=echo, **ask) for echo in (False, True)]
    assert echoed.choices[0].text == "Once 🙂" + plain.choices[0].text
    assert echoed.usage == plain.usage
    ask |= {
        "prompt": "a中b",
        "max_tokens": 3,
        "extra_body": {"structured_outputs": {"regex": "é+"}},
    }
    (choice,) = (await api.completions.create(echo=True, logprobs=0, **ask)).choices
    assert choice.logprobs.text_offset == [0, 0, 1, 1, 1, 2, 3, 3, 4]


@in_loop
async def test_penalties_and_bias_follow_their_definitions(cluster, tiny):
    prompt, bias = random_prompt(40, "penalties"), {7: 6.0, 8: 5.5, 9: -100.0}
    ask = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -1.0}
    reply = await cluster.front.client.generate(
        prompt, max_tokens=60, logit_bias=bias, **ask, **GREEDY
    )
    tokens = torch.tensor([prompt + reply.token_ids])
    with torch.inference_mode():
        rows = reference_model(tiny)(tokens).logits[0]
    for end in range(40, 100):
        row = transformers.RepetitionPenaltyLogitsProcessor(1.3)(tokens[:, :end], rows[[end - 1]])[
            0
        ]
        counts = tokens[0, 40:end].bincount(minlength=len(row))
        row += -0.4 * counts + (counts > 0)
        row[list(bias)] += torch.tensor(list(bias.values()))
        assert row.max() - row[tokens[0, end]] < 1e-4
    assert reply.token_ids.count(7) > 2


@in_loop
async def test_each_of_several_prompts_gets_the_answers_that_it_would_alone(cluster, api):
    prompts, ask = ["One", "Another, which is longer than a block"], {"n": 2, "seed": 4}
    client = cluster.front.client
    alone = [await client.generate(prompt, max_tokens=16, **ask) for prompt in prompts]
    together = await client.generate(prompts, max_tokens=16, **ask)
    assert together.choices == alone[0].choices + alone[1].choices
    assert together.usage.total_tokens == sum(reply.usage.total_tokens for reply in alone)
    texts = [""] * 4
    async for chunk in await api.completions.create(
        model="tiny", prompt=prompts, stream=True, **ask
    ):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in together.choices]


@in_loop
@pytest.mark.parametrize("search", [{"seed": 1, "ignore_eos": True}, {"use_beam_search": True}])
async def test_n_answers_compute_and_transfer_their_prompt_once(cluster, search):
    def computed():
        return [host.engine.counters["step_tokens"] for host in cluster.workers.values()]

    await cluster.idle()
    before, transfers = computed(), cluster.workers["decode-0"].transfers.counters["transfers"]
    # Eight copies of it would not fit in the pool.
    prompt = random_prompt(300, str(search))
    reply = await cluster.front.client.generate(prompt, n=8, max_tokens=5, min_tokens=5, **search)
    await cluster.idle()
    prefill, decode = (after - start for after, start in zip(computed(), before, strict=True))
    assert prefill == reply.route.transferred_tokens == 288
    assert decode <= 12 + 8 * 5
    assert cluster.workers["decode-0"].transfers.counters["transfers"] == transfers + 1
    assert len({tuple(choice.token_ids) for choice in reply.choices}) == 8
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (300, 40)


def beams_of_transformers(model, prompt, width, stops, **options):
    sequences = reference_model(model).generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=width,
        do_sample=False,
        eos_token_id=stops,
        pad_token_id=-1,
        **options,
    )
    return [[token for token in row[len(prompt) :] if token >= 0] for row in sequences.tolist()]


@in_loop
@pytest.mark.parametrize(
    ("width", "length_penalty", "min_tokens", "stops"),
    [(2, 1, 0, 0), (4, 1, 0, 30), (5, 0, 0, 30), (3, 2, 0, 60), (4, -1, 6, 60), (8, 0.6, 0, 15)],
)
async def test_beam_search_returns_the_sequences_of_transformers(
    cluster, tiny, width, length_penalty, min_tokens, stops
):
    prompt, stops = random_prompt(29, stops + width), [EOS, *range(stops)]
    ask = {"use_beam_search": True, "n": width, "length_penalty": length_penalty}
    ask |= {"max_tokens": 20, "min_tokens": min_tokens, "stop_token_ids": stops}
    reply = await cluster.front.client.generate(prompt, logprobs=True, top_logprobs=1, **ask)
    lengths = {"max_new_tokens": 20, "min_new_tokens": min_tokens, "length_penalty": length_penalty}
    wanted = beams_of_transformers(tiny, prompt, width, stops, **lengths)
    assert [choice.token_ids for choice in reply.choices] == wanted
    for choice in reply.choices:
        assert choice.finish_reason == ("stop" if choice.token_ids[-1] in stops else "length")
        assert_logprobs(tiny, prompt, choice.logprobs, top=1)
    body = {"prompt": prompt, "return_token_ids": True, **ask}
    over_http = (await cluster.front.http.post("/v1/completions", json=body)).json()
    assert [choice["token_ids"] for choice in over_http["choices"]] == wanted
    await cluster.idle()


@in_loop
async def test_beam_search_in_a_pool_too_small_for_its_beams(tiny):
    async with cluster_of(tiny, kv_blocks=4) as small:
        prompt, ask = random_prompt(33, 0), {"use_beam_search": True, "n": 5, "max_tokens": 25}
        reply = await small.front.client.generate(prompt, **ask)
        wanted = beams_of_transformers(tiny, prompt, 5, [EOS], max_new_tokens=25)
        assert [choice.token_ids for choice in reply.choices] == wanted
        await small.clean()


@in_loop
async def test_tokenize_and_detokenize_on_both_fronts(cluster, tiny):
    tokenizer, front = transformers.AutoTokenizer.from_pretrained(tiny), cluster.front
    chat_ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    for field, prompt, ids in (
        ("messages", HELLO, chat_ids),
        ("prompt", "é", tokenizer.encode("é")),
    ):
        assert await front.client.tokenize(prompt) == ids
        assert (await front.http.post("/tokenize", json={field: prompt})).json()["tokens"] == ids
        over_http = (await front.http.post("/detokenize", json={"tokens": ids})).json()
        assert await front.client.detokenize(ids) == over_http["prompt"] == tokenizer.decode(ids)
    assert await front.client.tokenize("é", add_special_tokens=False) == ids[1:]
    assert (await front.http.post("/detokenize", json={"tokens": [999]})).status_code == 400


@in_loop
async def test_the_models_defaults_apply_until_a_request_says_otherwise(cluster, tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    defaults = {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.5}
    file = tmp_path / "generation_config.json"
    file.write_text(json.dumps(defaults | {"max_new_tokens": 30, "eos_token_id": [EOS, 5]}))
    tuned, plain = (await cluster.add_router(model=str(tmp_path))).client, cluster.front.client
    ask = {"seed": 1, "ignore_eos": True}
    reply = await tuned.generate("Go", **ask)
    assert reply.choices == (await plain.generate("Go", max_tokens=30, **defaults, **ask)).choices
    reply = await tuned.generate("Go", temperature=1, top_k=0, repetition_penalty=1, **ask)
    assert reply.choices == (await plain.generate("Go", max_tokens=30, **ask)).choices
    assert (await tuned.generate("Go", logit_bias={5: 100})).token_ids == [5]


@pytest.mark.parametrize("bad", [{"top_p": 7}, {"temperature": "hot"}, {"max_new_tokens": -1}])
def test_a_bad_default_is_named_at_start(tmp_path, bad):
    (tmp_path / "generation_config.json").write_text(json.dumps(bad))
    with pytest.raises(StartupError, match=f"generation_config.json: {next(iter(bad))}: must"):
        read_defaults(tmp_path)
