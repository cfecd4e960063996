"""A worker's entry in /admin/status."""

from typing import Any

from splitserve.router.workers.connection import WorkerConnection
from splitserve.v1.decode_pb2 import AttachResponse


def describe(worker_id: str, role: str, connection: WorkerConnection | None) -> dict[str, Any]:
    report = connection.report if connection else AttachResponse().report
    return {
        "id": worker_id,
        "role": role or None,
        "state": "unreachable" if connection and connection.is_silent else report.state or "ready",
        "pid": connection.info.pid if connection else None,
        "rank_pids": list(connection.info.rank_pids) if connection else [],
        "config_version": connection.info.config_version if connection else None,
        "canary": connection.info.canary if connection else None,
        "transport": report.transport or None,
        "running": report.running,
        "waiting": report.waiting,
        "blocks": {
            name: getattr(report.blocks, name) for name in ("total", "free", "cached", "in_use")
        },
    }
