import asyncio
import itertools
import random
import signal
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from benchmarks.cpu.directory_load import links_of, random_chain
from splitserve.core.block_hash import extend_hashes
from splitserve.core.holding import ON_THE_WAY, Holding
from splitserve.kv_transfer.directory.layout import SEGMENT_BLOCKS, TTL_S, shard_number, shards_of
from splitserve.kv_transfer.directory.lookup import Directory
from splitserve.kv_transfer.directory.lookup_script import BEST_HOLDERS
from splitserve.kv_transfer.directory.publisher import Publisher
from splitserve.kv_transfer.redis_client.client import RedisClient
from splitserve.rpc.network import check_port
from support.redis_server import RedisCluster, RedisServer
from support.waiting import until

CHAIN = extend_hashes([], b"root", range(40), 1)
DEVICE, HOST, DISK = range(3)
[SHARD] = shards_of(is_cluster=False)
KEY, HEADER = SHARD.runs + "a", b"########"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.redis_client.pipeline._RETRY_S", 0.05)
    monkeypatch.setattr("splitserve.kv_transfer.directory.publisher._REFRESH_S", 0.05)


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.directory.lookup._DEADLINE_S", 60)


@pytest.fixture
def tls_server(tmp_path):
    """With the password `hunter2`, and in `tls_url` a place for it."""
    for name in ("server", "stranger"):
        command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        command += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command += f" -keyout {name}.key -out {name}.crt"
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    port = check_port("127.0.0.1", 0, "")
    with RedisServer(
        *("--tls-port", port, "--tls-auth-clients", "no", "--requirepass", "hunter2"),
        *("--tls-cert-file", tmp_path / "server.crt", "--tls-key-file", tmp_path / "server.key"),
    ) as server:
        query = f"ssl_ca_certs={tmp_path}/{{trusted}}.crt"
        server.tls_url = f"rediss://:{{password}}@127.0.0.1:{port}?{query}"
        yield server


@asynccontextmanager
async def closing(thing):
    try:
        yield thing
    finally:
        await thing.close()


@asynccontextmanager
async def published(url, blocks):
    async with closing(Directory(url)) as directory, closing(Publisher(url, "a")) as publisher:
        publisher.update(DEVICE, leading(blocks))
        await holds(directory, on_device(blocks))
        yield directory, publisher


def leading(blocks, chain=CHAIN):
    return dict.fromkeys(chain) | links_of(chain[:blocks])


def on_device(blocks):
    return {"a": Holding(blocks, blocks, DEVICE)} if blocks else {}


async def holds(directory, holdings, boot_ids=("unknown", "a"), chain=CHAIN):
    async def agrees():
        return await directory.holdings(chain, list(boot_ids)) == holdings

    await until(agrees)


async def test_a_lookup_gives_each_workers_longest_prefix(redis_server):
    async with published(redis_server.url, 1) as (directory, publisher):
        for held in (2, 17, 39, 40, 23, 0):
            publisher.update(DEVICE, leading(held))
            await holds(directory, on_device(held))
        await holds(directory, {}, chain=[])
        assert redis_server.client.hkeys(KEY) == [HEADER]
        assert 0 < redis_server.client.ttl(KEY) <= TTL_S
    assert not redis_server.client.exists(KEY)


async def test_a_block_is_listed_in_the_fastest_tier_that_has_it(redis_server):
    async with published(redis_server.url, 10) as (directory, publisher):
        for tier, blocks, holding in [
            (DISK, 30, Holding(30, 10, DISK)),
            (HOST, 30, Holding(30, 10, HOST)),
            (DEVICE, 30, Holding(30, 30, DEVICE)),
            (DEVICE, 0, Holding(30, 0, HOST)),
            (HOST, 20, Holding(30, 0, DISK)),
            (DISK, 0, Holding(20, 0, HOST)),
        ]:
            publisher.update(tier, leading(blocks))
            await holds(directory, {"a": holding})


async def test_a_workers_holding_does_not_depend_on_the_one_before(redis_server):
    lengths = itertools.product((0, 1, 2, 20, 39, 40), repeat=2)
    expected, boot_ids = {}, []
    async with AsyncExitStack() as stack:
        for device, host in lengths:
            boot_ids.append(boot_id := f"{device}-{host}")
            publisher = Publisher(redis_server.url, boot_id)
            stack.push_async_callback(publisher.close)
            publisher.update(DEVICE, leading(device))
            publisher.update(HOST, leading(host))
            if device or host:
                expected[boot_id] = Holding(max(device, host), device, int(host > device))
        directory = await stack.enter_async_context(closing(Directory(redis_server.url)))
        for seed in range(50):
            random.Random(seed).shuffle(boot_ids)
            await holds(directory, expected, boot_ids)


async def test_a_large_cache_is_published_in_slices(redis_server):
    chain, client = extend_hashes([], b"other", range(20_000), 1), redis_server.client
    async with published(redis_server.url, 0) as (directory, publisher):
        publisher.update(DISK, links_of(chain))
        sizes = [0]
        while sizes[-1] <= len(chain) / SEGMENT_BLOCKS:
            sizes.append(client.hlen(KEY))
            await asyncio.sleep(0)
        assert max(after - before for before, after in itertools.pairwise(sizes)) <= 128
        await holds(directory, {"a": Holding(len(chain), 0, DISK)}, chain=chain)


async def test_a_worker_publishes_afresh_after_a_flush_or_a_restart(redis_server):
    async with published(redis_server.url, 9) as (directory, publisher):
        redis_server.client.flushall()
        publisher.update(DEVICE, links_of(CHAIN[:10], 9))
        await holds(directory, on_device(10))
        redis_server.stop()
        assert await directory.holdings(CHAIN, ["a"]) is None
        assert not await directory.answers()
        publisher.update(DEVICE, links_of(CHAIN[:11], 10))
        redis_server.start()
        await holds(directory, on_device(11))
        assert await directory.answers()


async def test_a_worker_publishes_afresh_over_an_older_snapshot(redis_server):
    async with published(redis_server.url, 30) as (directory, publisher):
        snapshot = redis_server.client.dump(KEY)
        publisher.update(DEVICE, leading(9))
        await holds(directory, on_device(9))
        redis_server.client.restore(KEY, 0, snapshot, replace=True)
        await holds(directory, on_device(9))


async def test_entries_expire_once_their_worker_stops_refreshing_them(redis_server, monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.directory.writer.TTL_S", 1)
    async with published(redis_server.url, 9) as (directory, publisher):
        writes = redis_server.client.hget(KEY, HEADER)
        await until(lambda: redis_server.client.hget(KEY, HEADER) != writes)
        publisher._task.cancel()
        await holds(directory, {})
        await until(lambda: redis_server.client.keys() == [])


async def test_a_connection_that_redis_closed_while_idle_costs_no_lookup(redis_server, unhurried):
    async with closing(Directory(redis_server.url)) as directory:
        await holds(directory, {})
        assert redis_server.client.client_kill_filter(_type="normal") == 1
        assert await directory.holdings(CHAIN, ["a"]) == {}


async def test_a_frozen_redis_is_waited_for_once_and_its_late_reply_dropped(redis_server):
    async with published(redis_server.url, 9) as (directory, _):
        redis_server.process.send_signal(signal.SIGSTOP)
        assert await directory.holdings(CHAIN[:3], ["a"]) is None
        with pytest.raises(StopIteration):  # it returns without suspending
            directory.holdings(CHAIN[:4], ["a"]).send(None)
        redis_server.process.send_signal(signal.SIGCONT)
        assert await until(lambda: directory.holdings(CHAIN, ["a"])) == on_device(9)


async def test_a_silent_connection_is_replaced(redis_server, monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.redis_client.pipeline.TIMEOUT_S", 0.2)
    client = redis_server.client
    async with closing(Directory(redis_server.url)) as directory:
        await holds(directory, {})
        client.client_pause(60_000, all=False)  # holds scripts, but takes connections
        before = client.info("stats")["total_connections_received"]
        assert await directory.holdings(CHAIN, ["a"]) is None
        await until(lambda: client.info("stats")["total_connections_received"] > before)
        client.client_unpause()
        await holds(directory, {})


async def test_a_stall_of_the_event_loop_is_no_outage(redis_server, monkeypatch):
    monkeypatch.setattr("splitserve.kv_transfer.directory.lookup._DEADLINE_S", 0.4)
    monkeypatch.setattr("splitserve.kv_transfer.redis_client.pipeline._GRACE_S", 0.3)
    async with published(redis_server.url, 9) as (directory, _):
        asyncio.get_running_loop().call_soon(time.sleep, 0.5)
        assert await directory.holdings(CHAIN, ["a"]) == on_device(9)
        assert await directory.answers()


async def test_a_burst_shares_one_connection_though_some_callers_leave(redis_server, unhurried):
    async with published(redis_server.url, 40) as (directory, _):
        before = redis_server.client.info("stats")["total_connections_received"]
        burst = [
            asyncio.create_task(directory.holdings(CHAIN[: i % 41], ["a"])) for i in range(400)
        ]
        await asyncio.sleep(0)
        for lookup in burst[1::2]:
            lookup.cancel()
        assert await asyncio.gather(*burst[::2]) == [on_device(i % 41) for i in range(0, 400, 2)]
        assert redis_server.client.info("stats")["total_connections_received"] == before


async def test_a_password_and_a_database_in_the_url_are_used():
    with RedisServer("--requirepass", "p@ss/word") as server:
        async with published(f"redis://:p%40ss%2Fword@127.0.0.1:{server.port}/3", 9):
            pass


async def test_tls_works(tls_server):
    async with published(tls_server.tls_url.format(password="hunter2", trusted="server"), 9):
        pass


@pytest.mark.parametrize(
    ("password", "trusted", "cause"),
    [
        ("hunter3", "server", "invalid username-password"),
        ("", "server", "Authentication required"),
        ("hunter2", "stranger", "certificate verify failed"),
    ],
)
async def test_wrong_credentials_give_one_warning_each_side(
    tls_server, unhurried, caplog, monkeypatch, password, trusted, cause
):
    url, failures = tls_server.tls_url.format(password=password, trusted=trusted), []
    note = RedisClient._failure
    monkeypatch.setattr(
        RedisClient, "_failure", lambda *call: failures.append(call[0]) or note(*call)
    )
    async with closing(Directory(url)) as directory, closing(Publisher(url, "a")):
        for _ in range(3):
            assert await directory.holdings(CHAIN, ["a"]) is None
        await until(lambda: sum(failures.count(side) >= 3 for side in set(failures)) == 2)
        assert not await directory.answers()
    assert [cause in message for message in caplog.messages] == [True, True]
    assert "hunter" not in caplog.text


async def test_a_lookup_goes_back_to_the_last_block_that_a_worker_can_resume_after(redis_server):
    chain = extend_hashes([], b"root", range(300), 1)
    async with published(redis_server.url, 0) as (directory, publisher):
        publisher.update(ON_THE_WAY, links_of(chain))
        publisher.update(DEVICE, links_of(chain[:10], 9) | links_of(chain, 299))
        await holds(directory, on_device(300), chain=chain)
        for shared, blocks in (299, 10), (75, 10), (74, 10), (11, 10), (10, 10), (9, 0), (1, 0):
            await holds(directory, on_device(blocks), chain=chain[:shared])


async def test_a_worker_publishes_afresh_if_redis_evicts_any_one_key(redis_server):
    async with published(redis_server.url, 9) as (directory, _):
        for key in (KEY, *SHARD.index_keys):
            assert redis_server.client.delete(key)
            await holds(directory, on_device(9), boot_ids=[])


async def test_changes_during_an_outage_are_published_after_it(redis_server, caplog):
    async with published(redis_server.url, 30) as (directory, publisher):
        redis_server.client.config_set("min-replicas-to-write", 1)
        publisher.update(DEVICE, leading(12))
        await until(lambda: "not published" in caplog.text)
        redis_server.client.config_set("min-replicas-to-write", 0)
        await holds(directory, on_device(12))


@asynccontextmanager
async def crowd_of(url, workers, chain):
    """Publishers that all hold the chain."""
    async with AsyncExitStack() as stack:
        directory = await stack.enter_async_context(closing(Directory(url)))
        fleet = {
            f"worker-{number:02}": Publisher(url, f"worker-{number:02}")
            for number in range(workers)
        }
        for publisher in fleet.values():
            stack.push_async_callback(publisher.close)
            publisher.update(DEVICE, links_of(chain))
        whole = Holding(len(chain), len(chain), DEVICE)
        await holds(directory, dict.fromkeys(fleet, whole), fleet, chain)
        yield directory, fleet


async def test_of_a_crowd_it_gives_a_varying_few_and_those_that_are_named(redis_url, unhurried):
    async with crowd_of(redis_url, 20, CHAIN) as (directory, fleet):
        answers = [await directory.holdings(CHAIN, ["worker-07"]) for _ in range(200)]
        assert all("worker-07" in each and 1 < len(each) <= 1 + BEST_HOLDERS for each in answers)
        assert set().union(*answers) == set(fleet)


async def test_a_lookup_costs_as_many_commands_in_a_larger_crowd(redis_server, unhurried):
    counts = []
    for workers in (12, 60):
        async with crowd_of(redis_server.url, workers, chain := random_chain(200)) as (
            directory,
            fleet,
        ):
            for publisher in fleet.values():
                publisher._task.cancel()
            await directory.holdings(chain)  # behind the last writes
            redis_server.client.config_resetstat()
            assert await directory.holdings(chain + random_chain(300))
            counts.append(redis_server.client.info("stats")["total_commands_processed"])
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("own_blocks", "has_others"), [(SEGMENT_BLOCKS, False), (2, True)])
async def test_the_one_of_a_crowd_that_has_a_conversation_is_found(
    redis_server, unhurried, own_blocks, has_others
):
    system_prompt = random_chain(SEGMENT_BLOCKS + 5)
    chain = system_prompt + random_chain(own_blocks)
    async with crowd_of(redis_server.url, 30, system_prompt) as (directory, fleet):
        fleet["worker-07"].update(DEVICE, links_of(chain))
        if has_others:
            fleet["worker-07"].update(DEVICE, links_of(system_prompt + random_chain(3)))

        async def is_always_found():
            answers = [await directory.holdings(chain + random_chain(9)) for _ in range(20)]
            whole = Holding(len(chain), len(chain), DEVICE)
            return all(each.get("worker-07") == whole for each in answers)

        await until(is_always_found)


@pytest.mark.parametrize("segments", [4, 6])
async def test_a_holder_between_the_best_and_a_crowd_is_found(redis_server, unhurried, segments):
    chain = random_chain(10 * SEGMENT_BLOCKS)
    async with crowd_of(redis_server.url, 20, chain[: 3 * SEGMENT_BLOCKS]) as (directory, fleet):
        leaders = {"worker-03": len(chain), "worker-07": segments * SEGMENT_BLOCKS}
        for boot_id, blocks in leaders.items():
            fleet[boot_id].update(DEVICE, links_of(chain[:blocks]))
        held = {boot_id: Holding(blocks, blocks, DEVICE) for boot_id, blocks in leaders.items()}

        async def are_always_found():
            answers = [await directory.holdings(chain) for _ in range(20)]
            return all(each.items() >= held.items() for each in answers)

        await until(are_always_found)


async def test_the_living_sweep_dead_workers_out_of_the_index(redis_server):
    client, (holders, crowds) = redis_server.client, SHARD.index_keys
    async with crowd_of(redis_server.url, 12, CHAIN) as (directory, fleet):
        dead = list(fleet)[1:]
        for boot_id in dead:
            fleet[boot_id].update(DEVICE, links_of(random_chain(50 * SEGMENT_BLOCKS)))
        await until(lambda: client.hlen(holders) == 2 + 50 * len(dead))
        for boot_id in dead:
            fleet[boot_id]._task.cancel()
            client.pexpire(SHARD.runs + boot_id, 200)
        await until(lambda: (client.hlen(holders), client.zcard(crowds)) == (2, 2))
        await holds(directory, {"worker-00": Holding(40, 40, DEVICE)}, boot_ids=[])


async def test_chains_spread_over_a_clusters_nodes(redis_cluster):
    async with published(redis_cluster.url, 9) as (directory, publisher):
        chains = [random_chain(70) for _ in range(120)]
        for chain in chains:
            publisher.update(DEVICE, links_of(chain))
        for chain in chains:
            await holds(directory, on_device(70), boot_ids=[], chain=chain)
        for node in redis_cluster.nodes:
            assert sum(map(node.client.hlen, node.client.keys("*:holders"))) > 30
        redis_cluster.flush()
        await holds(directory, on_device(9))


async def test_hints_return_after_a_clusters_failover():
    with RedisCluster(replicas=1, node_timeout_ms=1500) as cluster:
        async with published(cluster.url, 9) as (directory, publisher):
            shards = shards_of(is_cluster=True)
            primary = cluster.primary_of(shards[shard_number(CHAIN[0], len(shards))].runs)
            primary.stop()
            assert await directory.holdings(CHAIN) is None
            assert not await directory.answers()
            publisher.update(DEVICE, leading(20))
            await holds(directory, on_device(20), boot_ids=[])
            await until(directory.answers)
