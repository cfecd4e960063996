import asyncio
import signal

import pytest
from redis.crc import key_slot

from splitserve.core.errors import StartupError
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.kv_transfer.redis_client.client import RedisClient, RedisUnavailableError, Script
from splitserve.kv_transfer.redis_client.connection import connection_to
from splitserve.rpc.network import check_port
from support.redis_server import RedisCluster, tell
from support.waiting import until

ADD = Script("return redis.call('INCRBY', KEYS[1], ARGV[1])")
KEYS = [f"key-{number}" for number in range(30)]


@pytest.fixture
async def client_of():
    clients = []

    def make(url, deadline_s=30):
        clients.append(RedisClient(url, "nothing is counted", deadline_s))
        return clients[-1]

    yield make
    for client in clients:
        await client.close()


async def answers(client, key):
    try:
        return await client.run(ADD, [key], 1)
    except RedisUnavailableError:
        return False


async def test_scripts_and_commands_reach_the_server_of_their_key(client_of, redis_url):
    client = client_of(redis_url)
    sums = await asyncio.gather(*(client.run(ADD, [key], n) for n, key in enumerate(KEYS)))
    assert sums == list(range(30))
    assert [int(await client.ask("GET", key)) for key in KEYS] == sums
    assert (await check_redis(redis_url)).status == "ok"


async def test_an_error_reply_fails_its_own_command_only(client_of, redis_server, caplog):
    client = client_of(redis_server.url)
    replies = await asyncio.gather(
        *(client.run(ADD, ["key"], n) for n in (1, "x", "x", 2)), return_exceptions=True
    )
    assert replies[::3] == [1, 3] and "not an integer" in replies[1].cause
    assert len(caplog.messages) == 1


async def test_a_dead_seed_is_passed_over(client_of, redis_cluster):
    gone = check_port("127.0.0.1", 0, "")
    for _ in range(5):
        client = client_of(
            f"redis+cluster://127.0.0.1:{gone},127.0.0.1:{redis_cluster.nodes[2].port}"
        )
        assert await client.ask("GET", "key") is None


async def test_the_wrong_scheme_is_named(redis_server, redis_cluster):
    check = await check_redis(redis_cluster.nodes[0].url)
    assert check.status == "fail" and "start redis_url with redis+cluster://" in check.detail
    check = await check_redis(redis_server.url.replace("redis", "redis+cluster"))
    assert check.status == "fail" and "take +cluster out" in check.detail


async def test_a_key_is_followed_while_its_slot_moves(client_of, redis_cluster):
    client, slot, home = client_of(redis_cluster.url), key_slot(b"k"), redis_cluster.primary_of("k")
    other = next(node for node in redis_cluster.nodes if node is not home)
    count = await client.run(ADD, ["k"], 1)
    for source, target in (home, other), (other, home):
        tell(target, "SETSLOT", slot, "IMPORTING", tell(source, "MYID"))
        tell(source, "SETSLOT", slot, "MIGRATING", tell(target, "MYID"))
        source.client.migrate("127.0.0.1", target.port, ["k"], 0, 5000)
        assert await client.run(ADD, ["k"], 1) == count + 1
        for node in (target, *redis_cluster.nodes):
            tell(node, "SETSLOT", slot, "NODE", tell(target, "MYID"))
        assert await client.run(ADD, ["k"], 1) == (count := count + 2)
        await until(lambda port=target.port: client.place_of("k") == f"127.0.0.1:{port}")


async def test_a_frozen_node_costs_only_its_own_keys_until_its_replica_takes_over(client_of):
    with RedisCluster(replicas=1, node_timeout_ms=1500) as cluster:
        client = client_of(cluster.url, deadline_s=0.5)
        frozen = cluster.nodes[0]
        lost = next(key for key in KEYS if cluster.primary_of(key) is frozen)
        kept = next(key for key in KEYS if cluster.primary_of(key) is not frozen)
        await until(lambda: answers(client, lost))
        frozen.process.send_signal(signal.SIGSTOP)
        with pytest.raises(RedisUnavailableError) as failure:
            await client.ask("GET", lost)
        assert failure.value.cause == "no answer in 0.5 s"
        await until(lambda: answers(client, kept))
        await until(lambda: answers(client, lost))
        assert client.place_of(lost) == f"127.0.0.1:{cluster.nodes[3].port}"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:hunter2@127.0.0.1:1?colour=red", "unknown option 'colour'"),
        ("redis://:hunter2@127.0.0.1:1?ssl_ca_certs=ca.crt", "with rediss://"),
        ("redis://:hunter2@127.0.0.1:1?db=first", "'db'"),
        ("rediss://:hunter2@127.0.0.1:1?ssl_colour=red", "ssl_colour"),
        ("rediss://:hunter2@127.0.0.1:1?ssl_cert_reqs=maybe", "maybe"),
        ("redis://:hunter2/x@127.0.0.1:1", "percent-encode"),
        ("redis://:hunter2@127.0.0.1:1?sentinel_password=x", "unknown option"),
        ("redis+sentinel://:hunter2@127.0.0.1:1", "/SERVICE"),
        ("redis+sentinel://:hunter2@127.0.0.1:1/main/first", "/SERVICE"),
        ("redis+sentinel://:hunter2@127.0.0.1:1,/main", "HOST:PORT"),
        ("redis+sentinel://:hunter2@127.0.0.1:port/main", "HOST:PORT"),
        ("redis+sentinel://:hunter2/x@127.0.0.1:1/main", "percent-encode"),
        ("redis+sentinel://:x?hunter2=@127.0.0.1:1/main", "percent-encode"),
        ("redis+sentinel://:[hunter2]@127.0.0.1:1/main", "percent-encode"),
        ("redis+sentinel://:hunter2@127.0.0.1:1/main?ssl_ca_certs=ca.crt", "with rediss://"),
        ("rediss+sentinel://:hunter2@127.0.0.1:1/main?ssl_colour=red", "ssl_colour"),
        ("redis+cluster://:hunter2@127.0.0.1:1/2", "write redis.cluster://"),
        ("redis+cluster://:hunter2@127.0.0.1:1?db=2", "unknown option 'db'"),
        ("redis+cluster://:hunter2@127.0.0.1:1,", "HOST:PORT"),
        ("redis+cluster://:hunter2/x@127.0.0.1:1", "percent-encode"),
        ("redis+cluster://:x?hunter2=@127.0.0.1:1", "percent-encode"),
        ("rediss+cluster://:hunter2@127.0.0.1:1?ssl_colour=red", "ssl_colour"),
    ],
)
def test_a_bad_url_is_refused_at_startup(url, message):
    with pytest.raises(StartupError, match=message) as refusal:
        connection_to(url)
    assert "hunter" not in str(refusal.value)
