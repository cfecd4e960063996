"""`bad_words`, `allowed_token_ids` and `priority`, from each front to the workers."""

import asyncio
import threading

import pytest
import pytest_asyncio
import torch

from splitserve.core.errors import InvalidRequestError, UnavailableError
from support.checkpoints import EOS, reference_model
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")
PROMPT = random_prompt(40, "bans")
A, B, C = (ord(letter) - ord("!") for letter in "abc")  # as the byte tokenizer numbers them


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def cluster(tiny):
    async with cluster_of(tiny) as cluster:
        yield cluster


def post(cluster, **fields):
    return cluster.front.http.post("/v1/completions", json={"prompt": PROMPT} | fields)


def transformers_tokens(model, **options):
    ids = torch.tensor([PROMPT])
    options |= {"max_new_tokens": 24, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return reference_model(model).generate(ids, **options)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
async def test_the_answer_is_that_of_transformers_with_the_same_bans(tiny, model_impl):
    allowed = [*range(A, A + 26)]
    limited = {"prefix_allowed_tokens_fn": lambda *_: allowed}
    free = transformers_tokens(tiny, **limited)
    words = [free[:3], free[5:7], free[12:13]]
    wanted = transformers_tokens(tiny, bad_words_ids=words, **limited)
    assert wanted != free
    async with cluster_of(tiny, model_impl=model_impl) as cluster:
        client = cluster.front.client
        ask = {"allowed_token_ids": allowed, "max_tokens": 24, **GREEDY}
        assert (await client.generate(PROMPT, **ask)).token_ids == free
        ask["bad_words"] = [await client.detokenize(word) for word in words]
        assert (await client.generate(PROMPT, **ask)).token_ids == wanted
        reply = await post(cluster, return_token_ids=True, **ask)
        assert reply.json()["choices"][0]["token_ids"] == wanted
        await cluster.clean()


async def test_a_word_is_banned_with_and_without_a_space_and_only_in_the_answer(cluster):
    ask = {"logit_bias": {A: 100, B: 50}, "max_tokens": 4, **GREEDY}
    for word in ("aa", " aa"):
        assert (await cluster.front.client.generate("a", bad_words=[word], **ask)).text == "abab"


async def test_a_control_token_and_a_space_can_be_banned(cluster):
    client = cluster.front.client
    (space,) = await client.tokenize(" ", add_special_tokens=False)
    ask = {"logit_bias": {EOS: 100, space: 70, A: 40}, "max_tokens": 2, "temperature": 0}
    assert (await client.generate("a", bad_words=["</s>", " "], **ask)).text == "aa"


async def test_bad_words_steer_a_grammar_and_say_so_when_they_leave_it_no_way_on(cluster):
    ask = {"structured_outputs": {"choice": ["ab", "ac"]}, "logit_bias": {B: 100}}
    assert (await cluster.front.client.generate("a", bad_words=["ab"], **ask)).text == "ac"
    with pytest.raises(InvalidRequestError, match="no token that may be drawn"):
        await cluster.front.client.generate("a", bad_words=["ab", "ac"], **ask)
    await cluster.clean()


async def test_words_are_tokenised_off_the_loop(cluster, monkeypatch):
    tokenizer, threads = cluster.front.router.tokenizer, set()
    encode = tokenizer.encode

    def watched(*arguments, **options):
        threads.add(threading.current_thread())
        return encode(*arguments, **options)

    monkeypatch.setattr(tokenizer, "encode", watched)
    await cluster.front.client.generate(PROMPT, bad_words=["a"], max_tokens=1)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": []}, "allowed_token_ids: it is empty"),
        ({"allowed_token_ids": [1, 9999]}, "allowed_token_ids has token id 9999"),
        ({"allowed_token_ids": [-1]}, "allowed_token_ids has token id -1"),
        ({"allowed_token_ids": [A], "use_beam_search": True}, "allowed_token_ids: .* beam"),
        ({"allowed_token_ids": [A], "structured_outputs": {"regex": "a"}}, "with a grammar"),
        ({"allowed_token_ids": [A, C], "bad_words": ["a", "c"]}, "ban every token"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "min_tokens: every token"),
        ({"bad_words": ["a"], "use_beam_search": True}, "bad_words: .* beam"),
        ({"bad_words": "word"}, "bad_words: must be a .*list"),
        ({"bad_words": [""]}, r"bad_words\[0\]: .* at least 1"),
        ({"bad_words": ["a" * 257]}, r"bad_words\[0\]: .* 256"),
        ({"bad_words": ["a"] * 1025}, "bad_words: .* 1,?024"),
        ({"bad_words": [f"{i:0200}" for i in range(50)]}, "20,050 tokens; the limit is 16,384"),
        ({"bad_words": [f"{i:0200}" for i in range(9)], "n": 128}, "262,144 over all answers"),
        ({"priority": "high"}, "priority: "),
        ({"priority": 2**63}, "priority: "),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_what_cannot_be_honoured_is_refused_on_both_fronts(cluster, fields, message):
    with pytest.raises(InvalidRequestError, match=message):
        await cluster.front.client.generate(PROMPT, **fields)
    reply = await post(cluster, stream=True, **fields)
    assert reply.status_code == 400 and reply.json()["error"]["param"] in fields


async def test_a_worker_of_an_older_release_is_never_sent_what_it_would_ignore(tiny):
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("colocated-0")
        cluster.workers["colocated-0"].info.ClearField("job_fields")
        cluster.front = await cluster.add_router()
        with pytest.raises(UnavailableError, match="older release, which would ignore bad_words"):
            await cluster.front.client.generate(PROMPT, bad_words=["a"])
        reply = await post(cluster, allowed_token_ids=[A], stream=True)
        assert reply.status_code == 503 and "ignore allowed_token_ids" in reply.text
        await cluster.clean()


async def test_a_priority_reaches_both_workers_from_both_fronts(tiny):
    async with cluster_of(tiny) as cluster:
        brake = Brake(cluster.workers["prefill-0"], after_steps=0)
        asked = asyncio.gather(
            post(cluster, priority=2**40, max_tokens=1),
            cluster.front.client.generate(random_prompt(60, 1), priority=-3, max_tokens=1),
        )
        await until(lambda: len(cluster.workers["prefill-0"].engine._listeners) == 2)
        for host in cluster.workers.values():
            sequences = sorted(host.engine._listeners, key=lambda s: len(s.tokens))
            assert [s.request_priority for s in sequences] == [2**40, -3]
        brake.release()
        await asked
