"""Medusa's heads, as its authors and as vLLM store them."""

import itertools
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.models.description import Described
from splitserve.models.heads.tensors import HeadTensors, refuse_unknown_tokens


class Medusa:
    """From one token's last hidden state, head `k` guesses the token `k + 2` places on."""

    def __init__(
        self, folder: Path, target: Described, dtype: torch.dtype, device: torch.device
    ) -> None:
        tensors = HeadTensors(folder, _name)
        width, ids = target.hidden_size, torch.arange(target.vocab_size)
        if "token_map" in tensors:
            ids = tensors.token_ids("token_map", tensors.take("token_map").numel())
            refuse_unknown_tokens("token_map", ids, target.vocab_size)

        def read(name: str, *shape: int) -> Tensor:
            return tensors(name, *shape).to(device, dtype, copy=True)

        def read_linear(name: str) -> tuple[Tensor, Tensor | None]:
            bias = read(f"{name}.bias", width) if f"{name}.bias" in tensors else None
            return read(f"{name}.weight", width, width), bias

        def read_table(name: str) -> Tensor:
            if len(tensors.take(name)) == len(ids):
                return read(name, len(ids), width)
            return tensors(name, target.vocab_size, width)[ids].to(device, dtype)

        # The tensors say how many there are: some published configurations count too few.
        layers = max(_count(tensors, "blocks.0.layers.{}.weight"), 1)
        self.heads = max(_count(tensors, "blocks.{}.layers.0.weight"), 1)
        self._blocks = [
            [read_linear(f"blocks.{head}.layers.{layer}") for layer in range(layers)]
            for head in range(self.heads)
        ]
        if "lm_heads.1.weight" in tensors:
            self._tables = [read_table(f"lm_heads.{head}.weight") for head in range(self.heads)]
        else:
            self._tables = [read_table("lm_heads.0.weight")] * self.heads
        self._ids = ids.to(device)
        tensors.refuse_unread()

    def __call__(self, hidden_states: Tensor, heads: int) -> Tensor:
        """The likeliest token of each of the first `heads`: [rows, heads]."""
        guesses = []
        for block, table in zip(self._blocks[:heads], self._tables, strict=False):
            hidden = hidden_states.to(table.dtype)
            for weight, bias in block:
                hidden = hidden + F.silu(F.linear(hidden, weight, bias))
            guesses.append(F.linear(hidden, table).argmax(1))
        return self._ids[torch.stack(guesses, 1)]


def _name(stored: str) -> str:
    """vLLM's name for it."""
    name = re.sub(r"^medusa_heads?\.", "", stored)
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    name = re.sub(r"^(\d+)\.\d+\.weight", r"lm_heads.\1.weight", name)
    return "lm_heads.0.weight" if name == "lm_head.weight" else name


def _count(tensors: HeadTensors, pattern: str) -> int:
    return next(count for count in itertools.count() if pattern.format(count) not in tensors)
