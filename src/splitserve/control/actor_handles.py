"""Starts, finds, follows and ends the workers' detached Ray actors."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import ray

from splitserve.config import Config
from splitserve.control import rank_groups
from splitserve.control.actor import WorkerActor, WorkerState, in_bundle
from splitserve.control.ray_calls import call_ray
from splitserve.core.stall_watchdog import watch_for_stall
from splitserve.core.tasks import first_to_end
from splitserve.worker.slot import WorkerSlot

_UNPLACED_S = 15  # for which a group may lack a machine, while no drain is freeing one


def find_or_start(
    name: str,
    config: Config | None,
    slot: WorkerSlot,
    labels: dict[str, str],
    home: str | None = None,
    gpus: float = 0,
) -> Any:
    """Gives the named actor. A new one starts on a node with `labels`. `gpus` is for each rank."""
    options: dict[str, Any] = {"lifetime": "detached", "get_if_exists": True, "max_concurrency": 8}
    if slot.ranks > 1:
        group = rank_groups.find_or_reserve(name, slot.ranks, gpus, labels)
        options |= in_bundle(group, 0)
    else:
        group = None
        options.update(num_cpus=0, num_gpus=gpus, label_selector=labels)
        options["scheduling_strategy"] = "SPREAD"
    actor = ray.remote(WorkerActor).options(name=name, **options)
    return actor.remote(config, slot, home, group)


def kill(name: str, actor: Any) -> None:
    """Ends the actor and its other ranks, and frees what was reserved for them."""
    ray.kill(actor)
    rank_groups.release(name)


async def fail_if_unplaced(
    name: str, on_state: Callable[[WorkerState], None], is_stuck: Callable[[], bool]
) -> None:
    """Returns once the actor's group has long lacked a machine. Ray would let it wait for ever."""
    gpus = 0
    while not gpus:
        await watch_for_stall(lambda: None if is_stuck() else object(), lambda: _UNPLACED_S)
        with contextlib.suppress(ray.exceptions.RayError):  # the head is away
            gpus = await call_ray(rank_groups.awaited_gpus, name)
    lack = f"no machine has {gpus} free GPUs, one for each of its ranks"
    on_state(WorkerState("failed", end=lack))


async def follow(
    actor: Any, on_state: Callable[[WorkerState], None], is_adopted: bool, silence_s: float
) -> None:
    """Reports the actor's states until it ends or has been silent for so long."""
    state = WorkerState("")
    answers = 0
    end = "it does not answer"

    async def ask() -> None:
        nonlocal state, answers, end
        while not state.end:
            try:
                state = await actor.next_state.remote(state)
            except ray.exceptions.ActorUnavailableError:  # Ray cannot tell yet
                await asyncio.sleep(1)
            except ray.exceptions.RayError:
                end = "its process ended"
                return
            else:
                answers += 1
                on_state(state)

    def progress() -> object:
        must_answer = state.was_ready or (is_adopted and not answers)  # one that starts is busy
        return answers if must_answer else object()  # a new object always counts as progress

    await first_to_end(ask(), watch_for_stall(progress, lambda: silence_s))
    if not state.end:
        on_state(WorkerState("failed", "", end, state.was_ready))
