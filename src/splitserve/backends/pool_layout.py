"""How every back end shapes a block of the pool."""

from splitserve.engine.runner import RunnerOptions
from splitserve.models.cache_plan import KV_SCALE_BYTES
from splitserve.models.spec import ModelSpec


def block_shape(spec: ModelSpec, options: RunnerOptions) -> tuple[int, ...]:
    """Of this rank's share. In 8 bits the unit is a byte, and a plane ends in its scales."""
    width = spec.head_dim + KV_SCALE_BYTES if options.has_8_bit_kv else spec.head_dim
    return spec.per_rank(options.ranks.count).kv_heads, spec.layers, 2, options.block_size, width
