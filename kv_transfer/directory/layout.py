"""How the directory lies in Redis.

A chain is cut into segments at fixed depths, and a worker publishes *runs*: blocks of one segment
that follow each other. A run begins with its segment, or where the worker's chains branch. It is
named by its *stem*, the start of its first block's hash. Each shard has these keys, in one slot:

- For each boot of a worker, an expiring hash from stem to run. A run is a digit for each block's
  fastest tier, and then a tag for each block. This is the truth about the worker.
- `holders`, a hash from stem to boot ids, each between spaces. If they are many it has `CROWD`.
- `crowds`, which then lists them: a sorted set of stem + boot id, in lexical order. A change costs
  several times as much here as in a hash.

The last two are the index. It only suggests whom to ask, so it may keep the runs of a dead worker
until the living have swept them out.

A chain lies in the shard of its first block, so that one script answers a look-up.
"""

import functools
import itertools
from typing import NamedTuple

from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

TTL_S = 15
SEGMENT_BLOCKS = 64
# A collision only misplaces a request: workers compare whole hashes.
STEM_BYTES, TAG_BYTES = 8, 3
CROWD = "*"
_CLUSTER_SHARDS = 12  # each costs every worker a refresh; so many divide among 2, 3, 4 or 6 nodes


class Shard(NamedTuple):
    index_keys: tuple[str, str]  # `holders` and `crowds`
    runs: str  # followed by a boot id


@functools.cache
def shards_of(is_cluster: bool) -> list[Shard]:
    """Their slots are evenly spaced."""
    count = _CLUSTER_SHARDS if is_cluster else 1
    tags = [next(n for n in itertools.count() if _is_in(n, i, count)) for i in range(count)]
    starts = [f"splitserve:v3:{{{tag}}}" for tag in tags]
    return [Shard((f"{each}:holders", f"{each}:crowds"), f"{each}:runs:") for each in starts]


def shard_number(first_hash: bytes, shards: int) -> int:
    return int.from_bytes(first_hash[:4]) % shards


def _is_in(tag: int, part: int, parts: int) -> bool:
    return key_slot(b"%d" % tag) * parts // REDIS_CLUSTER_HASH_SLOTS == part
