"""Norms and rotates q and k, and writes k and v to the pool.

Each plane of a block is the right side of a product: K is [dim / pairing][token][pairing],
and V is [token / pairing][dim][pairing]. In int8, a float32 scale for each token follows.
"""

import numpy as np

from splitserve.backends.cpu.formats import (
    F32,
    I8,
    input_format,
    pairing,
    store_as,
    value_bytes,
)
from splitserve.backends.cpu.host import LANES
from splitserve.backends.cpu.jit import kernel
from splitserve.backends.cpu.program import Model, Op, Step
from splitserve.backends.cpu.rowwise import inverse_rms
from splitserve.backends.cpu.simd import (
    float32s,
    int8s,
    int16s,
    int32s,
    keep_first,
    lane_max,
    lane_sum,
    load,
    magnitude,
    maximum,
    splat,
)


@kernel
def plane_bytes(model: Model) -> int:
    scale_bytes = 4 if model.kv_form == I8 else 0
    return model.block_size * (model.head_dim * value_bytes(model.kv_form) + scale_bytes)


@kernel
def plane_scales(model: Model, plane: int) -> int:
    return plane + model.block_size * model.head_dim


@kernel
def key_plane(model: Model, block: int, head: int, layer: int) -> int:
    """The address of a block's keys. Its values follow them."""
    planes = ((block * model.kv_heads + head) * model.layers + layer) * 2
    return model.pool + planes * plane_bytes(model)


@kernel
def store_kv(op: Op, model: Model, step: Step, token: int, scratch: int) -> None:
    """The target gets q as [kv_head][token][group][dim]: a KV head's queries are one matrix."""
    dim, form, tokens = model.head_dim, model.kv_form, len(step.slots)
    pair, query_form = pairing(form), input_format(form)
    angles = model.rope + step.positions[token] * dim * 4
    block, offset = divmod(step.slots[token], model.block_size)
    is_last = token + 1 == tokens or step.slots[token + 1] != step.slots[token] + 1
    qkv = op.source + token * op.source_row_bytes
    for head in range(model.kv_heads):
        for member in range(model.group):
            q = qkv + (head * model.group + member) * dim * 4
            row = (head * tokens + token) * model.group + member
            _rotate(model, q, op.q_norm, angles, query_form, op.target + row * op.target_row_bytes)

        k = qkv + (model.kv_heads * model.group + head) * dim * 4
        keys = key_plane(model, block, head, op.layer)
        _rotate(model, k, op.k_norm, angles, F32, scratch)
        _narrow(model, scratch, scratch, keys, offset)
        unit_bytes = pair * value_bytes(form)
        _scatter(scratch, keys + offset * unit_bytes, model.block_size, dim // pair, unit_bytes)

        v = k + model.kv_heads * dim * 4
        values = keys + plane_bytes(model) + offset // pair * dim * unit_bytes
        _narrow(model, v, scratch, keys + plane_bytes(model), offset)
        if is_last and offset % pair < pair - 1:
            for i in range(dim):  # the next token's half of each pair is multiplied too, by 0
                int32s(values)[i] = 0
        _scatter(scratch, values + offset % pair * 2, pair, dim, value_bytes(form))


@kernel
def _narrow(model: Model, head: int, target: int, plane: int, offset: int) -> None:
    """To the pool's format, in place if need be. A scale goes straight to the plane."""
    dim, scale = model.head_dim, 1.0
    if model.kv_form == I8:
        peaks, total = splat(1e-30), splat(0.0)
        for i in range(0, dim, LANES):
            sizes = keep_first(magnitude(load(head, i)), dim - i)
            peaks, total = maximum(sizes, peaks), total + sizes
        # No integer holds a NaN, so the scale passes it on.
        scale = np.nan if np.isnan(lane_sum(total)) else lane_max(peaks) / 127
        float32s(plane_scales(model, plane))[offset] = scale
    for i in range(0, dim, LANES):
        store_as(model.kv_form, target, i, load(head, i) / splat(scale), LANES)


@kernel
def _rotate(model: Model, head: int, norm: int, angles: int, form: int, target: int) -> None:
    dim, half = model.head_dim, model.head_dim // 2
    if norm:
        scale = inverse_rms(head, dim, model.norm_eps)
        for i in range(0, dim, LANES):
            store_as(F32, head, i, load(head, i) * scale * load(norm, i), dim - i)
    for i in range(0, half, LANES):
        first, second = load(head, i), load(head, half + i)
        cos, sin = load(angles, i), load(angles, half + i)
        store_as(form, target, i, first * cos - second * sin, half - i)
        store_as(form, target, half + i, second * cos + first * sin, half - i)


@kernel
def _scatter(source: int, target: int, stride: int, count: int, unit_bytes: int) -> None:
    for i in range(count):
        if unit_bytes == 4:
            int32s(target)[i * stride] = int32s(source)[i]
        elif unit_bytes == 2:
            int16s(target)[i * stride] = int16s(source)[i]
        else:
            int8s(target)[i * stride] = int8s(source)[i]
