"""Prefixes that are kept for a later turn: ahead of others, for a time, and within a share."""

import itertools
from collections import OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.block_hash import extend_hashes
from splitserve.core.retention import Retention
from splitserve.core.tenancy import Tenancy
from splitserve.engine.block_pool import BlockPool
from splitserve.engine.eviction import LRU, CacheEntry, EvictionPolicy
from splitserve.kv_transfer.tiers.index import TierIndex
from support.hashing_device import BLOCK, KEEPING, LAYOUTS, add, assert_complete, make, run

A, B = Tenancy("a"), Tenancy("b")
_STRANGERS = itertools.count(1000)


def chain(tokens, tenancy):
    hashes = extend_hashes([], tenancy.name.encode(), tokens, 1)
    links = enumerate(zip(hashes, [None, *hashes], strict=False))
    return [CacheEntry(own, parent, depth, 0, tenancy=tenancy) for depth, (own, parent) in links]


class Pool:
    def __init__(self, blocks, policy=KEEPING):
        self.store = BlockPool(blocks, policy)

    def use(self, tokens, keep_ms=0, tenancy=A, now_ms=0):
        pool, entries = self.store, chain(tokens, tenancy)
        pool.set_clock(now_ms)
        blocks = pool.longest_prefix(entry.hash for entry in entries)
        pool.share(blocks, hit=True)
        for entry in entries[len(blocks) :]:
            blocks += pool.allocate(1)
            entry.block = blocks[-1]
            pool.commit(entry)
        if keep_ms:
            pool.keep([pool.entries[entry.hash] for entry in entries], tenancy, keep_ms)
        pool.release(blocks)


class Tier:
    def __init__(self, blocks, policy=KEEPING):
        self.store = TierIndex(blocks, policy)

    def use(self, tokens, keep_ms=0, tenancy=A, now_ms=0):
        self.store.set_clock(now_ms)
        for entry in chain(tokens, tenancy):
            entry.kept_until_ms = keep_ms and now_ms + keep_ms
            if entry.hash in self.store.entries:
                self.store.renew(entry, hits=0)
                continue
            self.store.make_room(entry.parent)
            if self.store.has_room(entry.parent):
                self.store.add(entry)


CACHES = pytest.mark.parametrize("kind", [Pool, Tier])


def held(cache, tokens, tenancy=A):
    return sum(entry.hash in cache.store.entries for entry in chain(tokens, tenancy))


def flood(cache, **how):
    for _ in range(100):
        cache.use([next(_STRANGERS)] * 4, **how)


@CACHES
@pytest.mark.parametrize(("keep_ms", "blocks"), [(0, 0), (100, 8)])
def test_a_kept_prefix_outlasts_any_amount_of_other_traffic(kind, keep_ms, blocks):
    cache = kind(32)
    cache.use([0] * 8, keep_ms)
    flood(cache)
    assert held(cache, [0] * 8) == blocks


@pytest.mark.parametrize("keep_ms", [0, 100])
def test_a_tier_cuts_a_long_chain_short_rather_than_drop_what_another_keeps(keep_ms):
    cache = Tier(32)
    cache.use([0] * 8, keep_ms=100, tenancy=B)
    cache.use([1] * 30, keep_ms)
    assert (held(cache, [0] * 8, B), held(cache, [1] * 30)) == (8, 24)


def test_a_tier_that_is_all_kept_still_takes_a_new_session():
    cache = Tier(32, EvictionPolicy(kept_share=1))
    flood(cache, keep_ms=1e6)
    cache.use([0] * 8, keep_ms=1e6, now_ms=1)
    assert held(cache, [0] * 8) == 8


@CACHES
def test_it_is_kept_until_its_time_is_up_and_each_turn_renews_that(kind):
    cache = kind(64)
    cache.use([0] * 8, keep_ms=1000)
    cache.use([1] * 8, keep_ms=100)
    cache.use([2] * 4, keep_ms=100)
    cache.use([2] * 8, keep_ms=100, now_ms=90)
    cache.use([0] * 8, keep_ms=10, now_ms=90)  # a shorter wish takes nothing away
    flood(cache, now_ms=150)
    assert [held(cache, [first] * 8) for first in range(3)] == [8, 0, 8]
    flood(cache, now_ms=1001)
    assert [held(cache, [first] * 8) for first in range(3)] == [0, 0, 0]


@CACHES
def test_beyond_the_share_the_prefix_that_was_used_longest_ago_goes(kind):
    cache = kind(40)
    for first in range(5):
        cache.use([first] * 8, keep_ms=1000, now_ms=first)
    flood(cache, now_ms=5)
    blocks = [held(cache, [first] * 8) for first in range(5)]
    assert blocks[0] == 0 and blocks[2:] == [8, 8, 8] and sum(blocks) <= 30


@CACHES
def test_kept_prefixes_may_fill_a_cache_that_nothing_else_wants(kind):
    cache = kind(40)
    cache.use([9] * 8)
    for first in range(5):
        cache.use([first] * 8, keep_ms=1000, now_ms=first)
    assert [held(cache, [first] * 8) for first in range(5)] == [8] * 5


@CACHES
def test_a_tenant_that_keeps_everything_leaves_another_its_kept_prefix(kind):
    cache = kind(64)
    cache.use([0] * 16, keep_ms=100, tenancy=B)
    flood(cache, keep_ms=1e6)
    assert held(cache, [0] * 16, B) == 16


@CACHES
def test_a_tenant_that_has_kept_everything_leaves_another_room_for_ordinary_prefixes(kind):
    cache = kind(64)
    flood(cache, keep_ms=1e6)
    for first in range(9):
        cache.use([first] * 4, tenancy=B)
    assert [held(cache, [first] * 4, B) for first in range(9)] == [4] * 9


@CACHES
def test_one_hot_prefix_does_not_shield_all_that_its_tenant_keeps(kind):
    cache = kind(100)
    flood(cache, keep_ms=1e6)
    for turn in range(50):
        cache.use([0] * 2, keep_ms=100, now_ms=turn)
        cache.use([turn % 10] * 3, tenancy=B, now_ms=turn)
    assert [held(cache, [first] * 3, B) for first in range(10)] == [3] * 10


@CACHES
def test_prefixes_whose_time_is_up_take_nothing_from_the_share(kind):
    cache = kind(100)
    cache.use([0] * 10, keep_ms=1e6)
    for first in range(1, 10):
        cache.use([first] * 10, keep_ms=100)
    cache.use([10] * 10, now_ms=200)
    assert held(cache, [0] * 10) == 10


TURNS = st.tuples(
    st.lists(st.integers(0, 2), max_size=8),
    st.sampled_from([0, 0, 3, 30]),
    st.sampled_from([A, B, Tenancy("c", "low")]),
)


@CACHES
@given(st.lists(TURNS, min_size=10), st.sampled_from([0.1, 0.75, 1]), st.booleans())
def test_a_tail_still_leaves_before_its_prefix_and_all_can_leave(kind, turns, share, offloads):
    cache = kind(12, EvictionPolicy(0.1, share))
    entries = cache.store.entries
    for now_ms, (tokens, keep_ms, tenancy) in enumerate(turns):
        cache.use(tokens, keep_ms, tenancy, now_ms)
        if offloads and kind is Pool:
            cache.store.take_offload_candidates(1000)
        assert len(entries) <= 12
        assert all(e.parent is None or e.parent in entries for e in entries.values())
    cache.use([7] * 12, now_ms=len(turns) + 30)
    assert held(cache, [7] * 12) == 12


@given(st.lists(st.lists(st.integers(0, 2), max_size=6)))
def test_the_baseline_is_plain_lru(prompts):
    cache, recent = Pool(10, LRU), OrderedDict()
    for tokens in prompts:
        cache.use(tokens)
        for entry in reversed(chain(tokens, A)):
            recent[entry.hash] = None
            recent.move_to_end(entry.hash)
        assert cache.store.entries.keys() == set(list(recent)[-10:])


def answer(engine, prompt, retention=None, max_tokens=1):
    sequence = add(engine, prompt, {"retention": retention or Retention()}, max_tokens=max_tokens)
    run(engine)
    assert_complete(sequence)
    return sequence


def churn(engine):
    for first in range(40):
        answer(engine, [first % 7, first // 7, *[6] * (20 * BLOCK)])


PROMPT = [i * i % 7 % 5 for i in range(23 * BLOCK + 2)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("keeps_reply", [True, False])
def test_a_next_turn_resumes_after_a_flood_whatever_the_layers_keep(layout, keeps_reply):
    engine = make(256, layout=layout)
    first = answer(engine, PROMPT, Retention(3600), max_tokens=6 * BLOCK)
    churn(engine)
    second = answer(engine, [*(first.tokens if keeps_reply else PROMPT), *[7] * 9])
    assert second.cached_tokens == (29 if keeps_reply else 23) * BLOCK


@pytest.mark.parametrize(
    ("policy", "retention", "blocks"),
    [(KEEPING, Retention(3600, 10 * BLOCK + 1), 10), (KEEPING, None, 0), (LRU, Retention(3600), 0)],
)
def test_only_what_was_asked_for_is_kept(policy, retention, blocks):
    engine = make(256, policy=policy)
    answer(engine, PROMPT, retention)
    churn(engine)
    assert answer(engine, PROMPT).cached_tokens == blocks * BLOCK
