"""The autoscaler where the roles differ in size, so that a move drains one worker for another."""

import asyncio
from types import SimpleNamespace

import pytest

from splitserve.config import Config
from splitserve.control.autoscaling import Autoscaling
from splitserve.control.scaling import Autoscaler, Move, Split
from splitserve.core.roles import count_roles, reassign
from splitserve.core.tasks import first_to_end
from support.waiting import until

CONFIG = Config(prefill=2, decode=2, decode_tensor_parallel_size=4, autoscale=True, max_workers=6)


class FakeBackend:
    """It accepts counts that need `gpus` or fewer, and starts them if `free` are enough."""

    def __init__(self, gpus, free):
        self.roles, self.problems, self.history = reassign({}, CONFIG.counts), {}, []
        self.supervisor = SimpleNamespace(until=until, announce=lambda: None)
        self._gpus, self._free = gpus, free

    @property
    def is_settled(self):
        return not self.problems

    async def refusal(self, counts):
        return "no room" if counts["prefill"] + 4 * counts["decode"] > self._gpus else None

    async def scale(self, counts):
        before, self.roles = self.roles, reassign(self.roles, counts, CONFIG.ranks)
        assert count_roles(self.roles.values()) == counts
        fits = counts["prefill"] + 4 * counts["decode"] <= self._free
        self.problems = {} if fits else dict.fromkeys(self.roles.keys() - before.keys(), "stuck")
        self.history.append((counts["prefill"], counts["decode"]))


@pytest.mark.parametrize(
    ("wish", "gpus", "free", "history"),
    [
        ((1, 3), 13, 13, [(1, 3)]),
        ((1, 3), 12, 12, []),  # and no worker is drained for nothing
        ((1, 4), 13, 13, [(1, 3)]),
        ((3, 3), 11, 11, [(3, 2)]),
        ((1, 3), 13, 10, [(1, 3), (2, 2)]),  # the drained one returns, and is not tried again
    ],
)
async def test_a_trade_is_made_only_where_it_fits(monkeypatch, wish, gpus, free, history):
    def decide(_, split, now_ms):
        asked.append(split)
        return None if split == wish else Move(Split(*wish), "it is wished")

    monkeypatch.setattr("splitserve.control.autoscaling._DECIDE_S", 0)
    monkeypatch.setattr(Autoscaler, "decide", decide)
    asked, backend = [], FakeBackend(gpus, free)
    autoscaling = Autoscaling(CONFIG, backend)
    await first_to_end(autoscaling.run(asyncio.Lock()), until(lambda: asked[9:]))
    assert backend.history == history
