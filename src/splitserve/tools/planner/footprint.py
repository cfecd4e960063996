"""What each rank of a worker holds of a model, counted from its configuration."""

from typing import NamedTuple

from splitserve.models.spec import ModelSpec


class Footprint(NamedTuple):
    """Of one rank. Weights are counted without norms and biases."""

    dense: int  # weights in attention and in plain MLPs
    routers: int  # which every rank has whole, and unquantised
    expert: int  # weights in one expert, over all layers
    experts: int
    table: int  # weights in the head, which the first rank alone has
    tables: int  # 2 if the embedding is not the head
    value_bytes: int  # of an unquantised weight
    weight_bytes: float  # of one in a layer
    table_bytes: float  # of one in a table
    token_bytes: int  # of KV

    @classmethod
    def of(cls, spec: ModelSpec, ranks: int, value_bytes: int, has_8_bit_kv: bool) -> "Footprint":
        own, mixture, quantisation = spec.per_rank(ranks), spec.mixture, spec.quantisation
        sparse = sum(map(spec.has_experts, range(spec.layers)))
        widths = spec.layers * 2 * (own.heads + own.kv_heads) * spec.head_dim
        widths += (spec.layers - sparse) * 3 * own.intermediate_size
        weight_bytes = quantisation.weight_bytes if quantisation else value_bytes
        return cls(
            dense=spec.hidden_size * widths,
            routers=spec.hidden_size * sparse * mixture.experts if mixture else 0,
            expert=spec.hidden_size * sparse * 3 * mixture.width if mixture else 0,
            experts=mixture.experts // ranks if mixture else 0,
            table=spec.hidden_size * spec.vocab_size,
            tables=2 - spec.tied_embeddings,
            value_bytes=value_bytes,
            weight_bytes=weight_bytes,
            table_bytes=weight_bytes
            if quantisation and quantisation.covers_tables
            else value_bytes,
            token_bytes=own.kv_token_bytes(1 if has_8_bit_kv else value_bytes),
        )

    @property
    def dense_bytes(self) -> float:
        """What every token passes in the layers."""
        return self.dense * self.weight_bytes + self.routers * self.value_bytes

    @property
    def layer_bytes(self) -> float:
        return self.dense_bytes + self.experts * self.expert * self.weight_bytes

    @property
    def first_rank_bytes(self) -> float:
        """All ranks have as many blocks, so this is what limits the pool."""
        return self.layer_bytes + self.tables * self.table * self.table_bytes
