"""The gRPC API, with health and reflection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from splitserve.core.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    WorkerError,
)
from splitserve.core.tasks import restart_on_error
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.grpc.messages import (
    read_detokenize,
    read_generate,
    read_tokenize,
    write_chunk,
)
from splitserve.router.api.grpc.methods import Context, add_service
from splitserve.router.core import Router
from splitserve.router.telemetry.call import Call, client_request_id
from splitserve.v1 import inference_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
SERVICE_NAME = _SERVICE.full_name


class GrpcFront:
    def __init__(self, router: Router, server: grpc.aio.Server) -> None:
        self._router = router
        self._health = health.aio.HealthServicer()
        names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
        mirror = reflection.aio.ReflectionServicer(names)
        add_service(server, _SERVICE, self, raw=True)
        add_service(server, health_pb2.DESCRIPTOR.services_by_name["Health"], self._health)
        add_service(server, reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"], mirror)

    @restart_on_error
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
                    async with asyncio.timeout(0.5):
                        await self._router.fleet.next_change()

    async def Generate(self, request: bytes, context: Context) -> None:
        async with self._admit("Generate", context) as ticket:
            asked = await self._router.read(ticket, request, read_generate)
            accepted = await self._router.accept(*asked, ticket)
            del asked  # a chat is many times the size of its tokens
            async with aclosing(accepted.chunks):
                async for chunk in accepted.chunks:
                    await context.write(write_chunk(chunk))

    async def Tokenize(self, request: bytes, context: Context) -> pb.TokenizeResponse:
        async with self._admit("Tokenize", context) as ticket:
            prompt, special = await self._router.read(ticket, request, read_tokenize)
            token_ids = await self._router.tokenize(prompt, ticket, special)
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(self, request: bytes, context: Context) -> pb.DetokenizeResponse:
        async with self._admit("Detokenize", context) as ticket:
            ids = await self._router.read(ticket, request, read_detokenize)
            return pb.DetokenizeResponse(text=await self._router.detokenize(ids, ticket))

    @asynccontextmanager
    async def _admit(self, method: str, context: Context) -> AsyncIterator[RequestContext]:
        """And gives each error its status."""
        codes, metadata = grpc.StatusCode, dict(list(context.invocation_metadata() or ()))
        authorization, timeout_s = str(metadata.get("authorization", "")), context.time_remaining()
        call = Call.mint("gen", metadata) if method == "Generate" else None
        given_id = client_request_id(metadata)
        # In the trailers: once a client has had headers, gRPC no longer retries its call.
        request_id = given_id or (call.id if call else "")
        trailers = (("x-request-id", request_id),) if request_id else ()
        context.set_trailing_metadata(trailers)
        router, ticket = self._router, None
        try:
            with router.admit(authorization, timeout_s, call) as ticket:
                yield ticket
        except AuthenticationError as error:
            router.client_faults.reject("", 401, method, error, given_id)
            await context.abort(codes.UNAUTHENTICATED, str(error))
        except InvalidRequestError as error:
            if ticket and not ticket.is_placed:
                router.client_faults.reject(ticket.tenancy.name, 400, method, error, given_id)
            raise
        except OverloadedError as error:
            hint = ("grpc-retry-pushback-ms", str(round(error.retry_after_s * 1e3)))
            await context.abort(codes.RESOURCE_EXHAUSTED, str(error), (*trailers, hint))
        except UnavailableError as error:
            await context.abort(codes.UNAVAILABLE, str(error))
        except WorkerError as error:
            await context.abort(codes.INTERNAL, str(error))
