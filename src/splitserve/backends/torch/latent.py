"""Multi-head latent attention, and the indexer that makes it sparse."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.backends.torch.attention import fused_attention
from splitserve.backends.torch.planes import Plane, Slots
from splitserve.backends.torch.ranking import top_indices
from splitserve.backends.torch.tiles import TILE_VALUES, Bucket, Tile

# Up to this many keys for each selected one, masking them costs a prompt less than gathering.
_MASKED_KEYS_FACTOR = 4


def select(bucket: Bucket, plane: Plane, query: Tensor, head_weights: Tensor, count: int) -> Tensor:
    """`query` is [sequences, queries, heads, index_dim]. Gives [sequences, queries, count]."""
    sequences, query_count, heads, _ = query.shape
    selected = query.new_full((sequences, query_count, count), -1, dtype=torch.int32)
    keys = plane.read(bucket.keys)[:, 0].float() if bucket.key_count > count else None
    for queries, seen, mask in bucket.tiles(heads):
        if keys is None or seen.stop <= count:
            best = torch.arange(seen.stop, device=query.device).expand_as(mask)
        else:
            logits = query[:, queries].flatten(1, 2).float() @ keys[:, seen].mT
            logits = logits.relu_().unflatten(1, (-1, heads))
            scores = (head_weights[:, queries, None] @ logits)[:, :, 0]
            best = top_indices(scores.masked_fill_(mask < 0, -math.inf), count)
        selected[:, queries, : best.shape[2]] = best.masked_fill(mask.gather(2, best) < 0, -1)
    return selected


def attend(
    bucket: Bucket,
    plane: Plane,
    query: Tensor,  # [sequences, queries, heads, nope_dim + rope_dim]
    key_up: Tensor,
    value_up: Tensor,
    scale: float,
    selected: Tensor | None,  # [sequences, queries, count]
) -> Tensor:
    """[sequences, queries, heads, value_dim], in whichever form takes the least arithmetic."""
    queries = query.shape[1]
    if selected is not None and (
        queries == 1 or bucket.key_count > _MASKED_KEYS_FACTOR * selected.shape[2]
    ):
        mixed = _attend_gathered(bucket, plane, absorb(query, key_up), scale, selected)
        return project_values(mixed, value_up)
    latents = plane.read(bucket.keys)
    if is_expanding_cheaper(queries, bucket.key_count, key_up, value_up):
        return _attend_expanded(bucket, latents, query, key_up, value_up, scale, selected)
    mixed = _attend_tiles(bucket, absorb(query, key_up), latents, latents, scale, selected)
    return project_values(mixed, value_up)


def absorb(query: Tensor, key_up: Tensor) -> Tensor:
    """Queries that meet the latents themselves: [..., heads, latent_dim + rope_dim]."""
    nope_dim = key_up.shape[1]
    absorbed = torch.einsum("...hn,hnl->...hl", query[..., :nope_dim], key_up)
    return torch.cat([absorbed, query[..., nope_dim:]], dim=-1)


def project_values(mixed: Tensor, value_up: Tensor) -> Tensor:
    """From each head's mixture of latents, with or without their rotated ends."""
    return torch.einsum("...hl,hvl->...hv", mixed[..., : value_up.shape[2]], value_up)


def is_expanding_cheaper(queries: int, keys: int, key_up: Tensor, value_up: Tensor) -> bool:
    """Expanding projects each key where absorbing projects each query, but its pairs are cheap."""
    head_dims, latent_dim = key_up.shape[1] + value_up.shape[1], key_up.shape[2]
    saved = queries * (keys - queries / 2) * (2 * latent_dim - head_dims)
    return (keys - queries) * latent_dim * head_dims < saved


def _attend_expanded(
    bucket: Bucket,
    latents: Tensor,  # [sequences, 1, keys, latent_dim + rope_dim]
    query: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    scale: float,
    selected: Tensor | None,
) -> Tensor:
    heads, value_dim, latent_dim = value_up.shape
    compressed, rotated = latents[:, 0, :, :latent_dim], latents[..., latent_dim:]
    width = max(query.shape[-1], value_dim)
    size = max(TILE_VALUES // (bucket.keys.slots.numel() * width), 1)
    outputs = []
    for some in (slice(at, at + size) for at in range(0, heads, size)):
        keys = torch.einsum("skl,hnl->shkn", compressed, key_up[some])
        keys = torch.cat([keys, rotated.expand(-1, keys.shape[1], -1, -1)], dim=-1)
        values = torch.einsum("skl,hvl->shkv", compressed, value_up[some])
        padded = (F.pad(x, (0, width - x.shape[-1])) for x in (query[:, :, some], keys, values))
        some_query, keys, values = padded
        output = _attend_tiles(bucket, some_query, keys, values, scale, selected)
        outputs.append(output[..., :value_dim])
    return torch.cat(outputs, dim=2)


def _attend_tiles(
    bucket: Bucket,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    selected: Tensor | None,
) -> Tensor:
    output = torch.empty_like(query)
    for tile in bucket.tiles(keys.shape[1] if len(keys) > 1 else 1):  # see the masks' copies
        mask = tile.mask if selected is None else _selection_mask(tile, selected)
        output[:, tile.queries] = fused_attention(
            query[:, tile.queries], keys[:, :, tile.keys], values[:, :, tile.keys], mask, scale
        )
    return output


def _selection_mask(tile: Tile, selected: Tensor) -> Tensor:
    sequences, queries, keys = tile.mask.shape
    mask = tile.mask.new_full((sequences, queries, 1 + keys), -math.inf)  # -1 lands in front
    return mask.scatter_(2, selected[:, tile.queries].long() + 1, 0)[:, :, 1:].contiguous()


def _attend_gathered(
    bucket: Bucket, plane: Plane, query: Tensor, scale: float, selected: Tensor
) -> Tensor:
    """Each token has keys of its own, so it is attended like a sequence of one."""
    count = selected.shape[2]
    slots = bucket.keys.slots.gather(1, selected.flatten(1).long().clamp_min(0)).view(-1, count)
    masks = torch.where(selected < 0, -math.inf, 0).to(query.dtype).view(-1, 1, count)
    tokens = query.flatten(0, 1)[:, None]
    output = torch.empty_like(tokens)
    size = max(TILE_VALUES // (count * query.shape[-1]), 1)
    for some in (slice(at, at + size) for at in range(0, len(tokens), size)):
        latents = plane.read(Slots(slots[some], bucket.keys.strides))
        output[some] = fused_attention(tokens[some], latents, latents, masks[some], scale)
    return output.view(query.shape)
