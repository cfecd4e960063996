"""Waits for Ray without holding up the event loop, or the exit."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import ray

from splitserve.core.errors import SplitserveError

T = TypeVar("T")
_LAST_CALL_S = 5  # how long a stopping controller waits for a call to Ray


async def watch_own_node(address: str) -> None:
    """Raises once this driver's node has ended. Ray would not tell it, and it cannot move."""
    if address.startswith("ray://"):  # Ray's client has no node
        await asyncio.Future()
    own_id = ray.get_runtime_context().get_node_id()
    (node,) = (node for node in await call_ray(ray.nodes) if node["NodeID"] == own_id)
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_unix_connection(node["RayletSocketName"])
        with contextlib.closing(writer):
            await reader.read()
    if not address:
        raise SplitserveError("the private Ray has ended, and its workers with it; start again")
    raise SplitserveError("the controller's Ray node has ended; start it again once Ray is back")


async def call_ray(function: Callable[..., T], *arguments: object) -> T:
    """Uses a daemon thread: Ray blocks while its head is away, and must not delay an exit."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def call() -> None:
        try:
            result.set_result(function(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        await asyncio.to_thread(concurrent.futures.wait, [result], _LAST_CALL_S)
        raise
