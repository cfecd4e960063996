"""Runs one operation of a `CacheStep` over whole sequences, in steps that cut them up."""

import random
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from splitserve.backends.made_up import Chunk, blocks_needed, made_up_batch
from splitserve.backends.torch.step import TorchStep
from splitserve.engine.batch import Batch
from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import LayerCache, plan_cache

# The tokens that each sequence brings to each step: prompts, their chunks, drafts and single ones.
MIXED_STEPS = ((70, 9, 1, 9, 0), (1, 1, 1, 150, 0), (3, 3, 1, 1, 21), (1, 1, 30, 1, 1))


class PagedSequences:
    """Sequences in scattered blocks of a pool whose every value is NaN until it is written."""

    def __init__(
        self,
        layers: Mapping[str, LayerCache],
        steps: Sequence[Sequence[int]] = MIXED_STEPS,
        *,
        block_size: int = 4,
        dtype: torch.dtype = torch.float32,
        has_8_bit_kv: bool = False,
        ranks: int = 1,
        spare_blocks: int = 0,
        card=None,
    ) -> None:
        self.card = card
        self.steps, self.lengths = steps, [sum(counts) for counts in zip(*steps, strict=True)]
        self.options = RunnerOptions(
            dtype=dtype,
            has_8_bit_kv=has_8_bit_kv,
            block_size=block_size,
            max_model_len=max(self.lengths),
            max_num_seqs=len(self.lengths),
            max_num_batched_tokens=max(map(sum, steps)),
        )
        self.plan = plan_cache(layers, block_size, self.options.kv_value_bytes, ranks)
        needed = [blocks_needed(self.plan.layout, length) for length in self.lengths]
        total = sum(needed) + spare_blocks
        self.pool = torch.full((total, self.plan.layout.block_bytes), 255, dtype=torch.uint8)
        self.free = random.Random(0).sample(range(total), total)
        self.blocks = [[self.free.pop() for _ in range(count)] for count in needed]

    def random(self, *shape: int) -> list[Tensor]:
        """For each sequence, [tokens, *shape]."""
        return [torch.randn(length, *shape).to(self.options.dtype) for length in self.lengths]

    def step(self, batch: Batch) -> TorchStep:
        return TorchStep(batch, self.plan, self.pool, self.options, self.card)

    def run(self, operation: Callable[..., Tensor], *inputs: list[Tensor]) -> list[Tensor]:
        """Calls `operation(step, *inputs)` for each step, and joins each sequence's outputs."""
        outputs: list[list[Tensor]] = [[] for _ in self.lengths]
        for counts in self.steps:
            starts = {s: sum(map(len, outputs[s])) for s, count in enumerate(counts) if count}
            chunks = [Chunk([0] * counts[s], at, self.blocks[s]) for s, at in starts.items()]
            shares = [
                torch.cat([tensors[s][at : at + counts[s]] for s, at in starts.items()])
                for tensors in inputs
            ]
            output = operation(self.step(made_up_batch(self.plan.layout, chunks)), *shares)
            for s, share in zip(starts, output.split([counts[s] for s in starts]), strict=True):
                outputs[s].append(share)
        return [torch.cat(shares) for shares in outputs]
