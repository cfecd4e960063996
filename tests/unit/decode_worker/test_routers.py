"""What a worker tells each router of the others."""

import asyncio
from types import SimpleNamespace

import pytest

from splitserve.decode_worker import routers as module
from splitserve.decode_worker.routers import AttachedRouters
from splitserve.v1 import decode_pb2 as pb

STATUS = SimpleNamespace(state="", current_info=pb.WorkerInfo, report=pb.WorkerReport)


async def test_each_router_gets_the_sum_of_the_others_and_a_rank_of_its_own():
    routers = AttachedRouters(STATUS)
    attached = [routers.attach() for _ in range(3)]
    for router, streams in zip(attached, (1, 2, 4), strict=True):
        router.hear(pb.AttachRequest(load={"streams": streams, "prompt_share": 0.25}))
    told = [routers.others_of(router) for router in attached]
    assert [[load.streams for load in each.loads] for each in told] == [[6], [5], [3]]
    assert told[0].loads[0].prompt_share == pytest.approx(0.5, rel=0.2)
    assert sorted((each.rank, each.routers) for each in told) == [(0, 3), (1, 3), (2, 3)]


@pytest.mark.parametrize("watches", [True, False])
async def test_in_a_large_fleet_only_a_new_backlog_is_told_at_once_and_only_to_watchers(
    monkeypatch, watches
):
    monkeypatch.setattr(module, "_QUIET_RELAY_INTERVAL_S", 3600)
    routers, sent = AttachedRouters(STATUS), asyncio.Queue()
    listener, other = routers.attach(), routers.attach()
    listener.hear(pb.AttachRequest(terms={"report_ms": 4000, "watches": watches}))
    sending = asyncio.create_task(listener.send(sent.put))
    assert (await sent.get()).HasField("info") and (await sent.get()).others.routers == 2

    other.hear(pb.AttachRequest(load={"streams": 1}))
    await asyncio.sleep(2 * module._RELAY_INTERVAL_S)
    other.hear(pb.AttachRequest(load={"streams": 2, "backlog_ms": 100}))
    if not watches:
        await asyncio.sleep(2 * module._RELAY_INTERVAL_S)
        listener.hear(pb.AttachRequest(wants_report=True))
    message = await sent.get()
    assert message.others.loads[0].streams == 2
    assert watches or message.HasField("report")
    sending.cancel()
