"""Runs a command or a script on the server that has its keys, under a deadline."""

import asyncio
import functools
import hashlib
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from redis.exceptions import AskError, MovedError, NoScriptError, TryAgainError

from splitserve.core.errors import UnavailableError
from splitserve.kv_transfer.redis_client.cluster import Cluster
from splitserve.kv_transfer.redis_client.connection import connection_to, place_of, seeds_of
from splitserve.kv_transfer.redis_client.pipeline import Command, Pipeline

logger = logging.getLogger(__name__)
Argument = str | bytes | int | float
_QUIET_S = 60.0
_ATTEMPTS = 5
_TRY_AGAIN_S = 0.01
_IS_CLUSTER = "it is a node of a Redis Cluster: start redis_url with redis+cluster://"
_IS_NO_CLUSTER = "it is no Redis Cluster: take +cluster out of redis_url"


class RedisUnavailableError(UnavailableError):
    """Its text is fit for a client. `cause` is for the operator, and has no password."""

    def __init__(self, cause: str) -> None:
        super().__init__("Redis cannot be used now; try again")
        self.cause = cause


class Script:
    def __init__(self, source: str) -> None:
        self.source = source.encode()
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()


class RedisClient:
    """Commands share one connection to each server, so none may block. One may run twice.

    Once a server has been late, commands for it fail at once until it answers again. Each cause of
    failure is logged once, with its `consequence` if there is one, until it has stayed away for a
    minute.
    """

    def __init__(self, url: str, consequence: str | None, deadline_s: float = 2.0) -> None:
        self._connection = connection_to(url)
        self._servers: Cluster | Pipeline
        if seeds := seeds_of(url):
            self._servers = Cluster(seeds, functools.partial(connection_to, url))
        else:
            self._servers = Pipeline(self._connection)
        self._consequence = consequence
        self._deadline_s = deadline_s
        self._loop = asyncio.get_running_loop()
        self._seen_s: dict[str, float] = {}

    @property
    def is_cluster(self) -> bool:
        return isinstance(self._servers, Cluster)

    def place_of(self, key: str) -> str:
        """The address of the key's server, as far as it is known."""
        server = self._server_of(key)
        return place_of(server.connection if isinstance(server, Pipeline) else self._connection)

    async def ask(self, name: str, key: str | bytes, *arguments: Argument) -> Any:
        return await self._send(key, (name, key, *arguments))

    async def run(self, script: Script, keys: Sequence[str | bytes], *arguments: Argument) -> Any:
        """The keys, of which there is at least one, must be in one hash slot."""
        return await self._send(
            keys[0], (b"EVALSHA", script.sha, len(keys), *keys, *arguments), script
        )

    async def close(self) -> None:
        await self._servers.close()

    async def _send(self, key: str | bytes, command: Command, script: Script | None = None) -> Any:
        deadline_s = self._loop.time() + self._deadline_s
        cluster = self._servers if isinstance(self._servers, Cluster) else None
        if cluster and not cluster.first_load.done():
            await asyncio.wait([cluster.first_load], timeout=self._deadline_s)
        reply = server = self._server_of(key)
        is_moving = False  # the key's slot, to `server`
        for _ in range(_ATTEMPTS):
            if not isinstance(server, Pipeline):
                break
            if is_moving:
                server.ask(("ASKING",), deadline_s)
            reply = await server.ask(command, deadline_s)
            if not isinstance(reply, Exception):
                return reply
            if script and isinstance(reply, NoScriptError):
                command = (b"EVAL", script.source, *command[2:])
            elif cluster and isinstance(reply, AskError):  # a MovedError is one too
                is_moving = not isinstance(reply, MovedError)
                if not is_moving:
                    cluster.reload_soon()
                host = reply.host or vars(server.connection)["host"]
                server = cluster.node_at((host, reply.port))
            elif isinstance(reply, TryAgainError) and self._loop.time() + _TRY_AGAIN_S < deadline_s:
                await asyncio.sleep(_TRY_AGAIN_S)
            else:
                break
        if cluster:
            cluster.reload_soon()
        raise self._failure(reply)

    def _server_of(self, key: str | bytes) -> Pipeline | Exception:
        if isinstance(self._servers, Pipeline):
            return self._servers
        return self._servers.primary_of(key.encode() if isinstance(key, str) else key)

    def _failure(self, error: object) -> RedisUnavailableError:
        cause = str(error).rstrip(".") or f"no answer in {self._deadline_s:g} s"
        if isinstance(error, AskError):
            cause = "slots keep moving" if self.is_cluster else _IS_CLUSTER
        elif "cluster support disabled" in cause:
            cause = _IS_NO_CLUSTER
        elif password := self._connection.password:
            cause = cause.replace(password, "***")  # Redis quotes a command that it does not know
        now_s = time.monotonic()
        if self._consequence and now_s - self._seen_s.get(cause, -math.inf) > _QUIET_S:
            logger.warning("cannot use Redis (%s): %s", cause, self._consequence)
            self._seen_s = {c: s for c, s in self._seen_s.items() if now_s - s <= _QUIET_S}
        self._seen_s[cause] = now_s
        return RedisUnavailableError(cause)
