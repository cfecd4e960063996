"""A router of two processes is one router to its clients and its operator."""

import asyncio
import contextlib
import json
import signal
import socket
import types

import grpc
import httpx
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitserve.loadtest.load.recording import read_recording
from splitserve.tools.monitor.reading import parse_reading
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.processes import FREE_PORTS, run, still_running
from support.traffic import Router
from support.waiting import until

PROMPT = random_prompt(70, 0)
LONG = {"max_tokens": 40, "allowed_token_ids": list(range(70, 90))}  # each is a whole character
OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]


class Pod:
    def __init__(self, router, stack):
        self.router, self._stack = router, stack
        self.parent = psutil.Process(router.process.pid)
        self.ports = [int(each.rpartition(":")[2]) for each in (router.url, router.address)]

    def sockets(self, status, port):
        """By process, the peers' ports of its sockets in that state."""
        found = {}
        for process in self.parent.children():
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in process.net_connections("tcp"):
                    if each.status == status and each.laddr.port == port:
                        found.setdefault(process, set()).add(each.raddr and each.raddr.port)
        return found

    def listening(self):
        http, rpc = (set(self.sockets(psutil.CONN_LISTEN, port)) for port in self.ports)
        return http & rpc

    async def clients(self):
        """An HTTP client of each process, found by connecting until the kernel has picked both."""
        clients = {}

        async def has_both():
            client = httpx.AsyncClient(
                base_url=self.router.url,
                timeout=60,
                verify=False,
                limits=httpx.Limits(keepalive_expiry=None),
            )
            reply = await (await self._stack.enter_async_context(client)).get("/readyz")
            _, own_port = reply.extensions["network_stream"].get_extra_info("client_addr")
            for process, ports in self.sockets(psutil.CONN_ESTABLISHED, self.ports[0]).items():
                if own_port in ports and reply.is_success:
                    clients[process] = client
            return len(clients) == 2

        await until(has_both)
        return clients


@contextlib.asynccontextmanager
async def pod_of(cluster, redis_server, *flags):
    workers = "--worker-addresses", ",".join(cluster.addresses.values())
    flags = *workers, "--redis-url", redis_server.url, *flags
    async with contextlib.AsyncExitStack() as stack:
        router = stack.enter_context(Router(cluster.config.model, *flags, processes=2))
        await asyncio.to_thread(router.wait_until_up)
        yield Pod(router, stack)


async def complete(client, **fields):
    body = {"prompt": PROMPT, "max_tokens": 3} | GREEDY | fields
    return (await client.post("/v1/completions", json=body)).raise_for_status().json()


async def stream(client, headers=None):
    """Each event's text and id."""
    body = {"prompt": PROMPT, "stream": True} | GREEDY | LONG
    async with client.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
        text = ""
        async for line in reply.raise_for_status().aiter_lines():
            if line.startswith("data: {"):
                text = "".join(each["text"] for each in json.loads(line[6:])["choices"])
            elif line.startswith("id: "):
                yield text, line[4:]
                text = ""


async def read(client):
    text = (await client.get("/metrics")).raise_for_status().text
    series = [line.rpartition(" ")[0] for line in text.splitlines() if not line.startswith("#")]
    assert len(series) == len(set(series))
    return parse_reading(text)


async def grpc_health(pod):
    async with grpc.aio.insecure_channel(pod.router.address, OWN_CONNECTION) as channel:
        reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        holders = pod.sockets(psutil.CONN_ESTABLISHED, pod.ports[1])
    return types.SimpleNamespace(is_serving=reply.status == reply.SERVING, holders=set(holders))


async def test_its_processes_share_the_work_and_are_replaced_and_drained(
    tiny, redis_server, tmp_path
):
    trace = tmp_path / "trace.jsonl"
    flags = "--record-trace", trace, "--log-format", "json", "--ttft-slo-ms", 60_000
    async with (
        cluster_of(tiny, ["colocated-0"]) as cluster,
        pod_of(cluster, redis_server, *flags) as pod,
    ):
        clients = await pod.clients()
        (victim, first), (survivor, second) = sorted(clients.items(), key=lambda c: c[0].pid)
        reached = set()

        async def grpc_reaches_both():
            health = await grpc_health(pod)
            reached.update(health.holders if health.is_serving else ())
            return reached == set(clients)

        await until(grpc_reaches_both)
        for client in (first, second, second):
            await complete(client)
        before = await read(first)
        for reading in (before, await read(second)):
            assert reading.boot_id == before.boot_id and list(reading.workers) == ["colocated-0"]
            assert reading.router.total("requests_total") == 3
            assert reading.router.total("ttft_seconds_count") == 3
            assert reading.router.total("slo_seconds") == 60
            assert reading.router.by("event_loop_seconds_total", "process").keys() == {"0", "1"}

        victim.kill()
        await until(lambda: "replacing router process 0" in pod.router.output)
        for _ in range(8):  # each on a new connection
            assert (await grpc_health(pod)).is_serving
            await pod.router.same()
        await until(lambda: len(pod.listening()) == 2)
        clients = await pod.clients()
        assert survivor in clients
        for client in clients.values():
            await complete(client)
        after = await read(second)
        assert after.boot_id == before.boot_id and after.router.total("requests_total") == 13
        assert list(after.workers) == ["colocated-0"]

        brake = Brake(cluster.workers["colocated-0"], after_steps=0)
        last = [asyncio.create_task(complete(client)) for client in clients.values()]
        watcher = (await pod.clients())[survivor]

        async def both_are_open():
            return (await read(watcher)).router.total("active_requests") == 2

        await until(both_are_open)
        family = pod.router.family()
        pod.parent.terminate()
        await until(lambda: not pod.listening())
        brake.release()
        assert [r["usage"]["completion_tokens"] for r in await asyncio.gather(*last)] == [3, 3]
        await until(lambda: pod.router.process.poll() is not None)
        assert pod.router.process.returncode == 0 and not still_running(family)
        lines = [x for x in pod.router.output.splitlines() if not x.startswith("gRPC on port")]

    assert [json.loads(line)["message"] for line in lines].count("request ended") == 15
    recorded = trace.read_text().splitlines()
    assert sum("splitserve_trace" in line for line in recorded) == 1
    ids = [r.block_ids for r in read_recording(recorded) if r.prompt_tokens == len(PROMPT)]
    assert len(ids) == 7 and len(set(ids)) == 1


async def test_a_hung_process_is_killed_its_stream_resumes_and_none_outlives_the_parent(
    tiny, redis_server
):
    async with (
        cluster_of(tiny, ["colocated-0"]) as cluster,
        pod_of(cluster, redis_server, "--liveness-timeout-s", 2) as pod,
    ):
        (hung, first), (other, second) = sorted(
            (await pod.clients()).items(), key=lambda pair: pair[0].pid
        )
        whole = await complete(second, **LONG)
        brake, events = Brake(cluster.workers["colocated-0"], after_steps=6), []
        with pytest.raises(httpx.TransportError):
            async for event in stream(first):
                events.append(event)
                if len(events) == 1:
                    hung.suspend()
                    assert list((await read(second)).workers) == ["colocated-0"]
        brake.release()
        async with httpx.AsyncClient(base_url=pod.router.url, timeout=60, verify=False) as new:
            events += [event async for event in stream(new, {"last-event-id": events[-1][1]})]
        assert "".join(text for text, _ in events) == whole["choices"][0]["text"]
        assert "killing router process 0" in pod.router.output and still_running([other])

        await until(lambda: len(pod.parent.children()) == 2 and hung not in pod.parent.children())
        family = pod.router.family()
        pod.parent.kill()
        await until(lambda: not still_running(family))


async def test_with_no_worker_it_is_live_but_not_ready_until_ctrl_c(tiny, redis_server):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        absent = {"worker": f"127.0.0.1:{nobody.getsockname()[1]}"}
        cluster = types.SimpleNamespace(addresses=absent, config=types.SimpleNamespace(model=tiny))
        async with pod_of(cluster, redis_server) as pod, httpx.AsyncClient(verify=False) as http:
            assert (await http.get(f"{pod.router.url}/healthz")).status_code == 200
            assert (await http.get(f"{pod.router.url}/readyz")).status_code == 503
            assert not (await grpc_health(pod)).is_serving
            family = pod.router.family()
            pod.parent.send_signal(signal.SIGINT)
            await until(lambda: pod.router.process.poll() is not None)
            assert pod.router.process.returncode == 0 and not still_running(family)
            assert pod.router.output.count("gRPC on port") == 1
            assert "Traceback" not in pod.router.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "api_server_count is 2, and without Redis"),
        (["--redis-url", "unix:///none"], "model '/none' is not a folder"),
    ],
)
def test_an_error_at_the_start_is_printed_once(flags, message):
    done = run("router", "--model", "/none", "--api-server-count", 2, *FREE_PORTS, *flags)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith(f"error: {message}")
