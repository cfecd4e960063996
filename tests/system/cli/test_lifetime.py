"""Stop signals, each in a process of its own."""

import subprocess
import sys

import pytest

IN_A_CALLBACK = """
import ctypes, signal, time
from splitserve.cli.lifetime import stoppable
with stoppable():
    try:
        ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGINT))()
        {then}
    finally:
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.3)
        print("cleaned up")
"""


@pytest.mark.parametrize("then", ["signal.pause()", "raise RuntimeError('no compiled object')"])
def test_a_stop_that_lands_in_a_native_librarys_callback_is_not_lost(then):
    command = [sys.executable, "-c", IN_A_CALLBACK.format(then=then)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "cleaned up\n", "")
