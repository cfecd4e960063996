"""Chats and documents from several tenants, on the planner's cluster of CPU workers."""

import itertools
import random

from splitserve.config import Config
from splitserve.core.tenancy import Tenancy
from splitserve.loadtest.load.outline import Outline, Piece
from splitserve.tools.planner.cluster import VirtualCluster
from splitserve.tools.planner.deployment import Setting
from splitserve.tools.planner.hardware import StepFit
from splitserve.tools.planner.requests import requests_of
from support.costs import SteadyCost
from support.planning import A100

CHAT, DOCUMENT = (32, 64), (768, 8)
MIXED = [CHAT, CHAT, CHAT, DOCUMENT]
ONE_CORE = A100.model_copy(
    update={"device": "cpu", "step": StepFit(**SteadyCost().arguments()), "token_bytes": 23_040}
)
_names = map(str, itertools.count())


class TenantCluster(VirtualCluster):
    """A request's label names its tenant."""

    def __init__(self, hardware=ONE_CORE, **settings):
        super().__init__(Setting(Config(**settings), hardware, 16, jumps=False))
        choose = self.placer.choose

        def choose_for_tenant(workers, drawn, features, *rest):
            features.tenancy = Tenancy(self._label)
            own = (record for record in self.records if record.label == self._label)
            features.open_answers = sum(not record.ended_s for record in own)
            return choose(workers, drawn, features, *rest)

        self.placer.choose = choose_for_tenant

    def serve(self, *loads):
        outlines = sorted(itertools.chain(*loads), key=lambda outline: outline.send_s)
        return self.run(requests_of(outlines, 16))

    def serve_in_closed_loop(self, load, clients):
        requests = iter(requests_of(load, 16))

        def client():
            for request in requests:
                yield from self._converse(request, float("inf"))

        for _ in range(clients):
            self.env.process(client())
        return self.run([])

    def _place(self, request, turn):
        self._label = request.label
        return super()._place(request, turn)

    def _sequence(self, request, turn):
        sequence = super()._sequence(request, turn)
        sequence.tenancy = Tenancy(request.label)
        return sequence


def arrivals(rate_per_s, seconds, sizes=MIXED, tenant="default", from_s=0):
    rng, send_s, load = random.Random(tenant), 0, []
    while (send_s := send_s + rng.expovariate(rate_per_s)) < seconds:
        prompt, output = rng.choice(sizes)
        pieces = (Piece(next(_names), prompt),)
        load.append(
            Outline(send_s=from_s + send_s, pieces=pieces, output_tokens=output, label=tenant)
        )
    return load
