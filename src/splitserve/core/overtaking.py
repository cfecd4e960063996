"""Which prompts need not wait for other work: the scheduler's rules, which the router predicts."""

import math

LONG_SHARE = 0.25  # of a step's prefill budget, which long prompts keep while a brief one waits
SHARED_STEP = 0.25  # of it, which is all that a step takes while tenants share the worker
_KEPT_SEATS = 1 / 16


def is_short_prompt(uncached_tokens: int, chunk_tokens: int) -> bool:
    return 2 * uncached_tokens <= chunk_tokens


def open_seats(max_num_seqs: int, chunk_tokens: int) -> int:
    """Where there are tenants, the rest are kept for those that have less than their share.

    No stream is paused to make room, so a flood that took every seat would shut the others out.
    """
    streams = min(max_num_seqs, chunk_tokens)
    return streams - min(math.ceil(streams * _KEPT_SEATS), streams // 4)


def may_take_kept_seat(held: int, free: int) -> bool:
    """For a tenant that has seats, `held` of them kept ones. It leaves as many as it then holds.

    So the last one is always left for a tenant that has no seat at all.
    """
    return held + 1 <= free - 1
