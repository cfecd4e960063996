"""Tells the controller's autoscaler what this router has been asked for."""

import asyncio
import contextlib

import grpc

from splitserve.core.tasks import restart_on_error
from splitserve.router.routing.placement.placer import Placer
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.v1.controller_pb2 import ObserveRequest
from splitserve.v1.controller_pb2_grpc import ControllerStub

_INTERVAL_S = 1


@restart_on_error
async def feed_traffic(controller_address: str, fleet: WorkerRegistry, placer: Placer) -> None:
    """What could not be told is dropped: told later, it would pass for a burst."""
    told = placer.split_traffic
    while True:
        # A new channel after each failure, so that no back-off outlasts the controller's absence.
        async with fleet.wire.channel(controller_address) as channel:
            observe = ControllerStub(channel).Observe
            with contextlib.suppress(grpc.aio.AioRpcError):
                while True:
                    await asyncio.sleep(_INTERVAL_S)
                    news, told = placer.split_traffic.minus(told), placer.split_traffic
                    if fleet.scaling and fleet.scaling.mode != "off":
                        request = ObserveRequest(**news._asdict())
                        await observe(request, metadata=fleet.wire.metadata, timeout=_INTERVAL_S)
