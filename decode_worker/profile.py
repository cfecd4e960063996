"""Large batches, and so little prefill beside them that no stream stalls."""

from splitserve.engine.step import SchedulerLimits

# On the CPU, the last figure is for each core.
DECODE_PROFILES = {
    "cpu": SchedulerLimits(
        max_num_seqs=64, max_num_batched_tokens=256, max_prefill_beside_decode=8
    ),
    "cuda": SchedulerLimits(
        max_num_seqs=256, max_num_batched_tokens=2048, max_prefill_beside_decode=256
    ),
}
