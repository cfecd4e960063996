"""How the parts of a cluster reach each other: with its secret, and under mutual TLS if set."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from splitserve.config import Config
from splitserve.rpc.network import check_guarded, grpc_server, keepalive
from splitserve.rpc.tls import read_authority, read_key_pair

CERTIFIED_NAME = "splitserve"  # of every part, since their addresses are not known in advance
_SECRET_KEY = "splitserve-secret"


class Channels:
    def __init__(self, config: Config) -> None:
        secret = config.cluster_secret
        self._secret = secret
        self.metadata = ((_SECRET_KEY, secret),) if secret else ()  # for every call
        self._is_guarded = bool(secret or config.cluster_certfile or config.allow_unauthenticated)
        # Messages are bounded by the model's context and the pool's block size.
        self._options = [("grpc.max_receive_message_length", -1), *keepalive(config.peer_timeout_s)]
        self._serving: grpc.ServerCredentials | None = None
        self._calling: grpc.ChannelCredentials | None = None
        if config.cluster_certfile and config.cluster_keyfile and config.cluster_ca_certs:
            pair = read_key_pair(config.cluster_certfile, config.cluster_keyfile)
            authority = read_authority(config.cluster_ca_certs)
            self._serving = grpc.ssl_server_credentials([pair], authority, require_client_auth=True)
            self._calling = grpc.ssl_channel_credentials(authority, *pair)

    def check(self, host: str) -> None:
        check_guarded(host, self._is_guarded, "--cluster-secret")

    def server(self, host: str, port: int, setting: str) -> tuple[grpc.aio.Server, int]:
        self.check(host)
        guards = [_Guard(self._secret)] if self._secret else []
        return grpc_server(host, port, setting, self._options, self._serving, guards)

    def channel(self, address: str) -> grpc.aio.Channel:
        options: list[tuple[str, Any]] = [
            *self._options,
            ("grpc.enable_http_proxy", 0),
            # A new channel must not inherit the back-off of one to a dead worker on the same port.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if not self._calling:
            return grpc.aio.insecure_channel(address, options)
        options.append(("grpc.ssl_target_name_override", CERTIFIED_NAME))
        return grpc.aio.secure_channel(address, self._calling, options)


class _Guard(grpc.aio.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        self._secret = secret.encode()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(_SECRET_KEY, "")
        if secrets.compare_digest(given.encode(errors="replace"), self._secret):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the caller lacks its cluster_secret")
