"""A worker's other ranks, as Ray actors. The first rank owns them, so Ray ends them with it."""

import logging
import os
import signal
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from splitserve.config import Config, load_config
from splitserve.telemetry.logs import configure_logging
from splitserve.worker.slot import WorkerSlot

logger = logging.getLogger(__name__)


class RankActor:
    def __init__(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the first rank needs it while it drains

    def whereabouts(self) -> tuple[int, list[str]]:
        return os.getpid(), _own_gpus()

    def serve(self, config: Config | None, assignment: WorkerSlot, env: dict[str, str]) -> None:
        """The process ends with it, and at once: a thread may be stuck in a collective."""
        try:
            os.environ.update(env)
            config = config or load_config({})
            configure_logging(config)
            from splitserve.worker.follower import serve_rank  # keeps torch out of the controller

            serve_rank(config, assignment)
        except Exception:
            logger.exception("rank %d of %s failed", assignment.rank, assignment.id)
        finally:
            os._exit(0)


class OtherRanks:
    """The first rank makes it before it touches a GPU, and keeps it for life."""

    def __init__(self, config: Config | None, group: PlacementGroup) -> None:
        self._config = config
        self._actors: list[Any] = [
            ray.remote(RankActor).options(**in_bundle(group, rank)).remote()
            for rank in range(1, group.bundle_count)
        ]
        found = ray.get([actor.whereabouts.remote() for actor in self._actors])
        self._pids: list[int] = [pid for pid, _ in found]
        if gpus := _own_gpus() + [gpu for _, its in found for gpu in its]:
            # Ray shows each only its own, and NCCL must see a peer's to reach it directly.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)

    def start(self, assignment: WorkerSlot) -> int:
        """Gives its pid."""
        env = {k: v for k, v in os.environ.items() if k in ("HOME", "CUDA_VISIBLE_DEVICES")}
        self._actors[assignment.rank - 1].serve.remote(self._config, assignment, env)
        return self._pids[assignment.rank - 1]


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
