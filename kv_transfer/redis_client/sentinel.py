"""A connection to whichever Redis its Sentinels call the primary, found anew at each connect."""

import asyncio
import re
from typing import Any
from urllib.parse import unquote

import redis
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from splitserve.kv_transfer.redis_client.hosts import Address, Hosts
from splitserve.rpc.network import join_address

OPTIONS = ("sentinel_username", "sentinel_password")
_ANSWER_S = 1.0  # before the next Sentinel is asked


def sentinel_connection(hosts: Hosts, options: dict[str, Any]) -> AbstractConnection:
    """`options` are for the primary. The Sentinels share those for TLS and sockets."""
    options = {**options, "ssl": hosts.plain_url.startswith("rediss")}
    sentinels = _Sentinels(hosts.addresses, options, *(options.pop(name, None) for name in OPTIONS))
    pool = SentinelConnectionPool(unquote(hosts.service), sentinels, **options)  # type: ignore[no-untyped-call]
    connection: Any = pool.make_connection()  # type: ignore[no-untyped-call]
    connection.connection_pool = pool  # it has only a weak reference, and nothing else has any
    return connection  # type: ignore[no-any-return]


class _Sentinels(Sentinel):
    def __init__(
        self,
        addresses: list[Address],
        options: dict[str, Any],
        username: str | None,
        password: str | None,
    ) -> None:
        super().__init__([])
        self._places = ", ".join(join_address(*address) for address in addresses)
        logins = [(username, password)]
        if not password and options.get("password"):
            # Sentinels commonly have no password or the primary's. The one that works moves first.
            logins.append((options.get("username"), options["password"]))
        shared = {k: v for k, v in options.items() if k.startswith(("ssl", "socket", "protocol"))}
        shared["retry"] = Retry(NoBackoff(), 0)
        self.sentinels = [
            _SentinelClient(host=host, port=port, username=user, password=word, **shared)
            for user, word in logins
            for host, port in addresses
        ]

    async def discover_master(self, service_name: str) -> Any:
        try:
            return await super().discover_master(service_name)
        except MasterNotFoundError as error:  # its text has each client's options and replies
            kinds = sorted(set(re.findall(r"\b[A-Z][a-z]+Error\b", str(error))))
            met = f"; asking them met {', '.join(kinds)}" if kinds else ""
            raise MasterNotFoundError(
                f"no Sentinel at {self._places} names a live primary for {service_name!r}{met}"
            ) from None


class _SentinelClient(Redis):
    """Keeps no connection between questions, and no timeout of redis-py's own."""

    async def sentinel_masters(self) -> Any:
        try:
            async with asyncio.timeout(_ANSWER_S):
                return await super().sentinel_masters()
        except TimeoutError:
            raise redis.TimeoutError from None
        finally:
            await self.connection_pool.disconnect()
