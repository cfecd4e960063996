"""A Redis that only this user's processes can reach."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from splitserve.control.children import child
from splitserve.errors import StartupError


@contextlib.contextmanager
def private_redis(program: str, folder: Path | None = None) -> Iterator[str]:
    """Gives its URL: a socket in a private folder, so that there is no port to collide on."""
    with tempfile.TemporaryDirectory(prefix="splitserve-", dir="/tmp") as own:
        socket = Path(folder or own, "redis.sock")
        options = ["--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", own]
        with child([program, *options]) as process:
            while not socket.exists():
                if process.poll() is not None:
                    raise StartupError(f"{program} ended with status {process.returncode}")
                time.sleep(0.01)
            yield f"unix://{socket}"
