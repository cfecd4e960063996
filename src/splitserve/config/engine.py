"""The settings of the model, and of the engine that runs it in each worker."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from splitserve.config.fields import (
    WHOLE,
    Amount,
    Positive,
    Settings,
    Trait,
    from_list_or_commas,
    setting,
)

SpecMethod = Literal["none", "ngram", "draft_model", "mtp", "eagle3", "medusa"]
WITH_SPEC_MODEL = ("draft_model", "eagle3", "medusa")
Drafts = Annotated[int, Field(ge=1, le=32), WHOLE]
Fraction = Annotated[float, Field(gt=0, le=1)]


class ModelSettings(Settings):
    """Model"""

    model: str = setting("HuggingFaceTB/SmolLM2-135M-Instruct", Trait.WORKER, Trait.NAME)
    """A hub name or a folder. A model that is whole in the hub's cache is used without asking the
    hub."""
    revision: str | None = setting(None, Trait.WORKER, Trait.NAME)
    """The hub branch, tag or commit. Default: `main`."""
    served_model_name: str | None = setting(None, Trait.NAME)
    """The name that clients use for the model. Default: `model`."""
    model_aliases: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Other names that clients may use. A flag or variable holds a JSON list, or names with commas
    between them."""

    _read_aliases = field_validator("model_aliases", mode="before")(from_list_or_commas)


class EngineSettings(Settings):
    """Engine"""

    device: Literal["auto", "cpu", "cuda"] = setting("auto", Trait.WORKER)
    """Where the model runs. `auto` is a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = setting("auto", Trait.WORKER)
    """The type of weights and KV that are not quantised. `auto` is the checkpoint's, but a GPU
    serves a float32 checkpoint in bfloat16. With `float32`, greedy tokens equal those of
    `transformers`."""
    model_impl: Literal["auto", "transformers"] = setting("auto", Trait.WORKER)
    """`transformers` serves a model on the general path even if its family has a tuned one."""
    quantization: Literal["none", "int8"] = setting("none", Trait.WORKER)
    """Rounds a plain checkpoint's weights as it loads. A quantised checkpoint needs no setting."""
    kv_cache_dtype: Literal["auto", "fp8", "int8"] = setting("auto", Trait.WORKER)
    """Keeps KV in 8 bits: `fp8` on a GPU, `int8` on the CPU. `auto` is `dtype`."""
    tensor_parallel_size: Positive = setting(1, Trait.WORKER)
    """The ranks of each worker. Each has a GPU, or a share of the worker's cores."""
    prefill_tensor_parallel_size: Positive | None = setting(None, Trait.WORKER)
    """The ranks of each prefill worker. Default: `tensor_parallel_size`."""
    decode_tensor_parallel_size: Positive | None = setting(None, Trait.WORKER)
    """The ranks of each decode worker. Default: `tensor_parallel_size`."""
    block_size: Annotated[int, WHOLE] = setting(16, Trait.WORKER)
    """Tokens in a KV block: a power of two up to 256."""
    kv_blocks: Positive | None = setting(None, Trait.WORKER)
    """Blocks in each worker's KV pool. For a model with windows or recurrent state, the pool also
    has room for those of one sequence of this many blocks, so it may be larger. Default: from free
    memory."""
    max_model_len: Annotated[int, Field(ge=2), WHOLE] | None = setting(None, Trait.WORKER)
    """The most prompt and output tokens in a request. If it is set, a KV pool that is too small is
    an error. If not, it is lowered to what the pool holds, with a warning. Default: the model's
    limit."""
    max_num_seqs: Positive | None = setting(None, Trait.WORKER)
    """The most sequences in a batch. Default: by role."""
    max_num_batched_tokens: Positive | None = setting(None, Trait.WORKER)
    """The most tokens in a step, and so the largest prefill chunk. Default: by role."""
    gpu_memory_utilization: Fraction = setting(0.9, Trait.WORKER)
    """The part of a GPU's memory to use. Workers that share a GPU split it."""
    cpu_memory_utilization: Fraction = setting(0.25, Trait.WORKER)
    """The part of free memory for KV pools on the CPU. Local workers split it."""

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

    kv_offloading_size: Annotated[float, Field(ge=0)] = setting(0.0, Trait.WORKER)
    """GiB of host memory for each worker's evicted blocks."""
    kv_disk_path: str | None = setting(None, Trait.WORKER)
    """A local folder for evicted blocks. Workers can share it."""
    kv_disk_size: Amount = setting(16.0, Trait.WORKER)
    """GiB of that folder for each worker."""
    kv_retention_share: Annotated[float, Field(ge=0, le=1)] = setting(0.75, Trait.WORKER)
    """The part of a worker's pool, and of each tier, in which prefixes may be kept ahead of others
    for a later turn. Tenants share it by their priority."""
    kv_eviction_policy: Literal["cost", "lru"] = setting("cost", Trait.WORKER)
    """Which cached blocks leave first. `lru` is a baseline, which keeps nothing for a later
    turn."""


class SpeculationSettings(Settings):
    """Speculative decoding"""

    spec_method: SpecMethod | None = setting(None, Trait.WORKER)
    """How tokens are drafted. Default: `none`, or `draft_model` if `spec_model` is set."""
    spec_model: str | None = setting(None, Trait.WORKER, Trait.NAME)
    """The draft model, or the EAGLE-3 or Medusa head: a hub name or a folder."""
    spec_tokens: Drafts = setting(8, Trait.WORKER)
    """The most tokens drafted for a sequence in a step. The worker picks how many."""
