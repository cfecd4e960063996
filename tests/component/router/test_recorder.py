"""Recording a router's traffic, and replaying it."""

import asyncio
import contextlib
import json
import os
import re
import resource
import threading

import pytest

from splitserve.client import AsyncClient, OverloadedError
from splitserve.core.errors import StartupError
from splitserve.core.tenancy import Tenancy
from splitserve.loadtest.driver import Pacing, drive
from splitserve.loadtest.load.trace_file import read_trace
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.loadtest.targets.connect import open_target
from splitserve.router.telemetry.recorder import TraceEntry, TraceRecorder
from support.clusters import GREEDY, Brake, cluster_of, random_prompt
from support.waiting import until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def lines_of(path, key="outcome"):
    lines = [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")]
    return [line for line in lines if key in line]


def record(path, *prompts):
    with contextlib.closing(TraceRecorder(str(path), ())) as recorder:
        for prompt in prompts:
            recorder.add(TraceEntry(0, Tenancy(), "finished", prompt, 1))


async def test_a_replay_has_the_lengths_and_the_hits_of_the_traffic_but_none_of_its_text(
    tiny, path
):
    async with cluster_of(tiny, record_trace=str(path)) as cluster:
        client, system = cluster.front.client, random_prompt(128, 0)
        first = await client.generate(
            opening := system + random_prompt(70, 1), max_tokens=5, **GREEDY
        )
        await client.generate(system + random_prompt(9, 2), max_tokens=3, n=3, ignore_eos=True)
        next_turn = opening + first.token_ids + random_prompt(20, 3)
        await client.generate(next_turn, max_tokens=4, **GREEDY)
        body = {"prompt": ["swordfish", "marlin"], "max_tokens": 2, **GREEDY}
        assert (await cluster.front.http.post("/v1/completions", json=body)).is_success
        assert (await cluster.front.http.post("/v1/completions", json={})).status_code == 400
        texts = [len(await client.tokenize(text)) for text in body["prompt"]]
        await cluster.front.stop()

        assert path.stat().st_mode & 0o777 == 0o600
        assert set(re.findall(r"[a-z_]+", path.read_text())) == {
            *("splitserve_trace", "block_tokens", "started_ms", "arrived_ms", "tenant", "outcome"),
            *("finished", "prompt_tokens", "output_tokens", "n", "block_ids"),
        }
        assert min(min(line["block_ids"]) for line in lines_of(path)) > 2**20  # no token's id

        front = await cluster.add_router(record_trace=None)
        requests = Workload(Load(duration_s=600), read_trace(path)).requests()
        async with open_target(f"grpc://{front.address}") as target:
            records = await drive(target, requests, Pacing(concurrency=1))
    assert [(r.prompt_tokens, r.cached_tokens, r.output_tokens) for r in records] == [
        (198, 0, 5),
        (137, 128, 9),
        (223, 192, 4),
        *((tokens, 0, 2) for tokens in texts),
    ]


async def test_ids_are_shared_only_within_one_cache_group_of_one_router(tiny, path):
    groups = {"acme": None, "bolt": "both", "core": "both"}
    tenants = {name: {"api_keys": [name], "cache_group": group} for name, group in groups.items()}
    settings = {"tenants": tenants, "record_trace": str(path)}
    async with cluster_of(tiny, ["colocated-0"], **settings) as cluster:
        one, other = cluster.front, await cluster.add_router()
        for front, key in [(one, "acme"), (one, "bolt"), (one, "core"), (other, "acme")]:
            async with AsyncClient(front.address, api_key=key) as client:
                await client.generate(random_prompt(100, 0), max_tokens=1)
    acme, bolt, core, elsewhere = trace = read_trace(path)
    assert bolt.block_ids == core.block_ids
    assert len({*acme.block_ids, *bolt.block_ids, *elsewhere.block_ids}) == 6
    outlines = Workload(Load(duration_s=600, tenants=3), trace).outlines()
    assert [outline.tenant for outline in outlines] == [0, 1, 2, 0]
    assert "acme" not in path.read_text()


async def test_refused_and_cancelled_requests_are_recorded_as_demand(tiny, path):
    settings = {"max_queued_requests": 2, "record_trace": str(path)}
    async with cluster_of(tiny, ["colocated-0"], **settings) as cluster:
        client, brake = cluster.front.client, Brake(cluster.workers["colocated-0"], after_steps=0)

        def ask(tokens, n=1):
            asked = client.generate(random_prompt(tokens, 0), max_tokens=7, n=n, ignore_eos=True)
            return asyncio.create_task(asked)

        try:
            waiting = [ask(10)]
            await until(lambda: cluster.front.router.dispatcher.placer.placements == 1)
            with pytest.raises(OverloadedError):
                await ask(20, n=2)
            waiting.append(ask(30))
            await until(lambda: cluster.front.router.dispatcher.placer.placements == 2)
            with pytest.raises(OverloadedError):
                await ask(40)
            waiting[0].cancel()
            await until(lambda: len(lines_of(path)) == 3)
            await cluster.front.stop()
            await asyncio.gather(*waiting, return_exceptions=True)
        finally:
            brake.release()
    outcomes = [line["outcome"] for line in lines_of(path)]
    assert outcomes == ["refused", "unread", "cancelled", "failed"]
    lengths = [(r.prompt_tokens, r.output_tokens, r.choices) for r in read_trace(path)]
    assert lengths == [(10, 7, 1), (20, 7, 2), (30, 7, 1), (30, 7, 1)]


async def test_a_full_disk_fails_no_request_and_the_trace_tells_its_loss(tiny, path, caplog):
    record(path, list(range(64_000)))  # the limit holds for pytest's own files too
    async with cluster_of(tiny, ["colocated-0"], record_trace=str(path)) as cluster:
        await cluster.same(random_prompt(10, 0))
        await until(lambda: len(lines_of(path)) == 2)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 20, limits[1]))
        try:
            await cluster.same(random_prompt(20, 0))
            await until(lambda: "cannot record" in caplog.text)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        await cluster.same(random_prompt(30, 0))
    assert [request.prompt_tokens for request in read_trace(path)] == [64_000, 10, 30]
    assert lines_of(path, "lost") == [{"lost": 1}] and "the recording lacks" in caplog.text


def test_a_hung_disk_holds_up_no_caller_and_bounds_the_backlog(path, monkeypatch):
    write, thawed, prompt = os.write, threading.Event(), [0] * 2**18
    with contextlib.closing(TraceRecorder(str(path), ())) as recorder:
        monkeypatch.setattr(os, "write", lambda *given: thawed.wait(60) and write(*given))
        for _ in range(100):
            recorder.add(TraceEntry(0, Tenancy(), "finished", prompt, 1))
        thawed.set()
    assert len(lines_of(path)) == 8
    assert sum(line["lost"] for line in lines_of(path, "lost")) == 92


def test_a_restart_appends_to_a_torn_file(path):
    record(path, [1], [1, 2])
    path.write_bytes(path.read_bytes()[:-9])
    path.chmod(0o644)
    assert len(read_trace(path)) == 1
    record(path, [1, 2, 3])
    assert [request.prompt_tokens for request in read_trace(path)] == [1, 3]
    assert len(lines_of(path, "splitserve_trace")) == 2 and path.stat().st_mode & 0o777 == 0o600


async def test_an_emptied_file_gets_its_header_again(path):
    with contextlib.closing(TraceRecorder(str(path), ())) as recorder:
        await until(path.read_text)
        path.write_text("")
        recorder.add(TraceEntry(0, Tenancy(), "finished", [1], 1))
    assert len(read_trace(path)) == 1


def test_equal_blocks_after_different_ones_get_different_ids(path):
    record(path, [1] * 64 + [3] * 70, [2] * 64 + [3] * 70)
    assert len({block_id for r in read_trace(path) for block_id in r.block_ids}) == 6


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no/trace", "No such file"),
        ("", "Is a dir"),
        ("notes", "not a recording"),
        ("pipe", "regular"),
    ],
)
def test_a_path_that_cannot_hold_a_trace_is_refused_at_start(tmp_path, name, message):
    (notes := tmp_path / "notes").write_text("mine")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(StartupError, match=f"record_trace: .*{message}"):
        TraceRecorder(str(tmp_path / name), ())
    assert notes.read_text() == "mine"
