"""Reads a rank's share of a general model, a tensor at a time, from the files to its device."""

import re
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE, Ranks
from splitserve.models.general.attention import PagedAttention
from splitserve.models.general.experts import Experts
from splitserve.models.general.mixer import Cut, rows
from splitserve.models.general.model import GeneralModel
from splitserve.models.general.sharding import attention_cuts, mlp_cuts
from splitserve.models.general.skeleton import Skeleton, is_linear
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.general.tensor_names import TensorNames
from splitserve.models.linear import StoredLinear
from splitserve.models.quantised import Weight, join_rows
from splitserve.models.stored_experts import STACKED, fused_layout
from splitserve.models.weights import ALL, SafetensorsWeights


def load_model(
    spec: GeneralSpec,
    weights: SafetensorsWeights,
    dtype: torch.dtype,
    device: torch.device,
    ranks: Ranks = ALONE,
    context_tokens: int = 0,
) -> tuple[GeneralModel, SafetensorsWeights]:
    """Also returns the text model's tensors, for `refuse_unread` and `digest`."""
    spec.check_ranks(ranks.count)
    skeleton = Skeleton(spec.stored, dtype, spec.has_long_rope(context_tokens))
    cuts, attention = _shard(spec, skeleton, ranks)
    reader = _Reader(skeleton, weights, cuts, dtype, device, ranks)
    reader.read()
    for mixer in skeleton.mixers.values():
        mixer.loaded()
    return GeneralModel(skeleton, attention, has_head=ranks.index == 0), reader.weights


def _shard(
    spec: GeneralSpec, skeleton: Skeleton, ranks: Ranks
) -> tuple[dict[str, Cut], dict[str, PagedAttention]]:
    by_module = {name: mixer.shard(ranks) for name, mixer in skeleton.mixers.items()}
    if ranks.count == 1:
        return {}, {name: PagedAttention(name, layer) for name, layer in spec.attention.items()}
    for name in spec.mlps:
        by_module[name] = mlp_cuts(skeleton.model.get_submodule(name), ranks, spec.quantisation)
    split = {
        name: attention_cuts(skeleton, name, layer, ranks, spec.quantisation)
        for name, layer in spec.attention.items()
    }
    # Layers that share K and V must have the same heads of them.
    whole = {spec.attention[name].owner for name, cuts in split.items() if not cuts}
    attention = {}
    for name, layer in spec.attention.items():
        attention[name] = PagedAttention(name, layer, ranks if layer.owner in whole else ALONE)
        if layer.owner not in whole:
            by_module[name] = split[name]
            module = skeleton.model.get_submodule(name)
            if module.num_key_value_groups > 1:
                module.num_key_value_groups = layer.heads // max(layer.cache.heads, ranks.count)
    cuts = {f"{name}.{leaf}": cut for name, own in by_module.items() for leaf, cut in own.items()}
    if ranks.index:
        cuts[f"{skeleton.head}.weight"] = rows(slice(0, 0))
    return cuts, attention


class _Summed(nn.Module):
    """A linear layer whose inputs are split between the ranks."""

    def __init__(self, share: nn.Module, bias: Tensor | None, ranks: Ranks) -> None:
        super().__init__()
        self.share, self.bias, self.ranks = share, bias, ranks

    @property
    def weight(self) -> Any:
        return self.share.weight

    def forward(self, inputs: Tensor) -> Tensor:
        total: Tensor = self.share(inputs).float().contiguous()
        self.ranks.all_reduce(total)
        return (total if self.bias is None else total + self.bias).to(inputs.dtype)


class _Reader:
    def __init__(
        self,
        skeleton: Skeleton,
        weights: SafetensorsWeights,
        cuts: dict[str, Cut],
        dtype: torch.dtype,
        device: torch.device,
        ranks: Ranks,
    ) -> None:
        self._names = TensorNames(skeleton)
        self.weights = weights.renamed(self._names)
        self._skeleton, self._cuts, self._ranks = skeleton, cuts, ranks
        self._dtype, self._device = dtype, device
        self._tied = skeleton.model.get_expanded_tied_weights_keys(all_submodels=True)
        # A wrapper may tie by default, as Mistral 3's does, where the checkpoint has its own head.
        if not skeleton.states_tying and (head := f"{skeleton.head}.weight") in self.weights:
            self._tied = {name: source for name, source in self._tied.items() if name != head}
        self._in_float32 = [key.replace("*", ".*") for key in skeleton.model._get_dtype_plan(dtype)]

    def read(self) -> None:
        skeleton, model = self._skeleton, self._skeleton.model
        for name, module in skeleton.modules():
            if isinstance(module, Experts):
                self._read_experts(name, module)
            elif is_linear(module) and not self._stays_plain(name):
                model.set_submodule(name, self._linear(name, module))
        tensors = skeleton.tensors()
        for name, tensor in tensors.items():
            if not tensor.is_meta:  # a constant, or loaded above
                skeleton.put(name, tensor.to(self._device))
            elif name not in self._tied:
                skeleton.put(name, self._tensor(name, tensor))
        for name, source in self._tied.items():
            if name in tensors:
                self._refuse_untied(name, source, tensors[name])
                skeleton.put(name, _taken(model.get_parameter(source), self._cuts.get(name)))

    def _stays_plain(self, name: str) -> bool:
        mixer, weight = self._skeleton.mixer_of(name), f"{name}.weight"
        if mixer and name.removeprefix(f"{mixer.name}.") in mixer.plain:
            return True
        is_unused_head = name == self._skeleton.head and self._ranks.index > 0
        return is_unused_head or weight in self._tied or weight in self._tied.values()

    def _linear(self, name: str, like: Any) -> nn.Module:
        cut = self._cuts.get(f"{name}.weight")
        weight = self._matrix(f"{name}.weight", like.weight)
        bias = None if like.bias is None else self._tensor(f"{name}.bias", like.bias)
        dtype = self._dtype_of(f"{name}.weight", like.weight)
        if cut and cut.axis == 1:
            return _Summed(StoredLinear(weight, None, dtype, self._device), bias, self._ranks)
        return StoredLinear(weight, bias, dtype, self._device)

    def _matrix(self, name: str, like: Tensor) -> Weight:
        shape, cut = (like.shape[0], like.shape[1]), self._cuts.get(name, rows(ALL))
        if cut.axis == 1:
            return self.weights.matrix(name, shape, ALL, *cut.runs)
        parts = [self.weights.matrix(name, shape, run, ALL) for run in cut.runs]
        return parts[0] if len(parts) == 1 else join_rows(parts)

    def _tensor(self, name: str, like: Tensor) -> Tensor:
        """One that is kept plain, whatever its form in the checkpoint."""
        cut, dtype = self._cuts.get(name), self._dtype_of(name, like)
        module = self._skeleton.model.get_submodule(name.rpartition(".")[0])
        if isinstance(module, nn.Linear) and name.endswith(".bias"):
            of_weight = self._cuts.get(name.removesuffix("bias") + "weight")
            cut = of_weight if of_weight and of_weight.axis == 0 else None
        if cut == rows(slice(0, 0)):
            return torch.empty(0, *like.shape[1:], dtype=dtype, device=self._device)
        if like.dim() == 2 and like.is_floating_point() and not isinstance(module, nn.Embedding):
            weight = self._matrix(name, like)
            share = weight if isinstance(weight, Tensor) else weight.widened()
        elif name in self.weights or len(parts := self._names.parts(name)) == 1:
            share = _taken(self.weights.tensor(name, *like.shape), cut)
        else:
            shape = len(like) // len(parts), *like.shape[1:]
            share = _taken(torch.cat([self.weights.tensor(part, *shape) for part in parts]), cut)
        return share.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _read_experts(self, name: str, experts: Experts) -> None:
        layout = fused_layout(self._skeleton.text_config.model_type)
        layout = experts.layout if layout == STACKED else layout
        experts.ranks = self._ranks
        for index in range(experts.count)[self._ranks.share(experts.count)]:
            experts.own[index] = []
            for projection, shape in experts.shapes.items():
                weight = self.weights.expert(name, index, projection, shape, layout=layout)
                bias = None
                if experts.has_bias:
                    bias = self.weights.expert_bias(name, index, projection, shape, layout)
                    if bias is None:
                        raise StartupError(f"the checkpoint has no {projection} bias for {name}")
                experts.own[index].append(StoredLinear(weight, bias, self._dtype, self._device))

    def _refuse_untied(self, name: str, source: str, like: Tensor) -> None:
        """Some tied checkpoints store the tensor twice."""
        if self._ranks.index == 0 and name in self.weights:
            first, second = (self.weights.tensor(each, *like.shape) for each in (name, source))
            if not torch.equal(first, second):
                raise StartupError(f"tie_word_embeddings is set, but {name} is not the embedding")

    def _dtype_of(self, name: str, like: Tensor) -> torch.dtype:
        is_kept = like.is_floating_point() and any(re.search(p, name) for p in self._in_float32)
        return torch.float32 if is_kept else like.dtype


def _taken(tensor: Tensor, cut: Cut | None) -> Tensor:
    if cut is None:
        return tensor
    return torch.cat([tensor[(*[ALL] * cut.axis, run)] for run in cut.runs], cut.axis)
