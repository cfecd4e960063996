import pytest

from splitserve.core.costs import StepCost
from splitserve.engine.step import StepWork


def test_the_cost_of_a_step_follows_the_machine_and_shrugs_off_one_stall():
    cost = StepCost({1: 10, 8: 12, 16: 24}, 0.001)
    assert cost.predict_ms(12, 1000) == pytest.approx(19)
    cost.observe(took_ms=5000, tokens=1, attended_tokens=0)
    assert cost.predict_ms(1, 0) < 11
    for _ in range(200):
        cost.observe(took_ms=20, tokens=1, attended_tokens=0)
    assert cost.predict_ms(1, 0) == pytest.approx(20, rel=0.01)
    assert cost.predict_ms(16, 0) > 36


def test_a_steps_time_cannot_be_taken_for_its_size():
    with pytest.raises(TypeError, match="positional"):
        StepCost({1: 10, 8: 12}, 0).observe(1, 0, 12.5)


def test_a_prompt_costs_its_chunks_and_their_context():
    cost = StepCost({1: 10, 100: 100}, 0, prompt_share=0.5, ms_per_prompt_pair=0.001)
    assert cost.prompt_ms(1000, 1401, 200) == pytest.approx(100 + 100 + 10 + 401 * 1.2005)
    assert cost.prompt_ms(7, 7, 200) == 0


def test_real_steps_correct_a_fit_that_is_wrong_in_every_part_and_a_copy_agrees():
    truth = StepCost({1: 10, 16: 30, 512: 600}, 0.004, 0.8, 0.001)
    cost = StepCost({1: 14, 16: 25, 512: 900}, 0.002, 0.8, 0.0004)
    steps = [(1, 100, 0, 0), (16, 8000, 0, 0), (1, 0, 511, 1e5), (0, 0, 512, 2e6), (4, 900, 8, 99)]
    for step in steps * 300:
        cost.observe(took_ms=truth.predict_ms(*step), **StepWork(*step)._asdict())
    for step in steps:
        assert cost.predict_ms(*step) == pytest.approx(truth.predict_ms(*step), rel=0.1)
        assert StepCost(**cost.arguments()).predict_ms(*step) == pytest.approx(
            cost.predict_ms(*step)
        )
