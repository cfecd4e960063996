"""Made-up models and batches, so that nothing has to be downloaded."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from splitserve.backends.reference import ReferenceStep
from splitserve.engine.batch import NO_BLOCK, Batch, Edits, SamplingBatch
from splitserve.engine.runner import RunnerOptions
from splitserve.engine.sequence import SampleFault
from splitserve.models.kernels import Expert
from splitserve.models.quantisation import Quantisation
from splitserve.models.quantised import Quantised, Weight
from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec, MoeConfig

LLAMA_8B = ModelSpec(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    norm_eps=1e-5,
    max_positions=131_072,
    rope={"rope_type": "default", "rope_theta": 5e5},  # scaling it would need transformers
)
QWEN3_30B_A3B = dataclasses.replace(
    LLAMA_8B,
    vocab_size=151_936,
    hidden_size=2048,
    layers=48,
    kv_heads=4,
    qk_norm=True,
    mixture=MoeConfig(experts=128, per_token=8, width=768),
)


def small_spec(**changes: Any) -> ModelSpec:
    changes = {
        "layers": 2,
        "vocab_size": 259,
        "hidden_size": 72,
        "intermediate_size": 1100,
    } | changes
    return dataclasses.replace(LLAMA_8B, **changes)


def server_options(dtype: torch.dtype, block_size: int = 16, **changes: Any) -> RunnerOptions:
    options = RunnerOptions(
        dtype=dtype,
        block_size=block_size,
        max_model_len=131_072,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
    )
    return dataclasses.replace(options, **changes)


class Form(NamedTuple):
    """How made-up matrices are quantised."""

    format: str  # "int8", "fp8" or "int4"
    group: int | None = 128  # None is a whole row
    is_reordered: bool = False

    @property
    def weight_bytes(self) -> float:
        bits = 4 if self.format == "int4" else 8
        return Quantisation(method=self.format, bits=bits, group=self.group).weight_bytes

    def __str__(self) -> str:
        groups = f"groups of {self.group}" if self.group else "whole rows"
        if self.is_reordered:
            groups = f"reordered {groups}"
        return f"{self.format} in {groups}"


@dataclasses.dataclass(frozen=True)
class RandomWeights:
    """The same values for the same name, scaled so that activations stay near 1."""

    device: torch.device
    dtype: torch.dtype
    form: Form | None = None  # of every matrix but the routers

    def __call__(self, name: str, *shape: int) -> Weight:
        if self.form and len(shape) == 2 and not name.endswith(".gate.weight"):
            return self._quantised(self.form, name, *shape)
        return self.plain(name, *shape)

    def plain(self, name: str, *shape: int) -> torch.Tensor:
        mean, deviation = (1.0, 0.2) if len(shape) == 1 else (0.0, shape[1] ** -0.5)
        weight = torch.empty(shape, dtype=self.dtype, device=self.device)
        return weight.normal_(mean, deviation, generator=self._generator(name))

    def expert(self, number: int, width: int, hidden_size: int) -> Expert:
        gate, up = (
            self(f"experts.{number}.{name}.weight", width, hidden_size)
            for name in ("gate_proj", "up_proj")
        )
        return Expert(gate, up, self(f"experts.{number}.down_proj.weight", hidden_size, width))

    def _quantised(self, form: Form, name: str, outputs: int, inputs: int) -> Quantised:
        """Every value that the format has is as likely as any other."""
        generator, group = self._generator(name), form.group or inputs

        def below(limit: int, columns: int) -> torch.Tensor:
            numbers = torch.empty(outputs, columns, dtype=torch.uint8, device=self.device)
            return numbers.random_(limit, generator=generator)

        groups, zeros, order = -(-inputs // group), None, None
        if form.format == "int4":
            values, zeros, deviation = below(16, inputs), below(16, groups), 6.5
        elif form.format == "int8":
            values, deviation = below(256, inputs).view(torch.int8), 74
        else:  # a magnitude of 127 is NaN
            bits = below(127, inputs) | below(2, inputs) << 7
            values, deviation = bits.view(torch.float8_e4m3fn), 100
        scales = (below(256, groups) / 256 + 0.5) / (deviation * inputs**0.5)
        # As in checkpoints: no expert or embedding has an order, and equal inputs have one.
        if form.is_reordered and not any(part in name for part in ("experts", "embed")):
            generator = self._generator(name.rsplit(".", 2)[0])
            order = torch.randperm(inputs, generator=generator, device=self.device).int()
        return Quantised(values, scales, group, zeros, order)

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))


def edited_sampling(sampling: SamplingBatch, logits: torch.Tensor) -> SamplingBatch:
    """Rows with each mix of penalties, shifts, a mask and a score, all among the best logits."""
    (samples, vocab_size), random = logits.shape, np.random.default_rng(0)
    rows, best = np.arange(samples, dtype=np.int32), logits.topk(4).indices.int().numpy()
    best[:, 3] = logits.argmin(1).numpy()

    def edits(chosen: np.ndarray, values: list[float]) -> Edits:
        starts = np.cumsum([0, *chosen * len(values)], dtype=np.int32)
        return Edits(starts, best[chosen].ravel(), np.tile(np.array(values, "f"), chosen.sum()))

    masked, scored = rows[rows % 3 == 0], rows[rows % 5 < 3]
    masks = random.integers(-(2**31), 2**31, (len(masked), -(-vocab_size // 32)), np.int32)
    return sampling._replace(
        penalties=edits(rows % 2 == 0, [1.5, 0.8, 1.1, 3]),
        shifts=edits(rows % 4 < 2, [-np.inf, 0.5, -2, 20]),
        masked=masked,
        masks=masks,
        scored=np.stack([scored, scored % 3 - 1, scored % 7], axis=1),
    )


def faulty_rows(vocab_size: int) -> tuple[torch.Tensor, SamplingBatch, dict[int, SampleFault]]:
    """Each kind of bad row beside sound ones, greedy and sampled, and the faults to be found."""
    logits = torch.randn(8, vocab_size, generator=torch.Generator().manual_seed(0))
    logits[1, 1:] = -np.inf  # sound, like the first
    logits[2], logits[3], logits[4, -1], logits[5, 1] = np.nan, -np.inf, np.nan, np.inf
    logits[6, 0] = np.nan  # which its mask hides
    masks = np.zeros((2, -(-vocab_size // 32)), np.int32)  # the last row's allows nothing
    masks[0, 0] = 2
    rows = np.arange(16, dtype=np.int32)
    sampling = SamplingBatch(
        temperatures=(rows >= 8).astype(np.float32),
        top_ks=rows,
        top_ps=np.full(16, 0.5, np.float32),
        min_ps=np.full(16, 0.1, np.float32),
        noise_keys=rows.astype(np.int64),
        masked=rows[rows % 8 >= 6],
        masks=np.tile(masks, (2, 1)),
        scored=np.stack([rows, rows % 2 - 1, rows % 3], axis=1),
    )
    kinds = dict.fromkeys(range(2, 7), SampleFault.BAD_LOGITS) | {7: SampleFault.ALL_BANNED}
    return logits.repeat(2, 1), sampling, kinds | {row + 8: kinds[row] for row in kinds}


def scattered_batch(
    sequences: Sequence[tuple[int, int]], block_size: int, first_block: int = 0
) -> Batch:
    """A batch of (new tokens, context length) pairs, in shuffled blocks."""
    random = np.random.default_rng(0)
    counts, lengths = np.array(sequences, np.int32).T
    query_starts = np.cumsum([0, *counts], dtype=np.int32)
    table_starts = np.cumsum([0, *-(-lengths // block_size)], dtype=np.int32)
    tables = random.permutation(int(table_starts[-1])) + first_block
    positions = np.concatenate([np.arange(end - count, end) for count, end in sequences])
    blocks = tables[np.repeat(table_starts[:-1], counts) + positions // block_size]
    return Batch(
        token_ids=random.integers(0, 256, len(positions), np.int32),
        positions=positions.astype(np.int32),
        slots=blocks * block_size + positions % block_size,
        query_starts=query_starts,
        context_lens=lengths,
        table_starts=table_starts,
        block_tables=tables.astype(np.int32),
        sample_rows=query_starts[1:] - 1,
    )


def without_freed_blocks(batch: Batch, block_size: int, window: int | None) -> Batch:
    """With NO_BLOCK for each block that lies before the window of its sequence's first token."""
    if not window:
        return batch
    tables = batch.block_tables.copy()
    freed = np.maximum(batch.positions[batch.query_starts[:-1]] - window + 1, 0) // block_size
    for start, count in zip(batch.table_starts, freed, strict=False):
        tables[start : start + count] = NO_BLOCK
    return dataclasses.replace(batch, block_tables=tables)


def reference_step(
    spec: ModelSpec, batch: Batch, block_size: int, dtype: torch.dtype, device: torch.device
) -> ReferenceStep:
    """Its pool holds random KV for the earlier tokens of each sequence, and NaN elsewhere."""
    blocks = len(batch.block_tables) + 1
    written = np.zeros((blocks, block_size), bool)
    for s, earlier in enumerate(batch.positions[batch.query_starts[:-1]]):
        index, offset = np.divmod(np.arange(earlier), block_size)
        written[batch.block_tables[batch.table_starts[s] + index], offset] = True
    written[NO_BLOCK] = False
    shape = (blocks, spec.kv_heads, spec.layers, 2, block_size, spec.head_dim)
    pool = torch.randn(shape, dtype=dtype, device=device)
    pool.masked_fill_(torch.tensor(~written, device=device)[:, None, None, None, :, None], math.nan)
    rope = rope_table(spec, int(batch.context_lens.max())).to(device)
    return ReferenceStep(batch, pool, rope)
