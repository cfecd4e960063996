"""What a router counts while it has no worker."""

import pytest

from splitserve.core.errors import UnavailableError
from support.clusters import cluster_of, samples
from support.waiting import until


async def test_each_request_to_generate_that_finds_no_worker_is_counted_once(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        front = cluster.front
        await cluster.stop_worker("colocated-0")
        await until(lambda: not front.router.registry.connections)
        for path in ("/v1/completions", "/tokenize"):
            assert (await front.http.post(path, json={"prompt": "a"})).status_code == 503
        with pytest.raises(UnavailableError, match="no worker is ready"):
            await front.client.generate("a", max_tokens=1)
        counts = await samples(front, "refusals_total", "tenant", "cause")
        assert counts == {("default", "unavailable"): 2}
        assert not await samples(front, "requests_total")
