"""A worker as a Ray actor. Ray starts it and tells when it dies; tokens never pass through Ray."""

import asyncio
import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

import ray
import uvloop
from ray.util.placement_group import PlacementGroup

from splitserve.config import Config, load_config
from splitserve.control.pods.worker_mark import mark_warm
from splitserve.control.rank_actor import OtherRanks
from splitserve.core.errors import SplitserveError
from splitserve.rpc.channels import Channels
from splitserve.telemetry.logs import configure_logging
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)
_POLL_S = 1  # an answer is also the sign of life
_LINGER_S = 3  # after a drain, for the controller, if there is one, to hear why it ended


@dataclass(frozen=True)
class WorkerState:
    phase: str = "starting"
    address: str = ""  # once it is warm
    end: str = ""  # why it no longer serves
    was_ready: bool = False


class WorkerActor:
    """It is the first rank, where there are several."""

    def __init__(
        self,
        config: Config | None,
        assignment: WorkerSlot,
        home: str | None,
        group: PlacementGroup | None,
    ) -> None:
        """With no configuration it is in a pod, whose environment holds one."""
        self._is_in_pod = config is None
        self._start_rank = OtherRanks(config, group).start if group else None
        config = config or load_config({})
        if home:  # a private Ray has a HOME of its own, but caches belong in the user's
            os.environ["HOME"] = home
        if not assignment.host:
            assignment = dataclasses.replace(assignment, host=ray.util.get_node_ip_address())
        configure_logging(config)
        self._state = WorkerState()
        self._changed = threading.Condition()
        self._drain: Callable[[], object] = lambda: self._set("stopped", end="it was drained")
        # Ray runs only this method on the main thread, and its own handler would exit at once.
        signal.signal(signal.SIGTERM, lambda *_: self.drain())
        threading.Thread(target=self._serve, args=(config, assignment), daemon=True).start()

    def next_state(self, seen: WorkerState | None) -> WorkerState:
        with self._changed:
            self._changed.wait_for(lambda: self._state != seen, _POLL_S)
            return self._state

    def drain(self) -> None:
        self._drain()

    def _serve(self, config: Config, assignment: WorkerSlot) -> None:
        try:
            from splitserve.worker.loading import load_engine  # keeps torch out of the controller
            from splitserve.worker.server import serve_worker

            def on_ready(address: str) -> None:
                loop = asyncio.get_running_loop()
                self._drain = lambda: loop.is_closed() or loop.call_soon_threadsafe(draining.set)
                if self._is_in_pod:
                    mark_warm()
                self._set("ready", address)
                self._drain_begun = loop.create_task(note_drain(address))

            async def note_drain(address: str) -> None:
                await draining.wait()
                self._set("draining", address)

            Channels(config).check(assignment.host)
            loaded = load_engine(config, assignment, self._set, self._start_rank)
            draining = asyncio.Event()
            uvloop.run(serve_worker(config, assignment, loaded, on_ready, draining))
            self._set("stopped", end="it was drained")
        except SplitserveError as error:
            self._set("failed", end=str(error))
        except BaseException as error:
            logger.exception("%s failed", assignment.id)
            self._set("failed", end=f"{type(error).__name__}: {error}")

    def _set(self, phase: str, address: str = "", end: str = "") -> None:
        with self._changed:
            if not self._state.end:
                self._state = WorkerState(
                    phase, address, end, self._state.was_ready or bool(address)
                )
            self._changed.notify_all()
        if phase == "stopped":
            threading.Timer(_LINGER_S, os._exit, [0]).start()
