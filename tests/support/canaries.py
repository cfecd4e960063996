"""Clusters with canaries: the workers whose names end in `new`."""

import contextlib

from support.clusters import cluster_of, samples

PAIRS = ("prefill-old", "decode-old", "prefill-new", "decode-new")
SINGLES = ("colocated-old", "colocated-new")


@contextlib.asynccontextmanager
async def with_canaries(model, workers, canary=None, **settings):
    async with cluster_of(model, (), **{"canary_share": 1} | settings) as cluster:
        for name in workers:
            is_canary = name.endswith("new")
            own = {"config_version": "new", "canary": True} | (canary or {})
            await cluster.add_worker(name, **own if is_canary else {"config_version": "old"})
        cluster.front = await cluster.add_router()
        yield cluster


async def outcomes(front):
    return await samples(front, "revision_requests_total", "config_version", "track", "outcome")


def steps(cluster, age):
    hosts = [host for name, host in cluster.workers.items() if name.endswith(age)]
    return sum(host.engine.counters["steps"] for host in hosts)
