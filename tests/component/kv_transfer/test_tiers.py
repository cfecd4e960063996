"""Blocks that leave the pool come back from host memory or disk, or are computed again."""

import asyncio
import struct
import threading
import zlib
from pathlib import Path

import pytest

from splitserve.core.block_hash import chain_root, extend_hashes
from splitserve.core.errors import StartupError
from splitserve.engine.eviction import CacheEntry
from splitserve.kv_transfer.tiers.disk_store import DiskStore
from support.clusters import Brake, cluster_of, hit_tokens, random_prompt
from support.waiting import until

PROMPT = random_prompt(100, "kept")


@pytest.fixture
def tiered(tiny, tmp_path):
    def make(tier, workers=("decode-0",), **settings):
        own = {"host": {"kv_offloading_size": 0.01}, "disk": {"kv_disk_path": str(tmp_path)}}[tier]
        return cluster_of(tiny, workers, **{"kv_blocks": 8} | own | settings)

    return make


def tier_of(cluster, name="decode-0"):
    return cluster.workers[name].transfers.tiers.tiers[0]


async def push_out(cluster, name="decode-0", front=None):
    """Leaves PROMPT's six blocks in the tier, and none in the pool."""
    await cluster.same(PROMPT, 1, front)
    await until(lambda: len(tier_of(cluster, name).entries) >= 5)
    await cluster.same(random_prompt(20, "nudge"), 1, front)
    await until(lambda: max(e.depth for e in list(tier_of(cluster, name).entries.values())) == 5)
    await cluster.same(random_prompt(127, "large"), 1, front)


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_an_evicted_prefix_is_reloaded(tiered, tier):
    async with tiered(tier) as cluster:
        await push_out(cluster)
        assert (await cluster.same(PROMPT, 20)).usage.cached_tokens == 96
        assert (await hit_tokens(cluster.front, "tier"))[tier,] == 96
        await cluster.clean()


@pytest.mark.parametrize("tier", ["host", "disk"])
async def test_a_kept_prefix_goes_down_at_once_and_outlasts_a_flood_there(tiered, tier):
    async with tiered(tier, kv_blocks=32) as cluster:
        index = tier_of(cluster)._index
        index._capacity = 16
        await cluster.front.client.generate(PROMPT, max_tokens=1, prompt_cache_key="session")
        await until(lambda: index.blocks == 6)  # with the pool far from full
        for seed in range(8):
            await cluster.same(random_prompt(200, seed), 1)
            await until(lambda: not tier_of(cluster)._to_save)
        await cluster.same(random_prompt(511, "the whole pool"), 1)
        assert (await cluster.same(PROMPT, 20)).usage.cached_tokens == 96
        assert (await hit_tokens(cluster.front, "tier"))[tier,] == 96
        await cluster.clean()


async def test_a_kept_prefix_that_outgrows_its_tier_is_not_tried_block_after_block(tiered):
    async with tiered("host", kv_blocks=64) as cluster:
        tier, copies = tier_of(cluster), []
        tier._index._capacity, get = 4, tier._memory.get
        tier._memory.get = lambda *block: copies.append(block) or get(*block)
        prompt = random_prompt(320, "long")
        await cluster.front.client.generate(prompt, max_tokens=1, prompt_cache_key="session")
        await until(lambda: len(tier._refused) == 16)
        assert (tier.blocks, len(copies)) == (4, 5)


async def test_a_peer_borrows_from_a_tier_that_the_directory_lists(tiered, redis_server):
    settings = {"redis_url": redis_server.url, "handoff": "auto"}
    async with tiered("host", ["prefill-0", "decode-0"], **settings) as cluster:
        await push_out(cluster, "prefill-0", await cluster.add_router("prefill-0"))
        connection = cluster.front.router.registry.connections[cluster.addresses["prefill-0"]]
        chain, directory = (
            extend_hashes([], connection.root, PROMPT, 16),
            cluster.front.router.dispatcher,
        )

        async def only_on_the_host():
            found = await directory._directory.holdings(chain, [connection.info.boot_id])
            return found == {connection.info.boot_id: (6, 0, 1)}

        await until(only_on_the_host)
        reply = await cluster.same(PROMPT, 20)
        assert (reply.usage.cached_tokens, reply.route.transferred_tokens) == (96, 96)
        await cluster.clean()


async def test_a_preempted_sequence_is_swapped_rather_than_recomputed(tiered):
    async with tiered("host", kv_blocks=16) as cluster:
        host = cluster.workers["decode-0"]
        runner, tier = host.engine._engine.runner, tier_of(cluster)
        launch, loop = runner.launch, asyncio.get_running_loop()

        def launch_after_the_copies(batch):  # a tiny model's steps would outrun them
            asyncio.run_coroutine_threadsafe(until(lambda: not tier._to_save), loop).result()
            launch(batch)

        runner.launch = launch_after_the_copies
        brake = Brake(host, after_steps=0)
        both = asyncio.gather(*(cluster.same(random_prompt(110, i), 140) for i in range(2)))
        await until(lambda: host.engine.running + host.engine.waiting == 2)
        brake.release()
        await both
        await cluster.idle()
        assert host.engine.preemptions.total() == 1
        assert host.engine.counters["step_tokens"] <= 2 * 249 + 2 * 16


async def test_a_tier_that_is_slower_than_computing_is_left_alone(tiered):
    async with tiered("host") as cluster:
        await push_out(cluster)
        tier_of(cluster)._read_ms = 1000
        assert (await cluster.same(PROMPT)).usage.cached_tokens == 0


async def test_a_read_that_hangs_is_left_its_blocks_and_the_request_moves_on(tiered):
    async with tiered("disk", peer_timeout_s=1.5) as cluster:
        await push_out(cluster)
        store, go = tier_of(cluster)._store, threading.Event()
        read = store.read
        store.read = lambda entry: go.wait(60) and read(entry)
        reply = await cluster.same(PROMPT[:33])
        assert (
            reply.usage.cached_tokens == 0 and "a reload failed (timed out)" in reply.route.reason
        )
        await until(lambda: cluster.workers["decode-0"].engine.ledger.in_use == 2)
        go.set()
        await cluster.clean()
        await cluster.same(random_prompt(127, "large"), 1)
        assert (await cluster.same(PROMPT[:17])).usage.cached_tokens == 16


async def test_a_block_that_is_overwritten_during_its_copy_is_not_kept(tiered):
    async with tiered("host") as cluster:
        tier, began, go = tier_of(cluster), threading.Event(), threading.Event()
        get = tier._memory.get
        tier._memory.get = lambda *block: (began.set(), go.wait(60), get(*block))[-1]
        await cluster.same(PROMPT, 1)
        await until(began.is_set)
        await cluster.same(random_prompt(127, "large"), 1)
        go.set()
        await until(lambda: tier.entries and not tier._to_save)
        assert (await cluster.same(PROMPT)).usage.cached_tokens == 0


DAMAGE = {
    "none": lambda content, other: content,
    "torn": lambda content, other: content[:-100],
    "empty": lambda content, other: b"",
    "flipped": lambda content, other: content[:-1] + bytes([content[-1] ^ 1]),
    "another block": lambda content, other: other,
    "another version": lambda content, other: content[:8] + b"\2" + content[9:],
    "another model": lambda content, other: content[:12] + bytes(32) + content[44:],
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_disk_blocks_survive_a_restart_and_a_damaged_one_is_a_miss(tiered, tmp_path, damage):
    async with tiered("disk") as cluster:
        await push_out(cluster)
        chain = extend_hashes(
            [], cluster.workers["decode-0"].engine._scheduler.cache.root, PROMPT, 16
        )
    (file,), (other,) = (tmp_path.rglob(f"{i}-{chain[i].hex()}-*") for i in (3, 2))
    file.write_bytes(DAMAGE[damage](file.read_bytes(), other.read_bytes()))
    (notes := file.with_name("notes.txt")).write_text("not a block")
    async with tiered("disk") as cluster:
        assert (await cluster.same(PROMPT)).usage.cached_tokens == (96 if damage == "none" else 48)
        await cluster.clean()
    assert notes.exists()


async def test_a_full_disk_stops_only_the_tier(tiered, tmp_path, caplog):
    async with tiered("disk") as cluster:
        await push_out(cluster)
        tier = tier_of(cluster)
        await until(lambda: any(entry.depth == 6 for entry in list(tier.entries.values())))
        (next(tmp_path.rglob("lock")).with_name("partial")).symlink_to("/dev/full")
        await cluster.same(random_prompt(127, "lost"), 1)
        await until(lambda: tier.write_failures)
        assert "No space left" in caplog.text
        assert (await cluster.same(PROMPT)).usage.cached_tokens == 96
        await cluster.clean()


async def test_the_disk_stays_within_its_size_even_one_lowered_since(tiered, tmp_path):
    async with tiered("disk") as cluster:
        await push_out(cluster)
        block_gib = cluster.workers["decode-0"].transfers.block_bytes / 2**30
    async with tiered("disk", kv_disk_size=4 * block_gib) as cluster:
        assert len(list(tmp_path.rglob("*-*-*"))) == 4
        for seed in range(3):
            await cluster.same(random_prompt(127, seed), 1)
    assert 0 < len(list(tmp_path.rglob("*-*-*"))) <= 4


def test_a_file_of_format_1_opens_whatever_the_protocol(tmp_path):
    root = bytes.fromhex("69c3d77967d46bb5795c6b5fec509a6c41781b906a9be8c45254f2f0bf2daa31")
    assert chain_root({"weights": "w", "protocol": "any"}) == root
    (block_hash,), data = extend_hashes([], root, [1, 2], 2), b"keys and values"
    assert block_hash.hex()[:16] == "9631d6f7ddef0713"
    (folder := tmp_path / root.hex()[:16] / "0").mkdir(parents=True)
    header = b"splitkv\0" + b"\1\0\0\0" + root + block_hash + struct.pack("<I", zlib.crc32(data))
    (folder / f"0-{block_hash.hex()}-first").write_bytes(header + data)
    store = DiskStore(tmp_path, root, len(data))
    assert [bytes(store.read(entry)) for entry in store.found()] == [data]


def test_running_workers_get_a_folder_each_and_a_bad_path_is_named(tmp_path):
    first, second = (DiskStore(tmp_path, bytes(32), 1) for _ in range(2))
    first.write(CacheEntry(bytes(32), None, 0, 0), memoryview(b"a"))
    assert second.found() == []
    first.close()
    assert len(DiskStore(tmp_path, bytes(32), 1).found()) == 1
    with pytest.raises(StartupError, match="kv_disk_path: ~nobody-here/kv is in no user's"):
        DiskStore(Path("~nobody-here/kv"), bytes(32), 1)
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"kv_disk_path: cannot use .*file: Not a directory"):
        DiskStore(tmp_path / "file", bytes(32), 1)


async def test_a_host_tier_larger_than_the_machine_is_refused_at_start(tiered):
    with pytest.raises(StartupError, match=r"kv_offloading_size is 100000 GiB .* memory is free"):
        async with tiered("host", kv_offloading_size=10**5):
            pass
