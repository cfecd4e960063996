from splitserve.core.holding import TIERS
from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1 import decode_pb2 as pb


def test_a_newer_workers_unknown_tier_is_left_out_of_its_prices():
    info = pb.WorkerInfo(fingerprint={"block_size": "16"})
    cost = pb.CostFit(ms_by_tokens={1: 1, 64: 2})
    report = pb.WorkerReport(cost=cost, reload_block_ms={"host": 0.5, "from the future": 9})
    connection = WorkerConnection("", None, pb.AttachResponse(info=info, report=report))
    assert connection.worker.reload_block_ms == {TIERS["host"]: 0.5}


def test_tiers_keep_the_numbers_that_released_workers_publish():
    assert TIERS.items() >= {"device": 0, "host": 1, "disk": 2}.items()
    assert sorted(TIERS.values()) == list(range(len(TIERS)))
