"""Where lost answers go."""

import asyncio

import pytest

from splitserve.router.placement.facts import RequestFeatures
from splitserve.router.routing.candidates import Bounds, CandidateCache
from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1.decode_pb2 import AttachResponse, WorkerInfo
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until

WORKERS = [f"colocated-{i}" for i in range(4)]


async def test_a_requests_lost_answers_all_resume_on_one_worker(tiny):
    async with cluster_of(tiny, WORKERS, kv_blocks=256) as cluster:
        hosts, prompt = dict(cluster.workers), random_prompt(20, 0)
        brakes = {name: Brake(host, after_steps=1) for name, host in hosts.items()}
        asked = asyncio.create_task(
            cluster.front.client.generate(prompt, max_tokens=30, n=16, **GREEDY)
        )

        def holding(count):
            return [
                name
                for name, host in cluster.workers.items()
                if len(host.engine._listeners) == count
            ]

        (lost,) = await until(lambda: holding(16))
        stopping = asyncio.create_task(cluster.stop_worker(lost))
        await until(lambda: lost not in cluster.workers and holding(16))
        assert len(holding(0)) == 2
        for brake in brakes.values():
            brake.release()
        await stopping
        for choice in (await asked).choices:
            assert_greedy(tiny, prompt, choice.token_ids)


def candidates(registry, features, bounds):
    return CandidateCache(registry, canary=False).get(features, bounds).connections


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ({"quantization": "int8"}, False),
        ({"kv_cache_dtype": "int8"}, False),
        ({"dtype": "bfloat16", "block_size": 32}, True),
    ],
)
async def test_an_answer_resumes_only_where_it_would_be_the_same_but_for_rounding(
    tiny, other, is_same
):
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("colocated-0")
        await cluster.add_worker("colocated-1", **other)
        registry = (await cluster.add_router()).router.registry
        first, _ = registry.connections.values()
        features = RequestFeatures(shape="short", prompt_tokens=1, output_tokens=1)
        assert len(candidates(registry, features, Bounds(first.revision))) == 1 + is_same


def test_a_key_of_the_fingerprint_that_a_router_does_not_know_makes_another_revision():
    def revision(**more):
        info = WorkerInfo(fingerprint={"block_size": "16", **more})
        report = {"cost": {"ms_by_tokens": {1: 1, 2: 2}}}
        return WorkerConnection("", None, AttachResponse(info=info, report=report)).revision

    assert revision() == revision(protocol="7") != revision(adapter="a") != revision(adapter="b")


async def test_a_worker_that_has_fallen_silent_gets_nothing_while_there_are_others(tiny):
    async with cluster_of(tiny, WORKERS[:2]) as cluster:
        registry, features = (
            cluster.front.router.registry,
            RequestFeatures(shape="short", prompt_tokens=1, output_tokens=1),
        )
        first, second = registry.connections.values()
        first.is_overdue = True
        assert list(candidates(registry, features, Bounds()).values()) == [second]
        second.worker.max_model_len, features.longest_tokens = 4, 5
        assert list(
            candidates(registry, features, Bounds(quarantine_worker=second.info.boot_id)).values()
        ) == [first]
        features.longest_tokens = 2
        second.is_overdue = True
        assert len(candidates(registry, features, Bounds())) == 2
