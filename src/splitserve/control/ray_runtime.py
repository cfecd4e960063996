"""Joins a Ray cluster, or starts a private one that talks to loopback only."""

import contextlib
import logging
import os
import re
import secrets
import signal
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from splitserve.environment import temporary_environment
from splitserve.errors import StartupError
from splitserve.network import split_address

_OBJECT_STORE_BYTES = 80 * 2**20  # Ray's minimum; nothing large travels through Ray
_CONNECT_S = 10


@contextlib.contextmanager
def ray_runtime(address: str | None, namespace: str) -> Iterator[None]:
    """Ray reads these variables as it is imported, so nothing may import it before."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after shutdown starts a Ray of its own
    if not address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # 0 binds loopback, on Linux too
        os.environ.setdefault("RAY_worker_niceness", "0")  # Ray would put workers behind all else
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            try:
                if re.fullmatch(r"[^/]+:\d+", address):  # Ray would keep trying for many minutes
                    socket.create_connection(split_address(address), _CONNECT_S).close()
                ray.init(address, namespace=namespace, logging_level=logging.ERROR)
            except (OSError, ValueError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise StartupError(f"cannot join Ray at {address}: {cause}") from None
        else:
            # Under /tmp rather than TMPDIR: Ray's socket paths must fit in 107 bytes.
            home = stack.enter_context(
                tempfile.TemporaryDirectory(
                    prefix="splitserve-", dir="/tmp", ignore_cleanup_errors=True
                )
            )
            # Without this file in its HOME, Ray's head asks cloud metadata servers where it is.
            Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            token = Path(home, ".ray", "auth_token")  # or Ray makes one, and prints where
            token.parent.mkdir(0o700)
            token.touch(0o600)
            token.write_text(secrets.token_hex(32))
            stack.callback(ray.shutdown)
            with temporary_environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                ray.init(
                    "local",
                    namespace=namespace,
                    num_cpus=0,  # workers claim cores themselves; this starts no idle processes
                    include_dashboard=False,
                    object_store_memory=_OBJECT_STORE_BYTES,
                    logging_level=logging.ERROR,
                    _temp_dir=home,
                )
        signal.signal(signal.SIGTERM, on_terminate)  # Ray puts its own in place
        yield
