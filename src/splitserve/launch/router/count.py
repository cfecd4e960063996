"""How many processes a router has."""

import contextlib
import math
from pathlib import Path

from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.worker.cores import cpu_limit, usable_cores

_WITHOUT_LIMIT = 4  # a container that has none sees every core of its machine
_PROCESS_BYTES = 768 << 20  # with a large vocabulary and its grammar compiler; as in the chart
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def process_count(config: Config) -> int:
    if count := config.api_server_count:
        if count > 1 and not config.redis_url:
            raise StartupError(
                f"api_server_count is {count}, and without Redis each process would have stored "
                "responses and quotas of its own; set --redis-url, or --api-server-count 1"
            )
        return count
    if not config.redis_url:
        return 1
    count = min(len(usable_cores()), math.ceil(cpu_limit() or _WITHOUT_LIMIT))
    with contextlib.suppress(OSError, ValueError):  # no container limit: no file, or "max"
        count = min(count, int(_MEMORY_LIMIT.read_text()) // _PROCESS_BYTES)
    return max(count, 1)
