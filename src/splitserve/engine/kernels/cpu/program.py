"""What the compiled code is given: a table of operations, the model's sizes and a step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.engine.kernels.cpu.jit import kernel

EMBED, NORM, STORE_KV, ATTEND, SAMPLE, LINEAR, ADD_LINEAR, GATED_LINEAR = range(8)


class Op(NamedTuple):
    """A row of the table. It is split into tasks, and ends before the next one starts."""

    kind: int
    source: int = 0  # activations: an address, and the bytes from one token's row to the next
    source_row_bytes: int = 0
    target: int = 0
    target_row_bytes: int = 0
    sampled: int = 0  # whether its rows are the step's samples rather than its tokens
    weights: int = 0  # a packed matrix, or a norm's float32 weight
    form: int = 0  # of the matrix; for a norm, of the matrix that it feeds
    panels: int = 0
    steps: int = 0  # the matrix's depth; see `formats.pairing`
    bias: int = 0  # this and the norms are addresses, or 0 for none
    q_norm: int = 0
    k_norm: int = 0
    layer: int = 0
    trailing: int = 0  # whether it follows the last KV store, so that only samples need it
    next_linear: int = 0  # the op whose weights are read after this one's


OP_RECORD = np.dtype([(name, np.int64) for name in Op._fields])


class Model(NamedTuple):
    hidden_size: int
    vocab_size: int
    kv_heads: int
    group: int  # query heads for each KV head
    head_dim: int
    norm_eps: float
    rope: int  # the address of `rope_table`
    pool: int
    kv_form: int
    block_size: int
    layers: int


class Step(NamedTuple):
    """A `Batch`, as the kernels read it."""

    token_ids: NDArray[np.int32]
    positions: NDArray[np.int32]
    slots: NDArray[np.int64]
    block_tables: NDArray[np.int32]
    query_runs: NDArray[np.int64]  # [runs, 3]: first token, tokens, start of the block table
    sample_rows: NDArray[np.int32]
    first_sampled: int  # the least of `sample_rows`, or the number of tokens if there are none


EMPTY_STEP = Step(
    token_ids=np.empty(0, np.int32),
    positions=np.empty(0, np.int32),
    slots=np.empty(0, np.int64),
    block_tables=np.empty(0, np.int32),
    query_runs=np.empty((0, 3), np.int64),
    sample_rows=np.empty(0, np.int32),
    first_sampled=0,
)


@kernel
def first_row(op: Op, step: Step) -> int:
    return step.first_sampled if op.trailing and not op.sampled else 0


@kernel
def row_count(op: Op, step: Step) -> int:
    return len(step.sample_rows) if op.sampled else len(step.token_ids) - first_row(op, step)
