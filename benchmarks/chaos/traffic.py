"""The clients of a run. Each sends one request after another, and notes which router answers."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, field

import aiohttp

from benchmarks.chaos import answers
from benchmarks.chaos.cluster import Router
from benchmarks.chaos.http_stream import HttpClient
from benchmarks.chaos.requests import TENANTS, Request
from splitserve.client import AsyncClient, OverloadedError, SplitserveError
from splitserve.core.outputs import join_chunks

_TIMEOUT_S, _KEEPALIVE_S = 180, 0.5
_REQUESTS_A_VISIT = 8  # after which a client picks a router anew, so that all stay in use


@dataclass(eq=False)
class Stream:
    number: int
    request: Request
    outcome: answers.Answer | Exception | None = None
    routers: list[Router] = field(default_factory=list)  # that gave it events, in order
    reason: str = ""  # of its route, on the protocols that tell one
    refusals: int = 0  # for load, before it had begun

    def note_event(self, router: Router) -> None:
        if router not in self.routers[-1:]:
            self.routers.append(router)


class Traffic:
    def __init__(
        self, routers: Sequence[Router], rng: random.Random, on_end: Callable[[Stream], None]
    ) -> None:
        self.streams: list[Stream] = []
        self.open: set[Stream] = set()
        self._waiting = asyncio.Queue[Stream]()
        self._routers, self._rng, self._on_end = routers, rng, on_end
        self._at = {place: each for each in routers for place in (each.address, each.url)}

    @property
    def has_backlog(self) -> bool:
        return not self._waiting.empty()

    @property
    def is_idle(self) -> bool:
        return not (self.open or self.has_backlog)

    def flowing(self, router: Router) -> list[Stream]:
        """The open streams whose last event came from it."""
        return [stream for stream in self.open if router in stream.routers[-1:]]

    def send(self, requests: Iterable[tuple[int, Request]]) -> None:
        for number, request in requests:
            self.streams.append(stream := Stream(number, request))
            self._waiting.put_nowait(stream)

    async def finish(self) -> None:
        await self._waiting.join()

    @contextlib.asynccontextmanager
    async def running(self, client_count: int) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(self._keep_asking()) for _ in range(client_count)]
            yield
            await self.finish()
            for client in clients:
                client.cancel()

    async def _keep_asking(self) -> None:
        while True:
            routers = self._rng.sample(self._routers, len(self._routers))
            addresses = [router.address for router in routers]
            async with contextlib.AsyncExitStack() as stack:
                session = aiohttp.ClientSession(read_bufsize=1 << 20)  # an event is one line
                http = HttpClient(
                    await stack.enter_async_context(session), [r.url for r in routers]
                )
                grpc = {
                    key: await stack.enter_async_context(
                        AsyncClient(addresses, api_key=key, keepalive_s=_KEEPALIVE_S)
                    )
                    for key in TENANTS
                }
                for _ in range(_REQUESTS_A_VISIT):
                    self.open.add(stream := await self._waiting.get())
                    stream.outcome = await self._ask(stream, grpc[stream.request.tenant], http)
                    self.open.remove(stream)
                    self._on_end(stream)
                    self._waiting.task_done()

    async def _ask(
        self, stream: Stream, grpc: AsyncClient, http: HttpClient
    ) -> answers.Answer | Exception:
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                while True:
                    try:
                        if stream.request.protocol == "gRPC":
                            return await self._by_grpc(stream, grpc)
                        return await self._by_http(stream, http)
                    except OverloadedError as error:
                        if stream.routers:
                            raise
                        stream.refusals += 1
                        await asyncio.sleep(error.retry_after_s)
        except (SplitserveError, TimeoutError) as error:
            return error

    async def _by_grpc(self, stream: Stream, client: AsyncClient) -> answers.Answer:
        chunks = []
        async for chunk in client.stream(**stream.request.body):
            stream.note_event(self._at[client.address])
            chunks.append(chunk)
        reply = join_chunks(chunks)
        stream.reason = reply.route.reason
        return answers.of_completion(reply)

    async def _by_http(self, stream: Stream, client: HttpClient) -> answers.Answer:
        events = []
        async for event in client.stream(stream.request):
            stream.note_event(self._at[client.url])
            events.append(event)
        stream.reason = events[-1].get("route", {}).get("reason", "")
        return answers.of_events(events)
