"""The two configurations: how they are written, and what can be refused before a model loads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from splitserve.config import Config, load_config
from splitserve.config.sources import check_known, from_file
from splitserve.core.errors import SplitserveError
from splitserve.models import description
from splitserve.models.checkpoint import fetch_checkpoint, fetch_description
from splitserve.models.weight_checks import weight_files
from splitserve.text.tokenizer import Tokenizer

_PAIR = r"\s*[\w-]+\s*="
# What can change a token's arithmetic, beside the checkpoint, its dtype, the device and the ranks.
_MEASURED = {"model_impl", "quantization", "kv_cache_dtype", "block_size"}
_MEASURED |= {"max_num_seqs", "max_num_batched_tokens"}


@dataclass(frozen=True, kw_only=True)
class Side:
    name: str
    config: Config
    folder: Path  # of one commit, wherever the hub's branch moves during the run
    dtype: str
    device: str
    ranks: int
    vocab_size: int
    max_model_len: int

    @property
    def arithmetic(self) -> dict[str, object]:
        chosen = self.config.model_dump(include=_MEASURED, exclude_defaults=True)
        ranks = {"tensor_parallel_size": self.ranks} if self.ranks > 1 else {}
        return {"dtype": self.dtype, "device": self.device, **chosen, **ranks}

    @property
    def settings(self) -> dict[str, object]:
        revision = {"revision": self.config.revision} if self.config.revision else {}
        return {"model": self.config.model, **revision, **self.arithmetic}


def read_settings(written: Sequence[str]) -> Config:
    """Each is a YAML file or `key=value,...`. Later ones win, and all win over variables."""
    values: dict[str, object] = {}
    for text in written:
        if re.match(_PAIR, text):
            values.update(_pairs(text))
        elif Path(text).expanduser().exists():
            in_file = from_file(Path(text).expanduser(), Config.model_fields)
            values.update({key: value for key, value in in_file.items() if value is not None})
        else:
            raise SplitserveError(f"{text!r} is neither a YAML file nor key=value")
    return load_config(values)


def describe(name: str, config: Config) -> Side:
    from splitserve.worker.devices import choose_device  # takes seconds to import

    folder = fetch_description(config.model, config.revision)
    spec = description.describe(folder, config.quantization, config.model_impl)
    ranks = config.ranks("decode" if config.decode else "colocated")
    spec.check_ranks(ranks)
    longest = spec.context_tokens(config.max_model_len)
    if config.kv_blocks and spec.cache_layout(config.block_size, 2).groups[0].keeps_all:
        longest = min(longest, config.kv_blocks * config.block_size)
    device = choose_device(config, ranks)
    return Side(
        name=name,
        config=config,
        folder=folder.resolve(),
        dtype=description.served_dtype(spec, config.dtype, device),
        device=device,
        ranks=ranks,
        vocab_size=spec.vocab_size,
        max_model_len=longest,
    )


def fetch_weights(side: Side) -> None:
    folder = fetch_checkpoint(side.config.model, side.folder.name)  # the name is a commit
    if missing := [name for name in weight_files(folder) if not (folder / name).exists()]:
        raise SplitserveError(f"model {side.config.model!r} has no {missing[0]}")


def tokenizers(baseline: Side, candidate: Side) -> tuple[Tokenizer, Tokenizer]:
    """Both sides' tokenizers. Their ids must mean the same, or the logits cannot be compared."""
    first = Tokenizer(baseline.folder)
    second = first if candidate.folder == baseline.folder else Tokenizer(candidate.folder)
    if baseline.vocab_size != candidate.vocab_size:
        cause = f"{baseline.vocab_size:,} tokens against {candidate.vocab_size:,}"
    elif first.backend.get_vocab() != second.backend.get_vocab():
        cause = "their ids stand for other tokens"
    else:
        return first, second
    raise SplitserveError(
        f"the vocabularies of {baseline.config.model} and {candidate.config.model} differ "
        f"({cause}); compare checkpoints that share a tokenizer, or set --model for both"
    )


def side_warnings(baseline: Side, candidate: Side) -> Iterator[str]:
    if (baseline.folder, baseline.arithmetic) == (candidate.folder, candidate.arithmetic):
        yield "the two sides are the same in all that is measured; did you mean to set --candidate?"
    for side in (baseline, candidate):
        if side.config.prefill and (ranks := side.config.ranks("prefill")) != side.ranks:
            yield (
                f"the {side.name} is measured at its decode workers' tensor-parallel size of "
                f"{side.ranks}; its prefill workers' size of {ranks} is not"
            )


def _pairs(text: str) -> Iterator[tuple[str, str]]:
    for pair in re.split(f",(?={_PAIR})", text):
        key, _, value = (part.strip() for part in pair.partition("="))
        key = key.lstrip("-").replace("-", "_")
        check_known(key, Config.model_fields, "setting")
        if not value:
            raise SplitserveError(f"{key} has no value")
        yield key, value
