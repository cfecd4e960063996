"""The operations that the model definition is written in. `reference.py` defines their results."""

from typing import Protocol, TypeVar

import torch

Array = TypeVar("Array")  # activations [tokens, width], or a norm's weight
Matrix = TypeVar("Matrix")  # a linear layer, stored as the device reads it best
Step = TypeVar("Step")  # a `Batch` as the device reads it, with the pool


class Kernels(Protocol[Array, Matrix, Step]):  # type: ignore[misc]  # Step stays invariant
    def vector(self, weight: torch.Tensor) -> Array:
        """Store a norm's weight."""

    def matrix(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Matrix:
        """Store a linear layer or an embedding table, given as [outputs, inputs]."""

    def gated_matrix(self, gate: torch.Tensor, up: torch.Tensor) -> Matrix:
        """Store the two halves of a SwiGLU for `norm_gated`."""

    def embed(self, table: Matrix, step: Step) -> Array:
        """The table's row for each token of the step."""

    def norm_linear(self, hidden: Array, norm: Array, matrix: Matrix) -> Array:
        """linear(rms_norm(hidden))"""

    def attend(
        self, qkv: Array, q_norm: Array | None, k_norm: Array | None, layer: int, step: Step
    ) -> Array:
        """Norm and rotate q and k, store k and v in the pool, and attend causally over it."""

    def add_linear(self, hidden: Array, x: Array, matrix: Matrix) -> Array:
        """hidden + linear(x); may overwrite `hidden`."""

    def norm_gated(self, hidden: Array, norm: Array, gate_up: Matrix) -> Array:
        """silu(gate(x)) * up(x), where x = rms_norm(hidden)"""

    def logits(self, hidden: Array, norm: Array, head: Matrix, step: Step) -> Array:
        """`norm_linear` of the step's `sample_rows` alone."""
