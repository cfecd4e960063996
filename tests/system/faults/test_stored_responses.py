"""A stored response outlives the router that made it, and a background one goes on at another."""

import itertools
import signal

import httpx
import openai

from splitserve.rpc.network import check_port
from support.checkpoints import write_checkpoint
from support.processes import Server
from support.responses import check_events, checked, saying, text_of
from support.traffic import Router

LONG = {"input": "Go", "max_output_tokens": 2000, "ignore_eos": True, "seed": 1}


def sdk(router):
    return openai.OpenAI(base_url=f"{router.url}/v1", api_key="unused", max_retries=0)


async def test_another_router_goes_on_from_one_that_was_killed(tmp_path, redis_server):
    model = write_checkpoint(tmp_path, max_position_embeddings=4096)
    port = check_port("127.0.0.1", 0, "")
    flags = ["--worker-addresses", f"127.0.0.1:{port}", "--redis-url", redis_server.url]
    flags += ["--response-silence-s", 2, "--liveness-timeout-s", 120]
    with (
        Server("worker", "--model", model, "--name", "solo", "--port", port) as worker,
        Router(model, *flags) as doomed,
        Router(model, *flags) as survivor,
        httpx.Client(timeout=120) as http,
    ):

        def create(router, **body):
            return checked(http.post(f"{router.url}/v1/responses", json=body))

        def retrieve(response):
            return checked(http.get(f"{survivor.url}/v1/responses/{response['id']}"))

        for router in (doomed, survivor):
            await router.wait_until_up().until(router.pids)
        first = create(doomed, input="Hi", **saying("Hello"))
        undisturbed = create(survivor, **LONG)
        try:
            body = {"extra_body": LONG, "background": True, "stream": True}
            with sdk(doomed) as api, api.responses.create(**body) as stream:
                had = [event.to_dict() for event in itertools.islice(stream, 5)]
                worker.process.send_signal(signal.SIGSTOP)
                unfinished = had[0]["response"]
                assert had[-1]["delta"] and retrieve(unfinished)["status"] == "in_progress"
                doomed.process.kill()
        finally:
            worker.process.send_signal(signal.SIGCONT)

        assert retrieve(first) == first
        second = create(survivor, input="And?", previous_response_id=first["id"], **saying("Bye"))
        assert text_of(second) == "Bye"
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
        with sdk(survivor) as api:
            rest = api.responses.retrieve(unfinished["id"], stream=True, starting_after=4)
            adopted = check_events(had + [event.to_dict() for event in rest])[-1]["response"]
        assert text_of(adopted) == text_of(undisturbed) and retrieve(unfinished) == adopted
