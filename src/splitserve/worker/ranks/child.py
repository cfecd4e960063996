"""A rank as a child process, where there is no Ray to start it."""

import ctypes
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future

from splitserve.config import Config
from splitserve.telemetry.logs import configure_logging
from splitserve.worker.slot import WorkerSlot

_PR_SET_PDEATHSIG = 1


def start_child(config: Config, slot: WorkerSlot) -> int:
    """Gives its pid. In a session of its own, so that Ctrl-C reaches only the first rank."""
    pid: Future[int] = Future()

    def keep() -> None:  # Linux takes this thread for the parent, so it lasts as long as the child
        command = [sys.executable, "-P", "-m", __name__]
        try:
            child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        except OSError as error:
            return pid.set_exception(error)
        pid.set_result(child.pid)
        child.communicate(pickle.dumps((config, slot)))  # arguments would show its secrets

    threading.Thread(target=keep, name=f"rank-{slot.rank}", daemon=True).start()
    return pid.result()


def _main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the first rank needs it while it drains
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    config, slot = pickle.load(sys.stdin.buffer)
    configure_logging(config)
    from splitserve.worker.ranks.follower import serve_rank  # only now may gRPC be imported

    try:
        serve_rank(config, slot)
    except Exception:
        logging.getLogger("splitserve").exception("rank %d of %s failed", slot.rank, slot.id)
    finally:
        os._exit(0)  # a thread may be stuck in a collective


if __name__ == "__main__":
    _main()
