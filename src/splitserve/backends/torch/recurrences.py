"""The recurrent layers' arithmetic, in float32. Each function is a `states.Recurrence`.

Inputs are those of `CacheStep`, with an axis of sequences in front. A run of tokens goes in chunks:
inside one the recurrence is a product of matrices, and only the state passes to the next.
"""

import torch
from torch import Tensor

_CHUNK_TOKENS = 64
_CHANNEL_CHUNK_TOKENS = 16  # a decay for each channel makes [tokens, tokens, key_dim] values
_NORM_EPS = 1e-6
_LEAST_LOG_DECAY = -40  # as good as 0, and clear of subnormal numbers, which are slow on a CPU


def convolve(
    states: Tensor, inputs: Tensor, *, taps: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """`taps` is [width, parts, channels]. A part's state is its last inputs, [token][channel]."""
    sequences, tokens, parts, channels = inputs.shape
    earlier = states.view(sequences, parts, -1, channels).transpose(1, 2)
    joined = torch.cat([earlier, inputs.float()], dim=1)
    output = joined[:, :tokens] * taps[0]
    for tap in range(1, len(taps)):
        output.addcmul_(joined[:, tap : tap + tokens], taps[tap])
    return output if bias is None else output.add_(bias), joined[:, tokens:].transpose(1, 2)


def delta_rule(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    sequences, tokens, heads, value_dim = value.shape
    states = states.view(sequences, heads, -1, value_dim)
    query = _normalised(query.float()) * query.shape[-1] ** -0.5
    inputs = [
        _by_head(tensor, heads)
        for tensor in (query, _normalised(key.float()), value, log_decay, beta)
    ]
    if tokens == 1:
        return _delta_token(states, *inputs).transpose(1, 2), states
    size = _CHUNK_TOKENS if log_decay.dim() == 3 else _CHANNEL_CHUNK_TOKENS
    chunks = zip(*(tensor.split(size, dim=2) for tensor in inputs), strict=True)
    return torch.cat([_delta_chunk(states, *chunk) for chunk in chunks], 2).transpose(1, 2), states


def scan(
    states: Tensor, inputs: Tensor, log_decay: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """`inputs` and the decay rate have both been multiplied by the time step."""
    sequences, tokens, heads, head_dim = inputs.shape
    states = states.view(sequences, heads, head_dim, -1)
    by_head = [_by_head(tensor, heads) for tensor in (inputs, log_decay, b, c)]
    if tokens == 1:
        return _scan_token(states, *by_head).transpose(1, 2), states
    chunks = zip(*(tensor.split(_CHUNK_TOKENS, dim=2) for tensor in by_head), strict=True)
    return torch.cat([_scan_chunk(states, *chunk) for chunk in chunks], 2).transpose(1, 2), states


def _normalised(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + _NORM_EPS)


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """[sequences, heads, tokens, values], from one with fewer heads or without the last axis."""
    tensor = tensor.float().reshape(*tensor.shape[:3], -1).transpose(1, 2)
    return (
        tensor
        if tensor.shape[1] == heads
        else tensor.repeat_interleave(heads // tensor.shape[1], 1)
    )


def _delta_token(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    states *= log_decay.exp().mT
    states.addcmul_(key.mT, beta * (value - key @ states))
    return query @ states


def _delta_chunk(
    states: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor
) -> Tensor:
    totals = log_decay.cumsum(2)
    decays, pair_decays = _decays(totals), _pair_decays(totals)
    if totals.shape[-1] == 1:
        overlaps, weights = (x @ key.mT * pair_decays[..., 0] for x in (key, query))
    else:
        decayed_keys = pair_decays.mul_(key[:, :, None])
        overlaps, weights = (decayed_keys @ torch.stack([key, query], dim=-1)).unbind(-1)
    # Each token's update depends on those before it, which makes a triangular system.
    errors = beta * (value - key * decays @ states)
    updates = torch.linalg.solve_triangular(
        beta * overlaps, errors, upper=False, unitriangular=True
    )
    output: Tensor = query * decays @ states + weights @ updates
    states *= decays[:, :, -1:].mT
    states += (key * _decays(totals[:, :, -1:] - totals)).mT @ updates
    return output


def _scan_token(states: Tensor, inputs: Tensor, log_decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
    states.mul_(log_decay.exp()).addcmul_(inputs.mT, b)
    return c @ states.mT


def _scan_chunk(states: Tensor, inputs: Tensor, log_decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
    totals = log_decay.cumsum(2)
    decays, pair_decays = _decays(totals), _pair_decays(totals)[..., 0]
    output = c @ states.mT * decays + (c @ b.mT * pair_decays) @ inputs
    states *= decays[:, :, -1:]
    states += (inputs * pair_decays[:, :, -1:].mT).mT @ b
    return output


def _pair_decays(totals: Tensor) -> Tensor:
    """[..., i, j, values]: what is left at token `i` of what token `j` wrote; 0 for a later one."""
    tokens = totals.shape[2]
    is_earlier = totals.new_ones(tokens, tokens).tril()
    return _decays(totals[:, :, :, None] - totals[:, :, None]).mul_(is_earlier[..., None])


def _decays(logs: Tensor) -> Tensor:
    return logs.clamp(_LEAST_LOG_DECAY, 0).exp_()
