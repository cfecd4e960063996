"""The settings of the model, and of the engine that runs it in each worker."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from splitserve.config.fields import WHOLE, Amount, Positive, Settings, Trait, setting

SpecMethod = Literal["none", "ngram", "draft_model"]
Drafts = Annotated[int, Field(ge=1, le=32), WHOLE]
Fraction = Annotated[float, Field(gt=0, le=1)]


class ModelSettings(Settings):
    """Model"""

    model: str = setting(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A hub name or a folder. A model that is whole in the hub's cache is used without asking "
        "the hub.",
        Trait.WORKER,
        Trait.NAME,
    )
    revision: str | None = setting(
        None, "The hub branch, tag or commit. Default: `main`.", Trait.WORKER, Trait.NAME
    )
    served_model_name: str | None = setting(
        None, "The name that clients use for the model. Default: `model`.", Trait.NAME
    )


class EngineSettings(Settings):
    """Engine"""

    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "Where the model runs. `auto` is a GPU if there is one.", Trait.WORKER
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto",
        "The type of weights and KV that are not quantised. `auto` is the checkpoint's. With "
        "`float32`, greedy tokens equal those of `transformers`.",
        Trait.WORKER,
    )
    quantization: Literal["none", "int8"] = setting(
        "none",
        "Rounds a plain checkpoint's weights as it loads. A quantised checkpoint needs no setting.",
        Trait.WORKER,
    )
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = setting(
        "auto",
        "Keeps KV in 8 bits: `fp8` on a GPU, `int8` on the CPU. `auto` is `dtype`.",
        Trait.WORKER,
    )
    tensor_parallel_size: Positive = setting(
        1,
        "The ranks of each worker. Each has a GPU, or a share of the worker's cores.",
        Trait.WORKER,
    )
    prefill_tensor_parallel_size: Positive | None = setting(
        None, "The ranks of each prefill worker. Default: `tensor_parallel_size`.", Trait.WORKER
    )
    decode_tensor_parallel_size: Positive | None = setting(
        None, "The ranks of each decode worker. Default: `tensor_parallel_size`.", Trait.WORKER
    )
    block_size: Annotated[int, WHOLE] = setting(
        16, "Tokens in a KV block: a power of two up to 256.", Trait.WORKER
    )
    kv_blocks: Positive | None = setting(
        None, "Blocks in each worker's KV pool. Default: from free memory.", Trait.WORKER
    )
    max_model_len: Annotated[int, Field(ge=2), WHOLE] | None = setting(
        None,
        "The most prompt and output tokens in a request. If it is set, a KV pool that is too small "
        "is an error. If not, it is lowered to what the pool holds, with a warning. "
        "Default: the model's limit.",
        Trait.WORKER,
    )
    max_num_seqs: Positive | None = setting(
        None, "The most sequences in a batch. Default: by role.", Trait.WORKER
    )
    max_num_batched_tokens: Positive | None = setting(
        None,
        "The most tokens in a step, and so the largest prefill chunk. Default: by role.",
        Trait.WORKER,
    )
    gpu_memory_utilization: Fraction = setting(
        0.9, "The part of a GPU's memory to use. Workers that share a GPU split it.", Trait.WORKER
    )
    cpu_memory_utilization: Fraction = setting(
        0.25,
        "The part of free memory for KV pools on the CPU. Local workers split it.",
        Trait.WORKER,
    )

    @property
    def min_kv_blocks(self) -> int:
        """The smallest pool in which the longest request fits."""
        return -(-self.max_model_len // self.block_size) if self.max_model_len else 2

    @field_validator("block_size")
    @classmethod
    def _power_of_two(cls, value: int) -> int:
        if not 1 <= value <= 256 or value & (value - 1):
            raise ValueError("must be a power of two from 1 to 256")
        return value


class CacheSettings(Settings):
    """Cache tiers

    Blocks that a worker evicts from its KV pool can be kept in host memory and on disk.
    """

    kv_offloading_size: Annotated[float, Field(ge=0)] = setting(
        0.0, "GiB of host memory for each worker's evicted blocks.", Trait.WORKER
    )
    kv_disk_path: str | None = setting(
        None, "A local folder for evicted blocks. Workers can share it.", Trait.WORKER
    )
    kv_disk_size: Amount = setting(16.0, "GiB of that folder for each worker.", Trait.WORKER)


class SpeculationSettings(Settings):
    """Speculative decoding"""

    spec_method: SpecMethod | None = setting(
        None,
        "How tokens are drafted. Default: `none`, or `draft_model` if `spec_model` is set.",
        Trait.WORKER,
    )
    spec_model: str | None = setting(
        None, "The draft model: a hub name or a folder.", Trait.WORKER, Trait.NAME
    )
    spec_tokens: Drafts = setting(
        8,
        "The most tokens drafted for a sequence in a step. The worker picks how many.",
        Trait.WORKER,
    )
