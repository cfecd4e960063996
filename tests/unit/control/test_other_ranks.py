import os
from unittest import mock

from splitserve.control import actor
from splitserve.worker.slot import WorkerSlot


def test_every_rank_is_shown_the_groups_gpus_in_rank_order(monkeypatch):
    monkeypatch.setattr(actor, "ray", ray := mock.MagicMock())
    monkeypatch.setattr(actor, "_own_gpus", lambda: ["5"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    ray.get.return_value = [(101, ["2"]), (102, ["7"])]
    group = mock.Mock(bundle_count=3, bundle_specs=[{"GPU": 1}] * 3)
    others = actor.OtherRanks(None, group)
    assert others.start(WorkerSlot(id="w", role="decode", ranks=3, rank=2)) == 102
    _, _, env = ray.remote().options().remote().serve.remote.call_args.args
    assert env["CUDA_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"] == "5,2,7"
