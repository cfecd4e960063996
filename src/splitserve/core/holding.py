"""How much of a prompt a worker holds, and where."""

from typing import NamedTuple

# Each tier's number in the directory, fastest tier first. Workers of different releases share the
# directory, so a number never changes: a new tier takes the next digit, wherever it is listed.
# Each but the device has its store in kv_transfer/tiers/NAME_store.py.
TIERS = {"device": 0, "host": 1, "disk": 2}
# In the place of a tier: the worker cannot resume after this block, but may after a later one.
ON_THE_WAY = 9
# A worker may hold back changes of under so many blocks from the directory, for up to so long.
FEW_BLOCKS, FEW_BLOCKS_DELAY_S = 32, 2.0


class Holding(NamedTuple):
    blocks: int  # the prompt's leading blocks that need no computing, from any tier
    device_blocks: int  # the leading ones of those that need no reload
    tier: int  # the fastest that has the last of `blocks`
