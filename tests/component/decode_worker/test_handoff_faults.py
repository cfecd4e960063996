"""Hand-offs that go wrong, by a wrapped transport or a stopped worker."""

import asyncio

import pytest

from support.checkpoints import assert_greedy
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until


class HeldRead:
    """Holds the next read back until `go` is set, then lets its bytes land."""

    def __init__(self, host):
        self.began, self.go, self.landed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._transport, self._read = host.transfers.transport, host.transfers.transport.read
        host.transfers.transport.read = self.read

    async def read(self, *arguments):
        self._transport.read = self._read
        self.began.set()
        await self.go.wait()
        await self._read(*arguments)
        self.landed.set()


async def test_a_read_that_times_out_is_left_its_blocks_and_the_request_moves_on(tiny):
    async with cluster_of(tiny, []) as cluster:
        await cluster.add_worker("prefill-0", peer_timeout_s=1)
        await cluster.add_worker("decode-0", peer_timeout_s=1)
        cluster.front = await cluster.add_router()
        decode = cluster.workers["decode-0"]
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
        held = HeldRead(cluster.workers["decode-0"])
        request = asyncio.create_task(cluster.same(random_prompt(49, 0)))
        await held.began.wait()
        await cluster.same(random_prompt(127, 1), 1, source)  # overwrites the whole source pool
        held.go.set()
        assert "the lease expired" in (await request).route.reason
        assert held.landed.is_set()
        await cluster.clean()


async def test_a_lease_whose_cached_blocks_have_just_gone_fails_at_once(tiny, monkeypatch):
    async with cluster_of(tiny) as cluster:
        monkeypatch.setattr(cluster.workers["prefill-0"].engine, "is_cached", lambda _: True)
        assert "the blocks were evicted" in (await cluster.same(random_prompt(49, 0))).route.reason
        monkeypatch.undo()
        await cluster.clean()


async def test_a_long_prompt_is_hashed_beside_the_loop_to_the_same_blocks(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.prefill_worker.service._INLINE_TOKENS", 16)
    async with cluster_of(tiny) as cluster:
        assert (await cluster.same(random_prompt(49, 0))).route.transferred_tokens == 48
        await cluster.clean()


async def test_a_stream_whose_worker_stops_goes_on_elsewhere(tiny):
    async with cluster_of(tiny) as cluster:
        prompt, decode = random_prompt(40, 0), cluster.workers["decode-0"]
        brake = Brake(decode, after_steps=5)
        stream = cluster.front.client.stream(prompt, max_tokens=60, **GREEDY)
        chunks = [await anext(stream)]
        stopping = asyncio.create_task(cluster.stop_worker("decode-0"))
        await until(lambda: len(cluster.front.router.registry.connections) == 1)
        brake.release()
        await stopping
        chunks += [chunk async for chunk in stream]
        tokens = [token for chunk in chunks for token in chunk.token_ids]
        assert len(tokens) == 60
        assert_greedy(tiny, prompt, tokens)
        assert chunks[-1].route.decode_worker == "prefill-0"
        assert "resumed after decode-0 was lost" in chunks[-1].route.reason


@pytest.mark.parametrize("front", ["grpc", "http", "http-stream"])
async def test_clients_that_leave_while_queued_or_transferring_leave_nothing(tiny, front):
    async with cluster_of(tiny, kv_blocks=8) as cluster:
        decode = cluster.workers["decode-0"]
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
