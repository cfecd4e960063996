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

    def counted(connection, response):
        heard.update(field.name for field, _ in response.ListFields())
        deliver(connection, response)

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

        connections = [
            connection
            for front in fronts
            for connection in front.router.registry.connections.values()
        ]
        for connection in connections:
            others = [
                each.worker.account.own(connection.heard_s * 1e3)
                for each in {*connections} - {connection}
            ]
            rate = sum(load.prompts_per_ms for load in others)
            assert connection.worker.account.others.prompts_per_ms == pytest.approx(rate, rel=0.04)
            assert rate and not any(connection.worker.account.load(clock_ms())[:5])
