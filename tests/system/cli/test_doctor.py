import asyncio
import http.server
import json
import shutil
import ssl
import subprocess
import threading

import pytest
from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.cli.admin import NoRouterError, ask_router
from splitserve.cli.doctor import table
from splitserve.core.errors import UnavailableError
from splitserve.rpc.network import check_port
from support.clusters import cluster_of
from support.machines import fake_machine
from support.processes import run


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments], catch_exceptions=False)


def test_with_no_router_it_checks_the_machine_alone(redis_server, monkeypatch, tmp_path):
    port = check_port("127.0.0.1", 0, "")
    monkeypatch.setenv("SPLITSERVE_HTTP_PORT", str(port))
    result = run("doctor", "--redis-url", redis_server.url)
    assert result.returncode == 0 and not result.stderr
    names = [line.split()[3] for line in result.stdout.splitlines()[:-1]]
    assert names == ["gpu", "rdma", "memlock", "shm", "redis", "router"]
    assert "this machine alone" in result.stdout

    fake_machine(monkeypatch, tmp_path, state=None)
    closed = f"127.0.0.1:{port}"
    for flags in (["--url", closed], ["--require-rdma"], ["--redis-url", f"redis://:pw9@{closed}"]):
        result = doctor(*flags)
        assert result.exit_code == 1 and "1 fail" in result.output and "pw9" not in result.output


async def test_it_asks_a_router_with_the_admin_token(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.admission.keys.is_loopback", lambda _: False)
    async with cluster_of(tiny, admin_token="sesame") as cluster:
        monkeypatch.setenv("SPLITSERVE_HTTP_PORT", str(cluster.front.http.base_url.port))
        refused = await asyncio.to_thread(doctor)
        assert refused.exit_code == 1 and "send the admin token" in refused.output
        result = await asyncio.to_thread(doctor, "--admin-token", "sesame", "--json")
        report = json.loads(result.stdout)
        assert result.exit_code == 0 and report["ok"]
        assert "prefill-0 -> decode-0" in [row["subject"] for row in report["checks"]]


def test_thousands_of_pairs_do_not_hide_a_failure():
    rows = [{"subject": "a -> b", "name": "pair", "status": "ok", "detail": "fast"}] * 9899
    text = table([*rows, rows[0] | {"status": "fail", "detail": "broken"}])
    assert len(text.splitlines()) < 20 and "broken" in text and "9,887 more" in text


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_when_the_configuration_has_a_certificate(monkeypatch, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=router -addext"
    options = ["subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    monkeypatch.setenv("SPLITSERVE_SSL_CERTFILE", str(cert))
    monkeypatch.setenv("SPLITSERVE_SSL_KEYFILE", str(key))

    class Echo(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.rfile.read(int(self.headers["content-length"])))

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        assert ask_router(address, "", "POST", "/", {"a": 1}, cert) == {"a": 1}
        with pytest.raises(UnavailableError, match="--ca-certs") as raised:
            ask_router(address, "", "POST", "/", {})
        assert not isinstance(raised.value, NoRouterError)
        server.shutdown()
