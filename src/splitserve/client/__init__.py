"""Typed clients for the gRPC API."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from splitserve.client.messages import (
    detokenize_request,
    generate_request,
    read_chunk,
    tokenize_request,
)
from splitserve.core.errors import (
    AuthenticationError,
    InvalidRequestError,
    OverloadedError,
    SplitserveError,
    UnavailableError,
)
from splitserve.core.outputs import (
    Choice,
    Chunk,
    Completion,
    Logprob,
    Route,
    ToolCall,
    Usage,
    join_chunks,
)
from splitserve.core.sampling_params import SamplingParams
from splitserve.rpc.tls import open_channel
from splitserve.v1.inference_pb2_grpc import InferenceStub

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Choice",
    "Chunk",
    "Client",
    "Completion",
    "InvalidRequestError",
    "Logprob",
    "OverloadedError",
    "Prompt",
    "Route",
    "Sampling",
    "SplitserveError",
    "TokenizeOptions",
    "ToolCall",
    "UnavailableError",
    "Usage",
]

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Sequence[str | Sequence[int]]
"""Text, token ids, chat messages in OpenAI's form, or several texts or lists of ids."""

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class _TemplateOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]]
    chat_template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool
    reasoning_effort: str


class TokenizeOptions(_TemplateOptions, total=False):
    add_special_tokens: bool


class Sampling(SamplingParams, _TemplateOptions, total=False):
    max_tokens: int | None
    min_tokens: int
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    add_special_tokens: bool
    truncate_prompt_tokens: int
    prompt_logprobs: int
    prompt_version: str
    cache_salt: str
    prompt_cache_key: str
    prompt_cache_retention: str
    prefer_handoff: bool
    n: int
    priority: int
    logit_bias: Mapping[int, float]
    bad_words: Sequence[str]
    allowed_token_ids: Sequence[int]
    logprobs: bool
    top_logprobs: int
    echo: bool
    use_beam_search: bool
    length_penalty: float
    structured_outputs: Mapping[str, Any]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool


class Client:
    """`tls` is True for the public authorities, or a PEM file of those to trust."""

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        self._address, self._metadata = address, _authorization(api_key)
        self._channel: grpc.Channel = open_channel(grpc, address, tls)
        self._stub = InferenceStub(self._channel)

    def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Generator[Chunk, None, None]:
        """Closing the generator cancels the request."""
        call = self._stub.Generate(
            generate_request(prompt, sampling), timeout=timeout_s, metadata=self._metadata
        )
        try:
            with _our_errors(self._address):
                yield from map(read_chunk, call)
        finally:
            call.cancel()

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Completion:
        return join_chunks(list(self.stream(prompt, timeout_s=timeout_s, **sampling)))

    def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        request = tokenize_request(prompt, options)
        with _our_errors(self._address):
            return list(self._stub.Tokenize(request, metadata=self._metadata).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        request = detokenize_request(token_ids)
        with _our_errors(self._address):
            return str(self._stub.Detokenize(request, metadata=self._metadata).text)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """Make it inside the event loop that will use it."""

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
    ) -> None:
        self._address, self._metadata = address, _authorization(api_key)
        self._channel: grpc.aio.Channel = open_channel(grpc.aio, address, tls)
        self._stub = InferenceStub(self._channel)

    async def stream(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling its task, cancels the request."""
        call = self._stub.Generate(
            generate_request(prompt, sampling), timeout=timeout_s, metadata=self._metadata
        )
        try:
            with _our_errors(self._address):
                async for response in call:
                    yield read_chunk(response)
        finally:
            call.cancel()

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Completion:
        chunks = self.stream(prompt, timeout_s=timeout_s, **sampling)
        return join_chunks([chunk async for chunk in chunks])

    async def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        request = tokenize_request(prompt, options)
        with _our_errors(self._address):
            return list((await self._stub.Tokenize(request, metadata=self._metadata)).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        request = detokenize_request(token_ids)
        with _our_errors(self._address):
            return str((await self._stub.Detokenize(request, metadata=self._metadata)).text)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


@contextlib.contextmanager
def _our_errors(address: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _error(error, address) from None


def _authorization(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise AuthenticationError("the API key has a character that is not printable ASCII")
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def _error(error: Any, address: str) -> Exception:
    code, details = error.code(), error.details()
    hint_ms = dict(list(error.trailing_metadata() or ())).get("grpc-retry-pushback-ms")
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and hint_ms:
        return OverloadedError(details, int(hint_ms) / 1e3)
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return AuthenticationError(details)
    if code == grpc.StatusCode.INVALID_ARGUMENT:
        return InvalidRequestError(details or code.name)
    if code == grpc.StatusCode.UNAVAILABLE:
        return UnavailableError(f"the cluster at {address} is unavailable: {details}")
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return TimeoutError("the request outlasted timeout_s")
    return SplitserveError(f"{code.name}: {details}")
