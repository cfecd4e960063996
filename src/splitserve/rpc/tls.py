"""Reads certificates, so that a bad one is a clear error, and opens clients' channels."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc

from splitserve.core.errors import StartupError
from splitserve.rpc.network import client_options


def read_key_pair(certfile: str, keyfile: str) -> tuple[bytes, bytes]:
    """Gives the key and the chain, in gRPC's order."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
        return Path(keyfile).read_bytes(), Path(certfile).read_bytes()
    except OSError as error:
        raise StartupError(
            f"{certfile} and {keyfile} must be a PEM certificate and its unencrypted key: "
            f"{error.strerror}"
        ) from None


def open_channel(
    api: Any, address: str, tls: bool | str | Path, options: Sequence[tuple[str, int]] = ()
) -> Any:
    """`api` is `grpc` or `grpc.aio`. `tls` may name the authorities to trust."""
    options = [*options, *client_options(address)]
    if not tls:
        return api.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(None if tls is True else read_authority(tls))
    return api.secure_channel(address, credentials, options)


def read_authority(file: str | Path) -> bytes:
    try:
        ssl.create_default_context(cafile=file)
        return Path(file).read_bytes()
    except OSError as error:
        raise StartupError(f"{file} must hold PEM certificates: {error.strerror}") from None
