"""The prefix directory's state, in /admin/status and in `splitserve status`."""

import asyncio
import signal

from splitserve.cli.operating import status
from support.clusters import cluster_of
from support.redis_server import RedisServer
from support.waiting import until

PASSWORD = "open-sesame"


async def shown(front, capsys):
    await asyncio.to_thread(status, str(front.http.base_url))
    return capsys.readouterr().out


async def test_the_status_follows_redis_with_no_traffic_and_hides_its_password(tiny, capsys):
    async def becomes(state):
        async def is_so():
            reply = await cluster.front.http.get("/admin/status")
            assert PASSWORD not in reply.text
            return reply.json()["directory"] == {"state": state}

        await until(is_so)

    with RedisServer("--requirepass", PASSWORD) as redis:
        url = redis.url.replace("//", f"//:{PASSWORD}@")
        async with cluster_of(tiny, ["colocated-0"], redis_url=url) as cluster:
            await becomes("ready")
            redis.process.send_signal(signal.SIGSTOP)
            await becomes("unreachable")
            redis.process.send_signal(signal.SIGCONT)
            await becomes("ready")
            redis.stop()
            await becomes("unreachable")
            assert "Redis directory: unreachable" in await shown(cluster.front, capsys)
            redis.start()
            await becomes("ready")


async def test_without_redis_the_directory_is_off(tiny, capsys):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        assert "Redis directory: off" in await shown(cluster.front, capsys)
