"""Starts a Ray node that tells nothing to anyone outside its cluster.

Not `ray start`: its head reports to Ray's makers even that usage statistics are off.
"""

import contextlib
import logging
import os
import signal
import site
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitserve.core.environment import temporary_environment
from splitserve.core.errors import StartupError
from splitserve.rpc.network import is_loopback, split_address

logger = logging.getLogger(__name__)
SMALL_NODE: dict[str, Any] = {
    "num_cpus": 0,  # workers claim cores themselves; this starts no idle processes
    "include_dashboard": False,
    "object_store_memory": 80 * 2**20,  # Ray's minimum; nothing large travels through Ray
}
_ESSENTIAL = ("raylet", "gcs_server")


class RayNode(NamedTuple):
    home: str
    is_alive: Callable[[], bool]


def prepare_ray(is_loopback_only: bool, is_own: bool) -> None:
    """Ray reads these variables as it is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after shutdown starts a Ray of its own
    if is_loopback_only:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # 0 binds loopback, on Linux too
    if is_own:
        os.environ.setdefault("RAY_worker_niceness", "0")  # Ray would put workers behind all else


@contextlib.contextmanager
def private_home() -> Iterator[str]:
    # Under /tmp rather than TMPDIR: Ray's socket paths must fit in 107 bytes.
    with tempfile.TemporaryDirectory("", "splitserve-", "/tmp", ignore_cleanup_errors=True) as home:
        # Without this file in its HOME, Ray's head asks cloud metadata servers where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield home


def as_home(home: str) -> contextlib.AbstractContextManager[None]:
    return temporary_environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()})


@contextlib.contextmanager
def ray_node(
    host: str,
    head_address: str,
    labels: dict[str, str] | None,
    while_waiting: Callable[[], None] = lambda: None,
) -> Iterator[RayNode]:
    """With no labels it is the head. Any other waits for that. Nothing may import Ray before."""
    prepare_ray(is_loopback(host), is_own=True)
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    with private_home() as home, contextlib.ExitStack() as stack:
        if labels is not None:
            _await_head(head_address, while_waiting)
        try:
            with as_home(home):
                if labels is None:
                    stack.callback(ray.shutdown)
                    node = _start_head(host, split_address(head_address)[1], home)
                else:
                    node = _join(host, head_address, home, labels)
                    stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True)
        except Exception as error:  # Ray raises the base class too
            raise StartupError(f"Ray cannot start: {' '.join(str(error).split())}") from None
        signal.signal(signal.SIGTERM, on_terminate)  # Ray puts its own in place
        yield RayNode(home, lambda: not any(k in _ESSENTIAL for k, _ in node.dead_processes()))


def _start_head(host: str, port: int, home: str) -> Any:
    """KubeRay passes the Redis that outlives it in RAY_REDIS_ADDRESS and the variables below."""
    import ray

    os.environ["RAY_GCS_SERVER_PORT"] = str(port)
    ray.init(
        "local",
        num_gpus=0,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address=host,
        _temp_dir=home,
        _redis_username=os.environ.get("REDIS_USERNAME", ""),
        _redis_password=os.environ.get("REDIS_PASSWORD", ""),
        **SMALL_NODE,
    )
    return ray._private.worker._global_node


def _join(host: str, head_address: str, home: str, labels: dict[str, str]) -> Any:
    """As ray.cluster_utils does."""
    from ray._private import node, parameter

    parameters = parameter.RayParams(
        gcs_address=head_address,
        node_ip_address=host,
        temp_dir=home,
        labels=labels,
        num_gpus=0,  # the pod has them all
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **SMALL_NODE,
    )
    return node.Node(parameters, shutdown_at_exit=False)


def _await_head(address: str, while_waiting: Callable[[], None]) -> None:
    has_said = False
    while True:
        try:
            return socket.create_connection(split_address(address), 5).close()
        except OSError as error:
            if not has_said:
                logger.info("waiting for Ray's head at %s (%s)", address, error)
            has_said = True
            while_waiting()
            time.sleep(1)
