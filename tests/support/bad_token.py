"""A tiny checkpoint that gives NaN from one token on, and sound logits without it."""

import math

from safetensors.torch import load_file, save_file

from support.checkpoints import write_checkpoint

BAD_TOKEN = 200


def write_checkpoint_with_a_bad_token(folder, variant="llama"):
    path = write_checkpoint(folder, variant) / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][BAD_TOKEN] = math.nan
    weights["lm_head.weight"][BAD_TOKEN] = 0  # so that no greedy answer has it
    save_file(weights, path)
    return folder
