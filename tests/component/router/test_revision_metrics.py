"""Metrics by the version of the worker that took a request."""

from support.clusters import cluster_of, random_prompt, samples
from support.waiting import until


async def test_requests_count_by_version_and_a_gone_versions_series_end(tiny, monkeypatch):
    async with cluster_of(tiny, ()) as cluster:
        await cluster.add_worker("colocated-old", config_version="old")
        await cluster.add_worker("colocated-new", config_version="new")
        front = await cluster.add_router(routing_policy="round_robin")
        for seed in range(4):
            await cluster.same(random_prompt(20, seed), front=front)
        counts = await samples(
            front, "revision_requests_total", "config_version", "track", "outcome"
        )
        assert counts == {("old", "stable", "length"): 2, ("new", "stable", "length"): 2}

        async def versions(name):
            return await samples(front, f"revision_{name}", "config_version")

        names = "requests_total", "ttft_seconds_count", "tpot_seconds_count"
        await cluster.stop_worker("colocated-old")
        await until(lambda: len(front.router.registry.connections) == 1)
        for name in names:
            assert await versions(name) == {("old",): 2, ("new",): 2}
        monkeypatch.setattr("splitserve.router.telemetry.revision_metrics._LINGER_S", 0)
        for name in names:
            assert await versions(name) == {("new",): 2}
