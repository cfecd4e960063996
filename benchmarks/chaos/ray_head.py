"""Runs Ray's head at the given host:port, until a signal stops it."""

import signal
import sys
from pathlib import Path

from splitserve.cli.lifetime import stoppable
from splitserve.control.children import no_descendant_left
from splitserve.control.ray_runtime import ray_node
from splitserve.rpc.network import split_address

if __name__ == "__main__":
    host, _ = split_address(address := sys.argv[1])
    with stoppable(), no_descendant_left(), ray_node(host, address, None):
        Path(sys.argv[2]).touch()  # tells the parent that a driver can join
        while True:
            signal.pause()
