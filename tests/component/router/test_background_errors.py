"""An unexpected error ends no background task for good, and harms only the request that met it."""

import asyncio
import logging

import grpc
import pytest

from splitserve.config import Config
from splitserve.core.errors import UnavailableError
from splitserve.decode_worker import service
from splitserve.engine.sequence import Failed, GenerationParams, Sequence, Token
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.directory.runs import Link
from splitserve.router.streams.answer import Answer
from splitserve.router.streams.shadow import Shadow
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry, feed_traffic
from splitserve.rpc.channels import Channels
from splitserve.v1 import controller_pb2 as pb
from splitserve.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server
from splitserve.worker.grammars import Grammars
from splitserve.worker.status import WorkerStatus
from support.clusters import Brake, cluster_of, random_prompt
from support.waiting import until


@pytest.fixture
def fail(monkeypatch):
    """Makes a function raise, by default in its next call only. Gives the list of its calls."""

    def patch(owner, name, when=lambda calls: len(calls) == 1):
        calls, original = [], getattr(owner, name)

        def failing(*arguments, **named):
            calls.append(arguments)
            if when(calls):
                raise ZeroDivisionError("unforeseen")
            return original(*arguments, **named)

        monkeypatch.setattr(owner, name, failing)
        return calls

    return patch


@pytest.mark.parametrize("method", ["_deliver", "_read_report"])
async def test_a_worker_is_used_again_after_an_error_in_its_connection(tiny, fail, caplog, method):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        registry, brake = cluster.front.router.registry, Brake(cluster.workers["colocated-0"], 2)
        (connection,) = registry.connections.values()
        request = asyncio.create_task(cluster.same(random_prompt(9, 0)))
        await until(lambda: connection._receivers)
        fail(WorkerConnection, method, lambda calls: len(calls) <= 2)
        await until(lambda: not connection.alive)
        brake.release()
        await until(lambda: registry.connections, 20)
        await request
        assert "unforeseen" in caplog.text


async def test_an_error_in_one_answer_fails_only_that_one(tiny, fail):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        (connection,) = cluster.front.router.registry.connections.values()
        fail(Answer, "on_tokens", lambda calls: calls[-1][0].request.prompt_ids.tolist() == [1, 2])
        healthy = asyncio.create_task(cluster.same(random_prompt(9, 0), 200))
        await until(lambda: connection._receivers)
        broken = cluster.front.http.post("/v1/completions", json={"prompt": [1, 2]}, timeout=20)
        assert (await broken).status_code == 500
        assert "resumed" not in (await healthy).route.reason and connection.alive
        await cluster.clean()


@pytest.mark.parametrize(
    ("owner", "name"), [(service, "sequence_of"), (service, "_job_start"), (Grammars, "mask")]
)
async def test_a_job_that_meets_an_error_on_its_worker_is_tried_a_few_times(
    tiny, fail, owner, name
):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        (connection,) = cluster.front.router.registry.connections.values()
        ask = {"structured_outputs": {"choice": ["yes"]}, "timeout_s": 20}
        calls = fail(owner, name, lambda calls: len(calls) <= 11)
        with pytest.raises(UnavailableError, match=r"given up.*internal ZeroDivisionError"):
            await cluster.front.client.generate("Go", **ask)
        assert len(calls) == 10
        assert (await cluster.front.client.generate("Go", **ask)).text == "yes"
        assert connection.alive
        await cluster.clean()


async def test_a_job_that_breaks_its_workers_connection_is_tried_a_few_times(tiny, fail):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        calls = fail(service, "sequence_of", lambda calls: calls[-1][0].token_ids == [1, 2])
        fail(service._Session, "give_back", lambda _: True)
        with pytest.raises(UnavailableError, match="given up: colocated-0 was lost"):
            await cluster.front.client.generate([1, 2], timeout_s=20)
        assert len(calls) == 10
        await until(lambda: cluster.front.router.registry.connections)
        await cluster.clean()


async def test_an_error_in_one_listener_costs_the_others_no_token(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        engine, broken, healthy = cluster.workers["colocated-0"].engine, [], []
        brake = Brake(cluster.workers["colocated-0"], after_steps=1)

        def listen(event):
            broken.append(event)
            if len(broken) >= 3:
                raise ZeroDivisionError("unforeseen")

        sequences = [Sequence([i], 1, GenerationParams(max_tokens=6)) for i in range(2)]
        engine.submit(sequences[0], listen)
        engine.submit(sequences[1], healthy.append)
        brake.release()
        await until(lambda: len(healthy) == 6, 10)
        assert [type(event) for event in broken] == [Token, Token, Token, Failed]
        for sequence in sequences:
            engine.release(sequence)
        await cluster.clean()


@pytest.mark.parametrize(("owner", "name"), [(WorkerStatus, "report"), (Shadow, "_pressure")])
async def test_periodic_work_goes_on_after_an_error(tiny, fail, caplog, owner, name):
    async with cluster_of(tiny, ["colocated-0"], canary_mode="shadow", canary_share=0.5):
        calls = fail(owner, name)
        await until(lambda: len(calls) > 2, 20)
        assert "unforeseen" in caplog.text


async def test_a_publisher_starts_afresh_after_an_error(redis_server, fail, caplog):
    fail(Publisher, "_write")
    publisher = Publisher(redis_server.url, "boot")
    publisher.update(0, {b"a" * 32: Link(None, 0)})
    directory = Directory(redis_server.url)
    await until(lambda: directory.holdings([b"a" * 32]), 20)
    await directory.close()
    await publisher.close()
    assert "unforeseen" in caplog.text


class Controller(ControllerServicer):
    observed = 0

    async def Watch(self, request, context):
        yield pb.WatchResponse(members=[pb.Member(id="worker-0")], scaling=pb.Scaling(mode="on"))
        await asyncio.Event().wait()

    async def Observe(self, request, context):
        self.observed += 1
        return pb.ObserveResponse()


async def test_a_router_follows_and_feeds_its_controller_after_errors(tiny, fail, caplog):
    server, controller = grpc.aio.server(), Controller()
    add_ControllerServicer_to_server(controller, server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        registry, placer = (
            WorkerRegistry("", Channels(Config()), 60),
            cluster.front.router.dispatcher.placer,
        )
        fail(registry.channels, "channel", lambda calls: len(calls) <= 2)
        jobs = asyncio.gather(registry.follow(address), feed_traffic(address, registry, placer))
        try:
            await until(lambda: registry.status() and controller.observed, 20)
        finally:
            jobs.cancel()
            await asyncio.wait([jobs])
            await server.stop(None)
    assert len([r for r in caplog.records if r.levelno == logging.ERROR]) == 2
