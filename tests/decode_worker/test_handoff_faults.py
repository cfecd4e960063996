"""Hand-offs that go wrong, by a wrapped transport or a stopped worker."""

import asyncio
import logging

import grpc
import pytest

from splitserve.kv_transfer.transport import TransferError
from splitserve.network import split_address
from splitserve.v1.prefill_pb2 import LeaseRequest
from splitserve.v1.prefill_pb2_grpc import PrefillStub
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until


class HeldRead:
    """Holds the next read back until `go` is set, then lets its bytes land."""

    def __init__(self, host):
        self.began, self.go, self.landed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._transport, self._read = host.transport, host.transport.read
        host.transport.read = self.read

    async def read(self, *arguments):
        self._transport.read = self._read
        self.began.set()
        await self.go.wait()
        await self._read(*arguments)
        self.landed.set()


async def test_bytes_that_land_after_a_cancellation_harm_nobody(tiny):
    async with cluster_of(tiny, kv_blocks=32) as cluster:
        decode = cluster.hosts["decode-0"]
        held = HeldRead(decode)
        x = asyncio.create_task(cluster.same(random_prompt(49, "x")))
        await held.began.wait()
        x.cancel()
        await until(lambda: decode.engine.running == 0)
        await until(lambda: cluster.hosts["prefill-0"].engine.ledger.in_use == 0)
        assert decode.engine.ledger.in_use == 3

        y = random_prompt(100, "y")
        await cluster.same(y)
        held.go.set()
        await held.landed.wait()
        assert (await cluster.same(y, 30)).usage.cached_tokens == 96
        await cluster.clean()


async def test_a_read_that_times_out_is_left_its_blocks_and_the_request_moves_on(tiny):
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("prefill-0", peer_timeout_s=1)
        await cluster.add_worker("decode-0", peer_timeout_s=1)
        cluster.front = await cluster.add_router()
        decode = cluster.hosts["decode-0"]
        held = HeldRead(decode)
        route = (await cluster.same(random_prompt(49, 0))).route
        assert route.prefill_worker is None and "timed out" in route.reason
        await until(lambda: decode.engine.ledger.in_use == 3)
        held.go.set()
        await cluster.clean()


async def test_a_read_after_the_lease_expired_is_thrown_away(tiny):
    async with cluster_of(tiny, [], kv_blocks=8) as cluster:
        await cluster.add_worker("prefill-0", peer_timeout_s=1)
        await cluster.add_worker("decode-0", peer_timeout_s=60)
        cluster.front, source = await cluster.add_router(), await cluster.add_router("prefill-0")
        held = HeldRead(cluster.hosts["decode-0"])
        request = asyncio.create_task(cluster.same(random_prompt(49, 0)))
        await held.began.wait()
        await cluster.same(random_prompt(127, 1), 1, source)  # overwrites the whole source pool
        held.go.set()
        assert "the lease expired" in (await request).route.reason
        assert held.landed.is_set()
        await cluster.clean()


async def test_a_transfer_cut_halfway_leaves_nothing_in_the_cache(tiny):
    async with cluster_of(tiny) as cluster:
        transport = cluster.hosts["decode-0"].transport
        read = transport.read

        async def cut(source, remote, local):
            transport.read = read
            await read(source, remote[:1], local[:1])
            raise TransferError("cut")

        transport.read = cut
        prompt = random_prompt(100, 0)
        assert "failed (cut)" in (await cluster.same(prompt)).route.reason
        await cluster.same(prompt)
        await cluster.clean()


async def test_free_blocks_full_of_nan_change_nothing(tiny):
    async with cluster_of(tiny) as cluster:
        for host in cluster.hosts.values():
            host.transport._pool.fill_(float("nan"))
        await asyncio.gather(*(cluster.same(random_prompt(n, n), 20) for n in (5, 33, 70)))


@pytest.mark.parametrize("name", ["prefill-0", "decode-0"])
async def test_a_worker_that_restarts_on_its_port_is_a_new_peer(tiny, name):
    async with cluster_of(tiny) as cluster:
        fleet, (_, port) = cluster.front.router.fleet, split_address(cluster.addresses[name])
        for boot in range(3):
            assert (await cluster.same(random_prompt(70, boot))).route.transferred_tokens == 64
            await cluster.stop_worker(name)
            await until(lambda: len(fleet.links) == 1)
            assert (await cluster.same(random_prompt(70, "alone"))).route.transferred_tokens == 0
            await cluster.add_worker(name, port)
            await until(lambda: len(fleet.links) == 2)


async def test_a_stream_whose_worker_stops_goes_on_elsewhere(tiny):
    async with cluster_of(tiny) as cluster:
        prompt, decode = random_prompt(40, 0), cluster.hosts["decode-0"]
        brake = Brake(decode, after_steps=5)
        stream = cluster.front.client.stream(prompt, max_tokens=60, **GREEDY)
        chunks = [await anext(stream)]
        stopping = asyncio.create_task(cluster.stop_worker("decode-0"))
        await until(lambda: len(cluster.front.router.fleet.links) == 1)
        brake.release()
        await stopping
        chunks += [chunk async for chunk in stream]
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        assert len(tokens) == 60
        assert_greedy(tiny, prompt, tokens)
        assert chunks[-1].route.decode_worker == "prefill-0"
        assert "resumed after decode-0 was lost" in chunks[-1].route.reason


@pytest.mark.parametrize("differing", [{"dtype": "bfloat16"}, {"block_size": 32}])
async def test_peers_that_differ_are_not_paired_and_the_difference_is_named(
    tiny, differing, caplog
):
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("prefill-0", **differing)
        await cluster.add_worker("decode-0")
        with caplog.at_level(logging.WARNING):
            cluster.front = await cluster.add_router()
        (name,) = differing
        assert name in caplog.text
        assert "same fingerprint" in (await cluster.same(random_prompt(70, 0))).route.reason

        request = LeaseRequest(
            boot_id=cluster.hosts["prefill-0"].info.boot_id,
            fingerprint=cluster.hosts["decode-0"].info.fingerprint,
            token_ids=range(32),
        )
        async with cluster.hosts["decode-0"].wire.channel(
            cluster.addresses["prefill-0"]
        ) as channel:
            with pytest.raises(grpc.aio.AioRpcError, match=f"{name} is .* on prefill-0"):
                await PrefillStub(channel).Lease(iter([request])).read()


@pytest.mark.parametrize("front", ["grpc", "http", "http-stream"])
async def test_clients_that_leave_while_queued_or_transferring_leave_nothing(tiny, front):
    async with cluster_of(tiny, kv_blocks=8) as cluster:
        decode = cluster.hosts["decode-0"]
        held = HeldRead(decode)

        def ask(prompt):
            if front == "grpc":
                return cluster.same(prompt)
            body = {"prompt": prompt, "stream": front == "http-stream"}
            return cluster.front.http.post("/v1/completions", json=body)

        clients = [asyncio.create_task(ask(random_prompt(100, i))) for i in range(3)]
        await held.began.wait()
        await until(lambda: decode.engine.waiting == 2)
        for client in clients:
            client.cancel()
        await until(lambda: decode.engine.running + decode.engine.waiting == 0)
        held.go.set()
        await cluster.idle()
        assert decode.engine.counters["step_tokens"] == 0
        await cluster.clean()
