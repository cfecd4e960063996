"""Times made-up steps at start, so that the first real step has a cost to go by."""

import time
from array import array

from splitserve.costs import StepCost
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.plan import Plan
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.engine.sequence import Sequence

_TRIES = 3
_LONG_CONTEXT_TOKENS, _LONG_STEP_TOKENS = 1024, 16  # so that attention stands out from the noise
_COMPUTE_BOUND = 5  # past this many times the shortest step, the time grows in a straight line


def measure_step_cost(runner: Runner, options: RunnerOptions) -> StepCost:
    """Writes to the pool's first block, so no sequence may hold it yet."""

    def step_ms(tokens: int, context: int) -> float:
        blocks = array("i", [0]) * -(-context // options.block_size)
        sequence = Sequence([0] * context, context, None, blocks=blocks)
        plan = Plan([(sequence, context - tokens, context, tokens)])
        began_s = time.perf_counter()
        runner.launch(build_batch(plan, options.block_size))
        runner.sample(greedy_sampling(tokens))()
        return (time.perf_counter() - began_s) * 1e3

    table, tokens = {1: min(step_ms(1, 1) for _ in range(_TRIES))}, 2
    most = min(options.max_samples, options.max_model_len)
    while tokens <= most and table[tokens // 2] < _COMPUTE_BOUND * table[1]:
        table[tokens] = step_ms(tokens, tokens)
        tokens *= 2
    context = min(_LONG_CONTEXT_TOKENS, options.max_model_len)
    tokens = min(_LONG_STEP_TOKENS, max(table))
    long_ms = step_ms(tokens, context)
    for _ in range(_TRIES - 1):  # in turns, so that a slow spell does not fall on one size
        table = {size: min(ms, step_ms(size, size)) for size, ms in table.items()}
        long_ms = min(long_ms, step_ms(tokens, context))
    # Noise only adds time, and more tokens never take less.
    table = {size: min(ms for more, ms in table.items() if more >= size) for size in table}
    attention_ms = max(long_ms - table[tokens], table[1] / 100)
    return StepCost(table, attention_ms / (context * (1 + tokens) / 2))
