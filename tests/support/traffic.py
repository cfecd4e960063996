"""A `splitserve router` process, and streams through it for a fault to strike."""

import asyncio
import contextlib
import itertools

from splitserve.client import AsyncClient
from splitserve.core.outputs import join_chunks
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.processes import FREE_PORTS, HTTP, Server
from support.waiting import until

_seeds = itertools.count()


class Router(Server):
    """It takes the workers in turn, so that as many streams as workers put one on each."""

    def __init__(self, model, *flags, processes=1):
        self.model, self._turn = model, None
        flags = ["--model", model, "--routing-policy", "round_robin", *FREE_PORTS, *flags]
        super().__init__("router", "--api-server-count", processes, *flags)

    def wait_until_up(self):
        grpc_port, http_port = self.wait_for(r"gRPC on port (\d+), HTTP on (\d+)").groups()
        self.address, self.url = f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{http_port}"
        return self

    def pids(self):
        return {id: w["pid"] for id, w in self.workers().items() if w["state"] == "ready"}

    async def until(self, condition):
        """Polls gently, since the cores are needed to start workers."""
        return await until(lambda: condition() or asyncio.sleep(0.1), 240)

    async def same(self, prompt_tokens=40):
        prompt = random_prompt(prompt_tokens, next(_seeds))
        async with AsyncClient(self.address, resume_timeout_s=0) as client:
            reply = await client.generate(prompt, max_tokens=4, timeout_s=120, **GREEDY)
        assert len(reply.token_ids) == 4
        assert_greedy(self.model, prompt, reply.token_ids)
        return reply.route

    @contextlib.asynccontextmanager
    async def steady(self):
        """Throughout the block, the router is ready and answers new requests."""

        async def ask():
            while True:
                assert HTTP.get(f"{self.url}/readyz").is_success
                async with self._turn:
                    await self.same()
                if ended.is_set():
                    return
                await asyncio.sleep(0.2)

        ended, self._turn = asyncio.Event(), asyncio.Lock()
        async with asyncio.TaskGroup() as group:
            group.create_task(ask())
            yield
            ended.set()

    @contextlib.asynccontextmanager
    async def streams(self, count, tokens=3000):
        """The block begins once each has a token and seconds to go. After it, all were the same."""

        async def read(stream):
            async for chunk in client.stream(
                stream.prompt, max_tokens=tokens, timeout_s=240, **GREEDY
            ):
                stream.chunks.append(chunk)

        streams = [Stream(random_prompt(40, next(_seeds))) for _ in range(count)]
        async with (
            AsyncClient(self.address, resume_timeout_s=0) as client,
            asyncio.TaskGroup() as group,
        ):
            async with self._turn or asyncio.Lock():  # no other request takes a worker's turn
                for stream in streams:
                    group.create_task(read(stream))
                await until(lambda: all(stream.chunks for stream in streams))
            yield streams
        for stream in streams:
            token_ids = join_chunks(stream.chunks).token_ids
            assert len(token_ids) == tokens
            assert_greedy(self.model, stream.prompt, token_ids)


class Stream:
    def __init__(self, prompt):
        self.prompt, self.chunks = prompt, []

    @property
    def route(self):
        return self.chunks[-1].route


def reasons(streams):
    return " | ".join(stream.route.reason for stream in streams)
