"""The commands that look at a running cluster's workers, and drain them."""

import json
import time
from typing import Annotated, Any

import typer

from splitserve.cli.admin import AdminToken, CaCerts, NoRouterError, Url, ask_router


def status(
    url: Url = "",
    admin_token: AdminToken = "",
    ca_certs: CaCerts = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print /admin/status as it is.")] = False,
) -> None:
    """Show each worker's state, load and pool."""
    from rich.console import Console
    from rich.table import Table

    content = _status(url, admin_token, ca_certs)
    if as_json:
        return print(json.dumps(content, indent=2))
    columns = ("id", "role", "state", "pid", "transport", "running", "waiting")
    table = Table(*columns, "blocks in use/cached/total", box=None, pad_edge=False)
    for worker in content["workers"]:
        blocks = "{in_use}/{cached}/{total}".format(**worker["blocks"])
        table.add_row(*("-" if worker[c] is None else str(worker[c]) for c in columns), blocks)
    Console(width=200, markup=False).print(content["model"], table, highlight=False)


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


def _status(url: str, admin_token: str, ca_certs: CaCerts) -> dict[str, Any]:
    content = ask_router(url, admin_token, "GET", "/admin/status", ca_certs=ca_certs)
    if "workers" not in content:
        raise NoRouterError(f"{url or 'the server'} is not a splitserve router")
    return content
