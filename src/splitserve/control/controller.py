"""Owns the desired roles, changes them for operators and the autoscaler, and tells routers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable
from typing import Any

import grpc
import ray

from splitserve.config import Config
from splitserve.control.autoscaling import Autoscaling
from splitserve.control.backend import WorkerBackend
from splitserve.control.ray_calls import watch_own_node
from splitserve.core.errors import InvalidRequestError, SplitserveError
from splitserve.core.roles import Counts, count_roles, describe_counts
from splitserve.core.tasks import first_to_end
from splitserve.core.traffic import Traffic
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import split_address
from splitserve.v1 import controller_pb2 as pb
from splitserve.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server

logger = logging.getLogger(__name__)
_TOLD_MEMBERS_PER_S = 2000


class Controller(ControllerServicer):
    def __init__(self, config: Config, backend: WorkerBackend) -> None:
        self._config, self._backend = config, backend
        self._autoscaling = Autoscaling(config, backend) if config.autoscale_mode != "off" else None
        self._scaling = asyncio.Lock()

    async def run(self, draining: asyncio.Event | None = None) -> None:
        """Raises if a configured worker fails before it is ever ready, or if Ray is lost.

        Once `draining` is set it drains every worker, and returns.
        """
        config = self._config
        server, _ = Channels(config).server(
            *split_address(config.controller_address), "--controller-address"
        )
        add_ControllerServicer_to_server(self, server)
        try:
            await self._backend.resume()
            if self._counts != config.counts:
                logger.info("resuming the stored split, %s", describe_counts(self._counts))
            await server.start()
            jobs: list[Awaitable[None]] = [
                watch_own_node(config.ray_address or ""),
                self._backend.run(),
            ]
            if self._autoscaling:
                jobs.append(self._autoscaling.run(self._scaling))
            if draining:
                jobs.append(self._drain(draining, server))
            await first_to_end(*jobs)
        except ray.exceptions.RayError as error:
            raise SplitserveError(_ray_problem(error)) from None
        finally:
            await server.stop(None)

    async def Watch(
        self, request: pb.WatchRequest, context: Any
    ) -> AsyncIterator[pb.WatchResponse]:
        told = None
        while True:
            changed = self._backend.supervisor.changed
            state = self._state()
            if state != told:
                told = state
                yield state
                # Each router gets all of it, so a large fleet's changes are told in batches.
                await asyncio.sleep(len(state.members) / _TOLD_MEMBERS_PER_S)
            await changed.wait()

    async def Scale(self, request: pb.ScaleRequest, context: Any) -> pb.ScaleResponse:
        try:
            # Once a write to the store has begun, what it holds must be acted on.
            return await asyncio.shield(self._scale_as_asked(request))
        except InvalidRequestError as error:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, str(error)
        except ray.exceptions.RayError as error:
            code, message = grpc.StatusCode.ABORTED, _ray_problem(error)
        except SplitserveError as error:
            code, message = grpc.StatusCode.ABORTED, str(error)
        await context.abort(code, message)
        raise AssertionError

    async def Observe(self, request: pb.ObserveRequest, context: Any) -> pb.ObserveResponse:
        if self._autoscaling:
            self._autoscaling.observe(Traffic(*(getattr(request, f) for f in Traffic._fields)))
        return pb.ObserveResponse()

    @property
    def _counts(self) -> Counts:
        return count_roles(self._backend.roles.values())

    def _state(self) -> pb.WatchResponse:
        supervisor, outdated = self._backend.supervisor, self._backend.outdated
        members = [
            pb.Member(id=id, role=role, address=supervisor.address(id), outdated=id in outdated)
            for id, role in supervisor.desired.items()
        ]
        scaling = pb.Scaling(
            desired=dict[str, int](self._counts.items()),
            mode=self._config.autoscale_mode,
            last_move=self._autoscaling.last_move if self._autoscaling else None,
            problem=next(iter(self._backend.problems.values()), ""),
            pods_pending=self._backend.has_pending_pods,
            config_version=self._config.version,
        )
        return pb.WatchResponse(members=members, scaling=scaling)

    async def _scale_as_asked(self, request: pb.ScaleRequest) -> pb.ScaleResponse:
        async with self._scaling:
            backend = self._backend
            before, held = backend.roles, self._counts
            counts = {role: request.counts.get(role, count) for role, count in held.items()}
            if self._autoscaling:
                self._autoscaling.added.clear()  # the operator now answers for them
            if counts != held:
                if problem := self._config.counts_refusal(counts) or await backend.refusal(counts):
                    raise InvalidRequestError(problem)
                await backend.scale(counts)
                logger.info(
                    "an operator scales from %s to %s", *map(describe_counts, (held, counts))
                )
                if self._autoscaling:
                    self._autoscaling.start_afresh()
            backend.supervisor.problems.clear()  # they may have been mended; if not, they return
            backend.supervisor.announce()
            return pb.ScaleResponse(before=before, after=backend.roles)

    async def _drain(self, draining: asyncio.Event, server: grpc.aio.Server) -> None:
        await draining.wait()
        await server.stop(None)  # so that no operator starts a worker
        async with self._scaling:  # and the autoscaler starts none
            await self._backend.supervisor.drain_all()


def _ray_problem(error: Exception) -> str:
    cause = str(error).partition("\n")[0]
    return f"Ray's head does not answer: {cause}"
