"""Serves a gRPC service so that a missing or undecodable message is the client's error.

The generated handlers answer such calls with UNKNOWN, or not at all, and log a traceback.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from typing import Any, TypeVar

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from splitserve.core.errors import InvalidRequestError

Context = grpc.aio.ServicerContext[Any, Any]
Request = TypeVar("Request", bound=Message)
_MESSAGE_TIMEOUT_S = 60
_DETAILS_CHARS = 512  # each takes up to 12 bytes, and clients drop trailers of over 8 KiB


def add_service(
    server: grpc.aio.Server, service: ServiceDescriptor, servicer: object, *, raw: bool = False
) -> None:
    """A `raw` servicer is given bytes, so that it can refuse a call before it pays to `decode`."""
    handlers = {m.name: _handler(m, getattr(servicer, m.name), raw) for m in service.methods}
    generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
    server.add_generic_rpc_handlers([generic])


def decode(kind: type[Request], data: bytes) -> Request:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidRequestError(
            f"the message is not a {kind.DESCRIPTOR.full_name}, or has text that is not UTF-8"
        ) from None


def _handler(
    method: MethodDescriptor, serve: Callable[..., Any], raw: bool
) -> "grpc.RpcMethodHandler[Any, Any]":
    """On the wire every call is a stream, and only a stream's handler sees that it is empty."""
    kind = GetMessageClass(method.input_type)

    def read(data: bytes) -> object:
        return data if raw else decode(kind, data)

    async def handle(messages: AsyncIterator[bytes], context: Context) -> Any:
        try:
            if method.client_streaming:
                reply = serve((read(data) async for data in messages), context)
            else:
                reply = serve(read(await _first_message(context)), context)
            if not inspect.isasyncgen(reply):
                return await reply
            async with aclosing(reply):
                async for response in reply:
                    await context.write(response)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:_DETAILS_CHARS])

    write = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(handle, response_serializer=write)
    return grpc.stream_unary_rpc_method_handler(handle, response_serializer=write)


async def _first_message(context: Context) -> bytes:
    try:
        async with asyncio.timeout(_MESSAGE_TIMEOUT_S):
            data = await context.read()
    except TimeoutError:
        raise InvalidRequestError(f"the message did not arrive in {_MESSAGE_TIMEOUT_S} s") from None
    if not isinstance(data, bytes):
        raise InvalidRequestError("the call has no message; send one")
    return data
