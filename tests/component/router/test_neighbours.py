"""No request, upload or connection takes what the others need."""

import asyncio
import contextlib
import json
import threading
import tracemalloc

import pytest

from splitserve.client import OverloadedError
from splitserve.core.tasks import in_thread
from splitserve.router.api.http import bodies as http_bodies
from splitserve.router.api.http import connections as http_connections
from support.clusters import cluster_of
from support.waiting import until

ASK = {"prompt": "x", "max_tokens": 1}
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: test\r\n"


@contextlib.asynccontextmanager
async def connections(front, count, sent=b""):
    """Each sends something, and then falls silent. Gives their readers."""
    pairs = []
    try:
        for _ in range(count):
            pairs.append(await asyncio.open_connection("127.0.0.1", front.http.base_url.port))
            pairs[-1][1].write(sent)
            await pairs[-1][1].drain()
        yield [reader for reader, _ in pairs]
    finally:
        for _, writer in pairs:
            writer.close()


async def rest_of(reader):
    """All that comes before the router closes it."""
    with contextlib.suppress(ConnectionResetError):
        return await asyncio.wait_for(reader.read(), 30)
    return b""


async def test_a_body_of_unknown_length_counts_for_what_it_holds(tiny):
    async def chunked():
        arrived.append(None)
        yield json.dumps(ASK).encode()[:5]
        await until(lambda: len(arrived) == 80)
        yield json.dumps(ASK).encode()[5:]

    arrived = []
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        posts = [cluster.front.http.post("/v1/completions", content=chunked()) for _ in range(80)]
        assert {response.status_code for response in await asyncio.gather(*posts)} == {200}


@pytest.mark.parametrize("length", [b"transfer-encoding: chunked", b"content-length: 8000000"])
async def test_stalled_uploads_keep_nobody_out(tiny, length):
    async with (
        cluster_of(tiny, ["colocated-0"], max_queued_requests=8) as cluster,
        connections(cluster.front, 40, HEAD + length + b"\r\n\r\n"),
    ):
        assert (await cluster.front.http.post("/v1/completions", json=ASK)).status_code == 200


async def test_when_uploads_fill_their_memory_the_longest_silent_goes(tiny, monkeypatch):
    monkeypatch.setattr(http_bodies, "UPLOAD_BYTES", 0)  # which leaves room for two bodies
    most = HEAD + b"content-length: 4096\r\n\r\n" + b" " * 4090
    async with (
        cluster_of(tiny, ["colocated-0"], max_request_bytes=4096) as cluster,
        connections(cluster.front, 2, most) as (oldest, _),
    ):
        assert (await cluster.front.http.post("/v1/completions", json=ASK)).status_code == 200
        assert b" 408 " in await asyncio.wait_for(oldest.readline(), 30)


@pytest.mark.parametrize("sent", [b"", HEAD, HEAD + b"content-length: 9\r\n\r\n{"])
async def test_at_the_limit_a_silent_connection_makes_room_and_a_busy_one_stays(tiny, sent):
    async with cluster_of(tiny, ["colocated-0"], max_connections=4) as cluster:
        front, long = cluster.front, {"max_tokens": 500, "ignore_eos": True, "stream": True}
        async with (
            front.http.stream("POST", "/v1/completions", json=ASK | long) as stream,
            connections(front, 8, sent) as readers,
        ):
            assert await rest_of(readers[0]) == b""
            assert (await front.http.post("/v1/completions", json=ASK)).status_code == 200
            assert (await stream.aread()).split(b"\n\n")[-2].startswith(b"data: [DONE]\n")


async def test_a_head_has_a_deadline_and_a_size(tiny, monkeypatch):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        async with connections(cluster.front, 1, HEAD + b"own: " + b"x" * 70_000) as (reader,):
            assert b"headers are over 65,536 bytes" in await rest_of(reader)
        monkeypatch.setattr(http_connections, "IDLE_S", 0.05)
        for sent in (b"", HEAD):
            async with connections(cluster.front, 1, sent) as (reader,):
                assert await rest_of(reader) == b""


async def test_tokenising_counts_against_the_rate(tiny):
    tenants = {"slow": {"api_keys": ["a-key-for-the-test"], "tokens_per_s": 1}}
    async with cluster_of(tiny, ["colocated-0"], tenants=tenants) as cluster:
        router, http = cluster.front.router, cluster.front.http
        key = "Bearer a-key-for-the-test"
        ask = {"json": {"prompt": "x" * 500}, "headers": {"authorization": key}}
        assert [(await http.post("/tokenize", **ask)).status_code for _ in range(2)] == [200, 429]
        with pytest.raises(OverloadedError, match="rate"), router.admit(key):
            pass


async def test_an_unstreamed_reply_takes_little_more_memory_than_its_body(tiny):
    ask = {"messages": [{"role": "user", "content": "Hi"}], "n": 16, "max_tokens": 200}
    ask |= {"logprobs": True, "top_logprobs": 20, "ignore_eos": True}
    async with cluster_of(tiny, ["colocated-0"], kv_blocks=256) as cluster:
        tracemalloc.start()
        try:
            async with cluster.front.http.stream("POST", "/v1/chat/completions", json=ask) as reply:
                size = sum([len(part) async for part in reply.aiter_raw()])
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert size > 16 * 200 * 21 * 40 and peak < 3 * size


async def test_an_unstreamed_reply_has_a_bound_which_a_default_length_keeps(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.admission.size_limits._MAX_HELD_LOGPROBS", 120)
    ask = {"messages": [{"role": "user", "content": "Hi"}], "n": 2, "ignore_eos": True}
    ask |= {"logprobs": True, "top_logprobs": 5}
    async with cluster_of(tiny, ["colocated-0"]) as cluster:

        async def post(**more):
            return await cluster.front.http.post("/v1/chat/completions", json=ask | more)

        assert (await post()).json()["usage"]["completion_tokens"] == 20
        assert "leaves 10 tokens for each of 2 answers" in (await post(max_tokens=11)).text
        assert (await post(max_tokens=11, stream=True)).status_code == 200


async def test_an_offer_of_http2_does_not_lose_the_body(tiny):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AA\r\nUpgrade: h2c\r\n"
    body = json.dumps(ASK).encode()
    sent = HEAD + offer + b"content-length: %d\r\n\r\n" % len(body) + body
    async with (
        cluster_of(tiny, ["colocated-0"]) as cluster,
        connections(cluster.front, 1, sent) as (reader,),
    ):
        assert b" 200 " in await asyncio.wait_for(reader.readline(), 30)


async def test_a_large_request_that_waits_for_its_grammar_holds_up_no_other(tiny, monkeypatch):
    async def slow(*_):
        waits.set()
        await may_end.wait()
        raise ValueError("it is too slow")

    waits, may_end, large = asyncio.Event(), asyncio.Event(), ASK | {"user": "x" * 2**21}
    monkeypatch.setattr("splitserve.router.admission.grammar_trial.GrammarTrial.approve", slow)
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        post = cluster.front.http.post
        first = asyncio.create_task(post("/v1/completions", json=large | {"guided_regex": "a"}))
        await waits.wait()
        try:
            assert (await post("/v1/completions", json=large)).status_code == 200
        finally:
            may_end.set()
        assert (await first).status_code == 400


async def test_a_cancelled_request_keeps_its_place_until_its_thread_has_ended():
    began, may_end = threading.Event(), threading.Event()
    task = asyncio.create_task(in_thread(lambda: began.set() or may_end.wait(30)))
    await until(began.is_set)
    task.cancel()
    for _ in range(10):
        await asyncio.sleep(0)
    assert not task.done()
    may_end.set()
    await until(task.cancelled)
