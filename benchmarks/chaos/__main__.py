"""Runs mixed requests on a cluster of its own, and harms its routers, workers and network.

It fails unless each request gets the answer of one undisturbed float32 worker, every kind of fault
meets a stream, and the cluster ends clean. The parts run in network namespaces of their own.
"""

import argparse
import sys

from benchmarks.chaos.namespaces import leave_the_machines_network
from splitserve.core.errors import SplitserveError


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--model", help="a folder, or a downloaded model; default: a tiny one")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--faults", type=int, default=200)
    given = parser.parse_args()
    try:
        leave_the_machines_network()  # before an import starts a thread, which would stay behind
        import uvloop

        from benchmarks.chaos.faults import KINDS
        from benchmarks.chaos.run import run

        if not len(KINDS) <= given.faults <= given.requests // 10:
            parser.error(f"--faults must be from {len(KINDS)} to a tenth of --requests")
        has_passed = uvloop.run(run(given.model, given.seed, given.requests, given.faults))
    except KeyboardInterrupt:
        sys.exit(130)
    except SplitserveError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
