"""Addresses and listening sockets."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator, Sequence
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
    return "127.0.0.1" if host in ("0.0.0.0", "::") else host


def listen(host: str, port: int, setting: str, is_shared: bool = False) -> socket.socket:
    """The kernel spreads a shared port's connections over all who listen on it."""
    with _bindable(host, port, setting) as (family, address, is_dual):
        listener = socket.create_server(
            address, family=family, backlog=2048, reuse_port=is_shared, dualstack_ipv6=is_dual
        )
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # its connections inherit it
    return listener


@contextlib.contextmanager
def reserved_port(host: str, port: int, setting: str) -> Iterator[int]:
    """Keeps a free port for those who listen on it as shared. It takes no connection itself."""
    port = check_port(host, port, setting)  # a bind alone may not notice another reservation
    with contextlib.ExitStack() as stack:
        with _bindable(host, port, setting) as (family, address, is_dual):
            holder = stack.enter_context(socket.socket(family))
            if family == socket.AF_INET6:
                holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not is_dual)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # beside old connections
            holder.bind(address)
        # Only now: this bind had to fail on a port that is shared, and later ones must on this.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        yield port


@contextlib.contextmanager
def _bindable(
    host: str, port: int, setting: str
) -> Iterator[tuple[socket.AddressFamily, Any, bool]]:
    """Gives a family, an address, and whether that is for both families.

    `::` is every address of both, or of IPv4 on a machine without IPv6, as in gRPC.
    """
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        yield family, address, host == "::"
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {cause}; change --host or {setting}"
        ) from None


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
    is_shared: bool = False,
) -> tuple[grpc.aio.Server, int]:
    if port and not is_shared:
        check_port(host, port, setting)  # gRPC would log a page before it raised
    # With SO_REUSEPORT, which is gRPC's default, a second server would silently share the port.
    options = [("grpc.so_reuseport", int(is_shared)), *options]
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
