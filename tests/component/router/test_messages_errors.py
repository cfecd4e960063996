"""Whatever refuses a Messages request, the error has Anthropic's shape."""

import anthropic
import pytest
from anthropic.types import ErrorResponse

from support.bad_token import BAD_TOKEN, write_checkpoint_with_a_bad_token
from support.clusters import Brake, cluster_of, samples
from support.sdk_types import events_of, validated
from support.waiting import until

ASK = {"model": "tiny", "max_tokens": 4, "messages": [{"role": "user", "content": "Go"}]}
PATHS = ("/v1/messages", "/v1/messages/count_tokens")


def refusal(response):
    return response.status_code, validated(ErrorResponse, response.text).error.type


async def test_every_refusal_has_the_shape(tiny):
    tenants = {"x": {"api_keys": ["x"]}, "slow": {"api_keys": ["slow"], "tokens_per_s": 0.001}}
    async with cluster_of(
        tiny, ["colocated-0"], tenants=tenants, max_request_bytes=4096
    ) as cluster:
        http = cluster.front.http

        def post(path, key="x", **changes):
            return http.post(path, json=ASK | changes, headers={"x-api-key": key})

        for path in PATHS:
            assert (await post(path)).is_success
            assert refusal(await post(path, "wrong")) == (401, "authentication_error")
            assert refusal(await http.post(path, json=ASK)) == (401, "authentication_error")
            assert refusal(await post(path, model="other")) == (404, "not_found_error")
            assert refusal(await post(path, system="." * 4096)) == (413, "invalid_request_error")
            assert refusal(await post(path, messages=[])) == (400, "invalid_request_error")
            assert refusal(await http.get(path)) == (405, "invalid_request_error")
        assert refusal(await post("/v1/messages/batches")) == (404, "not_found_error")
        assert (await post(PATHS[0], "slow")).is_success
        for path in PATHS:
            response = await post(path, "slow")
            assert (
                refusal(response) == (429, "rate_limit_error") and response.headers["retry-after"]
            )

        bearer = {"authorization": "Bearer x", "x-api-key": "wrong"}
        assert (await http.post(PATHS[0], json=ASK, headers=bearer)).is_success
        assert "type" not in (await post("/v1/chat/completions", "wrong")).json()


async def test_an_error_after_the_first_token_ends_the_reply(tmp_path):
    body = ASK | {"logit_bias": {BAD_TOKEN: 100}}
    async with cluster_of(write_checkpoint_with_a_bad_token(tmp_path), ["colocated-0"]) as cluster:
        http = cluster.front.http
        status, kind = refusal(await http.post(PATHS[0], json=body))
        *_, last = events_of(await http.post(PATHS[0], json=body | {"stream": True}))
        assert status >= 500 and validated(ErrorResponse, last).error.type == kind
        async with anthropic.AsyncAnthropic(base_url=str(http.base_url), api_key="unused") as api:
            stream = await api.messages.create(**ASK, stream=True, extra_body=body)
            with pytest.raises(anthropic.APIStatusError, match="NaN"):
                async for event in stream:
                    assert event.type != "message_stop"
        await cluster.idle()


async def test_a_client_that_leaves_frees_its_request(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        brake = Brake(cluster.workers["colocated-0"], 3)
        body = ASK | {"max_tokens": 400, "ignore_eos": True, "stream": True}
        async with cluster.front.http.stream("POST", PATHS[0], json=body) as response:
            assert await anext(response.aiter_lines()) == "event: message_start"

        async def is_cancelled():
            return (await samples(cluster.front, "requests_total", "outcome"))["cancelled",]

        await until(is_cancelled)
        brake.release()
        await cluster.clean()
