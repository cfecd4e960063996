"""The worker time that a request needs of each side, wherever it is placed."""

import bisect

from splitserve.core.traffic import Traffic
from splitserve.router.routing.placement.facts import RequestFeatures, Worker


def need_of(
    demand: RequestFeatures, cached_tokens: int, worker: Worker, tpot_slo_ms: float
) -> Traffic:
    """On a fleet of such workers that is just busy enough to fill its chunks and batches."""
    cost, end, steps = worker.cost, demand.prompt_tokens, demand.output_tokens - 1
    token_ms = cost.predict_ms(0, 0, worker.chunk_tokens) / worker.chunk_tokens
    prefill_ms = (end - cached_tokens) * token_ms + cost.pairs_ms((end**2 - cached_tokens**2) / 2)
    batch, step_ms = largest_batch(worker, end + steps / 2, tpot_slo_ms)
    # Its place in a batch is taken from the start, while its prompt is still being computed.
    return Traffic(prefill_ms, (prefill_ms + demand.answers * steps * step_ms) / batch)


def largest_batch(worker: Worker, context_tokens: float, tpot_slo_ms: float) -> tuple[int, float]:
    """That the seats, the pool and the SLO allow, and the time of its step."""

    def step_ms(batch: int) -> float:
        return worker.cost.predict_ms(batch, batch * context_tokens)

    most = min(worker.max_streams, int(worker.total_blocks * worker.block_size / context_tokens))
    batch = bisect.bisect(range(1, most + 1), tpot_slo_ms, key=step_ms) or 1
    return batch, step_ms(batch)
