"""Opens the target that a URL names."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from urllib.parse import SplitResult, urlsplit

import aiohttp
import grpc

from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.loadtest.targets.grpc_target import GrpcTarget
from splitserve.loadtest.targets.openai_target import OpenAITarget
from splitserve.loadtest.targets.target import Inspector, ServerInfo, Target, authorization
from splitserve.rpc.network import is_loopback
from splitserve.rpc.tls import open_channel

_CONNECT_TIMEOUT_S = 10
_SCHEMES = ("http", "https", "grpc", "grpcs")


@contextlib.asynccontextmanager
async def open_target(
    url: str,
    *,
    model: str | None = None,
    api_keys: Sequence[str] = (),
    status_url: str | None = None,
    admin_token: str = "",
) -> AsyncIterator[Target]:
    """Tenants take the keys in turn. `status_url` is the HTTP side of a gRPC target."""
    parts = _parse(url, _SCHEMES)
    if not all(key.isascii() and key.isprintable() for key in (*api_keys, admin_token)):
        raise SplitserveError("an API key or the admin token has a character that is not ASCII")
    # A connection for each request: an idle one holds a thread of llama.cpp's, and a server
    # that closes one just as it is reused would be blamed for an error.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        headers = authorization(api_keys, 0)
        if parts.scheme in ("http", "https"):
            inspector = Inspector(http, _root(parts), headers, admin_token)
            yield OpenAITarget(await inspector.describe(inspector.root, model), api_keys, inspector)
            return
        info = ServerInfo(f"{parts.scheme}://{parts.netloc}", model)
        http_side = None
        if status_url:
            root = _root(_parse(status_url, ("http", "https")))
            http_side = Inspector(http, root, headers, admin_token)
            info = await http_side.describe(info.url, model)
        own = [("grpc.use_local_subchannel_pool", 1)]  # or all targets share one connection
        async with open_channel(grpc.aio, parts.netloc, parts.scheme == "grpcs", own) as channel:
            await _connect(channel, info.url)
            yield GrpcTarget(info, api_keys, http_side, channel)


def is_local(url: str) -> bool:
    return is_loopback(_parse(url, _SCHEMES).hostname or "")


async def is_splitserve(url: str) -> bool:
    """Whether the server is splitserve, as far as a caller with no key can tell."""
    parts = _parse(url, _SCHEMES)
    if parts.scheme in ("grpc", "grpcs"):  # no other server has this API
        return True
    async with aiohttp.ClientSession() as http:
        return await Inspector(http, _root(parts), {}, "").has_splitserve_metrics()


def _parse(url: str, schemes: tuple[str, ...]) -> SplitResult:
    if "@" in url or "?" in url:
        raise SplitserveError("a URL is stored in results, so it takes no credentials or query")
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        has_default_port = "grpc" not in parts.scheme
        if parts.scheme in schemes and parts.hostname and (parts.port or has_default_port):
            return parts
    forms = " or ".join(f"{scheme}://host:port" for scheme in schemes)
    raise SplitserveError(f"cannot use the URL {url!r}; write {forms}")


def _root(parts: SplitResult) -> str:
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


async def _connect(channel: grpc.aio.Channel, url: str) -> None:
    states = grpc.ChannelConnectivity
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            while (state := channel.get_state(try_to_connect=True)) != states.TRANSIENT_FAILURE:
                if state == states.READY:
                    return
                await channel.wait_for_state_change(state)
    raise UnavailableError(f"no server answers gRPC at {url}")
