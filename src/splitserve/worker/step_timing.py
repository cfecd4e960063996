"""Times made-up steps at start, so that the first real step has a cost to go by."""

import time

from splitserve.backends.made_up import blank_chunk, made_up_batch
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.costs import StepCost
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.models.description import Described

_TRIES = 3
_LONG_CONTEXT_TOKENS, _DRAFTED_TOKENS = 1024, 16  # so that attention stands out from the noise
_COMPUTE_BOUND = 4  # past this many times the shortest step, the time grows in a straight line


def measure_step_cost(
    runner: Runner, options: RunnerOptions, spec: Described, layout: CacheLayout | None = None
) -> StepCost:
    """Writes to the pool's first blocks, so no sequence may hold them yet.

    Without a `layout`, the model has one cache group, which keeps every token.
    """
    layout = layout or CacheLayout(options.block_size)
    share = spec.body_weights / (spec.body_weights + spec.vocab_size * spec.hidden_size)
    best_ms: dict[tuple[int, int], float] = {}

    def step_ms(tokens: int, context: int) -> float:
        samples = min(tokens, options.max_samples)
        batch = made_up_batch(layout, [blank_chunk(layout, tokens, context, samples)])
        began_s = time.perf_counter()
        runner.launch(batch)
        runner.sample(greedy_sampling(samples))()
        took_ms = (time.perf_counter() - began_s) * 1e3
        best_ms[tokens, context] = min(took_ms, best_ms.get((tokens, context), took_ms))
        return best_ms[tokens, context]

    sizes = [1]
    shortest_ms = min(step_ms(1, 1) for _ in range(_TRIES))
    while 2 * sizes[-1] <= min(options.max_num_batched_tokens, options.max_model_len):
        size = 2 * sizes[-1]
        sizes.append(size)
        if step_ms(size, size) > _COMPUTE_BOUND * shortest_ms and size >= _DRAFTED_TOKENS:
            break
    chunk, few = sizes[-1], min(_DRAFTED_TOKENS, sizes[-1])
    context = min(max(_LONG_CONTEXT_TOKENS, 2 * chunk), options.max_model_len)
    step_ms(few, context)
    step_ms(chunk, context)
    for _ in range(_TRIES - 1):  # in turns, so that a slow spell does not fall on one size
        for shape in list(best_ms):
            step_ms(*shape)

    def attention_ms(tokens: int) -> float:
        return max(best_ms[tokens, context] - best_ms[tokens, tokens], shortest_ms / 100)

    table = {}
    for size in sizes:  # noise only adds time, and more tokens never take less
        counted = size - round((1 - share) * max(size - options.max_samples, 0))
        table[counted] = min(best_ms[more, more] for more in sizes if more >= size)
    for factor in (4, 16):  # points for real steps to correct
        table[factor * counted] = factor * table[counted]
    return StepCost(
        table,
        ms_per_attended_token=attention_ms(few) / (context * (1 + few) / 2),
        prompt_share=share,
        ms_per_prompt_pair=attention_ms(chunk) / (chunk * max(context - chunk, 1)),
    )
