"""Tells a worker its role. The controller does, or a router that has none."""

from splitserve.config import Role
from splitserve.rpc.channels import Channels
from splitserve.v1.decode_pb2 import ChangeRoleRequest
from splitserve.v1.decode_pb2_grpc import DecodeStub


async def change_role(channels: Channels, address: str, role: Role, timeout_s: float) -> None:
    async with channels.channel(address) as channel:
        await DecodeStub(channel).ChangeRole(
            ChangeRoleRequest(role=role), metadata=channels.metadata, timeout=timeout_s
        )
