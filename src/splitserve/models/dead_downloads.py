"""Removes the partial files that killed downloads leave in the hub's cache.

The hub's client writes `blobs/ETAG.RANDOM.incomplete` while it holds the lock for that ETAG. No
later download resumes such a file, and only a process that ends in good order removes its own.
"""

import contextlib
import logging
import time
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.utils._fixes import WeakFileLock

logger = logging.getLogger(__name__)
# Some shared file systems keep a lock within one machine, so a file must also have stopped growing.
_QUIET_S = 30.0


def remove_dead_downloads() -> None:
    """Other processes, on any machine, may be downloading to the same cache meanwhile."""
    cache = Path(constants.HF_HUB_CACHE)
    for file in list(cache.glob("*/blobs/*.*.incomplete")):
        with contextlib.suppress(OSError):  # it is locked, it is gone, or the volume is read-only
            etag = file.name.partition(".")[0]
            with WeakFileLock(
                cache / ".locks" / file.parents[1].name / f"{etag}.lock", timeout=0.1
            ):
                before = file.stat()
            time.sleep(min(max(before.st_mtime + _QUIET_S - time.time(), 0), _QUIET_S))
            after = file.stat()
            if (after.st_size, after.st_mtime_ns) == (before.st_size, before.st_mtime_ns):
                file.unlink()
                logger.info("removed %s, which a dead download left", file)
