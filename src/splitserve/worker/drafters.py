"""Loads the drafter that `spec_method` names, in step with the target model."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from splitserve.config import Config
from splitserve.core.cache_layout import CacheLayout
from splitserve.core.costs import StepCost
from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE
from splitserve.engine.runner import FINAL, Runner, RunnerOptions
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.speculation.draft_head import HeadDrafter
from splitserve.engine.speculation.draft_model import ModelDrafter
from splitserve.engine.speculation.medusa import MedusaDrafter
from splitserve.engine.speculation.ngram import NgramDrafter
from splitserve.engine.speculation.speculator import Drafter
from splitserve.models.checkpoint import fetch_drafter
from splitserve.models.description import Described, describe
from splitserve.models.heads.eagle3 import InputNorms, read_eagle3
from splitserve.models.heads.eagle3_spec import Eagle3Spec
from splitserve.models.heads.medusa import Medusa
from splitserve.models.spec import ModelSpec
from splitserve.text.vocabulary import load_tokenizer
from splitserve.worker.devices import general_runner, load_runner, torch_device, tuned_runner
from splitserve.worker.step_timing import measure_step_cost

_CATCH_UP_FACTOR = 4  # of the target's prefill beside decode: the draft model is that much cheaper
_MAX_STEP_TOKENS = 1024


class Reserved(NamedTuple):
    """What a drafter takes from the memory that is left for the pool."""

    block_bytes: int = 0  # its own KV, for each of the target's blocks
    step_bytes: int = 0  # on a GPU; an estimate


class DrafterLoader:
    """It is made before the target's weights are read, so that a wrong drafter fails early."""

    kept_layers: tuple[int, ...] = ()  # of the target

    def load(self, layout: CacheLayout, options: RunnerOptions, device: str) -> Reserved:
        """After the target, whose layout and options these are, and before its pool is sized."""
        return Reserved()

    def start(self, target: Runner, scheduler: Scheduler) -> Drafter:
        return NgramDrafter()


def drafter_loader(config: Config, target_folder: Path, target: Described) -> DrafterLoader | None:
    if config.spec_method == "mtp":
        return _MtpLoader(target_folder, target)
    if not config.spec_model:
        return DrafterLoader() if config.spec_method == "ngram" else None
    folder = fetch_drafter(config.spec_model, config.spec_method)
    name = f"spec_model {config.spec_model!r}"
    if config.spec_method == "medusa":
        return _MedusaLoader(name, folder, target)
    if config.spec_method == "eagle3":
        return _Eagle3Loader(name, folder, target_folder, target)
    return _ModelLoader(name, folder, target_folder, target)


class _RunnerLoader(DrafterLoader):
    """A drafter with a runner and a pool of its own, on the first rank."""

    name: str
    spec: Described

    def load(self, layout: CacheLayout, options: RunnerOptions, device: str) -> Reserved:
        self._share_tables(layout, options)
        self.options = dataclasses.replace(
            options,
            ranks=ALONE,
            max_num_batched_tokens=min(options.max_num_batched_tokens, _MAX_STEP_TOKENS),
            kept_layers=(FINAL,) if self.kept_layers else (),  # a head reads its own too
        )
        self.runner = self._load_runner(device)
        # Four float32 copies of its logits, and its activations and graphs.
        step_bytes = 16 * self.options.max_samples * self.spec.vocab_size + (256 << 20)
        return Reserved(self.layout.block_bytes, step_bytes)

    def _load_runner(self, device: str) -> Runner:
        raise NotImplementedError

    def _warm_up(self, scheduler: Scheduler) -> StepCost:
        self.runner.allocate_pool(scheduler.cache.total_blocks)
        return measure_step_cost(self.runner, self.options, self.spec, self.layout)

    def _share_tables(self, layout: CacheLayout, options: RunnerOptions) -> None:
        """It uses the table of the target's first group, which has no blocks before a window."""
        window = layout.groups[0].window
        if window and isinstance(self.spec, ModelSpec):
            own = min(self.spec.sliding_window or window, window)
            self.spec = dataclasses.replace(self.spec, sliding_window=own, full_layers=frozenset())
        self.layout = self.spec.cache_layout(options.block_size, options.kv_value_bytes)
        if len(self.layout.groups) > 1:
            kinds = " and ".join(dict.fromkeys(group.kind for group in self.layout.groups))
            raise StartupError(
                f"{self.name} has {kinds} cache groups, and a draft model must have one; "
                "choose another, or --spec-method ngram"
            )
        if window and not 0 < self.layout.groups[0].window <= window:
            raise StartupError(
                f"{self.name} attends further back than the {window:,} tokens that the "
                "model keeps; choose another, or --spec-method ngram"
            )


class _ModelLoader(_RunnerLoader):
    def __init__(self, name: str, folder: Path, target_folder: Path, target: Described) -> None:
        ours, theirs = (load_tokenizer(path).get_vocab() for path in (target_folder, folder))
        if any(ours.get(token, token_id) != token_id for token, token_id in theirs.items()):
            raise StartupError(f"{name} numbers its tokens differently from the model")
        self.name, self.spec, self._folder = name, describe(folder), folder
        self._vocab_sizes = target.vocab_size, self.spec.vocab_size

    def start(self, target: Runner, scheduler: Scheduler) -> Drafter:
        catch_up_tokens = _CATCH_UP_FACTOR * scheduler.limits.max_prefill_beside_decode
        cost = self._warm_up(scheduler)
        return ModelDrafter(self.runner, self.options, cost, self._vocab_sizes, catch_up_tokens)

    def _load_runner(self, device: str) -> Runner:
        longest = min(self.options.max_model_len, self.spec.context_tokens(None))
        self.options = dataclasses.replace(self.options, max_model_len=longest)
        return load_runner(self._folder, self.spec, self.options, device)[0]


class _Eagle3Loader(_RunnerLoader):
    spec: Eagle3Spec

    def __init__(self, name: str, folder: Path, target_folder: Path, target: Described) -> None:
        self.name = name
        with _blamed_on(name):
            self.spec, self._tensors = read_eagle3(folder, target_folder, target)
        self.kept_layers = self.spec.target_layers

    def start(self, target: Runner, scheduler: Scheduler) -> Drafter:
        cost, vocab_size = self._warm_up(scheduler), self.spec.vocab_size
        return HeadDrafter(self.runner, self.options, cost, vocab_size, target, self._norms)

    def _load_runner(self, device: str) -> Runner:
        with _blamed_on(self.name):
            self._norms = InputNorms(self.spec, self._tensors, torch_device(device))
            runner = tuned_runner(self.spec, self._tensors, self.options, device)
            self._tensors.refuse_unread(unused=["model.t2d"])
        return runner


class _MtpLoader(_RunnerLoader):
    name = "the MTP head"
    kept_layers = (FINAL,)

    def __init__(self, target_folder: Path, target: Described) -> None:
        from splitserve.models.heads.mtp import MtpHead  # takes seconds to import

        self._head = MtpHead(target_folder, target)
        self.spec = self._head.spec

    def start(self, target: Runner, scheduler: Scheduler) -> Drafter:
        cost = self._warm_up(scheduler)
        return HeadDrafter(self.runner, self.options, cost, self.spec.vocab_size, target)

    def _load_runner(self, device: str) -> Runner:
        head = self._head
        with _blamed_on(self.name):
            return general_runner(head.spec, head.weights, self.options, device, head)[0]


class _MedusaLoader(DrafterLoader):
    kept_layers = (FINAL,)

    def __init__(self, name: str, folder: Path, target: Described) -> None:
        self._name, self._folder, self._target = name, folder, target

    def load(self, layout: CacheLayout, options: RunnerOptions, device: str) -> Reserved:
        with _blamed_on(self._name):
            self._heads = Medusa(self._folder, self._target, options.dtype, torch_device(device))
        self._rows = torch.zeros(options.max_samples, self._target.hidden_size, device=device)
        return Reserved(step_bytes=4 * options.max_samples * self._target.vocab_size)

    def start(self, target: Runner, scheduler: Scheduler) -> Drafter:
        def head_ms(rows: int) -> float:
            began_s = time.perf_counter()
            self._heads(self._rows[:rows], 1).tolist()
            return (time.perf_counter() - began_s) * 1e3

        sizes = {1, min(8, len(self._rows)), len(self._rows)}
        cost = StepCost({rows: min(head_ms(rows), head_ms(rows)) for rows in sorted(sizes)}, 0)
        return MedusaDrafter(self._heads, self._heads.heads, cost, target)


@contextlib.contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    """The readers' messages would seem to be about the model itself."""
    try:
        yield
    except StartupError as error:
        raise StartupError(f"cannot load {name}: {error}") from error
