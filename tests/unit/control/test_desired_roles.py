"""What a controller decides before it starts a worker."""

import pytest

from splitserve.config import Config
from splitserve.control.allocator import Allocator
from splitserve.control.ray_backend import StoredRoles, resumed_roles
from splitserve.core.errors import StartupError
from splitserve.core.roles import count_roles, reassign


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, (2, 1, 0)),
        ({"decode": 3}, (1, 3, 0)),
        ({"decode": 3, "min_workers": 2, "autoscale_dry_run": True}, (1, 3, 0)),
        ({"decode": 3, "min_workers": 2, "autoscale": True}, (2, 1, 0)),
        ({"colocated": 1, "autoscale": True}, (2, 1, 1)),
        ({"decode": 3, "autoscale": True}, (1, 3, 0)),  # the stored total is out of bounds
    ],
)
def test_stored_roles_hold_unless_other_counts_were_configured_since(settings, counts):
    roles = reassign({}, Config(prefill=2, decode=1).counts)
    stored = StoredRoles(roles, Config(prefill=1, decode=2).counts)
    resumed = resumed_roles(stored, Config(**{"decode": 2} | settings))
    assert tuple(count_roles(resumed.values()).values()) == counts


def test_a_machine_keeps_shares_for_the_workers_to_come(monkeypatch):
    monkeypatch.setattr("splitserve.control.allocator.usable_cores", lambda: list(range(8)))
    config = Config(max_workers=3, pools={"quick": {"shapes": ["short"]}})
    allocator, names = Allocator(config, gpus=[]), ["worker-0", "worker-1", "quick-0", "worker-2"]
    allocator.divide(dict.fromkeys([*names, "worker-3"], "decode"))
    cores = [allocator.slot(name, "decode").cores for name in [*names, "worker-3"]]
    assert cores == [(0, 1), (2, 3), (4, 5), (6, 7), ()]
    assert not allocator.refusal({"decode": 15}) and "at most 16" in allocator.refusal(
        {"decode": 16}
    )
    on_gpus = Allocator(config, gpus=[2])
    assert on_gpus.slot("worker-2", "decode").neighbours == 2
    assert not on_gpus.refusal({"decode": 3}) and "--max-workers" in on_gpus.refusal({"decode": 4})
    with pytest.raises(StartupError, match="2 workers need a GPU each"):
        Allocator(Config(ray_address="auto"), gpus=[1])


def test_cores_are_shared_by_rank_and_pass_to_a_worker_of_another_size(monkeypatch):
    monkeypatch.setattr("splitserve.control.allocator.usable_cores", lambda: list(range(5)))
    allocator = Allocator(Config(decode=2, decode_tensor_parallel_size=2), gpus=[])

    def shares(**roles):
        allocator.divide(roles)
        found = [allocator.slot(*worker) for worker in roles.items()]
        return [(each.ranks, each.cores, each.neighbours) for each in found]

    a, b, c = shares(a="prefill", b="decode", c="decode")
    assert (a, b, c) == ((1, (0,), 5), (2, (1, 2), 3), (2, (3, 4), 3))
    after = shares(a="prefill", c="decode", d="prefill", e="decode")
    assert after == [a, c, (1, (1,), 5), (2, (), 3)]
    assert "12 ranks are asked for" in allocator.refusal({"decode": 6})


def test_each_rank_needs_a_whole_gpu_on_its_workers_machine():
    settings = {"prefill_tensor_parallel_size": 2, "decode_tensor_parallel_size": 4}
    with pytest.raises(StartupError, match="6 ranks need a GPU each; this machine has 4"):
        Allocator(Config(**settings), gpus=[4])
    assert Allocator(Config(**settings), gpus=[6]).slot("worker-0", "prefill").neighbours == 1
    pooled = Config(**settings, ray_address="auto", pools={"quick": {"shapes": ["short"]}})
    allocator = Allocator(pooled, gpus=[4, 8])
    assert not allocator.refusal({"prefill": 2, "decode": 1})
    assert "14 ranks need a GPU each" in allocator.refusal({"prefill": 1, "decode": 2})
    with pytest.raises(StartupError, match=r"4 \+ 4 \+ 2 ranks do not fit on .* 7 \+ 3 GPUs"):
        Allocator(pooled, gpus=[3, 7])
