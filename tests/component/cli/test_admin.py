"""How the commands reach a router over HTTP."""

import http.server
import json
import os
import socket
import threading

import pytest

from splitserve.cli.admin import NoRouterError, ask_router
from splitserve.core.errors import UnavailableError
from splitserve.rpc.network import check_port


class Mirror(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(302 if self.path == "/moved" else 200)
        self.send_header("location", "/")
        self.end_headers()
        seen = {"path": self.path, "authorization": self.headers["authorization"]}
        self.wfile.write(json.dumps(seen).encode())


@pytest.fixture
def port(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_proxy_is_used_except_for_loopback_and_no_proxy(port, monkeypatch, variable):
    """The mirror is the proxy too, and a proxy is asked for a whole URL."""
    url = f"http://127.0.0.1:{port}"
    monkeypatch.setenv(variable, f"127.0.0.1:{port}")
    assert ask_router(url, "", "GET", "/a")["path"] == "/a"
    monkeypatch.setattr("splitserve.cli.admin.is_loopback", lambda host: False)
    assert ask_router(url, "key", "GET", "/a") == {
        "path": f"{url}/a",
        "authorization": "Bearer key",
    }
    for exempt in ("127.0.0.1", "other, *", "http://127.0.0.1", url):
        monkeypatch.setenv("no_proxy", exempt)
        assert ask_router(url, "", "GET", "/a")["path"] == "/a"


def test_a_proxy_that_refuses_does_not_get_its_password_printed(port, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:sesame@127.0.0.1:{port}")
    monkeypatch.setattr("splitserve.cli.admin.is_loopback", lambda host: False)
    with pytest.raises(UnavailableError, match="501") as raised:
        ask_router(f"https://127.0.0.1:{port}", "", "GET", "/")
    assert "sesame" not in str(raised.value)


def test_a_redirect_is_not_followed(port):
    with pytest.raises(NoRouterError, match="is not a splitserve router"):
        ask_router(f"127.0.0.1:{port}", "", "GET", "/moved")


def test_an_absent_router_is_told_from_a_silent_one():
    with pytest.raises(NoRouterError, match=r"no router answers HTTP at .*Connection refused"):
        ask_router(f"127.0.0.1:{check_port('127.0.0.1', 0, '')}", "", "GET", "/")
    with pytest.raises(NoRouterError, match="no router answers HTTP at"):
        ask_router("127.0.0.1:port", "", "GET", "/")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(UnavailableError, match=r"no reply from .*: timed out") as raised:
            ask_router(address, "", "GET", "/", timeout_s=0.05)
    assert not isinstance(raised.value, NoRouterError)
