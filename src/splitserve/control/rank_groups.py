"""The placement groups of workers with several ranks. Each has the name of its first actor."""

import contextlib
import time
from collections.abc import Collection
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

_TURN_S = 5  # in which Ray places a group that it has room for


def _find(name: str) -> PlacementGroup | None:
    with contextlib.suppress(ValueError):
        return ray.util.get_placement_group(name)  # type: ignore[no-any-return]
    return None


def find_or_reserve(name: str, ranks: int, gpus: float, labels: dict[str, str]) -> PlacementGroup:
    """Gives the named group. A new one has `gpus` for each rank, all on one machine."""
    bundle = {"GPU": gpus} if gpus else {"memory": 1.0}  # Ray refuses an empty one
    return _find(name) or ray.util.placement_group(
        [bundle] * ranks,
        "STRICT_PACK",
        name,
        lifetime="detached",
        bundle_label_selector=[labels] * ranks if labels else None,
    )


def awaited_gpus(name: str) -> int:
    """How many GPUs an unplaced group waits for. One in a pod waits only for its node."""
    entry = _entry(name)
    if entry.get("state") not in ("PENDING", "RESCHEDULING"):
        return 0
    return sum("GPU" in bundle for bundle in entry["bundles"].values())


def await_placement(names: Collection[str]) -> None:
    """Blocks until those groups have had their turn to be placed."""
    deadline_s = time.monotonic() + _TURN_S
    for name in names:
        while _entry(name).get("state") != "CREATED" and time.monotonic() < deadline_s:
            time.sleep(0.1)


def release(name: str) -> None:
    if group := _find(name):
        ray.util.remove_placement_group(group)


def release_all_but(names: Collection[str]) -> None:
    """The table has every namespace's groups, but only this one's are found by name."""
    table = ray.util.placement_group_table().values()
    for name in {entry["name"] for entry in table if entry["state"] != "REMOVED"} - set(names):
        release(name)


def _entry(name: str) -> dict[str, Any]:
    group = _find(name)
    return ray.util.placement_group_table(group) if group else {}
