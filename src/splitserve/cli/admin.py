"""Calls a router's /admin routes, and reads its metrics."""

import ssl
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from splitserve.config import load_config
from splitserve.core.errors import SplitserveError, UnavailableError
from splitserve.rpc.tls import read_authority

if TYPE_CHECKING:
    import httpx

Url = Annotated[str, typer.Option(help="The router's HTTP address. Default: as up's.")]
AdminToken = Annotated[str, typer.Option(help="Default: SPLITSERVE_ADMIN_TOKEN.")]
CaCerts = Annotated[Path | None, typer.Option(help="The authority of the router's certificate.")]
_CONNECT_S = 5.0


class NoRouterError(UnavailableError):
    """Nothing listens at the address, or something else does."""


def router_url(url: str, ca_certs: Path | str | None) -> str:
    """With its scheme. An empty `url` is taken from the local configuration."""
    from splitserve.rpc.network import join_address, reachable_host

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
    """The JSON reply. An empty `url` or `admin_token` is taken from the local configuration."""
    url = router_url(url, ca_certs)
    response = _send(url, admin_token, method, path, body, ca_certs, timeout_s)
    try:
        content: dict[str, Any] = {**response.json()}
        if not response.is_success:
            raise SplitserveError(f"{url}: {content['error']['message']}")
    except (ValueError, LookupError, TypeError):
        raise NoRouterError(f"{url} is not a splitserve router") from None
    return content


def fetch_metrics(url: str, admin_token: str, ca_certs: Path | None, timeout_s: float) -> str:
    """`url` is from `router_url`."""
    response = _send(url, admin_token, "GET", "/metrics", None, ca_certs, timeout_s)
    if not response.is_success:
        raise NoRouterError(f"{url}/metrics answers with status {response.status_code}")
    return response.text


def _send(
    url: str,
    admin_token: str,
    method: str,
    path: str,
    body: object,
    ca_certs: Path | str | None,
    timeout_s: float,
) -> "httpx.Response":
    import httpx

    from splitserve.rpc.network import is_loopback

    token = load_config({"admin_token": admin_token or None}).admin_token
    if ca_certs:
        read_authority(ca_certs)  # for its clear error
    try:
        return httpx.request(
            method,
            url + path,
            json=body,
            headers={"authorization": f"Bearer {token}"} if token else {},
            verify=ssl.create_default_context(cafile=ca_certs) if ca_certs else True,
            timeout=httpx.Timeout(timeout_s, connect=_CONNECT_S),
            trust_env=not is_loopback(httpx.URL(url).host),
        )
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.InvalidURL, ValueError) as error:
        if "SSL" in str(error):
            raise UnavailableError(f"TLS to {url} failed ({error}): check --ca-certs") from None
        raise NoRouterError(f"no router answers HTTP at {url}: {error}") from None
    except httpx.HTTPError as error:
        raise UnavailableError(f"no reply from {url}: {error}") from None
