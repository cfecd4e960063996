"""Turns a URL into a connection to Redis, and its failures into warnings."""

import logging
import math
import time
from typing import Any
from urllib.parse import parse_qs, urlsplit

from redis import RedisError
from redis.asyncio.connection import AbstractConnection, Connection, parse_url

from splitserve.core.errors import StartupError
from splitserve.kv_transfer.directory import sentinel

logger = logging.getLogger(__name__)
TIMEOUT_S = 5.0  # for work that no request waits for, such as a TLS handshake
_OPTIONS = ("db", "username", "password", "client_name")
_QUIET_S = 60.0


def connection_to(url: str) -> AbstractConnection:
    """Not yet connected, and with no timeouts or retries: its user sets the deadlines.

    redis-py's own write timeout can swallow a cancellation on Python 3.11. Call `connect` before a
    command, since only that asks Sentinels where the primary is.
    """
    has_sentinels = url.partition(":")[0].endswith("+sentinel")
    try:
        parts = sentinel.split_url(url) if has_sentinels else urlsplit(url)
        _ = has_sentinels or parts.port
    except ValueError:  # its text may quote a part of the password
        raise StartupError(
            "redis_url: bad host or port; percent-encode any / ? # [ ] in the password"
        ) from None
    allowed = (*_OPTIONS, *(sentinel.OPTIONS if has_sentinels else ()))
    for name in parse_qs(parts.query, keep_blank_values=True):
        if name not in allowed and not (url.startswith("rediss") and name.startswith("ssl_")):
            known = f"{', '.join(allowed)} and, with rediss://, ssl_*"
            raise StartupError(f"redis_url: unknown option {name!r}; the options are {known}")
    common = {"protocol": 2, "socket_timeout": None, "socket_connect_timeout": None}
    try:
        if has_sentinels:
            return sentinel.sentinel_connection(parts, common)
        options: dict[str, Any] = dict(parse_url(url))
        connection: AbstractConnection = options.pop("connection_class", Connection)(
            **options, **common
        )
    except (TypeError, ValueError, RedisError) as error:
        raise StartupError(f"redis_url: {error}") from None
    return connection


class Outages:
    """Warns once of each cause, until it has stayed away for a minute."""

    def __init__(self, connection: AbstractConnection, consequence: str) -> None:
        self._password = connection.password
        self._consequence = consequence
        self._seen_s: dict[str, float] = {}

    def note(self, error: Exception) -> None:
        cause, now_s = str(error) or "timed out", time.monotonic()
        if self._password:  # Redis quotes the arguments of a command that it does not know
            cause = cause.replace(self._password, "***")
        if now_s - self._seen_s.get(cause, -math.inf) > _QUIET_S:
            logger.warning("cannot use Redis (%s): %s", cause, self._consequence)
        self._seen_s[cause] = now_s
