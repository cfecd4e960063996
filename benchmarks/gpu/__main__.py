"""python -m benchmarks.gpu"""

import argparse
import itertools
import sys
import warnings

import torch

from splitserve.core.errors import SplitserveError


def main() -> int | str:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description="Time the GPU path on random weights.",
    )
    model = parser.add_argument_group("the model whose whole steps are timed")
    model.add_argument("--shape", choices=["llama-8b", "qwen3-30b-a3b"], default="llama-8b")
    model.add_argument("--weights", choices=["int8", "fp8", "int4"], help="default: bfloat16")
    model.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        return f"no CUDA GPU is visible to torch {torch.__version__}; this command needs one"
    warnings.filterwarnings("ignore", "Synchronization debug mode")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    try:
        _benchmark(arguments.shape, arguments.weights, arguments.kv_cache_dtype == "fp8")
    except (SplitserveError, torch.OutOfMemoryError) as error:
        return f"the benchmarks stopped: {error}"
    return 0


def _benchmark(shape: str, weights: str | None, has_8_bit_kv: bool) -> None:
    # These import Triton, which a machine without a GPU may lack.
    from benchmarks.gpu.attention import attention_figures
    from benchmarks.gpu.engine import EngineSetup, engine_figures
    from benchmarks.gpu.general_attention import general_attention_figures
    from benchmarks.gpu.layers import layer_figures
    from benchmarks.gpu.timing import CardLimits
    from splitserve.backends.checks.synthetic import LLAMA_8B, QWEN3_30B_A3B, Form
    from splitserve.backends.cuda.card import Card

    card, ceilings = Card.current(), CardLimits.measure()
    bandwidth, rate = ceilings.bytes_per_s / 1e12, ceilings.flops_per_s / 1e12
    print(f"\nmeasured: bandwidth {bandwidth:.2f} TB/s, matrix rate {rate:.0f} TFLOP/s\n")
    print(f"{'':58}{'ms':>9}{'against':>17}{'ms':>9}{'speed':>7}{'target':>8}")
    spec = LLAMA_8B if shape == "llama-8b" else QWEN3_30B_A3B
    setup = EngineSetup(spec, Form(weights) if weights else None, has_8_bit_kv)
    for figure in itertools.chain(
        attention_figures(card),
        general_attention_figures(card, ceilings),
        layer_figures(card, ceilings),
        engine_figures(card, ceilings, setup),
    ):
        speed = figure.limit_ms / figure.ms
        line = f"{figure.name:58}{figure.ms:9.4g}{figure.limit:>17}{figure.limit_ms:9.4g}"
        line += f"{speed:7.0%}"
        if figure.target:
            line += f"{figure.target:8.0%}  {'met' if speed >= figure.target else 'MISSED'}"
        print(line, flush=True)


if __name__ == "__main__":
    sys.exit(main())
