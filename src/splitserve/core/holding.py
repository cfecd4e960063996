"""How much of a prompt a worker holds, and where."""

from typing import NamedTuple

TIERS = ("device", "host", "disk")  # fastest first; a tier's number is its place here


class Holding(NamedTuple):
    blocks: int  # the prompt's leading blocks, in any tier
    device_blocks: int  # the leading ones of those that need no reload
    tier: int  # the fastest that has the last of `blocks`
