"""A published configuration as a tiny checkpoint in its own quantised form, and the test of it."""

import json
import re
import shutil
from fnmatch import fnmatch
from functools import partial

import torch
from safetensors import safe_open

from splitserve.config import Config
from splitserve.engine.batch import greedy_sampling
from splitserve.engine.batch_builder import build_batch
from splitserve.engine.sequence import GenerationParams, Sequence
from splitserve.worker.loading import load_engine
from splitserve.worker.slot import WorkerSlot
from support import quantised_checkpoints as forms
from support.shrink import CROSSED_TOKENS, shrink_config, transformers_logits, write_shrunk

_SIDE_FILE = "hf_quant_config.json"
# No quantiser touches these, whether or not its configuration lists them.
_ALWAYS_PLAIN = re.compile(
    r"vis(ion|ual)|projector|embed|head$|_gate$|router|weights_proj|in_proj_[ab]$|compressor"
)


def write_published(folder, published):
    """The checkpoint for the folder `published`, and a plain twin with its dequantised weights."""
    config = shrink_config(json.loads((published / "config.json").read_text()))
    twin = write_shrunk(folder / "dequantised", config)
    text = config.get("text_config") or config
    section = config.get("quantization_config") or text.get("quantization_config") or {}
    if has_side_file := (published / _SIDE_FILE).exists():
        section = section | json.loads((published / _SIDE_FILE).read_text())["quantization"]
    if not section:
        return twin, twin
    if section.get("quant_method") == "mxfp4":
        stored, _ = forms.quantise_gpt_oss(twin)
    else:
        stored, _ = forms.quantise(twin, _form(config, section), _plain_modules(twin, section))
    (stored / "config.json").write_text(json.dumps(config))  # in place of the writer's own
    (stored / _SIDE_FILE).unlink(missing_ok=True)
    if has_side_file:
        shutil.copyfile(published / _SIDE_FILE, stored / _SIDE_FILE)
    return stored, twin


def assert_matches_transformers(stored, twin):
    """A prompt in several chunks, and then streamed tokens, through a worker's own engine."""
    tokens = (torch.arange(3 * CROSSED_TOKENS) * 37 % 251 + 3).tolist()
    prompt_tokens = 2 * CROSSED_TOKENS + 5
    ours = _engine_logits(stored, tokens, prompt_tokens)
    theirs = transformers_logits(twin, tokens)[prompt_tokens - 1 :]
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def _engine_logits(folder, tokens, prompt_tokens):
    sizes = {"max_model_len": 128, "kv_blocks": 512, "block_size": 8, "max_num_seqs": 2}
    config = Config(
        model=str(folder), device="cpu", dtype="float32", max_num_batched_tokens=20, **sizes
    )
    engine = load_engine(config, WorkerSlot(id="w", role="colocated"), lambda _: None).engine
    params = GenerationParams(max_tokens=len(tokens) - prompt_tokens + 1)
    sequence, rows = Sequence(tokens[:prompt_tokens], prompt_tokens, params), []
    engine.scheduler.add(sequence)
    try:
        while scheduled := engine.scheduler.schedule(now_ms=0):
            samples = scheduled.chunks[0][3]
            engine.runner.launch(build_batch(scheduled, config.block_size))
            engine.runner.sample(greedy_sampling(samples))()
            rows += engine.runner.logits(samples)
            engine.scheduler.update([*tokens, 0][len(sequence.tokens) :][:samples], {})
    finally:
        engine.close()
    return torch.stack(rows)


def _form(config, section):
    if algorithm := section.get("quant_algo"):
        return {"FP8": "modelopt-fp8", "NVFP4": "modelopt-nvfp4"}.get(algorithm, _mixed)
    if config.get("expert_dtype") == "fp4":
        return partial(_experts_apart, experts_form="deepseek-fp4")
    if section["quant_method"] == "fp8":
        block = section.get("weight_block_size")
        return partial(_fp8_blocks, block=block) if block else "auto-fp8"
    if section["quant_method"] == "compressed-tensors":
        weights = next(iter(section["config_groups"].values()))["weights"]
        keys = ("num_bits", "type", "strategy", "group_size", "symmetric", "block_structure")
        return partial(forms.compressed_tensors, **{k: weights[k] for k in keys if k in weights})
    grouped = {"awq": forms.awq, "gptq": partial(forms.gptq, bits=section.get("bits"))}
    return partial(grouped[section["quant_method"]], group_size=section["group_size"])


def _fp8_blocks(matrices, folder, block=(128, 128)):
    tensors, dequantised = forms.deepseek_fp8(matrices, folder, tuple(block))
    scales = {name: t.float() for name, t in tensors.items() if name.endswith("scale_inv")}
    return tensors | scales, dequantised


def _experts_apart(matrices, folder, experts_form):
    """Routed experts in FP4, and the rest in FP8."""
    routed = {module: w for module, w in matrices.items() if ".experts." in module}
    rest = _fp8_blocks({m: w for m, w in matrices.items() if m not in routed}, folder)
    experts = forms.FP4_FORMATS[experts_form](routed, folder)
    return rest[0] | experts[0], rest[1] | experts[1]


_mixed = partial(_experts_apart, experts_form="modelopt-nvfp4")


def _plain_modules(folder, section):
    lists = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
    patterns = [pattern for key in lists for pattern in section.get(key) or ()]

    def is_listed(module, pattern):
        if pattern.startswith("re:"):
            return re.match(pattern[3:], module)
        return any(fnmatch(module, form) for form in (pattern, f"{pattern}.*", f"*.{pattern}"))

    with safe_open(folder / "model.safetensors", "pt") as file:
        modules = [name.removesuffix(".weight") for name in file.keys()]  # noqa: SIM118
    return tuple(
        module
        for module in modules
        if _ALWAYS_PLAIN.search(module) or any(is_listed(module, p) for p in patterns)
    )
