"""Listening and connecting, with the same limits everywhere."""

import ipaddress
import socket

import grpc

from splitserve.errors import StartupError

MAX_REQUEST_BYTES = 32 * 2**20
# Inside the cluster, messages are bounded by the model's context and the pool's block size.
_UNLIMITED = ("grpc.max_receive_message_length", -1)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def reachable_host(host: str) -> str:
    """Where a process on this machine finds a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def listen(host: str, port: int, setting: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}; change --host or {setting}"
        ) from None


def check_port(host: str, port: int, setting: str) -> int:
    """Refuse a busy port, or pick a free one for 0."""
    with listen(host, port, setting) as probe:
        return int(probe.getsockname()[1])


def grpc_server(
    host: str, port: int, setting: str, client_age_s: float | None = None
) -> tuple[grpc.aio.Server, int]:
    """A public one has a `client_age_s`, after which a connection takes no new calls."""
    limits = [_UNLIMITED]
    if client_age_s:
        limits = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        limits.append(("grpc.max_connection_age_ms", round(client_age_s * 1e3)))
    if port:
        check_port(host, port, setting)  # gRPC would log a page before it raised
    # With SO_REUSEPORT, which is gRPC's default, a second server would silently share the port.
    server = grpc.aio.server(options=[("grpc.so_reuseport", 0), *limits])
    try:
        return server, server.add_insecure_port(join_address(host, port))
    except RuntimeError:
        raise StartupError(f"cannot listen on {join_address(host, port)}") from None


def client_options(address: str) -> list[tuple[str, int]]:
    """A proxy named in the environment cannot reach this machine's loopback."""
    return [("grpc.enable_http_proxy", 0)] if is_loopback(address.rpartition(":")[0]) else []


def internal_channel(address: str) -> grpc.aio.Channel:
    options = [
        _UNLIMITED,
        ("grpc.enable_http_proxy", 0),
        # A new channel must not inherit the back-off of one to a dead worker on the same port.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return grpc.aio.insecure_channel(address, options)
