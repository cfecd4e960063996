"""`splitserve up` with a real model, Ray, Redis and UCX. The tests share one cluster, in order."""

import asyncio
import ipaddress
import os
import re
import signal

import httpx
import openai
import pytest
import redis
import transformers

from splitserve.client import AsyncClient, Client
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.rpc.network import check_port
from splitserve.worker.cores import usable_cores
from support.checkpoints import REAL_MODEL, assert_greedy
from support.clusters import GREEDY
from support.processes import FREE_PORTS, Server, run, run_here, still_running
from support.waiting import until

TOPICS = ["tides", "bread", "chess", "volcanoes", "violins"]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def up():
    fetch_checkpoint(REAL_MODEL, None)  # or `up` would hold a connection to the hub
    settings = ["--dtype", "float32", "--handoff", "always", "--max-num-batched-tokens", "128"]
    with Server("up", "--sample", "--device", "cpu", *settings, *FREE_PORTS) as server:
        server.wait_until_up().wait_for("Still serving")
        yield server


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


def test_start_up_shows_progress_and_a_sample_with_its_handoff(up):
    assert "worker-1: warming up" in up.output
    assert re.search(r"worker-0 .* hand-off of \d+ tokens .* worker-1", up.output)
    assert "because handoff is always" in up.output
    assert "Traceback" not in up.output


async def test_greedy_tokens_are_those_of_transformers(up, tokenizer):
    texts = [
        f"Notes on {t}. " + f"Much can be said about {t}. " * 9 * n for n, t in enumerate(TOPICS, 1)
    ]
    prompts = [tokenizer.encode(text + "In short,") for text in texts]
    async with AsyncClient(up.address) as client:
        for cold in (True, False):
            alone = await client.generate(prompts[0], max_tokens=24, **GREEDY)
            batch = [client.generate(prompt, max_tokens=24, **GREEDY) for prompt in prompts[1:]]
            for prompt, reply in zip(prompts, [alone, *await asyncio.gather(*batch)], strict=True):
                assert_greedy(REAL_MODEL, prompt, reply.token_ids)
                blocks = (len(prompt) - 1) // 16 * 16
                assert reply.route.transferred_tokens == blocks * cold
                assert reply.usage.cached_tokens == blocks * (not cold)


def test_the_openai_package_streams_an_answer(up):
    with openai.OpenAI(base_url=f"{up.url}/v1", api_key="unused") as client:
        ask = {"model": REAL_MODEL, "messages": FRANCE, "temperature": 0, "max_tokens": 200}
        chunks = list(client.chat.completions.create(**ask, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_emoji_and_cjk_arrive_whole(up, tokenizer):
    with Client(up.address) as client:
        chunks = list(client.stream("你好🙂世界🌍" * 8, max_tokens=60, **GREEDY))
    text = "".join(chunk.text for chunk in chunks)
    assert text == tokenizer.decode([token for chunk in chunks for token in chunk.token_ids])
    assert "你好🙂世界🌍" in text and "\ufffd" not in text[:-1]


def test_the_commands_generate_chat_and_status(up):
    generated = run_here(
        "generate", FRANCE[0]["content"], "--address", up.address, "--max-tokens", 16
    )
    assert "Paris" in generated.stdout and "worker-1" in generated.stderr
    options = ["--address", up.address, "--temperature", 0, "--max-tokens", 24]
    chatted = run_here("chat", *options, input="My name is Ada.\nWhat is my name?\n")
    first, second = map(int, re.findall(r"(\d+) tokens in", chatted.stderr))
    assert chatted.returncode == 0 and second > first + 10
    assert re.search(
        r"worker-0 +prefill +ready +\d+ +ucx/", run_here("status", "--url", up.url).stdout
    )


def test_a_proxy_in_the_environment_is_not_used_for_loopback(up):
    proxied = {k: v for k, v in os.environ.items() if k.lower() != "no_proxy"}
    proxied["http_proxy"] = f"http://127.0.0.1:{check_port('127.0.0.1', 0, '')}"
    for command in (
        ["generate", "Hi", "--max-tokens", 1, "--address", up.address],
        ["status", "--url", up.url],
    ):
        assert run(*command, env=proxied).returncode == 0


def test_workers_have_their_own_cores_and_publish_to_redis(up):
    pids = [worker["pid"] for worker in up.workers().values()]
    if len(usable_cores()) >= 2:
        assert not os.sched_getaffinity(pids[0]) & os.sched_getaffinity(pids[1])
    (router,) = [process for process in up.family() if process.cmdline()[-1:] == ["router"]]
    with redis.Redis.from_url(router.environ()["SPLITSERVE_REDIS_URL"]) as client:
        assert [client.hlen(key) > 1 for key in client.keys("*:runs:*")] == [True, True]
    assert not any("libtorch" in mapping.path for mapping in router.memory_maps())


def test_every_socket_is_on_loopback(up):
    connections = [c for process in up.family() for c in process.net_connections("inet")]
    ends = {end.ip for c in connections for end in (c.laddr, c.raddr) if end}
    assert ends and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in ends)


async def test_a_killed_worker_is_replaced_and_its_stream_goes_on(up, tokenizer):
    victim, survivor = "worker-1", "worker-0"
    before = up.workers()
    prompt = tokenizer.encode(f"This is the long story of {victim}, told from its start. " * 3)
    async with AsyncClient(up.address) as client:
        stream = client.stream(prompt, max_tokens=100, **GREEDY)
        chunks = [await anext(stream)]
        os.kill(before[victim]["pid"], signal.SIGKILL)
        tokens = [t for chunk in chunks + [c async for c in stream] for t in chunk.token_ids]
        assert len(tokens) == 100
        assert_greedy(REAL_MODEL, prompt, tokens)
        gone = (None, before[victim]["pid"])
        await until(lambda: up.workers()[victim]["pid"] not in gone or asyncio.sleep(0.1), 300)
        reply = await client.generate(prompt[::-1], max_tokens=4, **GREEDY)
    assert reply.route.prefill_worker == "worker-0"
    assert_greedy(REAL_MODEL, prompt[::-1], reply.token_ids)
    assert up.workers()[survivor]["pid"] == before[survivor]["pid"]


def test_ctrl_c_leaves_no_process(up):
    family = up.family()
    assert httpx.get(f"{up.url}/readyz").is_success and len(family) > 6
    os.killpg(up.process.pid, signal.SIGINT)
    assert up.process.wait(60) == 0
    assert still_running(family) == []
    assert "Traceback" not in up.output
