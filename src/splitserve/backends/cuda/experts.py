"""A mixture of experts in five launches, whose shapes depend on the number of tokens alone."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.backends.cuda.card import Card, await_inputs
from splitserve.backends.cuda.panels import Panels
from splitserve.backends.cuda.products import Products, Routes
from splitserve.models.spec import MoeConfig


class Experts(NamedTuple):
    router: Panels
    own: range
    gate_up: Panels
    down: Panels


class ExpertLayer:
    def __init__(self, mixture: MoeConfig, products: Products, card: Card) -> None:
        self._mixture, self._products, self._card = mixture, products, card
        # `_route` counts in these, and `_combine` sets them back to zero.
        self._counts = torch.zeros(mixture.experts, dtype=torch.int32, device=card.device)

    def __call__(self, x: Tensor, experts: Experts, add_to: Tensor | None = None) -> Tensor:
        """The weighted sum over those of each token's picks that this rank holds."""
        routes, shares = self._route(x, experts)
        gated = self._products.routed(x, experts.gate_up, routes, self._mixture.experts, gated=True)
        outputs = self._products.routed(gated, experts.down, routes, self._mixture.experts)
        out, span = torch.empty_like(x) if add_to is None else add_to, 1024
        _combine[(len(x), triton.cdiv(x.shape[1], span))](
            out,
            outputs,
            routes.picks,
            shares,
            routes.counts,
            PER_TOKEN=self._mixture.per_token,
            WIDTH=x.shape[1],
            SPAN=span,
            ADD=add_to is not None,
            **self._card.early_launch,
        )
        return out

    def _route(self, x: Tensor, experts: Experts) -> tuple[Routes, Tensor]:
        mixture, tokens = self._mixture, len(x)
        logits = x.new_empty(tokens, mixture.experts, dtype=torch.float32)
        self._products(logits, x, experts.router)
        shares = logits.new_empty(tokens, mixture.per_token)
        routes = Routes(
            picks=self._counts.new_empty(tokens, mixture.per_token),
            counts=self._counts,
            members=self._counts.new_empty(len(experts.own), tokens),
        )
        _route[(tokens,)](
            *routes,
            shares,
            logits,
            FIRST_OWN=experts.own.start,
            OWN=len(experts.own),
            EXPERTS=mixture.experts,
            PADDED_EXPERTS=triton.next_power_of_2(mixture.experts),
            PER_TOKEN=mixture.per_token,
            PADDED_PER_TOKEN=triton.next_power_of_2(mixture.per_token),
            IS_NORMALISED=mixture.is_normalised,
            num_warps=1,
            **self._card.early_launch,
        )
        return routes, shares


@triton.jit
def _route(
    picks: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    FIRST_OWN: tl.constexpr,
    OWN: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    PADDED_PER_TOKEN: tl.constexpr,
    IS_NORMALISED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token with NaN or +inf in its logits picks nothing. Ties go to the lowest expert."""
    token, experts = tl.program_id(0), tl.arange(0, PADDED_EXPERTS)
    await_inputs(EARLY)
    scores = tl.load(logits + token * EXPERTS + experts, experts < EXPERTS, -float("inf"))
    odds = tl.exp(scores - tl.max(scores))
    total = tl.sum(odds)
    odds = tl.where(total >= 1, odds, -1.0)  # false for NaN; -1 marks what cannot be picked

    places = tl.arange(0, PADDED_PER_TOKEN)
    chosen, weights = tl.full(places.shape, -1, tl.int32), tl.zeros(places.shape, tl.float32)
    for place in range(PER_TOKEN):
        best, expert = tl.max(odds, 0, return_indices=True)
        chosen = tl.where(places == place, expert - FIRST_OWN, chosen)
        weights = tl.where(places == place, best, weights)
        odds = tl.where(experts == expert, -1.0, odds)
    if IS_NORMALISED:
        total = tl.sum(weights)
    is_own = (weights >= 0) & (chosen >= 0) & (chosen < OWN)
    pairs = token * PER_TOKEN + places
    tl.store(picks + pairs, tl.where(is_own, chosen, -1), places < PER_TOKEN)
    tl.store(shares + pairs, tl.where(is_own, weights / total, 0.0), places < PER_TOKEN)
    # Tokens race for their places in an expert's list. No result depends on the place.
    taken = tl.atomic_add(counts + chosen, 1, is_own, sem="relaxed")
    tl.store(members + chosen * tl.num_programs(0) + taken, pairs, is_own)


@triton.jit
def _combine(
    out: tl.tensor,
    outputs: tl.tensor,  # [pairs, width]
    picks: tl.tensor,
    shares: tl.tensor,
    counts: tl.tensor,
    PER_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    target, is_column = out + token * WIDTH + columns, columns < WIDTH
    await_inputs(EARLY)
    sums = tl.zeros([SPAN], tl.float32)
    for place in tl.static_range(PER_TOKEN):
        pair = token * PER_TOKEN + place
        expert = tl.load(picks + pair)
        output = tl.load(outputs + pair * WIDTH + columns, is_column & (expert >= 0), 0.0)
        sums += tl.load(shares + pair) * output.to(tl.float32)
        tl.store(counts + expert, 0, (expert >= 0) & (tl.program_id(1) == 0))
    if ADD:
        sums += tl.load(target, is_column, 0.0)
    tl.store(target, sums, is_column)
