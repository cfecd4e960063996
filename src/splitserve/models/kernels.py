"""The operations that the decoder is written in. `backends/reference.py` defines their results."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeVar

import torch

from splitserve.models.quantised import Weight

Array = TypeVar("Array")  # activations [tokens, width], or a norm's weight
Matrix = TypeVar("Matrix")  # a linear layer, stored as the device reads it best
Experts = TypeVar("Experts")  # a layer's router, and the experts that this rank holds
Step = TypeVar("Step")  # a `Batch` as the device reads it, with the pool


class Expert(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class Kernels(Protocol[Array, Matrix, Experts, Step]):  # type: ignore[misc]  # Step is invariant
    """Every rank has the whole of `hidden`. What gives a new one sums over the ranks."""

    def vector(self, weight: torch.Tensor) -> Array:
        """Store a norm's weight."""

    def matrix(self, weight: Weight, bias: torch.Tensor | None) -> Matrix:
        """Store a linear layer or an embedding table, given as [outputs, inputs]."""

    def gated_matrix(self, gate: Weight, up: Weight) -> Matrix:
        """Store the two halves of a SwiGLU for `norm_gated`."""

    def experts(self, router: torch.Tensor, own: range, experts: Iterable[Expert]) -> Experts:
        """Store the router, [all experts, hidden], and the experts that are numbered `own`."""

    def embed(self, table: Matrix | None, step: Step) -> Array:
        """The table's row for each token of the step. Only the first rank has the table."""

    def norm_linear(self, hidden: Array, norm: Array, matrix: Matrix) -> Array:
        """linear(rms_norm(hidden))"""

    def attend(
        self, qkv: Array, q_norm: Array | None, k_norm: Array | None, layer: int, step: Step
    ) -> Array:
        """Norm and rotate q and k, store k and v in the pool, and attend in the layer's window."""

    def add_linear(self, hidden: Array, x: Array, matrix: Matrix) -> Array:
        """hidden + the sum over the ranks of linear(x); may overwrite `hidden`."""

    def norm_gated(self, hidden: Array, norm: Array, gate_up: Matrix) -> Array:
        """silu(gate(x)) * up(x), where x = rms_norm(hidden)"""

    def add_experts(self, hidden: Array, norm: Array, experts: Experts) -> Array:
        """hidden + a weighted sum of the SwiGLUs that the router picks for rms_norm(hidden)"""

    def logits(self, hidden: Array, norm: Array, head: Matrix, step: Step) -> Array:
        """`norm_linear` of the step's `sample_rows` alone."""

    # The rest are for draft heads, and for the targets that feed them.

    def norm(self, hidden: Array, norm: Array) -> Array:
        """rms_norm(hidden), which can take the place of `hidden`."""

    def keep(self, hidden: Array, place: int, step: Step) -> None:
        """Copy it out, as that one of the step's `kept_layers`."""

    def head_inputs(self, target_width: int, step: Step) -> tuple[Array, Array]:
        """The head's own hidden states, and the target's. One of the two is zeros."""

    def norm_pair_linear(
        self, pair: tuple[Array, Array], norms: tuple[Array, Array], matrix: Matrix
    ) -> Array:
        """linear(the rms_norm of each, side by side)"""

    def token_ids(self, ids: torch.Tensor) -> Array:
        """Store the ids of a part of the vocabulary."""

    def some_logits(
        self, hidden: Array, norm: Array, head: Matrix, ids: Array, step: Step
    ) -> Array:
        """`logits`, where the head has a row for each of `ids`. The other tokens get -inf."""
