"""Starts Ray, or joins it, so that it tells nothing to anyone outside its cluster.

Ray reads some variables as it is imported, so nothing may import it before these functions run.

A pod's node is not started by `ray start`. That command's head reports to Ray's makers even that
usage statistics are off, and its `--block` outlives a raylet that exits cleanly. So this module
uses `ray._private`, which ties it to the versions of Ray that it was run on.
"""

import contextlib
import functools
import logging
import os
import re
import secrets
import signal
import site
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from splitserve.core.environment import temporary_environment
from splitserve.core.errors import StartupError
from splitserve.rpc.network import is_loopback, split_address

logger = logging.getLogger(__name__)
_SMALL_NODE: dict[str, Any] = {
    "num_cpus": 0,  # workers claim cores themselves; this starts no idle processes
    "include_dashboard": False,
    "object_store_memory": 80 * 2**20,  # Ray's minimum; nothing large travels through Ray
}
_ESSENTIAL_PROCESSES = ("raylet", "gcs_server")
_CONNECT_S = 10


class RayNode(NamedTuple):
    home: str
    is_alive: Callable[[], bool]


@contextlib.contextmanager
def ray_runtime(
    address: str | None, namespace: str, node_home: str | None = None
) -> Iterator[None]:
    """Makes this process a driver of the Ray at `address`, or of a private one on loopback.

    `node_home` tells which of this machine's nodes to work from.
    """
    _prepare(is_loopback_only=not address, starts_node=not address)
    import ray

    with contextlib.ExitStack() as stack:
        if address:
            stack.callback(ray.shutdown)
            try:
                if re.fullmatch(r"[^/]+:\d+", address):  # Ray would keep trying for many minutes
                    socket.create_connection(split_address(address), _CONNECT_S).close()
                own = {"_temp_dir": node_home, "log_to_driver": False} if node_home else {}
                _init(address, namespace=namespace, **own)
            except (OSError, ValueError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise StartupError(f"cannot join Ray at {address}: {cause}") from None
        else:
            home = stack.enter_context(_private_home())
            token = Path(home, ".ray", "auth_token")  # or Ray makes one, and prints where
            token.parent.mkdir(0o700)
            token.touch(0o600)
            token.write_text(secrets.token_hex(32))
            stack.callback(ray.shutdown)
            with _as_home(home), _in_own_sessions():
                _init("local", namespace=namespace, _temp_dir=home, **_SMALL_NODE)
        yield


@contextlib.contextmanager
def ray_node(host: str, head_address: str, labels: dict[str, str] | None) -> Iterator[RayNode]:
    """Runs a node. One with no labels is the head, and any other waits for the head."""
    _prepare(is_loopback(host), starts_node=True)
    import ray

    with _private_home() as home, contextlib.ExitStack() as stack:
        if labels is not None:
            _await_head(head_address)
        try:
            with _as_home(home):
                if labels is None:
                    stack.callback(ray.shutdown)
                    node = _start_head(host, split_address(head_address)[1], home)
                else:
                    node = _join(host, head_address, home, labels)
                    stack.callback(node.kill_all_processes, check_alive=False, allow_graceful=True)
        except Exception as error:  # Ray raises the base class too
            raise StartupError(f"Ray cannot start: {' '.join(str(error).split())}") from None

        def is_alive() -> bool:
            return not any(kind in _ESSENTIAL_PROCESSES for kind, _ in node.dead_processes())

        yield RayNode(home, is_alive)


def declare_dead(node_id: str) -> None:
    """Ray's public API only asks a living node to end. This is the call that a node ends with."""
    import ray
    from ray._private.gcs_utils import create_gcs_channel
    from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc

    messages: Any = gcs_service_pb2
    death = {"reason": "UNEXPECTED_TERMINATION", "reason_message": "its container has ended"}
    request = messages.UnregisterNodeRequest(node_id=bytes.fromhex(node_id), node_death_info=death)
    with create_gcs_channel(ray.get_runtime_context().gcs_address) as channel:
        gcs_service_pb2_grpc.NodeInfoGcsServiceStub(channel).UnregisterNode(request, _CONNECT_S)


def _prepare(is_loopback_only: bool, starts_node: bool) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a call after shutdown starts a Ray of its own
    if is_loopback_only:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # 0 binds loopback, on Linux too
    if starts_node:
        os.environ.setdefault("RAY_worker_niceness", "0")  # Ray would put workers behind all else


@contextlib.contextmanager
def _private_home() -> Iterator[str]:
    # Under /tmp rather than TMPDIR: Ray's socket paths must fit in 107 bytes.
    with tempfile.TemporaryDirectory("", "splitserve-", "/tmp", ignore_cleanup_errors=True) as home:
        # Without this file in its HOME, Ray's head asks cloud metadata servers where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield home


def _as_home(home: str) -> contextlib.AbstractContextManager[None]:
    return temporary_environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()})


@contextlib.contextmanager
def _in_own_sessions() -> Iterator[None]:
    """Or a SIGTERM to this process's group would end Ray under the workers that are to drain.

    Linux kills Ray's processes when this one dies. Elsewhere Ray needs the group for that.
    """
    from ray._private import services

    popen = services.ConsolePopen
    detached = functools.partial(popen, start_new_session=sys.platform == "linux")
    vars(services).update(ConsolePopen=detached)
    try:
        yield
    finally:
        vars(services).update(ConsolePopen=popen)


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray installs a handler of its own, which would cut a drain short."""
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@_keeping_sigterm()
def _init(address: str, **options: Any) -> None:
    import ray

    ray.init(address, logging_level=logging.ERROR, **options)


def _start_head(host: str, port: int, home: str) -> Any:
    """The chart passes the Redis that outlives it in RAY_REDIS_ADDRESS and the variables below."""
    from ray._private import worker

    os.environ["RAY_GCS_SERVER_PORT"] = str(port)
    _init(
        "local",
        num_gpus=0,
        log_to_driver=False,
        _node_ip_address=host,
        _temp_dir=home,
        _redis_username=os.environ.get("REDIS_USERNAME", ""),
        _redis_password=os.environ.get("REDIS_PASSWORD", ""),
        **_SMALL_NODE,
    )
    return worker._global_node


@_keeping_sigterm()
def _join(host: str, head_address: str, home: str, labels: dict[str, str]) -> Any:
    """Starts a node in the way that ray.cluster_utils does."""
    from ray._private import node, parameter

    parameters = parameter.RayParams(
        gcs_address=head_address,
        node_ip_address=host,
        temp_dir=home,
        labels=labels,
        num_gpus=0,  # the pod's worker has them all, and Ray hands out none
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **_SMALL_NODE,
    )
    return node.Node(parameters, shutdown_at_exit=False)


def _await_head(address: str) -> None:
    has_logged = False
    while True:
        try:
            return socket.create_connection(split_address(address), 5).close()
        except OSError as error:
            if not has_logged:
                logger.info("waiting for Ray's head at %s (%s)", address, error)
            has_logged = True
            time.sleep(1)
