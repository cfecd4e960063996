"""The commands that run a router."""

import asyncio
import os
import socket
import sys
from typing import TYPE_CHECKING

from splitserve.cli.flags import with_config
from splitserve.cli.lifetime import keep_pauses_short, run_until_stopped, stoppable, without_torch
from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.core.tasks import first_to_end
from splitserve.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from splitserve.router.processes.siblings import Siblings
    from splitserve.text.tokenizer import Tokenizer


@with_config
def router(config: Config) -> None:
    """Run one router, on the controller's workers or on --worker-addresses."""
    without_torch()
    with stoppable():
        from splitserve.launch.router.count import process_count

        draining = asyncio.Event()
        if (count := process_count(config)) == 1:
            return run_until_stopped(_route(config, _load(config), draining), draining)
        from splitserve.launch.router.parent import router_parent

        with router_parent(config, count) as parent:
            ports = parent.config.grpc_port, parent.config.http_port
            run_until_stopped(parent.serve(lambda: _announce(*ports), draining), draining)


def router_process() -> None:
    """Be one of a router's processes. Standard input is a socket that leads to its parent."""
    without_torch()
    with stoppable():
        draining = asyncio.Event()
        run_until_stopped(_follow_parent(draining), draining)


async def _follow_parent(draining: asyncio.Event) -> None:
    from splitserve.router.processes.link import Link
    from splitserve.router.processes.siblings import Siblings

    async def route(siblings: Siblings) -> None:
        configure_logging(config := siblings.assignment.config)
        try:
            await _route(config, _load(config), draining, siblings)
        except SplitserveError as error:  # the parent prints it, once for all its processes
            link.tell("note_failure", str(error))

    link = await Link.over(socket.socket(fileno=os.dup(sys.stdin.fileno())))
    if told := await link.hear():
        siblings = Siblings(link, *told)
        await first_to_end(route(siblings), siblings.serve_parent())


def _load(config: Config) -> "Tokenizer":
    from splitserve.models.checkpoint import fetch_description
    from splitserve.text.tokenizer import Tokenizer

    return Tokenizer(fetch_description(config.model, config.revision), config)


async def _route(
    config: Config,
    tokenizer: "Tokenizer",
    draining: asyncio.Event,
    siblings: "Siblings | None" = None,
) -> None:
    from splitserve.router.server import running_router

    async with running_router(config, tokenizer, siblings) as running:
        _announce(running.grpc_port, running.http_port)
        keep_pauses_short()
        await draining.wait()
        await running.drain()


def _announce(grpc_port: int, http_port: int) -> None:
    print(f"gRPC on port {grpc_port}, HTTP on {http_port}", flush=True)
