"""Joins a Ray cluster, or starts a private one that talks to loopback only."""

import contextlib
import logging
import re
import secrets
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from splitserve.control.ray_node import SMALL_NODE, as_home, prepare_ray, private_home
from splitserve.core.errors import StartupError
from splitserve.rpc.network import split_address

_CONNECT_S = 10


@contextlib.contextmanager
def ray_runtime(
    address: str | None, namespace: str, node_home: str | None = None
) -> Iterator[None]:
    """Nothing may import Ray before. `node_home` tells which of a machine's nodes to work from."""
    prepare_ray(is_loopback_only=not address, is_own=not address)
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            try:
                if re.fullmatch(r"[^/]+:\d+", address):  # Ray would keep trying for many minutes
                    socket.create_connection(split_address(address), _CONNECT_S).close()
                own: Any = {"_temp_dir": node_home, "log_to_driver": False} if node_home else {}
                ray.init(address, namespace=namespace, logging_level=logging.ERROR, **own)
            except (OSError, ValueError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise StartupError(f"cannot join Ray at {address}: {cause}") from None
        else:
            home = stack.enter_context(private_home())
            token = Path(home, ".ray", "auth_token")  # or Ray makes one, and prints where
            token.parent.mkdir(0o700)
            token.touch(0o600)
            token.write_text(secrets.token_hex(32))
            stack.callback(ray.shutdown)
            with as_home(home):
                ray.init(
                    "local",
                    namespace=namespace,
                    logging_level=logging.ERROR,
                    _temp_dir=home,
                    **SMALL_NODE,
                )
        signal.signal(signal.SIGTERM, on_terminate)  # Ray puts its own in place
        yield
