"""Linear layers on `Panels`. Sizes alone choose a launch: nothing is tuned as it runs."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.panels import Panels
from splitserve.backends.cuda.product_kernel import product


class ProductTile(NamedTuple):
    tokens: int
    rows: int  # of the weight
    warps: int
    resident: int  # the programs that share a processor


# Few tokens need many small programs, to keep enough reads in flight. Many need large tiles.
TILES = (ProductTile(16, 64, 4, 4), ProductTile(64, 64, 4, 2), ProductTile(128, 128, 8, 1))
MAX_STAGES = 6
MAX_SPLITS, MIN_SPLIT_PANELS = 8, 4
BAND = 8  # tiles of tokens that run side by side, and so share their weights in the L2 cache


class Routes(NamedTuple):
    """Who goes to which of this rank's experts. A pair is one of a token's picks."""

    picks: Tensor  # [tokens, per token]: the expert, or -1
    counts: Tensor  # [experts]
    members: Tensor  # [experts, tokens]: each expert's pairs, as places in `picks`, in any order


class Products:
    def __init__(self, card: Card) -> None:
        self._card = card
        sums = max(tile.tokens * tile.rows * tile.resident for tile in TILES)
        self._partials = torch.empty(card.processors * sums, device=card.device)
        programs = card.processors * max(tile.resident for tile in TILES)
        self._arrivals = torch.zeros(programs, dtype=torch.int32, device=card.device)

    def __call__(
        self,
        out: Tensor,
        x: Tensor,
        weight: Panels,
        bias: Tensor | None = None,
        *,
        add: bool = False,
        gated: bool = False,
    ) -> Tensor:
        """Write or add x @ weight.T to `out`. If `gated`, silu(its first half) * its second."""
        tile = _tile(len(x), x.dtype)
        self._launch(tile, triton.cdiv(len(x), tile.tokens), out, x, weight, bias, None, add, gated)
        return out

    def routed(
        self, x: Tensor, weights: Panels, routes: Routes, all_experts: int, *, gated: bool = False
    ) -> Tensor:
        """A row for each pair, from one for each token or pair. Other ranks' are not written."""
        pairs = routes.picks.numel()
        # An expert that gets more than the mean should seldom need a second tile.
        tile = _tile(min(2 * pairs // all_experts, len(routes.picks)), x.dtype)
        tiles = min(pairs, pairs // tile.tokens + len(weights.values))
        out = x.new_empty(pairs, weights.rows // (2 if gated else 1))
        self._launch(tile, tiles, out, x, weights, None, routes, False, gated)
        return out

    def _launch(
        self,
        tile: ProductTile,
        tiles: int,
        out: Tensor,
        x: Tensor,
        weight: Panels,
        bias: Tensor | None,
        routes: Routes | None,
        add: bool,
        gated: bool,
    ) -> None:
        card, (matrices, panels, _, span) = self._card, weight.values.shape
        row_tiles = triton.cdiv(weight.rows, tile.rows)
        # Where the tiles are too few to fill the GPU, each is split by its inputs.
        room = card.processors * tile.resident // (tiles * row_tiles)
        splits = max(1, min(room, MAX_SPLITS, panels // MIN_SPLIT_PANELS))
        x_bytes = weight.parts * tile.tokens * x.itemsize
        stage_bytes = span * (tile.rows * weight.values.itemsize + x_bytes)
        stages = int(0.85 * card.shared_bytes / tile.resident / stage_bytes)
        stages += card.capability < 90  # there the last stage is held in registers
        band = min(tiles, BAND)
        product[(band, row_tiles * splits, triton.cdiv(tiles, band))](
            out,
            x,
            bias,
            routes and routes.counts,
            routes and routes.members,
            self._partials,
            self._arrivals,
            len(routes.picks if routes else x),
            splits,
            **weight.arguments(card),
            EXPERTS=matrices,
            PADDED_EXPERTS=triton.next_power_of_2(matrices),
            COPIES=len(out) // len(x),
            ADD=add,
            GATED=gated,
            TOKENS=tile.tokens,
            ROWS=tile.rows,
            STAGES=max(2, min(stages, MAX_STAGES)),
            num_warps=tile.warps,
            **card.early_launch,
        )


def _tile(tokens: int, dtype: torch.dtype) -> ProductTile:
    if dtype == torch.float32:  # no matrix unit does true float32, so tiles live in registers
        return TILES[0]
    return next((tile for tile in TILES if tokens <= tile.tokens), TILES[-1])
