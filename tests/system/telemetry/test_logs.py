"""JSON logs, as the commands write them."""

import asyncio
import json
import subprocess
import sys
from datetime import datetime

import grpc
import pytest

from splitserve.client.messages import generate_request
from splitserve.rpc.tls import open_channel
from splitserve.v1.inference_pb2_grpc import InferenceStub
from support.clusters import GREEDY
from support.real_clusters import real_cluster
from support.waiting import until

KEY, PROMPT = "a-key-of-some-length-1234", "confidential words " * 3
PROGRAM = """
import logging, threading, warnings
from splitserve.config import Config
from splitserve.telemetry.logs import configure_logging
configure_logging()
configure_logging(Config(log_format="json", config_version="v1"))
logging.getLogger("splitserve.x").info("two\\nlines \\udc80")
warnings.warn("careful")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise ValueError("the end")
"""
ON_RAY = """
import logging, sys
from splitserve.config import Config
from splitserve.control.ray_runtime import ray_runtime
from splitserve.telemetry.logs import configure_logging
configure_logging(config := Config(log_format="json"))
with ray_runtime(None, "logs"):
    import ray

    @ray.remote(num_cpus=0)
    class Actor:
        def say(self, number):
            configure_logging(config)
            logging.getLogger("splitserve.x").info("worker-%d speaks", number)

    actors = [Actor.remote() for _ in range(3)]
    ray.get([actor.say.remote(number) for number, actor in enumerate(actors)])
    sys.stdin.read()
"""


def lines_of(part):
    """The rest is what the command prints of its progress."""
    return [json.loads(line) for line in part.output.splitlines() if line.startswith("{")]


async def line_about(part, request_id):
    (line,) = await until(lambda: [x for x in lines_of(part) if x.get("request_id") == request_id])
    return line


def test_messages_warnings_and_uncaught_errors_are_one_object_each():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True).stderr
    said, warned, in_thread, last = map(json.loads, output.splitlines())
    assert datetime.fromisoformat(said.pop("time")).tzinfo
    assert said == {
        "level": "info",
        "logger": "splitserve.x",
        "message": "two\nlines \udc80",
        "config_version": "v1",
    }
    assert "careful" in warned["message"] and "ZeroDivisionError" in in_thread["exception"]
    assert last["level"] == "critical" and "ValueError: the end" in last["exception"]


async def test_ray_passes_on_each_workers_line_as_it_is(tmp_path):
    """By itself it puts a prefix on each, and folds those that differ only in their digits."""
    log = tmp_path / "log"

    def lines():
        assert driver.returncode is None, log.read_text()
        return [line for line in log.read_text().split("\n")[:-1] if "speaks" in line]

    with log.open("w") as output:
        driver = await asyncio.create_subprocess_exec(
            sys.executable, "-c", ON_RAY, stdin=subprocess.PIPE, stderr=output
        )
    try:
        await until(lambda: len([json.loads(line) for line in lines()]) == 3)
    finally:
        driver.stdin.close()
        await driver.wait()


async def test_each_request_has_one_line_under_the_id_that_its_client_and_workers_know(tiny):
    async with real_cluster(tiny, log_format="json", config_version="v1", api_key=KEY) as cluster:
        router, decode = cluster.router, cluster["decode-0"]
        router.http.headers["authorization"] = bearer = f"Bearer {KEY}"
        body = {"prompt": PROMPT, "max_tokens": 4} | GREEDY

        decode.levers.cut_read = 1
        response = await router.http.post("/v1/completions", json=body)
        reply, line = response.json(), await line_about(router, response.headers["x-request-id"])
        assert (line["request_id"], line["route"]) == (reply["id"], reply["route"])
        assert (line["tenant"], line["outcome"], line["track"]) == ("default", "length", "stable")
        assert line["prompt_tokens"] == reply["usage"]["prompt_tokens"]
        assert line["completion_tokens"] == 4 and line["config_version"] == "v1"
        assert 0 < line["ttft_ms"] <= line["duration_ms"]
        assert "did not arrive" in (await line_about(decode, reply["id"]))["message"]

        response = await router.http.post("/v1/completions", json=body | {"top_p": PROMPT})
        assert (await line_about(router, response.headers["x-request-id"]))["outcome"] == "invalid"

        decode.brake(after_steps=2)
        body |= {"stream": True, "max_tokens": 100}
        async with router.http.stream("POST", "/v1/completions", json=body) as response:
            await anext(response.aiter_lines())
        line = await line_about(router, response.headers["x-request-id"])
        assert line["outcome"] == "cancelled" and line["route"]["decode_worker"] == "decode-0"
        decode.release()

        async with open_channel(grpc.aio, router.address, False) as channel:
            for max_tokens, outcome in ((2, "length"), (10**6, "invalid")):
                request = generate_request(PROMPT, {"max_tokens": max_tokens} | GREEDY)
                call = InferenceStub(channel).Generate(
                    request, metadata=[("authorization", bearer)]
                )
                if outcome == "invalid":
                    with pytest.raises(grpc.aio.AioRpcError):
                        await call.read()
                else:
                    assert [response async for response in call]
                request_id = (await call.trailing_metadata())["x-request-id"]
                assert (await line_about(router, request_id))["outcome"] == outcome

        (await router.http.post("/tokenize", json={"prompt": PROMPT})).raise_for_status()
        assert sum("request_id" in line for line in lines_of(router)) == 5
        for part in (router, *cluster.living):
            assert KEY not in part.output and "confidential" not in part.output
