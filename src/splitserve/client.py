"""Typed clients for the gRPC API."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Self, TypedDict, Unpack

import grpc

from splitserve.errors import InvalidRequestError, SplitserveError, UnavailableError
from splitserve.network import client_options
from splitserve.outputs import Choice, Chunk, Completion, Route, Usage, join_chunks
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceStub

__all__ = [
    "AsyncClient",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "InvalidRequestError",
    "Prompt",
    "Route",
    "Sampling",
    "SplitserveError",
    "UnavailableError",
    "Usage",
]

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]
"""Text, token ids, or chat messages with a `role` and a `content`."""

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class Sampling(TypedDict, total=False):
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    n: int


class Client:
    def __init__(self, address: str = _DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.insecure_channel(address, client_options(address))
        self._stub = InferenceStub(self._channel)

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Generator[Chunk, None, None]:
        """Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, sampling), timeout=timeout_s)
        try:
            yield from map(_chunk, call)
        except grpc.RpcError as error:
            raise _error(error.code(), error.details(), self._address) from None
        finally:
            call.cancel()

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Completion:
        return join_chunks(list(self.stream(prompt, timeout_s=timeout_s, **sampling)))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """Make it inside the event loop that will use it."""

    def __init__(self, address: str = _DEFAULT_ADDRESS) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, client_options(address))
        self._stub = InferenceStub(self._channel)

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling its task, cancels the request."""
        call = self._stub.Generate(_request(prompt, sampling), timeout=timeout_s)
        try:
            async for response in call:
                yield _chunk(response)
        except grpc.aio.AioRpcError as error:
            raise _error(error.code(), error.details(), self._address) from None
        finally:
            call.cancel()

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Completion:
        chunks = self.stream(prompt, timeout_s=timeout_s, **sampling)
        return join_chunks([chunk async for chunk in chunks])

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _request(prompt: Prompt, sampling: Sampling) -> pb.GenerateRequest:
    if isinstance(stop := sampling.get("stop"), str):
        sampling = {**sampling, "stop": [stop]}
    request = pb.GenerateRequest()
    for field, value in sampling.items():
        try:
            request.sampling.MergeFrom(pb.Sampling(**{field: value}))  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{field}: {error}", field) from None
    try:
        if isinstance(prompt, str):
            request.prompt = prompt
        else:
            for item in prompt:
                if isinstance(item, Mapping):
                    request.messages.add(**item)
                else:
                    request.token_ids.append(item)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"prompt: {error}", "prompt") from None
    return request


def _chunk(response: pb.GenerateResponse) -> Chunk:
    chunk = Chunk(
        text=response.text,
        token_ids=list(response.token_ids),
        index=response.index,
        finish_reason=response.finish_reason or None,
    )
    if response.HasField("usage"):
        usage, route = response.usage, response.route
        chunk.usage = Usage(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens,
        )
        fields = {name: getattr(route, name) for name in Route.__dataclass_fields__}
        fields["prefill_worker"] = route.prefill_worker or None
        chunk.route = Route(**fields)
    return chunk


def _error(code: grpc.StatusCode, details: str | None, address: str) -> Exception:
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidRequestError(details or code.name)
    if code == grpc.StatusCode.UNAVAILABLE:
        return UnavailableError(f"the cluster at {address} is unavailable: {details}")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return TimeoutError("the request outlasted timeout_s")
    return SplitserveError(f"{code.name}: {details}")
