"""What a step costs outside the model, with 256 sequences running and 10,000 waiting."""

import random
import statistics
import time

from benchmarks.table import figure
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.garbage import collect_seldom
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.sampling_builder import build_sampling
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Sequence
from splitserve.engine.step import SchedulerLimits

_RUNNING, _WAITING, _BLOCK_SIZE = 256, 10_000, 16


def scheduler_rows() -> list[list[str]]:
    collect_seldom()  # as a worker does
    limits = SchedulerLimits(
        max_num_seqs=_RUNNING, max_num_batched_tokens=8192, max_prefill_beside_decode=8192
    )
    scheduler = Scheduler(KVCache(100_000, CacheLayout(_BLOCK_SIZE)), limits)
    rng, steps_ms, flattening_ms = random.Random(0), [], []
    for _ in range(2000):
        # Sequences keep ending and being admitted, as in service.
        while scheduler.waiting < _WAITING:
            prompt = list(rng.randbytes(rng.randint(512, 1536)))
            params = GenerationParams(max_tokens=rng.randint(128, 1024), temperature=1.0)
            scheduler.add(Sequence(prompt, len(prompt), params))
        began_s = time.perf_counter()
        scheduled = scheduler.schedule(0)
        assert scheduled
        scheduled_s = time.perf_counter()
        batch = build_batch(scheduled, _BLOCK_SIZE)
        build_sampling(scheduled, batch, scheduler.results.fail)
        built_s = time.perf_counter()
        scheduler.update([1] * len(batch.sample_rows), {})
        scheduler.take_events()
        scheduler.cache.pool.take_changes()
        if len(scheduled.chunks) == _RUNNING:
            steps_ms.append((time.perf_counter() - began_s) * 1e3)
            flattening_ms.append((built_s - scheduled_s) * 1e3)
    more = f"{statistics.mean(flattening_ms):.2f} ms of it builds the batch"
    name = f"scheduler: mean step, 256 running and 10,000 waiting ({more})"
    return [figure(name, statistics.mean(steps_ms), " ms")]
