"""Passes an operator's counts to the controller. With none, it changes the roles itself."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast

import grpc

from splitserve.config import NO_GENERATOR, Config, Role
from splitserve.core.errors import InvalidRequestError, UnavailableError
from splitserve.core.roles import ROLES, count_roles, reassign
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.rpc.role_call import change_role
from splitserve.v1.controller_pb2 import AutoscalerMove, ScaleRequest, Scaling
from splitserve.v1.controller_pb2_grpc import ControllerStub

_TIMEOUT_S = 8
_Roles = Mapping[str, str]  # by worker


class Scaler:
    def __init__(self, config: Config, registry: WorkerRegistry) -> None:
        self._config, self._registry = config, registry
        self._changing = asyncio.Lock()

    def status(self) -> dict[str, Any] | None:
        """None until the controller has been heard."""
        scaling, is_settled = self._registry.scaling, self._registry.is_settled
        if self._config.worker_addresses:
            held = count_roles(each.info.role for each in self._unpooled().values())
            scaling = Scaling(desired=dict[str, int](held.items()), mode="off")
            is_settled = not self._changing.locked()
        if not scaling:
            return None
        move = {
            f.name: getattr(scaling.last_move, f.name) for f in AutoscalerMove.DESCRIPTOR.fields
        }
        return {
            "desired": {role: scaling.desired[role] for role in ROLES},
            "settled": is_settled and not scaling.pods_pending,
            "problem": scaling.problem or None,
            "mode": scaling.mode,
            "config_version": scaling.config_version or None,
            "last_move": move if scaling.HasField("last_move") else None,
        }

    async def scale(self, asked: dict[str, int]) -> dict[str, Any]:
        if not self._config.worker_addresses:
            return _reply(*await self._ask_controller(asked), {})
        async with self._changing:
            connections = self._unpooled()
            names = {address: each.info.id for address, each in connections.items()}
            return _reply(*await self._change_roles(connections, asked), names)

    async def _ask_controller(self, asked: dict[str, int]) -> tuple[_Roles, _Roles]:
        channels, address = self._registry.channels, self._config.controller_address
        try:
            async with channels.channel(address) as channel:
                response = await ControllerStub(channel).Scale(
                    ScaleRequest(counts=asked), metadata=channels.metadata, timeout=_TIMEOUT_S
                )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise InvalidRequestError(error.details() or "") from None
            problems = {
                grpc.StatusCode.UNAVAILABLE: "cannot be reached, so nothing has changed",
                grpc.StatusCode.DEADLINE_EXCEEDED: f"is {_TIMEOUT_S} s late, and may yet act",
            }
            problem = problems.get(error.code(), f"has refused: {error.details()}")
            raise UnavailableError(f"the controller at {address} {problem}") from None
        return response.before, response.after

    async def _change_roles(
        self, connections: dict[str, WorkerConnection], asked: dict[str, int]
    ) -> tuple[_Roles, _Roles]:
        before = {address: cast(Role, each.info.role) for address, each in connections.items()}
        counts = {role: asked.get(role, n) for role, n in count_roles(before.values()).items()}
        if (total := sum(counts.values())) != len(connections):
            raise InvalidRequestError(
                f"the counts add up to {total:,}, and {len(connections):,} workers outside pools "
                "are ready: with no controller, only their roles can change"
            )
        pooled = [each.info.role for each in self._stable().values() if each.info.pool]
        if counts["prefill"] == total and set(pooled) <= {"prefill"}:
            raise InvalidRequestError(NO_GENERATOR)
        after = reassign(before, counts)
        await asyncio.gather(
            *(
                self._change(connections[at], role)
                for at, role in after.items()
                if role != before[at]
            )
        )
        return before, after

    async def _change(self, connection: WorkerConnection, role: Role) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                await change_role(
                    self._registry.channels, connection.peer.address, role, _TIMEOUT_S
                )
                while connection.info.role != role:
                    await self._registry.next_change()
        except (grpc.aio.AioRpcError, TimeoutError):
            raise UnavailableError(
                f"{connection.info.id} has not become {role}: ask again"
            ) from None

    def _unpooled(self) -> dict[str, WorkerConnection]:
        return {address: each for address, each in self._stable().items() if not each.info.pool}

    def _stable(self) -> dict[str, WorkerConnection]:
        connections = sorted(self._registry.connections.items(), key=lambda item: item[1].info.id)
        return {
            address: each for address, each in connections if each.takes_work and not each.is_canary
        }


def _reply(before: _Roles, after: _Roles, names: Mapping[str, str]) -> dict[str, Any]:
    changes = [
        {"worker": names.get(worker, worker), "from": before.get(worker), "to": after.get(worker)}
        for worker in sorted({*before, *after}, key=lambda worker: names.get(worker, worker))
        if before.get(worker) != after.get(worker)
    ]
    return {"desired": count_roles(after.values()), "changes": changes}
