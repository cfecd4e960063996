"""In a cluster, NaN logits fail one request of any kind, and the workers count it."""

import asyncio

import pytest

from splitserve.core.errors import SplitserveError
from support.bad_token import BAD_TOKEN, write_checkpoint_with_a_bad_token
from support.clusters import cluster_of, samples
from support.waiting import until

REQUESTS = [
    {"temperature": 0},
    {"n": 3},
    {"structured_outputs": {"regex": "[a-z]{8}"}},
    {"use_beam_search": True, "n": 2},
    {"logprobs": True, "echo": True},  # which the prefill worker is the first to meet
]


async def test_each_kind_of_request_fails_alone_and_is_counted(tmp_path):
    async with cluster_of(write_checkpoint_with_a_bad_token(tmp_path)) as cluster:
        client = cluster.front.client

        def healthy():
            return client.generate(list(range(50, 90)), temperature=0, max_tokens=12)

        async def broken(index):
            with pytest.raises(SplitserveError, match=r"INTERNAL: .*logits were NaN"):
                prompt = [index, BAD_TOKEN, *range(60)]
                await client.generate(prompt, max_tokens=4, **REQUESTS[index])

        wanted = await healthy()
        beside, *_ = await asyncio.gather(healthy(), *map(broken, range(len(REQUESTS))))
        assert beside.choices == (await healthy()).choices == wanted.choices
        counts = {name: h.report().counters["nan_failures"] for name, h in cluster.workers.items()}
        assert counts == {"prefill-0": 1, "decode-0": len(REQUESTS)}
        await until(lambda: not any(h.engine.ledger.in_use for h in cluster.workers.values()))

        ask = {"prompt": [BAD_TOKEN, 1], "max_tokens": 4}
        whole = await cluster.front.http.post("/v1/completions", json=ask)
        assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
        stream = await cluster.front.http.post("/v1/completions", json=ask | {"stream": True})
        assert "logits were NaN" in stream.text and "choices" not in stream.text

        async def all_are_exported():
            exported = await samples(cluster.front, "worker_nan_failures_total", "worker")
            return exported["decode-0",] == len(REQUESTS) + 2

        await until(all_are_exported)
