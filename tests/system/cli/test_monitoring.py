import asyncio
import contextlib
import http.server
import json
import os
import pty
import re
import signal
import subprocess
import threading

import pytest
from rich.console import Console
from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.rpc.network import check_port
from splitserve.tools.monitor.finding import Goals
from splitserve.tools.monitor.screen import frame
from support.certificates import write_certificates
from support.clusters import Brake, cluster_of
from support.processes import COMMAND, Server
from support.waiting import until
from support.watching import ask, slow_steps, steady_load, watch


def invoke(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)


def url_of(cluster):
    return str(cluster.front.http.base_url)


def render(window, height=None):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(frame(window, Goals("router", tpot_slo_ms=5), height))
    return captured.get()


async def test_diagnose_says_by_its_status_whether_it_found_anything(tiny):
    async with cluster_of(tiny, ["colocated-0"], tpot_slo_ms=5) as cluster:
        command = ["diagnose", "--url", url_of(cluster), "--interval-s"]
        idle = await asyncio.to_thread(invoke, *command, 0.1)
        assert idle.exit_code == 0 and "idle" in idle.stdout and "No findings" in idle.stdout

        slow_steps(cluster, "colocated-0", 0.03)
        async with steady_load(cluster, 1, prompt_tokens=4):
            slow = await asyncio.to_thread(invoke, *command, 1.5, "--json")
            text = await asyncio.to_thread(invoke, *command, 1.5)
            slos = ["--tpot-slo-ms", 60_000, "--ttft-slo-ms", 60_000]
            lenient = await asyncio.to_thread(invoke, *command, 1, *slos)
        report = json.loads(slow.stdout)
        assert (slow.exit_code, text.exit_code, lenient.exit_code) == (1, 1, 0)
        assert report["version"] == 1 and report["findings"][0]["symptom"] == "high_tpot"
        assert "the SLO is 5 ms" in text.stdout and "Next: " in text.stdout

        await cluster.stop_worker("colocated-0")
        await until(lambda: not cluster.front.router.registry.connections)
        gone = await asyncio.to_thread(invoke, *command, 0.1)
        assert gone.exit_code == 1 and "No worker is ready" in gone.stdout


async def test_both_speak_tls(tiny, tmp_path):
    ca, cert, key = write_certificates(tmp_path)
    async with cluster_of(tiny, ["colocated-0"], ssl_certfile=cert, ssl_keyfile=key) as cluster:
        flags = ["--url", url_of(cluster).replace("http:", "https:"), "--interval-s", 0.01]
        refused = await asyncio.to_thread(invoke, "diagnose", *flags)
        assert refused.exit_code == 2 and "--ca-certs" in refused.stderr
        for command in (["diagnose"], ["top", "--once"]):
            result = await asyncio.to_thread(invoke, *command, *flags, "--ca-certs", ca)
            assert result.exit_code == 0 and "idle" in result.stdout


def test_what_is_not_a_router_is_an_error():
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>a page</html>")

    closed = invoke("diagnose", "--url", f"127.0.0.1:{check_port('127.0.0.1', 0, '')}")
    assert closed.exit_code == 2 and "no router answers" in closed.stderr
    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        other = invoke("diagnose", "--url", f"127.0.0.1:{server.server_port}")
        server.shutdown()
    assert other.exit_code == 2 and "not a splitserve router" in other.stderr


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf"])
def test_times_must_be_positive(value):
    for command, flag in (("top", "--window-s"), ("diagnose", "--ttft-slo-ms")):
        result = invoke(command, f"{flag}={value}")
        assert result.exit_code == 2 and flag in result.stderr


async def test_a_frame_names_the_bottleneck_and_fits_its_terminal(tiny):
    workers = ["prefill-0", "decode-0", "decode-1"]
    settings = {"max_num_seqs": 1, "ttft_slo_ms": 600_000, "routing_policy": "round_robin"}
    async with cluster_of(tiny, workers, **settings) as cluster:
        for name in workers[1:]:
            slow_steps(cluster, name, 0.02)
        window = await watch(cluster, ask(cluster, 6, 4, 20))
        text = render(window)
        assert "Bottleneck: decode" in text and "hit rate 0%" in text
        assert re.search(r"TTFT .* 600,000.0 +met", text) and re.search(r"TPOT .* missed", text)
        assert re.search(r"decode +2/2 ready", text) and all(name in text for name in workers)
        assert len(render(window, 17).splitlines()) <= 17 and "and 2 more" in render(window, 17)

        brake = Brake(cluster.workers["prefill-0"], after_steps=0)
        asking = asyncio.ensure_future(ask(cluster, 2, 100, 1))
        connection = cluster.front.router.registry.connections[cluster.addresses["prefill-0"]]
        await until(lambda: connection.report.running == connection.report.waiting == 1)
        flags = ["--url", url_of(cluster), "--once", "--interval-s", 0.1]
        result = await asyncio.to_thread(invoke, "top", *flags)
        brake.release()
        await asking
        assert "Bottleneck: prefill" in result.stdout and "\x1b" not in result.stdout
        assert re.search(r"prefill-0 +ready +1 +1 ", result.stdout)


async def test_top_outlives_its_router_on_a_terminal_and_off_one(tiny):
    def on_screen():
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(outer, 1 << 20))
        return screen.decode(errors="replace")

    async def both_show(pattern):
        await until(lambda: all(re.search(pattern, t, re.S) for t in (on_screen(), piped.output)))

    async with cluster_of(tiny, ["colocated-0"]) as cluster, contextlib.AsyncExitStack() as stack:
        arguments = ["top", "--url", url_of(cluster), "--interval-s", "0.2"]
        piped, screen = stack.enter_context(Server(*arguments)), bytearray()
        outer, inner = pty.openpty()
        for end in (outer, inner):
            stack.callback(os.close, end)
        os.set_blocking(outer, False)
        environment = os.environ | {"TERM": "xterm"}
        live = await asyncio.to_thread(
            subprocess.Popen, [*COMMAND, *arguments], stdout=inner, env=environment
        )
        stack.callback(live.wait)
        stack.callback(live.kill)
        await both_show("colocated-0")
        await cluster.front.stop()
        await both_show("Trying again")
        await cluster.add_router(http_port=cluster.front.http.base_url.port)
        await both_show("Trying again.*colocated-0")
        live.send_signal(signal.SIGINT)
        await until(lambda: on_screen() and live.poll() is not None)
        assert live.returncode == 0 and "\x1b[?1049l" in on_screen()  # the screen is given back
        assert "\x1b" not in piped.output
