import asyncio
import collections
import signal
from contextlib import asynccontextmanager

from splitserve.block_hash import extend_hashes
from splitserve.directory.lookup import Directory
from splitserve.directory.publisher import Publisher
from splitserve.directory.store import TTL_S, key_of
from support.clusters import Brake, cluster_of, random_prompt
from support.waiting import until

CHAIN = extend_hashes([], b"root", range(40), 1)
DECODERS = ["decode-0", "decode-1", "decode-2"]


@asynccontextmanager
async def closing(thing):
    try:
        yield thing
    finally:
        await thing.close()


async def holds(directory, blocks, chain=CHAIN, boot_ids=("a",)):
    async def agrees():
        return await directory.longest_prefixes(chain, list(boot_ids)) == blocks

    return await until(agrees)


async def test_a_lookup_gives_each_workers_longest_prefix(redis_server):
    url = redis_server.url
    async with closing(Directory(url)) as directory, closing(Publisher(url, "a")) as publisher:
        for held in (1, 2, 17, 39, 40, 23, 0):
            publisher.update({block_hash: i < held for i, block_hash in enumerate(CHAIN)})
            assert await holds(directory, [0, held], boot_ids=["unknown", "a"])
        assert 0 < redis_server.client.ttl(key_of("a")) <= TTL_S
    assert redis_server.client.keys() == []


async def test_a_worker_publishes_afresh_after_a_flush_or_a_restart(redis_server):
    url = redis_server.url
    async with closing(Directory(url)) as directory, closing(Publisher(url, "a")) as publisher:
        publisher.update(dict.fromkeys(CHAIN[:9], True))
        await holds(directory, [9])
        redis_server.client.flushall()
        publisher.update({CHAIN[9]: True})
        await holds(directory, [10])
        redis_server.stop()
        assert await directory.longest_prefixes(CHAIN, ["a"]) is None
        redis_server.start()
        await holds(directory, [10])


async def test_a_connection_that_redis_closed_while_idle_costs_no_lookup(redis_server):
    async with closing(Directory(redis_server.url)) as directory:
        await holds(directory, [0])
        assert redis_server.client.client_kill_filter(_type="normal") == 1
        assert await directory.longest_prefixes(CHAIN, ["a"]) == [0]


async def test_a_late_reply_is_not_taken_for_the_next_lookups(redis_server):
    url = redis_server.url
    async with closing(Directory(url)) as directory, closing(Publisher(url, "a")) as publisher:
        publisher.update(dict.fromkeys(CHAIN[:9], True))
        await holds(directory, [9])
        redis_server.process.send_signal(signal.SIGSTOP)
        assert await directory.longest_prefixes(CHAIN[:3], ["a"]) is None
        redis_server.process.send_signal(signal.SIGCONT)
        assert await until(lambda: directory.longest_prefixes(CHAIN, ["a"])) == [9]


async def test_a_router_finds_a_prefix_that_it_never_placed(tiny, redis_server):
    async with (
        cluster_of(tiny, DECODERS, redis_url=redis_server.url) as cluster,
        closing(Directory(redis_server.url)) as directory,
    ):
        for name in reversed(DECODERS):
            prompt, link = (
                random_prompt(70, name),
                cluster.front.router.fleet.links[cluster.addresses[name]],
            )
            await cluster.same(prompt, front=await cluster.add_router(name))
            await holds(
                directory, [4], extend_hashes([], link.root, prompt, 16), [link.info.boot_id]
            )
        links = cluster.front.router.fleet.links.values()
        await until(lambda: not any(link.report.foreign_jobs for link in links))
        for name in reversed(DECODERS):
            reply = await cluster.same(random_prompt(70, name))
            assert (reply.route.decode_worker, reply.usage.cached_tokens) == (name, 64)


async def test_with_redis_frozen_the_router_goes_by_its_own_memory(tiny, redis_server):
    async with cluster_of(tiny, DECODERS, redis_url=redis_server.url) as cluster:
        redis_server.process.send_signal(signal.SIGSTOP)
        first = [await cluster.same(random_prompt(70, i)) for i in range(3)]
        again = [await cluster.same(random_prompt(70, i)) for i in (2, 1, 0)]
        redis_server.process.send_signal(signal.SIGCONT)
    assert {reply.route.decode_worker for reply in first} == set(DECODERS)
    assert [reply.usage.cached_tokens for reply in again] == [64] * 3


async def test_one_system_prompt_does_not_make_one_worker_hot(tiny, redis_server):
    async with cluster_of(tiny, DECODERS, redis_url=redis_server.url) as cluster:
        system, client = random_prompt(128, "system"), cluster.front.client
        await client.generate(system, max_tokens=1)
        brakes = [Brake(host, after_steps=0) for host in cluster.hosts.values()]
        burst = asyncio.gather(*(client.generate([*system, i], max_tokens=20) for i in range(60)))
        links = cluster.front.router.fleet.links.values()
        await until(lambda: sum(link.placed for link in links) == 61)
        for brake in brakes:
            brake.release()
        used = collections.Counter(reply.route.decode_worker for reply in await burst)
    assert used.keys() == set(DECODERS)
