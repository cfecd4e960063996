from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.block_hash import extend_hashes
from splitserve.engine.eviction import CacheEntry, EvictionPolicy
from splitserve.kv_transfer.tiers.index import TierIndex

PROMPTS = st.lists(st.integers(0, 2), max_size=9)


def save(index, tokens):
    chain = extend_hashes([], b"", tokens, 1)
    for depth, (block_hash, parent) in enumerate(zip(chain, [None, *chain], strict=False)):
        if block_hash in index.entries:
            index.renew(index.entries[block_hash], hits=1)
            continue
        index.make_room(parent)
        if index.has_room(parent):
            index.add(CacheEntry(block_hash, parent, depth, block=0))
    return chain


@given(st.lists(PROMPTS))
def test_it_stays_within_its_size_and_keeps_prefixes_and_the_newest_chain(prompts):
    index = TierIndex(6, EvictionPolicy(0.1))
    for prompt in prompts:
        assert set(save(index, prompt)[:6]) <= index.entries.keys()
        assert len(index.entries) <= 6
        assert all(e.parent is None or e.parent in index.entries for e in index.entries.values())


@given(st.lists(st.tuples(PROMPTS, st.integers(0, 9))))
def test_dropped_blocks_never_leave_it_stuck(steps):
    index = TierIndex(6, EvictionPolicy(0.1))
    for prompt, depth in steps:
        for block_hash in save(index, prompt)[depth : depth + 1]:
            index.drop(block_hash)
    chain = save(index, [7] * 6)
    assert index.entries.keys() == set(chain)
