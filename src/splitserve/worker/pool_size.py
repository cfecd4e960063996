"""How many blocks a worker's KV pool gets."""

from splitserve.config import Config
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.errors import StartupError
from splitserve.engine.runner import RunnerOptions


def pool_blocks(
    config: Config, layout: CacheLayout, options: RunnerOptions, affordable: int, device: str
) -> int:
    """A pool of `kv_blocks` holds a sequence of so many blocks, with its windows and its state."""

    def room_for(tokens: int) -> int:
        return layout.peak_blocks(tokens, options.max_num_batched_tokens)

    needed = room_for((config.kv_blocks or config.min_kv_blocks) * config.block_size)
    needed = max(needed, config.kv_blocks or 0)
    if affordable < needed:
        lower = "--kv-blocks" if config.kv_blocks else "--max-model-len"
        raise StartupError(
            f"the KV pool is too small: memory holds {max(affordable, 0):,} blocks, and it needs "
            f"{needed:,}; raise --{'gpu' if device == 'cuda' else 'cpu'}-memory-utilization "
            f"or lower {lower}"
        )
    # Twice what the largest batch can use leaves as much again for the prefix cache.
    longest = max(room_for(options.max_model_len), layout.blocks_for(options.max_model_len))
    return needed if config.kv_blocks else min(affordable, 2 * options.max_num_seqs * longest)
