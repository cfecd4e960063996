"""On real processes: peers that differ, a directory that fails, and bursts of load."""

import asyncio
import collections
import signal

import grpc
import pytest

from splitserve.core.block_hash import chain_root, extend_hashes
from splitserve.kv_transfer.directory.layout import shards_of
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.v1.prefill_pb2 import LeaseRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from support.checkpoints import assert_greedy, write_checkpoint
from support.clusters import GREEDY, random_prompt
from support.real_clusters import real_cluster
from support.waiting import until

DECODERS = [f"decode-{i}" for i in range(4)]
TWO_AND_TWO = ["prefill-0", "prefill-1", "decode-0", "decode-1"]


@pytest.fixture
def with_redis(tiny, redis_server):
    def make(workers, **settings):
        usual = {"redis_url": redis_server.url, "handoff": "auto", "kv_blocks": 256}
        return real_cluster(tiny, workers, **usual | settings)

    return make


async def listed(redis_server, info, prompt):
    chain = extend_hashes([], chain_root(info.fingerprint), prompt, 16)
    directory = Directory(redis_server.url)

    async def has_all():
        found = await directory.holdings(chain, [info.boot_id]) or {}
        return info.boot_id in found and found[info.boot_id].blocks == len(chain)

    await until(has_all)
    await directory.close()


async def burst(cluster, prompts, **sampling):
    """No worker takes a step until all are placed."""
    for worker in cluster.living:
        worker.brake()
    replies = asyncio.gather(*(cluster.router.client.generate(p, **sampling) for p in prompts))
    await until(lambda: sum(worker.levers.jobs for worker in cluster.living) == len(prompts))
    for worker in cluster.living:
        worker.release()
    return await replies


@pytest.mark.parametrize("differing", [{"dtype": "bfloat16"}, {"block_size": 32}])
async def test_peers_that_differ_are_not_paired_and_the_difference_is_named(tiny, differing):
    async with real_cluster(tiny, {"prefill-0": differing, "decode-0": {}}) as cluster:
        (name,), prefill = differing, cluster["prefill-0"]
        await cluster.router.says(f"cannot share blocks: they differ in .*{name}")
        assert "same fingerprint" in (await cluster.same(random_prompt(70, 0))).route.reason
        assert not prefill.levers.steps

        request = LeaseRequest(
            boot_id=(await prefill.info()).boot_id,
            fingerprint=(await cluster["decode-0"].info()).fingerprint,
            token_ids=range(32),
        )
        async with prefill.channel() as channel:
            with pytest.raises(grpc.aio.AioRpcError, match=f"{name} is .* on prefill-0"):
                await PrefillStub(channel).Lease(iter([request])).read()


async def test_under_load_each_answer_is_wholly_one_revisions_though_its_worker_dies(
    tiny, tmp_path
):
    models = {"old": tiny, "new": write_checkpoint(tmp_path, seed=1)}
    workers = {
        f"{r}-{age}": {"model": models[age]} for r in ("prefill", "decode") for age in models
    }
    async with real_cluster(tiny, workers, kv_blocks=256) as cluster:
        old, new, client = cluster["decode-old"], cluster["decode-new"], cluster.router.client
        prompts = [random_prompt(32, "shared") + random_prompt(17, i) for i in range(24)]
        for worker in (old, new):
            worker.brake()
        asked = asyncio.gather(*(client.generate(p, max_tokens=200, **GREEDY) for p in prompts))
        await until(lambda: old.levers.jobs + new.levers.jobs == len(prompts))
        new.release()
        old.brake(after_steps=30)
        await old.held()
        await old.kill()
        replies = await asked
    for prompt, reply in zip(prompts, replies, strict=True):
        age = reply.route.decode_worker.partition("-")[2]
        assert reply.route.prefill_worker in (None, f"prefill-{age}")
        assert_greedy(models[age], prompt, reply.token_ids)
    assert {reply.route.decode_worker for reply in replies} == {"prefill-old", "decode-new"}


async def test_no_request_fails_with_redis_and_the_hit_rate_returns(with_redis, redis_server):
    async with with_redis(TWO_AND_TWO, kv_blocks=1024) as cluster:
        holder, behind = await cluster["decode-1"].info(), await cluster.add_router("decode-1")
        # The router did not place these, so it can learn of them only from Redis.
        unseen = [random_prompt(40, f"unseen {i}") for i in range(150)]
        await asyncio.gather(*(behind.client.generate(p, max_tokens=1) for p in unseen))
        last, replies, going = unseen[-1], [], True
        await listed(redis_server, holder, last)

        async def load(user):
            while going:
                replies.append(await cluster.same(random_prompt(70, user), 10))

        async def more_replies():
            wanted = len(replies) + 12
            await until(lambda: len(replies) >= wanted or users.done())

        async def hits_again():
            await more_replies()
            return (await cluster.same(unseen.pop(0))).usage.cached_tokens == 32

        users = asyncio.gather(*map(load, range(3)))
        for fault in ("freeze", "restart", "flush"):
            await more_replies()
            start = len(replies)
            if fault == "flush":
                redis_server.client.flushall()
            elif fault == "freeze":
                redis_server.process.send_signal(signal.SIGSTOP)
                await cluster.router.says("cannot use Redis")
            else:
                redis_server.stop()
            await more_replies()
            if fault != "flush":  # an absent Redis leaves the router its own memory
                assert all(reply.usage.cached_tokens for reply in replies[start:])
            if fault == "freeze":
                redis_server.process.send_signal(signal.SIGCONT)
            elif fault == "restart":
                redis_server.start()
            await listed(redis_server, holder, last)
            await until(hits_again)
        going = False
        await users
        await cluster.clean()


async def test_a_restarted_worker_keeps_no_affinity(with_redis, redis_server):
    async with with_redis(DECODERS[:2]) as cluster:
        name = (await cluster.same(prompt := random_prompt(200, 0))).route.decode_worker
        await listed(redis_server, info := await cluster[name].info(), prompt)
        await cluster[name].kill()
        key = shards_of(is_cluster=False)[0].runs + info.boot_id
        assert redis_server.client.persist(key)  # however long the restart takes
        await cluster.add_worker(name)
        cold, again = [await cluster.same(each) for each in (random_prompt(200, 1), prompt)]
        assert again.usage.cached_tokens == 0 and "pull" not in again.route.reason
        assert again.route.predicted_ttft_ms == cold.route.predicted_ttft_ms


async def test_one_cold_system_prompt_is_computed_once_and_makes_no_worker_hot(with_redis):
    async with with_redis(DECODERS) as cluster:
        system = random_prompt(320, "system")
        replies = await burst(cluster, [[*system, i] for i in range(200)], max_tokens=10, **GREEDY)
        assert sum(worker.levers.tokens for worker in cluster.living) == 320 + 200 * 10
    used = collections.Counter(reply.route.decode_worker for reply in replies)
    assert used.keys() == set(DECODERS) and max(used.values()) <= 70


@pytest.mark.parametrize(("workers", "handoff"), [(DECODERS, "auto"), (TWO_AND_TWO, "always")])
async def test_a_burst_of_long_prompts_with_one_output_token_spreads(with_redis, workers, handoff):
    async with with_redis(workers, handoff=handoff) as cluster:
        replies = await burst(cluster, [random_prompt(300, i) for i in range(24)], max_tokens=1)
    used = collections.Counter(r.route.prefill_worker or r.route.decode_worker for r in replies)
    assert set(used.values()) == ({6} if handoff == "auto" else {12})


@pytest.mark.parametrize("speculating", ["prefill-0", "decode-0"])
async def test_speculation_on_one_side_only(tiny, speculating):
    workers = {"prefill-0": {}, "decode-0": {}, speculating: {"spec_model": tiny}}
    async with real_cluster(tiny, workers) as cluster:
        replies = await asyncio.gather(*(cluster.same(random_prompt(49, i), 40) for i in range(3)))
        assert [reply.route.transferred_tokens for reply in replies] == [48] * 3
        await cluster.clean()
        drafts = await cluster.router.metric("draft_tokens_total")
        assert bool(drafts["decode-0"]) == (speculating == "decode-0")
