"""The functions of `recurrences` through the Triton kernels of flash-linear-attention."""

from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from torch import Tensor


def delta_rule(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, value_dim = value.shape
    if log_decay.dim() == 3:
        kernel = fused_recurrent_gated_delta_rule if tokens == 1 else chunk_gated_delta_rule
    else:
        kernel = fused_recurrent_kda if tokens == 1 else chunk_kda
    output, states = kernel(
        q=query,
        k=key,
        v=value,
        g=log_decay,
        beta=beta,
        initial_state=states.view(sequences, heads, -1, value_dim),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, states


def scan(
    states: Tensor, inputs: Tensor, log_decay: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Mamba-2 is linear attention with a decay for each head: C is the query, and B the key."""
    sequences, tokens, heads, head_dim = inputs.shape
    kernel = fused_recurrent_simple_gla if tokens == 1 else chunk_simple_gla
    output, states = kernel(
        q=c.repeat_interleave(heads // c.shape[2], dim=2),
        k=b.repeat_interleave(heads // b.shape[2], dim=2),
        v=inputs if tokens == 1 else inputs.to(b.dtype),  # a chunk's products need one dtype
        g=log_decay,
        scale=1.0,
        initial_state=states.view(sequences, heads, head_dim, -1),
        output_final_state=True,
        state_v_first=True,
    )
    return output, states
