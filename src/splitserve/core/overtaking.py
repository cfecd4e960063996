"""Which prompts need not wait for other work: the scheduler's rules, which the router predicts."""

import math

LONG_SHARE = 0.25  # of a step's prefill budget, which long prompts keep while a short one waits
SHARED_STEP = 0.25  # of it, which is all that a step takes while tenants share the worker
FLOOD_WAIT_MS = 1000  # a tenant whose prompts wait longer is flooding the worker
FLOOD_MEMORY_MS = 10_000  # and is taken to go on for so long
_KEPT_SHARE = 1 / 16  # of the running slots


def is_short_prompt(uncached_tokens: int, chunk_tokens: int) -> bool:
    return 2 * uncached_tokens <= chunk_tokens


def open_slots(max_num_seqs: int, chunk_tokens: int) -> int:
    """The running slots that any tenant may take. The rest are kept for those below their share.

    No stream is paused to make room, so a flood that took every slot would shut the others out.
    """
    streams = min(max_num_seqs, chunk_tokens)
    return streams - min(math.ceil(streams * _KEPT_SHARE), streams // 4)


def may_take_kept_slot(held: int, free: int) -> bool:
    """For a tenant that has slots, `held` of them kept ones. It leaves as many as it then holds.

    So the last one is always left for a tenant that has no slot at all.
    """
    return held + 1 <= free - 1
