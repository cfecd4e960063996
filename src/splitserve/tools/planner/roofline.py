"""Estimates the costs of a GPU that is not at hand, from its data sheet and the model's shape."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.models.quantisation import INT8_AT_LOAD, Quantisation
from splitserve.models.spec import ModelSpec, MoeConfig
from splitserve.tools.planner.footprint import Footprint
from splitserve.tools.planner.hardware import FORMAT, VERSION, Hardware, StepFit

# These are assumed, not measured: the parts of the peaks that kernels reach, and fixed costs.
_MEMORY_SHARE, _MULTIPLY_SHARE, _ATTENTION_SHARE, _REDUCE_SHARE = 0.8, 0.6, 0.4, 0.8
_STEP_MS, _REQUEST_MS, _LEASE_MS, _REDUCE_MS = 1.0, 3.0, 3.0, 0.01
_WORKSPACE_GIB = 2  # activations, graphs and the CUDA context
_MOST_TOKENS = 2**20
_INT4 = Quantisation(method="awq", bits=4, group=128)


class Gpu(NamedTuple):
    tflops: float  # dense, in 16 bits
    memory_gb_per_s: float
    memory_gib: float
    link_gb_per_s: float = 25  # from each GPU to another worker
    reduce_gb_per_s: float = 32  # between a worker's GPUs, in each direction: here PCIe 4.0 x16


GPUS = {  # NVIDIA gives NVLink's two directions together: 900 GB/s, and 600 on the A100
    "h100": Gpu(989, 3350, 79.6, reduce_gb_per_s=450),
    "h200": Gpu(989, 4800, 140.4, reduce_gb_per_s=450),
    "a100": Gpu(312, 2039, 80, reduce_gb_per_s=300),
    "l40s": Gpu(362, 864, 45),
}


def parse_gpu(text: str) -> Gpu:
    """A name, figures, or a name and the figures that differ: `h100,link_gb_per_s=50`."""
    figures: dict[str, float] = {}
    for part in text.lower().split(","):
        name, is_figure, value = (word.strip() for word in part.partition("="))
        if name not in (Gpu._fields if is_figure else GPUS):
            known = f"{', '.join(GPUS)}, or figures: {'=N,'.join(Gpu._fields)}=N"
            raise SplitserveError(f"--hardware does not know {name!r}; give {known}")
        try:
            figures = (
                figures | {name: float(value)} if is_figure else GPUS[name]._asdict() | figures
            )
        except ValueError:
            figures[name] = math.nan
        if not all(0.01 <= figure <= 1e6 for figure in figures.values()):
            raise SplitserveError(f"--hardware: {name} must be a number from 0.01 to 1,000,000")
    if missing := [name for name in Gpu._fields[:3] if name not in figures]:
        raise SplitserveError(f"--hardware lacks {' and '.join(missing)}")
    return Gpu(**figures)


def estimate(description: str, spec: ModelSpec, config: Config, ranks: int = 1) -> Hardware:
    """Of a worker with so many GPUs. Attention is priced as if no layer had a window."""
    gpu = parse_gpu(description)
    dtype: Any = spec.dtype if config.dtype == "auto" else config.dtype
    if dtype not in ("bfloat16", "float16"):
        raise SplitserveError(f"the roofline is for 16 bits, not {dtype}: give --dtype bfloat16")
    if config.kv_cache_dtype == "int8":
        raise SplitserveError("a GPU's 8-bit KV is fp8, not int8: give --kv-cache-dtype fp8")
    own = _footprint(spec, config, ranks)
    if (pool_tokens := _pool_tokens(gpu, own, config)) < config.min_kv_blocks * config.block_size:
        pool = f"a pool of {config.max_model_len:,} tokens" if config.max_model_len else "a KV pool"
        where = f" on the first of {ranks} GPUs" * (ranks > 1)
        raise SplitserveError(
            f"the weights take {own.first_rank_bytes / 2**30:,.1f} GiB{where}, and {description} "
            f"has {max(_usable_bytes(gpu, config), 0) / 2**30:,.1f} GiB for them and {pool}: "
            f"choose {', or '.join([*_ways_to_fit(gpu, spec, config), 'a larger GPU'])}"
        )
    if (config.kv_blocks or 0) * config.block_size > pool_tokens:
        most = pool_tokens // config.block_size
        raise SplitserveError(f"kv_blocks is {config.kv_blocks:,}; {description} holds {most:,}")
    token_bytes = _footprint(spec, config, 1).token_bytes
    return Hardware(
        format=FORMAT,
        version=VERSION,
        name=description,
        is_estimate=True,
        model=config.model,
        dtype=dtype,
        device="cuda",
        ranks=ranks,
        quantization=spec.quantisation.method if spec.quantisation else "none",
        kv_cache_dtype=config.kv_cache_dtype,
        token_bytes=token_bytes,
        pool_tokens=pool_tokens,
        step=_step(gpu, spec, own, ranks),
        request_ms=_REQUEST_MS,
        lease_ms=_LEASE_MS,
        transfer_bytes_per_s=gpu.link_gb_per_s * 1e9 * token_bytes / own.token_bytes,
    )


def busiest_experts(mixture: MoeConfig, ranks: int, tokens: int) -> float:
    """The mean of the most experts that any rank must read in a layer, if routing is even."""
    own, unused = mixture.experts // ranks, (1 - mixture.per_token / mixture.experts) ** tokens
    chances = (math.comb(own, n) * (1 - unused) ** n * unused ** (own - n) for n in range(own))
    return sum(1 - at_most**ranks for at_most in itertools.accumulate(chances))


def _step(gpu: Gpu, spec: ModelSpec, own: Footprint, ranks: int) -> StepFit:
    """It reads weights or multiplies by them, whichever is slower, and then reduces and attends.

    Quantised weights are fewer bytes to read, but they are multiplied in 16 bits.
    """
    bytes_per_ms, flops_per_ms = _MEMORY_SHARE * gpu.memory_gb_per_s * 1e6, gpu.tflops * 1e9
    weight_ms = 2 / (_MULTIPLY_SHARE * flops_per_ms)  # for one token
    read_ms = (own.dense_bytes + own.table * own.table_bytes) / bytes_per_ms
    dense_ms, mixture = (own.dense + own.routers + own.table) * weight_ms, spec.mixture
    experts_ms = mixture.per_token / ranks * own.expert * weight_ms if mixture else 0
    # In an all-reduce, each rank sends the others' parts of the 16-bit hidden state twice.
    reduces, sent_bytes = 2 * spec.layers * (ranks > 1), 4 * spec.hidden_size * (1 - 1 / ranks)
    reduce_ms = reduces * sent_bytes / (_REDUCE_SHARE * gpu.reduce_gb_per_s * 1e6)

    def step_ms(tokens: int) -> float:
        total_ms = _STEP_MS + max(read_ms, tokens * dense_ms)
        if mixture:
            touched_bytes = busiest_experts(mixture, ranks, tokens) * own.expert * own.weight_bytes
            total_ms += max(touched_bytes / bytes_per_ms, tokens * experts_ms)
        return total_ms + reduces * _REDUCE_MS + tokens * reduce_ms

    bends = [2**power for power in range(_MOST_TOKENS.bit_length())] if mixture else []
    sizes = sorted({1, math.ceil(read_ms / dense_ms), _MOST_TOKENS, *bends})
    pair_flops = 4 * spec.layers * spec.heads // ranks * spec.head_dim
    return StepFit(
        ms_by_tokens={size: step_ms(size) for size in sizes},
        ms_per_attended_token=own.token_bytes / bytes_per_ms,
        prompt_share=1 - own.table * weight_ms / (dense_ms + experts_ms + reduce_ms),
        ms_per_prompt_pair=pair_flops / (_ATTENTION_SHARE * flops_per_ms),
    )


def _ways_to_fit(gpu: Gpu, spec: ModelSpec, config: Config) -> list[str]:
    """The fewest GPUs for the weights as they are, and for each smaller kind of them."""
    kinds = {"": spec.quantisation}
    if not spec.quantisation:
        kinds["--quantization int8 with "] = INT8_AT_LOAD
    if not spec.quantisation or spec.quantisation.bits > _INT4.bits:
        kinds["an int4 checkpoint with "] = _INT4
    ways, least_tokens = [], (config.kv_blocks or config.min_kv_blocks) * config.block_size
    for name, quantisation in kinds.items():
        model = dataclasses.replace(spec, quantisation=quantisation)
        for ranks in model.rank_counts:
            tokens = _pool_tokens(gpu, _footprint(model, config, ranks), config)
            if tokens >= least_tokens:
                ways.append(
                    f"{name}a tensor-parallel size of {ranks} (a pool of {tokens:,} tokens)"
                )
                break
    return ways


def _footprint(spec: ModelSpec, config: Config, ranks: int) -> Footprint:
    return Footprint.of(spec, ranks, 2, config.kv_cache_dtype != "auto")


def _pool_tokens(gpu: Gpu, own: Footprint, config: Config) -> int:
    return int(_usable_bytes(gpu, config) - own.first_rank_bytes) // own.token_bytes


def _usable_bytes(gpu: Gpu, config: Config) -> float:
    return (gpu.memory_gib * config.gpu_memory_utilization - _WORKSPACE_GIB) * 2**30
