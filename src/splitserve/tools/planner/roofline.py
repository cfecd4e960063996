"""Estimates the costs of a GPU that is not at hand, from its data sheet and the model's shape."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.models.quantisation import INT8_AT_LOAD, Quantisation
from splitserve.models.spec import ModelSpec, MoeConfig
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


class Footprint(NamedTuple):
    """What one rank holds of a model. Weights are counted without norms and biases."""

    dense: int  # weights in attention and in plain MLPs
    routers: int  # which every rank has whole, and unquantised
    expert: int  # weights in one expert, over all layers
    experts: int
    table: int  # weights in the head, which the first rank alone has
    tables: int  # 2 if the embedding is not the head
    value_bytes: int  # of an unquantised weight
    weight_bytes: float  # of one in a layer
    table_bytes: float  # of one in a table
    token_bytes: int  # of KV

    @classmethod
    def of(cls, spec: ModelSpec, ranks: int, value_bytes: int, has_8_bit_kv: bool) -> "Footprint":
        own = spec.per_rank(ranks)
        moe, quantisation = spec.mixture, spec.quantisation
        sparse = sum(map(spec.has_experts, range(spec.layers)))
        widths = spec.layers * 2 * (own.heads + own.kv_heads) * spec.head_dim
        widths += (spec.layers - sparse) * 3 * own.intermediate_size
        weight_bytes = quantisation.weight_bytes if quantisation else value_bytes
        quantises_tables = quantisation and quantisation.covers_tables
        return cls(
            dense=spec.hidden_size * widths,
            routers=spec.hidden_size * sparse * moe.experts if moe else 0,
            expert=spec.hidden_size * sparse * 3 * moe.width if moe else 0,
            experts=moe.experts // ranks if moe else 0,
            table=spec.hidden_size * spec.vocab_size,
            tables=1 if spec.tied_embeddings else 2,
            value_bytes=value_bytes,
            weight_bytes=weight_bytes,
            table_bytes=weight_bytes if quantises_tables else value_bytes,
            token_bytes=own.kv_token_bytes(1 if has_8_bit_kv else value_bytes),
        )

    @property
    def dense_bytes(self) -> float:
        """What every token passes in the layers."""
        return self.dense * self.weight_bytes + self.routers * self.value_bytes

    @property
    def layer_bytes(self) -> float:
        return self.dense_bytes + self.experts * self.expert * self.weight_bytes

    @property
    def first_rank_bytes(self) -> float:
        """All ranks have as many blocks, so this is what limits the pool."""
        return self.layer_bytes + self.tables * self.table * self.table_bytes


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


def estimate(description: str, spec: ModelSpec, config: Config, ranks: int = 1) -> Hardware:
    """The costs of a worker with `ranks` GPUs. Attention is priced as if no layer had a window."""
    gpu = parse_gpu(description)
    dtype: Any = spec.dtype if config.dtype == "auto" else config.dtype
    if dtype not in ("bfloat16", "float16"):
        raise SplitserveError(f"the roofline is for 16 bits, not {dtype}: give --dtype bfloat16")
    if config.kv_cache_dtype == "int8":
        raise SplitserveError("a GPU's 8-bit KV is fp8, not int8: give --kv-cache-dtype fp8")
    own = _footprint(spec, config, ranks)
    if (pool_tokens := _pool_tokens(gpu, own, config)) < config.min_kv_blocks * config.block_size:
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


def busiest_experts(moe: MoeConfig, ranks: int, tokens: int) -> float:
    """The mean of the most experts that any rank must read in a layer, if routing is even."""
    own = moe.experts // ranks
    unused = (1 - moe.per_token / moe.experts) ** tokens
    chances = (math.comb(own, n) * (1 - unused) ** n * unused ** (own - n) for n in range(own))
    return sum(1 - at_most**ranks for at_most in itertools.accumulate(chances))


def _step(gpu: Gpu, spec: ModelSpec, own: Footprint, ranks: int) -> StepFit:
    """It reads weights or multiplies by them, whichever is slower, and then reduces and attends.

    Quantised weights are fewer bytes to read, but they are multiplied in 16 bits.
    """
    bytes_per_ms, flops_per_ms = _MEMORY_SHARE * gpu.memory_gb_per_s * 1e6, gpu.tflops * 1e9
    weight_ms = 2 / (_MULTIPLY_SHARE * flops_per_ms)  # for one token
    read_ms = (own.dense_bytes + own.table * own.table_bytes) / bytes_per_ms
    dense_ms = (own.dense + own.routers + own.table) * weight_ms
    moe = spec.mixture
    experts_ms = moe.per_token / ranks * own.expert * weight_ms if moe else 0
    # In an all-reduce, each rank sends the others' parts of the 16-bit hidden state twice.
    reduces = 2 * spec.layers if ranks > 1 else 0
    sent_bytes = 4 * spec.hidden_size * (1 - 1 / ranks)
    reduce_ms = reduces * sent_bytes / (_REDUCE_SHARE * gpu.reduce_gb_per_s * 1e6)

    def step_ms(tokens: int) -> float:
        total_ms = _STEP_MS + max(read_ms, tokens * dense_ms)
        if moe:
            touched_bytes = busiest_experts(moe, ranks, tokens) * own.expert * own.weight_bytes
            total_ms += max(touched_bytes / bytes_per_ms, tokens * experts_ms)
        return total_ms + reduces * _REDUCE_MS + tokens * reduce_ms

    bends = [2**power for power in range(_MOST_TOKENS.bit_length())] if moe else []
    sizes = sorted({1, math.ceil(read_ms / dense_ms), _MOST_TOKENS, *bends})
    pair_flops = 4 * spec.layers * spec.heads // ranks * spec.head_dim
    return StepFit(
        ms_by_tokens={size: step_ms(size) for size in sizes},
        ms_per_attended_token=own.token_bytes / bytes_per_ms,
        prompt_share=1 - own.table * weight_ms / (dense_ms + experts_ms + reduce_ms),
        ms_per_prompt_pair=pair_flops / (_ATTENTION_SHARE * flops_per_ms),
    )


def _remedies(gpu: Gpu, spec: ModelSpec, config: Config) -> list[str]:
    """The fewest GPUs for the weights as they are, and for each smaller kind of them."""
    kinds = {"": spec.quantisation}
    if not spec.quantisation:
        kinds["--quantization int8 with "] = INT8_AT_LOAD
    if not spec.quantisation or spec.quantisation.bits > _INT4.bits:
        kinds["an int4 checkpoint with "] = _INT4
    remedies = []
    least_tokens = (config.kv_blocks or config.min_kv_blocks) * config.block_size
    for name, quantisation in kinds.items():
        model = dataclasses.replace(spec, quantisation=quantisation)
        for ranks in model.rank_counts:
            tokens = _pool_tokens(gpu, _footprint(model, config, ranks), config)
            if tokens >= least_tokens:
                size = f"a tensor-parallel size of {ranks} (a pool of {tokens:,} tokens)"
                remedies.append(name + size)
                break
    return remedies


def _footprint(spec: ModelSpec, config: Config, ranks: int) -> Footprint:
    return Footprint.of(spec, ranks, 2, config.kv_cache_dtype != "auto")


def _pool_tokens(gpu: Gpu, own: Footprint, config: Config) -> int:
    return int(_usable_bytes(gpu, config) - own.first_rank_bytes) // own.token_bytes


def _usable_bytes(gpu: Gpu, config: Config) -> float:
    return (gpu.memory_gib * config.gpu_memory_utilization - _WORKSPACE_GIB) * 2**30


def windowed_layers(spec: ModelSpec) -> int:
    return sum(spec.window(layer) is not None for layer in range(spec.layers))


def within_windows(
    hardware: Hardware, spec: ModelSpec, lengths: Sequence[tuple[int, int]]
) -> Hardware:
    """An estimate's costs with sliding windows, for requests of those prompt and output tokens.

    A step's cost is linear in its context, so each price shrinks by the share of those requests'
    context that lies outside the windows, as it does in a worker's own fit.
    """
    window = spec.sliding_window
    if not (hardware.is_estimate and window):
        return hardware

    def share(spans: Sequence[tuple[int, int]]) -> float:
        whole = sum(end**2 - start**2 for start, end in spans)
        outside = sum(max(e - window, 0) ** 2 - max(s - window, 0) ** 2 for s, e in spans)
        return 1 - windowed_layers(spec) / spec.layers * outside / whole

    step = hardware.step
    prompts, answers = [(0, p) for p, _ in lengths], [(p, p + output) for p, output in lengths]
    prices = {
        "ms_per_prompt_pair": step.ms_per_prompt_pair * share(prompts),
        "ms_per_attended_token": step.ms_per_attended_token * share(answers),
    }
    return hardware.model_copy(update={"step": step.model_copy(update=prices)})
