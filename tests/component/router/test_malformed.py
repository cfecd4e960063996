"""Malformed requests get a client error: never a server error, a hang or a traceback.

FUZZ_SEED and FUZZ_EXAMPLES explore further than the suite does.
"""

import asyncio
import json
import logging
import os
import random

import grpc
import pytest
import pytest_asyncio
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from splitserve.core.errors import InvalidRequestError
from splitserve.v1 import inference_pb2 as pb
from support.clusters import cluster_of, random_prompt
from support.mutations import (
    BODIES,
    MESSAGES,
    NOT_JSON,
    mutate_body,
    mutate_bytes,
    mutate_message,
    paths,
    spliced,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
SEED, EXAMPLES = os.environ.get("FUZZ_SEED", "0"), int(os.environ.get("FUZZ_EXAMPLES", 400))
OK, INVALID = grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT
GENERATE = "/splitserve.v1.Inference/Generate"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
METHODS = [*dict(MESSAGES), CHECK, WATCH, REFLECT]
# Any JSON may stand under these, and under the keys of a message that only templates read.
FREE_FORM = {"schema", "parameters", "chat_template_kwargs", "arguments"}
UNREAD = {"name", "id", "type", "tool_call_id"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(tiny):
    async with (
        cluster_of(tiny) as cluster,
        grpc.aio.insecure_channel(cluster.front.address) as cluster.channel,
    ):
        yield cluster


@pytest_asyncio.fixture(loop_scope="module")
async def cluster(shared, caplog):
    """Which must be unharmed afterwards."""
    yield shared
    await shared.clean()
    await shared.same(random_prompt(40, "healthy"))
    records = caplog.get_records("call") + caplog.records
    assert not [r.getMessage() for r in records if r.exc_info or r.levelno >= logging.ERROR]
    assert not shared.front.router.keys.quota("").open_answers


async def post(cluster, path, raw):
    """The status, or that of the error which ends a stream."""
    response = await cluster.front.http.post(path, content=raw, headers={"connection": "close"})
    if response.headers["content-type"] == "text/event-stream":
        *_, last, done, _ = response.content.split(b"\n\n")
        assert done.startswith(b"data: [DONE]\nid: ")
        return json.loads(last.partition(b"\n")[0][6:]).get("error", {"code": 200})["code"]
    if response.is_client_error:
        assert 0 < len(response.json()["error"]["message"]) < 2000
    return response.status_code


async def call(cluster, method, *messages, metadata=None):
    rpc = cluster.channel.stream_stream(method)(iter(messages), timeout=60, metadata=metadata)
    try:
        async for _ in rpc:
            pass
    except grpc.aio.AioRpcError as error:
        return error.code()
    return await rpc.code()


async def test_the_requests_that_get_spoilt_are_valid(cluster):
    for path, body in BODIES:
        status = await post(cluster, path, json.dumps(body))
        assert status == (404 if path == "/admin/drain" else 200), body
    for method, message in MESSAGES:
        assert await call(cluster, method, message.SerializeToString()) == OK, message
    assert await call(cluster, CHECK, b"") == OK
    listing = reflection_pb2.ServerReflectionRequest(list_services="").SerializeToString()
    (reply,) = [r async for r in cluster.channel.stream_stream(REFLECT)(iter([listing]))]
    assert b"splitserve.v1.Inference" in reply
    watch = cluster.channel.unary_stream(WATCH)(b"")
    assert health_pb2.HealthCheckResponse.FromString(await watch.read()).status == 1
    watch.cancel()


async def test_a_wrong_type_at_any_depth_is_a_400(cluster):
    rng, deep = random.Random(SEED), b"[" * 1000 + b"]" * 1000
    for route, body in BODIES:
        for path, old in paths(body):
            if FREE_FORM & {*path} or ("messages" in path and path[-1] in UNREAD):
                continue
            wrong = [b"[[[1]]]", deep, b"1.5" if not isinstance(old, float) else b'"1"']
            wrong += [] if isinstance(old, bool) or path[-1:] == ("logprobs",) else [b"true"]
            raw = spliced(body, path, rng.choice(wrong))
            too_long = route == "/admin/drain" and len(raw) > 1024
            assert await post(cluster, route, raw) == (413 if too_long else 400), (body, path)


async def test_what_is_not_json_is_a_400(cluster):
    rng = random.Random(SEED)
    for route, body in BODIES:
        whole = json.dumps(body).encode()
        spoilt = [spliced(body, rng.choice([*paths(body)])[0], raw) for raw in NOT_JSON]
        spoilt += [whole[: rng.randrange(len(whole))], whole * 2, whole.decode().encode("utf-16")]
        for raw in spoilt:
            too_long = route == "/admin/drain" and len(raw) > 1024
            assert await post(cluster, route, raw) == (413 if too_long else 400), raw[:500]


async def test_any_mutated_body_is_served_or_refused(cluster):
    statuses = set()
    for example in range(EXAMPLES):
        rng = random.Random(f"{SEED} {example}")
        route, body = rng.choice(BODIES)
        raw = mutate_body(rng, body)
        statuses.add(await post(cluster, route, raw))
        assert statuses <= {200, 400, 404, 413}, (example, route, raw[:1000])
    assert statuses >= {200, 400}


async def test_any_mutated_message_is_served_or_refused(cluster):
    codes = set()
    for example in range(EXAMPLES):
        rng = random.Random(f"{SEED} {example}")
        method, message = rng.choice(MESSAGES)
        raw = mutate_message(rng, message)
        codes.add(await call(cluster, method, raw))
        assert codes <= {OK, INVALID}, (example, method, raw[:1000])
    assert codes == {OK, INVALID}


async def test_mutated_health_and_reflection_calls_are_served_or_refused(cluster):
    rng, ask = random.Random(SEED), reflection_pb2.ServerReflectionRequest
    extension = {"containing_type": "splitserve.v1.Tool", "extension_number": -1}
    for method, message in [
        (CHECK, health_pb2.HealthCheckRequest(service="splitserve.v1.Inference")),
        (REFLECT, ask(file_containing_symbol="splitserve.v1.Inference")),
        (REFLECT, ask(file_by_filename="splitserve/v1/inference.proto")),
        (REFLECT, ask(file_containing_extension=extension)),
        (REFLECT, ask(all_extension_numbers_of_type="splitserve.v1.Tool")),
    ]:
        for _ in range(EXAMPLES // 40):
            raw = mutate_bytes(rng, message.SerializeToString())
            assert await call(cluster, method, raw) in (OK, INVALID, grpc.StatusCode.NOT_FOUND), raw


async def test_what_is_not_protobuf_is_an_invalid_argument(cluster):
    endings = [b"\xff", b"\x00", b"\x0f", b"\x0a\x7f", b"\x08" + b"\xff" * 11, b"\x7b" * 100_000]
    valid = [(method, message.SerializeToString()) for method, message in MESSAGES]
    for method, raw in valid + [(method, b"") for method in METHODS]:
        for ending in [*endings, b"\x0a\x02\xc0\x80", b"\x0a\x03\xed\xa0\x80"]:
            assert await call(cluster, method, raw + ending) == INVALID, (method, raw, ending[:20])


async def test_a_call_with_no_message_or_too_large_a_one_is_refused(cluster):
    for method in METHODS:
        assert await call(cluster, method) == (OK if method == REFLECT else INVALID)
    too_large = pb.GenerateRequest(prompt="x" * 2**23).SerializeToString()
    assert await call(cluster, GENERATE, too_large) == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert await call(cluster, "/splitserve.v1.Inference/No", b"") == grpc.StatusCode.UNIMPLEMENTED


async def test_a_call_whose_message_never_comes_is_ended(cluster, monkeypatch):
    cluster.channel.stream_stream(GENERATE)().cancel()
    with monkeypatch.context() as patch:
        patch.setattr("splitserve.router.api.grpc.methods._MESSAGE_TIMEOUT_S", 0.01)
        assert await cluster.channel.stream_stream(GENERATE)(timeout=60).code() == INVALID


async def test_a_long_error_still_fits_in_the_trailers(cluster, monkeypatch):
    async def refuse(*_):
        raise InvalidRequestError("🙂" * 5000)

    monkeypatch.setattr(cluster.front.router, "detokenize", refuse)
    assert await call(cluster, "/splitserve.v1.Inference/Detokenize", b"") == INVALID


async def test_odd_metadata_is_harmless(cluster):
    method, message = MESSAGES[0]
    for metadata in (
        [("authorization", "")],
        [("authorization", "Bearer"), ("authorization", "Bearer  x y")],
        [("authorization-bin", b"\xff\0")],
    ):
        assert await call(cluster, method, message.SerializeToString(), metadata=metadata) == OK


async def test_bad_request_lines_headers_and_framing(cluster):
    async def status(raw):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", cluster.front.http.base_url.port
        )
        try:
            writer.write(raw)
            return int((await asyncio.wait_for(reader.readline(), 60)).split()[1])
        finally:
            writer.close()

    lengths = [b"-1", b"x", b"1, 2", b"1e3", b"\xb2", b"9" * 18, b"9" * 5000, b"0" * 5000 + b"2"]
    headers = [b"content-length: " + length for length in lengths]
    headers += [b"content-length: 1\r\ncontent-length: 2", b"no colon", b"a\0: b", b"a: \0"]
    headers += [b"transfer-encoding: chunked", b"transfer-encoding: zip", b"origin: \xff"]
    headers += [b"transfer-encoding: chunked\r\ncontent-length: 2", b"upgrade: \xff"]
    for route in dict(BODIES):
        for header in headers:
            raw = b"POST %b HTTP/1.1\r\nhost: x\r\n%b\r\n\r\n{}\r\n" % (route.encode(), header)
            assert 400 <= await status(raw) < 500, raw[:200]
    for line in (b"GET /tokenize", b"PUT /metrics", b"GET /%ff%00", b"GET /\xff", b"GET", b"\0 /"):
        assert 400 <= await status(line + b" HTTP/1.1\r\nhost: x\r\n\r\n") < 500, line
    for route in ("/v1/models", "/healthz", "/readyz", "/health", "/metrics", "/admin/status"):
        for header in (b"authorization: Bearer \xff", b"accept: \xff", b"x-forwarded-for: [:\xff"):
            raw = b"GET %b?%%ff HTTP/1.1\r\nhost: x\r\n%b\r\n\r\n" % (route.encode(), header)
            assert await status(raw) == 200, raw
        for host in (b"\xff", b"[", b"x:y", b""):  # a redirect is written from it
            raw = b"GET %b/ HTTP/1.1\r\nhost: %b\r\n\r\n" % (route.encode(), host)
            assert await status(raw) < 500, raw
