import asyncio
import contextlib

import orjson
import pytest
from aiohttp import web


class MockServer:
    """An OpenAI server on loopback. A test replaces `script` to choose what it streams."""

    def __init__(self):
        self.bodies, self.keys, self.metrics = [], [], ""
        self.card = {"id": "mock", "max_model_len": 4096}
        self.script = self.whole

    async def whole(self, body):
        for _ in range(body["max_tokens"]):
            yield {"choices": [{"index": 0, "text": "a"}]}
        yield {
            "choices": [{"index": 0, "text": "", "finish_reason": "length"}],
            "usage": {
                "prompt_tokens": len(body["prompt"]),
                "completion_tokens": body["max_tokens"],
            },
        }

    async def models(self, _):
        return web.json_response({"data": [self.card]})

    async def read_metrics(self, _):
        return web.Response(text=self.metrics)

    async def complete(self, request):
        self.bodies.append(body := await request.json())
        self.keys.append(request.headers.get("authorization"))
        response = web.StreamResponse()
        await response.prepare(request)
        async for event in self.script(body):
            if event is None:
                request.transport.close()
                return response
            is_raw = isinstance(event, bytes)
            await response.write(event if is_raw else b"data: " + orjson.dumps(event) + b"\n\n")
            await asyncio.sleep(0)
        await response.write(b"data: [DONE]\n\n")
        return response


@pytest.fixture
async def start_mock():
    async with contextlib.AsyncExitStack() as stack:

        async def start():
            mock, app = MockServer(), web.Application()
            app.router.add_get("/v1/models", mock.models)
            app.router.add_get("/metrics", mock.read_metrics)
            app.router.add_post("/v1/completions", mock.complete)
            app.router.add_post("/v1/chat/completions", mock.complete)
            runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            return mock

        yield start


@pytest.fixture
async def mock(start_mock):
    return await start_mock()
