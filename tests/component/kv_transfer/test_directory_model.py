"""The directory's runs, in a real Redis, against a plain record of each worker's blocks."""

import random
from collections import defaultdict

import pytest

from benchmarks.cpu.directory_load import links_of
from splitserve.core.holding import ON_THE_WAY, TIERS, Holding
from splitserve.kv_transfer.directory.layout import SEGMENT_BLOCKS, shards_of
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.runs import Runs
from splitserve.kv_transfer.directory.writer import ShardWriter
from splitserve.kv_transfer.redis_client.client import RedisClient

LENGTHS = [1, 2, 3, 10, SEGMENT_BLOCKS - 1, SEGMENT_BLOCKS, SEGMENT_BLOCKS + 1, 150]


class Worker:
    """With `snapshots`, a tier has single blocks of the chains that are `ON_THE_WAY`."""

    def __init__(self, redis, boot_id, rng, snapshots):
        self.boot_id, self.rng, self.snapshots = boot_id, rng, snapshots
        shards = shards_of(redis.is_cluster)
        self.runs = Runs(len(shards))
        pairs = zip(shards, self.runs.shards, strict=True)
        self.writers = [ShardWriter(redis, shard, boot_id, runs) for shard, runs in pairs]
        self.tiers = defaultdict(dict)

    def gain(self, chain, tier):
        links = links_of(chain)
        if self.snapshots:
            self._gain(links, ON_THE_WAY)
            links = {each: links[each] for each in self.rng.choices(chain, k=2)}
        self._gain(links, tier)

    def evict(self, block_hash, tier):
        """With all that follows it. Its children may be told of before or after it."""
        lost = {block_hash}
        tree = self.tiers[ON_THE_WAY if self.snapshots else tier]
        for each, link in sorted(tree.items(), key=lambda item: item[1].depth):
            if link.follows in lost:
                lost.add(each)
        for number in list(self.tiers) if self.snapshots else [tier]:
            for each in self.rng.sample(sorted(lost), len(lost)):
                self.tiers[number].pop(each, None)
                self.runs.lose(each, number)

    def flicker(self, chain, tier):
        """Gaps open in a chain, and are filled."""
        for each in self.rng.choices(chain, k=3):
            self.runs.lose(each, tier)
        self.gain(chain, tier)

    def holding(self, chain):
        def fastest(block_hash):
            return next((n for n in TIERS.values() if block_hash in self.tiers[n]), None)

        tiers = list(enumerate(map(fastest, chain), 1))
        blocks, tier = max(((d, n) for d, n in tiers if n is not None), default=(0, None))
        on_device = max((depth for depth, number in tiers if number == 0), default=0)
        return Holding(blocks, on_device, tier) if blocks else None

    async def publish(self):
        for writer in self.writers:
            while writer.runs.changed:
                await writer.write(sweep=2)

    def _gain(self, links, tier):
        self.tiers[tier].update(links)
        order = list(links)
        if self.rng.random() < 0.3:
            self.rng.shuffle(order)
        for each in order:
            self.runs.gain(each, links[each], tier)


@pytest.mark.parametrize("snapshots", [False, True])
async def test_lookups_agree_with_each_workers_blocks(redis_url, snapshots, monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.directory.lookup._DEADLINE_S", 60)
    rng, redis, directory = random.Random(0), RedisClient(redis_url, None, 60), Directory(redis_url)
    workers = [Worker(redis, f"worker-{number}", rng, snapshots) for number in range(5)]
    boot_ids, chains, hits = [worker.boot_id for worker in workers], [[]], 0

    def branch():
        stem = rng.choice(chains[-12:])
        shared = rng.choice([len(stem), rng.choice(LENGTHS), rng.randint(0, len(stem))])
        return stem[:shared] + [rng.randbytes(32) for _ in range(rng.choice(LENGTHS))]

    for _ in range(400):
        worker, tier = rng.choice(workers), rng.choice([0, 0, 1, 2])
        chains.append(chain := branch()[:400] if rng.random() < 0.95 else [rng.randbytes(32)])
        (worker.gain if snapshots or rng.random() < 0.8 else worker.flicker)(chain, tier)
        if rng.random() < 0.6:
            worker.evict(rng.choice(rng.choice(chains[1:][-12:])), rng.choice([0, 1, 2]))
        await worker.publish()

        asked = branch()
        expected = {w.boot_id: held for w in workers if (held := w.holding(asked))}
        named, unnamed = [await directory.holdings(asked, ids) for ids in (boot_ids, [])]
        assert unnamed == named
        if snapshots:  # the search for a snapshot on the device may stop short of the last
            assert all(named[each].device_blocks <= expected[each].device_blocks for each in named)
            named, expected = ({k: h[::2] for k, h in each.items()} for each in (named, expected))
        assert named == expected
        hits += len(named)
    assert hits > 400

    for worker in workers:
        for tier, links in list(worker.tiers.items()):
            for each in rng.sample(list(links), len(links)):
                worker.runs.lose(each, tier)
        await worker.publish()
        assert not any(shard.runs for shard in worker.runs.shards)
    for shard in shards_of(redis.is_cluster):
        assert await redis.ask("HKEYS", shard.index_keys[0]) in ([], [b""])
    await redis.close()
    await directory.close()
