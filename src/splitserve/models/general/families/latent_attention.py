"""Multi-head latent attention, and the indexer that makes it sparse.

Ranks split the heads. Each computes and keeps the whole latent, and runs the whole indexer.
"""

from typing import Any

import torch
from torch import Tensor

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import Ranks
from splitserve.models.cache_plan import LatentCache
from splitserve.models.general.families.rotation import Embeddings, Rotation
from splitserve.models.general.mixer import Cut, Mixer, columns, rows
from splitserve.models.general.step import CacheStep
from splitserve.models.rope_config import TRAINED


class LatentAttention(Mixer):
    """DeepSeek-V2 and V3, Kimi-K2, GLM-4.7-Flash, and Kimi-Linear, which has no RoPE."""

    plain: tuple[str, ...] = ("kv_b_proj",)  # absorbed head by head, so it is never called

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        if module.num_key_value_groups != 1:
            raise StartupError("its latent attention has fewer num_key_value_heads than heads")
        self.indexer = getattr(module, "indexer", None)
        self.cache = LatentCache(
            latent_dim=module.kv_lora_rank,
            rope_dim=module.qk_rope_head_dim,
            index_dim=self.indexer.head_dim if self.indexer else 0,
        )

    @property
    def is_interleaved(self) -> bool:
        return True

    def divides(self, ranks: int) -> bool:
        return bool(self.module.num_heads % ranks == 0)

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        module, heads = self.module, self.module.num_heads
        module.num_heads = heads // ranks.count
        query = "q_proj" if module.q_lora_rank is None else "q_b_proj"
        key_and_value = module.qk_nope_head_dim + module.v_head_dim
        return {
            f"{query}.weight": rows(ranks.share(heads, module.qk_head_dim)),
            "kv_b_proj.weight": rows(ranks.share(heads, key_and_value)),
            "o_proj.weight": columns(ranks.share(heads, module.v_head_dim)),
        }

    def forward(
        self,
        step: CacheStep,
        hidden_states: Tensor,
        position_embeddings: Embeddings | None = None,
        **_: Any,
    ) -> Any:
        hidden = hidden_states[0]
        rotation = None if position_embeddings is None else Rotation.of(position_embeddings)
        return self._attend(step, hidden, self._compress_query(hidden), rotation), None

    def _compress_query(self, hidden: Tensor) -> Tensor:
        if self.module.q_lora_rank is None:
            return hidden
        compressed: Tensor = self.module.q_a_layernorm(self.module.q_a_proj(hidden))
        return compressed

    def _scale_query(self, query: Tensor, positions: Tensor) -> Tensor:
        return query

    def _attend(
        self,
        step: CacheStep,
        hidden: Tensor,
        compressed_query: Tensor,
        rotation: Rotation | None,
        selected: Tensor | None = None,
    ) -> Tensor:
        module = self.module
        nope_dim, rope_dim = module.qk_nope_head_dim, module.qk_rope_head_dim
        project_query = module.q_proj if module.q_lora_rank is None else module.q_b_proj
        query = project_query(compressed_query).unflatten(-1, (module.num_heads, -1))
        latent, key = module.kv_a_proj_with_mqa(hidden).split([module.kv_lora_rank, rope_dim], -1)
        if rotation is not None:
            rotated = rotation.apply(query[..., nope_dim:], self.is_interleaved)
            query = torch.cat([query[..., :nope_dim], rotated], -1)
            key = rotation.apply(key[:, None], self.is_interleaved)[:, 0]
        query = self._scale_query(query, step.positions)
        latent = torch.cat([module.kv_a_layernorm(latent), key], -1)

        up = module.kv_b_proj.weight.unflatten(0, (module.num_heads, -1))
        key_up, value_up = up[:, :nope_dim], up[:, nope_dim:]
        values = step.attend_latent(
            self.name, query, latent, key_up, value_up, module.scaling, selected
        )
        outputs: Tensor = module.o_proj(values.flatten(1))
        return outputs[None]


class DeepseekV3Attention(LatentAttention):
    """Its configuration says how RoPE pairs the values."""

    @property
    def is_interleaved(self) -> bool:
        return bool(self.module.config.rope_interleave)


class Mistral4Attention(DeepseekV3Attention):
    """Its queries grow with each trained length that their position has passed."""

    def _scale_query(self, query: Tensor, positions: Tensor) -> Tensor:
        rope = self.module.config.rope_parameters
        growth = rope["llama_4_scaling_beta"] * (positions // rope[TRAINED]).log1p()
        scaled: Tensor = query * (1 + growth).to(query.dtype)[:, None, None]
        return scaled


class SparseAttention(LatentAttention):
    """DeepSeek-V3.2: each token sees only the tokens that the layer's indexer picks for it."""

    is_index_interleaved = False

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        stated = getattr(module.config, "indexer_rope_interleave", self.is_index_interleaved)
        if stated != self.is_index_interleaved:
            raise StartupError(f"indexer_rope_interleave is {stated}, which transformers ignores")
        if self.indexer:
            self.plain += ("indexer.weights_proj",)  # it may be float32 in a 16-bit model

    def forward(
        self,
        step: CacheStep,
        hidden_states: Tensor,
        position_embeddings: Embeddings | None = None,
        **_: Any,
    ) -> Any:
        outputs, _selected = self._attend_sparsely(step, hidden_states[0], position_embeddings)
        return outputs, None

    def _attend_sparsely(
        self,
        step: CacheStep,
        hidden: Tensor,
        embeddings: Embeddings | None,
        selected: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        assert embeddings is not None
        rotation, compressed_query = Rotation.of(embeddings), self._compress_query(hidden)
        if selected is None:
            selected = self._select(step, hidden, compressed_query, rotation)
        return self._attend(step, hidden, compressed_query, rotation, selected), selected

    def _select(
        self, step: CacheStep, hidden: Tensor, compressed_query: Tensor, rotation: Rotation
    ) -> Tensor:
        indexer = self.module.indexer
        query = indexer.wq_b(compressed_query).unflatten(-1, (indexer.n_heads, -1))
        query = rotation.apply(query, self.is_index_interleaved)
        key = indexer.k_norm(indexer.wk(hidden))
        key = rotation.apply(key[:, None], self.is_index_interleaved)[:, 0]
        # transformers also scales every score by one positive factor, which changes no pick.
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
        return step.select(self.name, query, key, weights, indexer.index_topk)


class SharedSparseAttention(SparseAttention):
    """GLM-5: a layer without an indexer uses the picks of the layer before it."""

    is_index_interleaved = True

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        if not self.indexer and module.layer_idx == 0:
            raise StartupError("indexer_types begins with `shared`, so there is nothing to share")

    def forward(
        self,
        step: CacheStep,
        hidden_states: Tensor,
        position_embeddings: Embeddings | None = None,
        prev_topk_indices: Tensor | None = None,
        **_: Any,
    ) -> Any:
        shared = None if self.indexer else prev_topk_indices
        outputs, selected = self._attend_sparsely(
            step, hidden_states[0], position_embeddings, shared
        )
        return outputs, None, selected
