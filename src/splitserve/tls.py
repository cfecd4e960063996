"""Reads certificates, so that a bad one is a clear error at start."""

import ssl
from pathlib import Path

from splitserve.errors import StartupError


def read_key_pair(certfile: str, keyfile: str) -> tuple[bytes, bytes]:
    """The key and the chain, in gRPC's order."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
        return Path(keyfile).read_bytes(), Path(certfile).read_bytes()
    except OSError as error:
        raise StartupError(
            f"{certfile} and {keyfile} must be a PEM certificate and its unencrypted key: "
            f"{error.strerror}"
        ) from None


def read_authority(file: str | Path) -> bytes:
    try:
        ssl.create_default_context(cafile=file)
        return Path(file).read_bytes()
    except OSError as error:
        raise StartupError(f"{file} must hold PEM certificates: {error.strerror}") from None
