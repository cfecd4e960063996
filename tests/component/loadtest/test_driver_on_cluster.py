import pytest

from splitserve.loadtest.driver import Pacing, drive
from splitserve.loadtest.load.outline import PlannedRequest, Turn
from splitserve.loadtest.summary import summarize
from splitserve.loadtest.targets.connect import open_target
from support.clusters import cluster_of, random_prompt


@pytest.fixture(params=["grpc", "http"])
async def target(request, tiny):
    async with cluster_of(tiny) as cluster:
        http_url = str(cluster.front.http.base_url)
        url = f"grpc://{cluster.front.address}" if request.param == "grpc" else f"{http_url}/v1/"
        async with open_target(url, status_url=http_url) as target:
            yield target


async def test_tokens_hits_and_refusals_are_counted(target):
    prompt = random_prompt(100, 0)
    plan = [
        PlannedRequest(0, prompt, 5),
        PlannedRequest(0, prompt, 4, choices=3),
        PlannedRequest(0, random_prompt(600, 1), 5),
    ]
    first, parallel, too_long = records = await drive(target, plan, Pacing(concurrency=1))
    assert (first.prompt_tokens, first.cached_tokens, sum(first.chunk_tokens)) == (100, 0, 5)
    assert (parallel.output_tokens, sum(parallel.chunk_tokens)) == (12, 4)
    assert "max_model_len" in too_long.error
    summary = summarize(records)
    assert summary.errors == 1 and 0.3 < summary.hit_rate < 0.5


async def test_a_turn_follows_the_reply_before_it(target):
    opening = [{"role": "user", "content": "hello"}]
    plan = [PlannedRequest(0, opening, 3, next_turns=(Turn(0.02, "and then", 4),))]
    first, second = await drive(target, plan)
    assert second.sent_s >= second.planned_s >= first.ended_s + 0.02
    assert second.prompt_tokens > first.prompt_tokens and second.output_tokens == 4


async def test_a_router_tells_its_configuration_and_memory(target):
    assert (target.info.model, target.info.max_model_len) == ("tiny", 512)
    assert {worker["role"] for worker in target.info.workers} == {"prefill", "decode"}
    assert {"router_resident_mb", "blocks_in_use"} <= set(await target.gauges())
