"""The first process of a worker's pod, or the head's: its Ray node, its readiness and its drain."""

import contextlib
import logging
import os
import time
from pathlib import Path

import psutil

from splitserve.config import Config
from splitserve.control.ray_runtime import RayNode, ray_node
from splitserve.control.worker_mark import last_beat, warm_worker
from splitserve.core.errors import SplitserveError, StartupError
from splitserve.core.stall_watchdog import FATAL_TIMEOUTS

logger = logging.getLogger(__name__)
# Of a Ray node.
POD_LABEL = "splitserve/pod"
STARTED_LABEL = "splitserve/started"
_READY = Path("/tmp/ready")  # the chart's probe looks for it; a port would rule out hostNetwork
_POLL_S = 0.2
_EXIT_S = 10  # that a worker may need after its drain
_DAY_S = 86_400
_RAY_IN_A_POD = {
    "RAY_LOG_TO_STDERR": "1",  # so that a worker's lines are its pod's log
    "RAY_BACKEND_LOG_LEVEL": "error",
    "RAY_LOGGER_LEVEL": "error",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # the worker has all the pod's GPUs
    "RAY_memory_monitor_refresh_ms": "0",  # it would end a worker that fits its limit
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",  # old and new images meet in a rollout
    "RAY_gcs_rpc_server_reconnect_timeout_s": str(_DAY_S),  # for which a node outlives its head
    "RAY_health_check_failure_threshold": str(_DAY_S // 3),  # of 3 s each; see `lost_nodes`
}


def pod_node(config: Config, is_head: bool = False) -> contextlib.AbstractContextManager[RayNode]:
    if not (config.ray_address and (name := os.environ.get("POD_NAME"))):
        raise StartupError("this runs in the chart's pods, which set POD_NAME and ray_address")
    os.environ.update(_RAY_IN_A_POD | dict(os.environ))
    labels = None if is_head else {POD_LABEL: name, STARTED_LABEL: str(time.time_ns())}
    return ray_node(config.host, config.ray_address, labels)


def run_node(config: Config, is_head: bool) -> None:
    """Until it is interrupted. It then drains its worker, which needs no controller."""
    with pod_node(config, is_head) as node:
        try:
            _watch(node, FATAL_TIMEOUTS * config.liveness_timeout_s)
            raise SplitserveError("this pod's Ray node has ended")
        finally:
            _READY.unlink(missing_ok=True)
            _drain(node.home, config.drain_timeout_s + _EXIT_S)


def _watch(node: RayNode, limit_s: float) -> None:
    """Kills a frozen worker, which the controller could not tell from a broken network."""
    beat, frozen_s = 0, 0.0
    while node.is_alive():
        time.sleep(_POLL_S)
        if not (worker := warm_worker(node.home)):
            _READY.unlink(missing_ok=True)
            continue
        _READY.touch()
        before, beat = beat, last_beat(node.home)
        frozen_s = frozen_s + _POLL_S if beat == before else 0  # a pause of this one does not count
        if frozen_s > limit_s:
            logger.error("the worker has been frozen for %g s, so it is killed", limit_s)
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()
            frozen_s = 0


def _drain(home: str, limit_s: float) -> None:
    if worker := warm_worker(home):
        logger.info("the pod is ending, so its worker drains")
        deadline_s = time.monotonic() + limit_s
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.terminate()
        while warm_worker(home) == worker and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)
