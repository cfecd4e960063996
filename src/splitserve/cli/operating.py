"""The commands that look at a running cluster's workers, drain them and scale them."""

import json
import time
from typing import Annotated, Any

import typer

from splitserve.cli.admin import AdminToken, CaCerts, NoRouterError, Url, ask_router
from splitserve.core.errors import SplitserveError
from splitserve.core.roles import describe_counts

_Count = Annotated[int | None, typer.Option(min=0, help="Workers in that role. Default: as now.")]
_DIRECTORY_STATES = {
    "off": "off, so routing is on the prefixes that the router remembers",
    "unreachable": "unreachable, which costs hit rate; the router's log has the cause",
}


def status(
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /admin/status as it is.")] = False,
) -> None:
    """Show each worker's state, load and pool, and whether Redis answers."""
    from rich.console import Console
    from rich.table import Table

    content = _status(url, admin_token, ca_certs)
    if as_json:
        return print(json.dumps(content, indent=2))
    columns = ("id", "role", "state", "pid", "transport", "running", "waiting")
    table = Table(*columns, "blocks in use/cached/total", "version", box=None, pad_edge=False)
    for worker in content["workers"]:
        blocks = "{in_use}/{cached}/{total}".format(**worker["blocks"])
        marks = [f"({mark})" for mark in ("canary", "outdated") if worker.get(mark)]
        version = " ".join([worker.get("config_version") or "-", *marks])
        cells = ("-" if worker[c] is None else str(worker[c]) for c in columns)
        table.add_row(*cells, blocks, version)
    Console(width=200, markup=False).print(content["model"], table, highlight=False)
    if directory := content.get("directory"):
        print(f"Redis directory: {_DIRECTORY_STATES.get(directory['state'], directory['state'])}")
    if problem := (content.get("scaling") or {}).get("problem"):
        print(f"problem: {problem}")


def drain(
    worker: Annotated[str, typer.Argument(help="Its id, as status shows it.")],
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
) -> None:
    """Move a worker's streams to its peers, and end it. A controller then starts another."""
    pid = ask_router(url, admin_token, "POST", "/admin/drain", {"worker": worker}, ca_certs)["pid"]
    while any(
        (each["id"], each["pid"]) == (worker, pid)
        for each in _status(url, admin_token, ca_certs)["workers"]
    ):
        time.sleep(0.2)
    print(f"{worker} has drained")


def scale(
    prefill: _Count = None,
    decode: _Count = None,
    colocated: _Count = None,
    wait: Annotated[bool, typer.Option(help="Until the split is reached.")] = True,
    timeout_s: Annotated[float, typer.Option(min=0, help="The longest wait.")] = 600,
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
) -> None:
    """Change workers' roles in place, and start or drain workers for the rest."""
    counts = {"prefill": prefill, "decode": decode, "colocated": colocated}
    began_s = time.monotonic()
    reply = ask_router(url, admin_token, "POST", "/admin/scale", counts, ca_certs)
    for change in reply["changes"]:
        print(_describe_change(change))
    split = describe_counts(reply["desired"])
    print(f"going to {split}" if reply["changes"] else f"no change from {split}", flush=True)
    was_desired = False
    while wait:
        scaling = _status(url, admin_token, ca_certs)["scaling"] or {}
        if scaling.get("desired") == reply["desired"]:
            was_desired = True
            if scaling["settled"]:
                return print(f"reached in {time.monotonic() - began_s:.1f} s")
            if scaling["problem"]:
                raise SplitserveError(f"{scaling['problem']}; the controller keeps trying")
        elif was_desired and scaling:
            raise SplitserveError(f"it is now scaled to {describe_counts(scaling['desired'])}")
        if time.monotonic() - began_s > timeout_s:
            raise SplitserveError(f"not reached in {timeout_s:g} s: see splitserve status")
        time.sleep(0.1)


def _describe_change(change: dict[str, Any]) -> str:
    if not change["from"]:
        return "{worker}: starts as {to}".format(**change)
    if not change["to"]:
        return "{worker}: drains, from {from}".format(**change)
    return "{worker}: from {from} to {to}".format(**change)


def _status(url: str, admin_token: str, ca_certs: CaCerts) -> dict[str, Any]:
    content = ask_router(url, admin_token, "GET", "/admin/status", ca_certs=ca_certs)
    if "workers" not in content:
        raise NoRouterError(f"{url or 'the server'} is not a splitserve router")
    return content
