"""Role changes, through a router that has no controller."""

import asyncio
import re

import grpc
import pytest

from splitserve.rpc.channels import Channels
from splitserve.rpc.role_call import change_role
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until

COLOCATED = {"prefill": 0, "decode": 0, "colocated": 2}


async def scale(front, **counts):
    response = await front.http.post("/admin/scale", json=counts)
    assert response.status_code == 202, response.text
    return [tuple(change.values()) for change in response.json()["changes"]]


async def roles(front):
    return [worker["role"] for worker in (await front.http.get("/admin/status")).json()["workers"]]


async def test_two_workers_become_colocated_and_split_again_with_their_caches(tiny):
    async with cluster_of(tiny) as cluster:
        front, other, prompt = cluster.front, await cluster.add_router(), random_prompt(100, 0)
        assert (await cluster.same(prompt)).route.prefill_worker == "prefill-0"
        assert await scale(front, **COLOCATED) == [
            ("decode-0", "decode", "colocated"),
            ("prefill-0", "prefill", "colocated"),
        ]
        assert await roles(front) == ["colocated"] * 2
        assert (await cluster.same(random_prompt(100, 1))).route.prefill_worker is None

        await scale(front, prefill=1, decode=1, colocated=0)
        assert await scale(front, decode=1) == []
        assert (await cluster.same(prompt)).usage.cached_tokens == 96
        for each in (front, other):
            connections = each.router.registry.connections.values()
            await until(
                lambda connections=connections: (
                    {x.worker.max_num_seqs for x in connections} == {16, 64}
                )
            )
            by_role = {connection.worker.role: connection.info.id for connection in connections}
            route = (await cluster.same(random_prompt(100, id(each)), front=each)).route
            assert (route.prefill_worker, route.decode_worker) == (
                by_role["prefill"],
                by_role["decode"],
            )
        await cluster.clean()


async def test_a_stream_ends_where_it_is_and_its_route_has_the_roles_of_its_start(tiny):
    async with cluster_of(tiny) as cluster:
        front, prompt, host = cluster.front, random_prompt(100, 0), cluster.workers["decode-0"]
        connection, brake = (
            front.router.registry.connections[cluster.addresses["decode-0"]],
            Brake(host, 4),
        )
        stream = front.client.stream(prompt, max_tokens=40, **GREEDY)
        chunks = [await anext(stream)]
        await scale(front, prefill=0, decode=2)
        await change_role(host.transfers.channels, connection.peer.address, "prefill", 60)
        await until(
            lambda: connection.worker.role == connection.info.role == "prefill"
        )  # within one step
        assert connection.worker.max_num_seqs == 64
        brake.release()
        chunks += [chunk async for chunk in stream]
        route = chunks[-1].route
        assert (route.prefill_worker, route.decode_worker) == ("prefill-0", "decode-0")
        assert_greedy(tiny, prompt, [token for chunk in chunks for token in chunk.token_ids])
        await until(lambda: connection.worker.max_num_seqs == connection.info.max_num_seqs == 16)
        assert (await cluster.same(random_prompt(100, 1))).route.prefill_worker == "decode-0"
        await cluster.clean()


async def test_no_request_fails_or_differs_while_roles_keep_changing(tiny):
    async def ask(client):
        for turn in range(4):
            await cluster.same(random_prompt(40 + 30 * turn, f"{client} {turn}"), 20)

    async with cluster_of(tiny, ["prefill-0", "decode-0", "decode-1"]) as cluster:
        load = asyncio.gather(*map(ask, range(6)))
        while not load.done():
            for prefill, decode, colocated in ((2, 1, 0), (0, 0, 3), (1, 1, 1), (1, 2, 0)):
                await scale(cluster.front, prefill=prefill, decode=decode, colocated=colocated)
        await load
        await cluster.clean()


async def test_bad_counts_change_nothing_and_a_pool_keeps_its_role(tiny):
    pools = {"long": {"role": "prefill", "shapes": ["long_input"]}}
    async with cluster_of(tiny, ["prefill-0", "decode-0", "long-0"], pools=pools) as cluster:
        for body, message in (
            ({}, "at least one of"),
            ({"decode": -1}, "decode: must be greater than or equal to 0"),
            ({"decode": "2"}, "decode: must be a valid integer"),
            ({"long": 1}, "long: this parameter is not supported"),
            ({"decode": 2}, "add up to 3, and 2 workers .* no controller"),
            ({"prefill": 2, "decode": 0}, "decode and colocated are both 0"),
        ):
            response = await cluster.front.http.post("/admin/scale", json=body)
            assert response.status_code == 400
            assert re.search(message, response.json()["error"]["message"])
        assert await roles(cluster.front) == ["decode", "prefill", "prefill"]
        await scale(cluster.front, **COLOCATED)
        with pytest.raises(grpc.aio.AioRpcError, match="long-0 belongs to the pool long"):
            await change_role(Channels(cluster.config), cluster.addresses["long-0"], "decode", 60)
        assert await roles(cluster.front) == ["colocated", "prefill", "colocated"]
