"""Every family behind a router, with its workers in this process."""

import pytest

from splitserve.core.costs import StepCost
from support.clusters import cluster_of
from support.families import FAMILIES, write_family
from support.family_trials import SETTINGS, Trials


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_family_gives_the_tokens_of_transformers_across_a_hand_off(tmp_path, family):
    model = str(write_family(tmp_path, family))
    async with cluster_of(model, **SETTINGS) as cluster:
        engine = cluster.workers["decode-0"].engine._engine
        engine.speculator._cost = StepCost({1: 1, 4096: 1}, 0)  # so that it drafts on any machine
        trials = Trials(model, cluster.front.client, cluster.front.http)
        await trials.cold_and_warm()
        await trials.speculation()
        await trials.preemption()
        await trials.no_fill_failed()
        await cluster.clean()
