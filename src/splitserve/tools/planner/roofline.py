"""Estimates the costs of a GPU that is not at hand, from its data sheet and the model's shape."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from splitserve.config import Config
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.errors import SplitserveError
from splitserve.models.description import Described, served_dtype
from splitserve.models.quantisation import INT8_AT_LOAD, Quantisation
from splitserve.tools.planner.attention_work import AttentionWork, attention_work
from splitserve.tools.planner.footprint import Experts, Footprint
from splitserve.tools.planner.hardware import FORMAT, VERSION, Hardware, StepFit
from splitserve.worker.profiles import role_profiles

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
        if not is_figure:
            figures = GPUS[name]._asdict() | figures
            continue
        try:
            figures[name] = float(value)
        except ValueError:
            figures[name] = math.nan
        if not 0.01 <= figures[name] <= 1e6:
            raise SplitserveError(f"--hardware: {name} must be a number from 0.01 to 1,000,000")
    if missing := [name for name in Gpu._fields[:3] if name not in figures]:
        raise SplitserveError(f"--hardware lacks {' and '.join(missing)}")
    return Gpu(**figures)


def estimate(description: str, spec: Described, config: Config, ranks: int = 1) -> Hardware:
    """The costs of a worker with `ranks` GPUs, for short requests: see `at_lengths`."""
    gpu = parse_gpu(description)
    dtype: Any = served_dtype(spec, config.dtype, "cuda")
    if dtype not in ("bfloat16", "float16"):
        raise SplitserveError(f"the roofline is for 16 bits, not {dtype}: give --dtype bfloat16")
    if config.kv_cache_dtype == "int8":
        raise SplitserveError("a GPU's 8-bit KV is fp8, not int8: give --kv-cache-dtype fp8")
    own, layout = Footprint.of(spec, ranks, 2), _layout(spec, config, ranks)
    pool_tokens = _pool_tokens(gpu, own, layout, config)
    if pool_tokens < _least_blocks(layout, config) * config.block_size:
        pool = f"a pool of {config.max_model_len:,} tokens" if config.max_model_len else "a KV pool"
        where = f" on the first of {ranks} GPUs" if ranks > 1 else ""
        raise SplitserveError(
            f"the weights take {own.first_rank_bytes / 2**30:,.1f} GiB{where}, and {description} "
            f"has {max(_usable_bytes(gpu, config), 0) / 2**30:,.1f} GiB for them and {pool}: "
            f"choose {', or '.join([*_remedies(gpu, spec, config), 'a larger GPU'])}"
        )
    if (config.kv_blocks or 0) * config.block_size > pool_tokens:
        most = pool_tokens // config.block_size
        raise SplitserveError(f"kv_blocks is {config.kv_blocks:,}; {description} holds {most:,}")
    block_bytes = layout.groups[0].whole_bytes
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
        token_bytes=block_bytes // config.block_size,
        pool_tokens=pool_tokens,
        step=_step(gpu, spec, own, _kv_value_bytes(config)),
        request_ms=_REQUEST_MS,
        lease_ms=_LEASE_MS,
        transfer_bytes_per_s=gpu.link_gb_per_s * 1e9 * block_bytes / layout.block_bytes,
        layout=layout,
    )


def at_lengths(hardware: Hardware, spec: Described, lengths: Sequence[tuple[int, int]]) -> Hardware:
    """An estimate's costs for requests of those prompt and output tokens.

    A step's cost is linear in its context, but a window's, a top-k's and a state's are not. Each
    gets the price that makes the sum over those requests right, as it does in a worker's own fit.
    """
    if not hardware.is_estimate:
        return hardware
    prompts, answers = [(0, p) for p, _ in lengths], [(p, p + output) for p, output in lengths]
    layers = list(attention_work(spec, hardware.kv_value_bytes, hardware.ranks).elements())
    read_bytes = sum(work.read_bytes * _seen_share(answers, work.most_tokens) for work in layers)
    flops = sum(work.prompt_flops * _seen_share(prompts, work.most_tokens) for work in layers)
    if (layout := hardware.layout) and layout.state_blocks:  # a step reads it and writes it
        steps = sum(output for _, output in lengths)
        read_bytes += 2 * layout.groups[-1].rank_bytes(layout.ranks) * steps / _pairs(answers)
    step = hardware.step
    read_share = read_bytes / sum(work.read_bytes for work in layers)
    flops_share = flops / sum(work.prompt_flops for work in layers)
    prices = {
        "ms_per_attended_token": step.ms_per_attended_token * read_share,
        "ms_per_prompt_pair": step.ms_per_prompt_pair * flops_share,
    }
    return hardware.model_copy(update={"step": step.model_copy(update=prices)})


def busiest_experts(routed: Experts, ranks: int, tokens: int) -> float:
    """The mean of the most experts that any rank must read in a layer, if routing is even."""
    own = routed.experts // ranks
    unused = (1 - routed.per_token / routed.experts) ** tokens
    chances = (math.comb(own, n) * (1 - unused) ** n * unused ** (own - n) for n in range(own))
    return sum(1 - at_most**ranks for at_most in itertools.accumulate(chances))


def _step(gpu: Gpu, spec: Described, own: Footprint, kv_value_bytes: int) -> StepFit:
    """It reads weights or multiplies by them, whichever is slower, and then reduces and attends.

    Quantised weights are fewer bytes to read, but they are multiplied in 16 bits.
    """
    ranks, routed, bytes_per_ms = own.ranks, own.routed, _bytes_per_ms(gpu)
    weight_ms = 2 / (_MULTIPLY_SHARE * gpu.tflops * 1e9)  # for one token
    read_ms = (own.dense_bytes + own.head_bytes) / bytes_per_ms
    dense_ms = (own.dense + own.head) * weight_ms
    experts_ms = routed.per_token / ranks * routed.weights * weight_ms if routed else 0
    # In an all-reduce, each rank sends the others' parts of the 16-bit hidden state twice.
    reduces = 2 * spec.layers if ranks > 1 else 0
    sent_bytes = 4 * spec.hidden_size * (1 - 1 / ranks)
    reduce_ms = reduces * sent_bytes / (_REDUCE_SHARE * gpu.reduce_gb_per_s * 1e6)

    def step_ms(tokens: int) -> float:
        total_ms = _STEP_MS + max(read_ms, tokens * dense_ms)
        if routed:
            touched_bytes = busiest_experts(routed, ranks, tokens) * routed.weight_bytes
            total_ms += max(touched_bytes / bytes_per_ms, tokens * experts_ms)
        return total_ms + reduces * _REDUCE_MS + tokens * reduce_ms

    bends = [2**power for power in range(_MOST_TOKENS.bit_length())] if routed else []
    sizes = sorted({1, math.ceil(read_ms / dense_ms), _MOST_TOKENS, *bends})
    attention = attention_work(spec, kv_value_bytes, ranks).items()
    return StepFit(
        ms_by_tokens={size: step_ms(size) for size in sizes},
        ms_per_attended_token=sum(layers * _attended_ms(gpu, work) for work, layers in attention),
        prompt_share=1 - own.head * weight_ms / (dense_ms + experts_ms + reduce_ms),
        ms_per_prompt_pair=sum(layers * _pair_ms(gpu, work) for work, layers in attention),
    )


def _bytes_per_ms(gpu: Gpu) -> float:
    return _MEMORY_SHARE * gpu.memory_gb_per_s * 1e6


def _attended_ms(gpu: Gpu, work: AttentionWork) -> float:
    """So many heads share a latent that multiplying by it can take longer than reading it."""
    multiply_ms = work.stream_flops / (_ATTENTION_SHARE * gpu.tflops * 1e9)
    return max(work.read_bytes / _bytes_per_ms(gpu), multiply_ms)


def _pair_ms(gpu: Gpu, work: AttentionWork) -> float:
    return work.prompt_flops / (_ATTENTION_SHARE * gpu.tflops * 1e9)


def _pairs(spans: Sequence[tuple[int, int]], skipped: int = 0) -> float:
    """Of a token in those spans and an earlier one, beyond the `skipped` that are nearest."""
    return (
        sum(max(end - skipped, 0) ** 2 - max(start - skipped, 0) ** 2 for start, end in spans) / 2
    )


def _seen_share(spans: Sequence[tuple[int, int]], most_tokens: int) -> float:
    return 1 - _pairs(spans, most_tokens) / _pairs(spans) if most_tokens else 1


def _remedies(gpu: Gpu, spec: Described, config: Config) -> list[str]:
    """The fewest GPUs for the weights as they are, and for each smaller kind of them."""
    kinds = {"": spec.quantisation}
    if not spec.quantisation:
        kinds["--quantization int8 with "] = INT8_AT_LOAD
    if not spec.quantisation or spec.quantisation.bits > _INT4.bits:
        kinds["an int4 checkpoint with "] = _INT4
    remedies = []
    for name, quantisation in kinds.items():
        model = dataclasses.replace(spec, quantisation=quantisation)
        for ranks in model.rank_counts:
            layout = _layout(model, config, ranks)
            tokens = _pool_tokens(gpu, Footprint.of(model, ranks, 2), layout, config)
            if tokens >= (config.kv_blocks or _least_blocks(layout, config)) * config.block_size:
                blocks = f"{tokens // config.block_size:,} blocks"
                pool = f"{tokens:,} tokens" if layout.keeps_all else blocks
                remedies.append(f"{name}a tensor-parallel size of {ranks} (a pool of {pool})")
                break
    return remedies


def _kv_value_bytes(config: Config) -> int:
    return 2 if config.kv_cache_dtype == "auto" else 1


def _layout(spec: Described, config: Config, ranks: int) -> CacheLayout:
    return spec.cache_layout(config.block_size, _kv_value_bytes(config), ranks)


def _least_blocks(layout: CacheLayout, config: Config) -> int:
    chunk_tokens = max(p.max_num_batched_tokens for p in role_profiles(config, "cuda", 1).values())
    return layout.peak_blocks(config.max_model_len or 2 * config.block_size, chunk_tokens)


def _pool_tokens(gpu: Gpu, own: Footprint, layout: CacheLayout, config: Config) -> int:
    spare_bytes = int(_usable_bytes(gpu, config) - own.first_rank_bytes)
    return spare_bytes * layout.block_size // layout.block_bytes


def _usable_bytes(gpu: Gpu, config: Config) -> float:
    return (gpu.memory_gib * config.gpu_memory_utilization - _WORKSPACE_GIB) * 2**30
