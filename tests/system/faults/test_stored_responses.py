"""A stored response outlives the router that made it."""

import signal

import httpx

from splitserve.rpc.network import check_port
from support.processes import Server
from support.responses import checked, saying, text_of
from support.traffic import Router


async def test_another_router_goes_on_from_one_that_was_killed(tiny, redis_server):
    port = check_port("127.0.0.1", 0, "")
    flags = ["--worker-addresses", f"127.0.0.1:{port}", "--redis-url", redis_server.url]
    flags += ["--response-silence-s", 5, "--liveness-timeout-s", 120]
    with (
        Server("worker", "--model", tiny, "--name", "solo", "--port", port) as worker,
        Router(tiny, *flags) as doomed,
        Router(tiny, *flags) as survivor,
        httpx.Client(timeout=120) as http,
    ):

        def create(router, **body):
            return checked(http.post(f"{router.url}/v1/responses", json=body))

        def retrieve(response):
            return checked(http.get(f"{survivor.url}/v1/responses/{response['id']}"))

        for router in (doomed, survivor):
            await router.wait_until_up().until(router.pids)
        first = create(doomed, input="Hi", **saying("Hello"))
        worker.process.send_signal(signal.SIGSTOP)
        try:
            unfinished = create(doomed, input="Go", background=True)
            assert retrieve(unfinished)["status"] == "in_progress"
            doomed.process.kill()
        finally:
            worker.process.send_signal(signal.SIGCONT)

        assert retrieve(first) == first
        second = create(survivor, input="And?", previous_response_id=first["id"], **saying("Bye"))
        assert text_of(second) == "Bye"
        assert second["usage"]["input_tokens"] > first["usage"]["total_tokens"]
        await survivor.until(lambda: retrieve(unfinished)["status"] != "in_progress")
        assert "router that was running it is gone" in retrieve(unfinished)["error"]["message"]
