"""A worker as a Ray actor. Ray starts it and tells when it dies; tokens never pass through Ray."""

import dataclasses
import logging
import os
import threading
from dataclasses import dataclass

import ray
import uvloop

from splitserve.config import Config
from splitserve.errors import StartupError
from splitserve.logs import configure_logging
from splitserve.worker.assignment import Assignment

logger = logging.getLogger(__name__)
_POLL_S = 30  # so that a departed controller's question does not hold a thread for good


@dataclass(frozen=True)
class WorkerState:
    phase: str = "starting"
    address: str = ""  # once it is warm
    error: str = ""  # once it has failed


class WorkerActor:
    def __init__(self, config: Config, assignment: Assignment, home: str | None) -> None:
        if home:  # a private Ray has a HOME of its own, but caches belong in the user's
            os.environ["HOME"] = home
        if not assignment.host:
            assignment = dataclasses.replace(assignment, host=ray.util.get_node_ip_address())
        configure_logging()
        self._state = WorkerState()
        self._changed = threading.Condition()
        threading.Thread(target=self._serve, args=(config, assignment), daemon=True).start()

    def next_state(self, seen: WorkerState | None) -> WorkerState:
        with self._changed:
            self._changed.wait_for(lambda: self._state != seen, _POLL_S)
            return self._state

    def _serve(self, config: Config, assignment: Assignment) -> None:
        try:
            from splitserve.worker.loading import load_engine  # keeps torch out of the controller
            from splitserve.worker.server import serve_worker

            def on_ready(address: str) -> None:
                self._set(WorkerState("ready", address))

            loaded = load_engine(config, assignment, lambda phase: self._set(WorkerState(phase)))
            uvloop.run(serve_worker(config, assignment, loaded, on_ready))
        except StartupError as error:
            self._set(WorkerState("failed", error=str(error)))
        except BaseException as error:
            logger.exception("%s failed", assignment.id)
            self._set(WorkerState("failed", error=f"{type(error).__name__}: {error}"))

    def _set(self, state: WorkerState) -> None:
        with self._changed:
            self._state = state
            self._changed.notify_all()
