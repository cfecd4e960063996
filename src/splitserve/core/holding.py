"""How much of a prompt a worker holds, and where."""

from typing import NamedTuple

# Fastest first. A tier's number in the directory is its place here, and each but the first has
# its store in kv_transfer/tiers/NAME_store.py.
TIERS = ("device", "host", "disk")


class Holding(NamedTuple):
    blocks: int  # the prompt's leading blocks, in any tier
    device_blocks: int  # the leading ones of those that need no reload
    tier: int  # the fastest that has the last of `blocks`
