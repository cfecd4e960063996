import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from splitserve.core.block_hash import extend_hashes
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.eviction import CacheEntry, EvictionPolicy


def commit(pool, block, hashes, depth):
    pool.commit(CacheEntry(hashes[depth], hashes[depth - 1] if depth else None, depth, block))


HASHES = st.sampled_from([bytes([i]) for i in range(12)])


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(8, EvictionPolicy())
        self.holdings = []
        self.contents = {}
        self.published = set()

    @rule(hashes=st.lists(HASHES, max_size=4, unique=True))
    def compute(self, hashes):
        if len(hashes) > self.pool.available:
            with pytest.raises(ValueError, match="available"):
                self.pool.allocate(len(hashes))
            return
        blocks = self.pool.allocate(len(hashes))
        assert not set(blocks) & self.held()
        self.holdings.append(blocks)
        for depth, block in enumerate(blocks):
            self.contents[block] = hashes[depth]
            commit(self.pool, block, hashes, depth)

    @rule(hashes=st.lists(HASHES, max_size=4, unique=True))
    def reuse(self, hashes):
        blocks = self.pool.longest_prefix(hashes)
        assert [self.contents[block] for block in blocks] == hashes[: len(blocks)]
        self.pool.share(blocks, hit=True)
        self.holdings.append(blocks)

    @rule()
    def doom(self):
        assert not {entry.block for entry in self.pool.take_offload_candidates(1000)} & self.held()

    @precondition(lambda self: self.holdings)
    @rule(index=st.integers(0, 100))
    def release(self, index):
        self.pool.release(self.holdings.pop(index % len(self.holdings)))

    def held(self):
        return {block for blocks in self.holdings for block in blocks}

    @invariant()
    def ledger_sums_to_the_pool(self):
        ledger = self.pool.ledger()
        assert ledger.free + ledger.cached + ledger.in_use == ledger.total == 8
        assert ledger.in_use == len(self.held())
        reused = {entry.block for entry in self.pool.entries.values() if entry.hits}
        assert ledger.spare == 8 - len(reused | self.held())

    @invariant()
    def changes_mirror_the_cache(self):
        for block_hash, held in self.pool.take_changes().items():
            (self.published.add if held else self.published.discard)(block_hash)
        everything = [bytes([i]) for i in range(12)]
        assert self.published == {h for h in everything if self.pool.longest_prefix([h])}


TestPoolLedger = PoolMachine.TestCase


def use(pool, tokens):
    """As a request does. Gives its hits."""
    hashes = extend_hashes([], b"", tokens, 1)
    blocks = pool.longest_prefix(hashes)
    pool.share(blocks, hit=True)
    hits = len(blocks)
    blocks += pool.allocate(len(hashes) - hits)
    for depth in range(hits, len(hashes)):
        commit(pool, blocks[depth], hashes, depth)
    pool.release(blocks)
    return hits


@given(st.lists(st.lists(st.integers(0, 2), max_size=8)), st.sampled_from([0, 0.5]), st.booleans())
def test_a_tail_is_evicted_before_its_prefix(prompts, cost_growth, offloads):
    pool = BlockPool(12, EvictionPolicy(cost_growth))
    for prompt in prompts:
        use(pool, prompt)
        if offloads:
            pool.take_offload_candidates(1000)
        assert all(e.parent is None or e.parent in pool.entries for e in pool.entries.values())


@pytest.mark.parametrize(("newer_prompts", "hits"), [(3, 4), (30, 0)])
def test_a_reused_prefix_outlasts_newer_ones_but_not_for_good(newer_prompts, hits):
    pool = BlockPool(8, EvictionPolicy())
    for _ in range(50):
        use(pool, [0] * 4)
    for first in range(1, newer_prompts + 1):
        use(pool, [first] * 4)
    assert use(pool, [0] * 4) == hits


@pytest.mark.parametrize(("cost_growth", "hits"), [(0, 6), (0.1, 8)])
def test_a_block_that_is_dear_to_compute_outlasts_a_cheap_one(cost_growth, hits):
    pool = BlockPool(10, EvictionPolicy(cost_growth))
    for prompt in ([0] * 8, [1] * 2, [2] * 2):
        use(pool, prompt)
    assert use(pool, [0] * 8) == hits


def test_blocks_are_to_save_once_and_only_past_the_watermark():
    pool = BlockPool(16, EvictionPolicy())
    for first in range(6):
        use(pool, [first] * 2)
    assert pool.take_offload_candidates(1000) == []
    use(pool, [6] * 2)
    assert [e.hash for e in pool.take_offload_candidates(1000)] == extend_hashes(
        [], b"", [0, 0], 1
    )[::-1]
    assert pool.take_offload_candidates(1000) == []


def test_the_lead_spares_a_small_tier_and_forgets_a_long_prompt():
    def doomed(tier_blocks, later_prompts):
        pool = BlockPool(100, EvictionPolicy())
        use(pool, [0] * 90)
        for first in range(1, later_prompts + 1):
            use(pool, [first] * 10)
        return len(pool.take_offload_candidates(tier_blocks))

    assert (doomed(1000, 1), doomed(1000, 40)) == (88, 25)
    assert (doomed(20, 1), doomed(20, 40)) == (10, 10)


@pytest.mark.parametrize("pressure", [0, 8])
def test_a_block_that_was_computed_twice_leaves_no_hole_in_its_chain(pressure):
    pool, hashes = BlockPool(12, EvictionPolicy()), extend_hashes([], b"", [0] * 4, 1)
    use(pool, [0, 0])
    pool.share(blocks := pool.longest_prefix(hashes[:1]), hit=True)
    blocks += pool.allocate(3)
    for depth in range(1, 4):
        commit(pool, blocks[depth], hashes, depth)
    pool.release(pool.allocate(pressure))  # 8 evicts the listed twin
    pool.release(blocks)
    pool.allocate(9)
    assert len(pool.longest_prefix(hashes)) == 3


def test_a_hash_depends_on_the_model_and_on_every_token_before():
    chain = extend_hashes([], b"model", [1, 2, 3, 4, 5], 2)
    assert len(chain) == 2
    assert extend_hashes(chain[:1], b"model", [1, 2, 3, 4], 2) == chain
    assert extend_hashes([], b"model", [9, 2, 3, 4], 2)[1] != chain[1]
    assert not set(extend_hashes([], b"other", [1, 2, 3, 4], 2)) & set(chain)
