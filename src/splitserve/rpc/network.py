"""Addresses and listening sockets."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import Any

import grpc

from splitserve.core.errors import StartupError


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
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}; change --host or {setting}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


def check_port(host: str, port: int, setting: str) -> int:
    """Refuse a busy port, or pick a free one for 0."""
    with listen(host, port, setting) as probe:
        return int(probe.getsockname()[1])


def check_guarded(host: str, is_guarded: bool, setting: str) -> None:
    if not (is_guarded or is_loopback(host)):
        raise StartupError(
            f"anyone who reaches {host} could use it: set {setting}, or --allow-unauthenticated"
        )


def grpc_server(
    host: str,
    port: int,
    setting: str,
    options: Sequence[tuple[str, int]] = (),
    credentials: grpc.ServerCredentials | None = None,
    interceptors: Sequence[Any] = (),
) -> tuple[grpc.aio.Server, int]:
    if port:
        check_port(host, port, setting)  # gRPC would log a page before it raised
    # With SO_REUSEPORT, which is gRPC's default, a second server would silently share the port.
    options = [("grpc.so_reuseport", 0), *options]
    server = grpc.aio.server(interceptors=interceptors, options=options)
    address = join_address(host, port)
    try:
        if credentials:
            return server, server.add_secure_port(address, credentials)
        return server, server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}") from None


def keepalive(period_s: float) -> list[tuple[str, int]]:
    """Drops a peer that is gone, and never one that is only silent or pings often."""
    period_ms = round(period_s * 1e3)
    return [
        ("grpc.keepalive_time_ms", period_ms),
        ("grpc.keepalive_timeout_ms", 2 * period_ms),
        ("grpc.http2.ping_timeout_ms", 2 * period_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def client_options(address: str) -> list[tuple[str, int]]:
    """A proxy named in the environment cannot reach this machine's loopback."""
    return [("grpc.enable_http_proxy", 0)] if is_loopback(address.rpartition(":")[0]) else []
