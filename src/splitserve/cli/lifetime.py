"""Runs a server in the foreground until it is told to stop."""

import asyncio
import contextlib
import gc
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

import uvloop

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def stoppable() -> Iterator[None]:
    """The first stop signal unwinds the block; later ones cannot cut the clean-up short."""

    def interrupt() -> None:
        raise KeyboardInterrupt

    def interrupt_the_caller(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what a callback raises, and LLVM makes many while Numba compiles."""
        if dropped.exc_type is not KeyboardInterrupt:
            report(dropped)
            return
        caller = sys._getframe(1)
        caller.f_trace, caller.f_trace_opcodes = lambda *_: interrupt(), True
        sys.settrace(lambda *_: None)  # or no frame is traced; the exception ends it

    report, sys.unraisablehook = sys.unraisablehook, interrupt_the_caller
    _on_stop(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.unraisablehook = report


def run_until_stopped(
    main: Coroutine[Any, Any, None], draining: asyncio.Event | None = None
) -> None:
    """Inside an event loop a stop signal must cancel, not interrupt. SIGTERM sets `draining`."""

    async def run() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(main)
        _on_stop(lambda: loop.call_soon_threadsafe(task.cancel))
        if draining:
            signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(draining.set))
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await task
        finally:
            _ignore_stops()

    uvloop.run(run())


def keep_pauses_short() -> None:
    """For a router that has started. All its streams wait while any thread holds the GIL."""
    gc.freeze()  # or each full collection walks all that was imported
    sys.setswitchinterval(0.001)  # the loop waits this long, several times a token, for a thread


def without_torch() -> None:
    """transformers imports torch if it can, which costs seconds and hundreds of megabytes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _on_stop(action: Callable[[], object]) -> None:
    def handle(*_: object) -> None:
        _ignore_stops()
        action()

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, handle)


def _ignore_stops() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
