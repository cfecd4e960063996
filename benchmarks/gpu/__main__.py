"""python -m benchmarks.gpu"""

import argparse
import json
import os
import signal
import sys
from functools import partial

import torch

from benchmarks.gpu.engine import SHAPES, EngineSetup
from benchmarks.gpu.isolation import run_parts
from benchmarks.gpu.parts import PARTS, steps
from benchmarks.gpu.results import HEADER, row, table_rows
from benchmarks.table import print_table
from splitserve.backends.checks.synthetic import Form
from splitserve.core.check import Check


def main() -> int | str:
    arguments = _parse_arguments()
    if not torch.cuda.is_available():
        return f"no CUDA GPU is visible to torch {torch.__version__}; this command needs one"
    parts = {name: PARTS[name] for name in arguments.only or ()}
    if arguments.shape or arguments.weights or arguments.kv_cache_dtype:
        form = Form(arguments.weights) if arguments.weights else None
        name, spec = SHAPES[arguments.shape or "llama-8b"]
        setup = EngineSetup(name, spec, form, arguments.kv_cache_dtype == "fp8")
        parts["steps"] = partial(steps, setup)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print(machine, flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    results = []
    try:
        for part, result in run_parts(parts or PARTS, 60 * arguments.minutes):
            results.append(result)
            print(*filter(None, row(result)), sep=" | ", flush=True)
            line = json.dumps({"machine": machine, "part": part, **result._asdict()})
            print(line, file=arguments.out, flush=True)
    except KeyboardInterrupt:
        results.append(Check("the run", "fail", "interrupted"))
    print_table(machine, HEADER, table_rows(results))
    return int(any(isinstance(result, Check) and result.status == "fail" for result in results))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description="Check and time the GPU path on random weights.",
    )
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--minutes", type=float, default=9, help="the limit for the whole run")
    parser.add_argument(
        "--out",
        type=argparse.FileType("a"),
        default=os.devnull,
        help="a file to add each result to, as a line of JSON",
    )
    model = parser.add_argument_group("time the steps of this model, in place of the usual parts")
    model.add_argument("--shape", choices=SHAPES, help="default: llama-8b")
    model.add_argument("--weights", choices=["int8", "fp8", "int4"], help="default: bfloat16")
    model.add_argument("--kv-cache-dtype", choices=["auto", "fp8"])
    return parser.parse_args()


if __name__ == "__main__":
    sys.exit(main())
