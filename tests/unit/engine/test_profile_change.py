"""A scheduler takes another role's profile while it has work."""

from hypothesis import given
from hypothesis import strategies as st

from splitserve.engine.step import SchedulerLimits
from support.hashing_device import add, assert_complete, make, run

PREFILL = SchedulerLimits(max_num_seqs=2, max_num_batched_tokens=32, max_prefill_beside_decode=32)
PROFILES = st.builds(
    SchedulerLimits,
    max_num_seqs=st.integers(1, 8),
    max_num_batched_tokens=st.integers(8, 32),
    max_prefill_beside_decode=st.integers(1, 8),
)


def test_streams_keep_their_slots_and_short_steps_until_they_end():
    engine = make(128, seqs=8, budget=16, beside_decode=2)
    streams = [add(engine, [i, 1], max_tokens=12) for i in range(6)]
    engine.step()
    engine.scheduler.change_limits(PREFILL)
    prompt = add(engine, [7] * 100, max_tokens=1)
    for steps in range(1, 11):
        engine.step()
        assert [len(stream.tokens) for stream in streams] == [3 + steps] * 6
        assert prompt.computed == 2 * steps
    engine.step()
    assert engine.scheduler.limits == PREFILL
    before = prompt.computed
    engine.step()
    assert prompt.computed == before + 32


@given(st.lists(st.tuples(PROFILES, st.integers(1, 30), st.integers(0, 6))), st.booleans())
def test_any_changes_give_the_same_tokens_and_end_in_the_last_profile(changes, overlaps):
    engine, sequences = make(24, overlaps), []
    profile = engine.scheduler.limits
    for profile, length, steps in changes:
        sequences.append(add(engine, [length % 3] * length, max_tokens=9))
        engine.scheduler.change_limits(profile)
        for _ in range(steps):
            engine.step()
    run(engine)
    for sequence in sequences:
        assert_complete(sequence)
    assert engine.scheduler.limits == profile and not engine.scheduler.cache.pool.ledger().in_use
