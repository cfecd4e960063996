"""Judging one worker while the others report seldom, on a made-up clock."""

import types

import grpc
import pytest

from splitserve.core.stall_watchdog import TICK_S
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.fate import REFUSED_S, Fate
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.router.workers.terms import Terms
from splitserve.v1 import decode_pb2 as pb

TIMEOUT_S = 3


class QuietFleet:
    """Its workers report only when they are asked."""

    def __init__(self, monkeypatch):
        self.now_s = 100.0
        clock = types.SimpleNamespace(monotonic=lambda: self.now_s)
        for module in ("connection", "fate", "upkeep"):
            monkeypatch.setattr(f"splitserve.router.workers.{module}.time", clock)
        self.registry = WorkerRegistry("", None, TIMEOUT_S)
        self.registry._upkeep.terms = terms = Terms(report_s=3600)
        first = pb.AttachResponse(
            info=pb.WorkerInfo(fingerprint={"block_size": "16"}),
            report=pb.WorkerReport(cost=pb.CostFit(ms_by_tokens={1: 1, 64: 2})),
        )
        self.connections = [WorkerConnection(str(i), None, first, terms) for i in range(9)]
        for each in self.connections:
            each._add_terms(pb.AttachRequest())
            self.registry.connections[each.peer.address] = each

    def run(self, seconds, answering):
        """Gives the number of reports that were asked for."""
        asked = 0
        for _ in range(round(seconds / TICK_S)):
            self.now_s += TICK_S
            self.registry._upkeep._tick(0)
            for each in self.connections:
                asked += each._outgoing.wants_report
                if each._outgoing.wants_report and each in answering:
                    each.heard_s = self.now_s
                each._outgoing.Clear()
        return asked


@pytest.fixture
def fleet(monkeypatch):
    fleet = QuietFleet(monkeypatch)
    assert fleet.run(2, fleet.connections) == 0
    return fleet


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_needed_worker_is_given_up_in_time_unless_the_router_is_cut_off(fleet, is_cut_off):
    frozen, *others = fleet.connections
    frozen.hold(object())
    fleet.run(TIMEOUT_S + TICK_S, [] if is_cut_off else others)
    assert frozen._is_lost.is_set() != is_cut_off


@pytest.mark.parametrize(("is_cut_off", "state"), [(False, "dead"), (True, "missing")])
def test_a_port_that_keeps_refusing_shows_a_death_unless_the_router_is_cut_off(
    fleet, is_cut_off, state
):
    fleet.registry._fates["lost"] = fate = Fate("lost", "boot")
    fate.note_loss()
    for _ in range(4):
        with fleet.registry._contact("lost"):
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None, "refused")
        fleet.run(REFUSED_S / 2, [] if is_cut_off else fleet.connections)
    assert fate.state == state
