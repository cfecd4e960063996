"""A request's priority orders its own tenant's work, and neither starves it nor harms others."""

import math
import random

import pytest

from splitserve.core.tenancy import Tenancy
from splitserve.engine.sequence import State
from support.hashing_device import BLOCK, add, assert_complete, make, run

A, B = Tenancy("a"), Tenancy("b")
OVERDUE = -math.inf


def ask(engine, priority, tag, tokens=16, max_tokens=1, tenancy=A, due_ms=math.inf):
    fields = {"tenancy": tenancy, "request_priority": priority, "due_ms": due_ms}
    return add(engine, [*divmod(tag, 40), *[1] * (tokens - 2)], fields, max_tokens=max_tokens)


def finishing_order(engine, sequences):
    order = []
    while engine.step():
        order += [s for s in sequences if s.state is State.FINISHED and s not in order]
    return order


def test_a_lower_priority_goes_sooner_and_equals_go_as_they_came():
    engine = make(4000)
    priorities = random.Random(0).choices([-(2**63), -1, 0, 1, 2, 2**63 - 1], k=40)
    sequences = [ask(engine, priority, tag) for tag, priority in enumerate(priorities)]
    wanted = [sequences[i] for i in sorted(range(40), key=priorities.__getitem__)]
    assert finishing_order(engine, sequences) == wanted


def test_it_wins_nothing_from_another_tenant():
    def tenants_in_order(priority):
        engine = make(4000)
        sequences = [ask(engine, 0, tag, tenancy=B) for tag in range(30)]
        sequences += [ask(engine, priority, 30 + tag) for tag in range(30)]
        return [s.tenancy for s in finishing_order(engine, sequences)]

    assert tenants_in_order(-(2**63)) == tenants_in_order(0) == tenants_in_order(9)


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize(("due_ms", "ends"), [(OVERDUE, True), (math.inf, False)])
def test_a_flood_of_ever_more_urgent_work_holds_one_back_only_until_it_is_due(
    has_begun, due_ms, ends
):
    engine = make(4000)
    patient = ask(engine, 5, 0, tokens=64, max_tokens=3, due_ms=due_ms)
    if has_begun:
        engine.step()
    for step in range(1, 60):
        ask(engine, -step, 2 * step)
        ask(engine, -step, 2 * step + 1)
        engine.step()
    assert (patient.state is State.FINISHED) == ends
    run(engine)
    assert_complete(patient)


def test_an_overdue_backlog_takes_one_turn_in_eight_from_urgent_work():
    engine = make(4000)
    backlog = [ask(engine, 1, tag, due_ms=OVERDUE) for tag in range(50)]
    urgent = [ask(engine, 0, 50 + tag) for tag in range(70)]
    order = finishing_order(engine, backlog + urgent)
    assert [s for s in order[:79] if s in backlog] == backlog[:9]


def test_a_full_pool_preempts_the_least_urgent_though_another_is_cheaper():
    engine = make(30, budget=256, beside_decode=256)
    shapes = [(0, 6), (1, 4), (2, 12)]
    first, small, large = (ask(engine, p, p, n * BLOCK, 10 * BLOCK) for p, n in shapes)
    while not engine.scheduler.preemptions:
        assert engine.step()
    assert [s.state for s in (first, small, large)] == [State.RUNNING] * 2 + [State.WAITING]
    run(engine)
    for sequence in (first, small, large):
        assert_complete(sequence)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_requests_of_any_priority_that_fight_for_a_pool_all_finish(seed, overlaps):
    engine, rng, sequences = make(100, overlaps), random.Random(seed), []
    for step in range(600):
        if rng.random() < 0.08:
            shape = rng.randint(8, 200), rng.randint(5, 100), rng.choice([A, B])
            due_ms = rng.choice([OVERDUE, math.inf])
            sequences.append(ask(engine, rng.randint(-2, 2), step, *shape, due_ms))
        engine.step()
    run(engine)
    for sequence in sequences:
        assert_complete(sequence)
