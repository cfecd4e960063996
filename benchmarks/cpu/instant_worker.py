"""Workers with no model, for measuring a router: a first token at once, then one each tick.

Each is the real decode service on a port of its own. They also answer clients directly, which
gives the time that a request takes with no router.
"""

import asyncio
import contextlib
import gc
import random
import resource
import sys
from collections.abc import AsyncIterator, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import uvloop
from aiohttp import web

from benchmarks.cpu.instant_engine import InstantEngine, InstantStatus, Pace
from benchmarks.cpu.servers import free_port
from splitserve.config import Config
from splitserve.control.children import child
from splitserve.decode_worker.routers import AttachedRouter
from splitserve.decode_worker.service import Context, DecodeService
from splitserve.models.checkpoint import fetch_description
from splitserve.rpc.channels import Channels
from splitserve.telemetry.tracing import Tracer
from splitserve.text.vocabulary import tokenizer_digest
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.decode_pb2_grpc import add_DecodeServicer_to_server
from splitserve.v1.inference_pb2 import GenerateResponse
from splitserve.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server

BLOCK_SIZE = 16
# Of a worker's 3 requests a second, 2 come from its other routers. They tell it their load at each
# one's placement, first token and end, and as a backlog shrinks.
_LOAD_CHANGES_PER_S, _PLACEMENTS_PER_S, _PROMPT_MS = 7, 2, 250


class InstantWorkers(NamedTuple):
    addresses: list[str]  # each is also its worker's id and boot id
    url: str  # /pace takes a `Pace`, /arrange an `Arrangement`, and /served tells how many have


class Arrangement(NamedTuple):
    is_split: bool = False  # every second worker prefills, and the rest decode; or all do both
    other_routers: int = 0  # that each worker acts as if it had
    other_streams: float = 0  # of theirs together, on each worker that generates
    other_prompt_share: float = 0  # of the time of each that prefills


@contextlib.contextmanager
def instant_workers(
    model: str, workers: int, max_model_len: int = 8192
) -> Iterator[InstantWorkers]:
    """In one process, which may not be listening yet."""
    free: set[str] = set()
    while len(free) <= workers:
        free.add(str(free_port()))
    http_port, *ports = free
    with child([sys.executable, "-m", __name__, model, str(max_model_len), http_port, *ports]):
        yield InstantWorkers([f"127.0.0.1:{p}" for p in ports], f"http://127.0.0.1:{http_port}")


def fingerprint_of(model: str) -> dict[str, str]:
    tokenizer = tokenizer_digest(fetch_description(model, None))
    return {"tokenizer": tokenizer, "block_size": str(BLOCK_SIZE)}


class InstantWorker(DecodeService):
    """It takes a hand-off as done, so no job reaches one that only prefills."""

    def __init__(
        self, name: str, fingerprint: dict[str, str], max_model_len: int, pace: Pace
    ) -> None:
        info = pb.WorkerInfo(
            id=name,
            boot_id=name,
            role="colocated",
            fingerprint=fingerprint,
            max_model_len=max_model_len,
            vocab_size=2**18,
            max_num_seqs=1024,
            max_num_batched_tokens=8192,
            max_prefill_beside_decode=8192,
        )
        self.instant = InstantEngine(pace)
        transfers = SimpleNamespace(tracer=Tracer(Config(), "worker", name))
        parts = cast(tuple[Any, Any, Any], (self.instant, transfers, None))
        super().__init__(*parts, InstantStatus(info))
        self.is_watched = False
        self._arrangement = Arrangement()
        self._backlog_ms = 0.0
        self._others: list[AttachedRouter] = []

    async def Attach(  # type: ignore[override]
        self, requests: AsyncIterator[pb.AttachRequest], context: Context
    ) -> None:
        async def noted() -> AsyncIterator[pb.AttachRequest]:
            async for request in requests:
                if request.HasField("terms"):
                    self.is_watched = request.terms.watches
                yield request

        await super().Attach(noted(), context)

    def arrange(self, arrangement: Arrangement, place: int) -> None:
        info, self._arrangement = self.status.info, arrangement
        info.role = ("decode", "prefill")[place % 2] if arrangement.is_split else "colocated"
        info.max_prefill_beside_decode = 256 if info.role == "decode" else 8192
        for router in self._others:
            self.routers.detach(router)
        self._others = [self.routers.attach() for _ in range(arrangement.other_routers)]
        for router in self._others:
            router.hear(pb.AttachRequest(terms=pb.Terms()))
        self.change_load()

    def change_load(self) -> None:
        if not self._others:
            return
        *_, mean_streams, share = self._arrangement
        is_placement = random.random() < _PLACEMENTS_PER_S / _LOAD_CHANGES_PER_S
        self._backlog_ms = self._backlog_ms + _PROMPT_MS if is_placement else self._backlog_ms / 2
        load = pb.Load(backlog_ms=self._backlog_ms, prompts_per_ms=0.003, prompt_share=share)
        if self.status.info.role != "prefill":
            streams = round(mean_streams * random.uniform(0.8, 1.2))
            load = pb.Load(streams=streams, context_tokens=8000 * streams)
            load.output_tokens, load.blocks = 300 * streams, 500 * streams
        self._others[0].hear(pb.AttachRequest(load=load))


class InstantFront(InferenceServicer):
    async def Generate(self, request: Any, context: Any) -> None:  # type: ignore[override]
        await context.write(GenerateResponse(token_ids=[1000], finish_reason="length"))


async def _complete(_: web.Request) -> web.Response:
    return web.Response(body=b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\n\n')


def _controls(workers: list[InstantWorker], pace: Pace) -> web.Application:
    async def set_pace(request: web.Request) -> web.Response:
        vars(pace).update(await request.json())
        return web.json_response({})

    async def arrange(request: web.Request) -> web.Response:
        arrangement = Arrangement(**await request.json())
        for place, worker in enumerate(workers):
            worker.arrange(arrangement, place)
        return web.json_response({})

    async def served(_: web.Request) -> web.Response:
        return web.json_response(sum(bool(worker.instant.jobs) for worker in workers))

    app = web.Application()
    app.router.add_post("/v1/completions", _complete)
    app.router.add_post("/pace", set_pace)
    app.router.add_post("/arrange", arrange)
    app.router.add_get("/served", served)
    return app


async def serve(model: str, max_model_len: int, http_port: int, *ports: int) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    fingerprint, pace, channels = fingerprint_of(model), Pace(), Channels(Config())
    workers = [InstantWorker(f"127.0.0.1:{p}", fingerprint, max_model_len, pace) for p in ports]
    servers = [channels.server("127.0.0.1", port, "the port")[0] for port in ports]
    for worker, server in zip(workers, servers, strict=True):
        add_DecodeServicer_to_server(worker, server)
        add_InferenceServicer_to_server(InstantFront(), server)  # type: ignore[abstract]
        await server.start()
    http = web.AppRunner(_controls(workers, pace))
    await http.setup()
    await web.TCPSite(http, "127.0.0.1", http_port).start()
    gc.freeze()
    while True:  # the loads of workers that no router watches would cost a router nothing
        await asyncio.sleep(0.01)
        for worker in random.choices(workers, k=round(len(workers) * _LOAD_CHANGES_PER_S * 0.01)):
            if worker.is_watched:
                worker.change_load()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], *map(int, sys.argv[2:])))
