"""Assembles a router."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass

import grpc
import uvicorn

from splitserve.config import Config
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.router.admission.keys import Keys
from splitserve.router.api.http.connections import (
    IDLE_S,
    MAX_AGE_S,
    CloseOldConnections,
    connection_limit,
    limited_protocol,
)
from splitserve.router.api.protocols import add_grpc_services, http_app
from splitserve.router.core import Router
from splitserve.router.processes.siblings import Siblings
from splitserve.router.workers.registry import WorkerRegistry, feed_traffic
from splitserve.rpc.channels import Channels
from splitserve.rpc.network import grpc_server, keepalive, listen
from splitserve.rpc.tls import read_key_pair
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.controller_pb2 import Member

_HANDSHAKE_S = 10
_FINISH_S = 2  # for open requests, when it is stopped rather than drained
_FAREWELL_S = 1  # in which the rest are told that they will not finish


@dataclass(frozen=True)
class RunningRouter:
    router: Router
    grpc_port: int
    http_port: int
    drain: Callable[[], Awaitable[None]]  # takes no more requests, and waits for the open ones


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process has other things to stop as well, and handles its own signals


@contextlib.asynccontextmanager
async def running_router(
    config: Config, tokenizer: Tokenizer, siblings: Siblings | None = None
) -> AsyncIterator[RunningRouter]:
    keys = Keys(config)
    credentials = None
    if config.ssl_certfile and config.ssl_keyfile:
        pair = read_key_pair(config.ssl_certfile, config.ssl_keyfile)
        credentials = grpc.ssl_server_credentials([pair])
    async with contextlib.AsyncExitStack() as stack:
        directory = Directory(config.redis_url) if config.redis_url else None
        if directory:
            stack.push_async_callback(directory.close)
        awaits_all = not config.ray_cluster  # where a pod may wait for a GPU for ever
        if siblings and siblings.assignment.was_ready:
            awaits_all = False
        canaries_serve = config.canary_mode == "serve" and config.canary_share > 0
        registry = WorkerRegistry(
            tokenizer.digest,
            Channels(config),
            config.liveness_timeout_s,
            awaits_all,
            canaries_serve,
        )
        stack.push_async_callback(registry.close)
        if config.worker_addresses:
            addresses = dict.fromkeys(part.strip() for part in config.worker_addresses.split(","))
            registry.set_members([Member(id=address, address=address) for address in addresses])
        else:
            stack.callback(asyncio.create_task(registry.follow(config.controller_address)).cancel)

        if siblings:
            await siblings.await_turn(lambda: registry.ready)
        is_shared = siblings is not None
        http_socket = stack.enter_context(
            listen(config.host, config.http_port, "--http-port", is_shared)
        )
        max_connections = connection_limit(config.max_connections)
        limits = [
            ("grpc.max_allowed_incoming_connections", max_connections),
            # By default it cancels a burst of over 1,000 calls, such as a lost router's resumes.
            ("grpc.server.max_pending_requests", max_connections),
            ("grpc.server.max_pending_requests_hard_limit", max_connections),
            ("grpc.max_connection_idle_ms", IDLE_S * 1000),
            ("grpc.server_handshake_timeout_ms", _HANDSHAKE_S * 1000),
            ("grpc.max_receive_message_length", config.max_request_bytes),
            ("grpc.max_connection_age_ms", round(MAX_AGE_S * 1e3)),
            *keepalive(60),
        ]
        server, grpc_port = grpc_server(
            config.host, config.grpc_port, "--grpc-port", limits, credentials, is_shared=is_shared
        )
        router = Router(config, keys, tokenizer, registry, directory, siblings)
        stack.push_async_callback(router.close)
        feeding = feed_traffic(config.controller_address, registry, router.dispatcher.placer)
        stack.callback(asyncio.create_task(feeding).cancel)
        stack.callback(asyncio.create_task(add_grpc_services(router, server)).cancel)
        await server.start()
        options = uvicorn.Config(
            CloseOldConnections(http_app(router)),
            lifespan="off",
            log_config=None,
            access_log=False,
            http=limited_protocol(max_connections),
            ws="none",
            timeout_keep_alive=IDLE_S,
            ssl_certfile=config.ssl_certfile,
            ssl_keyfile=config.ssl_keyfile,
        )
        http = _HttpServer(options)
        serving = asyncio.create_task(http.serve([http_socket]))
        stopping: list[asyncio.Task[None]] = [serving]
        if siblings:
            siblings.note_listening(router.metrics)

        async def finish(timeout_s: float) -> None:
            if not http.should_exit:
                http.should_exit = True
                router.begin_drain()
                grace_s = config.drain_timeout_s + _FINISH_S + 2 * _FAREWELL_S
                stopping.append(asyncio.create_task(server.stop(grace_s)))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await asyncio.wait(stopping)
                    await router.finish_detached()

        try:
            drain = functools.partial(finish, config.drain_timeout_s)
            yield RunningRouter(router, grpc_port, http_socket.getsockname()[1], drain)
        finally:
            await finish(_FINISH_S)
            await registry.close()
            await finish(_FAREWELL_S)
            for connection in list(http.server_state.connections):  # of clients that do not read
                connection.transport.abort()
            await server.stop(None)
            await asyncio.gather(*stopping)
