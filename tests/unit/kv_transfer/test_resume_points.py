"""What a worker with windows or state tells the directory, beside what its cache can serve."""

import random
from collections import defaultdict

import pytest

from splitserve.core.cache_layout import block_key
from splitserve.core.holding import ON_THE_WAY, TIERS
from splitserve.kv_transfer.directory.resume_points import ResumePoints, stored_chains
from splitserve.kv_transfer.tiers.disk_store import DiskStore
from support.hashing_device import BLOCK, LAYOUTS, add, make, run

DEVICE, DISK = TIERS["device"], TIERS["disk"]


class Published:
    def __init__(self, layout):
        self.tiers = defaultdict(set)
        self.points = ResumePoints(LAYOUTS[layout], self.update)

    def update(self, tier, changes):
        for block_hash, is_held in changes.items():
            (self.tiers[tier].add if is_held else self.tiers[tier].discard)(block_hash)

    def depths(self, tier, chain):
        return [depth for depth, each in enumerate(chain, 1) if each in self.tiers[tier]]


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "full"])
def test_it_lists_exactly_the_depths_that_hit_and_every_hash_before_them(layout):
    engine, published, rng = make(48, layout=layout), Published(layout), random.Random(0)
    cache, history, hits = engine.scheduler.cache, [[]], 0
    for _ in range(60):
        stem = rng.choice(history[-4:])[: rng.randint(0, 14 * BLOCK)]
        sequence = add(engine, stem + rng.choices(range(5), k=rng.randint(1, 20)), max_tokens=14)
        run(engine)
        history.append(sequence.tokens)
        published.points.update(DEVICE, *cache.take_changes())
        for tokens in history[-6:]:
            chain = cache.hash_prefix(tokens, "")
            served = [d for d in range(1, len(chain) + 1) if cache.cached_depth(chain[:d]) == d]
            assert published.depths(DEVICE, chain) == served
            way = published.depths(ON_THE_WAY, chain)
            assert way == list(range(1, len(way) + 1)) and set(served) <= set(way)
            hits += len(served)
    assert hits > 100
    cache.pool.allocate(cache.total_blocks)
    published.points.update(DEVICE, *cache.take_changes())
    assert not any(published.tiers.values())


def test_a_gap_anywhere_in_a_window_hides_the_points_that_need_it():
    published, rng = Published("full+wide windows"), random.Random(0)
    layout, stem = LAYOUTS["full+wide windows"], [rng.randbytes(32) for _ in range(5)]
    chains = [stem + [rng.randbytes(32) for _ in range(7)] for _ in range(2)]
    keys = [block_key(group, each) for chain in chains for each in chain for group in range(3)]
    held, windows = dict.fromkeys(keys, True), [key for i, key in enumerate(keys) if i % 3]
    published.points.update(DEVICE, held, [(chain, len(chain)) for chain in chains])
    for _ in range(500):
        changes = {key: rng.random() < 0.85 for key in rng.sample(windows, rng.randint(1, 6))}
        held |= changes
        published.points.update(DEVICE, changes)
        for chain in chains:
            served = [d for d in range(1, 13) if layout.resume_depth(chain[:d], held.get) == d]
            assert published.depths(DEVICE, chain) == served


@pytest.mark.parametrize("layout", ["window", "full+windows", "latent+state"])
def test_a_restart_lists_what_its_disk_can_serve(layout, tmp_path):
    engine, restarted = make(128, layout=layout), Published(layout)
    sequence = add(engine, [1] * (6 * BLOCK + 1), max_tokens=1)
    run(engine)
    cache, store = engine.scheduler.cache, DiskStore(tmp_path, bytes(32), block_bytes=1)
    for entry in cache.pool.entries.values():
        store.write(entry, memoryview(b"a"))
    found = store.found()
    store.close()
    assert {e.hash: e.parent for e in found} == {k: e.parent for k, e in cache.pool.entries.items()}
    restarted.points.update(DISK, {entry.hash: True for entry in found}, stored_chains(found))
    served = [d for d in range(1, 7) if cache.cached_depth(sequence.hashes[:d]) == d]
    assert restarted.depths(DISK, sequence.hashes) == served and 6 in served


def test_a_point_is_as_slow_as_its_snapshot_and_outlasts_a_restart_on_disk():
    engine, published = make(48, layout="latent+state"), Published("latent+state")
    add(engine, [1] * (6 * BLOCK + 1), max_tokens=1)
    run(engine)
    cache = engine.scheduler.cache
    chain, entries = cache.hash_prefix([1] * 6 * BLOCK, ""), list(cache.pool.entries.values())
    published.points.update(DEVICE, *cache.take_changes())
    published.points.update(DISK, dict.fromkeys(cache.pool.entries, True))
    published.points.update(DEVICE, {e.hash: False for e in entries if e.group and e.depth == 5})
    assert (published.depths(DEVICE, chain), published.depths(DISK, chain)) == ([4], [6])

    restarted = Published("latent+state")
    restarted.points.update(DISK, dict.fromkeys(cache.pool.entries, True), stored_chains(entries))
    assert restarted.depths(DISK, chain) == [4, 6]
