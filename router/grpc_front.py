"""The gRPC API, with health and reflection."""

from contextlib import aclosing
from dataclasses import asdict

import grpc
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from splitserve.errors import InvalidRequestError, UnavailableError
from splitserve.outputs import Chunk, usage_fields
from splitserve.router.core import Router
from splitserve.router.inputs import MAX_MESSAGES, Chat, Prompt, Sampling, TokenIds, parse
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Inference"].full_name
Context = grpc.aio.ServicerContext[pb.GenerateRequest, pb.GenerateResponse]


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
                await self._router.fleet.next_change()

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        try:
            chunks = await self._router.accept(_prompt(request), _sampling(request))
            async with aclosing(chunks):
                async for chunk in chunks:
                    await context.write(_response(chunk))
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except UnavailableError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))


def _prompt(request: pb.GenerateRequest) -> Prompt:
    given = [field.name for field, _ in request.ListFields() if field.name != "sampling"]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise InvalidRequestError(f"set exactly one of prompt, messages and token_ids; got {found}")
    if request.messages:
        enough = request.messages[: MAX_MESSAGES + 1]  # to be refused
        messages = [{"role": m.role, "content": m.content} for m in enough]
        return parse(Chat, {"messages": messages})
    if request.token_ids:
        return TokenIds(ids=list(request.token_ids), field="token_ids")
    return request.prompt


def _sampling(request: pb.GenerateRequest) -> Sampling:
    for name, message in (("the request", request), ("sampling", request.sampling)):
        if len(unknown := UnknownFieldSet(message)):  # from a newer client: never drop it silently
            raise InvalidRequestError(f"field {unknown[0].field_number} of {name} is not supported")
    values = {f.name: list(v) if f.is_repeated else v for f, v in request.sampling.ListFields()}
    return parse(Sampling, values)


def _response(chunk: Chunk) -> pb.GenerateResponse:
    response = pb.GenerateResponse(
        text=chunk.text,
        token_ids=chunk.token_ids,
        index=chunk.index,
        finish_reason=chunk.finish_reason or "",
    )
    if chunk.usage and chunk.route:
        response.usage.CopyFrom(pb.Usage(**usage_fields(chunk.usage)))
        response.route.CopyFrom(pb.Route(**asdict(chunk.route)))
    return response
