"""The gRPC API, with health and reflection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from splitserve.router.admission import Ticket
from splitserve.router.core import Router
from splitserve.router.grpc_messages import fields_of, read_prompts, write_chunk
from splitserve.router.inputs import Sampling, TokenIds, parse
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
Context = grpc.aio.ServicerContext[Any, Any]


class GrpcFront(InferenceServicer):
    def __init__(self, router: Router, server: grpc.aio.Server) -> None:
        self._router = router
        self._health = health.aio.HealthServicer()
        add_InferenceServicer_to_server(self, server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)

    async def publish_health(self) -> None:
        """Keep `grpc.health.v1` equal to `/readyz`."""
        statuses, published = health_pb2.HealthCheckResponse, None
        while True:
            if (ready := self._router.fleet.ready) != published:
                for name in ("", SERVICE_NAME):
                    await self._health.set(
                        name, statuses.SERVING if ready else statuses.NOT_SERVING
                    )
                published = ready
            else:
                with contextlib.suppress(TimeoutError):  # a drain shows only in a report
                    await asyncio.wait_for(self._router.fleet.next_change(), 0.5)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with self._admit(request, context) as ticket:
            values = fields_of(request)
            sampling = parse(Sampling, values.pop("sampling", {}))
            accepted = await self._router.accept(read_prompts(values), sampling, ticket)
            async with aclosing(accepted.chunks):
                async for chunk in accepted.chunks:
                    await context.write(write_chunk(chunk))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._admit(request, context) as ticket:
            values = fields_of(request)
            add_special_tokens = values.pop("add_special_tokens", None)
            token_ids = await self._router.tokenize(
                read_prompts(values)[0], ticket, add_special_tokens
            )
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with self._admit(request, context) as ticket:
            ids = TokenIds(ids=fields_of(request).get("token_ids", []), field="token_ids")
            return pb.DetokenizeResponse(text=await self._router.detokenize(ids, ticket))

    @asynccontextmanager
    async def _admit(self, request: Message, context: Context) -> AsyncIterator[Ticket]:
        """And gives each error its status."""
        codes, metadata = grpc.StatusCode, dict(list(context.invocation_metadata() or ()))
        authorization, timeout_s = str(metadata.get("authorization", "")), context.time_remaining()
        try:
            with self._router.admit(authorization, request.ByteSize(), timeout_s) as ticket:
                yield ticket
        except InvalidRequestError as error:
            await context.abort(codes.INVALID_ARGUMENT, str(error))
        except AuthenticationError as error:
            await context.abort(codes.UNAUTHENTICATED, str(error))
        except OverloadedError as error:
            hint = ("grpc-retry-pushback-ms", str(round(error.retry_after_s * 1e3)))
            await context.abort(codes.RESOURCE_EXHAUSTED, str(error), (hint,))
        except UnavailableError as error:
            await context.abort(codes.UNAVAILABLE, str(error))
