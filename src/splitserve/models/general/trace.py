"""Runs a skeleton once on zeros, to see what its layers really ask of attention.

No weight takes memory and no product is computed, so a model of any size takes about a second.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from splitserve.core.errors import StartupError, unsupported
from splitserve.models.cache_plan import AttentionCache
from splitserve.models.general.attention import check_options
from splitserve.models.general.configuration import one_line
from splitserve.models.general.skeleton import Skeleton
from splitserve.models.general.spec import AttentionLayer

_NAME = "splitserve_trace"
_TOKENS = 3
_PRODUCTS = (torch.addmm, Tensor.matmul, Tensor.__matmul__)  # as GPT-2 and Falcon write theirs
_FAR_POSITION = 70_001  # masks are also read here, where no prompt of the check at start reaches


class Trace(TorchFunctionMode):
    """It spoils the skeleton for anything but reading its shapes."""

    def __init__(self, skeleton: Skeleton) -> None:
        super().__init__()
        self.attention: dict[str, AttentionLayer] = {}
        self.picks: dict[str, int] = {}  # by `Experts`: how many a token picks
        self.order: list[str] = []  # the attention modules and mixers, as they ran
        # By module: the torch functions that it and those inside it called.
        self.functions = defaultdict[str, set[str]](set)
        self._skeleton = skeleton
        self._running: list[str] = []
        self._keys: list[tuple[Tensor, Tensor, str]] = []
        self._prepare()
        ids = torch.zeros(1, _TOKENS, dtype=torch.int64)
        inputs = {"position_ids": torch.arange(_TOKENS)[None], "logits_to_keep": ids[0, :1]}
        try:
            with torch.no_grad(), self:
                self.logits = skeleton.model(input_ids=ids, use_cache=False, **inputs).logits
        except StartupError:
            raise
        except Exception as error:
            where = type(skeleton.model.get_submodule(self._running[-1])).__name__
            raise StartupError(f"its {where} does not run: {one_line(error)}") from error
        for name in self.attention:
            if "arange" in self.functions[name]:
                raise self._refusal(name, "takes positions from the order of a batch's tokens")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._running:
            self.functions[self._running[-1]].add(func.__name__.strip("_"))
        if func is F.linear and len(args) > 1:
            if args[0].shape[-1] != args[1].shape[1]:
                raise ValueError(f"{args[0].shape[-1]} values go into {args[1].shape[1]} inputs")
            return args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        if func in _PRODUCTS and args[-1].dim() == 2 and not any(args[-1].stride()):  # a weight
            return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[1])
        if func is F.embedding:
            return args[1].new_zeros(*args[0].shape, args[1].shape[1])
        return func(*args, **(kwargs or {}))

    def _prepare(self) -> None:
        skeleton = self._skeleton
        for name, tensor in skeleton.tensors().items():
            if tensor.is_meta:
                skeleton.put(name, torch.zeros((), dtype=tensor.dtype).expand(tensor.shape))
        for name, module in skeleton.model.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter, name))
            module.register_forward_hook(self._leave)
            module.traced_attention = functools.partial(self._attend, name)
        for name, mixer in skeleton.mixers.items():
            mixer.module.forward = functools.partial(self._mix, name)
        for name, experts in skeleton.experts.items():
            experts.forward = functools.partial(self._route, name)  # type: ignore[method-assign]
        skeleton.use_attention(_NAME)

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)

    def _leave(self, *_: object) -> None:
        name = self._running.pop()
        if self._running:
            self.functions[self._running[-1]] |= self.functions[name]

    def _mix(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._ran(name)
        mixer = self._skeleton.mixers[name]
        step: Any = _ZeroStep(mixer.inner_caches)
        return mixer.forward(step, *args, **kwargs)

    def _route(self, name: str, hidden: Tensor, picks: Tensor, shares: Tensor) -> Tensor:
        if not picks.shape[1] or not self._skeleton.experts[name].width:
            raise StartupError("a token picks no expert, or the experts have a width of 0")
        self.picks[name] = picks.shape[1]
        return torch.zeros_like(hidden)

    def _attend(
        self, name: str, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any
    ) -> Tensor:
        self._ran(name)
        module = self._skeleton.model.get_submodule(name)
        check_options(module, options)
        if not hasattr(mask, "causal_window"):
            raise self._refusal(name, "has a mask or a bias of its own, such as ALiBi's")
        if (size := mask.local_size) is not None and size < 1:  # Qwen2-MoE's unused mask has 0
            raise unsupported("sliding_window", size, "1 or more, where layers are sliding")
        if mask.causal_window is None or not getattr(module, "is_causal", True):
            raise self._refusal(name, "is bidirectional, or has a mask of its own")
        heads, kv_heads = query.shape[1], key.shape[1]
        rows = {(len(each), each.shape[2]) for each in (query, key, value)}
        if rows != {(1, _TOKENS)} or value.shape[1] != kv_heads or heads % kv_heads:
            raise self._refusal(name, "attends to something other than its tokens, head by head")
        window, is_chunked = mask.causal_window
        dims = {"key_dim": key.shape[3], "value_dim": value.shape[3]}
        cache = AttentionCache(heads=kv_heads, window=window, is_chunked=is_chunked, **dims)
        same = (owner for k, v, owner in self._keys if k is key and v is value)
        owner = next((each for each in same if self.attention[each].cache == cache), name)
        self._keys.append((key, value, name))
        self.attention[name] = AttentionLayer(heads, cache, owner)
        return query.new_zeros(1, _TOKENS, heads, cache.value_dim)

    def _ran(self, name: str) -> None:
        if name in self.order:
            raise self._refusal(name, "runs more than once for a token")
        self.order.append(name)

    def _refusal(self, name: str, fault: str) -> StartupError:
        kind = type(self._skeleton.model.get_submodule(name)).__name__
        return StartupError(f"its {kind} {fault}, which is not supported")


class _ZeroStep:
    """A `CacheStep` whose results have the right shapes."""

    def __init__(self, caches: Mapping[str, Any]) -> None:
        self._caches = caches
        self.positions = torch.arange(_TOKENS)
        self.token_ids, self.sample_rows = torch.zeros_like(self.positions), self.positions[:1]

    def attend(self, layer: str, query: Tensor, key: Tensor, value: Any, *_: Any, **__: Any) -> Any:
        return query.new_zeros(*query.shape[:2], (query if value is None else value).shape[2])

    def select(self, *_: Any, **__: Any) -> Tensor:
        return torch.zeros(_TOKENS, 1, dtype=torch.int32)

    def attend_latent(
        self, layer: str, query: Tensor, latent: Tensor, key_up: Tensor, value_up: Tensor, *_: Any
    ) -> Tensor:
        return query.new_zeros(_TOKENS, *value_up.shape[:2])

    def recall(self, layer: str, key: Tensor, value: Tensor, ratio: int) -> tuple[Tensor, ...]:
        """No run ends."""
        window = self._caches[layer].window
        return self.positions[:0], *(x.new_zeros(0, window, x.shape[1]) for x in (key, value))

    select_compressed = select

    def convolve(self, layer: str, inputs: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.zeros_like(inputs)

    def delta_rule(self, layer: str, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
        return torch.zeros_like(value)

    scan = attend_compressed = convolve


def _traced_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return module.traced_attention(query, key, value, attention_mask, **options), None


def _traced_mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> Tensor:
    """Anything that a model computes from this tensor lacks its attribute."""
    mask: Any = torch.zeros(1, 1, _TOKENS, _TOKENS)
    mask.local_size = local_size
    mask.causal_window = _causal_window(mask_function, local_size or 0)
    return mask  # type: ignore[no-any-return]


def _causal_window(mask_function: Callable[..., Tensor], size: int) -> tuple[int, bool] | None:
    """The window and whether it is chunked, if the mask is exactly one that the cache has."""
    queries = torch.tensor([0, 1, max(size - 1, 0), size, size + 1, _FAR_POSITION])[:, None]
    keys, zero = torch.arange(max(size, _FAR_POSITION) + 3)[None], torch.zeros(1, 1).long()
    try:
        seen = mask_function(zero, zero, queries, keys).expand(len(queries), keys.shape[1])
    except (IndexError, RuntimeError):  # it looks tokens up in a table
        return None
    causal = keys <= queries
    if not size:
        return (0, False) if torch.equal(seen, causal) else None
    if torch.equal(seen, causal & (keys > queries - size)):
        return size, False
    return (size, True) if torch.equal(seen, causal & (keys // size == queries // size)) else None


AttentionInterface.register(_NAME, _traced_attention)
AttentionMaskInterface.register(_NAME, _traced_mask)
