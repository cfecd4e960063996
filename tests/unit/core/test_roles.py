from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.roles import ROLES, count_roles, reassign

HELD = st.dictionaries(st.integers(0, 12).map("worker-{}".format), st.sampled_from(ROLES))
COUNTS = st.fixed_dictionaries(dict.fromkeys(ROLES, st.integers(0, 5)))


@given(HELD, COUNTS)
def test_roles_change_as_little_as_they_can_and_before_workers_start_or_drain(before, counts):
    after, held = reassign(before, counts), count_roles(before.values())
    assert count_roles(after.values()) == counts
    assert len(before.items() & after.items()) == sum(min(held[r], counts[r]) for r in ROLES)
    assert before.keys() <= after.keys() or after.keys() <= before.keys()


@given(HELD, COUNTS)
def test_no_generating_worker_waits_to_be_started_while_a_spare_one_prefills(before, counts):
    after = reassign(before, counts)
    if any(after[worker] != "prefill" for worker in after.keys() - before.keys()):
        assert all(after[w] != "prefill" or role == "prefill" for w, role in before.items())


@given(HELD, COUNTS, st.fixed_dictionaries(dict.fromkeys(ROLES, st.integers(1, 2))), HELD)
def test_a_role_changes_only_within_a_size_and_a_leaving_worker_returns(before, counts, sizes, old):
    leaving = {w: sizes[role] for w, role in old.items() if w not in before}
    after = reassign(before, counts, sizes.get, leaving)
    assert count_roles(after.values()) == counts
    added, dropped = after.keys() - before.keys(), before.keys() - after.keys()
    assert all(sizes[after[w]] == sizes[before[w]] for w in after.keys() - added)
    assert not {sizes[after[w]] for w in added} & {sizes[before[w]] for w in dropped}
    assert all(sizes[after[w]] == leaving[w] for w in added & leaving.keys())
    left = {size for w, size in leaving.items() if w not in after}
    assert not left & {sizes[after[w]] for w in added - leaving.keys()}
