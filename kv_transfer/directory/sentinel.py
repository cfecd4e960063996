"""A connection to whichever Redis its Sentinels call the primary, found anew at each connect."""

import asyncio
import re
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import redis
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection, parse_url
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel, SentinelConnectionPool
from redis.backoff import NoBackoff

from splitserve.core.errors import StartupError
from splitserve.rpc.network import join_address

OPTIONS = ("sentinel_username", "sentinel_password")
_FORM = "redis+sentinel://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...]/SERVICE[/DB]"
_DEFAULT_PORT = 26379
_ANSWER_S = 1.0  # before the next Sentinel is asked


def split_url(url: str) -> SplitResult:
    """`urlsplit` refuses a list of hosts that has an IPv6 address in it."""
    match = re.fullmatch(r"([^:]+)://([^/?#]*)([^?#]*)\??([^#]*)", url)
    if not match or "@" in match[3] or not match[3]:
        raise _malformed()
    return SplitResult(match[1], match[2], match[3], match[4], "")


def sentinel_connection(parts: SplitResult, common: dict[str, Any]) -> AbstractConnection:
    """`common` holds options for the connections to both the Sentinels and the primary."""
    credentials, at, hosts = parts.netloc.rpartition("@")
    if set(credentials) & set("[]"):  # the parser's error would quote them
        raise _malformed()
    path = re.fullmatch(r"/([^/]+)(/\d*)?", parts.path)
    addresses = [_address(host) for host in hosts.split(",")]
    if not path:
        raise _malformed()
    scheme = parts.scheme.partition("+")[0]
    plain_url = f"{scheme}://{credentials}{at}primary{path[2] or ''}?{parts.query}"
    options: dict[str, Any] = {**parse_url(plain_url), **common, "ssl": scheme == "rediss"}
    options.pop("connection_class", None)
    sentinels = _Sentinels(addresses, options, *(options.pop(name, None) for name in OPTIONS))
    pool = SentinelConnectionPool(unquote(path[1]), sentinels, **options)  # type: ignore[no-untyped-call]
    connection: Any = pool.make_connection()  # type: ignore[no-untyped-call]
    connection.connection_pool = pool  # it has only a weak reference, and nothing else has any
    return connection  # type: ignore[no-any-return]


def _address(host: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{host}")
        if parts.hostname:
            return parts.hostname, parts.port or _DEFAULT_PORT
    except ValueError:  # its text may quote a part of the password
        pass
    raise _malformed()


def _malformed() -> StartupError:
    return StartupError(f"redis_url: write {_FORM}; percent-encode any / ? # [ ] in the password")


class _Sentinels(Sentinel):
    def __init__(
        self,
        addresses: list[tuple[str, int]],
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
