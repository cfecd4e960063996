"""A mixture of experts: route the tokens, sort them by expert, and combine what comes back.

Token `t`'s picks are pairs `t * per_token` onward. Each expert's rows lie together in the sorted
order, and a run of them is multiplied like any other layer's.
"""

import numpy as np

from splitserve.backends.cpu.host import LANES
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.linear import TASK_ROWS
from splitserve.backends.cpu.program import Model, Op, Step, first_row, row_count
from splitserve.backends.cpu.simd import float32s, fma, int32s, int64s, load, splat, store

PAIR_BYTES = 12  # its expert, its row in the sorted order or -1 if another rank has it, its share
RUN_BYTES = 24  # one of this rank's experts, its first row, and how many
_EXPERT, _ROW, _SHARE = range(3)


@kernel
def most_runs(pairs: int, experts: int) -> int:
    """Tasks are counted by this bound: a thread that comes late would read a later layer's runs."""
    return min(pairs, experts + pairs // TASK_ROWS)


@kernel
def task_run(op: Op, model: Model, task: int) -> tuple[int, int, int]:
    run = int64s(model.runs + task // op.panels * RUN_BYTES)
    return run[0], run[1], run[2]


@kernel
def route(op: Op, model: Model, step: Step, scratch: int) -> None:
    first, tokens = first_row(op, step), row_count(op, step)
    for token in range(first, first + tokens):
        pairs = model.pairs + token * model.per_token * PAIR_BYTES
        _pick(model, op.source + token * op.source_row_bytes, pairs)
    _sort(model, first * model.per_token, tokens * model.per_token, scratch)


@kernel
def _pick(model: Model, logits_address: int, pairs: int) -> None:
    """A pick's logit is overwritten. Logits that are NaN still pick experts that exist."""
    logits, peak, total = float32s(logits_address), 0.0, 0.0
    for place in range(model.per_token):
        best = 0
        for expert in range(1, model.experts):
            if logits[expert] > logits[best]:
                best = expert
        peak = peak if place else logits[best]
        int32s(pairs + place * PAIR_BYTES)[_EXPERT] = best
        odds = np.exp(logits[best] - peak)
        float32s(pairs + place * PAIR_BYTES)[_SHARE] = odds
        logits[best], total = -np.inf, total + odds
    for expert in range(0 if model.is_normalised else model.experts):
        total += np.exp(logits[expert] - peak)
    for place in range(model.per_token):
        float32s(pairs + place * PAIR_BYTES)[_SHARE] /= total


@kernel
def _sort(model: Model, first: int, pairs: int, scratch: int) -> None:
    """A counting sort, which also lists the runs."""
    counts = int64s(scratch)
    for expert in range(model.experts):
        counts[expert] = 0
    for index in range(first, first + pairs):
        counts[int32s(model.pairs + index * PAIR_BYTES)[_EXPERT]] += 1
    row, runs = first, 0
    for own in range(model.own_experts):
        end = row + counts[model.first_expert + own]
        for start in range(row, end, TASK_ROWS):
            run = int64s(model.runs + runs * RUN_BYTES)
            run[0], run[1], run[2] = own, start, min(TASK_ROWS, end - start)
            runs += 1
        counts[model.first_expert + own], row = row, end
    for spare in range(runs, most_runs(pairs, model.own_experts)):
        int64s(model.runs + spare * RUN_BYTES)[2] = 0
    for index in range(first, first + pairs):
        pair = int32s(model.pairs + index * PAIR_BYTES)
        is_own = 0 <= pair[_EXPERT] - model.first_expert < model.own_experts
        pair[_ROW] = counts[pair[_EXPERT]] if is_own else -1
        counts[pair[_EXPERT]] += 1


@kernel
def scatter(op: Op, model: Model, token: int) -> None:
    source = int64s(op.source + token * op.source_row_bytes)
    for index in range(token * model.per_token, (token + 1) * model.per_token):
        row = int32s(model.pairs + index * PAIR_BYTES)[_ROW]
        if row >= 0:
            target = int64s(op.target + row * op.target_row_bytes)
            for i in range(op.source_row_bytes // 8):
                target[i] = source[i]


@kernel
def combine(op: Op, model: Model, token: int) -> None:
    """In the order of the token's picks, so that its result depends on no other token."""
    hidden = op.target + token * op.target_row_bytes
    for index in range(token * model.per_token, (token + 1) * model.per_token):
        pair = model.pairs + index * PAIR_BYTES
        row = int32s(pair)[_ROW]
        if row >= 0:
            output, share = op.source + row * op.source_row_bytes, splat(float32s(pair)[_SHARE])
            for i in range(0, model.hidden_size, LANES):
                store(hidden, i, fma(share, load(output, i), load(hidden, i)))
