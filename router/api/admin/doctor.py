"""Has each worker check itself, and then read from each other one."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import grpc

from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.v1 import doctor_pb2 as pb
from splitserve.v1.doctor_pb2_grpc import DoctorStub

Row = dict[str, Any]
_CALL_S = 10.0
_ROUNDS_S = 60.0  # no round of reads starts later


@dataclass
class _Worker:
    connection: WorkerConnection
    stub: Any
    metadata: Any
    examined: pb.ExamineResponse | None = None


async def examine(registry: WorkerRegistry) -> dict[str, Any]:
    """Its `checks` each have a subject, a name, a status and a detail. It takes at most 80 s."""
    connections = sorted(registry.connections.values(), key=lambda each: each.info.id)
    connected = {each.info.id for each in connections}
    rows = [_absent(worker) for worker in registry.status() if worker["id"] not in connected]
    if not connections:
        rows.append(_row("cluster", "workers", "fail", "none is ready: see the controller's log"))
    channels = registry.channels
    async with AsyncExitStack() as stack:
        workers = []
        for connection in connections:
            channel = await stack.enter_async_context(channels.channel(connection.peer.address))
            workers.append(_Worker(connection, DoctorStub(channel), channels.metadata))
        for found in await asyncio.gather(*map(_examine, workers)):
            rows += found
        rows += await _pairs([worker for worker in workers if worker.examined])
    return {"checks": rows}


async def _examine(worker: _Worker) -> list[Row]:
    name = worker.connection.info.id
    try:
        worker.examined = examined = await worker.stub.Examine(
            pb.ExamineRequest(), timeout=_CALL_S, metadata=worker.metadata
        )
    except grpc.aio.AioRpcError as error:
        return [_row(name, "worker", "fail", f"{_cause(error)}: see its log")]
    return [_row(name, found.name, found.status, found.detail) for found in examined.findings]


async def _pairs(workers: list[_Worker]) -> list[Row]:
    """Slowest first. In a round each worker reads once and is read once, so none is swamped."""
    rows: list[Row] = []
    deadline_s = time.monotonic() + _ROUNDS_S
    for shift in range(1, len(workers)):
        if time.monotonic() > deadline_s:
            break
        pairs = zip(workers, workers[shift:] + workers[:shift], strict=True)
        rows += await asyncio.gather(*(_pair(reader, source) for reader, source in pairs))
    rows.sort(key=lambda row: row.get("bytes_per_s", 0))
    if len(rows) < (total := len(workers) * (len(workers) - 1)):
        detail = f"only {len(rows):,} of {total:,} were measured in {_ROUNDS_S:g} s"
        rows.append(_row("cluster", "pairs", "warn", f"{detail}: mend the slowest, and ask again"))
    return rows


async def _pair(reader: _Worker, source: _Worker) -> Row:
    ours, theirs = reader.connection.info, source.connection.info

    def row(status: str, detail: str) -> Row:
        subject = f"{theirs.id} -> {ours.id}"
        return _row(subject, "pair", status, detail) | {"source": theirs.id, "reader": ours.id}

    mine, other = dict(ours.fingerprint), dict(theirs.fingerprint)
    if differing := sorted(name for name in mine | other if mine.get(name) != other.get(name)):
        detail = f"they cannot share blocks, as their fingerprints differ in {', '.join(differing)}"
        return row("warn", f"{detail}: start them with the same model and settings")
    for connection in (reader.connection, source.connection):
        if not connection.alive:
            return row("fail", f"{connection.info.id} was lost: see its log")
    assert source.examined
    request = pb.ProbeRequest(
        source=source.examined.pool, source_blocks=source.examined.pool_blocks
    )
    try:
        probed = await reader.stub.Probe(request, timeout=_CALL_S, metadata=reader.metadata)
    except grpc.aio.AioRpcError as error:
        return row("fail", f"{_cause(error)}: check both workers, and any firewall between them")
    figures = {"transport": probed.transport, "bytes_per_s": probed.bytes_per_s}
    return row(probed.finding.status, probed.finding.detail) | (figures if probed.transport else {})


def _absent(worker: Row) -> Row:
    if worker["state"] in ("unreachable", "mismatched"):
        return _row(worker["id"], "worker", "fail", f"{worker['state']}: see the router's log")
    return _row(worker["id"], "worker", "warn", f"{worker['state']}, so not checked: ask again")


def _cause(error: grpc.aio.AioRpcError) -> str:
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"no answer in {_CALL_S:g} s"
    return f"the call failed ({error.code().name.lower()})"


def _row(subject: str, name: str, status: str, detail: str) -> Row:
    return {"subject": subject, "name": name, "status": status, "detail": detail}
