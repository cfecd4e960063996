import random

import pytest

from splitserve.core.costs import StepCost
from splitserve.core.logged_step import LoggedStep
from splitserve.tools.planner.fit import fit_steps

TRUE = StepCost({1: 10, 4: 11, 16: 25, 512: 500}, 0.002, 0.8, 0.0005)
WRONG = StepCost({1: 30, 512: 300}, 0.01, 1.0, 0.002)
WORKS = [(1, 100, 0, 0), (8, 8000, 0, 0), (40, 4000, 8, 800), (0, 0, 400, 300_000)]


def log(rng, spells, slowing):
    """In each spell of 20 s it works alone, or beside the other worker."""
    steps = []
    for start_s, is_shared in spells:
        now_s = start_s
        while now_s < start_s + 20:
            streams, chunk = (
                rng.choice([1, 2, 3, 6, 12, 24, 50]),
                rng.choice([0, 0, 0, 8, 100, 480]),
            )
            work = streams, streams * rng.uniform(10, 1500), chunk, chunk * rng.uniform(50, 2000)
            took_ms = TRUE.predict_ms(*work) * rng.uniform(0.9, 1.1) * (1 + slowing * is_shared)
            now_s += took_ms / 1e3
            steps.append(LoggedStep(now_s, took_ms, *work))
    return steps


@pytest.mark.parametrize("slowing", [0, 0.4])
def test_it_recovers_the_costs_and_the_contention_from_noisy_steps(slowing):
    rng = random.Random(0)
    logs = log(rng, [(0, False), (50, True)], slowing), log(rng, [(25, False), (50, True)], slowing)
    fit = fit_steps([*logs], WRONG)
    assert fit.contention == pytest.approx(slowing, abs=0.03)
    for work in WORKS:
        assert fit.step.cost().predict_ms(*work) == pytest.approx(TRUE.predict_ms(*work), rel=0.05)


def test_a_worker_that_took_no_step_and_sizes_that_never_ran_do_no_harm():
    steps = [LoggedStep(n / 50, 10, 1, 100, 0, 0) for n in range(60)]
    cost = fit_steps([steps, []], TRUE).step.cost()
    assert cost.predict_ms(1, 100) == pytest.approx(10, rel=0.02)
    assert cost.predict_ms(64, 6400) > cost.predict_ms(1, 100)
