"""Runs a step: every thread walks the table of operations and claims tasks from each.

A thread starts on its own share of an op's tasks, whose weights it has prefetched, and then
takes from the other shares. It waits for claimed tasks and never for threads, so one that
starts late or not at all delays nobody.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu.attention import attend
from splitserve.backends.cpu.byte_tile import quantise
from splitserve.backends.cpu.experts import combine, most_runs, route, scatter, task_run
from splitserve.backends.cpu.host import LINE_BYTES
from splitserve.backends.cpu.jit import entry_point, kernel
from splitserve.backends.cpu.kv_store import store_kv
from splitserve.backends.cpu.linear import linear, linear_tasks, task_rows, task_weights
from splitserve.backends.cpu.program import (
    ATTEND,
    COPY,
    EMBED,
    EXPERTS,
    LINEAR,
    NORM,
    QUANTISE,
    REORDER,
    ROUTE,
    SAMPLE,
    SCATTER,
    SPREAD,
    STORE_KV,
    Model,
    Op,
    Step,
    first_row,
    row_count,
)
from splitserve.backends.cpu.rowwise import copy, embed, norm, reorder, spread
from splitserve.backends.cpu.sampler import Drawn, sample
from splitserve.backends.cpu.simd import ceil_div
from splitserve.backends.cpu.sync import clock_ns, fetch_add, peek, wait_for
from splitserve.engine.batch import SamplingBatch

_TASK_TOKENS = 8  # for the ops that work token by token


def new_counters(ops: int, threads: int) -> NDArray[np.int64]:
    """For each op, the tasks claimed from each share and then the tasks done, a line apart."""
    return np.zeros((ops, threads + 1, LINE_BYTES // 8), np.int64)


@entry_point
def replay(
    ops: NDArray[Any],
    expert_ops: NDArray[Any],
    model: Model,
    step: Step,
    sampling: SamplingBatch,
    drawn: Drawn,
    counters: NDArray[np.int64],
    ended_ns: NDArray[np.int64],
    first_op: int,
    end_op: int,
    thread: int,
    scratch: int,
) -> None:
    """Returns once those ops are done. Thread 0 notes in `ended_ns` when each ended."""
    threads = counters.shape[1] - 1
    for index in range(first_op, end_op):
        op, following = ops[index], ops[ops[index].next_linear]
        tasks, done = _tasks(op, model, step), 0
        my_next = ceil_div(linear_tasks(following, step) * thread, threads)
        for turn in range(threads):
            share = (thread + turn) % threads
            first, end = ceil_div(tasks * share, threads), ceil_div(tasks * (share + 1), threads)
            claimed = counters[index, share].ctypes.data
            for _ in range(first + peek(claimed), end):
                task = first + fetch_add(claimed, 1)
                if task >= end:
                    break
                if op.kind >= LINEAR:
                    upcoming = task_weights(following, my_next)
                    if turn == 0 and task + 1 < end:
                        upcoming = task_weights(op, task + 1)
                    row, rows = task_rows(op, step, task)
                    linear(op, task, row, rows, upcoming, scratch)
                elif op.kind == EXPERTS:
                    expert, row, rows = task_run(op, model, task)
                    if rows:
                        own = expert_ops[op.first_expert + expert]
                        linear(own, task, row, rows, task_weights(own, task + 1), scratch)
                elif op.kind == SAMPLE:
                    logits = op.source + task * op.source_row_bytes
                    sample(logits, model.vocab_size, sampling, drawn, task, scratch)
                else:
                    _run(op, model, step, task, scratch)
                done += 1
        finished = counters[index, threads].ctypes.data
        if done:
            fetch_add(finished, done)
        wait_for(finished, tasks)
        if thread == 0:
            ended_ns[index] = clock_ns()


@kernel
def _tasks(op: Op, model: Model, step: Step) -> int:
    if op.kind >= LINEAR:
        return linear_tasks(op, step)
    if op.kind == ATTEND:
        return model.kv_heads * len(step.query_runs)
    if op.kind == EXPERTS:
        return most_runs(row_count(op, step), model.own_experts) * op.panels
    if op.kind == ROUTE:
        return 1
    return ceil_div(row_count(op, step), 1 if op.kind == SAMPLE else _TASK_TOKENS)


@kernel
def _run(op: Op, model: Model, step: Step, task: int, scratch: int) -> None:
    if op.kind == ATTEND:
        attend(op, model, step, task, scratch)
    elif op.kind == ROUTE:
        route(op, model, step, scratch)
    else:
        start = task * _TASK_TOKENS
        for row in range(start, min(start + _TASK_TOKENS, row_count(op, step))):
            _run_row(op, model, step, first_row(op, step) + row, scratch)


@kernel
def _run_row(op: Op, model: Model, step: Step, row: int, scratch: int) -> None:
    if op.kind == EMBED:
        embed(op, model, step.token_ids[row], row, scratch)
    elif op.kind == NORM:
        norm(op, model, step, row)
    elif op.kind == REORDER:
        reorder(op, row)
    elif op.kind == QUANTISE:
        source = op.source + row * op.source_row_bytes
        quantise(op.form, source, op.steps, op.target + row * op.target_row_bytes)
    elif op.kind == STORE_KV:
        store_kv(op, model, step, row, scratch)
    elif op.kind == SCATTER:
        scatter(op, model, row)
    elif op.kind == COPY:
        copy(op, model, row)
    elif op.kind == SPREAD:
        spread(op, model, row)
    else:
        combine(op, model, row)
