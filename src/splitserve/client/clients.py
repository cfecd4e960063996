"""The blocking client and the asyncio one. Both resume a broken stream by themselves."""

import asyncio
import time
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from splitserve.client.messages import (
    detokenize_request,
    generate_request,
    read_chunk,
    tokenize_request,
)
from splitserve.client.options import Prompt, Sampling, TokenizeOptions
from splitserve.client.resume import Resumption
from splitserve.client.routers import Connection, Routers
from splitserve.core.errors import AuthenticationError
from splitserve.core.outputs import Chunk, Completion, join_chunks

_DEFAULT_ADDRESS = "127.0.0.1:50051"


class _Base:
    _api: Any  # grpc, or grpc.aio

    def __init__(
        self,
        address: str | Sequence[str] = _DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
        resume_timeout_s: float = 60.0,
        keepalive_s: float = 5.0,
    ) -> None:
        """`address` may list several routers, which are tried in order.

        `tls` is True for the public authorities, or a PEM file of those to trust. A broken stream
        is sent again for up to `resume_timeout_s`. A router is pinged every `keepalive_s`, and is
        left if it does not answer in twice that time.
        """
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise AuthenticationError("the API key has a character that is not printable ASCII")
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._routers = Routers(self._api, address, tls, resume_timeout_s, keepalive_s)

    @property
    def address(self) -> str:
        """The router that the next call goes to."""
        return self._routers.current.address

    def _generate(self, connection: Connection, request: Any, resumption: Resumption) -> Any:
        if resumption.token:
            request.resume_token = resumption.token
        timeout_s = resumption.timeout_s(time.monotonic())
        return connection.stub.Generate(request, timeout=timeout_s, metadata=self._metadata)


class Client(_Base):
    """Threads may share one."""

    _api = grpc

    def stream(
        self,
        prompt: Prompt,
        *,
        timeout_s: float | None = None,
        resume_token: str | None = None,
        **sampling: Unpack[Sampling],
    ) -> Generator[Chunk, None, None]:
        """Closing the generator cancels the request."""
        request = generate_request(prompt, {**sampling, "resume_token": resume_token or None})
        resumption = self._routers.begin(timeout_s, resume_token)
        while not resumption.is_complete:
            connection, call = self._routers.acquire(), None
            try:
                call = self._generate(connection, request, resumption)
                for response in call:
                    resumption.note_chunk(chunk := read_chunk(response))
                    yield chunk
                return
            except grpc.RpcError as error:
                pause_s = self._routers.recover(connection, error, resumption)
            finally:
                if call:
                    call.cancel()
                self._release(connection)
            time.sleep(pause_s)

    def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Completion:
        return join_chunks(list(self.stream(prompt, timeout_s=timeout_s, **sampling)))

    def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        return list((self._ask("Tokenize", tokenize_request(prompt, options))).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((self._ask("Detokenize", detokenize_request(token_ids))).text)

    def close(self) -> None:
        for channel in self._routers.close():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, method: str, request: object) -> Any:
        resumption = self._routers.begin()
        while True:
            connection = self._routers.acquire()
            try:
                return getattr(connection.stub, method)(request, metadata=self._metadata)
            except grpc.RpcError as error:
                pause_s = self._routers.recover(connection, error, resumption)
            finally:
                self._release(connection)
            time.sleep(pause_s)

    def _release(self, connection: Connection) -> None:
        if self._routers.release(connection):
            connection.channel.close()


class AsyncClient(_Base):
    """Make it inside the event loop that will use it."""

    _api = grpc.aio

    async def stream(
        self,
        prompt: Prompt,
        *,
        timeout_s: float | None = None,
        resume_token: str | None = None,
        **sampling: Unpack[Sampling],
    ) -> AsyncGenerator[Chunk, None]:
        """Closing the generator, or cancelling its task, cancels the request."""
        request = generate_request(prompt, {**sampling, "resume_token": resume_token or None})
        resumption = self._routers.begin(timeout_s, resume_token)
        while not resumption.is_complete:
            connection, call = self._routers.acquire(), None
            try:
                call = self._generate(connection, request, resumption)
                async for response in call:
                    resumption.note_chunk(chunk := read_chunk(response))
                    yield chunk
                return
            except grpc.RpcError as error:
                pause_s = self._routers.recover(connection, error, resumption)
            finally:
                if call:
                    call.cancel()
                await self._release(connection)
            await asyncio.sleep(pause_s)

    async def generate(
        self, prompt: Prompt, *, timeout_s: float | None = None, **sampling: Unpack[Sampling]
    ) -> Completion:
        chunks = self.stream(prompt, timeout_s=timeout_s, **sampling)
        return join_chunks([chunk async for chunk in chunks])

    async def tokenize(
        self, prompt: str | Sequence[Mapping[str, Any]], **options: Unpack[TokenizeOptions]
    ) -> list[int]:
        return list((await self._ask("Tokenize", tokenize_request(prompt, options))).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        return str((await self._ask("Detokenize", detokenize_request(token_ids))).text)

    async def close(self) -> None:
        for channel in self._routers.close():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _ask(self, method: str, request: object) -> Any:
        resumption = self._routers.begin()
        while True:
            connection = self._routers.acquire()
            try:
                return await getattr(connection.stub, method)(request, metadata=self._metadata)
            except grpc.RpcError as error:
                pause_s = self._routers.recover(connection, error, resumption)
            finally:
                await self._release(connection)
            await asyncio.sleep(pause_s)

    async def _release(self, connection: Connection) -> None:
        if self._routers.release(connection):
            await connection.channel.close()
