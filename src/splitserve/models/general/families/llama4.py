"""Llama 4's attention and experts.

transformers takes the attention's temperature from a token's row, which in a packed batch is not
its position, and it runs every expert on every token.
"""

from typing import Any

from torch import Tensor

from splitserve.engine.ranks import Ranks
from splitserve.models.cache_plan import AttentionCache
from splitserve.models.general.experts import Experts
from splitserve.models.general.families.rotation import Rotation
from splitserve.models.general.mixer import Cut, Mixer, columns, rows
from splitserve.models.general.step import CacheStep


class Llama4Attention(Mixer):
    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        is_chunked = module.config.layer_types[module.layer_idx] == "chunked_attention"
        self.cache = AttentionCache(
            heads=module.num_key_value_heads,
            key_dim=module.head_dim,
            value_dim=module.head_dim,
            window=module.config.attention_chunk_size if is_chunked else 0,
            is_chunked=is_chunked,
        )

    def divides(self, ranks: int) -> bool:
        heads, kv_heads = self.module.num_attention_heads, self.module.num_key_value_heads
        return bool(heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0))

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        module = self.module
        queries = ranks.share(module.num_attention_heads, module.head_dim)
        keys = ranks.share(module.num_key_value_heads, module.head_dim)
        module.num_attention_heads //= ranks.count
        module.num_key_value_heads = max(module.num_key_value_heads // ranks.count, 1)
        module.num_key_value_groups = module.num_attention_heads // module.num_key_value_heads
        return {
            "q_proj.weight": rows(queries),
            "k_proj.weight": rows(keys),
            "v_proj.weight": rows(keys),
            "o_proj.weight": columns(queries),
        }

    def forward(
        self, step: CacheStep, hidden_states: Tensor, position_embeddings: Tensor, **_: Any
    ) -> tuple[Tensor, None]:
        module = self.module
        query, key, value = (
            projection(hidden_states[0]).unflatten(-1, (-1, module.head_dim))
            for projection in (module.q_proj, module.k_proj, module.v_proj)
        )
        if module.use_rope:
            rotation = Rotation.of(position_embeddings)
            query = rotation.apply(query, is_interleaved=True)
            key = rotation.apply(key, is_interleaved=True)
            if module.config.use_qk_norm:
                query, key = module.qk_norm(query), module.qk_norm(key)
        elif module.attn_temperature_tuning:
            floors = (step.positions + 1) // module.floor_scale
            temperature = 1 + module.attn_scale * floors.float().log1p()
            query = (query * temperature[:, None, None]).to(query.dtype)
        values = step.attend(self.name, query, key, value, module.scaling)
        return module.o_proj(values.flatten(1))[None], None


class Llama4Moe(Mixer):
    plain = ("router",)

    def __init__(self, module: Any, name: str) -> None:
        super().__init__(module, name)
        activate, self.width = module.experts.act_fn, module.experts.expert_dim
        module.experts = Experts(
            module.num_experts,
            module.hidden_dim,
            self.width,
            lambda gate, up: activate(gate) * up,
            scales_inputs=True,
        )

    def divides(self, ranks: int) -> bool:
        return bool(self.width % ranks == 0)

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        share = ranks.share(self.width)
        return {
            "shared_expert.gate_proj.weight": rows(share),
            "shared_expert.up_proj.weight": rows(share),
            "shared_expert.down_proj.weight": columns(share),
        }

    def forward(self, step: CacheStep, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return self.reference(hidden_states)

    def reference(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        module, hidden = self.module, hidden_states.flatten(0, -2)
        shares, logits = module.router(hidden)
        picks = logits.topk(module.top_k).indices
        routed = module.experts(hidden, picks, shares.gather(1, picks))
        return module.shared_expert(hidden) + routed, logits
