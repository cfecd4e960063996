"""A tiny Llama with random weights and a token for each byte, so that nothing is downloaded."""

import json
from pathlib import Path

import numpy as np
import tokenizers
from safetensors.numpy import save_file

_WIDTH, _MLP_WIDTH, _LAYERS, _HEADS = 64, 128, 2, 4
_END, _VOCAB_SIZE = "</s>", 257
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_tiny_model(folder: Path) -> str:
    folder.mkdir()
    symbols = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer(dict(zip(symbols, range(256), strict=True)), [])
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    described = {
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": _END,
            "chat_template": _TEMPLATE,
        },
        "config": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": _VOCAB_SIZE,
            "hidden_size": _WIDTH,
            "intermediate_size": _MLP_WIDTH,
            "num_hidden_layers": _LAYERS,
            "num_attention_heads": _HEADS,
            "max_position_embeddings": 512,
            "eos_token_id": _VOCAB_SIZE - 1,
        },
    }
    for name, content in described.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    save_file(_weights(), folder / "model.safetensors")
    return str(folder)


def _weights() -> dict[str, np.ndarray]:
    """They are large enough that each token depends on the whole prompt, so wrong KV shows."""
    layer: dict[str, tuple[int, ...]] = {f"self_attn.{x}_proj": (_WIDTH, _WIDTH) for x in "qkvo"}
    layer |= {f"mlp.{x}_proj": (_MLP_WIDTH, _WIDTH) for x in ("gate", "up")}
    layer["mlp.down_proj"] = _WIDTH, _MLP_WIDTH
    layer |= {f"{x}_layernorm": (_WIDTH,) for x in ("input", "post_attention")}
    shapes = {f"model.layers.{i}.{x}": shape for i in range(_LAYERS) for x, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (_VOCAB_SIZE, _WIDTH))
    shapes["model.norm"] = (_WIDTH,)
    rng = np.random.default_rng(0)
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
