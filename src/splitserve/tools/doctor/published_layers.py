"""The attention layers of published models that take the general path."""

from typing import NamedTuple

from splitserve.models.cache_plan import AttentionCache, LatentCache


class Layer(NamedTuple):
    heads: int
    cache: AttentionCache | LatentCache
    has_sinks: bool = False
    softcap: float | None = None
    index_heads: int = 0
    top_k: int = 0  # the positions that its indexer selects

    def with_fewest_heads(self) -> "Layer":
        kv_heads = self.cache.heads if isinstance(self.cache, AttentionCache) else 1
        return self._replace(heads=kv_heads)


_LATENT = LatentCache(latent_dim=512, rope_dim=64)
_INDEXED = LatentCache(latent_dim=512, rope_dim=64, index_dim=128)
LAYERS = {
    "DeepSeek-V3 latent": Layer(128, _LATENT),
    "DeepSeek-V3 latent, 1 of 8 ranks": Layer(16, _LATENT),
    "DeepSeek-V3.2 sparse": Layer(128, _INDEXED, index_heads=64, top_k=2048),
    "gpt-oss sinks": Layer(64, AttentionCache(heads=8, key_dim=64, value_dim=64), has_sinks=True),
    "gpt-oss window and sinks": Layer(
        64, AttentionCache(heads=8, key_dim=64, value_dim=64, window=128), has_sinks=True
    ),
    "Gemma 2 soft cap": Layer(
        32, AttentionCache(heads=16, key_dim=128, value_dim=128, window=4096), softcap=50.0
    ),
    "Gemma 4 window": Layer(16, AttentionCache(heads=8, key_dim=256, value_dim=256, window=1024)),
    "Gemma 4 full": Layer(16, AttentionCache(heads=2, key_dim=512, value_dim=512)),
    "Qwen3.5 full": Layer(32, AttentionCache(heads=2, key_dim=256, value_dim=256)),
    "Llama 4 chunks": Layer(
        40, AttentionCache(heads=8, key_dim=128, value_dim=128, window=8192, is_chunked=True)
    ),
    "MiMo-V2 narrow values": Layer(64, AttentionCache(heads=4, key_dim=192, value_dim=128)),
}
