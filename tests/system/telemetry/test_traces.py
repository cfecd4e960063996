"""Traces, as a collector receives them."""

import asyncio
import collections
import contextlib
import socket
import subprocess
import sys

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from splitserve.client.messages import generate_request
from splitserve.rpc.tls import open_channel
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.clusters import GREEDY, cluster_of, random_prompt
from support.real_clusters import real_cluster

TRACE, PARENT = "ab" * 16, "cd" * 8
SAMPLED = f"00-{TRACE}-{PARENT}-01"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.senders, self.received = [], {}, b""

    async def Export(self, request, context):
        self.received += request.SerializeToString()
        for sent in request.resource_spans:
            for span in (span for scope in sent.scope_spans for span in scope.spans):
                self.spans.append(span)
                self.senders[span.span_id] = attributes(sent.resource)
        return trace_service_pb2.ExportTraceServiceResponse()

    def paths(self):
        """How many spans there are at each place in the tree."""
        by_id = {span.span_id: span for span in self.spans}

        def path(span):
            parent = by_id.get(span.parent_span_id)
            return f"{path(parent)}/{span.name}" if parent else span.name

        return collections.Counter(map(path, self.spans))


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


@pytest.fixture
async def collector():
    server, collector = grpc.aio.server(), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield collector
    await server.stop(None)


@pytest.fixture
def unhurried_flush(monkeypatch):
    monkeypatch.setattr("splitserve.telemetry.tracing._FLUSH_S", 30)


async def drain(*parts):
    for part in parts:
        part.process.terminate()
    assert await asyncio.gather(*(part.exit_code() for part in parts)) == [0] * len(parts)


async def test_a_hand_off_continues_its_clients_trace_and_a_drain_sends_it(tiny, collector):
    never = {"OTEL_BSP_SCHEDULE_DELAY": "3600000"}
    async with real_cluster(tiny, environment=never, otlp_traces_endpoint=collector.url) as cluster:
        body = {"prompt": "confidential words " * 4, "max_tokens": 30} | GREEDY
        headers = {"traceparent": SAMPLED}
        reply = (
            await cluster.router.http.post("/v1/completions", json=body, headers=headers)
        ).json()
        assert not collector.spans
        for part in (cluster.router, *cluster.living):
            await drain(part)
    assert collector.paths() == {
        "request": 1,
        "request/decode": 1,
        "request/decode/pull": 1,
        "request/decode/pull/prefill": 1,
        "request/decode/pull/transfer": cluster["decode-0"].levers.reads_ended,
    }
    spans = {span.name: span for span in collector.spans}
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert spans["request"].parent_span_id.hex() == PARENT
    assert attributes(spans["request"])["splitserve.route.prefill_worker"] == "prefill-0"
    for name in ("request", "decode", "prefill"):
        assert attributes(spans[name])["splitserve.request_id"] == reply["id"]
    assert collector.senders[spans["request"].span_id]["service.name"] == "splitserve-router"
    assert collector.senders[spans["prefill"].span_id]["service.instance.id"] == "prefill-0"
    assert b"confidential" not in collector.received


async def test_the_routers_sampler_decides_and_beams_have_no_span_a_token(
    tiny, collector, monkeypatch, unhurried_flush
):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    async with cluster_of(tiny, ["colocated-0"], otlp_traces_endpoint=collector.url) as cluster:
        sampling = {"max_tokens": 8, "n": 2, "use_beam_search": True} | GREEDY
        request = generate_request(random_prompt(20, 0), sampling)
        async with open_channel(grpc.aio, cluster.front.address, False) as channel:
            for parent in ("", "nonsense", SAMPLED[:-1] + "0", SAMPLED):
                call = InferenceStub(channel).Generate(request, metadata=[("traceparent", parent)])
                assert [response async for response in call]
    assert collector.paths() == {"request": 1, "request/decode": 1}
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}


async def test_each_request_begins_a_trace_and_a_failed_pull_is_marked(
    tiny, collector, unhurried_flush
):
    async with cluster_of(tiny, otlp_traces_endpoint=collector.url) as cluster:
        await cluster.same(random_prompt(40, 0))
        cluster.workers["prefill-0"].info.boot_id = "another"
        await cluster.same(random_prompt(40, 1))
    assert len({span.trace_id for span in collector.spans}) == 2
    assert sorted(span.name for span in collector.spans if span.status.code) == ["prefill", "pull"]


@pytest.mark.parametrize("is_mute", [False, True], ids=["absent", "mute"])
async def test_a_dead_collector_fails_no_request_and_holds_up_no_exit(tiny, is_mute):
    patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "3600", "OTEL_BSP_SCHEDULE_DELAY": "10"}
    with contextlib.closing(socket.socket()) as dead:
        dead.bind(("127.0.0.1", 0))
        if is_mute:
            dead.listen()
        settings = {"otlp_traces_endpoint": f"http://127.0.0.1:{dead.getsockname()[1]}"}
        async with real_cluster(tiny, ["colocated-0"], environment=patient, **settings) as cluster:
            for seed in range(5):
                await cluster.same(random_prompt(20, seed))
            await drain(cluster.router, *cluster.living)


def test_without_an_endpoint_no_tracing_code_is_imported():
    """redis-py imports OpenTelemetry's metrics of its own accord."""
    program = (
        "import sys, splitserve.router.server as s, splitserve.router.telemetry.reporter as r;"
        "r.Reporter(s.Config(), None, None);"
        "assert not {'opentelemetry.sdk.trace', 'opentelemetry.exporter'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
