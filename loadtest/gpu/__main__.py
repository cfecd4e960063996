"""python -m splitserve.loadtest.gpu"""

import argparse
import itertools
import sys
import warnings

import torch

from splitserve.errors import SplitserveError


def main() -> int | str:
    parser = argparse.ArgumentParser(
        prog="python -m splitserve.loadtest.gpu",
        description="Check the GPU path, then time it in the shape of Llama-3.1-8B.",
    )
    parser.add_argument("--only", choices=["checks", "benchmarks"])
    only = parser.parse_args().only
    if not torch.cuda.is_available():
        return f"no CUDA GPU is visible to torch {torch.__version__}; this command needs one"
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if only != "benchmarks" and (failures := _check()):
        return f"{failures} of the checks failed"
    if only != "checks":
        try:
            _benchmark()
        except (SplitserveError, torch.OutOfMemoryError) as error:
            return f"the benchmarks stopped: {error}"
    return 0


# These import Triton, which a machine without a GPU may lack.


def _check() -> int:
    from splitserve.engine.kernels.cuda.card import Card
    from splitserve.loadtest.gpu.checks import run_checks

    failures = 0
    for name, error in run_checks(Card.current()):
        print(f"FAILED  {name}: {error!r}" if error else f"ok      {name}", flush=True)
        failures += error is not None
    return failures


def _benchmark() -> None:
    from splitserve.engine.kernels.cuda.card import Card
    from splitserve.loadtest.gpu.attention_benchmark import attention_figures
    from splitserve.loadtest.gpu.engine_benchmark import engine_figures
    from splitserve.loadtest.gpu.timing import Ceilings

    card, ceilings = Card.current(), Ceilings.measure()
    bandwidth, rate = ceilings.bytes_per_s / 1e12, ceilings.flops_per_s / 1e12
    print(f"\nmeasured: bandwidth {bandwidth:.2f} TB/s, matrix rate {rate:.0f} TFLOP/s\n")
    print(f"{'':36}{'ms':>9}{'against':>17}{'ms':>9}{'speed':>7}{'target':>8}")
    for figure in itertools.chain(attention_figures(card), engine_figures(card, ceilings)):
        speed = figure.limit_ms / figure.ms
        line = f"{figure.name:36}{figure.ms:9.4g}{figure.limit:>17}{figure.limit_ms:9.4g}"
        line += f"{speed:7.0%}"
        if figure.target:
            line += f"{figure.target:8.0%}  {'met' if speed >= figure.target else 'MISSED'}"
        print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
