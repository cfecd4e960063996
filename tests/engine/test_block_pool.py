import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from splitserve.block_hash import extend_hashes
from splitserve.engine.block_pool import BlockPool

HASHES = st.sampled_from([bytes([i]) for i in range(12)])


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(8)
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
        for block, block_hash in zip(blocks, hashes, strict=True):
            self.contents[block] = block_hash
            self.pool.commit(block, block_hash)

    @rule(hashes=st.lists(HASHES, max_size=4, unique=True))
    def reuse(self, hashes):
        blocks = self.pool.longest_prefix(hashes)
        assert [self.contents[block] for block in blocks] == hashes[: len(blocks)]
        self.pool.share(blocks)
        self.holdings.append(blocks)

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

    @invariant()
    def changes_mirror_the_cache(self):
        for block_hash, held in self.pool.take_changes().items():
            (self.published.add if held else self.published.discard)(block_hash)
        everything = [bytes([i]) for i in range(12)]
        assert self.published == {h for h in everything if self.pool.longest_prefix([h])}


TestPoolLedger = PoolMachine.TestCase


def test_a_tail_is_evicted_before_its_prefix():
    pool, hashes = BlockPool(3), [b"a", b"b", b"c"]
    blocks = pool.allocate(3)
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.commit(block, block_hash)
    pool.release(blocks)
    pool.allocate(1)
    assert pool.longest_prefix(hashes) == blocks[:2]


def test_a_hash_depends_on_the_model_and_on_every_token_before():
    chain = extend_hashes([], b"model", [1, 2, 3, 4, 5], 2)
    assert len(chain) == 2
    assert extend_hashes(chain[:1], b"model", [1, 2, 3, 4], 2) == chain
    assert extend_hashes([], b"model", [9, 2, 3, 4], 2)[1] != chain[1]
    assert not set(extend_hashes([], b"other", [1, 2, 3, 4], 2)) & set(chain)
