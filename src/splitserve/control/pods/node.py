"""The first process of a RayCluster's pod: its Ray node, its probes, and its drain."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil

from splitserve.config import Config
from splitserve.control.ray_runtime import RayNode, ray_node
from splitserve.control.worker_mark import warm_worker
from splitserve.core.errors import SplitserveError, StartupError
from splitserve.rpc.network import listen

logger = logging.getLogger(__name__)
POD_LABEL = "splitserve/pod"  # of a Ray node
_POLL_S = 0.2
_EXIT_S = 10  # that a worker may need after its drain
_RAY_IN_A_POD = {
    "RAY_LOG_TO_STDERR": "1",  # so that a worker's lines are its pod's log
    "RAY_BACKEND_LOG_LEVEL": "error",
    "RAY_LOGGER_LEVEL": "error",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # the worker has all the pod's GPUs
    "RAY_memory_monitor_refresh_ms": "0",  # it would end a worker that fits its limit
}


def pod_node(
    config: Config, is_head: bool = False, while_waiting: Callable[[], None] = lambda: None
) -> contextlib.AbstractContextManager[RayNode]:
    if not (config.ray_address and (name := os.environ.get("POD_NAME"))):
        raise StartupError("this runs in the chart's pods, which set POD_NAME and ray_address")
    os.environ.update(_RAY_IN_A_POD | dict(os.environ))
    labels = None if is_head else {POD_LABEL: name}
    return ray_node(config.host, config.ray_address, labels, while_waiting)


def run_node(config: Config, is_head: bool) -> None:
    """Until it is interrupted. It then drains its worker, which needs no controller."""
    node: RayNode | None = None

    def is_ready() -> bool:
        return bool(node and (is_head or warm_worker(node.home)))

    with _probes(config, is_ready), pod_node(config, is_head) as started:
        try:
            node = started
            while started.is_alive():
                time.sleep(_POLL_S)
            raise SplitserveError("this pod's Ray node has ended")
        finally:
            node = None
            _drain(started.home, config.drain_timeout_s + _EXIT_S)


def _drain(home: str, limit_s: float) -> None:
    if worker := warm_worker(home):
        logger.info("the pod is ending, so its worker drains")
        deadline_s = time.monotonic() + limit_s
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.terminate()
        while warm_worker(home) == worker and time.monotonic() < deadline_s:
            time.sleep(_POLL_S)


@contextlib.contextmanager
def _probes(config: Config, is_ready: Callable[[], bool]) -> Iterator[None]:
    class Probe(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            statuses = {"/healthz": 200, "/readyz": 200 if is_ready() else 503}
            self.send_response(statuses.get(self.path, 404))
            self.end_headers()

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    listener = listen(config.host, config.http_port, "--http-port")
    with ThreadingHTTPServer(("", 0), Probe, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
