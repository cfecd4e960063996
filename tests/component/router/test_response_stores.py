"""Both stores of responses keep the same promises."""

import asyncio
import contextlib
from pathlib import Path

import orjson
import pytest
from openai.types.responses import Response

from splitserve.config import Config
from splitserve.core.errors import InvalidRequestError, UnavailableError
from splitserve.router.api.responses.archive import Archive
from splitserve.router.api.responses.conversation import messages_of
from splitserve.router.api.responses.journal import Journal
from splitserve.router.api.responses.requests import read_request
from splitserve.router.api.responses.store.layout import PREFIX
from splitserve.router.api.responses.store.memory import MemoryStore
from splitserve.router.api.responses.store.port import (
    BATCH_BYTES,
    OVERHEAD_BYTES,
    Key,
    Limits,
    Page,
    Progress,
    Record,
    State,
)
from splitserve.router.api.responses.store.records import (
    VERSION,
    read_event,
    read_response,
    read_turn,
)
from splitserve.router.api.responses.store.redis_store import RedisStore
from support.redis_server import RedisServer
from support.waiting import until

LIMITS = Limits(ttl_s=600, lease_s=600, tenant_bytes=10**9, total_bytes=10**9, read_bytes=10**6)
FIRST = Progress()
KEY = Key("x", "0")
SAMPLE = Path(__file__).parents[2] / "stored" / "responses-v1" / "redis.json"


@pytest.fixture(params=["memory", "redis", "redis cluster"])
async def open_store(request):
    cluster = request.param == "redis cluster" and request.getfixturevalue("redis_cluster")
    async with contextlib.AsyncExitStack() as stack:

        def open_store(**changes):
            limits = LIMITS._replace(**changes)
            if request.param == "memory":
                return MemoryStore(limits)
            store = RedisStore((cluster or stack.enter_context(RedisServer())).url, limits, "a")
            stack.push_async_callback(store.close)
            return store

        yield open_store


def put(store, tenant, name, parent="", size=1000, state=State.DONE, progress=FIRST):
    record = Record(parent, b"r", b"i" * (size - OVERHEAD_BYTES - 2), b"o")
    return store.put(Key(tenant, str(name)), record, state, progress)


async def held(store, tenant, names):
    return [name for name in names if (await store.get(Key(tenant, str(name)))).content]


async def test_a_tenant_over_its_limit_loses_what_it_left_unused_longest(open_store):
    store = open_store(tenant_bytes=3000)
    await put(store, "y", 0)
    for name in range(3):
        await put(store, "x", name)
    await put(store, "x", 3, parent="0")
    assert await put(store, "x", 4, size=3001) == State.MISSING
    assert await held(store, "x", range(5)) == [0, 2, 3]
    assert await held(store, "y", [0]) == [0]


async def test_a_full_store_takes_room_from_the_tenant_that_holds_most(open_store):
    store = open_store(total_bytes=10_500)
    await put(store, "quiet", 0)
    for name in range(30):
        await put(store, "loud", name)
    assert await held(store, "loud", range(30)) == list(range(21, 30))
    for name in range(1, 4):
        await put(store, "quiet", name)
    assert await held(store, "quiet", range(4)) == [0, 1, 2, 3]
    assert await held(store, "loud", range(30)) == list(range(24, 30))


async def test_a_response_expires_unless_a_later_turn_needs_it(open_store):
    store = open_store(ttl_s=4)
    await put(store, "x", 0)
    await put(store, "x", "alone")
    turns = 1

    async def has_expired():
        nonlocal turns
        await put(store, "x", turns, parent=str(turns - 1))
        turns += 1
        return not await held(store, "x", ["alone"])

    await until(has_expired)
    chain = await store.chain(Key("x", str(turns - 1)))
    assert [found.response_id for found in chain if found.content] == [*map(str, range(turns))][
        ::-1
    ]


async def test_a_read_stops_once_it_is_over_its_limit(open_store):
    store = open_store(read_bytes=10_000, read_turns=4)
    for name in range(9):
        await put(store, "x", name, parent=str(name - 1) if name else "")
        await put(store, "y", name, parent=str(name - 1) if name else "", size=6000)
    assert [len(await store.chain(Key(tenant, "8"))) for tenant in "xy"] == [5, 2]
    found = await store.turns("x", ["3", "absent", "1"], with_input=True)
    assert [each.state for each in found] == [State.DONE, State.MISSING, State.DONE]
    assert found[0].content.endswith(b"io")
    found = await store.turns("y", ["3", "2", "1"], with_input=False)
    assert [each.content for each in found] == [b"o"] * 3


async def test_no_late_write_undoes_an_end(open_store):
    store = open_store()
    keys = [Key("x", name) for name in ("done", "cancelled", "deleted", "running")]
    for key in keys:
        await put(store, *key, state=State.RUNNING)
    await put(store, "x", "done")
    assert (await store.cancel(keys[0])).state == State.DONE
    await store.cancel(keys[1])
    assert [await store.delete(keys[2]) for _ in range(2)] == [True, False]
    assert await store.renew(dict.fromkeys(keys, FIRST)) == [key.response_id for key in keys]
    for key in keys:
        assert await put(store, *key, state=State.RUNNING) == key.response_id


async def test_a_later_writer_replaces_an_end_and_an_earlier_one_does_not(open_store):
    store = open_store()
    states = [await put(store, *KEY, progress=Progress(fence)) for fence in (1, 2, 1)]
    assert states == [State.DONE, State.DONE, State.FENCED]


async def test_a_log_takes_each_entry_once_and_is_read_in_pages(open_store):
    store = open_store()
    await put(store, *KEY, state=State.RUNNING, progress=Progress(entries=[b"a"]))
    large = b"c" * (BATCH_BYTES + 1)
    for entries in ([b"b"], [b"b"], [b"b", large, b"d"]):
        assert await store.renew({KEY: Progress(start=1, entries=entries)}) == [State.RUNNING]
    assert await store.read_logs([(KEY, 3), (KEY, 9), (KEY, 0), (KEY, 1), (Key("y", "0"), 0)]) == [
        *(Page(State.RUNNING, 4, entries) for entries in ([b"d"], [], [b"a", b"b", large], [])),
        Page(State.MISSING, 0, []),
    ]


async def test_a_log_counts_against_the_limits_and_a_dropped_one_is_not_written_again(open_store):
    store = open_store(tenant_bytes=4000)
    await put(store, "x", "old")
    await put(store, *KEY, state=State.RUNNING)
    await store.renew({KEY: Progress(entries=[b"a" * 2500])})
    assert await held(store, "x", ["old", 0]) == [0]
    await store.renew({KEY: Progress(start=1, entries=[b"b" * 2500])})
    assert await store.renew({KEY: Progress(start=2)}) == [State.DELETED]
    assert await put(store, *KEY, state=State.RUNNING) == State.DELETED


async def test_one_router_adopts_an_ended_lease_and_the_first_can_write_no_more(redis_url):
    hasty, store = (RedisStore(redis_url, LIMITS._replace(lease_s=s), "a") for s in (0.01, 600))
    for name in ("done", "cancelled", "deleted"):
        await put(hasty, "x", name, state=State.RUNNING)
    await put(store, "x", "done")
    await store.cancel(Key("x", "cancelled"))
    await store.delete(Key("x", "deleted"))
    await put(store, "x", "alive", state=State.RUNNING)
    await put(hasty, *KEY, state=State.RUNNING, progress=Progress(0, b"at a", 0, [b"a"]))
    await hasty.renew({KEY: Progress(0, b"at b", 1, [b"b"])})

    async def race():
        assert not await store.adopt(9, only_released=True)
        found = await asyncio.gather(*(store.adopt(9, only_released=False) for _ in range(4)))
        return [orphan for orphans in found for orphan in orphans]

    (orphan,) = await until(race)
    assert (orphan.key, orphan.progress) == (KEY, Progress(1, b"at b", 0, [b"a", b"b"]))
    assert await hasty.renew({KEY: Progress(0, b"at c", 2, [b"c"])}) == [State.FENCED]
    assert await put(hasty, *KEY) == State.FENCED
    await hasty.release(KEY, 0)
    assert not await store.adopt(9, only_released=False)
    await store.release(KEY, 1)
    (again,) = await store.adopt(9, only_released=True)
    assert again.progress == orphan.progress._replace(fence=2)
    for ahead in (Progress(3, start=2), Progress(2, start=3)):  # as after a replica takes over
        assert await store.renew({KEY: ahead}) == [State.MISSING]
    await asyncio.gather(hasty.close(), store.close())


@pytest.mark.parametrize("change", [{"model": "other"}, {"cluster_secret": "s" * 32}])
async def test_another_cluster_on_the_same_redis_adopts_nothing(redis_server, change):
    settings = {"model": "unused", "redis_url": redis_server.url}
    own, other = (Archive(Config(**settings | more)).store for more in ({}, change))
    await put(own, *KEY, state=State.RUNNING)
    await own.release(KEY, 0)
    assert not await other.adopt(9, only_released=False)
    assert [orphan.key for orphan in await own.adopt(9, only_released=False)] == [KEY]
    await asyncio.gather(own.close(), other.close())


async def test_half_of_a_bounded_redis_stays_free_for_the_directory():
    with RedisServer("--maxmemory", "16mb", "--maxmemory-policy", "allkeys-lru") as redis:
        redis.client.set("the directory's", "x" * 2**20)
        store = RedisStore(redis.url, LIMITS, "a")
        for name in range(400):
            await put(store, f"tenant-{name % 4}", name, size=100_000)
        await store.close()
        assert redis.client.info()["evicted_keys"] == 0 and redis.client.exists("the directory's")
        assert 80 <= len(redis.client.keys("*:tenant-?:[0-9]*")) <= 84
        assert all(redis.client.ttl(key) > 0 for key in redis.client.keys("splitserve:*"))


@pytest.mark.parametrize("lost", ["x:sizes", "x:expiries", "tenants", "x:1"])
async def test_the_limit_holds_again_after_redis_evicts_one_of_the_stores_keys(redis_server, lost):
    store = RedisStore(redis_server.url, LIMITS._replace(total_bytes=3000), "a")
    for name in range(12):
        assert await put(store, "x", name) == State.DONE
        if name == 2:
            assert redis_server.client.delete(PREFIX + lost)
    assert await held(store, "x", range(3, 12)) == [9, 10, 11]
    await store.close()


async def test_a_redis_account_that_may_not_ask_for_info_stores_all_the_same(redis_server):
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-info")
    store = RedisStore(redis_server.url, LIMITS, "a")
    assert await put(store, "x", 0) == State.DONE
    await store.close()


async def test_what_the_first_format_stored_opens_and_a_later_format_is_named(redis_server):
    """Never write the sample again: add a folder when the format gets a new version."""
    sample = orjson.loads(SAMPLE.read_bytes())
    for key, fields in sample.items():
        redis_server.client.hset(key, mapping=fields)
    first, second, running = (Key(*key.split(":")[-2:]) for key in sample)
    archive = Archive(config := Config(model="unused", redis_url=redis_server.url))
    response = Response.model_validate((await archive.get(second)).response, strict=True)
    assert (response.previous_response_id, response.output_text) == (first.response_id, "It is 3.")
    messages = messages_of(None, await archive.history(second))
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[1]["tool_calls"][0]["id"] == messages[2]["tool_call_id"]
    redis_server.client.zadd(f"{PREFIX}leases-{config.cluster_id}", {":".join(running): 0})
    ((_, record, progress),) = await archive.store.adopt(1, only_released=True)
    journal = Journal(progress, read_response(record.response).is_streamed)
    *_, delta = (orjson.loads(read_event(entry).split(b"data: ")[1]) for entry in progress.entries)
    assert read_request(record.request, set()).options.background and journal.adoptions == 1
    assert delta["delta"].startswith("O") and len(journal.logged_ids()) == len(delta["delta"])
    await archive.store.close()

    small = Archive(Config(model="unused", redis_url=redis_server.url, max_request_bytes=1024))
    redis_server.client.hset(next(iter(sample)), "input", " " * 1024)
    with pytest.raises(InvalidRequestError, match="over the limit of 1,024 bytes"):
        await small.history(second)
    await small.store.close()
    with pytest.raises(UnavailableError, match=f"format {VERSION + 1}"):
        read_turn(orjson.dumps({"version": VERSION + 1}))
