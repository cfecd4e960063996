"""How a module of ours takes over from one of transformers', whose weights it goes on using."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from splitserve.engine.ranks import Ranks
from splitserve.models.cache_plan import LayerCache
from splitserve.models.general.step import CacheStep


class Cut(NamedTuple):
    """A rank's share of a parameter: these runs of one axis, joined in this order."""

    axis: int
    runs: tuple[slice, ...]


def rows(*runs: slice) -> Cut:
    """Of a linear layer's weight, these are outputs, and its bias is cut with them."""
    return Cut(0, runs)


def columns(run: slice) -> Cut:
    """Of a linear layer's weight, these are inputs, and the layer then sums over the ranks."""
    return Cut(1, (run,))


class Mixer:
    """Runs in place of one module's `forward`. The module stays in the model, under its name.

    It is made while the parameters are still on the meta device, and raises StartupError for what
    it would not run exactly. A worker then calls `shard`, loads the weights, and calls `loaded`.
    Loading turns each `nn.Linear` into a `StoredLinear`, so call it and do not read its `weight`.

    A model is described by one `forward` on the CPU, with no `shard` or `loaded` before it: every
    parameter, every linear layer's output and every result of the step is then zeros.

    Nothing inside the module is split between ranks except as `shard` says. The exception is an
    `Experts` that the mixer puts there, which is loaded and split like any other.
    """

    cache: LayerCache | None = None  # of the whole model, not of one rank
    inner_caches: Mapping[str, LayerCache] = {}  # any others, under names that begin with its own
    plain: tuple[str, ...] = ()  # linear layers inside it that stay `nn.Linear`, unquantised

    def __init__(self, module: Any, name: str) -> None:
        self.module = module
        self.name = name  # the module's in the model, and the `layer` of the step's operations

    def divides(self, ranks: int) -> bool:
        """Whether it can be split over so many ranks, which are more than 1."""
        return False

    def shard(self, ranks: Ranks) -> dict[str, Cut]:
        """Sets the module's sizes to this rank's, so that its own `forward` runs on the share.

        Returns the cuts by parameter, such as `o_proj.weight`. Every rank holds the others whole.
        It is called for a single rank too. The module's `config` is shared, and must not change.
        """
        return {}

    def loaded(self) -> None:
        """The weights are on the device, and anything that follows from them can be worked out."""

    def forward(self, step: CacheStep, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the module's own does, for a packed batch [1, tokens, ...].

        `attention_mask` and `cache` mean nothing here. Positions are `step.positions`.
        """
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """For the check at start: one whole sequence, with eager attention and no cache."""
        return type(self.module).forward(self.module, *args, **kwargs)
