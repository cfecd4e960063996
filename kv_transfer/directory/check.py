"""Checks that Redis can hold the prefix directory."""

import asyncio
import time

from redis.asyncio.connection import AbstractConnection

from splitserve.core.check import Check
from splitserve.core.errors import StartupError
from splitserve.kv_transfer.directory.connection import connection_to
from splitserve.kv_transfer.directory.store import key_of
from splitserve.rpc.network import join_address

_TIMEOUT_S = 3.0
# The directory needs scripts that write. This one counts as a write, and changes nothing.
_WRITE = "return redis.call('EXPIRE', KEYS[1], 1)"


async def check_redis(url: str) -> Check:
    """The outcome never holds the URL's password."""
    try:
        connection = connection_to(url)
    except StartupError as error:
        return Check("redis", "fail", str(error))
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            await connection.connect()  # type: ignore[no-untyped-call]
            began_s = time.perf_counter()
            await connection.send_command("EVAL", _WRITE, 1, key_of("doctor"))
            await connection.read_response()
            took_ms = (time.perf_counter() - began_s) * 1e3
    except Exception as error:  # whatever answers there may not speak Redis's protocol
        cause = str(error).rstrip(".") or f"no answer in {_TIMEOUT_S:g} s"
        if connection.password:  # Redis quotes the arguments of a command that it does not know
            cause = cause.replace(connection.password, "***")
        advice = "check redis_url, and that it names a primary that allows scripts"
        return Check("redis", "fail", f"cannot use {_place(connection)} ({cause}): {advice}")
    finally:
        await connection.disconnect(nowait=True)
    return Check("redis", "ok", f"{_place(connection)} answers in {took_ms:.1f} ms")


def _place(connection: AbstractConnection) -> str:
    fields = vars(connection)
    if "connection_pool" in fields and not fields["connection_pool"].master_address:
        return "the Sentinels' primary"
    return fields.get("path") or join_address(fields["host"], fields["port"])
