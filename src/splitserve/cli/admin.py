"""Calls a router's /admin routes, and reads its metrics."""

import asyncio
import json
import os
import ssl
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import typer

from splitserve.config import load_config
from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.rpc.network import is_loopback, join_address, reachable_host
from splitserve.rpc.tls import read_authority

Url = Annotated[str, typer.Option(help="The router's HTTP address. Default: as up's.")]
AdminToken = Annotated[str, typer.Option(help="Default: SPLITSERVE_ADMIN_TOKEN.")]
CaCerts = Annotated[Path | None, typer.Option(help="The authority of the router's certificate.")]
_CONNECT_S = 5.0


class NoRouterError(UnavailableError):
    """Nothing listens at the address, or something else does."""


class _HttpReply(NamedTuple):
    status: int
    text: str

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


def router_url(url: str, ca_certs: Path | str | None) -> str:
    """Gives the URL with its scheme. An empty `url` is taken from the local configuration."""
    config = load_config({})
    url = url.rstrip("/") or join_address(reachable_host(config.host), config.http_port)
    if "://" not in url:
        url = f"{'https' if config.ssl_certfile or ca_certs else 'http'}://{url}"
    return url


def ask_router(
    url: str,
    admin_token: str,
    method: str,
    path: str,
    body: object = None,
    ca_certs: Path | str | None = None,
    timeout_s: float = 10.0,
) -> dict[str, Any]:
    """Gives the JSON reply. An empty `url` or `admin_token` is taken from the local configuration.

    It runs an event loop of its own, so a coroutine must call it in a thread.
    """
    url = router_url(url, ca_certs)
    reply = asyncio.run(_send(url, admin_token, method, path, body, ca_certs, timeout_s))
    try:
        content: dict[str, Any] = {**json.loads(reply.text)}
        if not reply.is_success:
            raise SplitserveError(f"{url}: {content['error']['message']}")
    except (ValueError, LookupError, TypeError):
        raise NoRouterError(f"{url} is not a splitserve router") from None
    return content


def fetch_metrics(url: str, admin_token: str, ca_certs: Path | None, timeout_s: float) -> str:
    """`url` is from `router_url`."""
    reply = asyncio.run(_send(url, admin_token, "GET", "/metrics", None, ca_certs, timeout_s))
    if not reply.is_success:
        raise NoRouterError(f"{url}/metrics answers with status {reply.status}")
    return reply.text


async def _send(
    url: str,
    admin_token: str,
    method: str,
    path: str,
    body: object,
    ca_certs: Path | str | None,
    timeout_s: float,
) -> _HttpReply:
    import aiohttp

    token = load_config({"admin_token": admin_token or None}).admin_token
    if ca_certs:
        read_authority(ca_certs)  # for its clear error
    try:
        parts = urlsplit(url)
        is_local = is_loopback(parts.hostname or "")
        # A user and a password in the URL take the token's header.
        headers = {"authorization": f"Bearer {token}"} if token and "@" not in parts.netloc else {}
        timeout = aiohttp.ClientTimeout(connect=_CONNECT_S, sock_read=timeout_s)
        async with (
            aiohttp.ClientSession(headers=headers, timeout=timeout) as http,
            http.request(
                method,
                url + path,
                json=body,
                allow_redirects=False,
                proxy=None if is_local else _proxy(url),
                ssl=_trust(ca_certs, is_local) if parts.scheme == "https" else True,
            ) as response,
        ):
            return _HttpReply(response.status, await response.text(errors="replace"))
    except aiohttp.ClientConnectorCertificateError as error:
        raise _tls_error(url, error.certificate_error) from None
    except aiohttp.ClientConnectorError as error:
        cause = error.os_error
        if isinstance(cause, ssl.SSLError):
            raise _tls_error(url, cause) from None
        if isinstance(cause, ConnectionError) and cause.errno:  # asyncio's text omits the reason
            cause = OSError(cause.errno, os.strerror(cause.errno))
        raise NoRouterError(f"no router answers HTTP at {url}: {cause}") from None
    except aiohttp.ConnectionTimeoutError:
        raise NoRouterError(f"no router answers HTTP at {url}: timed out") from None
    except aiohttp.ClientResponseError as error:  # its text has the proxy's URL and password
        raise UnavailableError(f"no reply from {url}: {error.status} {error.message}") from None
    except ValueError as error:
        raise NoRouterError(f"no router answers HTTP at {url}: {error}") from None
    except aiohttp.ClientError as error:
        problem = "timed out" if isinstance(error, TimeoutError) else error
        raise UnavailableError(f"no reply from {url}: {problem}") from None


def _tls_error(url: str, cause: Exception) -> UnavailableError:
    return UnavailableError(f"TLS to {url} failed ({cause}): check --ca-certs")


def _proxy(url: str) -> str | None:
    """aiohttp's `trust_env` would miss ALL_PROXY, and would send a password from ~/.netrc."""
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    host = parts.netloc.rpartition("@")[2]
    if not proxy or proxy_bypass(host) or proxy_bypass(parts.hostname or ""):
        return None
    exempt = {entry.strip() for entry in proxies.get("no", "").split(",")}
    if exempt & {"*", f"{parts.scheme}://{host}", f"{parts.scheme}://{parts.hostname}"}:
        return None  # these forms are common, and `proxy_bypass` does not know them
    return proxy if "://" in proxy else f"http://{proxy}"


def _trust(ca_certs: Path | str | None, is_local: bool) -> ssl.SSLContext:
    import certifi

    if ca_certs:
        return ssl.create_default_context(cafile=ca_certs)
    if not is_local and (file := os.environ.get("SSL_CERT_FILE")):
        return ssl.create_default_context(cafile=file)
    if not is_local and (folder := os.environ.get("SSL_CERT_DIR")):
        return ssl.create_default_context(capath=folder)
    return ssl.create_default_context(cafile=certifi.where())
