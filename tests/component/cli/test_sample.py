"""The sample of `up --sample`, under the default `handoff: auto`."""

import asyncio
import re

import pytest

from splitserve.cli.sample import show_sample
from splitserve.core.costs import StepCost
from support.checkpoints import write_checkpoint
from support.clusters import GREEDY, cluster_of, random_prompt
from support.costs import SteadyCost

SETTINGS = {"handoff": "auto", "kv_blocks": 512, "max_num_batched_tokens": 512}


class SlowCost(SteadyCost):
    """Of a prefill worker to which a hand-off never pays."""

    def __init__(self):
        StepCost.__init__(self, {1: 150, 64: 1400}, 0.002, 0.8, 0.0005)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a token a byte, the story needs a long context."""
    return write_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=2048)


async def sample(front, capsys):
    await asyncio.to_thread(show_sample, front.router.config, front.address)
    return "".join(capsys.readouterr())


@pytest.mark.parametrize("policy", ["predictive", "threshold"])
async def test_it_is_handed_off_where_the_router_would_not_and_again_when_it_is_cached(
    model, capsys, policy
):
    settings = SETTINGS | {"routing_policy": policy, "handoff_min_tokens": 2048}
    async with cluster_of(model, **settings) as cluster:
        cluster.workers["prefill-0"].engine.cost = SlowCost()
        front = await cluster.add_router()
        other = await front.client.generate(random_prompt(1400, 0), max_tokens=96, **GREEDY)
        assert not other.route.transferred_tokens
        for _ in range(2):
            output = await sample(front, capsys)
            assert re.search(r"\(0 cached\).* prefill-0 .* hand-off of 1,\d+ .* decode-0", output)
            assert "The sample asked for its hand-off" in output


@pytest.mark.parametrize(
    ("workers", "handoff", "cause"),
    [
        (["colocated-0"], "auto", "no prefill worker is ready"),
        (["prefill-0", "decode-0"], "never", "handoff is never"),
    ],
)
async def test_it_says_why_it_was_not_handed_off(model, capsys, workers, handoff, cause):
    async with cluster_of(model, workers, **SETTINGS | {"handoff": handoff}) as cluster:
        output = await sample(cluster.front, capsys)
    assert "no hand-off" in output and re.search(f"was not handed off: .*{cause}", output)
