"""Tiny random checkpoints written by transformers, and its greedy tokens for them."""

import functools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 256, 257
VOCAB_SIZE = 259
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
QWEN3_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
QWEN3_MOE |= {"num_hidden_layers": 3, "mlp_only_layers": [1], "head_dim": 32}
QWEN2_WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear-bias": ("llama", {"rope_parameters": LINEAR, "attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": None, "num_key_value_heads": 1, "head_dim": 24}),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "num_key_value_heads": 4}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "intermediate_size": 72}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE),
    "mistral-window": ("mistral", {"sliding_window": 24}),
    "qwen2-window": ("qwen2", QWEN2_WINDOW),
}


def write_checkpoint(folder, variant="llama", dtype=torch.float32, seed=0, **overrides):
    family, options = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(family, **(SHAPE | options | overrides))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start at 1 and biases at 0, which would hide their use
            parameter.data += torch.randn_like(parameter) * 0.2
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB" if "3" in variant else "1GB")
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    """One token a byte, so that every emoji and CJK character spans tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<pad>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@functools.lru_cache(maxsize=8)
def reference_model(model):
    torch.ones(1).cos().sin()  # MKL's first call must be on one thread: see `rope_table`
    stored, _ = transformers.PreTrainedConfig.get_config_dict(model)
    loader, options = transformers.AutoModelForCausalLM, {}
    if "text_config" in stored:
        loader = transformers.AutoModelForImageTextToText
    elif stored["model_type"] == "kimi_k2":  # transformers has no entry for this name
        stored["model_type"] = "deepseek_v3"
        options["config"] = transformers.DeepseekV3Config.from_dict(stored)
    return loader.from_pretrained(model, dtype=torch.float32, **options).eval()


@torch.inference_mode()
def assert_greedy(model, prompt, tokens, allowed=None):
    """Every token is the fp32 argmax of transformers, among any `allowed`, or within 1e-4 of it."""
    assert tokens
    logits = reference_model(str(model))(torch.tensor([[*prompt, *tokens[:-1]]])).logits[0]
    logits = logits[len(prompt) - 1 :]
    if allowed:
        logits[:, [token for token in range(logits.shape[1]) if token not in allowed]] = -torch.inf
    shortfall = logits.max(dim=1).values - logits[range(len(tokens)), list(tokens)]
    assert shortfall.max() < 1e-4, f"got {tokens}; transformers gives {logits.argmax(1).tolist()}"


@torch.inference_mode()
def assert_logprobs(model, prompt, entries, top):
    """Each token's logprob, and its `top` alternatives, are those of transformers to 1e-3."""
    tokens = [*prompt, *(entry.token_id for entry in entries)]
    rows = reference_model(str(model))(torch.tensor([tokens])).logits[0].log_softmax(1)
    for entry, row in zip(entries, rows[len(prompt) - 1 : -1], strict=True):
        for scored in (entry, *entry.top):
            assert abs(scored.logprob - row[scored.token_id]) < 1e-3
        assert torch.allclose(
            torch.tensor([e.logprob for e in entry.top]), row.topk(top)[0], 0, 1e-3
        )
