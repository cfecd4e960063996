"""What the compiled code is given: a table of operations, the model's sizes and a step."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.backends.cpu.jit import kernel

EMBED, NORM, REORDER, QUANTISE, STORE_KV, SCATTER, COMBINE, COPY = range(8)  # go row by row
SPREAD, ATTEND, ROUTE, SAMPLE, EXPERTS, LINEAR, ADD_LINEAR, GATED_LINEAR = range(8, 16)


class Op(NamedTuple):
    """A row of the table. It is split into tasks, and ends before the next one starts."""

    kind: int
    source: int = 0  # activations: an address, and the bytes from one token's row to the next
    source_row_bytes: int = 0
    target: int = 0
    target_row_bytes: int = 0
    target_form: int = 0
    fanout: int = 1  # the rows that a token has
    sampled: int = 0  # whether its rows are the step's samples rather than its tokens
    weights: int = 0  # a packed matrix, or a norm's float32 weight
    form: int = 0  # that the matrix is multiplied in; without a matrix, the source's
    panels: int = 0
    steps: int = 0  # the matrix's depth; see `formats.pairing`
    step_bytes: int = 0  # of one vector of the matrix, as it is stored
    input_step_bytes: int = 0
    slice_steps: int = 0
    coding: int = 0  # see `widening`; 0 is unquantised
    group: int = 0  # the inputs that share a scale
    scales: int = 0  # from here to the norms: addresses, or 0 for none
    order: int = 0
    bias: int = 0
    q_norm: int = 0
    k_norm: int = 0
    layer: int = 0
    window: int = 0
    first_expert: int = 0  # where its experts' own ops start, in their table
    trailing: int = 0  # whether it comes so late that only samples need it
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
    experts: int = 0
    first_expert: int = 0  # of this rank's
    own_experts: int = 0
    per_token: int = 0
    is_normalised: int = 0
    pairs: int = 0  # this and `runs` are addresses; see `experts`
    runs: int = 0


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
    return step.first_sampled * op.fanout if op.trailing and not op.sampled else 0


@kernel
def row_count(op: Op, step: Step) -> int:
    if op.sampled:
        return len(step.sample_rows)
    return len(step.token_ids) * op.fanout - first_row(op, step)
