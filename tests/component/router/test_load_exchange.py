"""What routers tell each other through a worker."""

import collections

import pytest

from splitserve.router.routing.assignment import clock_ms
from splitserve.router.workers.connection import WorkerConnection
from support.clusters import cluster_of, random_prompt
from support.waiting import until


async def test_idle_routers_get_only_reports_and_still_know_each_others_fading_rates(
    tiny, monkeypatch
):
    heard, deliver = collections.Counter(), WorkerConnection._deliver

    def counted(link, response):
        heard.update(field.name for field, _ in response.ListFields())
        deliver(link, response)

    async def reports(each):
        heard.clear()
        await until(lambda: heard["report"] >= each * len(fronts))

    monkeypatch.setattr(WorkerConnection, "_deliver", counted)
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        await cluster.same(random_prompt(40, "while it is alone"))
        fronts = [cluster.front, *[await cluster.add_router() for _ in range(2)]]
        await cluster.same(random_prompt(40, 0), front=fronts[1])
        await reports(6)
        fronts.append(await cluster.add_router())
        await reports(3)
        await reports(4)
        assert heard.keys() == {"report"}

        links = [link for front in fronts for link in front.router.fleet.links.values()]
        for link in links:
            others = [each.worker.account.own(link.heard_s * 1e3) for each in {*links} - {link}]
            rate = sum(load.prompts_per_ms for load in others)
            assert link.worker.account.others.prompts_per_ms == pytest.approx(rate, rel=0.04)
            assert rate and not any(link.worker.account.load(clock_ms())[:5])
