"""The torch back end's recurrent layers, against their definitions run one token at a time."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from splitserve.backends.made_up import Chunk, made_up_batch
from splitserve.engine.batch import NO_BLOCK, StateMoves
from splitserve.models.cache_plan import AttentionCache, StateCache
from support.cache_steps import PagedSequences

PARTS, HEADS, KEY_DIM, VALUE_DIM, CHANNELS, WIDTH = 2, 4, 6, 5, 7, 4
STATE = StateCache(
    parts=PARTS,
    conv_values=CHANNELS * (WIDTH - 1),
    state_values=HEADS // PARTS * KEY_DIM * VALUE_DIM,
)
LAYERS = {"full": AttentionCache(heads=2, key_dim=6, value_dim=5), "before": STATE, "layer": STATE}


class Case(NamedTuple):
    inputs: list[list[torch.Tensor]]
    operation: Callable  # of a step, a layer and the inputs
    definition: Callable  # of one sequence's inputs


def convolution(paged, parts=PARTS):
    weight, bias = torch.randn(parts, CHANNELS, WIDTH), torch.randn(parts, CHANNELS)

    def definition(inputs):
        padded = F.pad(inputs.flatten(1).T, (WIDTH - 1, 0))
        output = F.conv1d(padded, weight.view(-1, 1, WIDTH), bias.view(-1), groups=bias.numel())
        return output.T.view(inputs.shape)

    inputs = [paged.random(parts, CHANNELS)]
    return Case(inputs, lambda step, layer, x: step.convolve(layer, x, weight, bias), definition)


def delta_rule(paged, parts=PARTS, decay_shape=()):
    heads = HEADS * parts // PARTS

    def definition(query, key, value, log_decay, beta):
        query, key = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (query, key))
        query, key = query.repeat_interleave(2, 1), key.repeat_interleave(2, 1)
        state, outputs = torch.zeros(heads, KEY_DIM, VALUE_DIM), []
        for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
            state = state * g.exp().view(heads, -1, 1)
            error = v - torch.einsum("hk,hkv->hv", k, state)
            state = state + torch.einsum("h,hk,hv->hkv", b, k, error)
            outputs.append(torch.einsum("hk,hkv->hv", q, state) / math.sqrt(KEY_DIM))
        return torch.stack(outputs)

    inputs = [
        paged.random(parts, KEY_DIM),
        paged.random(parts, KEY_DIM),
        paged.random(heads, VALUE_DIM),
        [-(2 * x - 3).exp().float() for x in paged.random(heads, *decay_shape)],
        [x.sigmoid() for x in paged.random(heads)],
    ]
    return Case(inputs, lambda step, *x: step.delta_rule(*x), definition)


def channel_delta_rule(paged, parts=PARTS):
    return delta_rule(paged, parts, (KEY_DIM,))


def scan(paged, parts=PARTS):
    heads = HEADS * parts // PARTS
    rate = -torch.logspace(-2, 0.5, heads)

    def definition(inputs, time_step, b, c):
        b, c = b.repeat_interleave(2, 1), c.repeat_interleave(2, 1)
        state, outputs = torch.zeros(heads, VALUE_DIM, KEY_DIM), []
        for x, dt, own_b, own_c in zip(inputs, time_step, b, c, strict=True):
            state = state * (dt * rate).exp()[:, None, None]
            state = state + torch.einsum("h,hp,hn->hpn", dt, x, own_b)
            outputs.append(torch.einsum("hpn,hn->hp", state, own_c))
        return torch.stack(outputs)

    steps = [F.softplus(x.float()) for x in paged.random(heads)]
    inputs = [paged.random(heads, VALUE_DIM), steps, *(paged.random(parts, KEY_DIM) for _ in "bc")]
    return Case(
        inputs, lambda step, layer, x, dt, b, c: step.scan(layer, x, dt, rate, b, c), definition
    )


@pytest.fixture(params=[convolution, delta_rule, channel_delta_rule, scan])
def make_case(request):
    torch.manual_seed(0)
    return request.param


def assert_close(output, expected, tolerance=1e-4):
    torch.testing.assert_close(output.float(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ranks": 2},
        {"block_size": 1, "has_8_bit_kv": True, "ranks": 2},
        {"dtype": torch.bfloat16},
    ],
)
def test_a_recurrence_equals_its_definition(make_case, settings):
    paged = PagedSequences(LAYERS, **settings)
    parts = PARTS // settings.get("ranks", 1)
    case = make_case(paged, parts)
    other = scan(paged, parts) if make_case is convolution else convolution(paged, parts)

    def run(step, *inputs):
        own, others = inputs[: len(case.inputs)], inputs[len(case.inputs) :]
        output = case.operation(step, "layer", *own)
        other.operation(step, "layer", *others)
        case.operation(step, "before", -own[0], *own[1:])
        return output

    outputs = paged.run(run, *case.inputs, *other.inputs)
    for output, *inputs in zip(outputs, *case.inputs, strict=True):
        expected = case.definition(*(x.float() for x in inputs))
        assert_close(output, expected, 1e-2 if "dtype" in settings else 1e-4)


def test_a_sequence_goes_on_from_every_state_that_was_written(make_case):
    paged = PagedSequences(LAYERS, [[100, 9]], spare_blocks=100)
    case, layout = make_case(paged), paged.plan.layout
    expected = [case.definition(*inputs) for inputs in zip(*case.inputs, strict=True)]

    def run(spans, sources, rows, targets):
        chunks = [Chunk([0] * (end - start), start, paged.blocks[s]) for s, start, end in spans]
        moves = StateMoves(*(np.array(x, np.int32) for x in (sources, rows, targets)))
        step = paged.step(dataclasses.replace(made_up_batch(layout, chunks), states=moves))
        inputs = [torch.cat([x[s][start:end] for s, start, end in spans]) for x in case.inputs]
        wanted = torch.cat([expected[s][start:end] for s, start, end in spans])
        assert_close(case.operation(step, "layer", *inputs), wanted)

    # A sequence, and a position after which its state is written.
    writes = [(0, 1), (0, 70), (0, 70), (0, 90), (1, 1), (1, 2), (1, 3), (1, 4), (1, 4)]
    states = [[paged.free.pop() for _ in range(layout.state_blocks)] for _ in writes]
    rows = [90 * s + position - 1 for s, position in writes]
    run([(0, 0, 90), (1, 0, 4)], [[NO_BLOCK] * layout.state_blocks] * 2, rows, states)

    # The first is also the source of a fork, in the step that overwrites it.
    spans = [(s, position, position + 5) for s, position in writes] + [(0, 1, 3)]
    ends = np.cumsum([end - start for _, start, end in spans]) - 1
    run(spans, [*states, states[0]], ends, [*states, paged.free[: layout.state_blocks]])


def test_a_nan_stays_in_its_sequence(make_case):
    paged = PagedSequences(LAYERS)
    case = make_case(paged)
    case.inputs[0][1][0] = math.nan
    outputs = paged.run(lambda step, *x: case.operation(step, "layer", *x), *case.inputs)
    assert [bool(output.isnan().any()) for output in outputs] == [False, True, False, False, False]


def test_two_ranks_hold_the_halves_of_what_one_holds(make_case):
    def state_values(paged, case, inputs):
        paged.run(lambda step, *x: case.operation(step, "layer", *x), *inputs)
        layout = paged.plan.layout
        state = paged.pool[paged.blocks[0][: layout.state_blocks]].flatten()
        return state[: layout.groups[-1].rank_bytes(layout.ranks)].view(torch.float32)

    whole, half = (PagedSequences(LAYERS, [[9]], ranks=ranks) for ranks in (1, 2))
    case = make_case(whole)
    values = state_values(whole, case, case.inputs).chunk(2)[1]
    if make_case is scan:  # whose decay rates are those of the second rank's heads
        rate = -torch.logspace(-2, 0.5, HEADS)[2:]
        case = case._replace(operation=lambda s, n, x, dt, b, c: s.scan(n, x, dt, rate, b, c))
    elif make_case is convolution:  # whose state does not depend on its weights
        case = convolution(half, 1)._replace(inputs=case.inputs)
    shares = [[x[0].chunk(2, dim=1)[1]] for x in case.inputs]
    assert not values.isnan().all()
    torch.testing.assert_close(state_values(half, case, shares), values, equal_nan=True)
