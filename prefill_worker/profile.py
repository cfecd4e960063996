"""Large chunks and few sequences: no stream waits on this worker's steps."""

from splitserve.engine.step import SchedulerLimits

PREFILL_PROFILES = {
    "cpu": SchedulerLimits(
        max_num_seqs=16, max_num_batched_tokens=512, max_prefill_beside_decode=512
    ),
    "cuda": SchedulerLimits(
        max_num_seqs=32, max_num_batched_tokens=8192, max_prefill_beside_decode=8192
    ),
}
