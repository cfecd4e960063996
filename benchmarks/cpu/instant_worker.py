"""Workers with no model, for measuring a router: a first token at once, then one each tick.

They also answer clients directly, which gives the time that a request takes with no router.
"""

import asyncio
import contextlib
import random
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import uvloop
from aiohttp import web

from benchmarks.cpu.servers import free_port
from splitserve.control.children import child
from splitserve.models.checkpoint import fetch_description
from splitserve.rpc.network import grpc_server
from splitserve.text.vocabulary import tokenizer_digest
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from splitserve.v1.inference_pb2 import GenerateResponse
from splitserve.v1.inference_pb2_grpc import InferenceServicer, add_InferenceServicer_to_server
from splitserve.v1.score_pb2 import Score

TICK_S, BLOCK_SIZE = 0.01, 16
REPORT = pb.WorkerReport(
    cost=pb.CostFit(
        ms_by_tokens={2**i: 8 + 2**i / 40 for i in range(14)},
        ms_per_attended_token=5e-5,
        prompt_share=0.9,
        ms_per_prompt_pair=1e-6,
    ),
    blocks=pb.BlockCounts(total=30_000, in_use=10_000, spare=10_000),
    pull_block_ms=0.1,
    reload_block_ms={"host": 0.1},
)


@dataclass
class Pace:
    step_tokens: int = 1  # for each job, after its first
    report_s: float = 0.25


class InstantWorkers(NamedTuple):
    addresses: list[str]  # each is also its worker's id and boot id
    url: str  # /pace takes a `Pace`, and tells how many steps and reports they have sent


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


class InstantWorker(DecodeServicer):
    def __init__(
        self,
        name: str,
        fingerprint: dict[str, str],
        max_model_len: int,
        pace: Pace,
        sent: dict[str, int],
    ) -> None:
        self._pace, self._sent = pace, sent
        self._info = pb.WorkerInfo(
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

    async def Attach(
        self, requests: AsyncIterator[pb.AttachRequest], _: Any
    ) -> AsyncIterator[pb.AttachResponse]:
        remaining: dict[int, int] = {}
        scores: dict[int, Score] = {}  # of the jobs that want them
        outbox: asyncio.Queue[pb.AttachResponse] = asyncio.Queue()
        has_jobs = asyncio.Event()

        def emit(job_ids: list[int], first: bool) -> None:
            tokens = [1000 + remaining[job_id] for job_id in job_ids]
            starts = [pb.JobStart(job_id=job_id) for job_id in job_ids if first]
            response = pb.AttachResponse(starts=starts, job_ids=job_ids, token_ids=tokens)
            for job_id in filter(scores.__contains__, job_ids):
                response.scores.add(job_id=job_id, score=scores[job_id])
            outbox.put_nowait(response)
            self._sent["steps"] += 1
            for job_id in job_ids:
                remaining[job_id] -= 1
                if not remaining[job_id]:
                    del remaining[job_id]
                    scores.pop(job_id, None)

        async def admit() -> None:
            async for request in requests:
                for job in request.jobs:
                    remaining[job.id] = job.max_tokens - (len(job.token_ids) - job.prompt_tokens)
                    if job.HasField("num_top_logprobs"):
                        scores[job.id] = _score(job.num_top_logprobs)
                emit([job.id for job in request.jobs], first=True)
                has_jobs.set()

        async def tick() -> None:
            while await has_jobs.wait():
                due_s = time.monotonic()
                while remaining:
                    due_s += TICK_S
                    await asyncio.sleep(due_s - time.monotonic())
                    most = self._pace.step_tokens
                    due = [job for job, left in remaining.items() for _ in range(min(left, most))]
                    emit(due, first=False)
                has_jobs.clear()

        async def report() -> None:
            await asyncio.sleep(random.uniform(0, self._pace.report_s))
            while True:
                outbox.put_nowait(pb.AttachResponse(report=REPORT))
                self._sent["reports"] += 1
                await asyncio.sleep(self._pace.report_s)

        tasks = [asyncio.create_task(job()) for job in (admit, tick, report)]
        try:
            yield pb.AttachResponse(info=self._info, report=REPORT)
            while True:
                yield await outbox.get()
        finally:
            for task in tasks:
                task.cancel()


def _score(count: int) -> Score:
    logprobs = [-(rank + 1) / 3 for rank in range(count)]
    return Score(logprob=-1 / 3, top_ids=range(1000, 1000 + count), top_logprobs=logprobs)


class InstantFront(InferenceServicer):
    async def Generate(self, request: Any, context: Any) -> None:  # type: ignore[override]
        await context.write(GenerateResponse(token_ids=[1000], finish_reason="length"))


async def _complete(_: web.Request) -> web.Response:
    return web.Response(body=b'data: {"choices": [{"text": "a", "finish_reason": "length"}]}\n\n')


async def serve(model: str, max_model_len: int, http_port: int, *ports: int) -> None:
    fingerprint, pace, sent = fingerprint_of(model), Pace(), {"steps": 0, "reports": 0}

    async def set_pace(request: web.Request) -> web.Response:
        vars(pace).update(await request.json())
        return web.json_response(sent)

    app = web.Application()
    app.router.add_post("/v1/completions", _complete)
    app.router.add_post("/pace", set_pace)
    http = web.AppRunner(app)
    await http.setup()
    await web.TCPSite(http, "127.0.0.1", http_port).start()
    servers = [grpc_server("127.0.0.1", port, "the port")[0] for port in ports]
    for port, server in zip(ports, servers, strict=True):
        name = f"127.0.0.1:{port}"
        worker = InstantWorker(name, fingerprint, max_model_len, pace, sent)  # type: ignore[abstract]
        add_DecodeServicer_to_server(worker, server)
        add_InferenceServicer_to_server(InstantFront(), server)  # type: ignore[abstract]
        await server.start()
    await servers[0].wait_for_termination()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1], *map(int, sys.argv[2:])))
