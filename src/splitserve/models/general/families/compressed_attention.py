"""DeepSeek-V4's attention: a short window, and one compressed row for each run of earlier tokens.

Ranks split the heads. Each computes and keeps the one KV head, and runs the compressors whole.
"""

import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from splitserve.engine.ranks import Ranks
from splitserve.models.cache_plan import AttentionCache, CompressedCache, LayerCache
from splitserve.models.general.families.rotation import Rotation
from splitserve.models.general.mixer import Cut, Mixer, columns, rows
from splitserve.models.general.step import CacheStep

Tables = tuple[Tensor, Tensor]  # a cosine and a sine, [1, tokens, dim], each angle twice in a row


class Compressor:
    """Makes a row from each run of tokens. Until a run ends, its inputs wait in a window.

    If runs overlap, a row also draws on the run before, through projections of its own.
    """

    def __init__(self, module: Any, name: str, overlaps: bool) -> None:
        self.module, self.name, self.overlaps = module, name, overlaps
        self.ratio, width = module.compress_rate, module.head_dim
        runs = 1 + overlaps
        self.caches: dict[str, LayerCache] = {
            name: CompressedCache(width=width, ratio=self.ratio),
            f"{name}.inputs": AttentionCache(
                heads=1, key_dim=runs * width, value_dim=runs * width, window=runs * self.ratio
            ),
        }

    def compress(self, step: CacheStep, hidden: Tensor) -> Tensor:
        """[runs that end in this step, head_dim]."""
        module, ratio = self.module, self.ratio
        inputs = hidden.to(module.kv_proj.weight.dtype)
        ends, values, gates = step.recall(
            f"{self.name}.inputs", module.kv_proj(inputs), module.gate_proj(inputs), ratio
        )
        starts = ends + 1 - ratio
        gates = gates.float() + module.position_bias.repeat(1 + self.overlaps, 1)
        if self.overlaps:
            width = module.head_dim
            values, gates = (
                torch.cat([both[:, :ratio, :width], both[:, ratio:, width:]], 1)
                for both in (values, gates)
            )
            gates[:, :ratio].masked_fill_(starts[:, None, None] == 0, -math.inf)
        mixed = module.kv_norm((values.float() * gates.softmax(1)).sum(1))
        tables = module.rotary_emb(mixed, position_ids=starts[None], layer_type="compress")
        return _rotate_end(mixed[:, None], tables)[:, 0].to(hidden.dtype)


class CompressedAttention(Mixer):
    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        self.cache = AttentionCache(
            heads=1, key_dim=module.head_dim, value_dim=0, window=module.sliding_window
        )
        self.plain = ("o_a_proj",)  # it multiplies group by group
        self.compressor: Compressor | None = None
        self.indexer: Compressor | None = None
        if module.compressor:
            indexer = module.compressor.indexer
            self.compressor = self._add(module.compressor, "compressor", bool(indexer))
            if indexer:
                self.indexer = self._add(indexer, "compressor.indexer", overlaps=True)

    def divides(self, ranks: int) -> bool:
        return bool(self.module.o_a_proj.n_groups % ranks == 0)

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        module, heads = self.module, self.module.num_heads
        outputs = ranks.share(module.o_a_proj.out_features)
        module.num_heads = module.num_key_value_groups = heads // ranks.count
        module.o_a_proj.n_groups //= ranks.count
        # Its own `forward` reads the number of groups from a configuration.
        module.config = SimpleNamespace(
            o_groups=module.o_a_proj.n_groups, _attn_implementation="eager"
        )
        return {
            "q_b_proj.weight": rows(ranks.share(heads, module.head_dim)),
            "sinks": rows(ranks.share(heads)),
            "o_a_proj.weight": rows(outputs),
            "o_b_proj.weight": columns(outputs),
        }

    def forward(
        self,
        step: CacheStep,
        hidden_states: Tensor,
        position_embeddings: dict[str, Tables],
        **_: Any,
    ) -> tuple[Tensor, None]:
        module, hidden = self.module, hidden_states[0]
        cos, sin = tables = position_embeddings[module.rope_layer_type]
        compressed_query = module.q_a_norm(module.q_a_proj(hidden))
        query = module.q_b_proj(compressed_query).unflatten(-1, (module.num_heads, -1))
        query = _rotate_end(module.q_b_norm(query), tables)
        key = _rotate_end(module.kv_norm(module.kv_proj(hidden))[:, None], tables)[:, 0]

        earlier = selected = None
        if self.compressor:
            earlier = self.compressor.name, self.compressor.compress(step, hidden)
        if self.indexer:
            selected = _select(step, self.indexer, hidden, compressed_query, tables)
        values = step.attend_compressed(
            self.name, query, key, module.scaling, module.sinks, earlier, selected
        )
        values = _rotate_end(values, (cos, -sin))  # values are keys, so they came out rotated
        groups = values.reshape(len(hidden), module.o_a_proj.n_groups, -1)
        return module.o_b_proj(module.o_a_proj(groups).flatten(1))[None], None

    def _add(self, module: Any, path: str, overlaps: bool) -> Compressor:
        compressor = Compressor(module, f"{self.name}.{path}", overlaps)
        self.inner_caches = {**self.inner_caches, **compressor.caches}
        self.plain += (f"{path}.kv_proj", f"{path}.gate_proj")  # they may be float32
        return compressor


def _select(
    step: CacheStep, indexer: Compressor, hidden: Tensor, compressed_query: Tensor, tables: Tables
) -> Tensor:
    module = indexer.module
    query = module.q_b_proj(compressed_query).unflatten(-1, (module.num_heads, -1))
    # transformers also scales every score by one positive factor, which changes no pick.
    weights = module.scorer.weights_proj(hidden).float()
    keys = indexer.compress(step, hidden)
    query = _rotate_end(query, tables)
    return step.select_compressed(indexer.name, query, keys, weights, module.index_topk)


def _rotate_end(values: Tensor, tables: Tables) -> Tensor:
    """Of [tokens, heads, dim], the last values of each head."""
    rotation = Rotation(*(table[0, :, None, ::2] for table in tables))
    start = values.shape[-1] - tables[0].shape[-1]
    rotated = rotation.apply(values[..., start:], is_interleaved=True)
    return torch.cat([values[..., :start], rotated], -1)
