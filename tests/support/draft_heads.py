"""Random draft heads in their published layouts, and what each should guess.

Each writer returns a function from a sequence's tokens to the logits of its drafts. It runs
transformers' own layers, with no cache. The hidden states before `unseen` count as zeros.
"""

import json
import re
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from support.checkpoints import SHAPE, VOCAB_SIZE, reference_model
from support.engines import generate
from support.families import write_family

WIDTH = SHAPE["hidden_size"]
LAYERS = [0, 1, 2]
GUESSED = torch.tensor([token for token in range(VOCAB_SIZE) if token % 5 != 4])


def guesses(engine, prompts, **params):
    """The answers, and each draft with the tokens that it followed."""
    drafter, made = engine.speculator.drafter, []

    def draft(counts):
        drafts = type(drafter).draft(drafter, counts)
        made.extend((list(sequence.tokens), list(tokens)) for sequence, tokens in drafts.items())
        return drafts

    drafter.draft = draft
    return generate(engine, prompts, **params), made


def assert_all_right(made, logits_of):
    assert len(made) > 2
    for tokens, drafts in made:
        assert drafts == logits_of(tokens, drafts).argmax(1).tolist()


def _norm(x, gains):
    return F.rms_norm(x, gains.shape, gains, 1e-6)


def _gains(width=WIDTH):
    return 1 + 0.2 * torch.randn(width)


def _decoder(model):
    return reference_model(str(model)).get_decoder()


def _layer_states(model, tokens):
    """After no layer, one layer and so on. transformers gives the last one normed."""
    decoder, last = _decoder(model), []
    hook = decoder.layers[-1].register_forward_hook(lambda *call: last.append(call[-1]))
    outputs = decoder(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    hook.remove()
    return [each[0] for each in (*outputs.hidden_states[:-1], *last)]


def _last_states(model, tokens):
    return _decoder(model)(torch.tensor([tokens]), use_cache=False).last_hidden_state[0]


def _recurrent(first_inputs, step):
    @torch.inference_mode()
    def logits(tokens, drafts, unseen=0):
        hidden, rows = first_inputs(tokens[:-1], unseen), []
        for depth in range(len(drafts)):
            own, row = step(torch.tensor([*tokens[1:], *drafts[:depth]]), hidden)
            hidden = torch.cat([hidden, own[-1:]])
            rows.append(row[-1])
        return torch.stack(rows)

    return logits


def write_eagle3(folder, model, layout="specforge", **changes):
    torch.manual_seed(1)
    is_speculators = layout == "speculators"
    keys = SHAPE | {"model_type": "llama", "num_hidden_layers": 1, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**keys, attn_implementation="sdpa")
    window = 9 if layout == "windowed" else 0
    if window:  # and heads that do not divide the width, which Llama's configuration refuses
        config.num_attention_heads = 3
        keys |= {"num_attention_heads": 3, "head_dim": 16, "sliding_window": window}
        keys |= {"use_sliding_window": True, "layer_types": ["sliding_attention"]}
    layer, rope = LlamaDecoderLayer(config, 0), LlamaRotaryEmbedding(config)
    for name in ("q_proj", "k_proj", "v_proj"):
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, torch.nn.Linear(2 * WIDTH, outputs, bias=False))
    for weight in layer.parameters():
        weight.data = _gains() if weight.dim() == 1 else 0.15 * torch.randn_like(weight)
    prefix = "layers.0." if is_speculators else "midlayer."
    ids = torch.arange(VOCAB_SIZE) if layout == "modelopt" else GUESSED
    own_table = 0.15 * torch.randn(len(ids), WIDTH)
    table = reference_model(str(model)).lm_head.weight if layout == "modelopt" else own_table
    stored = {prefix + name: weight for name, weight in layer.state_dict().items()} | {
        f"{prefix}hidden_norm.weight": _gains(),
        "fc.weight": 0.05 * torch.randn(WIDTH, 3 * WIDTH),
        "norm.weight": _gains(),
    }
    own = {"draft_vocab_size": len(ids), "eagle_aux_hidden_state_layer_ids": LAYERS}
    layers, embedding = LAYERS, reference_model(str(model)).get_input_embeddings().weight
    if layout == "modelopt":
        layers, own = [1, 2, 1], {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}}
        own["eagle_config"]["return_hidden_post_norm"] = True
        stored |= {f"fc_norm.{part}.weight": _gains() for part in range(3)}
    else:
        stored["lm_head.weight"] = table
        stored["d2t"] = ids - torch.arange(len(ids))
        stored["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), ids)
    if is_speculators:
        embedding = stored["embed_tokens.weight"] = torch.randn(VOCAB_SIZE + 1, WIDTH)
        keys["vocab_size"] += 1  # padded otherwise than the model's
        stored["input_norm.weight"] = _gains(3 * WIDTH)
        own |= {"norm_before_residual": True, "norm_output": True, "norm_before_fc": True}
        keys = {"architectures": ["Eagle3Speculator"], "transformer_layer_config": keys}
    else:
        keys["architectures"] = ["LlamaForCausalLMEagle3"]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(keys | own | changes))
    if layout == "eagle":
        torch.save(stored, folder / "pytorch_model.bin")
    else:
        save_file(stored, folder / "model.safetensors")

    def first_inputs(tokens, unseen):
        states = _layer_states(model, tokens)
        parts = [states[depth] for depth in layers]
        if layout == "modelopt":
            parts = [_norm(x, stored[f"fc_norm.{i}.weight"]) for i, x in enumerate(parts)]
        joined = torch.cat(parts, 1)
        joined[:unseen] = 0
        joined = _norm(joined, stored["input_norm.weight"]) if is_speculators else joined
        return joined @ stored["fc.weight"].T

    def step(tokens, hidden):
        normed = _norm(hidden, stored[f"{prefix}hidden_norm.weight"])
        pair = torch.cat([layer.input_layernorm(embedding[tokens]), normed], 1)[None]
        angles = rope(pair, torch.arange(len(tokens))[None])
        mask = torch.ones(len(tokens), len(tokens)).tril().triu(1 - (window or len(tokens))).bool()
        attended, _ = layer.self_attn(pair, position_embeddings=angles, attention_mask=mask)
        hidden = (normed if is_speculators else hidden) + attended[0]
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        last = _norm(hidden, stored["norm.weight"])
        logits = torch.full((len(tokens), VOCAB_SIZE), -torch.inf)
        logits[:, ids] = last @ table.T
        return last if layout in ("speculators", "modelopt") else hidden, logits

    return _recurrent(first_inputs, step)


def write_medusa(folder, model, layout="original"):
    torch.manual_seed(2)
    is_original, heads = layout == "original", range(3)
    ids = torch.arange(VOCAB_SIZE) if is_original else GUESSED
    blocks = [[torch.nn.Linear(WIDTH, WIDTH, bias=is_original) for _ in range(2)] for _ in heads]
    tables = [torch.randn(len(ids), WIDTH) * 0.15 for _ in heads]
    stored = {} if is_original else {"token_map": ids}
    for head in heads:
        stored[f"{head}.2.weight" if is_original else f"lm_heads.{head}.weight"] = tables[head]
        for index, linear in enumerate(blocks[head]):
            name = f"{head}.{index}.linear" if is_original else f"blocks.{head}.layers.{index}"
            stored |= {f"{name}.{leaf}": value for leaf, value in linear.state_dict().items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"medusa_num_heads": 2}))
    if is_original:
        torch.save(stored, folder / "medusa_lm_head.pt")
    else:
        save_file(stored, folder / "model.safetensors")

    @torch.inference_mode()
    def logits(tokens, drafts, unseen=0):
        rows = torch.full((len(drafts), VOCAB_SIZE), -torch.inf)
        last = _last_states(model, tokens[:-1])[-1]
        for head in range(len(drafts)):
            hidden = last
            for linear in blocks[head]:
                hidden = hidden + F.silu(linear(hidden))
            rows[head, ids] = tables[head] @ hidden
        return rows

    return logits


_DEEPSEEK = {"first_k_dense_replace": 0}
_QWEN = {"layer_types": ["full_attention"]}
MTP_FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK | {"indexer_types": ["full"]},
    "qwen3_next": _QWEN,
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN,
    "nemotron_h_moe": {"hybrid_override_pattern": "*E", "num_hidden_layers": 2},
}


def write_with_mtp(folder, family):
    """The model, with a head in its checkpoint."""
    write_family(folder, family, num_nextn_predict_layers=1)
    model = reference_model(str(folder))
    keys = {"num_hidden_layers": 1} | MTP_FAMILIES[family]
    donor = write_family(Path(folder, "donor"), family, seed=1, **keys)
    token_gains, hidden_gains, projection = _gains(), _gains(), 0.1 * torch.randn(WIDTH, 2 * WIDTH)
    stored, layers = load_file(Path(folder, "model.safetensors")), len(_decoder(folder).layers)
    first, inputs, offset = "mtp.layers.0", ("enorm", "hnorm", "eh_proj"), 0
    if family.startswith("qwen"):
        inputs = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"
        last_norm, offset = "mtp.norm", 1  # this family's norms add 1 to their weights
    elif family.startswith("nemotron"):
        inputs = [f"{first}.{name}" for name in inputs]
        last_norm = "mtp.layers.1.final_layernorm"
    else:
        first = f"model.layers.{layers}"
        inputs, last_norm = [f"{first}.{name}" for name in inputs], f"{first}.shared_head.norm"
        stored[f"{first}.embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        stored[f"{first}.shared_head.head.weight"] = stored["lm_head.weight"].clone()
    values = token_gains - offset, hidden_gains - offset, projection
    stored |= {f"{name}.weight": value for name, value in zip(inputs, values, strict=True)}
    for name, tensor in load_file(donor / "model.safetensors").items():
        if found := re.fullmatch(r".*\.layers\.(\d)\.(.*)", name):
            stored[f"{first if found[1] == '0' else 'mtp.layers.1'}.{found[2]}"] = tensor
        elif re.fullmatch(r"(model|backbone|model.language_model)\.norm(_f)?\.weight", name):
            stored[f"{last_norm}.weight"] = tensor
    save_file(stored, Path(folder, "model.safetensors"), {"format": "pt"})

    def first_inputs(tokens, unseen):
        return _last_states(folder, tokens) * (torch.arange(len(tokens)) >= unseen)[:, None]

    def step(tokens, hidden):
        pair = _norm(model.get_input_embeddings()(tokens), token_gains), _norm(hidden, hidden_gains)
        joined = (torch.cat(pair, 1) @ projection.T)[None]
        own = _decoder(donor)(inputs_embeds=joined, use_cache=False).last_hidden_state[0]
        return own, model.lm_head(own)

    return _recurrent(first_inputs, step)
