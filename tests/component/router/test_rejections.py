"""A request that is turned away leaves a count and a line, and keeps its caller's id."""

import grpc
import pytest

from splitserve.client import AsyncClient, AuthenticationError, InvalidRequestError
from splitserve.v1.inference_pb2 import GenerateRequest
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.clusters import cluster_of, samples

KEY = "a-key-for-the-test"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}


async def test_each_is_counted_and_the_first_of_its_kind_is_logged_without_its_text(tiny, caplog):
    async with cluster_of(tiny, ["colocated-0"], api_key=KEY) as cluster:
        front = cluster.front
        for body in ({"prompt": "x", "temperature": "private"}, {"prompt": "x", "model": "old"}):
            for headers in (AUTHORIZED, AUTHORIZED, {"authorization": "Bearer private"}):
                await front.http.post("/v1/completions", json=body, headers=headers)
        await front.http.post("/v2/completions", headers=AUTHORIZED)
        with pytest.raises(AuthenticationError):
            await front.client.tokenize("x")
        async with AsyncClient(front.address, api_key=KEY) as client:
            with pytest.raises(InvalidRequestError):
                await client.generate("x", temperature=-1)
            await client.generate("x", max_tokens=1)
        counts = await samples(front, "rejections_total", "tenant", "status")
    assert +counts == {("default", "400"): 3, ("default", "404"): 3, ("-", "401"): 3}
    lines = [line for line in caplog.messages if line.startswith("rejected")]
    assert [line.split()[4] for line in lines] == ["400:", "401:", "404:"]
    assert "temperature" in lines[0] and "private" not in caplog.text


async def test_a_callers_id_comes_back_and_is_logged_beside_the_minted_one(tiny, caplog):
    caplog.set_level("INFO", "splitserve")
    async with cluster_of(tiny, ["colocated-0"], log_format="json") as cluster:
        http, own, ask = cluster.front.http, {"x-request-id": "mine-1"}, {"prompt": "x"}
        served = await http.post("/v1/completions", json=ask, headers=own)
        for response in (
            served,
            await http.post("/v1/completions", json=ask | {"stream": True}, headers=own),
            await http.post("/v1/completions", json={}, headers=own),
            await http.post("/tokenize", json=ask, headers=own),
            await http.get("/nowhere", headers=own),
        ):
            assert response.headers.get_list("x-request-id") == ["mine-1"]
        counts = await samples(cluster.front, "rejections_total", "tenant", "status")
        assert +counts == {("default", "400"): 1, ("-", "404"): 1}
        endless = await http.post("/v1/completions", json=ask, headers={"x-request-id": "x" * 300})
        assert endless.headers["x-request-id"] == endless.json()["id"]
        async with grpc.aio.insecure_channel(cluster.front.address) as channel:
            request = GenerateRequest(prompt="x", sampling={"max_tokens": 1})
            call = InferenceStub(channel).Generate(request, metadata=[("x-request-id", "mine-2")])
            assert [response async for response in call]
            assert (await call.trailing_metadata())["x-request-id"] == "mine-2"
    ended = [record.fields for record in caplog.records if record.message == "request ended"]
    given = {facts["request_id"]: facts.get("client_request_id") for facts in ended}
    assert given[served.json()["id"]] == "mine-1" and "mine-2" in given.values()
