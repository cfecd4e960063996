"""Runs tiny checkpoints through the engine, and compares their tokens with transformers'."""

import contextlib
import importlib.util
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from splitserve.backends.checks.comparisons import CheckError
from splitserve.core.cache_layout import CacheLayout
from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.runner import Runner, RunnerOptions
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Sequence, Token
from splitserve.engine.step import SchedulerLimits
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.models.weights import SafetensorsWeights, Weights

RunnerType = Callable[[ModelSpec, Weights, RunnerOptions], Runner]

# How far below the best float32 logit a chosen token's may be.
NEAR_TIES = {torch.float32: 1e-4, torch.float16: 0.05}

_SHAPE = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
_SECOND_LAYER_SLIDES = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True},
    "mistral": {"sliding_window": None, "num_key_value_heads": 1, "head_dim": 24},
    "qwen2": {"rope_parameters": _YARN | {"rope_theta": 1e4}, "num_key_value_heads": 4},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True, **_SECOND_LAYER_SLIDES},
    "mixtral": {"num_local_experts": 4, "sliding_window": 9},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
}
MIXTURE_FAMILIES = ("mixtral", "qwen3_moe")


def check_family(
    runner_type: RunnerType,
    family: str,
    prompt_lengths: list[int],
    max_tokens: int,
    budget: int,
    block_size: int = 16,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Greedy tokens and their scores, from a pool that holds the prompts but not all outputs.

    Then the first prompt again, as a fork that copies a part-filled block.
    """
    blocks = sum(-(-length // block_size) for length in prompt_lengths)
    limits = SchedulerLimits(
        max_num_seqs=len(prompt_lengths),
        max_num_batched_tokens=budget,
        max_prefill_beside_decode=budget,
    )
    options = RunnerOptions(
        dtype=dtype,
        block_size=block_size,
        max_model_len=max(prompt_lengths) + max_tokens,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=budget,
    )
    model = _tiny_model(family)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        runner = runner_type(load_spec(Path(folder)), SafetensorsWeights(Path(folder)), options)
    runner.allocate_pool(blocks).fill_(float("nan"))
    engine = Engine(runner, Scheduler(KVCache(blocks, CacheLayout(block_size)), limits))
    params = GenerationParams(max_tokens=max_tokens, num_top_logprobs=1)
    sequences = [Sequence(torch.randint(259, (n,)).tolist(), n, params) for n in prompt_lengths]
    parent = Sequence(sequences[0].tokens[:], prompt_lengths[0], GenerationParams(max_tokens=1))
    fork = Sequence(parent.tokens[:], parent.prompt_tokens, params, parent=parent)
    parent.parks = True
    # A worker builds its runner on one thread and steps it on another.
    with warmed_up(), ThreadPoolExecutor(1) as thread:
        for group in (sequences, [parent], [fork]):
            for sequence in group:
                engine.scheduler.add(sequence)
            thread.submit(lambda: list(iter(engine.step, None))).result()
    runner.close()

    if not engine.scheduler.preemptions:
        raise CheckError("the pool was too large to force a preemption")
    events = [event for event in engine.scheduler.take_events() if isinstance(event, Token)]
    for sequence in (*sequences, fork):
        with torch.inference_mode():
            logits = model(torch.tensor([sequence.tokens[:-1]])).logits[0]
        logits, output = logits[-max_tokens:], sequence.tokens[sequence.prompt_tokens :]
        shortfall = logits.max(dim=1).values - logits[range(len(output)), output]
        if len(output) != max_tokens or not shortfall.max() < NEAR_TIES[dtype]:
            raise CheckError(f"got {output}; transformers gives {logits.argmax(1).tolist()}")
        logprobs = torch.tensor(
            [e.score.logprob for e in events if e.sequence is sequence and e.score]
        )
        error = (logprobs - logits.log_softmax(1)[range(max_tokens), output]).abs().max()
        if not error < max(NEAR_TIES[dtype], 1e-3):
            raise CheckError(f"logprobs differ from those of transformers by {error:.1e}")


@contextlib.contextmanager
def warmed_up() -> Iterator[None]:
    """Fail if Triton compiles a kernel, or if torch makes the host wait for the GPU."""

    def refuse(*, fn: Any, **_: Any) -> None:
        raise CheckError(f"{fn.name} was compiled after the warm-up")

    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("triton"):  # a machine without a GPU may lack it
            import triton

            stack.enter_context(triton.knobs.runtime.scope())
            triton.knobs.runtime.jit_cache_hook = refuse
        if torch.cuda.is_initialized():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        yield


def _tiny_model(family: str) -> Any:
    import transformers  # the other checks run without it

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_SHAPE | FAMILIES[family]))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start at 1 and biases at 0, which would hide their use
            parameter.data += torch.randn_like(parameter) * 0.2
    return model
