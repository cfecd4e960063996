"""Owns the desired roles, changes them for operators and the autoscaler, and tells routers."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import grpc
import ray

from splitserve.config import Config, Role
from splitserve.config.roles import Counts, count_roles, describe_counts
from splitserve.control.autoscaling import Autoscaling, moved
from splitserve.control.backend import WorkerBackend
from splitserve.control.ray_calls import watch_own_node
from splitserve.control.scaling import Move, Split
from splitserve.core.errors import InvalidRequestError, SplitserveError
from splitserve.core.tasks import first_to_end
from splitserve.core.traffic import Traffic
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import split_address
from splitserve.v1 import controller_pb2 as pb
from splitserve.v1.controller_pb2_grpc import ControllerServicer, add_ControllerServicer_to_server

logger = logging.getLogger(__name__)
_DECIDE_S = 1


class Controller(ControllerServicer):
    def __init__(self, config: Config, staff: WorkerBackend) -> None:
        self._config, self._staff = config, staff
        self._autoscaling = Autoscaling(config) if config.autoscale_mode != "off" else None
        self._scaling = asyncio.Lock()
        self._added = Counter[Role]()  # by the autoscaler, and not yet known to have started
        self._traded = Counter[Role]()  # the roles of those that it drained for them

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
            await self._staff.resume()
            if self._counts != config.counts:
                logger.info("resuming the stored split, %s", describe_counts(self._counts))
            await server.start()
            await first_to_end(
                watch_own_node(config.ray_address or ""),
                self._staff.run(),
                *([self._autoscale(self._autoscaling)] if self._autoscaling else []),
                *([self._drain(draining, server)] if draining else []),
            )
        except ray.exceptions.RayError as error:
            raise SplitserveError(_ray_problem(error)) from None
        finally:
            await server.stop(None)

    async def Watch(
        self, request: pb.WatchRequest, context: Any
    ) -> AsyncIterator[pb.WatchResponse]:
        staff, keeper, told = self._staff, self._staff.keeper, None
        while True:
            changed, outdated = keeper.changed, staff.outdated
            members = [
                pb.Member(id=id, role=role, address=keeper.address(id), outdated=id in outdated)
                for id, role in keeper.desired.items()
            ]
            scaling = pb.Scaling(
                desired=dict[str, int](self._counts.items()),
                mode=self._config.autoscale_mode,
                last_move=self._autoscaling.last_move if self._autoscaling else None,
                problem=next(iter(staff.problems.values()), ""),
                pods_pending=staff.has_pending_pods,
                config_version=self._config.version,
            )
            if (response := pb.WatchResponse(members=members, scaling=scaling)) != told:
                yield (told := response)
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
        return count_roles(self._staff.roles.values())

    async def _scale_as_asked(self, request: pb.ScaleRequest) -> pb.ScaleResponse:
        async with self._scaling:
            staff = self._staff
            before, held = staff.roles, self._counts
            counts = {role: request.counts.get(role, count) for role, count in held.items()}
            self._added.clear()
            if counts != held:
                await self._scale(counts)
                logger.info(
                    "an operator scales from %s to %s", *map(describe_counts, (held, counts))
                )
                if self._autoscaling:
                    self._autoscaling.start_afresh()
            staff.keeper.problems.clear()  # they may have been mended; if not, they return
            staff.keeper.announce()
            return pb.ScaleResponse(before=before, after=staff.roles)

    async def _drain(self, draining: asyncio.Event, server: grpc.aio.Server) -> None:
        await draining.wait()
        await server.stop(None)  # so that no operator starts a worker
        async with self._scaling:  # and the autoscaler starts none
            await self._staff.keeper.drain_all()

    async def _autoscale(self, autoscaling: Autoscaling) -> None:
        staff = self._staff
        await staff.keeper.until(lambda: staff.is_settled)
        autoscaling.start_afresh()  # or the start-up would count as a calm
        while True:
            await asyncio.sleep(_DECIDE_S)
            async with self._scaling:
                try:
                    if staff.is_settled:
                        self._added.clear()
                        if move := autoscaling.decide(self._counts):
                            await self._make(move, autoscaling)
                    else:
                        await self._give_up_failed(autoscaling)
                except (SplitserveError, ray.exceptions.RayError) as error:
                    logger.warning("the autoscaler's move is not made: %s", error)

    async def _give_up_failed(self, autoscaling: Autoscaling) -> None:
        """Or the fleet would never settle, and no role could change. Traded workers return."""
        roles = self._staff.roles
        failed = sorted(w for w in self._staff.problems if roles.get(w) in self._added)
        if lost := self._added & Counter(roles[worker] for worker in failed):
            logger.warning("the autoscaler gives up %s", ", ".join(failed))
            counts, back = self._counts, Counter(list(self._traded.elements())[: lost.total()])
            await self._staff.scale({r: n - lost[r] + back[r] for r, n in counts.items()})
            self._added, self._traded = self._added - lost, self._traded - back
            if back:
                autoscaling.shun(counts)

    async def _make(self, move: Move, autoscaling: Autoscaling) -> None:
        """As far as the hardware has room."""
        counts, before = self._counts, self._staff.roles
        while lack := await self._staff.refusal(moved(counts, move)):
            if sum(moved(counts, move).values()) <= len(before):  # a trade for a larger worker
                raise InvalidRequestError(lack)
            prefill, decode = move.split
            added_ranks = (prefill - counts["prefill"]) * self._config.ranks("prefill")
            is_prefill = added_ranks > (decode - counts["decode"]) * self._config.ranks("decode")
            move = move._replace(split=Split(prefill - is_prefill, decode - (not is_prefill)))
            if moved(counts, move) == counts:
                raise InvalidRequestError(lack)
        if self._config.autoscale_mode == "on":
            await self._scale(moved(counts, move))
            after = self._staff.roles
            self._added = Counter(role for w, role in after.items() if w not in before)
            self._traded = Counter(role for w, role in before.items() if w not in after)
        autoscaling.note(counts, move)
        self._staff.keeper.announce()

    async def _scale(self, counts: Counts) -> None:
        if problem := self._config.counts_refusal(counts) or await self._staff.refusal(counts):
            raise InvalidRequestError(problem)
        await self._staff.scale(counts)


def _ray_problem(error: Exception) -> str:
    cause = str(error).partition("\n")[0]
    return f"Ray's head does not answer: {cause}"
