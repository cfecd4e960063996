"""The prefix directory behind real Sentinels."""

import asyncio
import contextlib
import itertools
import signal
import subprocess

import pytest
import redis

from splitserve.core.block_hash import extend_hashes
from splitserve.kv_transfer.directory.check import check_redis
from splitserve.rpc.network import check_port
from support.clusters import cluster_of, random_prompt
from support.redis_server import RedisServer
from support.waiting import until

PASSWORD = "hunter2"


def server(folder, *options):
    passwords = "--requirepass", PASSWORD, "--masterauth", PASSWORD
    return RedisServer(*passwords, "--dir", folder, "--repl-diskless-sync-delay", 0, *options)


def sentinel(folder, primary_port, *lines):
    file = folder / "sentinel.conf"
    settings = [f"monitor main 127.0.0.1 {primary_port} 1", f"auth-pass main {PASSWORD}"]
    settings += ["down-after-milliseconds main 2000", "failover-timeout main 5000"]
    file.write_text("\n".join([*(f"sentinel {setting}" for setting in settings), *lines]))
    return RedisServer("--dir", folder, "--sentinel", file=file)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_failover_fails_no_request_and_the_hits_return(tiny, tmp_path, caplog, fault):
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(server(tmp_path))
        replica = stack.enter_context(server(tmp_path, "--replicaof", "127.0.0.1", primary.port))
        client = stack.enter_context(redis.Redis("127.0.0.1", replica.port, password=PASSWORD))
        await until(lambda: client.info()["master_link_status"] == "up")
        watcher = stack.enter_context(sentinel(tmp_path, primary.port))
        await until(lambda: watcher.client.sentinel_slaves("main"))
        gone = check_port("127.0.0.1", 0, "")
        url = f"redis+sentinel://:{PASSWORD}@127.0.0.1:{gone},127.0.0.1:{watcher.port}/main/2"

        async with cluster_of(tiny, ["decode-0", "decode-1"], redis_url=url) as cluster:
            router = cluster.front.router

            async def hits_through_the_directory(name):
                """On a prefix that this router never placed."""
                prompt, other = random_prompt(70, name), await cluster.add_router(name)
                await other.client.generate(prompt, max_tokens=1)
                await other.stop()
                worker = router.registry.connections[cluster.addresses[name]]
                chain, directory = (
                    extend_hashes([], worker.root, prompt, 16),
                    router.dispatcher._directory,
                )

                async def is_listed():
                    found = await directory.holdings(chain, [worker.info.boot_id])
                    return found and found[worker.info.boot_id].blocks == len(chain)

                await until(is_listed)
                reply = await cluster.same(prompt)
                assert (reply.route.decode_worker, reply.usage.cached_tokens) == (name, 64)

            await hits_through_the_directory("decode-0")
            primary.process.send_signal(fault)
            seeds = itertools.count()

            async def serves_and_has_failed_over():
                await cluster.same(random_prompt(20, next(seeds)))
                await asyncio.sleep(0.1)  # leaves the cores to Redis
                return watcher.client.sentinel_master("main")["port"] == replica.port

            await until(serves_and_has_failed_over)
            await hits_through_the_directory("decode-1")
            assert list(client.info("keyspace")) == ["db2"]
            status = await cluster.front.http.get("/admin/status")
            assert status.json()["directory"] == {"state": "ready"}
            report = await cluster.front.http.post("/admin/doctor")
        found = [row["detail"] for row in report.json()["checks"] if row["name"] == "redis"]
        assert [detail.split()[0] for detail in found] == [f"127.0.0.1:{replica.port}"] * 2
    assert "cannot use Redis" in caplog.text
    assert PASSWORD not in caplog.text + status.text + report.text


@pytest.mark.parametrize(
    ("required", "path", "words"),
    [
        (PASSWORD, "main", "answers in"),
        ("hunter3", "main?sentinel_password=hunter3", "answers in"),
        ("hunter3", "main", "AuthenticationError"),
        ("hunter3", "main?sentinel_password=hunter4", "AuthenticationError"),
        (PASSWORD, "other", "names a live primary for 'other'"),
    ],
)
async def test_sentinels_with_a_password(tmp_path, required, path, words):
    with (
        server(tmp_path) as primary,
        sentinel(tmp_path, primary.port, f"requirepass {required}") as watcher,
    ):
        check = await check_redis(f"redis+sentinel://:{PASSWORD}@127.0.0.1:{watcher.port}/{path}")
    assert words in check.detail and "hunter" not in check.detail


async def test_a_frozen_sentinel_is_passed_over(tmp_path):
    with (
        server(tmp_path) as primary,
        sentinel(tmp_path, primary.port) as watcher,
        RedisServer() as frozen,
    ):
        frozen.process.send_signal(signal.SIGSTOP)
        hosts = f"127.0.0.1:{frozen.port},[::ffff:127.0.0.1]:{watcher.port}"
        check = await check_redis(f"redis+sentinel://:{PASSWORD}@{hosts}/main")
    assert check.detail.startswith(f"127.0.0.1:{primary.port} answers")


async def test_tls_to_both_the_sentinels_and_the_primary(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    command += " -subj /CN=redis -addext subjectAltName=IP:127.0.0.1 -keyout key -out crt"
    await asyncio.to_thread(
        subprocess.run, command.split(), cwd=tmp_path, check=True, capture_output=True
    )
    tls = [f"tls-{name}-file {tmp_path}/crt" for name in ("cert", "ca-cert")]
    tls += [f"tls-key-file {tmp_path}/key", "tls-auth-clients no", "tls-replication yes"]
    options = [word for line in tls for word in f"--{line}".split()]
    port = check_port("127.0.0.1", 0, "")
    with server(tmp_path, "--tls-port", port, *options):
        watcher_port = check_port("127.0.0.1", 0, "")
        with sentinel(tmp_path, port, f"tls-port {watcher_port}", *tls):
            url = f"rediss+sentinel://:{PASSWORD}@127.0.0.1:{watcher_port}/main"
            check = await check_redis(f"{url}?ssl_ca_certs={tmp_path}/crt")
            assert check.detail.startswith(f"127.0.0.1:{port} answers")
            assert (await check_redis(url)).status == "fail"
