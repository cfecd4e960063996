"""The gRPC API, with health and reflection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from splitserve.core.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    RouterUnavailableError,
    UnavailableError,
    WorkerError,
)
from splitserve.core.tasks import restart_on_error
from splitserve.router.admission.gate import Parsed
from splitserve.router.admission.quotas import RequestContext
from splitserve.router.api.grpc.messages import (
    read_detokenize,
    read_generate,
    read_tokenize,
    write_chunk,
)
from splitserve.router.api.grpc.methods import Context, add_service
from splitserve.router.core import Router
from splitserve.router.telemetry.reporter import Call, client_request_id
from splitserve.v1 import inference_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
SERVICE_NAME = _SERVICE.full_name
_TRY_ANOTHER_ROUTER = ("x-try-another-router", "true")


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
            if (ready := self._router.ready) != published:
                for name in ("", SERVICE_NAME):
                    await self._health.set(
                        name, statuses.SERVING if ready else statuses.NOT_SERVING
                    )
                published = ready
            else:
                with contextlib.suppress(TimeoutError):  # a drain shows only in a report
                    async with asyncio.timeout(0.5):
                        await self._router.next_change()

    async def Generate(self, request: bytes, rpc: Context) -> None:
        async with self._admit("Generate", rpc) as context:
            prompts, sampling, token = await self._read(context, request, read_generate)
            chunks, _, cursor = await self._router.accept(prompts, sampling, context, token)
            del prompts  # a chat is many times the size of its tokens
            async with aclosing(chunks):
                async for chunk in chunks:
                    if resume_token := cursor.mark():
                        await rpc.write(write_chunk(chunk, resume_token))

    async def Tokenize(self, request: bytes, rpc: Context) -> pb.TokenizeResponse:
        async with self._admit("Tokenize", rpc) as context:
            prompt, special = await self._read(context, request, read_tokenize)
            token_ids = await self._router.tokenize(prompt, context, special)
            return pb.TokenizeResponse(token_ids=token_ids)

    async def Detokenize(self, request: bytes, rpc: Context) -> pb.DetokenizeResponse:
        async with self._admit("Detokenize", rpc) as context:
            ids = await self._read(context, request, read_detokenize)
            return pb.DetokenizeResponse(text=await self._router.detokenize(ids, context))

    async def _read(
        self, context: RequestContext, request: bytes, parse: Callable[[bytes], Parsed]
    ) -> Parsed:
        """gRPC refuses an unknown field, so its parsers have none to report as ignored."""
        return await self._router.read(context, request, lambda body, _: parse(body))

    @asynccontextmanager
    async def _admit(self, method: str, rpc: Context) -> AsyncIterator[RequestContext]:
        """Admits the call, and gives each error its gRPC status."""
        codes, metadata = grpc.StatusCode, dict(list(rpc.invocation_metadata() or ()))
        authorization, timeout_s = str(metadata.get("authorization", "")), rpc.time_remaining()
        call = Call.mint("gen", metadata) if method == "Generate" else None
        given_id = client_request_id(metadata)
        # In the trailers: once a client has had headers, gRPC no longer retries its call.
        request_id = given_id or (call.id if call else "")
        trailers = (("x-request-id", request_id),) if request_id else ()
        rpc.set_trailing_metadata(trailers)
        router = self._router
        context = None
        try:
            with router.admit(authorization, timeout_s, call) as context:
                yield context
        except AuthenticationError as error:
            router.client_faults.reject("", 401, method, error, given_id)
            await rpc.abort(codes.UNAUTHENTICATED, str(error))
        except InvalidRequestError as error:
            if context and not context.is_placed:
                router.client_faults.reject(context.tenancy.name, 400, method, error, given_id)
            raise
        except OverloadedError as error:
            hint = ("grpc-retry-pushback-ms", str(round(error.retry_after_s * 1e3)))
            await rpc.abort(codes.RESOURCE_EXHAUSTED, str(error), (*trailers, hint))
        except RouterUnavailableError as error:
            await rpc.abort(codes.UNAVAILABLE, str(error), (*trailers, _TRY_ANOTHER_ROUTER))
        except UnavailableError as error:
            await rpc.abort(codes.UNAVAILABLE, str(error))
        except WorkerError as error:
            await rpc.abort(codes.INTERNAL, str(error))
