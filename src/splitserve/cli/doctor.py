"""The `doctor` command."""

import asyncio
import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from splitserve.cli.admin import AdminToken, CaCerts, NoRouterError, Url, ask_router
from splitserve.config import load_config
from splitserve.core.check import Check
from splitserve.core.errors import SplitserveError

Row = dict[str, Any]
_TIMEOUT_S = 120  # longer than a router takes
_LINES_OF_A_KIND = 12


def doctor(
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
    redis_url: Annotated[str, typer.Option(help="Default: SPLITSERVE_REDIS_URL.")] = "",
    require_rdma: Annotated[
        bool, typer.Option("--require-rdma", help="Fail if this machine cannot use RDMA.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every check as JSON.")] = False,
    device: Annotated[
        bool, typer.Option("--device", help="Check this machine's kernels, and nothing else.")
    ] = False,
) -> None:
    """Check this machine, Redis, every worker, and each pair's transport and bandwidth."""
    if device:
        from splitserve.tools.doctor.device import check_device

        raise typer.Exit(0 if check_device(as_json) else 1)

    from splitserve.kv_transfer.directory.check import check_redis
    from splitserve.worker.machine_checks import check_machine

    config = load_config({"redis_url": redis_url or None, "require_rdma": require_rdma or None})
    checks = check_machine(config)
    if config.redis_url:
        checks.append(asyncio.run(check_redis(config.redis_url)))
    rows = [*map(_local, checks), *_cluster(url, admin_token, ca_certs)]
    failed = any(row["status"] == "fail" for row in rows)
    print(json.dumps({"ok": not failed, "checks": rows}, indent=2) if as_json else table(rows))
    raise typer.Exit(int(failed))


def table(rows: list[Row]) -> str:
    """A large cluster has thousands of pairs, so only the first of each kind get a line."""
    width = max(len(row["subject"]) for row in rows)
    lines, kinds = [], Counter[tuple[str, str]]()

    def add(status: str, subject: str, name: str, detail: str) -> None:
        lines.append(f"{status:4}  {subject:{width}}  {name:7}  {detail}")

    for row in rows:
        kinds[kind := (row["status"], row["name"])] += 1
        if kinds[kind] <= _LINES_OF_A_KIND:
            add(row["status"], row["subject"], row["name"], row["detail"])
    for (status, name), count in kinds.items():
        if count > _LINES_OF_A_KIND:
            add(status, "...", name, f"and {count - _LINES_OF_A_KIND:,} more, which --json lists")
    totals = Counter(row["status"] for row in rows)
    return "\n".join([*lines, ", ".join(f"{totals[s]:,} {s}" for s in ("ok", "warn", "fail"))])


def _cluster(url: str, admin_token: str, ca_certs: Path | None) -> list[Row]:
    try:
        reply = ask_router(url, admin_token, "POST", "/admin/doctor", None, ca_certs, _TIMEOUT_S)
        if not isinstance(rows := reply.get("checks"), list):
            raise NoRouterError("what answers is not a splitserve router")
    except SplitserveError as error:
        if isinstance(error, NoRouterError) and not url:
            return [_local(Check("router", "ok", f"checked this machine alone, since {error}"))]
        return [_local(Check("router", "fail", str(error)))]
    return rows


def _local(check: Check) -> Row:
    return {"subject": "this machine", **check._asdict()}
