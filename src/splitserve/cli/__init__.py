"""The `splitserve` command. Each subcommand imports what it needs only when it runs."""

import contextlib
import resource
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from splitserve.cli import (
    asking,
    audit,
    doctor,
    inspection,
    loadtest,
    monitoring,
    operating,
    planning,
    quality,
    router,
    serving,
)
from splitserve.core.errors import SplitserveError
from splitserve.core.garbage import collect_seldom
from splitserve.telemetry.logs import configure_logging

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"ignore_unknown_options": True})(serving.serve)
for command in (
    *(serving.up, asking.generate, asking.chat, operating.status, operating.drain, doctor.doctor),
    *(operating.scale, inspection.inspect),
    *(monitoring.top, monitoring.diagnose),
    *(router.router, serving.controller, serving.worker),
    *(planning.profile, planning.plan),
    *(loadtest.loadtest, audit.audit, quality.quality),
):
    app.command()(command)
for command in (serving.node, serving.download):  # only the chart's pods run these
    app.command(hidden=True)(command)
app.command(hidden=True)(router.router_process)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("splitserve"))
        raise typer.Exit


@app.callback()
def _splitserve(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serve language models with prefill and decode on separate workers."""


def _allow_many_connections() -> None:
    """A busy router or load test keeps thousands of streams open, and the usual limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def main() -> None:
    collect_seldom()
    configure_logging()
    _allow_many_connections()
    try:
        app(prog_name="splitserve")
    except SplitserveError as error:
        sys.exit(f"error: {error}")
