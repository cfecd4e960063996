"""The weights that one rank holds of a model, and those that a token passes through."""

from typing import NamedTuple

from splitserve.models.description import Described
from splitserve.models.spec import ModelSpec


class Experts(NamedTuple):
    """A model's routed experts. The sizes are of one expert, over all layers."""

    experts: int
    per_token: int
    weights: float = 0
    weight_bytes: float = 0


class Footprint(NamedTuple):
    """Weights are counted without norms and biases."""

    ranks: int
    dense: float  # the weights in the layers that every token passes, with the routers
    dense_bytes: float
    routed: Experts | None
    head: int  # the first rank alone has this and the embedding
    head_bytes: float
    table_bytes: float  # of the head and the embedding

    @classmethod
    def of(cls, spec: Described, ranks: int, value_bytes: int) -> "Footprint":
        quantisation = spec.quantisation
        weight_bytes = quantisation.weight_bytes if quantisation else value_bytes
        table_weight_bytes: float = value_bytes
        if quantisation and quantisation.covers_tables:
            table_weight_bytes = weight_bytes
        routed = _routed(spec, weight_bytes)
        head = spec.hidden_size * spec.vocab_size
        table_bytes = _table_weights(spec) * table_weight_bytes
        if isinstance(spec, ModelSpec):
            split, routers = _tuned_dense_weights(spec, ranks)
            dense, dense_bytes = (
                float(split + routers),
                split * weight_bytes + routers * value_bytes,
            )
        else:
            dense = (
                spec.body_weights - (routed.per_token * routed.weights if routed else 0)
            ) / ranks
            dense_bytes = spec.weight_bytes(value_bytes, ranks) - table_bytes
            dense_bytes -= routed.experts * routed.weight_bytes / ranks if routed else 0
        return cls(ranks, dense, dense_bytes, routed, head, head * table_weight_bytes, table_bytes)

    @property
    def layer_bytes(self) -> float:
        routed = self.routed
        return self.dense_bytes + (
            routed.experts * routed.weight_bytes / self.ranks if routed else 0
        )

    @property
    def first_rank_bytes(self) -> float:
        """All ranks have as many blocks, so this is what limits the pool."""
        return self.layer_bytes + self.table_bytes


def active_weights(spec: Described) -> float:
    """All but the experts that a token does not pick."""
    routed = _routed(spec)
    return spec.weights - ((routed.experts - routed.per_token) * routed.weights if routed else 0)


def _table_weights(spec: Described) -> float:
    return active_weights(spec) - spec.body_weights


def _routed(spec: Described, weight_bytes: float = 0) -> Experts | None:
    if not isinstance(spec, ModelSpec):
        counts = spec.expert_counts
    elif moe := spec.mixture:
        layers = sum(map(spec.has_experts, range(spec.layers)))
        counts = moe.experts, moe.per_token, moe.experts * layers * 3 * spec.hidden_size * moe.width
    else:
        counts = None
    if not counts:
        return None
    experts, per_token, weights = counts
    return Experts(experts, per_token, weights / experts, weights / experts * weight_bytes)


def _tuned_dense_weights(spec: ModelSpec, ranks: int) -> tuple[int, int]:
    """A rank's share of attention and of plain MLPs, and the routers, which it has whole."""
    own = spec.per_rank(ranks)
    sparse = sum(map(spec.has_experts, range(spec.layers)))
    widths = spec.layers * 2 * (own.heads + own.kv_heads) * spec.head_dim
    widths += (spec.layers - sparse) * 3 * own.intermediate_size
    routers = sparse * spec.mixture.experts if spec.mixture else 0
    return spec.hidden_size * widths, spec.hidden_size * routers
