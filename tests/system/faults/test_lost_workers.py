"""On real processes, a worker that dies, freezes or drains changes no answer."""

import asyncio
import json
import re

import pytest
import pytest_asyncio

from splitserve.core.errors import UnavailableError
from splitserve.core.outputs import join_chunks
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.real_clusters import POISON, real_cluster
from support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

PROMPT_TOKENS, LONG = 64, {"max_tokens": 300, "ignore_eos": True}
WORDS = {"type": "array", "items": {"enum": ["alpha", "beta"]}, "minItems": 30, "maxItems": 30}
DOCUMENT = {"type": "object", "properties": {"words": WORDS}, "required": ["words"]}
DOCUMENT["additionalProperties"] = False
KINDS = {
    "greedy": {"temperature": 0, **LONG},
    "seeded": {"top_p": 0.95, "top_k": 50, **LONG},
    "penalties": {
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.1,
        "presence_penalty": 1,
        **LONG,
    },
    "logprobs": {"logprobs": True, "top_logprobs": 2, "echo": True, **LONG},
    "parallel": {"n": 4, **LONG},
    "json": {"structured_outputs": {"json": DOCUMENT}, "max_tokens": 400},
    "beams": {"use_beam_search": True, "n": 3, "max_tokens": 80, "ignore_eos": True},
}


def ask(cluster, kind, seed=5):
    prompt = random_prompt(PROMPT_TOKENS, kind)
    return cluster.router.client.generate(prompt, seed=seed, timeout_s=120, **KINDS[kind])


def ask_all(cluster):
    return asyncio.gather(*(ask(cluster, kind) for kind in KINDS))


def assert_unchanged(replies, expected):
    for kind, reply in zip(KINDS, replies, strict=True):
        assert reply.choices == expected[kind].choices, kind
        assert reply.usage.completion_tokens == expected[kind].usage.completion_tokens, kind


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def expected(tiny):
    """Each kind alone on one colocated worker."""
    async with real_cluster(tiny, ["colocated-0"], kv_blocks=256) as cluster:
        replies = {kind: await ask(cluster, kind) for kind in KINDS}
        assert (await ask(cluster, "seeded", seed=6)).choices != replies["seeded"].choices
    assert_greedy(tiny, random_prompt(PROMPT_TOKENS, "greedy"), replies["greedy"].token_ids)
    assert len(json.loads(replies["json"].text)["words"]) == 30
    return replies


async def test_every_kind_is_unchanged_handed_off_batched_and_preempted(tiny, expected):
    async with real_cluster(tiny, kv_blocks=48) as cluster:
        replies = await ask_all(cluster)
        assert_unchanged(replies, expected)
        assert all(reply.route.prefill_worker for reply in replies)
        await cluster.clean()
        assert (await cluster.router.metric("preemptions_total"))["decode-0"]


@pytest.mark.parametrize("fault", ["kill", "freeze", "device error", "drain"])
async def test_every_kind_is_unchanged_by_a_fault_of_its_worker_mid_answer(tiny, expected, fault):
    settings = {"kv_blocks": 256, "max_num_batched_tokens": 512}
    settings |= {"liveness_timeout_s": 3} if fault == "freeze" else {}
    first = {"decode-0": {"liveness_timeout_s": 300}}  # or its brake would count as a stall
    async with real_cluster(tiny, first, later=["decode-1"], **settings) as cluster:
        origin = cluster["decode-0"]
        origin.brake()
        asked = ask_all(cluster)
        await origin.held(jobs=len(KINDS))
        origin.brake(after_steps=66)  # beside a stream, it computes 8 tokens of prompt in a step
        await origin.held()
        await until(lambda: origin.levers.jobs >= len(KINDS) + 3 + 3)  # answers and beams branched
        peer = await cluster.add_worker("decode-1")

        if fault == "kill":
            await origin.kill()
        elif fault == "freeze":
            await origin.freeze()
        elif fault == "device error":
            origin.levers.device_fails = True
            origin.release()
            assert await origin.exit_code() == 1 and "the device has failed" in origin.output
        else:
            origin.process.terminate()
            await cluster.router.sees(lambda status: status["decode-0"]["state"] == "draining")
            origin.levers.step_delay_ms = 60  # or it would finish before there is time to move
            origin.release()

        replies = await asked
        assert_unchanged(replies, expected)
        assert {reply.route.decode_worker for reply in replies} == {"decode-1"}
        if fault == "drain":
            assert await origin.exit_code() == 0
            assert not any("resumed" in reply.route.reason for reply in replies)
            assert peer.levers.reads_ended and peer.levers.lowest_position >= PROMPT_TOKENS
        else:
            assert all("after decode-0 was lost" in reply.route.reason for reply in replies)
        if fault == "freeze":
            origin.release()
            origin.thaw()
            await cluster.router.uses(origin, peer)
        await cluster.clean()


async def begin_streams(cluster, prompts, max_tokens):
    """Each has its first token. The result gives their whole replies, checked."""
    client = cluster.router.client
    streams = [client.stream(p, max_tokens=max_tokens, timeout_s=120, **GREEDY) for p in prompts]
    firsts = await asyncio.gather(*map(anext, streams))

    async def finish(prompt, first, stream):
        reply = join_chunks([first, *[chunk async for chunk in stream]])
        assert len(reply.token_ids) == max_tokens
        assert_greedy(cluster.model, prompt, reply.token_ids)
        return reply

    return asyncio.gather(*map(finish, prompts, firsts, streams))


@pytest.mark.parametrize(
    "workers",
    [[f"colocated-{i}" for i in range(4)], ["prefill-0", "prefill-1", "decode-0", "decode-1"]],
    ids=["colocated", "split"],
)
async def test_a_request_that_crashes_its_workers_ends_three_and_spares_the_innocent(tiny, workers):
    async with real_cluster(tiny, workers, kv_blocks=256) as cluster:
        for worker in cluster.living:
            worker.levers.step_delay_ms = 50  # so that the innocent outlast the crashes
        innocent = await begin_streams(cluster, [random_prompt(20, i) for i in range(8)], 400)
        poison, client = [POISON, *random_prompt(39, 0)], cluster.router.client
        with pytest.raises(UnavailableError, match="given up") as error:
            await client.generate(poison, timeout_s=60)
        assert len(set(re.findall(r"(\S+) was lost", str(error.value)))) == 3
        with pytest.raises(UnavailableError, match="lost 3 workers a short while ago"):
            await client.generate(poison, timeout_s=60)
        await until(lambda: len(cluster.living) <= 1)
        (survivor,) = cluster.living
        survivor.levers.step_delay_ms = 0
        assert any("resumed after" in reply.route.reason for reply in await innocent)
        await cluster.clean()
        assert cluster.living == [survivor]


@pytest.mark.parametrize(("role", "other"), [("prefill", "decode-0"), ("decode", "prefill-0")])
async def test_twenty_restarts_of_a_role_leave_its_peer_running_and_right(tiny, role, other):
    names = [f"{role}-0", f"{role}-1"]  # each has a port of its own
    async with real_cluster(tiny, [names[0], other], later=names[1:]) as cluster:
        survivor, victim = cluster[other], cluster[names[0]]
        for boot, name in enumerate([names[0], *(names[::-1] * 10)[:19]]):
            assert (await cluster.same(random_prompt(70, boot))).route.transferred_tokens == 64
            await victim.kill()
            await cluster.router.uses(survivor)
            assert (await cluster.same(random_prompt(70, "alone"))).route.transferred_tokens == 0
            victim = await cluster.add_worker(name)
        assert (await cluster.same(random_prompt(70, "last"))).route.transferred_tokens == 64
        await cluster.clean()
        status = await cluster.router.status()
        assert status[other]["pid"] == survivor.process.pid
        assert all(status[worker.name]["transport"].startswith("ucx") for worker in cluster.living)


async def test_a_decode_worker_killed_between_choice_and_dispatch_costs_no_request(tiny):
    async with real_cluster(tiny) as cluster:
        decode, prompt = cluster["decode-0"], random_prompt(70, 0)
        await decode.freeze()  # so it is chosen, and never reads its job
        body = {"prompt": prompt, "max_tokens": 9, "stream": True, "return_token_ids": True}
        request = cluster.router.http.stream("POST", "/v1/completions", json=body | GREEDY)
        async with request as response:
            assert response.status_code == 200  # which follows the choice
            await decode.kill()
            lines = [line async for line in response.aiter_lines() if line.startswith("data: {")]
        events = [json.loads(line[6:]) for line in lines]
        tokens = [token for event in events for token in event["choices"][0]["token_ids"]]
        assert len(tokens) == 9
        assert_greedy(tiny, prompt, tokens)
        assert events[-1]["route"]["decode_worker"] == "prefill-0"
        assert "resumed after decode-0 was lost" in events[-1]["route"]["reason"]
        await cluster.clean()
