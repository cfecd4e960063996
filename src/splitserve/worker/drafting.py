"""Turns the speculation settings into a speculator."""

import dataclasses
from pathlib import Path

from splitserve.config import Config
from splitserve.core.costs import StepCost
from splitserve.core.errors import StartupError
from splitserve.engine.ranks import ALONE
from splitserve.engine.runner import RunnerOptions
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.speculation.draft_model import ModelDrafter
from splitserve.engine.speculation.drafter import Drafter
from splitserve.engine.speculation.ngram import NgramDrafter
from splitserve.engine.speculation.speculator import Speculator
from splitserve.models.checkpoint import fetch_checkpoint
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.models.weights import SafetensorsWeights
from splitserve.text.vocabulary import load_tokenizer
from splitserve.worker.devices import RunnerFactory
from splitserve.worker.step_timing import measure_step_cost

_CATCH_UP_FACTOR = 4  # of the target's prefill beside decode: the draft model is that much cheaper
_MAX_DRAFT_STEP_TOKENS = 1024


class DraftModel:
    """Loaded before the pools are sized, because a block then costs its KV as well."""

    def __init__(
        self, name: str, target: Path, runner_type: RunnerFactory, options: RunnerOptions
    ) -> None:
        folder = fetch_checkpoint(name, None)
        ours, theirs = (load_tokenizer(path).get_vocab() for path in (target, folder))
        if any(ours.get(token, token_id) != token_id for token, token_id in theirs.items()):
            raise StartupError(f"spec_model {name!r} numbers its tokens differently from the model")
        self.spec = load_spec(folder)
        step_tokens = min(options.max_num_batched_tokens, _MAX_DRAFT_STEP_TOKENS)
        self.options = dataclasses.replace(
            options,
            ranks=ALONE,  # it lives on the first rank
            max_model_len=min(options.max_model_len, self.spec.max_positions),
            max_num_batched_tokens=step_tokens,
        )
        # On a GPU, an estimate: four float32 copies of its logits, and its activations and graphs.
        self.step_bytes = 16 * self.options.max_samples * self.spec.vocab_size + (256 << 20)
        weights = SafetensorsWeights(folder, self.spec.quantisation)
        self.runner = runner_type(self.spec, weights, self.options)
        weights.refuse_unread()


def make_speculator(
    config: Config, draft: DraftModel | None, spec: ModelSpec, scheduler: Scheduler, cost: StepCost
) -> Speculator:
    drafter: Drafter = NgramDrafter()
    if draft:
        draft.runner.allocate_pool(scheduler.pool.total)
        drafter = ModelDrafter(
            draft.runner,
            draft.options,
            measure_step_cost(draft.runner, draft.options, draft.spec),
            vocab_sizes=(spec.vocab_size, draft.spec.vocab_size),
            catch_up_tokens=_CATCH_UP_FACTOR * scheduler.profile.max_prefill_beside_decode,
        )
    return Speculator(scheduler, drafter, cost, config.spec_tokens)
