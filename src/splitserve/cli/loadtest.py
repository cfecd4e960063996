"""The command that measures a server under load."""

import inspect
from collections.abc import Callable
from typing import Any

from typer import Exit

from splitserve.loadtest.options import LoadTestOptions


def flags_of(options: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command a flag for each field of a dataclass, so that each is declared once."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        command.__signature__ = inspect.signature(options)  # type: ignore[attr-defined]
        command.__annotations__ = inspect.get_annotations(options)
        return command

    return decorate


@flags_of(LoadTestOptions)
def loadtest(**flags: Any) -> None:
    """Measure a server's latency, throughput and goodput under load."""
    from splitserve.loadtest.command import run_command

    raise Exit(run_command(LoadTestOptions(**flags)))
