"""What attention reads and multiplies on one rank, for each token that a query sees."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from splitserve.models.cache_plan import AttentionCache, CompressedCache, LatentCache, row_bytes
from splitserve.models.description import Described
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.spec import ModelSpec


class AttentionWork(NamedTuple):
    """Of one layer."""

    most_tokens: int  # that a query sees: a window or a top-k. 0 if it sees all.
    read_bytes: float
    stream_flops: float
    prompt_flops: float


def attention_work(spec: Described, value_bytes: int, ranks: int) -> Counter[AttentionWork]:
    """With the number of layers that do each."""
    if isinstance(spec, ModelSpec):
        dims = {"heads": spec.kv_heads, "key_dim": spec.head_dim, "value_dim": spec.head_dim}
        windows = (spec.window(layer) or 0 for layer in range(spec.layers))
        layers = [(spec.heads, AttentionCache(**dims, window=w, is_chunked=False)) for w in windows]
        return Counter(_plain(heads, cache, value_bytes, ranks) for heads, cache in layers)
    work = Counter(_plain(a.heads, a.cache, value_bytes, ranks) for a in spec.attention.values())
    for name, cache in spec.caches.items():
        if isinstance(cache, LatentCache):
            work.update(_latent(spec, cache, value_bytes, ranks))
        elif isinstance(cache, CompressedCache):
            work[_compressed(spec, name, cache, value_bytes, ranks)] += 1
        elif isinstance(cache, AttentionCache) and name not in spec.attention:
            is_attended = not name.endswith(".inputs")  # a compressor's are pooled, not attended
            work[_plain(spec.heads * is_attended, cache, value_bytes, ranks)] += 1
    return work


def _plain(heads: int, cache: AttentionCache, value_bytes: int, ranks: int) -> AttentionWork:
    head_bytes = row_bytes(cache.key_dim, value_bytes) + row_bytes(cache.value_dim, value_bytes)
    flops = 2 * heads / ranks * (cache.key_dim + cache.value_dim)
    most_tokens = -(-cache.window // 2) if cache.is_chunked else cache.window  # on average
    return AttentionWork(most_tokens, max(cache.heads // ranks, 1) * head_bytes, flops, flops)


def _latent(
    spec: GeneralSpec, cache: LatentCache, value_bytes: int, ranks: int
) -> Iterator[AttentionWork]:
    """Every rank reads the whole latent. A stream attends in it, and a prompt expands it first."""
    keys = spec.stored.get("text_config") or spec.stored
    heads, top_k = spec.heads / ranks, keys.get("index_topk") or 0
    absorbed = 2 * heads * (2 * cache.latent_dim + cache.rope_dim)
    head_dims = keys.get("qk_nope_head_dim", 128) + cache.rope_dim + keys.get("v_head_dim", 128)
    read_bytes = row_bytes(cache.latent_dim + cache.rope_dim, value_bytes)
    yield AttentionWork(top_k, read_bytes, absorbed, absorbed if top_k else 2 * heads * head_dims)
    if cache.index_dim:  # which scores every token
        flops = 2 * keys.get("index_n_heads", 1) * cache.index_dim
        yield AttentionWork(0, row_bytes(cache.index_dim, value_bytes), flops, flops)


def _compressed(
    spec: GeneralSpec, name: str, cache: CompressedCache, value_bytes: int, ranks: int
) -> AttentionWork:
    """DeepSeek-V4's one row for every `ratio` tokens, of which an indexer may pick some."""
    keys = spec.stored.get("text_config") or spec.stored
    flops = 4 * spec.heads / ranks * cache.width / cache.ratio
    if name.endswith(".indexer"):
        flops = 2 * keys.get("index_n_heads", 1) * cache.width / cache.ratio
    top_k = keys.get("index_topk", 0) if f"{name}.indexer" in spec.caches else 0
    read_bytes = row_bytes(cache.width, value_bytes) / cache.ratio
    return AttentionWork(top_k * cache.ratio, read_bytes, flops, flops)
