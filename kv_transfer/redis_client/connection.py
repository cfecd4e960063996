"""Turns a URL into connections to Redis.

They are not yet connected, and have no timeouts or retries: their user sets the deadlines, since
redis-py's own write timeout can swallow a cancellation on Python 3.11. Call `connect` before a
command, since only that asks Sentinels where the primary is.
"""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis import RedisError
from redis.asyncio.connection import AbstractConnection, Connection, parse_url

from splitserve.core.errors import StartupError
from splitserve.kv_transfer.redis_client import sentinel
from splitserve.kv_transfer.redis_client.hosts import Address, split_hosts
from splitserve.rpc.network import join_address

_LOGIN = ("username", "password", "client_name")
_OPTIONS = {"": ("db", *_LOGIN), "sentinel": ("db", *_LOGIN, *sentinel.OPTIONS), "cluster": _LOGIN}
_COMMON = {"protocol": 2, "socket_timeout": None, "socket_connect_timeout": None}


def seeds_of(url: str) -> list[Address]:
    """The nodes that a cluster's URL names. Any other URL has none."""
    return split_hosts(url, "cluster").addresses if _kind(url) == "cluster" else []


def connection_to(url: str, node: Address | None = None) -> AbstractConnection:
    """For a cluster, to `node` or else to its first seed."""
    kind = _kind(url)
    hosts = split_hosts(url, kind) if kind else None
    plain_url = hosts.plain_url if hosts else url
    _check(plain_url, _OPTIONS[kind])
    try:
        options: dict[str, Any] = {**parse_url(plain_url), **_COMMON}
        connection_class = options.pop("connection_class", Connection)
        if hosts and kind == "sentinel":
            return sentinel.sentinel_connection(hosts, options)
        if hosts:
            options["host"], options["port"] = node or hosts.addresses[0]
        connection: AbstractConnection = connection_class(**options)
    except (TypeError, ValueError, RedisError) as error:
        raise StartupError(f"redis_url: {error}") from None
    return connection


def place_of(connection: AbstractConnection) -> str:
    fields = vars(connection)
    if "connection_pool" in fields and not fields["connection_pool"].master_address:
        return "the Sentinels' primary"
    return fields.get("path") or join_address(fields["host"], fields["port"])


def _kind(url: str) -> str:
    kind = url.partition(":")[0].partition("+")[2]
    return kind if kind in _OPTIONS else ""


def _check(url: str, allowed: tuple[str, ...]) -> None:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # its text may quote a part of the password
        raise StartupError(
            "redis_url: bad host or port; percent-encode any / ? # [ ] in the password"
        ) from None
    for name in parse_qs(parts.query, keep_blank_values=True):
        if name not in allowed and not (url.startswith("rediss") and name.startswith("ssl_")):
            known = f"{', '.join(allowed)} and, with rediss://, ssl_*"
            raise StartupError(f"redis_url: unknown option {name!r}; the options are {known}")
