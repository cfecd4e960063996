"""The ports, the limits and the log that a router's processes share."""

import asyncio
import socket

import pytest

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.launch.router.parent import router_parent
from splitserve.launch.router.process import relay_lines
from splitserve.rpc.network import check_port, listen, reserved_port

HOST = "127.0.0.1"


def assert_busy(port):
    for take in (check_port, lambda *where: reserved_port(*where).__enter__()):
        with pytest.raises(StartupError, match="address already in use; change --host or --port"):
            take(HOST, port, "--port")


def test_no_other_router_gets_the_port_whether_a_process_listens_or_none():
    with reserved_port(HOST, 0, "") as port:
        assert_busy(port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))
        with listen(HOST, port, "", is_shared=True), listen(HOST, port, "", is_shared=True):
            assert_busy(port)
        assert_busy(port)
    with listen(HOST, port, ""):
        assert_busy(port)


def test_a_router_starts_again_on_the_port_of_connections_that_it_has_just_closed():
    port = 0
    for _ in range(2):
        with (
            reserved_port(HOST, port, "") as port,
            listen(HOST, port, "", is_shared=True) as listener,
            socket.create_connection((HOST, port)) as client,
        ):
            listener.accept()[0].close()
            assert client.recv(1) == b""
    assert check_port(HOST, port, "") == port


def test_each_process_gets_its_share_of_the_connections():
    config = Config(http_port=0, grpc_port=0, max_connections=100)
    with router_parent(config, 4) as parent:
        assert parent.config.max_connections == 25


async def test_long_lines_of_two_processes_do_not_mix(capfd):
    pairs = [socket.socketpair() for _ in "ab"]
    relays = asyncio.gather(*(relay_lines(ours) for ours, _ in pairs))
    for _ in range(3):
        for letter, (_, theirs) in zip(b"ab", pairs, strict=True):
            theirs.sendall(bytes([letter]) * 5000)
            await asyncio.sleep(0.01)
    pairs[0][1].sendall(b"\nlast words")
    for _, theirs in pairs:
        theirs.close()
    await relays
    for ours, _ in pairs:
        ours.close()
    assert sorted(capfd.readouterr().err.splitlines()) == ["a" * 15000, "b" * 15000, "last words"]
