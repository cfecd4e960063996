"""The clients go on by themselves when a call breaks."""

import asyncio
import contextlib

import grpc
import pytest

from splitserve.client import AsyncClient, Client, SplitserveError, UnavailableError
from splitserve.client.messages import generate_request
from splitserve.core.outputs import join_chunks
from splitserve.rpc.tls import open_channel
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.clusters import Brake, cluster_of, samples
from support.proxy import Proxy
from support.waiting import until

PROMPT = [5, 6, 7]
ASK = {"n": 2, "seed": 1, "max_tokens": 12, "logprobs": True, "ignore_eos": True}


@contextlib.asynccontextmanager
async def two_routers(tiny, steps=4, key=None, **settings):
    """`proxy` leads to `front`. The worker stops after so many steps, until `release`."""
    async with cluster_of(tiny, ["colocated-0"], cluster_secret="s" * 32, **settings) as cluster:
        cluster.other, cluster.proxy = await cluster.add_router(), await proxy_to(cluster)
        async with AsyncClient(cluster.other.address, api_key=key) as client:
            cluster.expected = await client.generate(PROMPT, **ASK)
        await cluster.idle()
        cluster.release = Brake(cluster.workers["colocated-0"], steps).release
        cluster.stack.callback(cluster.release)
        yield cluster
        await cluster.idle()


async def proxy_to(cluster):
    proxy = await Proxy.to_port(cluster.front.address)
    cluster.stack.push_async_callback(proxy.close)
    return proxy


async def begin(client, **options):
    """Gives the chunks so far, and the task that reads the rest."""
    chunks = []

    async def read():
        if isinstance(client, Client):
            return await asyncio.to_thread(chunks.extend, client.stream(PROMPT, **ASK, **options))
        async for chunk in client.stream(PROMPT, **ASK, **options):
            chunks.append(chunk)

    reading = asyncio.create_task(read())
    await until(lambda: chunks)
    return chunks, reading


async def open_client(cluster, kind, address, **options):
    if kind is Client:
        return cluster.stack.enter_context(Client(address, **options))
    return await cluster.stack.enter_async_context(AsyncClient(address, **options))


def assert_same(cluster, chunks):
    reply, expected = join_chunks(chunks), cluster.expected
    assert reply.choices == expected.choices
    assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [3 + 2 * 12]


@pytest.mark.parametrize("kind", [Client, AsyncClient])
@pytest.mark.parametrize("cut", ["holding", "resetting"])
async def test_a_stream_goes_on_at_the_next_router(tiny, kind, cut):
    async with two_routers(tiny) as cluster:
        address = f"{cluster.proxy.address}, {cluster.other.address}"
        client = await open_client(cluster, kind, address, keepalive_s=0.25)
        chunks, reading = await begin(client)
        with getattr(cluster.proxy, cut)():
            await until(lambda: client.address == cluster.other.address)
            cluster.release()
            await reading
        assert_same(cluster, chunks)
        assert len(client._routers._open) == 1


async def test_one_address_serves_while_the_router_behind_it_is_replaced(tiny):
    async with two_routers(tiny) as cluster:
        client = await open_client(cluster, AsyncClient, cluster.proxy.address)
        chunks, reading = await begin(client)
        await cluster.front.stop()
        await until(lambda: client._routers._turn > 3)  # nothing is behind it for a while
        cluster.proxy.target = cluster.other.address
        cluster.release()
        await reading
        assert_same(cluster, chunks)


async def test_a_request_that_had_no_chunk_yet_is_sent_afresh(tiny):
    async with two_routers(tiny, steps=0) as cluster:
        client = await open_client(cluster, AsyncClient, cluster.proxy.address)
        asking = asyncio.create_task(client.generate(PROMPT, **ASK))
        await until(lambda: cluster.workers["colocated-0"].engine._listeners)
        with cluster.proxy.resetting():
            await until(lambda: client._routers._turn > 3)
        cluster.release()
        assert (await asking).choices == cluster.expected.choices


async def test_a_router_with_no_worker_passes_on_its_streams_and_new_requests(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.routing.dispatch._WORKER_WAIT_S", 0.2)
    async with two_routers(tiny) as cluster:
        to_worker = await Proxy.to_port(cluster.addresses["colocated-0"])
        cluster.stack.push_async_callback(to_worker.close)
        cluster.addresses["colocated-0"] = to_worker.address
        addresses = [(await cluster.add_router()).address, cluster.other.address]
        client = await open_client(cluster, AsyncClient, addresses)
        chunks, reading = await begin(client)
        with to_worker.resetting():
            await until(lambda: client.address == cluster.other.address)
            cluster.release()
            await reading
            assert_same(cluster, chunks)
            fresh = await open_client(cluster, AsyncClient, addresses)
            assert (await fresh.generate(PROMPT, **ASK)).choices == cluster.expected.choices
            fresh = await open_client(cluster, AsyncClient, addresses)
            assert await fresh.detokenize(PROMPT) == await client.detokenize(PROMPT)


async def test_a_resume_waits_while_the_broken_call_still_fills_its_quota(tiny):
    tenants = {"small": {"api_keys": ["key"], "max_requests": 2}}
    async with two_routers(tiny, key="key", tenants=tenants) as cluster:
        addresses = [cluster.proxy.address, cluster.front.address]
        client = await open_client(cluster, AsyncClient, addresses, api_key="key", keepalive_s=0.25)
        chunks, reading = await begin(client)
        with cluster.proxy.holding():
            await until(lambda: samples(cluster.front, "refusals_total"))
        cluster.release()
        await reading
        assert_same(cluster, chunks)


async def test_a_call_that_was_given_up_and_arrives_late_does_not_end_the_stream(tiny):
    async with two_routers(tiny) as cluster:
        client = await open_client(cluster, AsyncClient, cluster.other.address)
        chunks, reading = await begin(client)
        token = chunks[0].resume_token
        request = generate_request(PROMPT, ASK | {"resume_token": token})
        async with open_channel(grpc.aio, cluster.front.address, False) as channel:
            late = InferenceStub(channel).Generate(request)
            await until(lambda: client._routers._turn or reading.done())
            late.cancel()
        cluster.release()
        await reading
        assert_same(cluster, chunks)


async def test_a_program_goes_on_from_a_token_that_it_saved(tiny):
    async with two_routers(tiny) as cluster:
        async with contextlib.aclosing(cluster.front.client.stream(PROMPT, **ASK)) as stream:
            chunks = [await anext(stream)]
        cluster.release()
        rest = cluster.other.client.stream(PROMPT, resume_token=chunks[-1].resume_token, **ASK)
        assert_same(cluster, chunks + [chunk async for chunk in rest])


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_patience_a_deadline_or_closing_the_client_ends_the_tries(tiny, kind):
    async with two_routers(tiny, steps=10**6) as cluster:
        cases = [
            ({"resume_timeout_s": 0.3}, {}, UnavailableError, "unavailable"),
            ({}, {"timeout_s": 2}, TimeoutError, "timeout_s"),
            ({}, {}, SplitserveError, "closed"),
        ]
        for settings, options, error, words in cases:
            client = await open_client(cluster, kind, cluster.proxy.address, **settings)
            brake = Brake(cluster.workers["colocated-0"], after_steps=2)
            _, reading = await begin(client, **options)
            with cluster.proxy.resetting(), pytest.raises(error, match=words):
                if words == "closed":
                    await until(lambda client=client: client._routers._turn > 4)
                    client.close() if kind is Client else await client.close()
                await reading
            brake.release()
            await cluster.idle()
