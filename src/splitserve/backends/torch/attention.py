"""Attention over keys and values that have been gathered from the pool."""

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.backends.torch.tiles import Bucket


def attend(
    bucket: Bucket,
    query: Tensor,  # [sequences, queries, heads, key_dim]
    keys: Tensor,  # [sequences, kv_heads, keys, key_dim]
    values: Tensor,  # [sequences, kv_heads, keys, value_dim]
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    """[sequences, queries, heads, value_dim]."""
    output = query.new_empty(*query.shape[:3], values.shape[-1])
    if sinks is None and not softcap and keys.shape == values.shape:
        for queries, seen, mask in bucket.tiles():
            tile = query[:, queries], keys[:, :, seen], values[:, :, seen]
            output[:, queries] = fused_attention(*tile, mask, scale)
    else:
        keys, values = keys.float(), values.float()
        for queries, seen, mask in bucket.tiles(query.shape[2]):
            tile = query[:, queries].float(), keys[:, :, seen], values[:, :, seen]
            output[:, queries] = _plain_attention(*tile, mask, scale, sinks, softcap)
    return output


def fused_attention(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Shaped so that torch takes a kernel that makes no score matrix, on either device.

    On the CPU that needs values as wide as the keys, and on a GPU as many KV heads as heads.
    """
    sequences, queries, heads, _ = query.shape
    kv_heads = keys.shape[1]
    if queries == 1:  # the heads that share a KV head stand in for queries, so it is read once
        grouped = query.reshape(sequences, kv_heads, heads // kv_heads, -1)
        output = F.scaled_dot_product_attention(grouped, keys, values, mask[:, None], scale=scale)
        return output.reshape(sequences, 1, heads, -1)

    def shared(tensor: Tensor) -> Tensor:
        return tensor.flatten(0, 1)[:, None].expand(-1, heads // kv_heads, -1, -1)

    grouped = query.transpose(1, 2).reshape(sequences * kv_heads, heads // kv_heads, queries, -1)
    masks = mask[:, None].expand(-1, kv_heads, -1, -1).flatten(0, 1)[:, None]
    output = F.scaled_dot_product_attention(
        grouped, shared(keys), shared(values), masks, scale=scale
    )
    return output.reshape(sequences, heads, queries, -1).transpose(1, 2)


def _plain_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    sequences, queries, heads, key_dim = query.shape
    grouped = (query * scale).transpose(1, 2).reshape(sequences, keys.shape[1], -1, key_dim)
    scores = (grouped @ keys.mT).view(sequences, heads, queries, -1)
    if softcap:
        scores.div_(softcap).tanh_().mul_(softcap)
    scores += mask[:, None]
    weights = scores.softmax(-1)
    output = (weights.view(*grouped.shape[:3], -1) @ values).view(sequences, heads, queries, -1)
    if sinks is not None:
        # The best key's weight gives the logarithm of the softmax's sum, with no second `exp`.
        log_sums = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
        output *= torch.sigmoid(log_sums - sinks[:, None, None])
    return output.transpose(1, 2)
