"""A worker as Ray actors, one for each rank.

Ray starts them and tells when they die. Tokens never pass through Ray. A newer controller adopts
running workers, so `WorkerState` and the methods of `WorkerActor` must keep their names and module.
"""

import asyncio
import dataclasses
import logging
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
import uvloop
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitserve.config import Config, load_config
from splitserve.control.worker_mark import keep_mark
from splitserve.core.errors import SplitserveError
from splitserve.core.garbage import collect_seldom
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
    """A worker, or its first rank if it has several."""

    def __init__(
        self,
        config: Config | None,
        slot: WorkerSlot,
        home: str | None,
        group: PlacementGroup | None,
    ) -> None:
        """In a pod `config` is None, and the settings come from the pod's environment."""
        collect_seldom()
        self._is_in_pod = config is None
        self._start_rank = OtherRanks(config, group).start if group else None
        config = config or load_config({})
        if home:  # a private Ray has a HOME of its own, but caches belong in the user's
            os.environ["HOME"] = home
        if not slot.host:
            slot = dataclasses.replace(slot, host=ray.util.get_node_ip_address())
        configure_logging(config)
        self._state = WorkerState()
        self._mark = threading.Thread(target=keep_mark, daemon=True)
        self._changed = threading.Condition()
        self._drain: Callable[[], object] = lambda: self._set("stopped", end="it was drained")
        # Ray runs only this method on the main thread, and its own handler would exit at once.
        signal.signal(signal.SIGTERM, lambda *_: self.drain())
        threading.Thread(target=self._serve, args=(config, slot), daemon=True).start()

    def next_state(self, seen: WorkerState | None) -> WorkerState:
        with self._changed:
            # A rollout may end an old pod once this one is ready, so routers must know of it first.
            if self._is_in_pod and seen and seen.address and not self._mark.ident:
                self._mark.start()
            self._changed.wait_for(lambda: self._state != seen, _POLL_S)
            return self._state

    def drain(self) -> None:
        self._drain()

    def _serve(self, config: Config, slot: WorkerSlot) -> None:
        try:
            from splitserve.worker.loading import load_engine  # keeps torch out of the controller
            from splitserve.worker.server import serve_worker

            def on_ready(address: str) -> None:
                loop = asyncio.get_running_loop()

                def drain() -> None:
                    if not loop.is_closed():
                        loop.call_soon_threadsafe(draining.set)

                self._drain = drain
                self._set("ready", address)
                self._drain_begun = loop.create_task(note_drain(address))

            async def note_drain(address: str) -> None:
                await draining.wait()
                self._set("draining", address)

            Channels(config).check(slot.host)
            loaded = load_engine(config, slot, self._set, self._start_rank)
            draining = asyncio.Event()
            uvloop.run(serve_worker(config, slot, loaded, on_ready, draining))
            self._set("stopped", end="it was drained")
        except SplitserveError as error:
            if self._is_in_pod:  # whose log is where an operator looks first
                logger.error("%s failed: %s", slot.id, error)
            self._set("failed", end=str(error))
        except BaseException as error:
            logger.exception("%s failed", slot.id)
            self._set("failed", end=f"{type(error).__name__}: {error}")

    def _set(self, phase: str, address: str = "", end: str = "") -> None:
        with self._changed:
            if not self._state.end:
                was_ready = self._state.was_ready or bool(address)
                self._state = WorkerState(phase, address, end, was_ready)
            self._changed.notify_all()
        if phase == "stopped":
            threading.Timer(_LINGER_S, os._exit, [0]).start()


class RankActor:
    """A rank other than the first. The first owns it, so Ray ends them together."""

    def __init__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the first rank needs it while it drains

    def pid_and_gpus(self) -> tuple[int, list[str]]:
        return os.getpid(), _own_gpus()

    def serve(self, config: Config | None, slot: WorkerSlot, env: dict[str, str]) -> None:
        """The process exits as soon as this ends, since a thread may be stuck in a collective."""
        try:
            os.environ.update(env)
            config = config or load_config({})
            configure_logging(config)
            from splitserve.worker.ranks.follower import (
                serve_rank,  # keeps torch out of the controller
            )

            serve_rank(config, slot)
        except Exception:
            logger.exception("rank %d of %s failed", slot.rank, slot.id)
        finally:
            os._exit(0)


class OtherRanks:
    """The actors of the other ranks. The first rank must make them before it touches a GPU."""

    def __init__(self, config: Config | None, group: PlacementGroup) -> None:
        self._config = config
        self._actors: list[Any] = [
            ray.remote(RankActor).options(**in_bundle(group, rank)).remote()
            for rank in range(1, group.bundle_count)
        ]
        found = ray.get([actor.pid_and_gpus.remote() for actor in self._actors])
        self._pids: list[int] = [pid for pid, _ in found]
        if gpus := _own_gpus() + [gpu for _, theirs in found for gpu in theirs]:
            # Ray shows each rank only its own GPU, and NCCL must see a peer's to reach it directly.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)

    def start(self, slot: WorkerSlot) -> int:
        """Starts that rank, and gives its pid."""
        env = {k: v for k, v in os.environ.items() if k in ("HOME", "CUDA_VISIBLE_DEVICES")}
        self._actors[slot.rank - 1].serve.remote(self._config, slot, env)
        return self._pids[slot.rank - 1]


def in_bundle(group: PlacementGroup, rank: int) -> dict[str, Any]:
    """The options of that rank's actor."""
    return {
        "num_cpus": 0,
        "num_gpus": group.bundle_specs[rank].get("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank),
    }


def _own_gpus() -> list[str]:
    """Empty in a pod, whose GPUs Ray does not hand out."""
    return ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
