"""A model as transformers builds it, with its parameters on the meta device and our modules in."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from splitserve.core.errors import StartupError
from splitserve.models.general.configuration import (
    configuration_words,
    model_class,
    modelling_words,
    one_line,
    read_config,
    text_keys,
)
from splitserve.models.general.experts import Experts, experts_like
from splitserve.models.general.families import MIXERS
from splitserve.models.general.mixer import Mixer
from splitserve.models.general.positions import settle_rope, take_long_factors

_CACHE_ARGUMENTS = {"cache", "cache_params", "layer_past", "past_key_values"}


class Skeleton:
    """Names are the whole model's. Of a multimodal one, only the decoder and the head count."""

    def __init__(
        self, stored: Mapping[str, Any], dtype: torch.dtype, has_long_rope: bool = False
    ) -> None:
        config = read_config(stored)
        self.text_config = config.get_text_config()
        self.is_multimodal = self.text_config is not config
        self.has_stored_towers = self.is_multimodal or "text_config" in stored
        self.states_tying = any(p.get("tie_word_embeddings") for p in (stored, text_keys(stored)))
        built = model_class(config)
        self.words = configuration_words(self.text_config) | modelling_words(config)
        settle_rope(self.text_config, text_keys(stored), modelling_words(config))
        if has_long_rope:
            take_long_factors(self.text_config)
        try:
            with torch.device("meta"):
                eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
                self.model = built._from_config(config, dtype=dtype, **eager).eval()
        except Exception as error:
            raise StartupError(f"transformers cannot build it: {one_line(error)}") from error
        self.model.requires_grad_(False)
        names = {module: name for name, module in self.model.named_modules()}
        if (head := self.model.get_output_embeddings()) is None:
            raise StartupError(f"{built.__name__} has no head that gives logits")
        self.head = names[head]
        self.decoder = names[self.model.get_decoder()]
        self._roots = (self.decoder, self.head) if self.is_multimodal else ("",)
        self.not_text = {n for n, _ in self.model.named_parameters() if not self.is_text(n)}
        for module, name in names.items():
            if not self.is_text(name):  # or the model would say that its device is theirs, meta
                module._parameters.clear()
        self.mixers: dict[str, Mixer] = {}
        self._put_ours_in()
        self.experts = {name: m for name, m in self.modules() if isinstance(m, Experts)}
        self._refuse_other_mixing()
        self._fill_constants()

    def is_text(self, name: str) -> bool:
        return any(is_within(name, root) for root in self._roots)

    def modules(self) -> Iterator[tuple[str, Any]]:
        return ((name, m) for name, m in list(self.model.named_modules()) if self.is_text(name))

    def tensors(self) -> dict[str, Tensor]:
        """Parameters and buffers. One that is tied is there under each of its names."""
        found = self.model.named_parameters(remove_duplicate=False)
        every = [*found, *self.model.named_buffers(remove_duplicate=False)]
        return {name: tensor for name, tensor in every if self.is_text(name)}

    def put(self, name: str, tensor: Tensor) -> None:
        parent, _, leaf = name.rpartition(".")
        module = self.model.get_submodule(parent)
        is_buffer = leaf in module._buffers
        setattr(module, leaf, tensor if is_buffer else nn.Parameter(tensor, requires_grad=False))

    def mixer_of(self, name: str) -> Mixer | None:
        """The one that this module or tensor lies in."""
        while name and name not in self.mixers:
            name = name.rpartition(".")[0]
        return self.mixers.get(name)

    def use_attention(self, implementation: str) -> None:
        configs = (getattr(module, "config", None) for module in self.model.modules())
        for config in {id(config): config for config in configs if config is not None}.values():
            config._attn_implementation = implementation

    def _refuse_other_mixing(self) -> None:
        """Anything but attention that looks at other tokens would see its neighbours in a batch."""
        model_name = type(self.model).__name__
        layers = set[nn.Module]()
        for name, module in self.modules():
            if isinstance(module, nn.ModuleList):
                layers.update(module)
            if self.mixer_of(name) or module in layers or isinstance(module, PreTrainedModel):
                continue
            convolves = any(isinstance(child, nn.Conv1d) for child in module.children())
            takes_cache = _CACHE_ARGUMENTS & inspect.signature(module.forward).parameters.keys()
            if convolves or (takes_cache and not any(map(_can_be_paged, module.modules()))):
                raise StartupError(
                    f"its {type(module).__name__} mixes tokens in a way that is not supported: "
                    "it takes no attention function, or keeps a state of its own"
                )
        for argument in ("position_ids", "logits_to_keep"):
            if argument not in inspect.signature(self.model.forward).parameters:
                raise StartupError(f"{model_name} takes no {argument}, which a packed batch needs")

    def _put_ours_in(self) -> None:
        for name, module in self.modules():
            if self.mixer_of(name):
                continue
            if mixer := MIXERS.get(type(module).__name__):
                self.mixers[name] = mixer(module, name)
        for name, module in self.modules():
            if hasattr(module, "is_concatenated"):  # by `use_experts_implementation`
                self.model.set_submodule(name, experts_like(module))

    def _fill_constants(self) -> None:
        """Buffers that checkpoints leave out, such as RoPE's frequencies, on the CPU."""
        owners: list[tuple[str, Any]] = []
        for name, module in self.model.named_modules():
            if isinstance(module, PreTrainedModel):
                owners.append((name, module))
            own = module._non_persistent_buffers_set
            constants = [leaf for leaf in own if module._buffers.get(leaf) is not None]
            if not constants or not self.is_text(name):
                continue
            for leaf in constants:
                like = getattr(module, leaf)
                unset = torch.nan if like.is_floating_point() else 0
                setattr(module, leaf, torch.full_like(like, unset, device="cpu"))
            owner = next(owner for root, owner in reversed(owners) if is_within(name, root))
            owner._init_weights(module)
            for leaf in constants:
                if getattr(module, leaf).isnan().any():
                    raise StartupError(f"transformers gives no value to its {name}.{leaf}")


def is_within(name: str, root: str) -> bool:
    return not root or name == root or name.startswith(root + ".")


def is_linear(module: nn.Module) -> bool:
    """A subclass, such as a router, may do anything with its weight."""
    return type(module) is nn.Linear


def _can_be_paged(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    calls_attention = code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names
    return calls_attention or type(module).__name__ in MIXERS
