"""What a model on the general path asks of a back end: the operations that use the cache."""

from typing import Protocol

from torch import Tensor


class CacheStep(Protocol):
    """One batch, with the pool. Its sequences' tokens lie end to end in the first axis.

    `layer` is a key of the model's `CachePlan`, and heads and parts are this rank's. Each operation
    stores what the layer keeps of these tokens, and goes on from what it kept of earlier ones.
    """

    token_ids: Tensor  # int64 [tokens]
    positions: Tensor  # int64 [tokens]
    sample_rows: Tensor  # int64 [samples]
    head_inputs: Tensor | None  # [tokens, hidden], for a draft head
    kept: dict[int, Tensor]  # the model puts each of its `kept_layers` here: [tokens, hidden]

    def attend(
        self,
        layer: str,
        query: Tensor,  # [tokens, heads, key_dim]
        key: Tensor | None,  # [tokens, kv_heads, key_dim]; None if `layer` has stored its own
        value: Tensor | None,  # [tokens, kv_heads, value_dim]
        scale: float,
        sinks: Tensor | None = None,  # [heads]: a logit that joins the softmax, with no value
        softcap: float | None = None,
    ) -> Tensor:
        """Causal, and within the layer's window: [tokens, heads, value_dim]."""

    def select(
        self,
        layer: str,
        query: Tensor,  # [tokens, index_heads, index_dim]
        key: Tensor,  # [tokens, index_dim]
        head_weights: Tensor,  # float32 [tokens, index_heads]
        count: int,
    ) -> Tensor:
        """The positions with the best sum of weight * relu(query . key), up to each token's own.

        int32 [tokens, at most `count`], padded with -1. Of equal scores, the earlier one wins.
        """

    def attend_latent(
        self,
        layer: str,
        query: Tensor,  # [tokens, heads, nope_dim + rope_dim]
        latent: Tensor,  # [tokens, latent_dim + rope_dim]
        key_up: Tensor,  # [heads, nope_dim, latent_dim]
        value_up: Tensor,  # [heads, value_dim, latent_dim]
        scale: float,
        selected: Tensor | None = None,  # from `select`: each token sees only these
    ) -> Tensor:
        """Multi-head latent attention: [tokens, heads, value_dim]."""

    def recall(
        self,
        layer: str,
        key: Tensor,  # [tokens, key_dim], of a windowed layer with one head
        value: Tensor,  # [tokens, value_dim]
        ratio: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of each token that ends a run of `ratio`: its position, and its window's contents.

        [ends], and twice [ends, window, dim]. Position 0 stands in for those before it.
        """

    def select_compressed(
        self,
        layer: str,
        query: Tensor,  # [tokens, index_heads, width]
        rows: Tensor,  # [ends, width], as `recall` orders them
        head_weights: Tensor,  # float32 [tokens, index_heads]
        count: int,
    ) -> Tensor:
        """Like `select`, among the rows of the runs that have ended."""

    def attend_compressed(
        self,
        layer: str,
        query: Tensor,  # [tokens, heads, dim]
        key: Tensor,  # [tokens, dim], which is also the value
        scale: float,
        sinks: Tensor,
        earlier: tuple[str, Tensor] | None = None,  # a compressed layer, and its new rows
        selected: Tensor | None = None,  # from `select_compressed`
    ) -> Tensor:
        """One softmax over the layer's window and the compressed rows. Shaped like `query`."""

    def convolve(
        self,
        layer: str,
        inputs: Tensor,  # [tokens, parts, channels]
        weight: Tensor,  # [parts, channels, width]; conv_values is channels * (width - 1)
        bias: Tensor | None,  # [parts, channels]
    ) -> Tensor:
        """Causal and depthwise, with no activation: [tokens, parts, channels]."""

    def delta_rule(
        self,
        layer: str,
        query: Tensor,  # [tokens, key_heads, key_dim]; this and `key` are not yet normalised
        key: Tensor,
        value: Tensor,  # [tokens, heads, value_dim], where heads is a multiple of key_heads
        log_decay: Tensor,  # float32 [tokens, heads], or [tokens, heads, key_dim] as in Kimi
        beta: Tensor,  # [tokens, heads]
    ) -> Tensor:
        """The gated delta rule, on a state [heads, key_dim, value_dim]. Shaped like `value`."""

    def scan(
        self,
        layer: str,
        inputs: Tensor,  # [tokens, heads, head_dim]
        time_step: Tensor,  # float32 [tokens, heads], with its bias, softplus and limits applied
        decay_rate: Tensor,  # float32 [heads]: A, which is negative
        b: Tensor,  # [tokens, groups, state_dim]
        c: Tensor,
    ) -> Tensor:
        """Mamba-2, on a state [heads, head_dim, state_dim]. Float32, like `inputs`, without D."""


class StepModel(Protocol):
    def __call__(self, step: CacheStep) -> Tensor | None:
        """The first rank returns the logits of `sample_rows`: [samples, vocab]."""
