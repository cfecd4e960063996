"""A real Prometheus on loopback, and a live cluster under load for it to scrape."""

import asyncio
import contextlib
import itertools
import json
import re
import subprocess

import httpx

from splitserve.core.errors import OverloadedError
from support.clusters import GREEDY, random_prompt
from support.monitoring_chart import SCOPE
from support.real_clusters import real_cluster
from support.waiting import until


class Prometheus:
    def __init__(self, http):
        self._http = http

    async def get(self, path, **parameters):
        reply = (await self._http.get(f"/api/v1/{path}", params=parameters)).json()
        assert reply["status"] == "success" and not reply.get("warnings"), (parameters, reply)
        return reply["data"]

    async def query(self, query, **parameters):
        """Pairs of labels and value."""
        series = (await self.get("query", query=query, **parameters))["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]


@contextlib.asynccontextmanager
async def running_prometheus(folder, targets, rules):
    """`targets` pairs each router's URL with the labels that the operator would give it."""
    statics = [{"targets": [url.removeprefix("http://")], "labels": own} for url, own in targets]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "routers", "static_configs": statics}],
    }
    (folder / "rules.json").write_text(json.dumps(rules))
    (folder / "config.json").write_text(json.dumps(config))
    command = ["prometheus", "--config.file=config.json", "--web.listen-address=127.0.0.1:0"]
    # Debian's build would keep its data in a system folder, from one run to the next.
    command += ["--storage.tsdb.path=data", "--scrape.discovery-reload-interval=100ms"]
    log = folder / "prometheus.log"
    with log.open("w") as output:
        process = await asyncio.create_subprocess_exec(
            *command, cwd=folder, stdout=output, stderr=subprocess.STDOUT
        )

    def address():
        assert process.returncode is None, log.read_text()
        text = log.read_text()
        return "Server is ready" in text and re.search(r'"Listening on" .*address=(\S+)', text)

    try:
        url = f"http://{(await until(address))[1]}"
        async with httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as http:
            yield Prometheus(http)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@contextlib.asynccontextmanager
async def scraped_cluster(model, folder, rules):
    """Two routers under load, with hand-offs, cache hits, drafts and refusals.

    The first is scraped twice more, as if for other releases, which no query may see.
    """
    settings = {"ttft_slo_ms": 60_000, "tpot_slo_ms": 60_000, "max_queued_requests": 1}
    async with real_cluster(model, spec_method="ngram", **settings) as cluster:
        routers = [cluster.router, await cluster.add_router()]
        targets = [(r.url, SCOPE | {"pod": f"router-{i}"}) for i, r in enumerate(routers)]
        targets += [(routers[0].url, SCOPE | {name: "other", "pod": "other"}) for name in SCOPE]
        async with running_prometheus(folder, targets, rules) as prometheus, _load(routers):
            yield prometheus


@contextlib.asynccontextmanager
async def _load(routers):
    # An answer that repeats one token is sure to be drafted.
    sampling = GREEDY | {"max_tokens": 24, "logit_bias": {7: 100}, "prompt_version": "v1"}

    async def ask(router, seed):
        prompt = random_prompt(32, "shared") + random_prompt(40, seed)
        with contextlib.suppress(OverloadedError):
            await router.client.generate(prompt, **sampling)

    async def bursts():
        seeds = itertools.count()
        while not ended.is_set():
            await asyncio.gather(*(ask(router, next(seeds)) for router in routers * 4))

    ended = asyncio.Event()
    task = asyncio.create_task(bursts())
    try:
        yield
    finally:
        ended.set()
        await task
