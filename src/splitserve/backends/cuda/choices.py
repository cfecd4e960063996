"""Chooses between a library's kernel and ours, by timing both on this card."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

from splitserve.backends.cuda.card import Card

logger = logging.getLogger(__name__)
_MIN_GAIN = 1.05
_FILE = "choice.txt"


class WrongResultError(RuntimeError):
    """A library's kernel ran, and did not compute what we take it to."""


def check_rows(name: str, got: torch.Tensor, wanted: torch.Tensor, limit: float) -> None:
    """The limit is for each row's error, relative to its norm."""
    got, wanted = got.float(), wanted.float()
    error = float(((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
    if not error < limit:
        raise WrongResultError(f"{name}: relative error {error:.1e}; the limit is {limit}")


def library_wins(
    task: str,
    card: Card,
    ours: Callable[[], object],
    library: Callable[[], object],
    check: Callable[[], None],
) -> bool:
    """It waits for the GPU, so it is for the warm-up.

    `check` runs at every start. It raises where this build or this card lacks the kernel, and ours
    is then used. The timing's outcome is kept in Triton's cache, so that a restart rounds alike.
    """
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        logger.warning("%s runs on our own kernel: %s", task, str(error).partition("\n")[0])
        return False
    key = task, card.capability, card.processors, torch.__version__, triton.__version__
    cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
    if path := cache.get_file(_FILE):
        return Path(path).read_text() == "library"
    our_ms, library_ms = (do_bench(work, return_mode="min") for work in (ours, library))
    winner = "library" if library_ms * _MIN_GAIN < our_ms else "ours"
    logger.info("%s takes %.3f ms in the library, and %.3f ms in ours", task, library_ms, our_ms)
    cache.put(winner, _FILE)
    return winner == "library"
